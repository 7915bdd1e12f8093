use std::time::Duration;

use bollard::errors::Error;
use bollard::models::{
    ContainerCreateBody, ContainerInspectResponse, ContainerSummary, ContainerSummaryStateEnum,
};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions,
    StopContainerOptions,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use jiff::Timestamp;

use super::api_version::ApiVersion;
use super::error::{if_present, within};
use super::{Docker, DockerError, QUICK, SLOW, Sandbox, filters, inspect};
use crate::task::{ContainerRequest, HealthCheck, Observation, Survivor, TaskArn, labels};

/// How long Docker may take over a stop, beyond the container's own grace.
const STOP_MARGIN: Duration = Duration::from_mins(2);

/// Any container on the host, a task's or not.
pub struct Listed {
    pub id: String,
    pub name: String,
    pub image_id: String,
    pub is_running: bool,
    /// These two are from its labels, and empty unless it is a task's.
    pub task_arn: String,
    pub name_in_task: String,
}

impl Docker {
    /// `written_for` is the API version of the task's raw objects, which decides some defaults.
    pub async fn create(
        &self,
        name: &str,
        request: ContainerRequest,
        written_for: Option<&str>,
        deadline: Duration,
    ) -> Result<(), DockerError> {
        let version = self
            .daemon()
            .api
            .nearest(written_for.and_then(ApiVersion::parse).unwrap_or(ApiVersion::BOLLARD));
        // bollard's typed body would drop or refuse parts of what ECS sent, so ours replaces it.
        let body = Bytes::from(request.into_body().to_string());
        let client = self.client().await?.clone().with_request_modifier(move |request| {
            version.stamp(request).map(|_| bollard::body_full(body.clone()))
        });
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        within(deadline, client.create_container(Some(options), ContainerCreateBody::default()))
            .await
            .map(drop)
    }

    pub async fn start(&self, name: &str, deadline: Duration) -> Result<(), DockerError> {
        within(deadline, self.api().await?.start_container(name, None)).await
    }

    /// Sends the stop signal, and SIGKILL after `grace`.
    pub async fn stop(&self, name: &str, grace: Duration) -> Result<(), DockerError> {
        let options = StopContainerOptions {
            t: Some(grace.as_secs().try_into().unwrap_or(i32::MAX)),
            signal: None,
        };
        if_present(
            within(grace + STOP_MARGIN, self.api().await?.stop_container(name, Some(options)))
                .await,
        )
        .map(drop)
    }

    pub async fn kill(&self, name: &str) -> Result<(), DockerError> {
        if_present(within(QUICK, self.api().await?.kill_container(name, None)).await).map(drop)
    }

    /// Also removes its anonymous volumes.
    pub async fn remove(&self, name: &str) -> Result<(), DockerError> {
        self.remove_with(name, false).await
    }

    /// Kills it if it is running.
    pub async fn destroy(&self, name: &str) -> Result<(), DockerError> {
        self.remove_with(name, true).await
    }

    async fn remove_with(&self, name: &str, force: bool) -> Result<(), DockerError> {
        let options = RemoveContainerOptions { v: true, force, ..Default::default() };
        if_present(within(SLOW, self.api().await?.remove_container(name, Some(options))).await)
            .map(drop)
    }

    pub async fn observe(&self, name: &str) -> Result<Option<Observation>, DockerError> {
        Ok(self.inspect(name).await?.map(inspect::observation))
    }

    /// Also one that has not changed Docker's verdict, or comes before it has any.
    pub async fn last_check(&self, name: &str) -> Result<Option<HealthCheck>, DockerError> {
        let state = self.inspect(name).await?.and_then(|container| container.state);
        Ok(state.as_ref().and_then(inspect::last_check).map(|(_, check)| check))
    }

    /// `None` unless the container is running.
    pub async fn sandbox(&self, name: &str) -> Result<Option<Sandbox>, DockerError> {
        Ok(self.inspect(name).await?.and_then(inspect::sandbox))
    }

    /// Returns the exit code, whenever that may be.
    pub async fn until_exit(&self, name: &str) -> Result<i64, DockerError> {
        match self.api().await?.wait_container(name, None).boxed().next().await {
            Some(Ok(exit)) => Ok(exit.status_code),
            Some(Err(Error::DockerContainerWaitError { code, .. })) => Ok(code),
            Some(Err(error)) => Err(error.into()),
            None => Err(DockerError::MidStream("Docker went away".into())),
        }
    }

    /// Lines of standard output and error as they come, each with its time, from the second of
    /// `since` on.
    pub fn output(
        &self,
        name: &str,
        since: Timestamp,
    ) -> impl Stream<Item = Result<(Timestamp, Bytes), DockerError>> {
        let options = LogsOptions {
            follow: true,
            stdout: true,
            stderr: true,
            timestamps: true,
            since: since.as_second().try_into().unwrap_or_default(),
            ..Default::default()
        };
        self.versioned().logs(name, Some(options)).map(|line| Ok(dated(line?.into_bytes())))
    }

    pub async fn containers(&self) -> Result<Vec<Listed>, DockerError> {
        let options = ListContainersOptions { all: true, ..Default::default() };
        let listing = within(QUICK, self.api().await?.list_containers(Some(options))).await?;
        let listed = listing.into_iter().map(|container| {
            // A link gives it a further name, under the other container's.
            let mut names =
                container.names.iter().flatten().map(|name| name.trim_start_matches('/'));
            let label = |name| container.labels.as_ref()?.get(name).cloned();
            Listed {
                task_arn: label(labels::TASK_ARN).unwrap_or_default(),
                name_in_task: label(labels::CONTAINER_NAME).unwrap_or_default(),
                id: container.id.unwrap_or_default(),
                name: names.find(|name| !name.contains('/')).unwrap_or_default().to_owned(),
                image_id: container.image_id.unwrap_or_default(),
                is_running: container.state == Some(ContainerSummaryStateEnum::RUNNING),
            }
        });
        Ok(listed.collect())
    }

    /// Every container that was made for this container instance.
    pub async fn survivors(&self, instance_arn: &str) -> Result<Vec<Survivor>, DockerError> {
        let mut survivors = Vec::new();
        for id in self.made_for(instance_arn, &[]).await?.into_iter().filter_map(|it| it.id) {
            survivors.extend(self.inspect(&id).await?.map(inspect::survivor));
        }
        Ok(survivors)
    }

    /// The task and the id of each of those that has never been started.
    pub async fn unstarted(
        &self,
        instance_arn: &str,
    ) -> Result<Vec<(TaskArn, String)>, DockerError> {
        let entry = |listed: ContainerSummary| {
            Some((TaskArn::parse(listed.labels?.get(labels::TASK_ARN)?).ok()?, listed.id?))
        };
        Ok(self.made_for(instance_arn, &["created"]).await?.into_iter().filter_map(entry).collect())
    }

    /// With no `states`, in any state.
    async fn made_for(
        &self,
        instance_arn: &str,
        states: &[&str],
    ) -> Result<Vec<ContainerSummary>, DockerError> {
        let label = format!("{}={instance_arn}", labels::INSTANCE);
        let filters = filters([("label", &[&label]), ("status", states)]);
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        within(QUICK, self.api().await?.list_containers(Some(options))).await
    }

    async fn inspect(&self, name: &str) -> Result<Option<ContainerInspectResponse>, DockerError> {
        if_present(within(QUICK, self.api().await?.inspect_container(name, None)).await)
    }
}

fn dated(line: Bytes) -> (Timestamp, Bytes) {
    let split = line.iter().position(|&byte| byte == b' ').and_then(|space| {
        Some((str::from_utf8(&line[..space]).ok()?.parse().ok()?, line.slice(space + 1..)))
    });
    split.unwrap_or_else(|| (Timestamp::now(), line))
}
