//! `dependsOn`: when a container may start, and when it may stop.

use std::time::Duration;

use jiff::Timestamp;

use super::spec::Condition;
use super::{ContainerPhase, HealthStatus, Status, Task};

/// How long a container without a `startTimeout` may stay unhealthy while another waits for it.
const UNHEALTHY_TIMEOUT: Duration = Duration::from_mins(30);

#[derive(Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    Waiting {
        what: String,
        until: Option<Timestamp>,
    },
    /// The timeout has expired, but the target has not been inspected since.
    Overdue {
        what: String,
        target: usize,
    },
    Never(String),
}

impl Task {
    /// A dependency that can never be met takes precedence over one that is only late.
    pub(super) fn readiness(&self, index: usize, now: Timestamp) -> Readiness {
        let dependencies = self.spec.containers[index].dependencies.iter();
        let each = dependencies.filter_map(|on| {
            Some(self.condition_of(self.spec.index_of(&on.container)?, on.condition, now))
        });
        let urgency = |readiness: &Readiness| match readiness {
            Readiness::Never(_) => (0, None),
            Readiness::Overdue { .. } => (1, None),
            Readiness::Waiting { until, .. } => (1, Some(until.unwrap_or(Timestamp::MAX))),
            Readiness::Ready => (2, None),
        };
        each.min_by_key(urgency).unwrap_or(Readiness::Ready)
    }

    /// The pause containers that a container depends on, if it is waiting for nothing else.
    pub(super) fn awaited_pause_containers(
        &self,
        index: usize,
        now: Timestamp,
    ) -> Option<Vec<usize>> {
        let mut pauses = Vec::new();
        for on in &self.spec.containers[index].dependencies {
            let Some(target) = self.spec.index_of(&on.container) else { continue };
            match self.condition_of(target, on.condition, now) {
                Readiness::Ready => {}
                Readiness::Waiting { .. } if self.spec.containers[target].kind.is_internal() => {
                    pauses.push(target)
                }
                _ => return None,
            }
        }
        Some(pauses)
    }

    fn condition_of(&self, target: usize, condition: Condition, now: Timestamp) -> Readiness {
        let (spec, container) = (&self.spec.containers[target], &self.containers[target]);
        let name = &spec.name;
        let stopped = container.status == Status::Stopped;
        if stopped && container.started_at.is_none() {
            return Readiness::Never(format!(
                "it depends on container {name}, which never started"
            ));
        }
        let is_healthy =
            container.health().is_some_and(|health| health.status == HealthStatus::Healthy);
        let (met, goal) = match condition {
            Condition::Create => (container.status >= Status::Created, "be created"),
            Condition::Start => (container.status >= Status::Running, "start"),
            Condition::Complete => (stopped && container.exit_code.is_some(), "complete"),
            Condition::Success => (stopped && container.exit_code == Some(0), "exit with code 0"),
            Condition::Healthy => (is_healthy, "become healthy"),
            Condition::Provisioned => (container.is_provisioned && !stopped, "get its network"),
        };
        if met {
            return Readiness::Ready;
        }
        let what = format!("container {name} to {goal}");
        let failing = container.health().filter(|_| condition == Condition::Healthy);
        let last_check = failing.map_or(String::new(), |health| {
            format!("; its last health check said: {}", health.output.trim())
        });
        if stopped {
            let ending = container
                .exit_code
                .map_or("is gone".to_owned(), |code| format!("exited with code {code}"));
            return Readiness::Never(format!(
                "it waited for {what}, but {name} {ending}{last_check}"
            ));
        }
        // The timeout belongs to the container that is waited for, and counts from its start.
        let limit = match spec.start_timeout {
            Some(timeout) => container.started_at.map(|start| (start, timeout)),
            None => failing.map(|health| (health.since, UNHEALTHY_TIMEOUT)),
        };
        let until = limit.and_then(|(from, timeout)| from.checked_add(timeout).ok());
        let Some((deadline, (_, timeout))) = until.zip(limit).filter(|(until, _)| now >= *until)
        else {
            return Readiness::Waiting { what, until };
        };
        // The condition may have been met in time, while the agent or Docker was down or an event was lost.
        if container.scratch.observed_at < Some(deadline) {
            return Readiness::Overdue { what, target };
        }
        let is_about_to_stop = matches!(container.phase(), Some(ContainerPhase::Exited { .. }))
            && !self.should_restart(target);
        if is_about_to_stop
            || (container.status < Status::Running && container.started_at.is_some())
        {
            return Readiness::Waiting { what, until: None };
        }
        Readiness::Never(format!("it timed out after {timeout:?} waiting for {what}{last_check}"))
    }

    /// Containers stop in the reverse of their starting order.
    pub(super) fn dependents_have_stopped(&self, index: usize) -> bool {
        let name = &self.spec.containers[index].name;
        self.each_container()
            .filter(|(spec, _)| {
                spec.dependencies.iter().any(|dependency| &dependency.container == name)
            })
            .all(|(_, dependent)| dependent.status == Status::Stopped)
    }
}
