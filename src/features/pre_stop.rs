//! `x-ecsd.pre-stop`: runs a command in a container before its stop signal.

use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{Capability, Feature, FeatureContext, FeatureError, TaskHandle, wall_clock};
use crate::domain::task::{EventKind, Label, Task};
use crate::domain::util::{self, error_chain};
use crate::health::Outcomes;
use crate::platform::docker::{Docker, DockerError, ExecState};
use crate::platform::linux::run_files::RunDirectory;

/// Under `/run`, since a stop must not wait for the disk. No container outlives a reboot either.
const RUNS: RunDirectory = RunDirectory("pre-stop");
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const OUTAGE_RETRY_DELAY: Duration = Duration::from_secs(1);
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Saved before the command starts. Docker starts an exec only once, so no restart can repeat it.
#[derive(Serialize, Deserialize)]
struct Run {
    /// `None` once the outcome has been recorded.
    exec_id: Option<String>,
    deadline: Timestamp,
}

#[derive(Debug, thiserror::Error)]
enum CommandError {
    #[error(transparent)]
    Docker(#[from] DockerError),
    #[error("it was not started, because its exec id could not be saved under /run/ecsd")]
    Unsaved,
}

/// The names are those in the metrics.
#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
enum Outcome {
    Succeeded,
    Failed,
    TimedOut,
}

pub struct PreStop {
    docker: Docker,
    default_timeout: Duration,
    outcomes: Outcomes,
}

impl PreStop {
    pub fn new(host: &FeatureContext) -> Self {
        Self {
            docker: host.docker.clone(),
            default_timeout: host.config.tasks.stop_timeout,
            outcomes: host.metrics.pre_stop_commands.clone(),
        }
    }

    /// Returns the command's exit code. With live restore, a container outlasts a restart of Docker.
    async fn run(
        &self,
        task: &Task,
        index: usize,
        command: &[String],
        deadline: Timestamp,
    ) -> Result<i64, CommandError> {
        loop {
            match self.attempt(task, index, command, deadline).await {
                Err(CommandError::Docker(error)) if error.is_outage() => {
                    sleep(OUTAGE_RETRY_DELAY).await
                }
                result => return result,
            }
        }
    }

    async fn attempt(
        &self,
        task: &Task,
        index: usize,
        command: &[String],
        deadline: Timestamp,
    ) -> Result<i64, CommandError> {
        let saved_id = || RUNS.read::<Run>(&file_name(task, index))?.exec_id;
        if saved_id().is_none() {
            let container = task.containers[index].docker_ref();
            let exec_id = Some(self.docker.create_exec(container, None, command.into()).await?);
            RUNS.write(&file_name(task, index), &Run { exec_id, deadline });
        }
        let id = saved_id().ok_or(CommandError::Unsaved)?;
        if self.docker.exec_state(&id).await? == ExecState::Created {
            self.docker.start_exec(&id).await?;
        }
        loop {
            match self.docker.exec_state(&id).await? {
                ExecState::Exited(code) => return Ok(code),
                ExecState::Created | ExecState::Running => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// Docker learns of a container's exit a moment after that of its other processes.
    async fn is_exiting(&self, task: &Task, index: usize) -> bool {
        let exit = self.docker.until_exit(task.containers[index].docker_ref());
        matches!(tokio::time::timeout(EXIT_TIMEOUT, exit).await, Ok(Ok(_)))
    }

    async fn has_exited(&self, task: &Task, index: usize) -> bool {
        matches!(self.docker.sandbox(task.containers[index].docker_ref()).await, Ok(None))
    }
}

fn file_name(task: &Task, index: usize) -> String {
    format!("{}-{index}", task.spec.arn.id())
}

#[async_trait]
impl Feature for PreStop {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::for_label(Label::PreStop)]
    }

    async fn before_stop(
        &self,
        task: &Task,
        index: usize,
        handle: &TaskHandle,
    ) -> Result<(), FeatureError> {
        let spec = &task.spec.containers[index];
        let Some(command) = &spec.extensions().pre_stop else { return Ok(()) };
        let timeout = spec.stop_timeout.unwrap_or(self.default_timeout);
        let deadline = match RUNS.read::<Run>(&file_name(task, index)) {
            Some(Run { exec_id: None, .. }) => return Ok(()),
            Some(begun) => begun.deadline,
            // An earlier release may have sent the signal.
            None if task.containers[index].kill_at.is_some() => return Ok(()),
            None if self.has_exited(task, index).await => return Ok(()),
            None => {
                handle.add_event(index, EventKind::Progress, "runs its pre-stop command");
                util::deadline(Timestamp::now(), timeout)
            }
        };
        handle.explain_wait(index, format!("{} has until {deadline:.0}", Label::PreStop));
        // After a long outage of the agent, the command may have finished in time.
        let min_deadline = util::deadline(Timestamp::now(), Duration::from_secs(1));
        let result = tokio::select! {
            result = self.run(task, index, command, deadline) => Some(result),
            () = wall_clock::sleep_until(deadline.max(min_deadline)) => None,
        };
        RUNS.write(&file_name(task, index), &Run { exec_id: None, deadline });

        let (outcome, text) = match result {
            Some(Ok(0)) => (Outcome::Succeeded, "succeeded".into()),
            None => (Outcome::TimedOut, format!("did not finish within {timeout:?}")),
            // A command such as `nginx -s quit` ends the container, and is killed with it.
            Some(
                Ok(137) | Err(CommandError::Docker(DockerError::Refused { status: 404 | 409, .. })),
            ) if self.is_exiting(task, index).await => {
                (Outcome::Succeeded, "ended with the container".into())
            }
            Some(Ok(code)) => (Outcome::Failed, format!("exited with code {code}")),
            Some(Err(error)) => (Outcome::Failed, format!("failed: {}", error_chain(&error))),
        };
        let kind = EventKind::warning_if(outcome != Outcome::Succeeded);
        handle.add_event(index, kind, format_args!("had a pre-stop command that {text}"));
        self.outcomes.count(outcome.into());
        Ok(())
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        let has_command =
            |index: &usize| task.spec.containers[*index].extensions().pre_stop.is_some();
        let containers = task.spec.known_to_ecs().filter(has_command);
        containers.for_each(|index| RUNS.remove(&file_name(task, index)));
        Ok(())
    }
}
