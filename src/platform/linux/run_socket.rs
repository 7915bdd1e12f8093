//! A Unix socket under `/run`.

#![expect(clippy::disallowed_methods, reason = "/run is a tmpfs")]

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};

use super::files::ROOT_ONLY;
use super::run_files::{CHECK_INTERVAL, make_run_directory};
use crate::platform::timer::next_tick;

/// A listener that replaces the socket that an earlier process left, and is recreated if it is deleted.
pub struct RunSocket {
    path: PathBuf,
    mode: u32,
    listener: Option<UnixListener>,
}

impl RunSocket {
    pub fn for_root(path: PathBuf) -> Self {
        Self::new(path, ROOT_ONLY)
    }

    pub fn for_all_users(path: PathBuf) -> Self {
        Self::new(path, 0o666)
    }

    fn new(path: PathBuf, mode: u32) -> Self {
        let mut socket = Self { path, mode, listener: None };
        socket.bind();
        socket
    }

    pub async fn accept(&mut self) -> UnixStream {
        loop {
            let Some(listener) = &self.listener else {
                tokio::time::sleep(CHECK_INTERVAL).await;
                self.bind();
                continue;
            };
            match tokio::time::timeout_at(next_tick(CHECK_INTERVAL).deadline(), listener.accept())
                .await
            {
                Ok(Ok((caller, _))) => return caller,
                Ok(Err(error)) => {
                    tracing::warn!("Cannot accept on {}: {error}", self.path.display());
                    tokio::time::sleep(CHECK_INTERVAL / 4).await;
                }
                Err(_) if !self.path.exists() => self.bind(),
                Err(_) => {}
            }
        }
    }

    fn bind(&mut self) {
        let listen = || {
            make_run_directory()?;
            let _ = fs::remove_file(&self.path);
            let listener = UnixListener::bind(&self.path)?;
            fs::set_permissions(&self.path, fs::Permissions::from_mode(self.mode))
                .map(|()| listener)
        };
        let warn =
            |error: &io::Error| tracing::warn!("Cannot listen on {}: {error}", self.path.display());
        self.listener = listen().inspect_err(warn).ok();
    }
}
