//! The state of a task.

use std::net::Ipv4Addr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Container, ContainerSpec, CredentialsId, Event, Observation, StopCode, TaskSpec};
use crate::domain::util::CachedBody;

/// A status only ever moves forward. A task is never `Pulled`.
#[derive(
    Debug,
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::EnumString,
    strum::IntoStaticStr,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Status {
    #[default]
    None,
    /// The image's tag has been looked up.
    #[strum(serialize = "MANIFEST_PULLED")]
    Resolved,
    Pulled,
    Created,
    Running,
    Stopped,
}

impl Status {
    /// Upstream's name, which task metadata shows.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn named(name: &str) -> Option<Self> {
        name.parse().ok()
    }
}

/// A task's stage, as shown to operators.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TaskStage {
    Running,
    Starting,
    /// Queued for CPU, memory, a GPU or a port.
    Waiting,
    Stopping,
    Stopped,
}

impl TaskStage {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub spec: Arc<TaskSpec>,
    /// In the order of `spec.containers`.
    pub containers: Vec<Container>,
    pub status: Status,
    /// The furthest status that has been put in the outbox.
    pub reported: Status,
    /// Set once the task is meant to stop, and never cleared.
    pub stopping: bool,
    /// Sent to ECS when the agent itself failed the task.
    pub stop_reason: Option<String>,
    /// For the operator, when the task stops and ECS is given no reason.
    pub stop_cause: Option<String>,
    /// `None` also for a task that an earlier release or upstream began to stop.
    pub stop_code: Option<StopCode>,
    /// Whether host resources and ports are reserved for the task.
    pub admitted: bool,
    pub task_role: Option<CredentialsId>,
    pub execution_role: Option<CredentialsId>,
    pub task_role_arn: Option<String>,
    pub execution_role_arn: Option<String>,
    /// Where an awsvpc task's requests to the agent come from.
    pub bridge_address: Option<Ipv4Addr>,
    pub pull_started_at: Option<Timestamp>,
    pub pull_stopped_at: Option<Timestamp>,
    pub execution_stopped_at: Option<Timestamp>,
    pub stopped_at: Option<Timestamp>,
    #[serde(skip)]
    pub scratch: TaskScratch,
}

/// The part of a task's state that is not saved across restarts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TaskScratch {
    pub(super) unreported_since: Option<Timestamp>,
    pub(super) events: Vec<Event>,
    /// What all of the task's containers are waiting for.
    pub waiting_for: Option<String>,
    /// Whether features have released the resources that only running containers need.
    pub(super) stop_hooks_done: bool,
    /// A snapshot's task metadata, in versions 3 and 4.
    pub metadata: [CachedBody; 2],
}

impl Task {
    pub fn new(spec: TaskSpec) -> Self {
        let containers = spec
            .containers
            .iter()
            .map(|container| Container::new(spec.container_name_in_docker(&container.name)));
        Self {
            containers: containers.collect(),
            spec: Arc::new(spec),
            status: Status::None,
            reported: Status::None,
            stopping: false,
            stop_reason: None,
            stop_cause: None,
            stop_code: None,
            admitted: false,
            task_role: None,
            execution_role: None,
            task_role_arn: None,
            execution_role_arn: None,
            bridge_address: None,
            pull_started_at: None,
            pull_stopped_at: None,
            execution_stopped_at: None,
            stopped_at: None,
            scratch: TaskScratch::default(),
        }
    }

    /// Whether it has not stopped. It may be waiting, starting or stopping.
    pub fn is_live(&self) -> bool {
        self.status < Status::Stopped
    }

    pub fn each_container(&self) -> impl Iterator<Item = (&ContainerSpec, &Container)> {
        self.spec.containers.iter().zip(&self.containers)
    }

    /// The latest observation of the container that owns this container's address and ports.
    pub fn network_observation(&self, index: usize) -> Option<&Observation> {
        self.containers[self.spec.containers[index].network_of.unwrap_or(index)].observed.as_ref()
    }

    /// False only for an awsvpc task whose ENI is not set up.
    pub fn is_network_ready(&self) -> bool {
        let pause = self.spec.eni_pause();
        pause
            .map(|index| &self.containers[index])
            .is_none_or(|it| it.is_provisioned && it.status < Status::Stopped)
    }

    pub fn stage(&self) -> TaskStage {
        match self.status {
            Status::Stopped => TaskStage::Stopped,
            _ if self.stopping => TaskStage::Stopping,
            Status::Running => TaskStage::Running,
            _ if self.admitted => TaskStage::Starting,
            _ => TaskStage::Waiting,
        }
    }

    pub fn desired(&self) -> Status {
        if self.stopping { Status::Stopped } else { Status::Running }
    }

    /// Whether any of its containers exists and has not stopped.
    pub fn has_active_containers(&self) -> bool {
        self.containers
            .iter()
            .any(|container| matches!(container.status, Status::Created | Status::Running))
    }
}
