//! The typed set of host conditions.
//!
//! The status line, the journal, `ecsd status`, `ecsd doctor`, `/healthz`, the metrics and the instance status
//! that is sent to ECS are all views of [`HostHealth`].

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::platform::aws::AwsError;

/// Something that is wrong with the host, or that the agent is waiting for.
///
/// The status line shows them in this order. The names are part of the JSON, the journal and the metrics.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::EnumIter,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Condition {
    /// User data waits for the agent, while Docker is ordered after user data.
    BootDeadlock,
    /// Any step of start-up between the boot gate and the first connection attempt to ACS.
    Starting,
    Deregistered,
    AcsDisconnected,
    /// ECS has closed the connection, as it often does, and the first attempt at a new one is under way.
    AcsReconnecting,
    /// The connection is open, but ECS has sent nothing for a minute.
    AcsSilent,
    WaitingForUserData,
    /// The host has registered early, and tasks are still held back.
    TasksWaitForUserData,
    ShuttingDown,
    /// EC2 has given notice, and ECS has yet to accept the request to drain.
    DrainPending,
    /// Self-healing has drained the instance, or is about to.
    SelfHealing,
    /// ECS last said that the instance is DRAINING.
    Draining,
    /// The agent runs with different settings from those in the files, to protect its live tasks.
    SettingsNotApplied,
    /// The files have been edited since the agent read them.
    SettingsChanged,
    SettingsInvalid,
    /// `ECS_INSTANCE_ATTRIBUTES` differs from what ECS has.
    AttributesNotApplied,
    DockerUnreachable,
    /// Docker or containerd does not answer, although Docker's event stream is still open.
    DockerUnresponsive,
    /// The last write to the state file failed.
    StateWriteFailing,
    /// No write to the state file has succeeded for 10 s.
    StateNotSaved,
    /// New tasks are refused. Under the other impairments they wait.
    DiskFull,
    /// Docker's disk is above the cleanup threshold, so stopped tasks are removed without delay.
    DiskLow,
    /// The disk is read-only, frozen or failing.
    DockerDiskUnwritable,
    StateDiskUnwritable,
    /// Only set with Docker's systemd cgroup driver, which needs D-Bus for every container.
    SystemBusUnreachable,
    /// NVIDIA's driver has logged a fatal error. It lasts until the host reboots.
    GpuFailed,
    MpsUnreachable,
    GpuUnmonitored,
    /// An image of `ECSD_PREPULL_IMAGES` has not been pulled yet.
    PrepullIncomplete,
    /// Tasks could use the memory or CPU that is reserved for the host.
    ReservedNotEnforced,
    JournalStalled,
    InstanceCredentialsExpiring,
    TaskCredentialsExpiring,
    ReportsUndelivered,
    TcsDisconnected,
    /// Another program holds the Prometheus port.
    MetricsPortUnavailable,
    FirewallIncomplete,
    BridgeGuardMissing,
    /// The relay's unit cannot be checked or started.
    RelayUnsupervised,
    RelayUnhealthy,
    TasksWaitForRelay,
}

impl Condition {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Why an operation keeps failing. `ecsd doctor` has specific advice for all but `Other`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    ClusterNotFound,
    AccessDenied,
    Ec2TagsUnreadable,
    WarmPool,
    Other,
}

impl From<&AwsError> for Cause {
    fn from(error: &AwsError) -> Self {
        match error {
            _ if error.is_unknown_cluster() => Self::ClusterNotFound,
            _ if error.is_access_denied() => Self::AccessDenied,
            _ => Self::Other,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ActiveCondition {
    pub condition: Condition,
    /// For people. Code must not parse it.
    pub message: String,
    /// `None` unless an attempt has failed.
    pub cause: Option<Cause>,
    pub since: Timestamp,
}

/// What ECS last said about the container instance.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceStatus {
    /// Such as `ACTIVE` or `DRAINING`.
    pub status: String,
    /// When ECS was asked.
    pub at: Timestamp,
}

impl InstanceStatus {
    pub fn is_draining(&self) -> bool {
        self.status == "DRAINING"
    }
}

/// The state of a websocket to ECS.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkState {
    pub connected: bool,
    /// The number of connections since the agent started.
    pub connections: u64,
}

/// The host's conditions at one moment.
#[derive(Debug, Clone, Default)]
pub struct HostHealth {
    pub(super) active: BTreeMap<Condition, ActiveCondition>,
    pub acs: LinkState,
    pub tcs: LinkState,
    pub instance: Option<InstanceStatus>,
    /// Why the agent has set the instance to DRAINING, if it did.
    pub drain_reason: Option<String>,
}

impl HostHealth {
    pub fn has(&self, condition: Condition) -> bool {
        self.active.contains_key(&condition)
    }

    pub fn message_of(&self, condition: Condition) -> Option<String> {
        self.active.get(&condition).map(|active| active.message.clone())
    }

    /// Returns whether that changed anything.
    pub(super) fn set(
        &mut self,
        condition: Condition,
        message: String,
        cause: Option<Cause>,
    ) -> bool {
        let since = self.active.get(&condition).map_or_else(Timestamp::now, |active| active.since);
        let active = ActiveCondition { condition, message, cause, since };
        self.active.insert(condition, active.clone()) != Some(active)
    }

    pub fn active(&self) -> impl Iterator<Item = &ActiveCondition> {
        self.active.values()
    }

    pub fn messages(&self) -> impl Iterator<Item = String> {
        self.active().map(|active| active.message.clone())
    }

    /// Whether ECS can reach the agent with new tasks.
    pub fn is_connected(&self) -> bool {
        self.acs.connected && !self.has(Condition::AcsSilent)
    }

    /// Also true during a routine reconnection.
    pub fn is_connected_or_reconnecting(&self) -> bool {
        self.is_connected() || self.has(Condition::AcsReconnecting)
    }

    /// Whether the host can get tasks from ECS, and run them with their credentials, GPUs and Service Connect.
    pub fn is_healthy(&self) -> bool {
        let faults = [
            Condition::ShuttingDown,
            Condition::FirewallIncomplete,
            Condition::RelayUnhealthy,
            Condition::GpuFailed,
            Condition::MpsUnreachable,
        ];
        self.is_connected_or_reconnecting()
            && self.can_run_tasks()
            && !faults.into_iter().any(|it| self.has(it))
    }

    pub fn docker_fault(&self) -> Option<String> {
        self.message_of(Condition::DockerUnreachable)
            .or(self.message_of(Condition::DockerUnresponsive))
    }

    /// The conditions, other than Docker's own, that keep the host from running new tasks.
    pub fn impairments(&self) -> Vec<Condition> {
        let all = [
            Condition::DiskFull,
            Condition::DockerDiskUnwritable,
            Condition::StateDiskUnwritable,
            Condition::StateNotSaved,
            Condition::SystemBusUnreachable,
        ];
        all.into_iter().filter(|&condition| self.has(condition)).collect()
    }

    /// When this is false, the instance is reported to ECS as IMPAIRED.
    pub fn can_run_tasks(&self) -> bool {
        self.impairments().is_empty() && self.docker_fault().is_none()
    }

    /// Whether Docker would fail or hang if it were asked to start a container.
    pub fn blocks_docker(&self) -> bool {
        self.has(Condition::DockerDiskUnwritable) || self.has(Condition::SystemBusUnreachable)
    }

    /// A new task may also need to write files in the agent's data directory.
    pub fn blocks_new_tasks(&self) -> bool {
        self.blocks_docker() || self.has(Condition::StateDiskUnwritable)
    }
}
