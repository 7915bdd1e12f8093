//! The state of one container of a task.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ContainerPhase, EndpointId, ExecAgent, Failure, Health, HostEvent, Label, MemoryLimit,
    Observation, Status, Step, StepProgress,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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
    /// The kill was at the limit of all tasks' parent cgroup. This is not a `MemoryLimit` variant, which older releases
    /// could not read.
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
    #[serde(skip)]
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

/// The status of a container's SSM agent, which serves ECS Exec.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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

impl Container {
    pub(super) fn new(docker_name: String) -> Self {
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
