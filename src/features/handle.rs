//! How a feature acts on a task. Only the task's driver changes it, so each call is a message to that.

use std::fmt::Display;

use crate::domain::task::{AgentStatus, EventKind, FeatureUpdate, Label, LabelStatus, StopCode};

/// Each `index` is a container's position in the task.
pub struct TaskHandle(Box<dyn Fn(FeatureUpdate) + Send + Sync>);

impl TaskHandle {
    pub fn new(send: impl Fn(FeatureUpdate) + Send + Sync + 'static) -> Self {
        Self(Box::new(send))
    }

    /// Stops the task, and gives ECS the reason. Does nothing if the task is stopping already.
    pub fn fail(&self, code: StopCode, reason: String) {
        (self.0)(FeatureUpdate::Fail(code, reason));
    }

    /// Reports the status of a container's managed agent to ECS.
    pub fn set_agent_status(&self, index: usize, status: AgentStatus) {
        (self.0)(FeatureUpdate::AgentStatus(index, status));
    }

    /// Adds to the timeline and the journal. The text completes "Container NAME ...".
    pub fn add_event(&self, index: usize, kind: EventKind, text: impl Display) {
        (self.0)(FeatureUpdate::Event(index, kind, text.to_string()));
    }

    pub fn set_label_status(&self, index: usize, label: Label, status: Result<String, String>) {
        let is_warning = status.is_err();
        let (Ok(text) | Err(text)) = status;
        (self.0)(FeatureUpdate::LabelStatus(index, label, LabelStatus { text, is_warning }));
    }

    /// From `before_stop`: says why the container has not been signalled yet.
    pub fn explain_wait(&self, index: usize, why: String) {
        (self.0)(FeatureUpdate::BeforeSignal(index, why));
    }
}
