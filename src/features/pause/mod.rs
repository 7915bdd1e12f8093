//! Pause containers: their image, and access to their network namespaces.

mod image;
mod program;

use std::collections::BTreeMap;
use std::io::{self, Cursor};

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{Capability, Feature, FeatureError};
use crate::domain::config::Config;
use crate::domain::task::{
    ContainerRequest, PAUSE_IMAGE, RequiredCapability, Step, Task, TaskSpec,
};
use crate::platform::docker::{Docker, DockerError};
use crate::platform::net::Namespace;

#[derive(Debug, thiserror::Error)]
pub enum PauseError {
    #[error("cannot make the pause image")]
    Archive(#[source] io::Error),
    #[error("cannot load the pause image into Docker")]
    Image(#[source] DockerError),
    #[error("cannot find the pause container's process")]
    Inspect(#[from] DockerError),
    #[error("cannot open the pause container's network namespace")]
    Namespace(#[source] io::Error),
    #[error("the pause container is not running")]
    NotRunning,
}

pub struct Pause {
    docker: Docker,
    labels: BTreeMap<String, String>,
    loading: Mutex<()>,
}

impl Pause {
    pub async fn detect(config: &Config, docker: &Docker) -> Result<Self, PauseError> {
        let labels = config.awsvpc.pause_labels.clone();
        let pause = Self { docker: docker.clone(), labels, loading: Mutex::new(()) };
        pause.ensure_image().await.map(|()| pause)
    }

    /// Upstream's image of the same name works just as well, so it is not replaced.
    async fn ensure_image(&self) -> Result<(), PauseError> {
        let _loading = self.loading.lock().await;
        if self.docker.image(PAUSE_IMAGE).await.map_err(PauseError::Image)?.is_none() {
            let archive = Cursor::new(image::archive().map_err(PauseError::Archive)?);
            self.docker.load(archive).await.map_err(PauseError::Image)?;
        }
        Ok(())
    }
}

#[async_trait]
impl Feature for Pause {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::new("pid-ipc-namespace-sharing")]
    }

    fn provides(&self, required: &RequiredCapability) -> bool {
        matches!(required, RequiredCapability::SharedNamespace(_))
    }

    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        !step.gets_image() && spec.containers[index].kind.is_internal()
    }

    /// Between tasks nothing uses the image, so `docker system prune` removes it.
    async fn prepare(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        if spec.containers.iter().any(|container| container.kind.is_internal()) {
            self.ensure_image().await?;
        }
        Ok(())
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        if task.spec.containers[index].kind.is_internal() {
            // Only the pause containers of a bridge-mode task use a Docker network.
            let is_bridged = task.spec.eni.is_none() && task.spec.holds_a_network(index);
            request.host_config.set("NetworkMode", if is_bridged { "bridge" } else { "none" });
            let ours = request.config.child("Labels");
            for (name, value) in self.labels.iter().filter(|(name, _)| ours.get(name).is_none()) {
                request.config.insert("Labels", name, value.as_str());
            }
        }
        Ok(())
    }
}

pub async fn network_of(
    docker: &Docker,
    task: &Task,
    index: usize,
) -> Result<Namespace, PauseError> {
    let name = task.containers[index].docker_ref();
    let pid = docker.sandbox(name).await?.ok_or(PauseError::NotRunning)?.pid;
    let namespace = Namespace::of_process(pid);
    // If the container exited in between, its PID may have been reused.
    match docker.sandbox(name).await? {
        Some(sandbox) if sandbox.pid == pid => namespace.map_err(PauseError::Namespace),
        _ => Err(PauseError::NotRunning),
    }
}
