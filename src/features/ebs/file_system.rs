//! Formats, mounts and grows a device's file system, without ever overwriting existing data.

use std::fs::File;
use std::future::ready;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs::process::MountInfo;

use super::device::Device;
use crate::domain::task::EbsVolume;
use crate::domain::util::error_chain;
use crate::features::files::off_thread;
use crate::features::mounts::{self, MountError};
use crate::platform::linux::command::{CommandError, HostCommand};
use crate::platform::systemd::{Manager, ScopeError};

/// A volume that comes from a snapshot is slow at first.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(5);
/// The exit code of `blkid` when it finds nothing, but also when it cannot read the device.
const NOTHING_FOUND: i32 = 2;
/// `mkfs.xfs` options that disable newer features, so that Amazon Linux 2 can mount a snapshot. Oldest first.
const XFS_FEATURES: [[&str; 2]; 4] =
    [["-m", "reflink=0"], ["-m", "inobtcount=0"], ["-m", "bigtime=0"], ["-i", "nrext64=0"]];

#[derive(Debug, thiserror::Error)]
pub enum FileSystemError {
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("cannot flush the file system at {}", .0.display())]
    Unflushed(PathBuf, #[source] io::Error),
    #[error("{} holds {found}, so it is neither formatted nor mounted", device.display())]
    Occupied { device: PathBuf, found: String },
    #[error("{} is already mounted at {}", .0.display(), .1.display())]
    InUse(PathBuf, PathBuf),
    #[error(transparent)]
    HostCommand(#[from] CommandError),
    #[error(transparent)]
    Format(#[from] ScopeError),
    #[error(transparent)]
    Mounts(#[from] MountError),
}

/// A blank device is formatted as `wanted`. An existing file system is kept.
pub async fn mount(
    systemd: &Manager,
    device: &Device,
    wanted: &str,
    target: &Path,
) -> Result<(), FileSystemError> {
    let path = &device.path;
    if let Some(mount) =
        mounts::all().await?.into_iter().find(|mount| mount.majmin == device.number)
    {
        return Err(FileSystemError::InUse(path.clone(), mount.mount_point));
    }
    // A `mkfs` started by an earlier run of the agent may still be running.
    let scope = systemd.scope_for(path);
    scope.until_empty(COMMAND_TIMEOUT, || ready(false)).await?;
    let found = probe(path).await?;
    let kind = found.as_deref().unwrap_or(wanted);
    if found.is_none() {
        format(systemd, path, kind).await?;
    }
    // Volumes that were made from one snapshot have one UUID.
    let options = if kind == "xfs" { "nouuid" } else { "defaults" };
    HostCommand::new("mount")
        .args(["-t", kind, "-o", options])
        .arg(path)
        .arg(target)
        .deadline(COMMAND_TIMEOUT)
        .run()
        .await?;
    Ok(())
}

async fn format(systemd: &Manager, device: &Path, kind: &str) -> Result<(), ScopeError> {
    // `mkfs` gets its own scope: if it were killed with the agent, the device would be half formatted.
    let scope = systemd.scope_for(device);
    let description = format!("Amazon ECS format of {}", device.display());
    let mut features = if kind == "xfs" { &XFS_FEATURES[..] } else { &[] };
    loop {
        let mkfs = HostCommand::held(&format!("mkfs.{kind}"))
            .env("LC_ALL", "C")
            // A task's volume needs no blocks reserved for root.
            .args((kind != "xfs").then_some("-m0"))
            .args(features.as_flattened())
            .arg(device)
            .deadline(COMMAND_TIMEOUT);
        match (scope.start(mkfs, &description).await?.finish().await, features) {
            // An older mkfs has written nothing, and would not have turned that feature on.
            (Err(CommandError::Failed { error_output, .. }), [older @ .., _])
                if error_output.contains("unknown option") =>
            {
                features = older;
                scope.until_empty(COMMAND_TIMEOUT, || ready(false)).await?;
            }
            (result, _) => return Ok(result.map(drop)?),
        }
    }
}

/// A volume may be larger than its snapshot.
pub async fn grow(device: &Device, root: &Path) -> Result<(), FileSystemError> {
    let is_on_device = |mount: &MountInfo| mount.majmin == device.number;
    let tool = match mounts::all().await?.into_iter().find(is_on_device) {
        Some(mount) if mount.fs_type == "xfs" => HostCommand::new("xfs_growfs").arg("-d").arg(root),
        _ => HostCommand::new("resize2fs").arg(&device.path),
    };
    if let Err(error) = tool.deadline(COMMAND_TIMEOUT).run().await {
        tracing::warn!(
            "Cannot grow the file system at {}: {}",
            root.display(),
            error_chain(&error)
        );
    }
    Ok(())
}

/// An unmount detaches the file system first and flushes it afterwards. So an unmount that has returned or
/// timed out does not by itself make it safe for ECS to detach the volume.
#[expect(clippy::disallowed_methods, reason = "on the blocking pool")]
pub async fn flush(root: &Path) -> Result<(), FileSystemError> {
    let flush = off_thread(root, |root| io::Result::Ok(rustix::fs::syncfs(File::open(root)?)?));
    let flushed = async { tokio::time::timeout(COMMAND_TIMEOUT, flush).await? };
    flushed.await.map_err(|error| FileSystemError::Unflushed(root.to_owned(), error))
}

/// The type of the device's file system, or `None` if the device is blank.
#[expect(clippy::disallowed_methods, reason = "on the blocking pool")]
async fn probe(path: &Path) -> Result<Option<String>, FileSystemError> {
    let blkid =
        HostCommand::new("blkid").args(["-p", "-o", "export"]).arg(path).deadline(COMMAND_TIMEOUT);
    match blkid.run().await {
        Err(CommandError::Failed { code: Some(NOTHING_FOUND), .. }) => {
            let read =
                off_thread(path, |path| File::open(path)?.read_exact(&mut vec![0; 128 << 10]));
            read.await.map_err(|error| FileSystemError::Unreadable(path.to_owned(), error))?;
            Ok(None)
        }
        listing => file_system_in(&listing?)
            .map(Some)
            .map_err(|found| FileSystemError::Occupied { device: path.to_owned(), found }),
    }
}

/// Parses `blkid` output. The error describes what the device holds instead of a supported file system.
fn file_system_in(listing: &str) -> Result<String, String> {
    let field = |name| listing.lines().find_map(|line| line.strip_prefix(name));
    match (field("PTTYPE="), field("TYPE=")) {
        (Some(table), _) => Err(format!("a partition table ({table})")),
        (None, Some(kind)) if EbsVolume::FILE_SYSTEMS.contains(&kind) => Ok(kind.to_owned()),
        (None, kind) => Err(kind.unwrap_or("something unknown").to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_known_file_system_on_the_whole_device_is_mounted() {
        assert_eq!(file_system_in("DEVNAME=/dev/x\nSEC_TYPE=ext2\nTYPE=ext3\n"), Ok("ext3".into()));
        for listing in
            ["PTTYPE=gpt\n", "TYPE=crypto_LUKS\n", "TYPE=xfs\nPTTYPE=dos\n", "DEVNAME=/dev/x\n"]
        {
            assert!(file_system_in(listing).is_err(), "{listing}");
        }
    }
}
