//! Docker volumes: a task's own, and those shared between tasks.

use std::collections::BTreeSet;

use async_trait::async_trait;

use super::reason::{not_initialized, prefixed};
use super::{Capability, Feature, FeatureError};
use crate::domain::config::Config;
use crate::domain::task::{DockerVolume, Step, Task, TaskArn, TaskSpec, VolumeSource};
use crate::platform::docker::{Docker, DockerError};

#[derive(Debug, thiserror::Error)]
enum VolumeError {
    #[error("cannot provide the volume {0}")]
    Docker(String, #[source] DockerError),
    #[error("the shared volume {0} does not exist, and autoprovision is off")]
    Absent(String),
    #[error("the shared volume {0} exists with other labels or driver options")]
    Different(String),
}

impl VolumeError {
    fn with_prefix(self, task: &TaskArn) -> FeatureError {
        let prefix = match &self {
            Self::Docker(_, refusal @ DockerError::Refused { .. }) => refusal.to_string(),
            Self::Docker(..) => return self.into(),
            Self::Absent(_) | Self::Different(_) => {
                format!("{}: initialize volume", not_initialized(task))
            }
        };
        prefixed(prefix, self)
    }
}

pub struct Volumes {
    docker: Docker,
    drivers: Vec<String>,
    shared_must_match: bool,
}

impl Volumes {
    pub fn new(config: &Config, docker: &Docker, drivers: Vec<String>) -> Self {
        Self {
            docker: docker.clone(),
            drivers,
            shared_must_match: config.tasks.shared_volumes_match_fully,
        }
    }

    async fn provide(&self, source: &VolumeSource) -> Result<(), VolumeError> {
        match source {
            VolumeSource::Scoped(volume) => self.create(volume).await,
            VolumeSource::Shared { volume, autoprovision } => {
                self.share(volume, *autoprovision).await
            }
            _ => Ok(()),
        }
    }

    async fn share(&self, volume: &DockerVolume, autoprovision: bool) -> Result<(), VolumeError> {
        let found = self.docker.volume(&volume.name).await;
        match found.map_err(|error| VolumeError::Docker(volume.name.clone(), error))? {
            None if autoprovision => self.create(volume).await,
            None => Err(VolumeError::Absent(volume.name.clone())),
            Some(found) => {
                let differs = (&found.labels, &found.options) != (&volume.labels, &volume.options);
                if differs && autoprovision && self.shared_must_match {
                    return Err(VolumeError::Different(found.name));
                }
                Ok(())
            }
        }
    }

    async fn create(&self, volume: &DockerVolume) -> Result<(), VolumeError> {
        let created = self.docker.create_volume(volume).await;
        created.map_err(|error| VolumeError::Docker(volume.name.clone(), error))
    }
}

#[async_trait]
impl Feature for Volumes {
    fn capabilities(&self) -> Vec<Capability> {
        let names = self
            .drivers
            .iter()
            .flat_map(|driver| [driver, driver.trim_end_matches(":latest")])
            .chain(["local"]);
        let names: BTreeSet<_> = names.map(|name| name.replace(':', ".")).collect();
        names.into_iter().map(|name| Capability::new(format!("docker-plugin.{name}"))).collect()
    }

    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        !step.gets_image() && spec.volumes_of(index).next().is_some()
    }

    async fn prepare(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        for source in spec.volumes.values() {
            self.provide(source).await.map_err(|error| error.with_prefix(&spec.arn))?;
        }
        Ok(())
    }

    async fn clean_up(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        for source in spec.volumes.values() {
            if let VolumeSource::Scoped(volume) = source {
                self.docker.remove_volume(&volume.name).await?;
            }
        }
        Ok(())
    }
}
