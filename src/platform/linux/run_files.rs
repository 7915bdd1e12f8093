//! Small state files under `/run`, for the agent's next run or for its other processes.

#![expect(clippy::disallowed_methods, reason = "/run is a tmpfs")]

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::platform::linux::files::{ROOT_ONLY, replace_file};
use crate::platform::timer::next_tick;

/// Lives in memory, and lasts until the host reboots.
pub const RUN_DIRECTORY: &str = "/run/ecsd";
/// How soon the agent notices that somebody has deleted that directory.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The last content of each run file that this process has read or written.
static KNOWN_FILES: Mutex<BTreeMap<&str, Vec<u8>>> = Mutex::new(BTreeMap::new());

/// A small JSON file that survives a restart but not a reboot. Losing one is never fatal.
pub struct RunFile(pub &'static str);

impl RunFile {
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let json = fs::read(self.path()).ok()?;
        let value = serde_json::from_slice(&json).ok()?;
        KNOWN_FILES.lock().expect("panics abort").insert(self.0, json);
        Some(value)
    }

    pub fn write(&self, value: &impl Serialize) {
        let json = to_json(value);
        let _ = write_file(&self.path(), &json);
        KNOWN_FILES.lock().expect("panics abort").insert(self.0, json);
    }

    pub fn remove(&self) {
        KNOWN_FILES.lock().expect("panics abort").remove(self.0);
        let _ = fs::remove_file(self.path());
    }

    fn path(&self) -> PathBuf {
        Path::new(RUN_DIRECTORY).join(self.0)
    }
}

/// Rewrites the run files that have been deleted.
pub fn restore_run_files() {
    let known = KNOWN_FILES.lock().expect("panics abort").clone();
    for (name, json) in known {
        let path = RunFile(name).path();
        if !path.exists() {
            let _ = write_file(&path, &json);
        }
    }
}

/// A directory with one run file per item. `whenever_deleted` lets its owner restore them.
pub struct RunDirectory(pub &'static str);

impl RunDirectory {
    pub fn names(&self) -> Vec<String> {
        let files = fs::read_dir(Path::new(RUN_DIRECTORY).join(self.0)).into_iter().flatten();
        let name =
            |file: fs::DirEntry| Some(file.file_name().to_str()?.strip_suffix(".json")?.into());
        files.flatten().filter_map(name).collect()
    }

    /// Calls `restore` each time that the directory has been deleted. Never returns.
    pub async fn whenever_deleted(&self, restore: impl Fn()) {
        let path = Path::new(RUN_DIRECTORY).join(self.0);
        // A write may make a new directory before the next check.
        let inode =
            || make_directory(&path).and_then(|()| fs::metadata(&path)).map(|it| it.ino()).ok();
        let mut known = inode();
        loop {
            next_tick(CHECK_INTERVAL).await;
            let current = inode();
            if std::mem::replace(&mut known, current) != current {
                restore();
            }
        }
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.path(name)).ok()?).ok()
    }

    pub fn write(&self, name: &str, value: &impl Serialize) {
        if write_file(&self.path(name), &to_json(value)).is_err() {
            // A stale file is worse than none.
            self.remove(name);
        }
    }

    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    fn path(&self, name: &str) -> PathBuf {
        Path::new(RUN_DIRECTORY).join(self.0).join(format!("{name}.json"))
    }
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn write_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let written = make_directory(path.parent().unwrap_or(path))
        .and_then(|()| replace_file(path, content, ROOT_ONLY));
    written.inspect_err(|error| tracing::warn!("Cannot write {}: {error}", path.display()))
}

pub fn make_run_directory() -> io::Result<()> {
    make_directory(Path::new(RUN_DIRECTORY))
}

fn make_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}
