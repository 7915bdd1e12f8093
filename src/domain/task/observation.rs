//! The result of the latest Docker inspect of a container.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Binding, Port};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub docker_id: String,
    pub image_id: String,
    pub created_at: Timestamp,
    pub phase: ContainerPhase,
    /// When the run before this one ended, while a restarted container is running.
    pub previous_exit_at: Option<Timestamp>,
    /// Only for a container that has exited. It is not saved.
    pub host_event: Option<HostEvent>,
    /// `None` until the first check has a result.
    pub health: Option<Health>,
    /// It was healthy until it exited. Docker then calls every container unhealthy.
    pub exited_healthy: bool,
    pub bindings: Vec<Binding>,
    /// The host ports that it was created with, which are bound only while it runs.
    pub host_ports: Vec<Port>,
    pub networks: Vec<ContainerNetwork>,
    pub mounts: Vec<Mount>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContainerPhase {
    /// Not running, with no exit on record: it has yet to start, or it vanished.
    #[default]
    Idle,
    Running {
        since: Timestamp,
    },
    Exited {
        started_at: Timestamp,
        finished_at: Timestamp,
        code: i32,
        out_of_memory: bool,
    },
}

/// A restart of Docker or of the host, since a container that has exited was started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HostEvent {
    /// Docker stopped, which ended the container.
    DockerRestart,
    /// The host went down, which ended the container.
    Reboot,
    RebootAfterExit,
}

impl ContainerPhase {
    pub fn exit_code(self) -> Option<i32> {
        if let Self::Exited { code, .. } = self { Some(code) } else { None }
    }

    pub fn finished_at(self) -> Option<Timestamp> {
        if let Self::Exited { finished_at, .. } = self { Some(finished_at) } else { None }
    }

    /// When the latest run began.
    pub fn started_at(self) -> Option<Timestamp> {
        match self {
            Self::Idle => None,
            Self::Running { since: started_at } | Self::Exited { started_at, .. } => {
                Some(started_at)
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HealthStatus {
    Healthy,
    Unhealthy,
}

impl HealthStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "HEALTHY",
            Self::Unhealthy => "UNHEALTHY",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub status: HealthStatus,
    pub since: Timestamp,
    pub exit_code: i32,
    pub output: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerNetwork {
    pub mode: String,
    /// Empty when the container has no address there.
    pub ipv4: String,
    pub ipv6: Option<Ipv6Addr>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub volume: Option<String>,
    pub source: String,
    pub destination: String,
}
