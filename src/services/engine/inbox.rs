//! The messages that a task's driver receives.

use tokio::sync::{mpsc, oneshot};

use crate::domain::task::{
    AdmissionResult, CredentialsId, FeatureUpdate, OomKill, Role, Step, StepProgress, StopCode,
};
use crate::features::{Preparing, TaskHandle};

pub enum TaskMessage {
    Stop(StopCode, &'static str),
    /// Like `Stop`, but the reason is reported to ECS.
    Fail(StopCode, &'static str),
    /// With the ARN of the role.
    Role(Role, CredentialsId, String),
    Progress(usize, Step, StepProgress),
    AdmissionResult(AdmissionResult),
    Feature(FeatureUpdate),
    /// Some features have finished their preparation, and these have not.
    Preparing(Preparing),
    OomKill(OomKill),
    /// Docker's `oom` event for a container. Without the kernel log, it is the only sign of the kill.
    OomEvent {
        container: String,
        has_kernel_log: bool,
    },
    Reinspect(String),
    ReinspectAll,
    /// Cleanup may be due, or a step that the host has held back may be able to begin.
    HostChanged,
    /// Answered once the effects of all earlier messages are durable.
    Confirm(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Mailbox(mpsc::UnboundedSender<TaskMessage>);

impl Mailbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<TaskMessage>) {
        let (mailbox, inbox) = mpsc::unbounded_channel();
        (Self(mailbox), inbox)
    }

    pub fn handle_for_features(&self) -> TaskHandle {
        let mailbox = self.clone();
        TaskHandle::new(move |update| mailbox.send(TaskMessage::Feature(update)))
    }

    /// A message for a task that has been cleaned up is dropped.
    pub fn send(&self, message: TaskMessage) {
        let _ = self.0.send(message);
    }
}
