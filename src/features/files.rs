//! Files and directories that features make for containers.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::base::replace_file;
use crate::task::is_plain_name;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot use {}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(
        "{0:?} cannot be the name of a directory: use letters, digits, hyphens and underscores"
    )]
    Name(String),
}

impl FileError {
    pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io { path: path.to_owned(), source }
    }
}

/// `parent/name`, where the name is a task definition's and must not lead elsewhere.
pub fn child(parent: &Path, name: &str) -> Result<PathBuf, FileError> {
    if is_plain_name(name) { Ok(parent.join(name)) } else { Err(FileError::Name(name.to_owned())) }
}

pub fn make_directory(path: &Path) -> Result<(), FileError> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path).map_err(FileError::at(path))
}

/// For any user of a container to read. It makes the directory too.
pub async fn write(path: &Path, content: impl Into<Vec<u8>>) -> Result<(), FileError> {
    path.parent().map_or(Ok(()), make_directory)?;
    let content = content.into();
    off_thread(path, move |path| replace_file(path, &content, 0o644))
        .await
        .map_err(FileError::at(path))
}

/// A container may have put any number of files there.
pub async fn remove_directory(path: &Path) -> Result<(), FileError> {
    if !path.exists() {
        return Ok(());
    }
    off_thread(path, |path| fs::remove_dir_all(path)).await.map_err(FileError::at(path))
}

/// On a disk that pulls keep busy, a call can take seconds in which no credentials would be served.
pub async fn off_thread<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    tokio::task::spawn_blocking(move || work(&path)).await?
}
