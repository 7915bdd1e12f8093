//! Connecting to Docker, with what systemd knows of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::task::JoinHandle;

use crate::config::DockerHost;
use crate::docker::{Docker, DockerError, StopCheck};
use crate::systemd::{DOCKER, DOCKER_SOCKET, Manager};

/// Gives a client that never wakes a Docker which the operator has stopped.
pub async fn connect(host: &DockerHost, systemd: &Manager) -> Result<Docker, DockerError> {
    Docker::connect(host, stop_check(host, systemd)).await
}

fn stop_check(host: &DockerHost, systemd: &Manager) -> StopCheck {
    let is_systemds = is_systemds(host);
    let systemd = systemd.clone();
    Arc::new(move || {
        let systemd = systemd.clone();
        async move { is_systemds && systemd.would_wake(DOCKER, DOCKER_SOCKET).await }.boxed()
    })
}

/// Whether that is the Docker of `docker.service`.
pub fn is_systemds(host: &DockerHost) -> bool {
    matches!(host, DockerHost::Socket(path) if path.ends_with("run/docker.sock"))
}

/// A first attempt to connect, made while IMDS is asked, since Docker runs three programs to tell
/// its version.
pub struct HeadStart {
    host: DockerHost,
    began: Instant,
    attempt: JoinHandle<Result<Docker, DockerError>>,
}

impl HeadStart {
    /// After any longer wait, Docker may have been replaced.
    const GOOD_FOR: Duration = Duration::from_secs(1);

    pub fn begin(host: &DockerHost, systemd: &Manager) -> Self {
        let (to, is_stopped) = (host.clone(), stop_check(host, systemd));
        let attempt = tokio::spawn(async move { Docker::connect_for_setup(&to, is_stopped).await });
        Self { host: host.clone(), began: Instant::now(), attempt }
    }

    /// User data may have named another `host`.
    pub async fn connection_to(self, host: &DockerHost) -> Option<Docker> {
        let left =
            Self::GOOD_FOR.checked_sub(self.began.elapsed()).filter(|_| *host == self.host)?;
        tokio::time::timeout(left, self.attempt).await.ok()?.ok()?.ok()
    }
}
