//! Runs the `prepare` and `fetch_for` hooks, and retries a `prepare` that failed for a resumed task: one that had
//! active containers when its preparation began.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::reason::is_bus_outage;
use super::{FeatureError, Features, TaskFailure, warn};
use crate::domain::task::{Step, Task, TaskArn, TaskSpec};

/// For each resumed task, the positions of the features whose `prepare` has yet to succeed.
#[derive(Default)]
pub(super) struct Unprepared(Mutex<HashMap<TaskArn, BTreeSet<usize>>>);

impl Unprepared {
    fn lock(&self) -> MutexGuard<'_, HashMap<TaskArn, BTreeSet<usize>>> {
        self.0.lock().expect("panics abort")
    }

    pub(super) fn forget(&self, task: &TaskArn) {
        self.lock().remove(task);
    }
}

/// One call of a hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    /// The feature's position in the list.
    feature: usize,
    /// The container of a `fetch_for`. `None` for `prepare`.
    container: Option<usize>,
}

/// The calls that have yet to finish for a task.
#[derive(Debug, Clone)]
pub struct Preparing(BTreeSet<Call>);

impl Features {
    /// Runs all hooks side by side. Each `prepare` runs to its end, so that none is cancelled halfway.
    /// `report` is called as they finish, until one fails.
    pub async fn prepare(
        &self,
        task: &Task,
        report: impl Fn(Preparing),
    ) -> Result<(), FeatureError> {
        let containers = || task.spec.known_to_ecs().map(Some).chain([None]);
        let calls = |feature| containers().map(move |container| Call { feature, container });
        let mut pending = BTreeSet::from_iter((0..self.list.len()).flat_map(calls));
        let hooks = pending.iter().map(|&call| self.call(task, call).map(move |it| (call, it)));
        // Most hooks have nothing to do, and finish in the first batch.
        let mut batches = FuturesUnordered::from_iter(hooks).ready_chunks(pending.len().max(1));
        let (mut errors, is_resumed) = (BTreeMap::new(), task.has_active_containers());
        while let Some(batch) = batches.next().await {
            for (call, result) in batch {
                pending.remove(&call);
                errors.extend(result.err().map(|error| (call, error)));
            }
            // A resumed task keeps running after a failure, and its next start must know of that.
            if errors.is_empty() && !pending.is_empty() && !is_resumed {
                report(Preparing(pending.clone()));
            }
            if !errors.is_empty() && pending.iter().all(|call| call.container.is_some()) {
                break;
            }
        }
        if is_resumed {
            let failed = errors.keys().map(|call| call.feature).collect();
            self.unprepared.lock().insert(task.spec.arn.clone(), failed);
        }
        // Prefer a D-Bus outage to other errors, since the engine retries after one.
        errors.into_values().min_by_key(|error| !is_bus_outage(error)).map_or(Ok(()), Err)
    }

    async fn call(&self, task: &Task, call: Call) -> Result<(), FeatureError> {
        let feature = &self.list[call.feature];
        let Some(index) = call.container else { return feature.prepare(task).await };
        match feature.fetch_for(task, index).await {
            // The task's other containers must still be able to start.
            Err(error) if task.has_active_containers() => {
                let outcome = "Cannot prepare a task resource; retrying when a container needs it";
                warn(&task.spec.arn, outcome, &*error);
                Ok(())
            }
            result => result,
        }
    }

    /// Whether a container's step needs none of the calls that have yet to finish.
    pub fn is_prepared_for(
        &self,
        preparing: &Preparing,
        spec: &TaskSpec,
        index: usize,
        step: Step,
    ) -> bool {
        let mut calls = preparing.0.iter().filter(|it| it.container.is_none_or(|of| of == index));
        !calls.any(|call| self.list[call.feature].must_prepare_for(spec, index, step))
    }

    /// Retries the hooks that failed. No container is created or started until they have succeeded.
    pub(super) async fn complete_preparation(&self, task: &Task) -> Result<(), FeatureError> {
        let arn = &task.spec.arn;
        let failed = self.unprepared.lock().get(arn).cloned().unwrap_or_default();
        for position in failed {
            self.list[position].prepare(task).await.map_err(TaskFailure)?;
            if let Some(failed) = self.unprepared.lock().get_mut(arn) {
                failed.remove(&position);
            }
        }
        Ok(())
    }
}
