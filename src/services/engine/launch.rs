//! The steps that create a container from the right image, and start it.

use std::pin::pin;

use tokio::time::timeout;

use super::inspect::observe;
use super::steps::{Attempt, RETRY_DELAY, hook_failure};
use super::{Context, images};
use crate::domain::task::{
    Container, ContainerRequest, Failure, FailureKind, Observation, Outcome, RequestContext,
    Status, Step, Task,
};
use crate::domain::util::error_chain;
use crate::features::FeatureError;
use crate::platform::docker::DockerError;

/// Monitors read a container's image name, so it is the task definition's unless that tag has moved.
pub async fn create(context: &Context, task: &Task, index: usize) -> Attempt {
    let (image, container) = (&task.spec.containers[index].image, &task.containers[index]);
    let pinned = images::pinned_name(task, index);
    // Docker refuses the lookup if the image name is invalid.
    if let Some(failure) = &container.pull_failure
        && let Ok(None) | Err(DockerError::Refused { .. }) =
            context.docker.image(pinned.as_ref().unwrap_or(image)).await
    {
        return Err(Outcome::ImageMissing(failure.clone()));
    }
    let request = request(context, task, index);
    let mut request =
        unless_stopped_while_stalled(context, task, FailureKind::Create, request).await?;
    let Some(pinned) = pinned else {
        return create_from(context, task, index, request).await;
    };
    let failed =
        |error| Outcome::Failed(failure(context, task, index, FailureKind::Create, &error));
    let tagged_id = images::id_if_reported(context, image, container).await.map_err(failed)?;
    let by_tag = tagged_id.is_some().then(|| request.clone());
    request.config.set("Image", pinned.as_str());

    let outcome =
        create_from(context, task, index, by_tag.unwrap_or_else(|| request.clone())).await?;
    // The tag may have moved meanwhile, or an earlier attempt may have made the container.
    if let Some(Outcome::Observed(Some(seen))) = &outcome
        && tagged_id.as_ref() != Some(&seen.image_id)
        && !has_reported_image(context, task, index, seen).await.map_err(failed)?
    {
        context.docker.remove(&seen.docker_id).await.map_err(failed)?;
        return create_from(context, task, index, request).await;
    }
    Ok(outcome)
}

async fn create_from(
    context: &Context,
    task: &Task,
    index: usize,
    request: ContainerRequest,
) -> Attempt {
    let (spec, container) = (&task.spec.containers[index], &task.containers[index]);
    let (written_for, deadline) =
        (spec.docker.api_version.as_deref(), context.config.create_timeout);
    match context.docker.create(&container.docker_name, request, written_for, deadline).await {
        // The name is unique to this container, so a conflict means that an earlier attempt succeeded.
        Err(error)
            if !error.has_status(409)
                && !succeeded_after_timeout(context, container, &error).await =>
        {
            let is_image_missing = error.has_status(404);
            let failure = failure(context, task, index, FailureKind::Create, &error);
            Err(if is_image_missing {
                Outcome::ImageMissing(failure)
            } else {
                Outcome::Failed(failure)
            })
        }
        _ => Ok(observe(context, task, index, Step::Create).await),
    }
}

async fn has_reported_image(
    context: &Context,
    task: &Task,
    index: usize,
    seen: &Observation,
) -> Result<bool, DockerError> {
    let Some(pinned) = images::pinned_name(task, index) else { return Ok(true) };
    let id = images::id_if_reported(context, &pinned, &task.containers[index]).await?;
    Ok(id.as_ref() == Some(&seen.image_id))
}

async fn request(
    context: &Context,
    task: &Task,
    index: usize,
) -> Result<ContainerRequest, FeatureError> {
    if task.containers[index].host_ports.len() != task.spec.published_ports(index).len() {
        return Err("the dynamic host port range has no free ports".into());
    }
    let (cluster, instance_arn) =
        (context.identity.cluster.as_str(), &context.identity.instance_arn);
    let mut request =
        ContainerRequest::build(task, index, &RequestContext { cluster, instance_arn });
    context.features.configure_container(task, index, &mut request).await?;
    Ok(request)
}

pub async fn start(context: &Context, task: &Task, index: usize) -> Attempt {
    let container = &task.containers[index];
    let failed = |error| Outcome::Failed(failure(context, task, index, FailureKind::Start, &error));
    if let Some(seen) = container.observed.as_ref().filter(|_| container.status == Status::Created)
        && !container.is_image_checked()
        && !has_reported_image(context, task, index, seen).await.map_err(failed)?
    {
        let why = "its image tag moved while it was being created, so it has the wrong image";
        return Err(Outcome::Failed(Failure::new(FailureKind::Start, why)));
    }
    let ready = context.features.before_start(task, index);
    unless_stopped_while_stalled(context, task, FailureKind::Start, ready).await?;
    // Docker records a start only once the process runs, so it may lose one if it restarts meanwhile.
    let has_restarted = |asked| context.docker.up_since() != Some(asked);
    if container.status == Status::Created && container.start_asked_of.is_some_and(has_restarted) {
        let why = "Docker went down while starting it, and cannot tell whether it has run";
        return Err(Outcome::Failed(Failure::new(FailureKind::Start, why)));
    }
    match context.docker.start(container.docker_ref(), context.config.start_timeout).await {
        Err(error) if !succeeded_after_timeout(context, container, &error).await => {
            Err(failed(error))
        }
        _ => Ok(observe(context, task, index, Step::Start).await),
    }
}

/// A stalled Docker may have completed the call just after the timeout.
async fn succeeded_after_timeout(
    context: &Context,
    container: &Container,
    error: &DockerError,
) -> bool {
    let progress = |seen: &Observation| seen.phase.started_at();
    matches!(error, DockerError::Timeout(_))
        && (context.docker.observe(container.docker_ref()).await).is_ok_and(|seen| {
            seen.as_ref().map(progress) > container.observed.as_ref().map(progress)
        })
}

/// A hook may be writing to a disk that is frozen, and a stop must not wait for that. `Features` cancels its
/// hooks itself, except in the simulation, where it has no registry.
async fn unless_stopped_while_stalled<T>(
    context: &Context,
    task: &Task,
    kind: FailureKind,
    hook: impl Future<Output = Result<T, FeatureError>>,
) -> Result<T, Outcome> {
    let mut hook = pin!(hook);
    loop {
        if let Ok(result) = timeout(RETRY_DELAY, &mut hook).await {
            return result.map_err(|error| hook_failure(kind, &error));
        }
        if context.health.current().blocks_new_tasks()
            && context.registry.is_stopping(&task.spec.arn)
        {
            return Err(Outcome::Interrupted);
        }
    }
}

fn failure(
    context: &Context,
    task: &Task,
    index: usize,
    kind: FailureKind,
    error: &DockerError,
) -> Failure {
    let kind = if matches!(error, DockerError::Timeout(_)) { FailureKind::Timeout } else { kind };
    Failure::new(kind, context.features.redact(task, index, error_chain(error)))
}
