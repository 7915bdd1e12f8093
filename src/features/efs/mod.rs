//! EFS and S3 Files volumes. S3 Files has a mount helper of its own, with the same options.
//!
//! Upstream's volume plugin is removed with ecs-init, so the agent runs the mount helper of amazon-efs-utils
//! itself. Containers still get a Docker volume, bound to that mount, because Docker fills an empty volume
//! from the image and does not do so for a plain bind.
//!
//! The plugin uses the same mount points. So a volume that it created is unmounted like any other, even after
//! the plugin has been removed.

mod inherited;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use tokio::sync::oneshot;

use super::locks::Locks;
use super::mounts;
use super::{
    Capability, Feature, FeatureContext, FeatureError, TaskFailure, enabled, files, is_bus_outage,
    warn,
};
use crate::domain::task::{
    ContainerRequest, DockerVolume, EfsVolume, FileService, RequiredCapability, S3_FILES, Status,
    Task, TaskSpec, VolumeSource, is_plain_name,
};
use crate::domain::util::error_chain;
use crate::platform::aws;
use crate::platform::docker::Docker;
use crate::platform::linux::command::{CommandError, HostCommand, Running};
use crate::platform::systemd::Manager;
use crate::state::TaskRegistry;

const MOUNTS: &str = "/var/lib/ecs/volumes";
const HELPER_DIRECTORIES: [&str; 2] = ["/sbin", "/usr/sbin"];
const HELPER_CAPABILITY: &str = "efsAuth";
/// The helper makes three attempts of its own.
const MOUNT_TIMEOUT: Duration = Duration::from_mins(2);
/// What AWS recommends.
const NFS_OPTIONS: &str =
    "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport";

#[derive(Debug, thiserror::Error)]
#[error("cannot mount the {service} volume {volume}")]
struct EfsError {
    service: FileService,
    volume: String,
    source: FeatureError,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum EfsConfigError {
    #[error("its {0} has a character that would be read as another mount option")]
    Field(&'static str),
    #[error("it asks for IAM authorization, and the task has no role")]
    NoRole,
    #[error(
        "TLS, IAM and access points need amazon-efs-utils, and efsAuth in ECS_VOLUME_PLUGIN_CAPABILITIES"
    )]
    NoHelper,
    #[error("mount.s3files is not installed; it comes with amazon-efs-utils 3.0.0 and later")]
    NoS3FilesHelper,
}

pub struct Efs {
    capabilities: Vec<String>,
    /// Whether the mount helper was installed at start-up.
    advertises_helper: bool,
    advertises_s3_files: bool,
    region: String,
    docker: Docker,
    systemd: Manager,
    registry: TaskRegistry,
    /// With the error of the mount that has just failed, for the containers that were waiting for it.
    locks: Locks<PathBuf, Option<String>>,
}

impl Efs {
    pub async fn detect(host: &FeatureContext<'_>) -> Self {
        let capabilities = host.config.features.volume_capabilities.clone();
        Self {
            advertises_helper: uses_helper(FileService::Efs, &capabilities).await,
            advertises_s3_files: uses_helper(FileService::S3Files, &capabilities).await,
            capabilities,
            region: host.placement.region.clone(),
            docker: host.docker.clone(),
            systemd: host.systemd.clone(),
            registry: host.registry.clone(),
            locks: Locks::default(),
        }
    }

    async fn make_volume(&self, task: &Task, volume: &EfsVolume) -> Result<(), FeatureError> {
        if volume.is_inherited {
            return Ok(());
        }
        let uses_helper = uses_helper(volume.service, &self.capabilities).await;
        check(task, volume, uses_helper)?;
        let [kind, device, options] = if uses_helper {
            ["none".into(), mount_point(volume).display().to_string(), "bind".into()]
        } else {
            let domain = aws::domain_of(&self.region, false).await?;
            let root = volume.root.as_deref().unwrap_or_default();
            [
                "nfs".into(),
                format!(":{root}"),
                format!("addr={}.efs.{domain},{NFS_OPTIONS}", volume.file_system),
            ]
        };
        let volume = DockerVolume {
            name: volume.docker_name.clone(),
            driver: Some("local".into()),
            options: [("type".into(), kind), ("device".into(), device), ("o".into(), options)]
                .into(),
            ..Default::default()
        };
        Ok(self.docker.create_volume(&volume).await?)
    }

    /// A container with `dependsOn` tries again after another attempt's failure, since the containers before it
    /// may have made the mount possible.
    async fn mount(
        &self,
        task: &Task,
        index: usize,
        volume: &EfsVolume,
    ) -> Result<(), FeatureError> {
        let mut last_error = self.locks.hold(mount_point(volume)).await;
        if let Some(error) =
            last_error.clone().filter(|_| !task.spec.depends_on_user_container(index))
        {
            return Err(error.into());
        }
        let result = self.run_helper(task, volume).await;
        *last_error =
            result.as_ref().err().filter(|it| !is_bus_outage(it)).map(|it| error_chain(&**it));
        result
    }

    /// Does nothing if the volume is mounted, or if Docker mounts it.
    async fn run_helper(&self, task: &Task, volume: &EfsVolume) -> Result<(), FeatureError> {
        let target = mount_point(volume);
        if volume.is_inherited || !uses_helper(volume.service, &self.capabilities).await {
            return Ok(());
        }
        let scope = self.systemd.scope_for(&target);
        let is_mounted = || async { mounts::has_mount(&target).await.unwrap_or(false) };
        // A helper started by an earlier run of the agent may still be running.
        scope.until_empty(MOUNT_TIMEOUT, is_mounted).await?;
        if mounts::has_mount(&target).await? {
            return Ok(());
        }
        check(task, volume, true)?;
        let mut options = helper_options(task, volume);
        if let Some(pause) = task.spec.eni_pause() {
            let sandbox = self.docker.sandbox(task.containers[pause].docker_ref()).await?;
            options.push(format!(
                "netns=/proc/{}/ns/net",
                sandbox.ok_or("the task's network is gone")?.pid
            ));
        }
        let root = volume.root.as_ref().map(|root| format!(":{root}")).unwrap_or_default();
        let kind = mount_type(volume.service);
        let mut mount = HostCommand::held("mount").args(["-t", kind]).deadline(MOUNT_TIMEOUT);
        if !options.is_empty() {
            mount = mount.arg("-o").arg(options.join(","));
        }
        let mount = mount.arg(format!("{}{root}", volume.file_system)).arg(&target);
        files::make_directory(&target).await?;
        // For TLS the helper leaves a tunnel running, which must outlive this run of the agent.
        let about =
            format!("Amazon ECS mount of {} for task {}", volume.file_system, task.spec.arn.id());
        finish(task, scope.start(mount, &about).await?).await?;
        if mounts::has_mount(&target).await? {
            Ok(())
        } else {
            Err(format!("mount.{kind} reported success, but nothing is mounted").into())
        }
    }

    async fn mount_all(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        let mut mounts = Vec::new();
        for (name, volume) in efs(task.spec.volumes_of(index)) {
            mounts.push(async move {
                self.mount(task, index, volume).await.map_err(|error| failure(name, volume, error))
            });
        }
        Ok(try_join_all(mounts).await.map(drop)?)
    }
}

/// Whether the volume may be mounted before the container's `dependsOn` is met. Not if an earlier container could
/// replace its root directory, through another volume of the same file system.
fn may_mount_early(spec: &TaskSpec, index: usize, volume: &EfsVolume) -> bool {
    let shares_file_system = |(_, other): &(&str, &EfsVolume)| {
        other.file_system == volume.file_system && other.docker_name != volume.docker_name
    };
    !spec.depends_on_user_container(index) || !efs(&spec.volumes).iter().any(shares_file_system)
}

fn mount_type(service: FileService) -> &'static str {
    match service {
        FileService::Efs => "efs",
        FileService::S3Files => S3_FILES,
    }
}

async fn uses_helper(service: FileService, capabilities: &[String]) -> bool {
    let is_installed = async |directory| {
        let helper = format!("{directory}/mount.{}", mount_type(service));
        tokio::fs::try_exists(helper).await.unwrap_or(false)
    };
    (service == FileService::S3Files || capabilities.iter().any(|name| name == HELPER_CAPABILITY))
        && join_all(HELPER_DIRECTORIES.map(is_installed)).await.contains(&true)
}

/// If the caller stops waiting, as it does when the task stops, the helper's error is logged.
async fn finish(task: &Task, helper: Running) -> Result<(), CommandError> {
    let ((sender, result), arn) = (oneshot::channel(), task.spec.arn.clone());
    tokio::spawn(async move {
        if let Err(Err(error)) = sender.send(helper.finish().await.map(drop)) {
            warn(&arn, "A mount that is no longer needed has failed", &error);
        }
    });
    result.await.expect("panics abort")
}

fn efs<'a>(
    volumes: impl IntoIterator<Item = (&'a String, &'a VolumeSource)>,
) -> Vec<(&'a str, &'a EfsVolume)> {
    let efs = |(name, source): (&'a String, &'a VolumeSource)| match source {
        VolumeSource::Efs(volume) if is_plain_name(&volume.docker_name) => {
            Some((name.as_str(), volume))
        }
        _ => None,
    };
    volumes.into_iter().filter_map(efs).collect()
}

pub fn mount_point(volume: &EfsVolume) -> PathBuf {
    Path::new(MOUNTS).join(&volume.docker_name)
}

fn check(task: &Task, volume: &EfsVolume, has_helper: bool) -> Result<(), EfsConfigError> {
    if !is_plain_name(&volume.file_system) || volume.file_system.starts_with('-') {
        Err(EfsConfigError::Field("fileSystemId"))
    } else if volume.access_point.as_deref().is_some_and(|id| !is_plain_name(id)) {
        Err(EfsConfigError::Field("accessPointId"))
    } else if volume.root.as_ref().is_some_and(|root| root.contains(char::is_control)) {
        Err(EfsConfigError::Field("rootDirectory"))
    } else if !has_helper && volume.service == FileService::S3Files {
        Err(EfsConfigError::NoS3FilesHelper)
    } else if !has_helper
        && (volume.uses_tls || volume.uses_task_role || volume.access_point.is_some())
    {
        Err(EfsConfigError::NoHelper)
    } else if volume.uses_task_role && task.task_role.is_none() {
        // The helper would fall back on the instance's role.
        Err(EfsConfigError::NoRole)
    } else {
        Ok(())
    }
}

fn helper_options(task: &Task, volume: &EfsVolume) -> Vec<String> {
    let role = task.task_role.as_ref().filter(|_| volume.uses_task_role);
    let options = [
        volume.uses_tls.then(|| "tls".to_owned()),
        volume.tls_port.map(|port| format!("tlsport={port}")),
        role.map(|role| format!("iam,awscredsuri={}", role.for_mounts().path())),
        volume.access_point.as_ref().map(|id| format!("accesspoint={id}")),
    ];
    options.into_iter().flatten().collect()
}

fn failure(name: &str, volume: &EfsVolume, source: FeatureError) -> TaskFailure {
    TaskFailure(EfsError { service: volume.service, volume: name.to_owned(), source }.into())
}

#[async_trait]
impl Feature for Efs {
    fn capabilities(&self) -> Vec<Capability> {
        let listed = self.capabilities.iter().map(String::as_str);
        let offered = listed.filter(|&name| name != HELPER_CAPABILITY || self.advertises_helper);
        let own = enabled([("efs", true), ("storage.s3-files", self.advertises_s3_files)]);
        offered.chain(own).map(Capability::new).collect()
    }

    /// True even without the helper, so that `prepare` can say what is missing.
    fn provides(&self, required: &RequiredCapability) -> bool {
        matches!(required, RequiredCapability::Attachment(kind) if kind == S3_FILES)
    }

    async fn run(&self) {
        inherited::serve_if_needed(&self.registry).await
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        for (name, volume) in efs(&task.spec.volumes) {
            self.make_volume(task, volume).await.map_err(|error| failure(name, volume, error))?;
        }
        Ok(())
    }

    /// Errors are not reported here. A container that is waiting for the mount gets its error, and any other
    /// tries again.
    async fn while_task_starts(&self, task: &Task) {
        let mut mounts = BTreeMap::new();
        for index in
            task.spec.known_to_ecs().filter(|&it| task.containers[it].status < Status::Created)
        {
            for (name, volume) in efs(task.spec.volumes_of(index)) {
                if may_mount_early(&task.spec, index, volume) {
                    mounts.entry(name).or_insert_with(|| self.mount(task, index, volume));
                }
            }
        }
        join_all(mounts.into_values()).await;
    }

    /// Docker reads a volume as it creates the container, and by now the task has its network.
    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        _: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        // A volume that is pruned during a long pull would be recreated as an ordinary one.
        for (name, volume) in efs(task.spec.volumes_of(index)) {
            self.make_volume(task, volume).await.map_err(|error| failure(name, volume, error))?;
        }
        self.mount_all(task, index).await
    }

    async fn before_start(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        self.mount_all(task, index).await
    }

    /// A helper that is still running is left to fail for lack of its mount point. If it were killed, it
    /// would leave a state file that holds its tunnel's port until the next boot.
    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        let targets: Vec<_> =
            efs(&task.spec.volumes).into_iter().map(|(_, volume)| mount_point(volume)).collect();
        let unmounts: Vec<_> = targets.iter().map(|target| mounts::unmount(target)).collect();
        Ok(join_all(unmounts).await.into_iter().collect::<Result<(), _>>()?)
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        for (_, volume) in efs(&task.spec.volumes) {
            self.docker.remove_volume(&volume.docker_name).await?;
        }
        Ok(())
    }
}
