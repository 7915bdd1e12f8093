//! FireLens: one container of the task, running Fluent Bit or Fluentd, routes the others' logs.

mod plan;
mod render;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use serde_json::json;

use self::plan::{Include, Plan, PlanError, Router};
use super::aws_client::{CallError, TaskAwsClient};
use super::files::{self, FileError};
use super::reason::{not_initialized, prefixed};
use super::{Capability, Feature, FeatureContext, FeatureError};
use crate::domain::task::{ContainerRequest, SecretRef, Task, TaskArn, TaskSpec};
use crate::platform::docker::Docker;
use crate::state::TaskRegistry;

const FORWARD_PORT: u16 = 24224;
const SOCKET: &str = "fluent.sock";
/// The only log option that goes to Docker and not to the router.
const BUFFER_LIMIT: &str = "log-driver-buffer-limit";
/// The API of Docker 20.10, which renamed an option.
const ASYNC_RENAMED: u16 = 41;
/// Upstream's stop reasons start with these.
const CANNOT_GENERATE: &str = "Unable to generate firelens config file";
const CANNOT_DOWNLOAD: &str = "Unable to download firelens s3 config file";

#[derive(Debug, thiserror::Error)]
#[error("cannot download the FireLens configuration {0}")]
struct DownloadError(String, #[source] CallError);

pub struct Firelens {
    directory: PathBuf,
    is_async: bool,
    aws_client: TaskAwsClient,
    docker: Docker,
    registry: TaskRegistry,
}

/// A task's files on the host.
struct TaskDirectory(PathBuf);

impl TaskDirectory {
    fn config(&self) -> PathBuf {
        self.0.join("config/fluent.conf")
    }

    fn external_config(&self) -> PathBuf {
        self.0.join("config/external.conf")
    }

    fn sockets(&self) -> PathBuf {
        self.0.join("socket")
    }
}

/// The variables through which secret log options reach the router, so that no file holds them.
pub(super) fn secret_variables(spec: &TaskSpec) -> impl Iterator<Item = (String, &SecretRef)> {
    let clients =
        spec.containers.iter().enumerate().filter(|(_, container)| container.logs_to_router());
    clients.flat_map(|(index, client)| {
        let options = client.features.secrets.iter().filter(|secret| secret.is_log_option);
        options.map(move |secret| (plan::variable_for(secret, index), secret))
    })
}

impl Firelens {
    pub fn new(host: &FeatureContext, aws_client: &TaskAwsClient) -> Self {
        Self {
            directory: host.config.host.data_dir.join("firelens"),
            is_async: host.config.features.firelens_async,
            aws_client: aws_client.clone(),
            docker: host.docker.clone(),
            registry: host.registry.clone(),
        }
    }

    fn home(&self, task: &TaskArn) -> TaskDirectory {
        TaskDirectory(self.directory.join(task.id()))
    }

    fn plan(&self, spec: &TaskSpec) -> Result<Plan, FeatureError> {
        let identity = self.registry.require_identity()?;
        Plan::of(spec, &identity).map_err(|error| {
            let prefix = match &error {
                PlanError::Kind(kind) => format!("Invalid firelens configuration type: {kind}"),
                PlanError::Name(_) | PlanError::LogOption { .. } => CANNOT_GENERATE.into(),
                PlanError::NoRouter(_) | PlanError::RouterOption(_) => not_initialized(&spec.arn),
            };
            prefixed(prefix, error)
        })
    }

    /// The main configuration is written last, so if it exists, the other files do too.
    async fn write_files(&self, spec: &TaskSpec) -> Result<(), FeatureError> {
        let (plan, home) = (self.plan(spec)?, self.home(&spec.arn));
        if tokio::fs::try_exists(home.config()).await.unwrap_or(false) {
            return Ok(());
        }
        if let Some(Include::S3(arn)) = &plan.include {
            let text = self.aws_client.download(&spec.arn, arn).await;
            let text =
                text.map_err(|error| prefixed(CANNOT_DOWNLOAD, DownloadError(arn.clone(), error)))?;
            files::write(&home.external_config(), text).await?;
        }
        let user = spec.containers[plan.index].docker.config.text("User");
        make_socket_directory(&home.sockets(), user).await?;
        Ok(files::write(&home.config(), render::config(&plan)).await?)
    }

    async fn configure_router(
        &self,
        spec: &TaskSpec,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        self.write_files(spec).await?;
        let (plan, home) = (self.plan(spec)?, self.home(&spec.arn));
        request.bind(&home.config(), plan.router.config_path(), &[]);
        request.bind(&home.sockets(), "/var/run/", &[]);
        if matches!(plan.include, Some(Include::S3(_))) {
            request.bind(&home.external_config(), plan.router.external_path(), &[]);
        }
        if plan.router == Router::Fluentd {
            request.set_variable("FLUENT_UID", "0");
        }
        Ok(())
    }

    fn configure_client(&self, task: &Task, index: usize, request: &mut ContainerRequest) {
        let (spec, socket) = (&task.spec, self.home(&task.spec.arn).sockets().join(SOCKET));
        let buffer_limit = request.log_option(BUFFER_LIMIT);
        let is_renamed = self.docker.daemon().has_features_of(ASYNC_RENAMED);
        let options = json!({
            "tag": format!("{}-firelens-{}", spec.containers[index].name, spec.arn.id()),
            "fluentd-address": format!("unix://{}", socket.display()),
            "fluentd-sub-second-precision": "true",
            if is_renamed { "fluentd-async" } else { "fluentd-async-connect" }: self.is_async.to_string(),
        });
        request.host_config.set("LogConfig", json!({"Type": "fluentd", "Config": options}));
        buffer_limit.iter().for_each(|limit| request.set_log_option("fluentd-buffer-limit", limit));
        if let Some(address) = router_address(task) {
            request.set_variable("FLUENT_HOST", address);
            request.set_variable("FLUENT_PORT", &FORWARD_PORT.to_string());
        }
    }
}

/// The address for programs that send logs directly. In bridge mode there is none until the router runs.
fn router_address(task: &Task) -> Option<&str> {
    if task.spec.eni.is_some() {
        return Some("127.0.0.1");
    }
    let networks = &task.network_observation(task.spec.log_router()?.0)?.networks;
    networks.iter().map(|network| network.ipv4.as_str()).find(|address| !address.is_empty())
}

/// A router that runs with a numeric user id must be able to create its socket.
async fn make_socket_directory(path: &Path, user: Option<&str>) -> Result<(), FileError> {
    files::make_directory(path).await?;
    let mut ids = user.unwrap_or_default().split(':').map(|id| id.parse().ok());
    let (user, group) = (ids.next().flatten(), ids.next().flatten());
    files::set_owner(path, user, group).await
}

#[async_trait]
impl Feature for Firelens {
    fn capabilities(&self) -> Vec<Capability> {
        let own =
            ["fluentd", "fluentbit", "non-root-user", "options.config.file", "options.config.s3"];
        (own.iter().map(|name| Capability::new(format!("firelens.{name}"))))
            .chain([Capability::legacy("logging-driver.awsfirelens")])
            .chain([Capability::new(format!("logging-driver.awsfirelens.{BUFFER_LIMIT}"))])
            .collect()
    }

    async fn prepare(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        match (spec.log_router(), spec.containers.iter().find(|it| it.logs_to_router())) {
            (Some(_), _) => self.write_files(spec).await,
            (None, Some(client)) => Err(PlanError::NoRouter(client.name.clone()).into()),
            (None, None) => Ok(()),
        }
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let container = &task.spec.containers[index];
        if container.logs_to_router() {
            self.configure_client(task, index, request);
        }
        match container.features.log_router {
            Some(_) => self.configure_router(&task.spec, request).await,
            None => Ok(()),
        }
    }

    /// Runs for every task, since one that was recovered from its labels no longer lists its router.
    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        Ok(files::remove_directory(&self.home(&task.spec.arn).0).await?)
    }
}
