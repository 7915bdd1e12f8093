//! Records what happened to a task. `advance` derives the statuses from it.

use jiff::Timestamp;

use super::{FeatureUpdate, Outcome, Policy, Step, StepProgress};
use crate::domain::task::{
    AgentStatus, Container, ContainerPhase, CredentialsId, EventKind, Failure, FailureKind,
    HealthStatus, HeldSignal, Observation, Role, Status, StopCode, Task,
};

impl Task {
    /// Stops the task. `why` is shown to the operator, but not sent to ECS.
    pub fn stop(&mut self, code: StopCode, why: &str) {
        if !std::mem::replace(&mut self.stopping, true) {
            let (code, why) = match (code, self.unhealthy_essential_container()) {
                (StopCode::StoppedByEcs, Some(name)) => {
                    (StopCode::Unhealthy, format!("{why}, while container {name} was unhealthy"))
                }
                _ => (code, why.to_owned()),
            };
            self.record_stop_cause(code, why);
        }
    }

    pub(super) fn record_stop_cause(&mut self, code: StopCode, why: String) {
        self.add_event(format!("Stopping: {why}"));
        (self.stop_code, self.stop_cause) = (Some(code), Some(why));
    }

    /// Stops the task, and sends `reason` to ECS.
    pub fn fail(&mut self, code: StopCode, reason: impl Into<String>) {
        if !std::mem::replace(&mut self.stopping, true) {
            self.stop_code = Some(code);
            let text = format!("Stopping: {}", self.stop_reason.insert(reason.into()));
            self.add_event_of_kind(EventKind::Warning, text);
        }
    }

    /// Keeps the first credentials id of each role, because containers have it in their environment.
    pub fn record_role(&mut self, role: Role, id: &CredentialsId, arn: &str) {
        let (known_id, known_arn) = match role {
            Role::Application => (&mut self.task_role, &mut self.task_role_arn),
            Role::Execution => (&mut self.execution_role, &mut self.execution_role_arn),
        };
        known_id.get_or_insert_with(|| id.clone());
        if !arn.is_empty() {
            *known_arn = Some(arn.to_owned());
        }
    }

    /// Ignored unless `step` is still in progress.
    pub fn record_progress(&mut self, index: usize, step: Step, progress: StepProgress) {
        if !self.is_busy_with(index, step) {
            return;
        }
        match &progress {
            StepProgress::Retrying { attempt, max_attempts, last_error } => {
                let verb = if step == Step::Pull { "pull" } else { "look up" };
                let text = format!(
                    "will {verb} its image again (attempt {attempt} of {max_attempts}): {last_error}"
                );
                self.add_event_for(index, EventKind::Progress, text);
            }
            StepProgress::BeforeSignal(_) => {
                self.containers[index].held_signal.get_or_insert(HeldSignal::Unsent);
            }
            StepProgress::Signalled { at, kill_at } => {
                let container = &mut self.containers[index];
                container.kill_at = Some(*kill_at);
                if container.held_signal == Some(HeldSignal::Unsent) {
                    container.held_signal = Some(HeldSignal::SentAt(*at));
                }
            }
        }
        self.containers[index].scratch.progress = Some(progress);
    }

    pub fn record_feature_update(&mut self, update: FeatureUpdate) {
        match update {
            FeatureUpdate::AgentStatus(index, status) => self.record_agent_status(index, status),
            FeatureUpdate::Event(index, kind, text) => _ = self.add_event_for(index, kind, text),
            FeatureUpdate::LabelStatus(index, label, status) => {
                self.containers[index].scratch.label_statuses.insert(label, status);
            }
            FeatureUpdate::BeforeSignal(index, why) => {
                self.record_progress(index, Step::Stop, StepProgress::BeforeSignal(why))
            }
            FeatureUpdate::Fail(code, reason) => self.fail(code, reason),
        }
    }

    pub fn record_agent_status(&mut self, index: usize, status: AgentStatus) {
        if self.containers[index].status == Status::Running {
            self.add_event_for(
                index,
                EventKind::warning_if(!status.is_running),
                format_args!("has a new ECS Exec status: {}", status.reason),
            );
            self.containers[index].set_agent(status);
        }
    }

    pub fn finish_stop_hooks(&mut self) {
        self.scratch.stop_hooks_done = true;
    }

    pub fn reinspect(&mut self, container: &str) {
        if let Some(index) = self.spec.index_of(container) {
            self.containers[index].scratch.stale = true;
        }
    }

    /// Marks as stale every container whose state in Docker may still change.
    pub fn reinspect_all(&mut self) {
        for index in self.containers_to_reinspect() {
            self.containers[index].scratch.stale = true;
        }
    }

    /// In a task that has stopped, only a container that exists could still start late.
    pub fn containers_to_reinspect(&self) -> Vec<usize> {
        let may_change = |container: &Container| {
            container.status >= Status::Pulled
                && container.exit_code.is_none()
                && (self.status < Status::Stopped || container.observed.is_some())
        };
        (0..self.containers.len()).filter(|&index| may_change(&self.containers[index])).collect()
    }

    /// Records the outcome of the container's current step.
    pub fn apply(&mut self, index: usize, outcome: Outcome, policy: Policy, now: Timestamp) {
        let container = &mut self.containers[index];
        let Some(step) = container.scratch.busy.take() else { return };
        if let Some(began) = container.scratch.busy_since.take() {
            container.scratch.step_took = now.duration_since(began).try_into().ok();
        }
        if step == Step::Pull {
            self.pull_stopped_at = Some(now);
        }
        if step == Step::Stop {
            // If the call failed, the signal may not have been sent, so the next gets the full timeout.
            container.kill_at = None;
        }
        if matches!(outcome, Outcome::Observed(_)) {
            container.scratch.observed_at = container.scratch.step_started_at;
            container.scratch.is_image_checked |= step == Step::Create;
        }
        match (step, outcome) {
            (_, Outcome::ResolvedWithFallback { digest }) => {
                container.digest_to_pull = Some(digest);
                container.status = container.status.max(Status::Resolved);
                self.add_step_event(index, EventKind::Detail, "has resolved its image");
            }
            (_, Outcome::Resolved { digest, needs_pull }) => {
                container.image_digest = digest;
                container.status = container.status.max(if needs_pull {
                    Status::Resolved
                } else {
                    Status::Pulled
                });
                self.add_step_event(index, EventKind::Detail, "has resolved its image");
            }
            (_, Outcome::Pulled) => {
                container.status = container.status.max(Status::Pulled);
                (container.was_pulled, container.pull_failure) = (true, None);
                container.image_digest =
                    container.digest_to_pull.take().or(container.image_digest.take());
                let image = self.spec.containers[index].image.clone();
                self.add_step_event(index, EventKind::Progress, format_args!("has pulled {image}"));
            }
            (_, Outcome::Provisioned(address)) => {
                container.is_provisioned = true;
                self.bridge_address = self.bridge_address.or(address);
                self.add_step_event(index, EventKind::Progress, "has its network configured");
            }
            (_, Outcome::Observed(Some(seen))) => self.observe(index, *seen),
            (_, Outcome::Observed(None)) => self.observe_absence(index),
            (_, Outcome::ImageMissing(failure)) => {
                let cause = container.pull_failure.clone().unwrap_or(failure);
                self.fail_container(index, cause);
            }
            (Step::Resolve | Step::Pull, Outcome::Failed(failure)) => {
                self.pull_failed(index, step, failure, policy)
            }
            (_, Outcome::Failed(failure)) => {
                // A call that failed or timed out may still have taken effect.
                container.scratch.stale = true;
                self.fail_container(index, failure);
            }
            (_, Outcome::ResourceFailed(cause)) => self.fail(StopCode::ResourceFailed, cause),
            (_, Outcome::Interrupted) => {
                container.scratch.stale |= container.status >= Status::Pulled
            }
        }
    }

    pub(in crate::domain::task) fn fail_container(&mut self, index: usize, failure: Failure) {
        if self.containers[index].failure.is_none() {
            self.add_step_event(index, EventKind::Warning, format_args!("failed: {failure}"));
            let reason = format!("{failure} (in the task's pause container)");
            self.containers[index].failure = Some(failure);
            // ECS does not know this container, so the reason goes on the task.
            if self.spec.containers[index].kind.is_internal() {
                self.fail(StopCode::NetworkFailed, reason);
            }
        }
    }

    fn pull_failed(&mut self, index: usize, step: Step, failure: Failure, policy: Policy) {
        if policy.pull_behavior.failure_stops_the_task() {
            let why = format!("container {} failed: {failure}", self.spec.containers[index].name);
            self.fail_container(index, failure);
            return self.stop(StopCode::ImagePullFailed, &why);
        }
        let text = format!("continues after an image error: {failure}");
        self.add_step_event(index, EventKind::Warning, text);
        let container = &mut self.containers[index];
        container.pull_failure.get_or_insert(failure);
        container.digest_to_pull = None;
        container.status = container.status.max(if step == Step::Resolve {
            Status::Resolved
        } else {
            Status::Pulled
        });
    }

    pub(in crate::domain::task) fn observe(&mut self, index: usize, mut seen: Observation) {
        let container = &mut self.containers[index];
        let before = container.observed.take().unwrap_or_default();
        // Docker drops a stopped container's port bindings, but the STOPPED report includes them.
        if seen.bindings.is_empty() {
            seen.bindings = before.bindings;
        }
        let restarted = before
            .phase
            .started_at()
            .is_some_and(|earlier| Some(earlier) < seen.phase.started_at());
        container.started_at = container.started_at.or(seen.phase.started_at());

        let mut health_change = None;
        match (&mut seen.health, before.health) {
            (Some(health), Some(earlier)) if health.status == earlier.status => {
                health.since = earlier.since
            }
            (health, _) => {
                health_change =
                    health.clone().filter(|_| matches!(seen.phase, ContainerPhase::Running { .. }))
            }
        }
        container.observed = Some(seen);

        if restarted && container.status == Status::Running {
            container.restarts += 1;
            container.oom_kills = container.oom_kills.map(|_| 0);
            container.last_exit_code = before.phase.exit_code();
            let after =
                before.phase.exit_code().map(|code| format!(" after it exited with code {code}"));
            let text = format!("was restarted{}", after.unwrap_or_default());
            self.add_step_event(index, EventKind::Restart, text).exit_code =
                before.phase.exit_code();
        }
        match health_change {
            Some(health) if health.status == HealthStatus::Healthy => {
                self.add_event_for(index, EventKind::Progress, "is healthy");
            }
            Some(health) => {
                self.add_event_for(
                    index,
                    EventKind::Warning,
                    format_args!("is unhealthy: {}", health.output.trim()),
                );
            }
            None => {}
        }
    }

    fn observe_absence(&mut self, index: usize) {
        let container = &mut self.containers[index];
        let Some(seen) = &mut container.observed else { return };
        if !matches!(seen.phase, ContainerPhase::Exited { .. }) {
            seen.phase = ContainerPhase::Idle;
        }
        if container.status < Status::Stopped {
            self.fail_container(
                index,
                Failure::new(FailureKind::Vanished, "Docker no longer has the container"),
            );
        }
    }
}
