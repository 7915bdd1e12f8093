//! A feature's own state, as a JSON file in the data directory.

use std::io;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::files::{FileError, off_thread};
use crate::platform::linux::files::{ROOT_ONLY, replace_file};

/// Later releases must be able to read `T`: never rename or remove a field, and give a new one a
/// default. Secrets do not belong in it.
pub struct SavedState<T> {
    path: PathBuf,
    /// `None` until the first use.
    value: Mutex<Option<T>>,
}

/// Exclusive access to the state. Changes reach the disk only through [`StateGuard::save`].
pub struct StateGuard<'a, T> {
    path: &'a Path,
    value: MappedMutexGuard<'a, T>,
}

impl<T: Default + DeserializeOwned> SavedState<T> {
    pub fn new(data_dir: &Path, name: &str) -> Self {
        Self { path: data_dir.join(format!("{name}.json")), value: Mutex::new(None) }
    }

    pub async fn lock(&self) -> StateGuard<'_, T> {
        let mut value = self.value.lock().await;
        if value.is_none() {
            *value = self.read().await;
        }
        StateGuard {
            path: &self.path,
            value: MutexGuard::map(value, Option::get_or_insert_default),
        }
    }

    pub async fn delete(self) {
        let _ = tokio::fs::remove_file(self.path).await;
    }

    async fn read(&self) -> Option<T> {
        let json = tokio::fs::read(&self.path).await;
        let value = json.and_then(|json| Ok(serde_json::from_slice(&json)?));
        if let Some(error) = value.as_ref().err().filter(|it| it.kind() != io::ErrorKind::NotFound)
        {
            tracing::warn!("Ignoring {}, which cannot be read: {error}", self.path.display());
        }
        value.ok()
    }
}

impl<T: Serialize> StateGuard<'_, T> {
    /// Replaces the file atomically, and returns once it is on the disk.
    #[expect(clippy::disallowed_methods, reason = "on the blocking pool")]
    pub async fn save(&self) -> Result<(), FileError> {
        let json = serde_json::to_vec(&*self.value);
        let write = move |path: &Path| replace_file(path, &json?, ROOT_ONLY);
        off_thread(self.path, write).await.map_err(FileError::at(self.path))
    }
}

impl<T> Deref for StateGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for StateGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_saved_changes_outlive_the_process_and_a_damaged_file_reads_as_empty() {
        let directory = tempfile::tempdir().unwrap();
        let open = || SavedState::<Vec<u8>>::new(directory.path(), "example");
        let state = open();
        let mut numbers = state.lock().await;
        numbers.push(1);
        numbers.save().await.unwrap();
        numbers.push(2);
        assert_eq!(*open().lock().await, [1]);

        tokio::fs::write(directory.path().join("example.json"), "[1,").await.unwrap();
        assert!(open().lock().await.is_empty());
    }
}
