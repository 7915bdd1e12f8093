//! Notes under `/run`, for the next run of the agent or for another of its processes.

use std::fs;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::UnixListener;

use crate::base::{ROOT_ONLY, replace_file};

/// Lives in memory, and lasts until the host reboots.
pub const RUN_DIRECTORY: &str = "/run/ecsd";

/// A small fact that outlives the process but not the boot. Losing one is never fatal.
pub struct BootNote(pub &'static str);

impl BootNote {
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path()).ok()?).ok()
    }

    pub fn write(&self, value: &impl Serialize) {
        let written = make_run_directory()
            .and_then(|()| replace_file(&self.path(), &serde_json::to_vec(value)?, ROOT_ONLY));
        written.unwrap_or_else(|error| {
            tracing::warn!("Cannot write {}: {error}", self.path().display())
        });
    }

    pub fn remove(&self) {
        fs::remove_file(self.path()).unwrap_or_default();
    }

    fn path(&self) -> PathBuf {
        Path::new(RUN_DIRECTORY).join(self.0)
    }
}

/// Makes a socket in the run directory, in place of an earlier process's.
pub fn listen_for_root(socket: &Path) -> std::io::Result<UnixListener> {
    make_run_directory()?;
    fs::remove_file(socket).unwrap_or_default();
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, fs::Permissions::from_mode(ROOT_ONLY)).map(|()| listener)
}

pub fn make_run_directory() -> std::io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(RUN_DIRECTORY)
}
