//! Calls that concern one feature only, and so are not hooks of [`Feature`](super::Feature).

use std::sync::Arc;

use super::disk::Disk;
use super::ebs::Ebs;
use super::registries::Registries;
use super::secrets::Secrets;
use super::{FeatureError, Features, MetricGroup, Unsupported, VolumeUse, service_connect, warn};
use crate::domain::gpu::GpuDevice;
use crate::domain::task::{ContainerSpec, EbsVolume, ImageUse, RequiredCapability, Task};
use crate::domain::util::Login;
use crate::health::TaskCap;

/// A feature is `None` if it is turned off, and in the simulation.
#[derive(Default)]
pub(super) struct Delegates {
    pub disk: Option<Arc<Disk>>,
    pub registries: Option<Arc<Registries>>,
    pub secrets: Option<Arc<Secrets>>,
    pub ebs: Option<Arc<Ebs>>,
    pub gpus: Vec<GpuDevice>,
    pub task_cap: TaskCap,
}

impl Features {
    pub fn gpus(&self) -> &[GpuDevice] {
        &self.delegates.gpus
    }

    pub fn task_cap(&self) -> TaskCap {
        self.delegates.task_cap
    }

    /// Records the images that upstream's tasks have used, for image cleanup.
    pub async fn track_images(&self, images: &[ImageUse]) {
        if let Some(disk) = &self.delegates.disk {
            disk.track_images(images).await;
        }
    }

    /// Updates the disks' conditions now, without waiting for the periodic check.
    pub async fn check_disks(&self) {
        if let Some(disk) = &self.delegates.disk {
            let _ = disk.check().await;
        }
    }

    /// Mounts an EBS volume that ECS has attached ahead of its task.
    pub async fn attach_volume(&self, volume: &EbsVolume) -> Result<(), FeatureError> {
        let required = || RequiredCapability::Attachment(EbsVolume::ATTACHMENT_TYPE.into());
        let ebs = self.delegates.ebs.as_ref().ok_or_else(|| Unsupported(required().to_string()))?;
        ebs.attach(volume).await
    }

    /// Undoes [`Features::attach_volume`], for a volume whose task never arrived.
    pub async fn release_volume(&self, volume: &EbsVolume) -> Result<(), FeatureError> {
        let Some(ebs) = &self.delegates.ebs else { return Ok(()) };
        ebs.unmount(volume).await
    }

    pub async fn volume_use(&self, task: &Task) -> Vec<VolumeUse> {
        let Some(ebs) = &self.delegates.ebs else { return Vec::new() };
        ebs.volume_use(task).await
    }

    /// The login for the registry of a container's image.
    pub async fn login(&self, task: &Task, index: usize) -> Result<Option<Login>, FeatureError> {
        let Some(registries) = &self.delegates.registries else { return Ok(None) };
        registries.login(task, index).await
    }

    /// The digest of an image that the agent loads itself instead of pulling it.
    pub fn image_digest(&self, container: &ContainerSpec) -> Option<String> {
        service_connect::image_digest(container)
    }

    /// What the task's Service Connect proxy has measured since the last call.
    pub async fn proxy_metrics(&self, task: &Task) -> Vec<MetricGroup> {
        let metrics = service_connect::proxy_metrics(task).await;
        metrics
            .inspect_err(|error| {
                warn(&task.spec.arn, "Cannot collect Service Connect metrics", &**error)
            })
            .unwrap_or_default()
    }

    /// Removes secret log options and the execution role's id from a Docker error message.
    pub fn redact(&self, task: &Task, index: usize, message: String) -> String {
        let message = self
            .delegates
            .secrets
            .iter()
            .fold(message, |message, it| it.redact(&task.spec, index, message));
        task.execution_role.iter().fold(message, |message, role| role.redact(&message))
    }
}
