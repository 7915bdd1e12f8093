//! A task's volumes: those it lists, and those that come as attachments.

use std::collections::BTreeMap;

use super::text::non_empty;
use super::wire;
use crate::domain::task::{
    DockerVolume, EbsVolume, EfsVolume, FileService, RequiredCapability, S3_FILES, TaskSpec,
    VolumeSource,
};

/// An attachment replaces the listed volume of the same name.
pub fn convert(wire: &wire::Task, task: &TaskSpec) -> BTreeMap<String, VolumeSource> {
    let listed = wire.volumes.iter().map(|volume| {
        (volume.name.clone(), source(volume, task, wire.inherited.volumes.get(&volume.name)))
    });
    let attached =
        wire.attachments.iter().filter(|on| on.attachment_type == EbsVolume::ATTACHMENT_TYPE);
    let attached = attached.map(|attachment| {
        let name = attachment.property("volumeName").unwrap_or_default().to_owned();
        (name, VolumeSource::Ebs(EbsVolume::of(|name| attachment.property(name))))
    });
    let s3_volumes = wire.attachments.iter().filter(|on| on.attachment_type == S3_FILES);
    let s3_volumes = s3_volumes.map(|attachment| {
        let name = attachment.property("volumeName").unwrap_or_default();
        let volume = s3_files(attachment, docker_name(name, task));
        (name.to_owned(), volume.map_or_else(VolumeSource::Malformed, VolumeSource::Efs))
    });
    listed.chain(attached).chain(s3_volumes).collect()
}

fn s3_files(attachment: &wire::Attachment, docker_name: String) -> Result<EfsVolume, String> {
    if let Some(empty) = attachment.attachment_properties.iter().find(|it| it.value.is_empty()) {
        return Err(format!("its {} is empty", empty.name));
    }
    let optional = |name| attachment.property(name).map(str::to_owned);
    let required = |name| optional(name).ok_or_else(|| format!("it has no {name}"));
    let port = |text: String| {
        let port = text.parse().ok().filter(|&port| port > 0);
        port.ok_or_else(|| format!("its s3FilesTransitEncryptionPort {text:?} is not a port"))
    };
    required("volumeName")?;
    Ok(EfsVolume {
        service: FileService::S3Files,
        docker_name,
        is_inherited: false,
        file_system: required("volumeId")?,
        root: optional("s3FilesRootDirectory"),
        uses_tls: true,
        tls_port: optional("s3FilesTransitEncryptionPort").map(port).transpose()?,
        uses_task_role: true,
        access_point: optional("s3FilesAccessPointId"),
    })
}

fn docker_name(volume: &str, task: &TaskSpec) -> String {
    let suffix = task.arn.suffix_for(&format!("volumes/{volume}"));
    format!("ecs-{}-{}-{volume}-{suffix}", task.family, task.revision)
}

/// Parses a volume attachment that arrives before its task.
pub fn ebs_attachment(attachment: &wire::Attachment) -> Result<EbsVolume, String> {
    const REQUIRED: [&str; 5] =
        ["volumeId", "volumeName", "volumeSizeGib", "deviceName", "sourceVolumeHostPath"];
    let kind = &attachment.attachment_type;
    if kind != EbsVolume::ATTACHMENT_TYPE {
        return Err(format!("the attachment type {kind:?} is not supported"));
    }
    if let Some(name) =
        REQUIRED.iter().find(|name| attachment.property(name).is_none_or(str::is_empty))
    {
        return Err(format!("it has no {name}"));
    }
    let volume = EbsVolume::of(|name| attachment.property(name));
    volume.check().map(|()| volume)
}

pub fn unknown(wire: &wire::Task, task: &TaskSpec) -> impl Iterator<Item = RequiredCapability> {
    let unknown =
        wire.volumes.iter().filter(|volume| task.volumes[&volume.name] == VolumeSource::Other);
    unknown.map(|volume| RequiredCapability::VolumeType(volume.r#type.clone()))
}

fn source(wire: &wire::Volume, task: &TaskSpec, inherited: Option<&String>) -> VolumeSource {
    let scoped_name = inherited.cloned().unwrap_or_else(|| docker_name(&wire.name, task));
    let (docker, efs) = (&wire.docker_volume_configuration, &wire.efs_volume_configuration);
    let volume = |name| DockerVolume {
        name,
        driver: non_empty(&docker.driver),
        options: docker.driver_opts.clone(),
        labels: docker.labels.clone(),
    };
    match wire.r#type.as_str() {
        "" | "host" if wire.host.source_path.is_empty() => {
            VolumeSource::Scoped(DockerVolume { name: scoped_name, ..Default::default() })
        }
        "" | "host" => VolumeSource::HostPath(wire.host.source_path.clone()),
        "docker" if docker.scope == "shared" => VolumeSource::Shared {
            volume: volume(wire.name.clone()),
            autoprovision: docker.autoprovision,
        },
        "docker" => VolumeSource::Scoped(volume(scoped_name)),
        "efs" => VolumeSource::Efs(EfsVolume {
            service: FileService::Efs,
            docker_name: scoped_name,
            is_inherited: inherited.is_some(),
            file_system: efs.file_system_id.clone(),
            root: non_empty(&efs.root_directory),
            uses_tls: efs.transit_encryption == "ENABLED",
            tls_port: Some(efs.transit_encryption_port).filter(|&port| port > 0),
            uses_task_role: efs.authorization_config.iam == "ENABLED",
            access_point: non_empty(&efs.authorization_config.access_point_id),
        }),
        _ => VolumeSource::Other,
    }
}
