//! Creating, running, listing and removing containers.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use bollard::BollardRequest;
use bollard::errors::Error as BollardError;
use bollard::query_parameters::{
    CreateContainerOptions, KillContainerOptions, ListContainersOptions, RemoveContainerOptions,
    RenameContainerOptions, StopContainerOptions,
};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;

use super::api_version::ApiVersion;
use super::client::{convert_reply, ignore_reply};
use super::error::if_present;
use super::inspect::Container;
use super::{Docker, DockerError, LONG_TIMEOUT, SHORT_TIMEOUT, Sandbox};
use crate::domain::task::{
    ContainerRequest, HealthCheck, Observation, RecoveredContainer, TaskArn, labels,
};

/// How long Docker may take to stop a container, beyond its grace period.
const STOP_MARGIN: Duration = Duration::from_mins(2);
/// A transient error must not lose a container's exit code.
const INSPECT_RETRY_DELAY: Duration = Duration::from_secs(2);

/// Any container on the host, whether or not it belongs to a task.
#[derive(Deserialize)]
#[serde(from = "Row")]
pub struct ListedContainer {
    pub id: String,
    pub name: String,
    pub image_id: String,
    pub is_running: bool,
    /// This and `name_in_task` come from labels, and are empty unless the container belongs to a task.
    pub task_arn: String,
    pub name_in_task: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Row {
    id: String,
    names: Option<Vec<String>>,
    #[serde(rename = "ImageID")]
    image_id: String,
    state: String,
    labels: Option<HashMap<String, String>>,
}

impl From<Row> for ListedContainer {
    fn from(row: Row) -> Self {
        // A container link adds an alias of the form `/other/name`.
        let mut names = row.names.iter().flatten().map(|name| name.trim_start_matches('/'));
        let label = |name| row.labels.as_ref()?.get(name).cloned();
        Self {
            task_arn: label(labels::TASK_ARN).unwrap_or_default(),
            name_in_task: label(labels::CONTAINER_NAME).unwrap_or_default(),
            name: names.find(|name| !name.contains('/')).unwrap_or_default().to_owned(),
            id: row.id,
            image_id: row.image_id,
            is_running: row.state == "running",
        }
    }
}

/// Includes stopped containers.
pub fn list_options(filters: &[(&str, &str)]) -> Option<ListContainersOptions> {
    let filters = filters.iter().map(|&(name, value)| (name.to_owned(), vec![value.to_owned()]));
    let filters = Some(HashMap::from_iter(filters)).filter(|filters| !filters.is_empty());
    Some(ListContainersOptions { all: true, filters, ..Default::default() })
}

impl Docker {
    /// `api_version` is the version that the task's raw Docker JSON was written for, which decides some
    /// defaults. Without one, the oldest version is used, as upstream does.
    pub async fn create(
        &self,
        name: &str,
        request: ContainerRequest,
        api_version: Option<&str>,
        deadline: Duration,
    ) -> Result<(), DockerError> {
        let version = api_version.and_then(ApiVersion::parse).unwrap_or(ApiVersion::OLDEST_USABLE);
        // bollard's model would drop the fields that it does not know, so the body is sent as it is.
        let body = Bytes::from(request.into_body().to_string());
        let with_body =
            move |request: BollardRequest| request.map(|_| bollard::body_full(body.clone()));
        let options = CreateContainerOptions { name: Some(name.to_owned()), ..Default::default() };
        self.call_in(version, deadline, |api| async move {
            let api = api.with_request_modifier(with_body);
            ignore_reply(api.create_container(Some(options), Default::default()).await)
        })
        .await
    }

    pub async fn start(&self, name: &str, deadline: Duration) -> Result<(), DockerError> {
        self.call(
            deadline,
            |api| async move { ignore_reply(api.start_container(name, None).await) },
        )
        .await
    }

    /// Sends the stop signal, and SIGKILL after `grace`.
    pub async fn stop(&self, name: &str, grace: Duration) -> Result<(), DockerError> {
        // A much larger value overflows Docker's nanosecond counter, and it would kill at once.
        let grace = grace.min(Duration::from_secs(i32::MAX as u64));
        let options = StopContainerOptions { t: Some(grace.as_secs() as i32), signal: None };
        let stop = self.call(grace + STOP_MARGIN, |api| async move {
            ignore_reply(api.stop_container(name, Some(options)).await)
        });
        if_present(stop.await).map(drop)
    }

    pub async fn kill(&self, name: &str) -> Result<(), DockerError> {
        self.signal(name, "SIGKILL").await
    }

    /// Sends a signal, such as `SIGHUP`, to the container's first process.
    pub async fn signal(&self, name: &str, signal: &str) -> Result<(), DockerError> {
        let options = Some(KillContainerOptions { signal: signal.into() });
        let kill = self
            .call(SHORT_TIMEOUT, |api| async move { Ok(api.kill_container(name, options).await?) });
        if_present(kill.await).map(drop)
    }

    /// Does nothing if there is no such container.
    pub async fn rename(&self, name: &str, new_name: &str) -> Result<(), DockerError> {
        let options = RenameContainerOptions { name: new_name.into() };
        let rename = self.call(SHORT_TIMEOUT, |api| async move {
            Ok(api.rename_container(name, options).await?)
        });
        if_present(rename.await).map(drop)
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
        let options = RemoveContainerOptions { v: true, force, link: false };
        let remove = self.call(LONG_TIMEOUT, |api| async move {
            Ok(api.remove_container(name, Some(options)).await?)
        });
        if_present(remove.await).map(drop)
    }

    pub async fn observe(&self, name: &str) -> Result<Option<Observation>, DockerError> {
        Ok(self.inspect(name).await?.map(Container::observation))
    }

    /// The latest health check, even if it did not change the health status, or there is no status yet.
    pub async fn last_check(&self, name: &str) -> Result<Option<HealthCheck>, DockerError> {
        Ok(self.inspect(name).await?.and_then(Container::last_check))
    }

    /// `None` unless the container is running.
    pub async fn sandbox(&self, name: &str) -> Result<Option<Sandbox>, DockerError> {
        Ok(self.inspect(name).await?.and_then(Container::sandbox))
    }

    /// Waits for the container to exit, without a timeout, and returns its exit code.
    pub async fn until_exit(&self, name: &str) -> Result<i64, DockerError> {
        let wait = self
            .call(LONG_TIMEOUT, |api| async move { Ok(api.wait_container(name, None)) })
            .await?;
        match pin!(wait).next().await {
            Some(Ok(exit)) => Ok(exit.status_code),
            // bollard turns every other exit code into an error.
            Some(Err(BollardError::DockerContainerWaitError { code, .. })) => Ok(code),
            Some(Err(error)) => Err(error.into()),
            None => Err(DockerError::Transport("Docker closed the connection".into())),
        }
    }

    pub async fn containers(&self) -> Result<Vec<ListedContainer>, DockerError> {
        self.list(&[]).await
    }

    async fn list(&self, filters: &[(&str, &str)]) -> Result<Vec<ListedContainer>, DockerError> {
        self.call(SHORT_TIMEOUT, |api| async move {
            convert_reply(api.list_containers(list_options(filters)).await)
        })
        .await
    }

    /// Every container that was made for this container instance.
    pub async fn recoverable_containers(
        &self,
        instance_arn: &str,
    ) -> Result<Vec<RecoveredContainer>, DockerError> {
        let mut recoverable_containers = Vec::new();
        for ListedContainer { id, .. } in self.list_for_instance(instance_arn, None).await? {
            recoverable_containers.extend(self.inspect(&id).await?.map(Container::recovered));
        }
        Ok(recoverable_containers)
    }

    /// The task and id of each of this instance's containers that has never been started.
    pub async fn unstarted(
        &self,
        instance_arn: &str,
    ) -> Result<Vec<(TaskArn, String)>, DockerError> {
        let entry =
            |listed: ListedContainer| Some((TaskArn::parse(&listed.task_arn).ok()?, listed.id));
        Ok(self
            .list_for_instance(instance_arn, Some("created"))
            .await?
            .into_iter()
            .filter_map(entry)
            .collect())
    }

    async fn list_for_instance(
        &self,
        instance_arn: &str,
        status: Option<&str>,
    ) -> Result<Vec<ListedContainer>, DockerError> {
        let label = format!("{}={instance_arn}", labels::INSTANCE);
        let filters =
            [("label", label.as_str())].into_iter().chain(status.map(|it| ("status", it)));
        self.list(&Vec::from_iter(filters)).await
    }

    /// Docker keeps a container whose writable layer is gone, but can never inspect it again. Once it has
    /// stopped, it counts as absent. It can still be removed.
    async fn inspect(&self, name: &str) -> Result<Option<Container>, DockerError> {
        let try_inspect = async || {
            if_present(
                self.call(SHORT_TIMEOUT, |api| async move {
                    convert_reply(api.inspect_container(name, None).await)
                })
                .await,
            )
        };
        let error = match try_inspect().await {
            Err(error) if error.has_status(500) => error,
            answer => return answer,
        };
        let is_it = |listed: &ListedContainer| listed.name == name || listed.id == name;
        if self.containers().await?.iter().any(|listed| is_it(listed) && listed.is_running) {
            return Err(error);
        }
        tokio::time::sleep(INSPECT_RETRY_DELAY).await;
        match try_inspect().await {
            Err(error) if error.has_status(500) => {
                tracing::warn!(
                    "Cannot inspect the stopped container {name}, so treating it as removed: {error}"
                );
                Ok(None)
            }
            answer => answer,
        }
    }
}
