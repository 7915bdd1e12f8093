//! The step that stops a container.

use std::time::Duration;

use tokio::time::sleep;

use super::Context;
use super::inbox::{Mailbox, TaskMessage};
use super::steps::RETRY_DELAY;
use crate::domain::task::{Step, StepProgress, Task};
use crate::domain::util::error_chain;
use crate::platform::docker::DockerError;

/// A container counts as stopped only when Docker says so. Until then this step is planned repeatedly.
pub async fn stop(context: &Context, task: &Task, index: usize, mailbox: &Mailbox) {
    let (spec, name) = (&task.spec.containers[index], &task.containers[index].docker_name);
    let id = task.containers[index].docker_ref();
    let (task_id, container_name) = (task.spec.arn.id(), spec.name.as_str());
    if let Err(error) =
        context.features.before_stop(task, index, &mailbox.handle_for_features()).await
    {
        tracing::warn!(
            task_id,
            container_name,
            "Stopping {name} although a step before that failed: {}",
            error_chain(&*error)
        );
    }
    let now = context.kernel.now();
    let mut grace = spec.stop_timeout.unwrap_or(context.config.stop_timeout);
    // A stop that began before a restart of the agent keeps its deadline.
    let earlier = task.containers[index].kill_at.filter(|kill_at| *kill_at > now);
    if let Some(kill_at) = earlier {
        let left = kill_at.duration_since(now).unsigned_abs();
        grace = grace.min(Duration::from_secs(left.as_secs() + 1));
    }
    if let Some(kill_at) = earlier.or(now.checked_add(grace).ok()) {
        mailbox.send(TaskMessage::Progress(
            index,
            Step::Stop,
            StepProgress::Signalled { at: now, kill_at },
        ));
    }
    let Err(error) = context.docker.stop(id, grace).await else { return };
    tracing::warn!(task_id, container_name, "Cannot stop {name} yet: {}", error_chain(&error));
    // After any other error, the container may not have had its full stop timeout.
    if matches!(error, DockerError::Timeout(_)) {
        let _ = context.docker.kill(id).await;
    }
    sleep(RETRY_DELAY).await;
}
