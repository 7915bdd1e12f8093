//! The agent's own files, ports and logs on the host.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use super::values::{self, Parsed, ParsedValue, exact};
use super::{Logs, Prometheus, collections};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum DockerHost {
    Socket(PathBuf),
    /// `host:port`, without TLS.
    Tcp(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Firewall {
    pub protect_loopback: bool,
    pub protect_introspection: bool,
    pub block_bridge_imds: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RateLimit {
    pub per_second: u32,
    pub burst: u32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Host {
    pub data_dir: PathBuf,
    pub docker: DockerHost,
    pub firewall: Firewall,
    pub logs: Logs,
    pub rate_limit: RateLimit,
    pub zone_in_metadata: bool,
    pub prometheus: Option<Prometheus>,
}

impl Host {
    pub(super) fn read(r: &mut Reader) -> Self {
        Self {
            data_dir: r.get_or("ECS_DATADIR", "/var/lib/ecs/data", values::host_path),
            docker: r.get_or("DOCKER_HOST", "unix:///var/run/docker.sock", docker_host),
            firewall: Firewall {
                protect_loopback: !r.flag("ECS_SKIP_LOCALHOST_TRAFFIC_FILTER", false),
                protect_introspection: !r.flag("ECS_ALLOW_OFFHOST_INTROSPECTION_ACCESS", false),
                block_bridge_imds: r.flag("ECSD_BRIDGE_BLOCK_IMDS", false),
            },
            logs: Logs::read(r),
            rate_limit: r.get_or("ECS_TASK_METADATA_RPS_LIMIT", "40,60", rate_limit),
            zone_in_metadata: !r.flag("ECS_DISABLE_TASK_METADATA_AZ", false),
            prometheus: Prometheus::read(r),
        }
    }
}

fn docker_host(text: &str) -> Parsed<DockerHost> {
    match text.split_once("://").unwrap_or(("unix", text)) {
        ("unix", path) if path.starts_with('/') => exact(DockerHost::Socket(path.into())),
        ("tcp" | "http", address) if address.contains(':') => {
            exact(DockerHost::Tcp(address.trim_end_matches('/').to_owned()))
        }
        _ => Err("write unix:///path or tcp://host:port".into()),
    }
}

fn rate_limit(text: &str) -> Parsed<RateLimit> {
    const HINT: &str = "write a rate and a burst, such as 40,60";
    let ParsedValue { value, .. } =
        collections::list_of(text, |number| number.parse().map_err(|_| HINT.to_owned()))?;
    match value[..] {
        [per_second, burst] if per_second > 0 && burst > 0 => {
            exact(RateLimit { per_second, burst })
        }
        _ => Err(HINT.into()),
    }
}
