//! Reduces a stopped task's memory use: thousands of them may wait hours for cleanup.

use std::sync::Arc;

use super::{Container, Definition, Status, Task, TaskArn, TaskSpec};

/// The labels that task metadata still shows for a stopped task.
const ECS_LABELS: &str = "com.amazonaws.ecs.";

/// A stopped task serialized with postcard, which takes about a quarter of the memory.
///
/// The bytes never leave the process, so their format may change freely. postcard is not self-describing,
/// so no type inside `Task` may use `skip_serializing_if`, `flatten`, `untagged` or `serde_json::Value`.
#[derive(Clone)]
pub struct PackedTask {
    arn: TaskArn,
    /// Separated by spaces. Monitors look up each container by its id, which must not unpack every task.
    docker_ids: Arc<str>,
    bytes: Arc<[u8]>,
}

impl PackedTask {
    /// Like a restart, this drops the task's `scratch` fields.
    pub fn new(mut task: Task) -> Self {
        assert!(!task.is_live());
        task.compact_if_stopped();
        let bytes = postcard::to_stdvec(&task).expect("every field has a known length");
        let ids: Vec<_> = task.containers.iter().filter_map(Container::docker_id).collect();
        Self { arn: task.spec.arn.clone(), docker_ids: ids.join(" ").into(), bytes: bytes.into() }
    }

    pub fn arn(&self) -> &TaskArn {
        &self.arn
    }

    pub fn docker_ids(&self) -> impl Iterator<Item = &str> {
        self.docker_ids.split_terminator(' ')
    }

    pub fn unpack(&self) -> Task {
        postcard::from_bytes(&self.bytes).expect("this process has packed it")
    }
}

impl std::fmt::Debug for PackedTask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.unpack().fmt(f)
    }
}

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
        !self.is_live()
            && self.reported == Status::Stopped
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
        for seen in self.containers.iter_mut().flat_map(|container| &mut container.observed) {
            let labels = std::mem::take(&mut seen.labels).into_iter();
            seen.labels = labels.filter(|(name, _)| name.starts_with(ECS_LABELS)).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::task::tests::{Harness, eni};
    use crate::domain::task::{CredentialsId, HealthStatus, Role};

    #[test]
    fn a_packed_task_keeps_all_that_a_compacted_one_has_and_json_gets_no_bearer_id() {
        let labels = json!({"Labels": {"x-ecsd.stop-delay": "5s"}}).to_string();
        let mut harness = Harness::of(json!({
            "cpu": 0.5,
            "pidMode": "task",
            "elasticNetworkInterfaces": [eni()],
            "volumes": [{"name": "data", "type": "efs", "efsVolumeConfiguration": {"fileSystemId": "fs-1"}}],
            "containers": [{
                "name": "app",
                "essential": true,
                "environment": {"A": "dropped"},
                "dockerConfig": {"config": labels},
                "portMappings": [{"containerPortRange": "80-81"}],
                "mountPoints": [{"sourceVolume": "data", "containerPath": "/data"}],
                "restartPolicy": {"enabled": true, "ignoredExitCodes": [3]},
            }],
        }));
        harness.run().check_health("app", HealthStatus::Unhealthy, "oh");
        harness.task.record_role(Role::Execution, &CredentialsId::new("bearer"), "arn:role");
        harness.exit("app", 3).task.finish_stop_hooks();
        let mut task = harness.run().task.clone();

        let packed = PackedTask::new(task.clone());
        task.compact_if_stopped();
        task.scratch = Default::default();
        task.containers.iter_mut().for_each(|container| container.scratch = Default::default());
        assert_eq!(packed.unpack(), task);
        assert_eq!(Vec::from_iter(packed.docker_ids()), ["id0", "id1", "id2"]);
        assert!(!serde_json::to_string(&task).unwrap().contains("bearer"));
    }
}
