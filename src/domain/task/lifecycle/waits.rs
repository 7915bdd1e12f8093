//! What a task is waiting for.

use jiff::Timestamp;

use super::{Step, StepProgress};
use crate::domain::task::ordering::Readiness;
use crate::domain::task::{Status, Task};

impl Task {
    /// Each entry completes the phrase "waiting for".
    pub fn waits(&self, now: Timestamp) -> Vec<String> {
        if let Some(what) = self.scratch.waiting_for.clone().filter(|_| !self.stopping) {
            return vec![what];
        }
        let mut waits: Vec<_> =
            (0..self.containers.len()).filter_map(|index| self.wait_of(index, now)).collect();
        if self.needs_stop_hooks() && self.may_hold_mounts() && self.status < Status::Stopped {
            waits.push("its volumes to be unmounted".into());
        }
        waits
    }

    fn wait_of(&self, index: usize, now: Timestamp) -> Option<String> {
        let (spec, container) = (&self.spec.containers[index], &self.containers[index]);
        let (name, image) = (&spec.name, &spec.image);
        let progress = match &container.scratch.progress {
            Some(StepProgress::Retrying { attempt, max_attempts, last_error }) => {
                format!(" (attempt {attempt} of {max_attempts}; last error: {last_error})")
            }
            Some(StepProgress::BeforeSignal(why)) => format!(" ({why})"),
            Some(StepProgress::Signalled { kill_at, .. }) => {
                let left = kill_at.duration_since(now).as_secs().max(0);
                format!(" (it will be killed in {left}s, at {kill_at:.0})")
            }
            None => String::new(),
        };
        Some(match container.scratch.busy {
            Some(Step::Resolve) => format!("the image {image} to be looked up{progress}"),
            Some(Step::Pull) => format!("the image {image} to be pulled{progress}"),
            Some(Step::Create) => format!("container {name} to be created"),
            Some(Step::Start) => format!("container {name} to be started"),
            Some(Step::Provision) => "its network".into(),
            Some(Step::Stop) => format!("container {name} to stop{progress}"),
            Some(Step::Inspect) => format!("Docker to inspect container {name}"),
            None if self.stopping || container.status >= Status::Running => return None,
            None => match self.readiness(index, now) {
                Readiness::Waiting { what, .. } | Readiness::Overdue { what, .. } => {
                    format!("{what}, before {name} can start")
                }
                Readiness::Ready | Readiness::Never(_) => return None,
            },
        })
    }
}
