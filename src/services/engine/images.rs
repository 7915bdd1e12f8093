//! Getting an image onto the host, under the operator's pull behaviour.

use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use tokio::time::Instant;

use super::Context;
use super::steps::ReportProgress;
use crate::domain::config::PullBehavior;
use crate::domain::task::{
    Container, ContainerKind, Failure, FailureKind, ImageRef, Outcome, Registry, StepProgress, Task,
};
use crate::domain::util::{Backoff, Login, error_chain};
use crate::platform::docker::{DockerError, Image};

/// A burst of pulls costs one listing of the images.
const PRUNE_DELAY: Duration = Duration::from_secs(5);

pub async fn resolve(
    context: &Context,
    task: &Task,
    index: usize,
    report: ReportProgress<'_>,
) -> Result<Outcome, Failure> {
    let image = &task.spec.containers[index].image;
    let failure = |error| Failure::new(FailureKind::Manifest, error_chain(&error));
    let reference = ImageRef::parse(image);
    let may_use_cache = match context.config.pull_behavior {
        PullBehavior::Default | PullBehavior::Always => false,
        PullBehavior::Once => context.records.was_pulled(image),
        PullBehavior::PreferCached => true,
    };
    let cached =
        if may_use_cache { context.docker.image(image).await.map_err(failure)? } else { None };
    // For a task that was taken over, a digest may already have been reported to ECS.
    let settled = reference.digest.or(task.containers[index].image_digest.as_deref());
    let is_reported_image = |cached: &Image| {
        reference.digest.is_some() || settled.is_none_or(|digest| has_digest(cached, digest))
    };
    let cached = cached.filter(is_reported_image);
    let digest = match (settled, &cached) {
        (Some(digest), _) => Some(digest.to_owned()),
        (None, Some(cached)) => reference.digest_among(&cached.repo_digests),
        (None, None) => {
            let backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(5), 3.0);
            let tagged = format!("{}:{}", reference.repository, reference.tag);
            let login = login(context, task, index).await?;
            retry(9, backoff, context.config.manifest_timeout, report, || {
                context.docker.registry_digest(&tagged, login.as_ref())
            })
            .await
            .map_err(failure)?
        }
    };
    // Report a digest to ECS only if the container is certain to have it. A failed pull may use the cached
    // image.
    if let (Some(digest), None, None) = (&digest, settled, &cached)
        && !context.config.pull_behavior.failure_stops_the_task()
        && let Some(fallback) = context.docker.image(image).await.map_err(failure)?
        && !has_digest(&fallback, digest)
    {
        return Ok(Outcome::ResolvedWithFallback { digest: digest.clone() });
    }
    Ok(Outcome::Resolved { digest, needs_pull: cached.is_none() })
}

pub async fn pull(
    context: &Context,
    task: &Task,
    index: usize,
    report: ReportProgress<'_>,
) -> Result<(), Failure> {
    let (image, container) = (&task.spec.containers[index].image, &task.containers[index]);
    let digest = container.digest_to_pull.as_deref().or(container.image_digest.as_deref());
    let (config, reference) = (&context.config, ImageRef::parse(image));
    // The registry has just named this digest, so a pull would only ask it again.
    if config.pull_behavior == PullBehavior::Default
        && reference.digest.is_none()
        && let Ok(Some(_)) = id_if_reported(context, image, container).await
    {
        record_pull(context, image);
        return Ok(());
    }
    let login = login(context, task, index).await?;
    let backoff = Backoff::new(Duration::from_millis(1100), Duration::from_secs(5), 2.0);
    let attempt = || {
        context.docker.pull(
            reference,
            digest.or(reference.digest),
            login.as_ref(),
            config.pull_inactivity_timeout,
        )
    };
    let began = Instant::now();
    let pulled = retry(5, backoff, config.pull_timeout, report, attempt).await;
    pulled.map_err(|error| Failure::new(FailureKind::Pull, error_chain(&error)))?;
    context.metrics.pull_seconds.observe(began.elapsed().as_secs_f64());
    record_pull(context, image);
    Ok(())
}

fn record_pull(context: &Context, image: &str) {
    if !context.records.was_pulled(image) {
        context.records.set_pulled(image, true);
        context.new_image.notify_one();
    }
}

/// The `repository@digest` name of the image reported to ECS, if the task definition's name could refer to a
/// different image.
pub fn pinned_name(task: &Task, index: usize) -> Option<String> {
    let spec = &task.spec.containers[index];
    let reference = ImageRef::parse(&spec.image);
    let digest = task.containers[index].image_digest.as_ref()?;
    (spec.kind == ContainerKind::Normal && reference.digest.is_none())
        .then(|| format!("{}@{digest}", reference.repository))
}

/// The id of the image called `name`, if that has the container's reported digest.
pub async fn id_if_reported(
    context: &Context,
    name: &str,
    container: &Container,
) -> Result<Option<String>, DockerError> {
    let digest = container.image_digest.as_deref().unwrap_or_default();
    let image = context.docker.image(name).await?;
    Ok(image.filter(|image| has_digest(image, digest)).map(|image| image.id))
}

fn has_digest(image: &Image, digest: &str) -> bool {
    image.repo_digests.iter().any(|name| ImageRef::parse(name).digest == Some(digest))
}

/// Prunes the record of pulls, which the pull behaviour `once` uses, of images that Docker no longer has.
pub async fn keep_pruning_pull_records(context: Arc<Context>) {
    loop {
        let names = context.records.pulled_images();
        if !names.is_empty()
            && let Ok(images) = context.docker.images().await
        {
            let present = images.iter().flat_map(|it| it.tags.iter().chain(&it.repo_digests));
            let present: Vec<_> = present.map(|name| ImageRef::parse(name)).collect();
            let is_gone =
                |name: &&String| !present.iter().any(|it| it.is_same_as(ImageRef::parse(name)));
            names.iter().filter(is_gone).for_each(|name| context.records.set_pulled(name, false));
        }
        context.new_image.notified().await;
        tokio::time::sleep(PRUNE_DELAY).await;
    }
}

async fn login(context: &Context, task: &Task, index: usize) -> Result<Option<Login>, Failure> {
    let is_ecr = matches!(task.spec.containers[index].features.registry, Some(Registry::Ecr(_)));
    let kind = if is_ecr { FailureKind::EcrLogin } else { FailureKind::Pull };
    context
        .features
        .login(task, index)
        .await
        .map_err(|error| Failure::new(kind, error_chain(&*error)))
}

async fn retry<T, F>(
    max_attempts: usize,
    backoff: Backoff,
    deadline: Duration,
    report: ReportProgress<'_>,
    attempt: impl Fn() -> F,
) -> Result<T, DockerError>
where
    F: Future<Output = Result<T, DockerError>>,
{
    // The caller handles an outage of Docker.
    let is_transient = |error: &DockerError| !error.is_permanent() && !error.is_outage();
    let mut next = 1;
    let show = |error: &DockerError, _| {
        next += 1;
        report(StepProgress::Retrying {
            attempt: next,
            max_attempts,
            last_error: error_chain(error),
        });
    };
    let attempts = attempt.retry(backoff.take(max_attempts - 1)).when(is_transient).notify(show);
    tokio::time::timeout(deadline, attempts).await.unwrap_or(Err(DockerError::Timeout(deadline)))
}
