//! The Docker daemon's version and configuration.

use std::path::PathBuf;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use serde::Deserialize;

use super::api_version::{ApiRange, ApiVersion};
use super::client::convert_reply;
use super::{Docker, DockerError, Endpoint, SHORT_TIMEOUT};
use crate::platform::linux::command::HostCommand;

const PID_FILE: &str = "/run/docker.pid";
const DEFAULT_CONTAINERD_ROOT: &str = "/var/lib/containerd";

/// The daemon's versions, as of the last connection.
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
        let Versions { version, api_version, oldest } = endpoint
            .call(None, SHORT_TIMEOUT, |api| async move { convert_reply(api.version().await) })
            .await?;
        Ok(Self { version, api: ApiRange::negotiate(oldest, api_version)? })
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
    pub has_live_restore: bool,
    pub default_log_driver: String,
    pub root: PathBuf,
    /// Where images and layers are, if that is not under `root`.
    pub image_store: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Info {
    cgroup_driver: String,
    logging_driver: String,
    live_restore_enabled: bool,
    security_options: Option<Vec<String>>,
    docker_root_dir: PathBuf,
    plugins: PluginsInUse,
    driver_status: Option<Vec<Vec<String>>>,
    containerd: Option<Containerd>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Containerd {
    address: String,
}

impl Info {
    /// True by default on Docker 29. A containerd that Docker starts itself is under Docker's root.
    fn keeps_images_in_system_containerd(&self) -> bool {
        let mut status = self.driver_status.iter().flatten().flatten();
        status.any(|it| it.starts_with("io.containerd.snapshotter"))
            && !self
                .containerd
                .as_ref()
                .is_some_and(|it| it.address.contains("/docker/containerd/"))
    }
}

/// Docker's API does not expose this.
async fn containerd_root() -> PathBuf {
    let config =
        HostCommand::new("containerd").args(["config", "dump"]).run().await.unwrap_or_default();
    root_in(&config).unwrap_or(DEFAULT_CONTAINERD_ROOT).into()
}

/// In a dump, only the top level is not indented.
fn root_in(config: &str) -> Option<&str> {
    let value = config.lines().find_map(|line| line.strip_prefix("root = "))?;
    Some(value.trim_matches(['"', '\'']))
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PluginsInUse {
    volume: Option<Vec<String>>,
}

impl Docker {
    /// When the daemon started. The API does not say, so this is the time of its pid file.
    #[expect(clippy::disallowed_methods, reason = "the file is in tmpfs under /run")]
    pub fn up_since() -> Option<Timestamp> {
        std::fs::metadata(PID_FILE).and_then(|file| file.modified()).ok()?.try_into().ok()
    }

    /// Docker runs three programs to answer this, so call it rarely.
    pub async fn setup(&self) -> Result<Setup, DockerError> {
        let info =
            self.call(SHORT_TIMEOUT, |api| async move { convert_reply::<Info>(api.info().await) });
        let (info, more_drivers) = tokio::try_join!(info, self.volume_plugins())?;
        let image_store =
            OptionFuture::from(info.keeps_images_in_system_containerd().then(containerd_root));
        Ok(Setup {
            image_store: image_store.await,
            uses_systemd_cgroups: info.cgroup_driver == "systemd",
            has_selinux: info.security_options.iter().flatten().any(|it| it.contains("selinux")),
            has_live_restore: info.live_restore_enabled,
            default_log_driver: info.logging_driver,
            root: info.docker_root_dir,
            volume_drivers: [info.plugins.volume.unwrap_or_default(), more_drivers].concat(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn images_are_elsewhere_only_in_the_systems_containerd() {
        let snapshotter = ["driver-type", "io.containerd.snapshotter.v1"];
        for (status, address, expected) in [
            (snapshotter, "/run/containerd/containerd.sock", true),
            (snapshotter, "/var/run/docker/containerd/containerd.sock", false),
            (["Backing Filesystem", "xfs"], "/run/containerd/containerd.sock", false),
        ] {
            let info = json!({"DriverStatus": [status], "Containerd": {"Address": address}});
            assert_eq!(
                Info::deserialize(info).unwrap().keeps_images_in_system_containerd(),
                expected
            );
        }
    }

    #[test]
    fn the_root_is_read_as_containerd_1_and_2_write_it() {
        for dump in ["version = 3\nroot = '/srv/c'\n", "  root = \"/no\"\nroot = \"/srv/c\"\n"] {
            assert_eq!(root_in(dump), Some("/srv/c"));
        }
    }
}
