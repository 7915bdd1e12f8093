//! Background work that features run for a task's start, for the task until it begins to stop, and for each run
//! of a container.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::task::AbortHandle;

use super::Context;
use super::inbox::Mailbox;
use crate::domain::task::Task;
use crate::features::TaskHandle;

pub struct FeatureWorkers {
    mailbox: Mailbox,
    for_start: Option<AbortHandle>,
    for_task: Option<AbortHandle>,
    /// By container index, with the start time of the run that the worker belongs to.
    for_containers: BTreeMap<usize, (Timestamp, AbortHandle)>,
}

impl FeatureWorkers {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { mailbox, for_start: None, for_task: None, for_containers: BTreeMap::new() }
    }

    /// `may_start` is whether the host lets the task's preparation go ahead.
    pub fn follow_start(&mut self, context: &Arc<Context>, task: &Task, may_start: bool) {
        if task.stopping {
            self.for_start.take().inspect(|work| work.abort());
        } else if self.for_start.is_none() && may_start && task.is_network_ready() {
            self.for_start = Some(self.spawn(context, task, |context, task, _| async move {
                context.features.while_task_starts(&task).await
            }));
        }
    }

    pub fn follow(&mut self, context: &Arc<Context>, task: &Task) {
        let is_over = |index: &usize, (since, _): &mut (Timestamp, _)| {
            task.containers[*index].running_since() != Some(*since)
        };
        self.for_containers.extract_if(.., is_over).for_each(|(_, (_, work))| work.abort());

        // State that was saved before a restart may describe a run that has long ended.
        let mut is_up_to_date = true;
        for (index, container) in task.containers.iter().enumerate() {
            let Some(since) = container.running_since() else { continue };
            is_up_to_date &= container.is_quiescent();
            if container.is_quiescent() && !self.for_containers.contains_key(&index) {
                let work = self.spawn(context, task, move |context, task, handle| async move {
                    context.features.while_running(&task, index, &handle).await
                });
                self.for_containers.insert(index, (since, work));
            }
        }

        let runs = || task.spec.known_to_ecs().any(|own| self.for_containers.contains_key(&own));
        if task.stopping {
            self.for_task.take().inspect(|work| work.abort());
        } else if self.for_task.is_none() && is_up_to_date && runs() {
            self.for_task = Some(self.spawn(context, task, |context, task, handle| async move {
                context.features.while_task_runs(&task, &handle).await
            }));
        }
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(
        &self,
        context: &Arc<Context>,
        task: &Task,
        work: impl FnOnce(Arc<Context>, Task, TaskHandle) -> F,
    ) -> AbortHandle {
        // Boxed, since a finished tokio task keeps its future's space for as long as it has a handle.
        let work =
            Box::pin(work(context.clone(), task.clone(), self.mailbox.handle_for_features()));
        tokio::spawn(context.crash_tracker.during_polls(&task.spec.arn, work)).abort_handle()
    }
}
