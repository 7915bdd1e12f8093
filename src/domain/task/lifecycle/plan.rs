//! Choosing the next step for each container.

use jiff::Timestamp;

use super::{Policy, Step};
use crate::domain::task::ordering::Readiness;
use crate::domain::task::{ContainerPhase, Status, Task};

impl Task {
    /// The steps to begin now. Each container then counts as busy until its outcome is applied.
    ///
    /// A step towards a container's start is planned only once it `is_prepared`. Inspects and stops always are.
    pub fn plan(
        &mut self,
        is_prepared: impl Fn(usize, Step) -> bool,
        policy: Policy,
        now: Timestamp,
    ) -> Vec<(usize, Step)> {
        let next = |index| Some((index, self.next_step(index, policy, now)?));
        let allowed =
            |&(index, step): &(usize, Step)| !step.leads_to_start() || is_prepared(index, step);
        let steps: Vec<_> = (0..self.containers.len()).filter_map(next).filter(allowed).collect();
        for &(index, step) in &steps {
            let container = &mut self.containers[index];
            (container.scratch.busy, container.scratch.stale) = (Some(step), false);
            container.scratch.busy_since = (step != Step::Inspect).then_some(now);
            (container.scratch.step_started_at, container.scratch.progress) = (Some(now), None);
            if step == Step::Start && container.status == Status::Running {
                container.restart_asked_at = Some(now);
            }
            if step == Step::Stop {
                container.stop_asked_at.get_or_insert(now);
            }
            if step == Step::Pull {
                self.pull_started_at.get_or_insert(now);
            }
        }
        steps
    }

    /// Cancels a step that was planned but has not begun.
    pub fn withdraw(&mut self, index: usize) {
        let scratch = &mut self.containers[index].scratch;
        (scratch.busy, scratch.busy_since) = (None, None);
    }

    /// Whether the task would pull, create or start something if it were prepared.
    pub fn wants_to_start_something(&self, policy: Policy, now: Timestamp) -> bool {
        self.admitted
            && (0..self.containers.len())
                .filter_map(|index| self.next_step(index, policy, now))
                .any(Step::leads_to_start)
    }

    /// Whether all containers but pause containers have stopped, and the stop hooks have yet to finish.
    pub fn needs_stop_hooks(&self) -> bool {
        let mut own = self.spec.known_to_ecs().map(|index| self.containers[index].status);
        !self.scratch.stop_hooks_done && own.all(|status| status == Status::Stopped)
    }

    /// Unmounting needs the task's network, and ECS detaches a volume once the task is reported STOPPED.
    pub(super) fn may_hold_mounts(&self) -> bool {
        !self.scratch.stop_hooks_done && self.spec.has_mounts_by_the_agent()
    }

    /// Whether a step that was begun is still wanted. A stopping task abandons its pulls.
    pub fn is_busy_with(&self, index: usize, step: Step) -> bool {
        self.containers[index].scratch.busy == Some(step)
    }

    /// Creation waits for `dependsOn`, because it populates empty volumes and shows in task metadata. A pause
    /// container only has to exist, except with Service Connect or a volume that the agent mounts.
    fn may_create(&self, index: usize, now: Timestamp) -> bool {
        let needs_network =
            self.spec.service_connect.is_some() || self.spec.has_mounts_by_the_agent();
        let has_id = |&pause: &usize| self.containers[pause].status >= Status::Created;
        self.awaited_pause_containers(index, now).is_some_and(|pauses| {
            pauses.is_empty() || (!needs_network && pauses.iter().all(has_id))
        })
    }

    fn next_step(&self, index: usize, policy: Policy, now: Timestamp) -> Option<Step> {
        let container = &self.containers[index];
        if container.scratch.busy.is_some() {
            return None;
        }
        if container.scratch.stale {
            return Some(Step::Inspect);
        }
        if matches!(container.phase(), Some(ContainerPhase::Running { .. })) {
            if self.spec.holds_a_network(index)
                && !container.is_provisioned
                && !self.must_stop(index)
            {
                return Some(Step::Provision);
            }
            let must_stop_now = container.status == Status::Stopped || container.failure.is_some();
            let is_needed = !self.dependents_have_stopped(index)
                || (self.spec.holds_a_network(index) && self.may_hold_mounts());
            return (must_stop_now || (self.stopping && !is_needed)).then_some(Step::Stop);
        }
        if self.must_stop(index) {
            return None;
        }
        let ready = || self.readiness(index, now) == Readiness::Ready;
        match container.status {
            Status::None => Some(Step::Resolve),
            Status::Resolved => {
                let is_due =
                    policy.pull_upfront || self.awaited_pause_containers(index, now).is_some();
                is_due.then_some(Step::Pull)
            }
            Status::Pulled => self.may_create(index, now).then_some(Step::Create),
            Status::Created => ready().then_some(Step::Start),
            Status::Running => self.should_restart(index).then_some(Step::Start),
            Status::Stopped => None,
        }
    }
}
