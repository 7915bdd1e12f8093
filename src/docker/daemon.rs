//! What Docker says about itself.

use std::path::PathBuf;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use serde::Deserialize;

use super::api_version::{ApiRange, ApiVersion};
use super::{Call, Docker, DockerError, Endpoint, QUICK};

const PID_FILE: &str = "/var/run/docker.pid";

/// As it was when Docker last came up.
#[derive(Debug, Clone)]
pub struct Daemon {
    pub version: String,
    pub(super) api: ApiRange,
}

impl Daemon {
    pub(super) async fn at(endpoint: &Endpoint) -> Result<Self, DockerError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Versions {
            version: String,
            api_version: ApiVersion,
            #[serde(rename = "MinAPIVersion")]
            oldest: Option<ApiVersion>,
        }
        let Versions { version, api_version, oldest } = endpoint.ask("/version").await?;
        Ok(Self { version, api: ApiRange::agree(oldest, api_version)? })
    }

    /// Whether the daemon has everything that API `1.<minor>` introduced.
    pub fn has_features_of(&self, minor: u16) -> bool {
        ApiVersion(1, minor) <= self.api.newest
    }
}

pub struct Setup {
    pub uses_systemd_cgroups: bool,
    pub volume_drivers: Vec<String>,
    pub has_selinux: bool,
    pub root: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Info {
    cgroup_driver: String,
    security_options: Option<Vec<String>>,
    docker_root_dir: PathBuf,
    plugins: PluginsInUse,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PluginsInUse {
    volume: Option<Vec<String>>,
}

impl Docker {
    /// Its API has nothing that tells one run of the daemon from the next, but its pid file does.
    pub fn up_since(&self) -> Option<Timestamp> {
        std::fs::metadata(PID_FILE).and_then(|file| file.modified()).ok()?.try_into().ok()
    }

    /// Docker runs three programs to answer this, so it is asked once.
    pub async fn setup(&self) -> Result<Setup, DockerError> {
        let early = self.early_info.lock().expect("panics abort").take();
        let info = async {
            match OptionFuture::from(early).await {
                Some(Ok(Some(info))) => Ok(info),
                _ => self.ask::<Info>(QUICK, Call::get("/info")).await,
            }
        };
        let (info, more_drivers) = tokio::try_join!(info, self.unused_volume_drivers())?;
        Ok(Setup {
            uses_systemd_cgroups: info.cgroup_driver == "systemd",
            has_selinux: info.security_options.iter().flatten().any(|it| it.contains("selinux")),
            root: info.docker_root_dir,
            volume_drivers: [info.plugins.volume.unwrap_or_default(), more_drivers].concat(),
        })
    }
}
