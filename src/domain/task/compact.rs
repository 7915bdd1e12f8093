//! Reduces a stopped task's memory use: thousands of them may wait hours for cleanup.

use std::sync::Arc;

use super::{Definition, Status, Task, TaskSpec};

/// Introspection and cleanup read these labels, and no others.
const ECS_LABELS: &str = "com.amazonaws.ecs.";

impl TaskSpec {
    /// The outline as a definition, if it is complete enough to reload a saved task from.
    pub fn short_definition(&self) -> Option<String> {
        let outline = Definition::parse(&serde_json::from_str(&self.outline).ok()?).ok()?;
        (outline.spec.containers.len() == self.containers.len()).then_some(outline.json)
    }
}

impl Task {
    /// Whether the task has stopped, with nothing left to report to ECS or to inspect in Docker.
    pub fn is_settled(&self) -> bool {
        self.reported == Status::Stopped
            && self.containers.iter().all(|container| container.reported == Status::Stopped)
            && self.containers_to_reinspect().is_empty()
    }

    /// Drops the fields that only container creation needs. The state file keeps the full definition.
    pub fn compact_if_stopped(&mut self) {
        if self.status != Status::Stopped {
            return;
        }
        let mut spec = TaskSpec::clone(&self.spec);
        spec.outline = String::new();
        for container in &mut spec.containers {
            (container.command, container.entry_point) = (None, None);
            container.environment = Default::default();
            container.docker = Default::default();
            container.features.secrets = Vec::new();
            container.features.environment_files = Vec::new();
        }
        self.spec = Arc::new(spec);
        self.containers.shrink_to_fit();
        for seen in self.containers.iter_mut().flat_map(|container| &mut container.observed) {
            let labels = std::mem::take(&mut seen.labels).into_iter();
            seen.labels = labels.filter(|(name, _)| name.starts_with(ECS_LABELS)).collect();
        }
    }
}
