//! The images that `ecsd pull` has pulled. Cleanup removes them only if the disk is low on space.
//!
//! Each has a file that holds its name, so the command and the agent need no lock.

use std::path::{Path, PathBuf};

use tokio::fs;
use uuid::Uuid;

use crate::features::files::{self, FileError};

pub struct RequestedImages(PathBuf);

impl RequestedImages {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("requested-images"))
    }

    pub async fn add(&self, image: &str) -> Result<(), FileError> {
        files::write(&self.path_of(image), image).await
    }

    pub(super) async fn remove(&self, image: &str) {
        let _ = fs::remove_file(self.path_of(image)).await;
    }

    pub(super) async fn names(&self) -> Vec<String> {
        let Ok(mut entries) = fs::read_dir(&self.0).await else { return Vec::new() };
        let mut names = Vec::new();
        while let Ok(Some(entry)) = entries.next_entry().await {
            names.extend(fs::read_to_string(entry.path()).await);
        }
        names
    }

    fn path_of(&self, image: &str) -> PathBuf {
        self.0.join(Uuid::new_v5(&Uuid::NAMESPACE_URL, image.as_bytes()).to_string())
    }
}
