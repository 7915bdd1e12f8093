//! The state of a task and its containers.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{
    ContainerPhase, ContainerSpec, CredentialsId, EndpointId, Event, ExecAgent, Health, HostEvent,
    Label, MemoryLimit, Observation, Step, StepProgress, StopCode, TaskSpec,
};
use crate::domain::util::CachedBody;

/// A status only ever moves forward. A task is never `Pulled`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    #[default]
    None,
    /// The image's tag has been looked up.
    Resolved,
    Pulled,
    Created,
    Running,
    Stopped,
}

impl Status {
    const ALL: [Self; 6] =
        [Self::None, Self::Resolved, Self::Pulled, Self::Created, Self::Running, Self::Stopped];

    /// Upstream's name, which task metadata shows.
    pub fn name(self) -> &'static str {
        ["NONE", "MANIFEST_PULLED", "PULLED", "CREATED", "RUNNING", "STOPPED"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|status| status.name() == name)
    }
}

/// A task's stage, as shown to operators.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskStage {
    Running,
    Starting,
    /// Queued for CPU, memory, a GPU or a port.
    Waiting,
    Stopping,
    Stopped,
}

impl TaskStage {
    pub const ALL: [Self; 5] =
        [Self::Running, Self::Starting, Self::Waiting, Self::Stopping, Self::Stopped];

    pub fn name(self) -> &'static str {
        ["running", "starting", "waiting", "stopping", "stopped"][self as usize]
    }
}

/// Why a container failed, in upstream's form: `<ErrorName>: <text>`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure(pub String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumIter)]
pub enum FailureKind {
    Manifest,
    Pull,
    EcrLogin,
    Create,
    Start,
    Timeout,
    OutOfMemory,
    StopTimeout,
    Vanished,
    Network,
}

impl FailureKind {
    fn error_name(self) -> &'static str {
        match self {
            Self::Manifest => "CannotPullImageManifestError",
            Self::Pull => "CannotPullContainerError",
            Self::EcrLogin => "CannotPullECRContainerError",
            Self::Create => "CannotCreateContainerError",
            Self::Start => "CannotStartContainerError",
            Self::Timeout => "DockerTimeoutError",
            Self::OutOfMemory => "OutOfMemoryError",
            Self::StopTimeout => "StopTimeoutError",
            Self::Vanished => "ContainerVanishedError",
            Self::Network => "ContainerNetworkingError",
        }
    }
}

impl Failure {
    pub fn new(kind: FailureKind, text: impl fmt::Display) -> Self {
        Self(format!("{}: {text}", kind.error_name()))
    }

    /// `None` for an error name of upstream's that this agent does not use.
    pub fn kind(&self) -> Option<FailureKind> {
        let (name, _) = self.0.split_once(':')?;
        FailureKind::iter().find(|kind| kind.error_name() == name)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The status of a container's SSM agent, which serves ECS Exec.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AgentStatus {
    pub is_running: bool,
    pub reason: String,
}

/// A stop signal that a feature has held back. The names are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeldSignal {
    Unsent,
    SentAt(Timestamp),
}

/// What the feature behind a label is doing, for `ecsd explain`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LabelStatus {
    pub text: String,
    pub is_warning: bool,
}

#[derive(Debug, Clone, PartialEq)]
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

#[derive(Debug, Clone, PartialEq)]
pub struct Container {
    pub docker_name: String,
    pub endpoint_id: EndpointId,
    pub status: Status,
    pub reported: Status,
    /// The digest of the image that it runs, or will run. It is reported to ECS, so it never changes.
    pub image_digest: Option<String>,
    /// Becomes `image_digest` once it is pulled. If the pull fails, a cached image runs instead.
    pub digest_to_pull: Option<String>,
    /// Its image came from the registry, and not from the cache.
    pub was_pulled: bool,
    /// The first host port for each mapping that it publishes, once those are chosen.
    pub host_ports: Vec<u16>,
    /// Becomes the failure only if the image then turns out not to be cached either.
    pub pull_failure: Option<Failure>,
    /// A container with a failure must not run.
    pub failure: Option<Failure>,
    pub exit_code: Option<i32>,
    /// The start time of the Docker daemon that received the first start request.
    pub start_asked_of: Option<Timestamp>,
    /// The first start; the observation has the latest.
    pub started_at: Option<Timestamp>,
    pub restarts: u32,
    /// The exit code of the run before the latest restart.
    pub last_exit_code: Option<i32>,
    /// When the agent last asked Docker to restart it. Unlike Docker's start time, which can be later than
    /// the first output of the new run, this separates the output of the two runs.
    pub restart_asked_at: Option<Timestamp>,
    /// The limit at which the kernel last killed one of its processes.
    pub oom_limit: Option<MemoryLimit>,
    /// That was the limit of all tasks' parent cgroup. `oom_limit` is then `Other`, which every release reads.
    pub is_oom_limit_shared: bool,
    /// When the agent last learned of an OOM event in it.
    pub oom_at: Option<Timestamp>,
    /// Its cgroup's count of OOM kills, as last read. Only on a host without a kernel log.
    pub oom_kills: Option<u64>,
    /// When the agent first asked Docker to stop it.
    pub stop_asked_at: Option<Timestamp>,
    pub held_signal: Option<HeldSignal>,
    /// When Docker will kill it, during a stop. Docker keeps to that even if the agent restarts.
    pub kill_at: Option<Timestamp>,
    /// Whether the network of a pause container is ready to be joined.
    pub is_provisioned: bool,
    pub observed: Option<Observation>,
    pub agent: Option<AgentStatus>,
    pub has_unreported_agent_status: bool,
    pub scratch: ContainerScratch,
}

/// The part of a container's state that is not saved across restarts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ContainerScratch {
    /// The step in progress.
    pub(super) busy: Option<Step>,
    pub(super) busy_since: Option<Timestamp>,
    /// What that step last reported.
    pub(super) progress: Option<StepProgress>,
    /// When the latest step began. `observed_at` is the same for the step that produced `observed`.
    pub(super) step_started_at: Option<Timestamp>,
    pub(super) observed_at: Option<Timestamp>,
    /// This process created the container, and verified that it has the reported image.
    pub(super) is_image_checked: bool,
    /// The latest step's duration, until it is added to the timeline.
    pub(super) step_took: Option<Duration>,
    /// `observed` may be out of date, so the status does not advance until the next inspect.
    pub(super) stale: bool,
    /// The wait last recorded in the timeline.
    pub(super) waiting_for: Option<String>,
    pub(super) label_statuses: BTreeMap<Label, LabelStatus>,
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

    pub fn each_container(&self) -> impl Iterator<Item = (&ContainerSpec, &Container)> {
        self.spec.containers.iter().zip(&self.containers)
    }

    /// The latest observation of the container that owns this container's address and ports.
    pub fn network_observation(&self, index: usize) -> Option<&Observation> {
        self.containers[self.spec.containers[index].network_of.unwrap_or(index)].observed.as_ref()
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

    /// Whether any of its containers may be running.
    pub fn is_live(&self) -> bool {
        self.containers
            .iter()
            .any(|container| matches!(container.status, Status::Created | Status::Running))
    }
}

impl Container {
    fn new(docker_name: String) -> Self {
        Self {
            docker_name,
            endpoint_id: EndpointId::random(),
            status: Status::None,
            reported: Status::None,
            image_digest: None,
            host_ports: Vec::new(),
            pull_failure: None,
            failure: None,
            exit_code: None,
            start_asked_of: None,
            started_at: None,
            restarts: 0,
            last_exit_code: None,
            restart_asked_at: None,
            oom_limit: None,
            is_oom_limit_shared: false,
            oom_at: None,
            oom_kills: None,
            stop_asked_at: None,
            held_signal: None,
            kill_at: None,
            digest_to_pull: None,
            was_pulled: false,
            is_provisioned: false,
            observed: None,
            agent: None,
            has_unreported_agent_status: false,
            scratch: ContainerScratch::default(),
        }
    }

    pub(super) fn set_agent(&mut self, status: AgentStatus) {
        (self.agent, self.has_unreported_agent_status) = (Some(status), true);
    }

    pub fn docker_id(&self) -> Option<&str> {
        self.observed.as_ref().map(|seen| seen.docker_id.as_str())
    }

    /// How to refer to the container in Docker requests: by id once that is known, because a name can
    /// be changed or given to another container.
    pub fn docker_ref(&self) -> &str {
        self.docker_id().filter(|id| !id.is_empty()).unwrap_or(&self.docker_name)
    }

    pub fn phase(&self) -> Option<ContainerPhase> {
        self.observed.as_ref().map(|seen| seen.phase)
    }

    pub(super) fn host_event(&self) -> Option<HostEvent> {
        self.observed.as_ref()?.host_event
    }

    /// When it was first sent its stop signal.
    pub(super) fn signalled_at(&self) -> Option<Timestamp> {
        match self.held_signal {
            None => self.stop_asked_at,
            Some(HeldSignal::Unsent) => None,
            Some(HeldSignal::SentAt(at)) => Some(at),
        }
    }

    pub fn running_since(&self) -> Option<Timestamp> {
        match self.phase()? {
            ContainerPhase::Running { since } if self.status == Status::Running => Some(since),
            _ => None,
        }
    }

    /// Whether no step is in progress, and the observation is up to date.
    pub fn is_quiescent(&self) -> bool {
        self.scratch.busy.is_none() && !self.scratch.stale
    }

    /// The id in the directory under which the SSM agent's files are mounted.
    pub fn exec_mount_id(&self) -> Option<&str> {
        let mut mounts = self.observed.iter().flat_map(|seen| &seen.mounts);
        mounts
            .find_map(|it| it.destination.strip_prefix(ExecAgent::MOUNT_PREFIX)?.split('/').next())
    }

    pub fn is_image_checked(&self) -> bool {
        self.scratch.is_image_checked
    }

    pub fn health(&self) -> Option<&Health> {
        self.observed.as_ref()?.health.as_ref()
    }
}
