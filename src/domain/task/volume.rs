//! What a task's containers can mount.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum VolumeSource {
    HostPath(String),
    /// A Docker volume that is created and removed with the task.
    Scoped(DockerVolume),
    Shared {
        volume: DockerVolume,
        autoprovision: bool,
    },
    Efs(EfsVolume),
    Ebs(EbsVolume),
    /// An S3 Files attachment that cannot be used, and why.
    Malformed(String),
    /// An unsupported type, which is listed in
    /// [`required_capabilities`](super::TaskSpec::required_capabilities).
    Other,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DockerVolume {
    pub name: String,
    pub driver: Option<String>,
    pub options: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
}

/// The type of an S3 Files attachment, and of its mount.
pub const S3_FILES: &str = "s3files";

/// The services whose file systems amazon-efs-utils mounts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, Serialize, Deserialize)]
pub enum FileService {
    #[default]
    #[strum(to_string = "EFS")]
    Efs,
    #[strum(to_string = "S3 Files")]
    S3Files,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EfsVolume {
    pub service: FileService,
    /// The name of the Docker volume through which containers mount it.
    pub docker_name: String,
    /// The Go agent created that volume, with a driver that mounts it.
    pub is_inherited: bool,
    pub file_system: String,
    pub root: Option<String>,
    pub uses_tls: bool,
    pub tls_port: Option<u16>,
    pub uses_task_role: bool,
    pub access_point: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EbsVolume {
    pub id: String,
    /// EC2's device name, which on most instances differs from the kernel's.
    pub device: String,
    /// Under [`EbsVolume::MOUNTS`].
    pub directory: String,
    pub file_system: String,
}

impl VolumeSource {
    /// The left side of a bind.
    pub(super) fn bind_source(&self) -> Option<String> {
        match self {
            Self::HostPath(path) => Some(path.clone()),
            Self::Ebs(volume) => volume.mount_point(),
            _ => self.docker_name().map(str::to_owned),
        }
    }

    pub fn docker_name(&self) -> Option<&str> {
        match self {
            Self::Scoped(volume) | Self::Shared { volume, .. } => Some(&volume.name),
            Self::Efs(volume) => Some(&volume.docker_name),
            Self::HostPath(_) | Self::Ebs(_) | Self::Malformed(_) | Self::Other => None,
        }
    }

    pub(super) fn is_mounted_by_the_agent(&self) -> bool {
        matches!(self, Self::Efs(_) | Self::Ebs(_))
    }
}

impl EbsVolume {
    pub const ATTACHMENT_TYPE: &str = "amazonebs";
    /// The first is the default.
    pub const FILE_SYSTEMS: [&str; 4] = ["xfs", "ext4", "ext3", "ext2"];
    const MOUNTS: &str = "/mnt/ecs/ebs";

    /// From the properties of an attachment.
    pub fn of<'a>(property: impl Fn(&str) -> Option<&'a str>) -> Self {
        let text = |name| property(name).unwrap_or_default().to_owned();
        Self {
            id: text("volumeId"),
            device: text("deviceName"),
            directory: text("sourceVolumeHostPath"),
            file_system: property("fileSystem")
                .filter(|it| !it.is_empty())
                .unwrap_or(Self::FILE_SYSTEMS[0])
                .to_owned(),
        }
    }

    pub fn check(&self) -> Result<(), String> {
        if !is_plain_name(&self.id) {
            Err(format!("{:?} is not a volume id", self.id))
        } else if self.mount_point().is_none() {
            Err(format!("the host path {:?} is empty or outside {}", self.directory, Self::MOUNTS))
        } else if !Self::FILE_SYSTEMS.contains(&self.file_system.as_str()) {
            Err(format!("{:?} is not one of {}", self.file_system, Self::FILE_SYSTEMS.join(", ")))
        } else {
            Ok(())
        }
    }

    /// `None` if the path would be outside the mount directory.
    pub fn mount_point(&self) -> Option<String> {
        let path = self.directory.trim_matches('/');
        path.split('/').all(is_plain_name).then(|| format!("{}/{path}", Self::MOUNTS))
    }
}

/// Whether the name has no special meaning in a path, a bind or a list of mount options.
pub fn is_plain_name(name: &str) -> bool {
    !name.starts_with('.')
        && !name.is_empty()
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
