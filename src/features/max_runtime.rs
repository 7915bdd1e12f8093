//! `x-ecsd.max-runtime`: stops a task that has run for too long.

use async_trait::async_trait;

use super::{Capability, Feature, TaskHandle, wall_clock};
use crate::domain::task::{Label, StopCode, Task};
use crate::domain::util;

const LABEL: Label = Label::MaxRuntime;

pub struct MaxRuntime;

#[async_trait]
impl Feature for MaxRuntime {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::for_label(LABEL)]
    }

    async fn while_task_runs(&self, task: &Task, handle: &TaskHandle) {
        let Some((limit, index)) = task.spec.lowest_limit(|it| it.max_runtime) else { return };
        // From the first container on, so that the limit also ends an init container that hangs.
        let starts = task.spec.known_to_ecs().filter_map(|own| task.containers[own].started_at);
        let Some(began) = starts.min() else { return };
        let deadline = util::deadline(began, limit);
        handle.set_label_status(index, LABEL, Ok(format!("the task stops at {deadline:.0}")));
        wall_clock::sleep_until(deadline).await;
        let written = task.spec.containers[index].extensions().labels[&LABEL].trim();
        let reason = format!("MaxRuntimeError: the task has run for its {LABEL} of {written}");
        handle.fail(StopCode::MaxRuntime, reason);
    }
}
