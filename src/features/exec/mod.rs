//! ECS Exec: the host's SSM agent is mounted into a container, and kept running there.

mod process;
mod ssm_files;

use std::iter::repeat_n;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use backon::Retryable;
use jiff::Timestamp;
use tokio::time::sleep;

use self::process::Process;
use super::{Capability, Feature, FeatureContext, FeatureError, TaskHandle, files, warn};
use crate::domain::task::{AgentStatus, Container, ContainerRequest, ExecAgent, Task};
use crate::domain::util::{Backoff, error_chain};
use crate::platform::docker::Docker;

const LOGS: &str = "/var/log/ecs/exec";
const POLL_INTERVAL: Duration = Duration::from_secs(20);
const START_TRIES: usize = 5;
/// An SSM agent that cannot run in its container, such as a read-only one, is unlikely to recover.
const RESTART_BACKOFF: Backoff = Backoff::new(POLL_INTERVAL, Duration::from_mins(15), 2.0);

pub struct Exec {
    docker: Docker,
    is_ipv6_only: bool,
    /// Whether the SSM agent was installed at start-up.
    is_installed: bool,
    started_at: Timestamp,
}

impl Exec {
    pub async fn detect(host: &FeatureContext<'_>) -> Self {
        Self {
            is_installed: ssm_files::newest().await.is_ok(),
            docker: host.docker.clone(),
            is_ipv6_only: host.config.aws.is_ipv6_only,
            started_at: Timestamp::now(),
        }
    }

    async fn add_mounts(
        &self,
        task: &Task,
        index: usize,
        agent: ExecAgent,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let (spec, name) = (&task.spec, &task.spec.containers[index].name);
        let is_ipv6_only = spec.eni.as_ref().map_or(self.is_ipv6_only, |eni| eni.is_ipv6_only());
        let mounts = ssm_files::files(agent, is_ipv6_only).await?;
        let logs =
            files::child(&Path::new(LOGS).join(spec.arn.id()), name.trim_start_matches('-'))?;
        files::make_directory(&logs).await?;
        for (source, inside) in mounts {
            request.bind(
                &source,
                &format!("{}{}/{inside}", ExecAgent::MOUNT_PREFIX, spec.arn.uuid_for(name)),
                &["ro"],
            );
        }
        request.bind(&logs, ssm_files::LOGS_INSIDE, &[]);
        Ok(())
    }

    async fn keep_running(&self, task: &Task, index: usize, handle: &TaskHandle) {
        let container = &task.containers[index];
        let mut reporter = StatusReporter { last: container.agent.clone(), index, handle };
        let Some(program) = program_in(container) else {
            let cause = ssm_files::newest().await.map_or_else(
                |error| error.to_string(),
                |_| "its files could not be mounted".into(),
            );
            return reporter.if_changed(false, format!("cannot start: {cause}"));
        };
        let mut verb = "started";
        // An earlier run of ecsd may have started the SSM agent.
        if container.running_since() < Some(self.started_at)
            && let Some(process) = Process::running(program).await
        {
            reporter.if_changed(true, verb.into());
            process.until_gone(POLL_INTERVAL).await;
            verb = "restarted";
        }
        let mut backoff = RESTART_BACKOFF;
        loop {
            let fault = match self.start(container.docker_ref(), program).await {
                Ok(process) => {
                    reporter.always(true, std::mem::replace(&mut verb, "restarted").into());
                    sleep(POLL_INTERVAL).await;
                    if process.is_alive() {
                        process.until_gone(POLL_INTERVAL).await;
                        backoff.reset();
                        continue;
                    }
                    format!("it exited within {POLL_INTERVAL:?} of its start")
                }
                Err(error) => error_chain(&*error),
            };
            reporter.if_changed(false, format!("the ECS Exec agent cannot run: {fault}"));
            sleep(backoff.next_delay()).await;
        }
    }

    async fn start(&self, container: &str, program: &str) -> Result<Process, FeatureError> {
        let exec = || self.docker.exec_as_root(container, program);
        Ok(Process::of(exec.retry(repeat_n(Duration::from_secs(1), START_TRIES - 1)).await?)?)
    }
}

/// The path of the SSM agent in the container, if it was mounted.
pub fn program_in(container: &Container) -> Option<&str> {
    let mounts = container.observed.iter().flat_map(|seen| &seen.mounts);
    let mut paths = mounts.map(|mount| mount.destination.as_str());
    paths.find(|path| path.starts_with(ExecAgent::MOUNT_PREFIX) && path.ends_with(ssm_files::AGENT))
}

/// Reports the status of one container's SSM agent to ECS.
struct StatusReporter<'a> {
    last: Option<AgentStatus>,
    index: usize,
    handle: &'a TaskHandle,
}

impl StatusReporter<'_> {
    fn always(&mut self, is_running: bool, event: String) {
        let status = AgentStatus { is_running, reason: format!("ExecuteCommandAgent {event}") };
        self.handle.set_agent_status(self.index, self.last.insert(status).clone());
    }

    fn if_changed(&mut self, is_running: bool, event: String) {
        if self.last.as_ref().is_none_or(|last| last.is_running != is_running) {
            self.always(is_running, event);
        }
    }
}

#[async_trait]
impl Feature for Exec {
    fn capabilities(&self) -> Vec<Capability> {
        Vec::from_iter(self.is_installed.then(|| Capability::new("execute-command")))
    }

    /// After a failure the container still runs, and ECS is told why ECS Exec does not work in it.
    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let Some(agent) = task.spec.containers[index].features.exec_agent else { return Ok(()) };

        let mounted = self.add_mounts(task, index, agent, request).await;
        mounted
            .unwrap_or_else(|error| warn(&task.spec.arn, "Continuing without ECS Exec", &*error));
        Ok(())
    }

    async fn while_running(
        &self,
        task: &Task,
        index: usize,
        handle: &TaskHandle,
    ) -> Result<(), FeatureError> {
        if task.spec.containers[index].features.exec_agent.is_some() {
            self.keep_running(task, index, handle).await;
        }
        Ok(())
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        Ok(files::remove_directory(&Path::new(LOGS).join(task.spec.arn.id())).await?)
    }
}
