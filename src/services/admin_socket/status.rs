//! The JSON of `ecsd status`. No field is ever renamed or removed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::AdminServer;
use crate::domain::task::AvailableResources;
use crate::domain::util::version;
use crate::features::relay;
use crate::health::{ActiveCondition, Condition, HostOptions, InstanceStatus, LinkState};
use crate::platform::aws::Ecs;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    WaitingForUserData,
    Registering,
    Connecting,
    Active,
    Deregistered,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StatusReport {
    pub version: String,
    /// `None` if the build did not record it.
    pub commit: Option<String>,
    /// Whether the host can take and run tasks.
    pub healthy: bool,
    pub phase: Phase,
    pub instance_status: Option<InstanceStatus>,
    pub cluster: Option<String>,
    pub container_instance_arn: Option<String>,
    pub ec2_instance_id: Option<String>,
    pub availability_zone: Option<String>,
    pub acs: LinkState,
    pub tcs: LinkState,
    /// `None` until the agent has connected to Docker.
    pub docker: Option<DockerStatus>,
    /// `None` also for credentials that do not expire.
    pub instance_credentials_expire_at: Option<Timestamp>,
    /// The earliest expiry of any task's credentials.
    pub task_credentials_expire_at: Option<Timestamp>,
    /// `None` while no task has needed it.
    pub relay: Option<RelayStatus>,
    /// Task counts by stage.
    pub tasks: BTreeMap<String, usize>,
    pub unreported_changes: usize,
    #[serde(rename = "room")]
    pub available: Option<AvailableResources>,
    /// `None` until the agent has connected to Docker.
    #[serde(default)]
    pub options: Option<HostOptions>,
    /// What keeps the host from running new tasks, apart from Docker.
    #[serde(default)]
    pub impairments: Vec<Condition>,
    #[serde(default)]
    pub conditions: Vec<ActiveCondition>,
    /// The messages of `conditions`.
    pub notices: Vec<String>,
    /// The commands that user data is running, while the agent waits for it. Only root sees them.
    #[serde(default)]
    pub user_data_commands: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DockerStatus {
    pub version: String,
    pub fault: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RelayStatus {
    pub restarts: u64,
    pub fault: Option<String>,
}

impl StatusReport {
    pub(super) fn gather(server: &AdminServer) -> Self {
        let AdminServer { registry, dependencies, .. } = server;
        let (identity, health) = (registry.identity(), server.health.current());
        let docker = dependencies.docker.get();
        let relay = docker.filter(|_| relay::is_wanted()).map(|_| RelayStatus {
            restarts: relay::restarts(),
            fault: health.message_of(Condition::RelayUnhealthy),
        });
        let docker = docker
            .map(|it| DockerStatus { version: it.daemon().version, fault: health.docker_fault() });
        let phase = if health.has(Condition::Deregistered) {
            Phase::Deregistered
        } else if health.is_connected_or_reconnecting() {
            Phase::Active
        } else if registry.is_registered() {
            Phase::Connecting
        } else if health.has(Condition::WaitingForUserData) {
            Phase::WaitingForUserData
        } else {
            Phase::Registering
        };
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            commit: version::COMMIT.map(Into::into),
            healthy: health.is_healthy(),
            phase,
            instance_status: health.instance.clone(),
            cluster: identity.as_ref().map(|identity| identity.cluster.name().into()),
            container_instance_arn: identity.as_ref().map(|identity| identity.instance_arn.clone()),
            ec2_instance_id: identity
                .as_ref()
                .and_then(|identity| identity.placement.ec2_instance_id.clone()),
            availability_zone: identity.and_then(|identity| identity.zone.clone()),
            acs: health.acs,
            tcs: health.tcs,
            docker,
            instance_credentials_expire_at: dependencies
                .ecs
                .get()
                .and_then(Ecs::credentials_expiry),
            task_credentials_expire_at: dependencies
                .state
                .get()
                .and_then(|(_, credential_store)| credential_store.first_expiry()),
            relay,
            tasks: registry
                .count_by_stage()
                .into_iter()
                .map(|(stage, count)| (stage.name().into(), count))
                .collect(),
            unreported_changes: *server.unreported_changes.borrow(),
            available: *server.available_resources.borrow(),
            options: server.options.get().cloned(),
            impairments: health.impairments(),
            conditions: health.active().cloned().collect(),
            notices: health.messages().collect(),
            user_data_commands: server.user_data_commands.borrow().clone(),
        }
    }
}
