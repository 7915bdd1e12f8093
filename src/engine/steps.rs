//! Carrying out one step, and saying what came of it.

use std::time::Duration;

use tokio::time::Instant;

use super::{Context, images};
use crate::base::{Backoff, with_causes};
use crate::docker::DockerError;
use crate::features::{FeatureError, TaskWide};
use crate::hub;
use crate::task::{
    ContainerKind, ContainerRequest, Failure, FailureKind, Outcome, RequestContext, Status, Step,
    Task,
};

/// Before a step that got no clear answer is planned again.
const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(context: &Context, task: &Task, index: usize, step: Step) -> Outcome {
    if !context.presence.is_up() {
        // By the time that Docker is back, the step may no longer be wanted.
        context.presence.until_up().await;
        return Outcome::Interrupted;
    }
    let spec = &task.spec.containers[index];
    let failed = match step {
        Step::Resolve if spec.kind != ContainerKind::Normal => {
            return Outcome::Resolved {
                digest: context.features.image_digest(spec),
                needs_pull: false,
            };
        }
        Step::Resolve => match images::resolve(context, task, index).await {
            Ok(outcome) => return outcome,
            Err(failure) => Some(Outcome::Failed(failure)),
        },
        Step::Pull => match images::pull(context, task, index).await {
            Ok(()) => return Outcome::Pulled,
            Err(failure) => Some(Outcome::Failed(failure)),
        },
        Step::Create => create(context, task, index).await.err(),
        Step::Start => start(context, task, index).await.err(),
        Step::Provision => match context.features.provision(task, index).await {
            Ok(address) => return Outcome::Provisioned(address),
            Err(error) => {
                Some(Outcome::Failed(Failure::new(FailureKind::Network, with_causes(&*error))))
            }
        },
        Step::Stop => {
            stop(context, task, index).await;
            None
        }
        Step::Inspect => None,
    };
    match failed {
        // An error from a Docker that is going down says nothing about the container.
        Some(outcome) if docker_answers(context).await => return outcome,
        Some(_) => {}
        None => {
            if let Some(outcome) = observe(context, task, index, step).await {
                return outcome;
            }
        }
    }
    tokio::time::sleep(PAUSE).await;
    Outcome::Interrupted
}

pub async fn prepare(context: &Context, task: &Task) -> Result<(), String> {
    hub::until(&context.hub.tasks_are_held, false).await;
    context.hub.until_firewall().await;
    loop {
        context.presence.until_up().await;
        match context.features.prepare(task).await {
            Err(_) if !docker_answers(context).await => tokio::time::sleep(PAUSE).await,
            result => return result.map_err(|error| with_causes(&*error)),
        }
    }
}

/// `None` if Docker has gone away.
async fn observe(context: &Context, task: &Task, index: usize, after: Step) -> Option<Outcome> {
    let (name, began) = (&task.containers[index].docker_name, Instant::now());
    let mut backoff = Backoff::new(PAUSE, Duration::from_mins(1), 2.0);
    loop {
        match context.docker.observe(name).await {
            // A create from before a crash may still be under way, or may have died and left its name taken.
            Ok(None)
                if after == Step::Create && began.elapsed() > context.config.create_timeout =>
            {
                return Some(Outcome::Failed(Failure::new(
                    FailureKind::Create,
                    format!("Docker has the name {name} but no such container"),
                )));
            }
            Ok(None) if after == Step::Create => {}
            Ok(seen) => return Some(Outcome::Seen(seen.map(Box::new))),
            Err(_) if !docker_answers(context).await => return None,
            Err(error) => tracing::warn!(
                task_id = task.spec.arn.id(),
                "Cannot inspect {name}: {}",
                with_causes(&error)
            ),
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

async fn docker_answers(context: &Context) -> bool {
    context.presence.is_up() && context.docker.ping().await.is_ok()
}

async fn create(context: &Context, task: &Task, index: usize) -> Result<(), Outcome> {
    let request = request(context, task, index).await;
    let request = request.map_err(|error| refusal(FailureKind::Create, &error))?;
    let written_for = task.spec.containers[index].docker.api_version.as_deref();
    match context
        .docker
        .create(
            &task.containers[index].docker_name,
            request,
            written_for,
            context.config.create_timeout,
        )
        .await
    {
        // The name is this container's alone, so a clash means that an earlier attempt got through.
        Err(error) if error.has_status(409) => Ok(()),
        Err(error) if error.has_status(404) => {
            Err(Outcome::ImageMissing(failure(context, task, FailureKind::Create, &error)))
        }
        other => other
            .map_err(|error| Outcome::Failed(failure(context, task, FailureKind::Create, &error))),
    }
}

async fn request(
    context: &Context,
    task: &Task,
    index: usize,
) -> Result<ContainerRequest, FeatureError> {
    if task.containers[index].host_ports.len() != task.spec.published_ports(index).len() {
        return Err("the dynamic host port range has no room left".into());
    }
    let (cluster, instance_arn) =
        (context.identity.cluster.as_str(), &context.identity.instance_arn);
    let mut request =
        ContainerRequest::build(task, index, &RequestContext { cluster, instance_arn });
    context.features.amend(task, index, &mut request).await?;
    Ok(request)
}

async fn start(context: &Context, task: &Task, index: usize) -> Result<(), Outcome> {
    let ready = context.features.before_start(task, index).await;
    ready.map_err(|error| refusal(FailureKind::Start, &error))?;
    // Docker notes a start only once the process runs, so after a restart it may not know of one.
    let container = &task.containers[index];
    let has_restarted = |asked| context.docker.up_since() != Some(asked);
    if container.status == Status::Created && container.start_asked_of.is_some_and(has_restarted) {
        let why = "Docker went down while starting it, and cannot tell whether it has run";
        return Err(Outcome::Failed(Failure::new(FailureKind::Start, why)));
    }
    let started = context.docker.start(&container.docker_name, context.config.start_timeout).await;
    started.map_err(|error| Outcome::Failed(failure(context, task, FailureKind::Start, &error)))
}

/// Only Docker's word makes a container stopped. Until then the step is planned again and again.
async fn stop(context: &Context, task: &Task, index: usize) {
    let (spec, name) = (&task.spec.containers[index], &task.containers[index].docker_name);
    let (task_id, container_name) = (task.spec.arn.id(), spec.name.as_str());
    if let Err(error) = context.features.before_stop(task, index).await {
        tracing::warn!(
            task_id,
            container_name,
            "Stopping {name} all the same: {}",
            with_causes(&*error)
        );
    }
    let Err(error) =
        context.docker.stop(name, spec.stop_timeout.unwrap_or(context.config.stop_timeout)).await
    else {
        return;
    };
    tracing::warn!(task_id, container_name, "Cannot stop {name} yet: {}", with_causes(&error));
    // After any other error the container may not have had its grace.
    if matches!(error, DockerError::Timeout(_)) {
        context.docker.kill(name).await.unwrap_or_default();
    }
    tokio::time::sleep(PAUSE).await;
}

fn refusal(kind: FailureKind, error: &FeatureError) -> Outcome {
    let cause = with_causes(&**error);
    if error.is::<TaskWide>() {
        Outcome::Unprovided(cause)
    } else {
        Outcome::Failed(Failure::new(kind, cause))
    }
}

fn failure(context: &Context, task: &Task, kind: FailureKind, error: &DockerError) -> Failure {
    let kind = if matches!(error, DockerError::Timeout(_)) { FailureKind::Timeout } else { kind };
    Failure::new(kind, context.features.redact(task, with_causes(error)))
}
