//! Putting a device to use, and never at the cost of what is on it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::device::Device;
use crate::base::with_causes;
use crate::features::files::off_thread;
use crate::features::mounts::{self, MountError};
use crate::systemd::{Manager, ScopeError};
use crate::task::EbsVolume;
use crate::tool::{Tool, ToolError};

/// A volume that comes from a snapshot is slow at first.
const DEADLINE: Duration = Duration::from_mins(5);
/// How `blkid` says that it has found nothing, and also that it could not read the device.
const NOTHING_FOUND: i32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum FileSystemError {
    #[error("cannot read {}", .0.display())]
    Unreadable(PathBuf, #[source] io::Error),
    #[error("cannot write back what is in {}", .0.display())]
    Unflushed(PathBuf, #[source] io::Error),
    #[error("{} holds {found}, and is left as it is", device.display())]
    Occupied { device: PathBuf, found: String },
    #[error("{} is already mounted at {}", .0.display(), .1.display())]
    InUse(PathBuf, PathBuf),
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error(transparent)]
    Format(#[from] ScopeError),
    #[error(transparent)]
    Mounts(#[from] MountError),
}

/// `wanted` is for a blank device. One that has a file system keeps it.
pub async fn mount(
    systemd: &Manager,
    device: &Device,
    wanted: &str,
    target: &Path,
) -> Result<(), FileSystemError> {
    let path = &device.path;
    if let Some(mount) = mounts::all()?.into_iter().find(|mount| mount.majmin == device.number) {
        return Err(FileSystemError::InUse(path.clone(), mount.mount_point));
    }
    // A format that an earlier run of the agent began goes on without it.
    let scope = systemd.scope_for(path);
    scope.until_empty(DEADLINE, || false).await?;
    let found = probe(path).await?;
    let kind = found.as_deref().unwrap_or(wanted);
    if found.is_none() {
        // Root has no need of a reserve on a task's volume.
        let mkfs =
            Tool::held(&format!("mkfs.{kind}")).args((kind != "xfs").then_some("-m0")).arg(path);
        // Were it killed along with the agent, it would leave a device that is neither blank nor whole.
        scope
            .run(mkfs.deadline(DEADLINE), &format!("Amazon ECS format of {}", path.display()))
            .await?;
    }
    // Volumes that were made from one snapshot have one UUID.
    let options = if kind == "xfs" { "nouuid" } else { "defaults" };
    Tool::new("mount")
        .args(["-t", kind, "-o", options])
        .arg(path)
        .arg(target)
        .deadline(DEADLINE)
        .run()
        .await?;
    if found.is_some() {
        // A volume may be larger than its snapshot.
        let grow = if kind == "xfs" {
            Tool::new("xfs_growfs").arg("-d").arg(target)
        } else {
            Tool::new("resize2fs").arg(path)
        };
        if let Err(error) = grow.deadline(DEADLINE).run().await {
            tracing::warn!("{} keeps its size: {}", target.display(), with_causes(&error));
        }
    }
    Ok(())
}

/// An unmount takes the file system out of sight first and writes it back afterwards, so its
/// end, or its deadline, does not mean that ECS may detach the volume.
pub async fn flush(root: &Path) -> Result<(), FileSystemError> {
    let flush = off_thread(root, |root| Ok(rustix::fs::syncfs(File::open(root)?)?));
    let flushed = async { tokio::time::timeout(DEADLINE, flush).await? };
    flushed.await.map_err(|error| FileSystemError::Unflushed(root.to_owned(), error))
}

/// The type of its file system, or `None` if it is blank.
async fn probe(path: &Path) -> Result<Option<String>, FileSystemError> {
    let blkid = Tool::new("blkid").args(["-p", "-o", "export"]).arg(path).deadline(DEADLINE);
    match blkid.run().await {
        Err(ToolError::Failed { code: Some(NOTHING_FOUND), .. }) => {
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

/// Or else what the device holds.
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
