//! Reading a container's state from Docker.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Context;
use super::steps::RETRY_DELAY;
use crate::domain::task::{ContainerPhase, Failure, FailureKind, HostEvent, Outcome, Step, Task};
use crate::domain::util::{Backoff, error_chain};
use crate::health::Condition;

/// `None` if Docker is unreachable.
pub async fn observe(context: &Context, task: &Task, index: usize, after: Step) -> Option<Outcome> {
    let (name, began) = (task.containers[index].docker_ref(), Instant::now());
    let mut backoff = Backoff::new(RETRY_DELAY, Duration::from_mins(1), 2.0);
    loop {
        match context.docker.observe(name).await {
            // A create from before a crash may still be in progress, or may have failed and left its name
            // reserved.
            Ok(None)
                if after == Step::Create && began.elapsed() > context.config.create_timeout =>
            {
                return Some(Outcome::Failed(Failure::new(
                    FailureKind::Create,
                    format!("Docker reports the name {name} as in use, but has no such container"),
                )));
            }
            Ok(None) if after == Step::Create => {}
            Ok(None) => return Some(Outcome::Observed(None)),
            Ok(Some(mut seen)) => {
                seen.host_event = host_event(context, seen.phase).await;
                return Some(Outcome::Observed(Some(seen.into())));
            }
            Err(_) if !docker_answers(context).await => return None,
            Err(error) => tracing::warn!(
                task_id = task.spec.arn.id(),
                "Cannot inspect {name}: {}",
                error_chain(&error)
            ),
        }
        sleep(backoff.next_delay()).await;
    }
}

/// How an exit relates to a restart of Docker or of the host.
async fn host_event(context: &Context, phase: ContainerPhase) -> Option<HostEvent> {
    let ContainerPhase::Exited { started_at, finished_at, .. } = phase else { return None };
    // The clock may have been set since the agent started.
    let booted_at = context.kernel.booted_at();
    if finished_at < booted_at {
        return Some(HostEvent::RebootAfterExit);
    }
    if started_at < booted_at {
        return Some(HostEvent::Reboot);
    }
    // A running agent inspects an exit at once, unless Docker is going down. An exit from before both the
    // agent's and Docker's start could have had any cause.
    let docker_started_at = context.docker.up_since()?;
    let has_ended_with_docker = started_at < docker_started_at
        && finished_at >= context.started_at.min(docker_started_at)
        && !context.docker.has_live_restore().await;
    has_ended_with_docker.then_some(HostEvent::DockerRestart)
}

pub async fn docker_answers(context: &Context) -> bool {
    context.docker_monitor.is_up()
        && !context.health.has(Condition::DockerUnresponsive)
        && context.docker.ping().await.is_ok()
}
