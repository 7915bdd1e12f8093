//! Which containers `x-ecsd.stop-delay` holds back, and from when.

use std::time::Duration;

use jiff::Timestamp;

use super::{Container, FailureKind, Status, StopCode, Task};

impl Task {
    /// When the agent began to carry out a stop that ECS has requested. `None` for any other stop, and
    /// before the task was RUNNING: neither has traffic that is being moved away.
    pub fn stop_by_ecs_began_at(&self) -> Option<Timestamp> {
        let code = self.stop_code.filter(|_| self.stop_reason.is_none());
        let is_by_ecs = matches!(
            code,
            Some(StopCode::StoppedByEcs | StopCode::Unhealthy | StopCode::StopTimeout)
        );
        // A container that failed to start may have been stopped long before.
        let kind = |container: &Container| container.failure.as_ref()?.kind();
        let stopped_with_task = (self.containers.iter()).filter(|it| {
            matches!(kind(it), None | Some(FailureKind::StopTimeout | FailureKind::OutOfMemory))
        });
        stopped_with_task
            .filter_map(|it| it.stop_asked_at)
            .min()
            .filter(|_| is_by_ecs && self.status == Status::Running)
    }

    /// A container's delay, and the container that sets it. One without the label waits for the longest in
    /// its task, since it may be serving the labelled container.
    pub fn stop_delay_of(&self, index: usize) -> Option<(Duration, usize)> {
        self.own_stop_delay(index).or_else(|| self.longest_stop_delay())
    }

    /// Whether the task keeps serving after this container has stopped.
    pub fn has_longer_stop_delay_than(&self, index: usize) -> bool {
        let length = |delay: Option<(Duration, usize)>| delay.map(|(length, _)| length);
        self.stop_by_ecs_began_at().is_some()
            && length(self.longest_stop_delay()) > length(self.stop_delay_of(index))
    }

    fn longest_stop_delay(&self) -> Option<(Duration, usize)> {
        self.spec.known_to_ecs().filter_map(|index| self.own_stop_delay(index)).max()
    }

    fn own_stop_delay(&self, index: usize) -> Option<(Duration, usize)> {
        self.containers[index].running_since()?;
        Some((self.spec.containers[index].extensions().stop_delay?, index))
    }
}
