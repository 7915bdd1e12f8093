//! Running one step, and returning its outcome.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::inbox::{Mailbox, TaskMessage};
use super::inspect::{docker_answers, observe};
use super::stop::stop;
use super::{Context, images, launch};
use crate::domain::task::{
    Container, ContainerKind, Failure, FailureKind, Outcome, Status, Step, StepProgress, Task,
};
use crate::domain::util::error_chain;
use crate::features::{self, FeatureError, TaskFailure, is_bus_outage};
use crate::health::Condition;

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
    // Boxed, so that each step in progress takes the memory that it needs, and not that of the largest.
    let attempt = match step {
        Step::Resolve if spec.kind != ContainerKind::Normal => {
            let digest = context.features.image_digest(spec);
            Ok(Some(Outcome::Resolved { digest, needs_pull: false }))
        }
        Step::Resolve => Box::pin(images::resolve(context, task, index, report))
            .await
            .map(Some)
            .map_err(Outcome::Failed),
        Step::Pull => Box::pin(images::pull(context, task, index, report))
            .await
            .map(|()| Some(Outcome::Pulled))
            .map_err(Outcome::Failed),
        Step::Create => Box::pin(launch::create(context, task, index)).await,
        Step::Start => Box::pin(launch::start(context, task, index)).await,
        Step::Provision => match context.features.set_up_network(task, index).await {
            Ok(address) => Ok(Some(Outcome::Provisioned(address))),
            Err(error) => Err(hook_failure(FailureKind::Network, &error)),
        },
        Step::Stop => {
            Box::pin(stop(context, task, index, mailbox)).await;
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
        if !task.has_active_containers() {
            // On a full disk preparation continues, so that the task fails with that reason.
            let may_continue = || context.records.is_saved(arn) || health.has(Condition::DiskFull);
            let _ = timeout(RETRY_DELAY, context.records.until_saved(arn)).await;
            if context.registry.is_stopping(arn) {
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
        if context.registry.is_stopping(arn) || (!is_host_problem && docker_answers(context).await)
        {
            return Err(features::stop_reason(&error));
        }
        sleep(RETRY_DELAY).await;
    }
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
