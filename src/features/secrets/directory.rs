//! The host's directory of one container's secret files.

#![expect(clippy::disallowed_methods, reason = "/run is a tmpfs")]

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::task::TaskArn;
use crate::domain::util::Secret;
use crate::features::files::FileError;
use crate::platform::linux::files::{ROOT_ONLY, replace_file};

/// Only root may enter it, so the files below can be readable by whichever user a container runs as. It is
/// outside the agent's run directory, since a running container would not see a recreated one.
const ROOT: &str = "/run/ecsd-secrets";
const SELINUX_LABEL: &str = "security.selinux";

/// Kept beside the directory, for the agent's next run.
#[derive(Default, Serialize, Deserialize)]
pub struct RefreshState {
    pub fetched_at: Timestamp,
    /// A file has changed, and the container has not been signalled since.
    pub is_signal_pending: bool,
}

pub struct SecretDirectory(PathBuf);

impl SecretDirectory {
    pub fn of(task: &TaskArn, index: usize) -> Self {
        Self(Path::new(ROOT).join(task.id()).join(index.to_string()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn create(&self) -> Result<(), FileError> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            // Docker makes a missing bind source and its parents, open to all.
            fs::set_permissions(ROOT, Permissions::from_mode(0o700))?;
            fs::set_permissions(&self.0, Permissions::from_mode(0o755))
        };
        create().map_err(FileError::at(&self.0))
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).into_iter().flatten().next().is_none()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    pub fn is_current(&self, name: &str, value: &Secret) -> bool {
        fs::read(self.0.join(name)).is_ok_and(|content| content == value.expose().as_bytes())
    }

    /// A reader sees the old value or the new, and never a temporary file.
    pub fn write(&self, name: &str, value: &Secret) -> Result<(), FileError> {
        let (staged, path) = (self.0.with_extension("value"), self.0.join(name));
        let write = || -> io::Result<()> {
            fs::write(&staged, value.expose())?;
            fs::set_permissions(&staged, Permissions::from_mode(0o444))?;
            // With SELinux, a file has the label of the directory in which it was made.
            let mut label = [0; 256];
            if let Ok(length) = rustix::fs::getxattr(&self.0, SELINUX_LABEL, &mut label) {
                rustix::fs::setxattr(
                    &staged,
                    SELINUX_LABEL,
                    &label[..length],
                    rustix::fs::XattrFlags::empty(),
                )?;
            }
            fs::rename(&staged, &path)
        };
        write().map_err(FileError::at(&path))
    }

    pub fn state(&self) -> RefreshState {
        let json = fs::read(self.0.with_extension("json")).unwrap_or_default();
        serde_json::from_slice(&json).unwrap_or_default()
    }

    pub fn set_state(&self, state: &RefreshState) -> Result<(), FileError> {
        let path = self.0.with_extension("json");
        let write = || replace_file(&path, &serde_json::to_vec(state)?, ROOT_ONLY);
        write().map_err(FileError::at(&path))
    }
}

/// The ids of the tasks that have secret files.
pub fn task_ids() -> Vec<String> {
    let entries = fs::read_dir(ROOT).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

pub fn remove_all_of(task_id: &str) -> Result<(), FileError> {
    let path = Path::new(ROOT).join(task_id);
    if path.exists() { fs::remove_dir_all(&path).map_err(FileError::at(&path)) } else { Ok(()) }
}
