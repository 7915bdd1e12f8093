//! The task lifecycle, as decisions without I/O.
//!
//! Every step is idempotent, and every change in Docker reaches a task as an [`Observation`]. So a crash, a
//! lost event and a Docker restart need no special handling: each only marks containers for reinspection.

mod advance;
mod apply;
mod plan;
mod waits;

use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;

use super::{AgentStatus, EventKind, Failure, Label, LabelStatus, Observation, StopCode};
use crate::domain::config::{self, PullBehavior};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Find the image's digest, and whether it needs pulling.
    Resolve,
    Pull,
    Create,
    /// Also restarts a container under its restart policy.
    Start,
    /// Set up the network of a running pause container.
    Provision,
    Stop,
    Inspect,
}

impl Step {
    pub fn gets_image(self) -> bool {
        matches!(self, Self::Resolve | Self::Pull)
    }

    fn leads_to_start(self) -> bool {
        !matches!(self, Self::Stop | Self::Inspect)
    }
}

/// What a step that is still in progress reports, for the operator.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StepProgress {
    /// A lookup or a pull has failed, and this attempt is next.
    Retrying { attempt: usize, max_attempts: usize, last_error: String },
    /// A feature holds the stop signal back, for this reason.
    BeforeSignal(String),
    /// The stop signal is being sent.
    Signalled { at: Timestamp, kill_at: Timestamp },
}

/// What a feature tells a task's driver. Each index is a container's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FeatureUpdate {
    AgentStatus(usize, AgentStatus),
    /// For the timeline. The text completes "Container NAME ...".
    Event(usize, EventKind, String),
    LabelStatus(usize, Label, LabelStatus),
    /// Why the container has not been sent its stop signal yet.
    BeforeSignal(usize, String),
    /// Stops the task, with this reason for ECS.
    Fail(StopCode, String),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Resolved {
        digest: Option<String>,
        needs_pull: bool,
    },
    /// Like `Resolved`, but a different image is cached under that name, and runs if the pull fails.
    ResolvedWithFallback {
        digest: String,
    },
    Pulled,
    /// Holds the task's address on the bridge to the agent, if it has one.
    Provisioned(Option<Ipv4Addr>),
    /// The state after a step on the container itself; `None` if Docker has no such container.
    Observed(Option<Box<Observation>>),
    /// The container could not be created, because its image is not on the host.
    ImageMissing(Failure),
    Failed(Failure),
    /// A task-level resource could not be initialized. Holds the task's stop reason.
    ResourceFailed(String),
    /// Docker became unreachable, so the step may or may not have happened.
    Interrupted,
}

#[derive(Debug, Clone, Copy)]
pub struct Policy {
    pub pull_behavior: PullBehavior,
    pub pull_upfront: bool,
    pub stop_timeout: Duration,
    pub report_ipv4_bindings: bool,
    pub report_ipv6_bindings: bool,
}

impl From<&config::Tasks> for Policy {
    fn from(config: &config::Tasks) -> Self {
        Self {
            pull_behavior: config.pull_behavior,
            pull_upfront: config.pull_upfront,
            stop_timeout: config.stop_timeout,
            report_ipv4_bindings: config.report_ipv4_bindings,
            report_ipv6_bindings: config.report_ipv6_bindings,
        }
    }
}
