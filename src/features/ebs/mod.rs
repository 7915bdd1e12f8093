//! EBS volumes that ECS attaches to the instance for one task.

mod device;
mod file_system;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use tokio::time::timeout;

use self::device::Device;
use super::files::{self, FileError, off_thread};
use super::locks::Locks;
use super::mounts;
use super::{Capability, Feature, FeatureError, TaskFailure};
use crate::domain::task::{ContainerRequest, EbsVolume, RequiredCapability, Task, VolumeSource};
use crate::platform::systemd::Manager;
use crate::state::TaskRegistry;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A volume may be stalled, and other tasks' metrics wait for this.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("cannot mount the EBS volume {name} ({id})")]
struct EbsError {
    name: String,
    id: String,
    source: FeatureError,
}

pub struct VolumeUse {
    pub id: String,
    pub name: String,
    pub size_bytes: u64,
    pub used_bytes: u64,
}

pub struct Ebs {
    systemd: Manager,
    registry: TaskRegistry,
    locks: Locks<PathBuf>,
    /// Held during a `statvfs`, so that calls do not pile up on a stalled volume.
    measuring: Locks<PathBuf>,
}

impl Ebs {
    pub fn new(systemd: &Manager, registry: &TaskRegistry) -> Self {
        Self {
            systemd: systemd.clone(),
            registry: registry.clone(),
            locks: Locks::default(),
            measuring: Locks::default(),
        }
    }

    /// Waits for the volume's device, and mounts it.
    pub async fn attach(&self, volume: &EbsVolume) -> Result<(), FeatureError> {
        let device = loop {
            match device::find(volume).await {
                Some(device) => break device,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        let is_user = |task: &Arc<Task>| {
            task.has_active_containers()
                && ebs(&task.spec.volumes).iter().any(|(_, used)| used.id == volume.id)
        };
        // An earlier run of the agent may have exited between the mount and this step. But a task that is
        // using the volume may have changed its permissions.
        if !self.mount(volume).await? && !self.registry.live_tasks().iter().any(is_user) {
            finish_mounting(volume, &device).await?;
        }
        Ok(())
    }

    pub async fn volume_use(&self, task: &Task) -> Vec<VolumeUse> {
        let mut measurements = Vec::new();
        for (name, volume) in ebs(&task.spec.volumes) {
            measurements.push(timeout(MEASURE_TIMEOUT, self.measure(name, volume)));
        }
        join_all(measurements).await.into_iter().flatten().flatten().collect()
    }

    /// Returns whether it had to be mounted.
    async fn mount(&self, volume: &EbsVolume) -> Result<bool, FeatureError> {
        volume.check()?;
        let target = mount_point(volume)?;
        // The host's own disk may be frozen, so do this before taking the lock that an unmount needs.
        if !mounts::has_mount(&target).await? {
            files::make_directory(&target).await?;
        }
        let _mounting = self.locks.hold(target.clone()).await;
        if mounts::has_mount(&target).await? {
            return Ok(false);
        }
        let device = device::find(volume).await.ok_or("its device is not on the host")?;
        file_system::mount(&self.systemd, &device, &volume.file_system, &target).await?;
        finish_mounting(volume, &device).await.map(|()| true)
    }

    #[expect(clippy::disallowed_methods, reason = "on the blocking pool")]
    async fn measure(&self, name: &str, volume: &EbsVolume) -> Option<VolumeUse> {
        let root = mount_point(volume).ok()?;
        let measuring = self.measuring.hold(root.clone()).await;
        let read = move |root: &Path| {
            let _measuring = measuring;
            mounts::is_mounted(root).ok()?.then(|| rustix::fs::statvfs(root).ok())?
        };
        let space = off_thread(&root, read).await?;
        Some(VolumeUse {
            id: volume.id.clone(),
            name: name.to_owned(),
            size_bytes: space.f_blocks * space.f_frsize,
            used_bytes: (space.f_blocks - space.f_bfree) * space.f_frsize,
        })
    }

    pub async fn unmount(&self, volume: &EbsVolume) -> Result<(), FeatureError> {
        let Ok(target) = mount_point(volume) else { return Ok(()) };
        let _unmounting = self.locks.hold(target.clone()).await;
        let flushed = if mounts::has_mount(&target).await? {
            file_system::flush(&target).await
        } else {
            Ok(())
        };
        mounts::unmount(&target).await?;
        Ok(flushed?)
    }
}

fn mount_point(volume: &EbsVolume) -> Result<PathBuf, FileError> {
    volume.mount_point().map(PathBuf::from).ok_or_else(|| FileError::Name(volume.directory.clone()))
}

/// Containers are added to this group, so that any user in them can write. The formula is upstream's.
fn group(volume: &EbsVolume) -> u32 {
    let hash: [u8; 32] = Sha256::digest(&volume.directory).into();
    900_000 + u32::from_be_bytes([hash[28], hash[29], hash[30], hash[31]]) % 100_000
}

/// Grows the file system, and makes it writable by the volume's group.
async fn finish_mounting(volume: &EbsVolume, device: &Device) -> Result<(), FeatureError> {
    let root = mount_point(volume)?;
    file_system::grow(device, &root).await?;
    files::set_owner(&root, None, Some(group(volume))).await?;
    let opened = tokio::fs::set_permissions(&root, Permissions::from_mode(0o2775)).await;
    Ok(opened.map_err(FileError::at(&root))?)
}

fn ebs<'a>(
    volumes: impl IntoIterator<Item = (&'a String, &'a VolumeSource)>,
) -> Vec<(&'a String, &'a EbsVolume)> {
    let ebs = |(name, source): (_, &'a VolumeSource)| match source {
        VolumeSource::Ebs(volume) => Some((name, volume)),
        _ => None,
    };
    volumes.into_iter().filter_map(ebs).collect()
}

#[async_trait]
impl Feature for Ebs {
    fn capabilities(&self) -> Vec<Capability> {
        ["storage.ebs-task-volume-attach", "storage.ebsta-non-root-user"]
            .map(Capability::new)
            .into()
    }

    fn provides(&self, required: &RequiredCapability) -> bool {
        matches!(required, RequiredCapability::Attachment(kind) if kind == EbsVolume::ATTACHMENT_TYPE)
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        for (_, volume) in ebs(task.spec.volumes_of(index)) {
            request.host_config.push("GroupAdd", group(volume).to_string());
        }
        self.before_start(task, index).await
    }

    /// Without the mount, the container would write to the host's own disk.
    async fn before_start(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        for (name, volume) in ebs(task.spec.volumes_of(index)) {
            let failed = |source| {
                TaskFailure(EbsError { name: name.clone(), id: volume.id.clone(), source }.into())
            };
            self.mount(volume).await.map_err(failed)?;
        }
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        let unmounts: Vec<_> =
            ebs(&task.spec.volumes).into_iter().map(|(_, volume)| self.unmount(volume)).collect();
        join_all(unmounts).await.into_iter().collect()
    }
}
