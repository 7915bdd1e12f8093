//! The Docker daemon, through bollard, with a timeout on every call.
//!
//! bollard's models follow Docker's API specification, which is stricter than Docker itself, and one
//! unusual container or plugin must not break a whole listing. So replies are converted to narrow
//! types that have only the fields in use, and no enums: see [`client::convert_reply`]. Go writes an empty
//! list or map as `null`, so each of those is an `Option`.

mod api_version;
mod client;
mod containers;
mod daemon;
mod error;
mod events;
mod exec;
mod images;
mod inspect;
mod layer;
mod logs;
mod progress;
mod summary;
#[cfg(test)]
mod tests;
mod volumes;

use std::sync::{Arc, RwLock};
use std::time::Duration;

use futures_util::future::BoxFuture;

use self::api_version::ApiVersion;
use self::client::Endpoint;
use crate::domain::config::DockerHost;

pub use containers::ListedContainer;
pub use daemon::Daemon;
pub use error::DockerError;
pub use events::ContainerEvent;
pub use exec::ExecState;
pub use images::Image;
pub use inspect::Sandbox;
pub use layer::WritableLayer;
pub use logs::{LogChunk, LogQuery, split_timestamp};

const SHORT_TIMEOUT: Duration = Duration::from_secs(30);
const LONG_TIMEOUT: Duration = Duration::from_mins(5);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns whether Docker is stopped and a connection would socket-activate it.
pub type StopCheck = Arc<dyn Fn() -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub struct Docker {
    endpoint: Endpoint,
    daemon: Arc<RwLock<Daemon>>,
}

impl Docker {
    pub async fn connect(host: &DockerHost, is_stopped: StopCheck) -> Result<Self, DockerError> {
        let endpoint = Endpoint { host: host.clone(), is_stopped };
        let daemon = Daemon::at(&endpoint).await?;
        Ok(Self { endpoint, daemon: Arc::new(daemon.into()) })
    }

    /// Docker may come back from an outage as another version.
    pub async fn reconnect(&self) -> Result<(), DockerError> {
        let daemon = Daemon::at(&self.endpoint).await?;
        *self.daemon.write().expect("panics abort") = daemon;
        Ok(())
    }

    pub fn daemon(&self) -> Daemon {
        self.daemon.read().expect("panics abort").clone()
    }

    pub async fn ping(&self) -> Result<(), DockerError> {
        self.endpoint
            .call(None, PING_TIMEOUT, |api| async move { Ok(api.ping().await?) })
            .await
            .map(drop)
    }

    /// Makes a call in the newest API version that both sides know. For a stream, `timeout` is also
    /// the time within which the reply must begin.
    async fn call<T, F: Future<Output = Result<T, DockerError>>>(
        &self,
        timeout: Duration,
        call: impl FnOnce(bollard::Docker) -> F,
    ) -> Result<T, DockerError> {
        self.call_in(ApiVersion::NEWEST_KNOWN, timeout, call).await
    }

    /// Makes a call in the supported API version that is nearest to `wanted`.
    async fn call_in<T, F: Future<Output = Result<T, DockerError>>>(
        &self,
        wanted: ApiVersion,
        timeout: Duration,
        call: impl FnOnce(bollard::Docker) -> F,
    ) -> Result<T, DockerError> {
        let version = self.daemon().api.nearest(wanted);
        let result = self.endpoint.call(Some(version), timeout, call).await;
        // Docker was upgraded without the agent noticing, and every further call would fail too.
        if result.as_ref().is_err_and(DockerError::is_api_version_mismatch) {
            self.reconnect().await?;
        }
        result
    }
}
