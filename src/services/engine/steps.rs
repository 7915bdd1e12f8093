//! Running one step, and returning its outcome.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::inbox::{Mailbox, TaskMessage};
use super::{Context, images, launch};
use crate::domain::task::{
    Container, ContainerKind, ContainerPhase, Failure, FailureKind, HostEvent, Outcome, Status,
    Step, StepProgress, Task,
};
use crate::domain::util::{Backoff, error_chain};
use crate::features::{self, FeatureError, TaskFailure, is_bus_outage};
use crate::health::Condition;
use crate::platform::docker::DockerError;

/// The delay before a step with no definite outcome is planned again.
pub const RETRY_DELAY: Duration = Duration::from_secs(1);

/// `Ok(None)` if Docker became unreachable. An `Err` may still be caused by the host, not the container.
pub type Attempt = Result<Option<Outcome>, Outcome>;

pub type ReportProgress<'a> = &'a (dyn Fn(StepProgress) + Sync);

pub async fn run(
    context: &Context,
    task: &Task,
    index: usize,
    step: Step,
    mailbox: &Mailbox,
) -> Outcome {
    let report: ReportProgress = &|it| mailbox.send(TaskMessage::Progress(index, step, it));
    if !context.docker_monitor.is_up() {
        // By the time that Docker is back, the step may no longer be wanted.
        context.docker_monitor.until_up().await;
        return Outcome::Interrupted;
    }
    let spec = &task.spec.containers[index];
    let attempt = match step {
        Step::Resolve if spec.kind != ContainerKind::Normal => {
            let digest = context.features.image_digest(spec);
            Ok(Some(Outcome::Resolved { digest, needs_pull: false }))
        }
        Step::Resolve => {
            images::resolve(context, task, index, report).await.map(Some).map_err(Outcome::Failed)
        }
        Step::Pull => images::pull(context, task, index, report)
            .await
            .map(|()| Some(Outcome::Pulled))
            .map_err(Outcome::Failed),
        Step::Create => launch::create(context, task, index).await,
        Step::Start => launch::start(context, task, index).await,
        Step::Provision => match context.features.set_up_network(task, index).await {
            Ok(address) => Ok(Some(Outcome::Provisioned(address))),
            Err(error) => Err(hook_failure(FailureKind::Network, &error)),
        },
        Step::Stop => {
            stop(context, task, index, mailbox).await;
            Ok(observe(context, task, index, step).await)
        }
        Step::Inspect => Ok(observe(context, task, index, step).await),
    };
    match attempt {
        Ok(Some(outcome)) => return outcome,
        Err(Outcome::Interrupted) | Ok(None) => {}
        Err(_) if is_host_at_fault(context, &task.containers[index]).await => {}
        Err(failed) => {
            // After a failed lookup, the pull is usually still tried.
            let is_last_chance = context.config.pull_behavior.failure_stops_the_task();
            if step == Step::Pull || (step == Step::Resolve && is_last_chance) {
                context.metrics.pull_failures.inc();
            }
            return failed;
        }
    }
    sleep(RETRY_DELAY).await;
    Outcome::Interrupted
}

/// An error from a Docker that is going down, or from a host that is stalled, says nothing about the container.
async fn is_host_at_fault(context: &Context, container: &Container) -> bool {
    context.features.check_disks().await;
    let health = context.health.current();
    // A full disk refuses new tasks, but a restart in a running task waits.
    let is_restart = container.status == Status::Running;
    health.blocks_new_tasks()
        || (is_restart && health.has(Condition::DiskFull))
        || !docker_answers(context).await
}

/// The error is the task's stop reason.
pub async fn prepare(context: &Context, task: &Task, mailbox: &Mailbox) -> Result<(), String> {
    context.tasks_allowed.wait().await;
    context.firewall_ready.wait().await;
    let (arn, health) = (&task.spec.arn, &context.health);
    loop {
        if !task.is_live() {
            // On a full disk preparation continues, so that the task fails with that reason.
            let may_continue = || context.records.is_saved(arn) || health.has(Condition::DiskFull);
            let _ = timeout(RETRY_DELAY, context.records.until_saved(arn)).await;
            if is_stopping(context, task) {
                return Ok(());
            }
            if !may_continue() || health.current().blocks_new_tasks() {
                sleep(RETRY_DELAY).await;
                continue;
            }
        }
        context.docker_monitor.until_up().await;
        let report = |features| mailbox.send(TaskMessage::Preparing(features));
        let Err(error) = context.features.prepare(task, report).await else { return Ok(()) };
        let is_host_problem = is_bus_outage(&error) || health.current().blocks_new_tasks();
        if is_stopping(context, task) || (!is_host_problem && docker_answers(context).await) {
            return Err(features::stop_reason(&error));
        }
        sleep(RETRY_DELAY).await;
    }
}

pub fn is_stopping(context: &Context, task: &Task) -> bool {
    context.registry.task(&task.spec.arn).is_none_or(|task| task.stopping)
}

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

async fn docker_answers(context: &Context) -> bool {
    context.docker_monitor.is_up()
        && !context.health.has(Condition::DockerUnresponsive)
        && context.docker.ping().await.is_ok()
}

/// A container counts as stopped only when Docker says so. Until then this step is planned repeatedly.
async fn stop(context: &Context, task: &Task, index: usize, mailbox: &Mailbox) {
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

pub fn hook_failure(kind: FailureKind, error: &FeatureError) -> Outcome {
    if is_bus_outage(error) {
        Outcome::Interrupted
    } else if error.is::<TaskFailure>() {
        Outcome::ResourceFailed(features::stop_reason(error))
    } else {
        Outcome::Failed(Failure::new(kind, error_chain(&**error)))
    }
}
