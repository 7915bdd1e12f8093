//! Why a task or a container has stopped.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Container, ContainerPhase, FailureKind, HealthStatus, HostEvent, Task};

pub(super) const EXIT_SIGKILL: i32 = 137;

/// The cause of a task's stop. The names are stored, and are part of the JSON, the journal and the metrics.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum StopCode {
    StoppedByEcs,
    Drained,
    HostShutdown,
    /// One of the three above, but a container had to be killed.
    StopTimeout,
    /// An essential container exited with code 0.
    Completed,
    /// An essential container exited with another code.
    Crashed,
    OutOfMemory,
    /// ECS asked for the stop while an essential container was failing its health check.
    Unhealthy,
    ImagePullFailed,
    StartFailed,
    DependencyFailed,
    ContainerRemoved,
    DockerRestarted,
    HostRebooted,
    InvalidTask,
    InsufficientResources,
    ResourceFailed,
    NetworkFailed,
    AgentCrashed,
    /// The task ran into its `x-ecsd.max-runtime`.
    MaxRuntime,
    /// The task ran into its `x-ecsd.disk-limit`.
    DiskLimit,
    /// Another agent or release stopped the task.
    #[serde(other)]
    Unknown,
}

impl StopCode {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn is_requested(self) -> bool {
        matches!(self, Self::StoppedByEcs | Self::Drained | Self::HostShutdown)
    }

    pub fn is_failure(self) -> bool {
        !self.is_requested() && !matches!(self, Self::Completed | Self::Unknown)
    }
}

impl Task {
    /// ECS replaces a service's task in that case, but does not tell the agent why.
    pub(super) fn unhealthy_essential_container(&self) -> Option<&str> {
        let is_unhealthy = |container: &Container| {
            container.running_since().is_some()
                && container.health().is_some_and(|it| it.status == HealthStatus::Unhealthy)
        };
        let mut containers = self.each_container();
        containers
            .find(|(spec, it)| spec.essential && is_unhealthy(it))
            .map(|(spec, _)| &*spec.name)
    }

    /// Why a container has stopped or failed. The text completes "container NAME ...".
    pub(super) fn ending_of(&self, index: usize) -> (StopCode, String) {
        let container = &self.containers[index];
        let (code, text) = match (&container.failure, container.exit_code, container.host_event()) {
            (Some(failure), exit_code, _) => match failure.kind() {
                Some(FailureKind::OutOfMemory) => (
                    StopCode::OutOfMemory,
                    format!("was OOM-killed at {}", self.oom_limit_of(index)),
                ),
                kind => {
                    let has_code_without_a_run =
                        exit_code.is_some() && container.started_at.is_none();
                    (code_of_failure(kind, has_code_without_a_run), format!("failed: {failure}"))
                }
            },
            (None, None, _) => (StopCode::Unknown, "never ran".into()),
            (None, Some(code), Some(HostEvent::DockerRestart)) => {
                (StopCode::DockerRestarted, format!("ended with code {code} when Docker stopped"))
            }
            (None, Some(_), Some(HostEvent::Reboot)) => {
                (StopCode::HostRebooted, "ended when the host rebooted or lost power".into())
            }
            (None, Some(0), _) => (StopCode::Completed, "finished with exit code 0".into()),
            (None, Some(code), _) => (StopCode::Crashed, format!("exited with code {code}")),
        };
        match self.restart_refusal(index) {
            Some(why) => (code, format!("{text}, and was not restarted: {why}")),
            None => (code, text),
        }
    }

    /// Why the container's restart policy does not apply to its last exit. `None` if it does, if there is no
    /// policy, or if the agent stopped the container.
    pub(super) fn restart_refusal(&self, index: usize) -> Option<String> {
        let container = &self.containers[index];
        let policy = self.spec.containers[index].restart_policy.as_ref()?;
        let ContainerPhase::Exited { started_at, finished_at, code, .. } = container.phase()?
        else {
            return None;
        };
        // Docker's timestamps make the answer independent of when the exit is noticed.
        let ran_for = finished_at.duration_since(started_at).unsigned_abs();
        if container.stop_asked_at.is_some() {
            None
        } else if policy.ignored_exit_codes.contains(&code) {
            Some(format!("exit code {code} is in ignoredExitCodes"))
        } else if ran_for < policy.attempt_period {
            let period = policy.attempt_period;
            Some(format!(
                "it ran for {ran_for:.1?}, less than its restartAttemptPeriod of {period:?}"
            ))
        } else {
            // It may have been stopped for ECS while the disk could not record that.
            (container.host_event() == Some(HostEvent::RebootAfterExit))
                .then(|| "the host has rebooted since it exited".into())
        }
    }

    /// The container's stop timeout, if Docker killed it for not exiting within that time.
    pub(super) fn expired_stop_timeout(&self, index: usize, default: Duration) -> Option<Duration> {
        let container = &self.containers[index];
        let ContainerPhase::Exited { finished_at, code: EXIT_SIGKILL, .. } = container.phase()?
        else {
            return None;
        };
        let timeout = self.spec.containers[index].stop_timeout.unwrap_or(default);
        // Docker takes whole seconds.
        let waited = finished_at.duration_since(container.signalled_at()?).as_secs();
        let was_interrupted =
            matches!(container.host_event(), Some(HostEvent::DockerRestart | HostEvent::Reboot));
        (!was_interrupted && u64::try_from(waited).ok()? >= timeout.as_secs()).then_some(timeout)
    }
}

/// A container whose dependency has failed is given an exit code, although it never ran.
fn code_of_failure(kind: Option<FailureKind>, has_code_without_a_run: bool) -> StopCode {
    match kind {
        Some(FailureKind::Manifest | FailureKind::Pull | FailureKind::EcrLogin) => {
            StopCode::ImagePullFailed
        }
        Some(FailureKind::Start) if has_code_without_a_run => StopCode::DependencyFailed,
        Some(FailureKind::Create | FailureKind::Start | FailureKind::Timeout) => {
            StopCode::StartFailed
        }
        Some(FailureKind::OutOfMemory) => StopCode::OutOfMemory,
        Some(FailureKind::StopTimeout) => StopCode::StopTimeout,
        Some(FailureKind::Vanished) => StopCode::ContainerRemoved,
        Some(FailureKind::Network) => StopCode::NetworkFailed,
        None => StopCode::Unknown,
    }
}
