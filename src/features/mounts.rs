//! Mounts that the agent makes itself. Nothing here touches a mounted file system, which may be hung.

#![expect(clippy::disallowed_methods, reason = "the daemon makes each call on the blocking pool")]

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use procfs::process::MountInfo;
use rustix::mount::UnmountFlags;
use tokio::time::timeout;

use super::files::off_thread;
use crate::domain::util::error_chain;
use crate::platform::linux::blocking;
use crate::platform::linux::command::HostCommand;

const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(30);
const DETACH_TIMEOUT: Duration = Duration::from_secs(5);
/// The disk that holds the mount point may be frozen, and a stop must not wait for it.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("cannot read the host's mounts")]
    Table(#[source] io::Error),
    #[error("cannot unmount {}", .0.display())]
    Stuck(PathBuf, #[source] io::Error),
}

pub async fn all() -> Result<Vec<MountInfo>, MountError> {
    blocking::run(read_table).await
}

fn read_table() -> Result<Vec<MountInfo>, MountError> {
    // procfs would fail if any mount path on the host is not UTF-8.
    let table = fs::read("/proc/self/mountinfo").map_err(MountError::Table)?;
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| MountInfo::from_line(line).ok())
        .collect())
}

pub async fn has_mount(path: &Path) -> Result<bool, MountError> {
    off_thread(path, is_mounted).await
}

/// The blocking version of [`has_mount`].
pub fn is_mounted(path: &Path) -> Result<bool, MountError> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(false) };
    let Ok(parent) = parent.canonicalize() else { return Ok(false) };
    Ok(read_table()?.iter().any(|mount| mount.mount_point == parent.join(name)))
}

/// Also removes the empty mount point, so that a mount that is still in progress fails.
pub async fn unmount(path: &Path) -> Result<(), MountError> {
    if has_mount(path).await? {
        if let Err(error) =
            HostCommand::new("umount").arg(path).deadline(UNMOUNT_TIMEOUT).run().await
        {
            tracing::warn!(
                "Cannot unmount {}; trying a lazy unmount: {}",
                path.display(),
                error_chain(&error)
            );
        }
        let detached = timeout(DETACH_TIMEOUT, off_thread(path, detach)).await;
        detached.map_err(|late| MountError::Stuck(path.to_owned(), late.into()))??;
    }
    timeout(REMOVAL_TIMEOUT, off_thread(path, remove_mount_point)).await.unwrap_or(Ok(()))
}

/// A lazy unmount: the kernel completes it once the server responds or the last user exits.
fn detach(path: &Path) -> Result<(), MountError> {
    while is_mounted(path)? {
        rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
            .map_err(|error| MountError::Stuck(path.to_owned(), error.into()))?;
    }
    Ok(())
}

/// Also detaches a mount that completes just before the removal.
fn remove_mount_point(path: &Path) -> Result<(), MountError> {
    while path.exists() && fs::remove_dir(path).is_err() && is_mounted(path)? {
        detach(path)?;
    }
    Ok(())
}
