//! Removing a stopped task's resources. Its record is removed last, so cleanup resumes after a crash.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Context;
use crate::domain::config;
use crate::domain::task::{Task, TaskArn};
use crate::domain::util::{Backoff, error_chain};
use crate::features::FeatureError;

/// Until the stop has been reported to ECS, the containers are the operator's only evidence.
const REPORT_TIMEOUT: Duration = Duration::from_hours(72);

/// The jitter is derived from the ARN, so every driver of a task computes the same delay.
pub fn delay(arn: &TaskArn, config: &config::Tasks) -> Duration {
    let fraction = fastrand::Rng::with_seed(arn.uuid_for("cleanup").as_u64_pair().1).f64();
    config.cleanup_wait.saturating_add(config.cleanup_jitter.mul_f64(fraction))
}

pub async fn run(context: &Context, task: &Task) {
    let arn = &task.spec.arn;
    let reported = async {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30), 1.5);
        while context.records.has_reports(arn) {
            sleep(backoff.next_delay()).await;
        }
    };
    let _ = timeout(REPORT_TIMEOUT, reported).await;

    let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_hours(1), 2.0);
    while let Err(error) = remove(context, task).await {
        tracing::warn!(
            task_id = arn.id(),
            "Task {}: Cannot clean up yet: {}",
            arn.short_id(),
            error_chain(&*error)
        );
        sleep(backoff.next_delay()).await;
    }
    let mut retired = task.clone();
    retired.compact_if_stopped();
    context.records.retire(retired.into());
    context.registry.remove(arn);
    tracing::info!(task_id = arn.id(), "Task {}: Cleaned up", arn.short_id());
}

async fn remove(context: &Context, task: &Task) -> Result<(), FeatureError> {
    context.docker_monitor.until_up().await;
    // A task that was never admitted has nothing on the host, and its names may not even be valid.
    if !task.admitted {
        return Ok(());
    }
    // Includes containers without an id: a create may have succeeded although its response was lost.
    for container in &task.containers {
        context.docker.remove(container.docker_ref()).await?;
    }
    context.features.clean_up(task).await
}
