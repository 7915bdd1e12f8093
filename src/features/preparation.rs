//! Runs the `prepare` hooks, and retries those that failed for a live task.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::reason::is_bus_outage;
use super::{FeatureError, Features, TaskFailure, warn};
use crate::domain::task::{Step, Task, TaskArn, TaskSpec};

/// For each live task, the positions of the features whose `prepare` has yet to succeed.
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

/// The features whose `prepare` has yet to finish for a task, by their positions.
#[derive(Debug, Clone)]
pub struct Preparing(BTreeSet<usize>);

impl Features {
    /// Runs all hooks side by side, and each to its end, so that none is cancelled halfway. `report` is
    /// called as they finish, until one fails.
    pub async fn prepare(
        &self,
        task: &Task,
        report: impl Fn(Preparing),
    ) -> Result<(), FeatureError> {
        let mut pending = BTreeSet::from_iter(0..self.list.len());
        let hooks =
            pending.iter().map(|&it| self.list[it].prepare(task).map(move |result| (it, result)));
        // Most hooks have nothing to do, and finish in the first batch.
        let mut batches = FuturesUnordered::from_iter(hooks).ready_chunks(self.list.len().max(1));
        let mut errors = BTreeMap::new();
        while let Some(batch) = batches.next().await {
            for (position, result) in batch {
                pending.remove(&position);
                errors.extend(result.err().map(|error| (position, error)));
            }
            // A live task keeps running after a failure, and its next start must know of that.
            if errors.is_empty() && !pending.is_empty() && !task.has_active_containers() {
                report(Preparing(pending.clone()));
            }
        }
        if task.has_active_containers() {
            self.unprepared.lock().insert(task.spec.arn.clone(), errors.keys().copied().collect());
        }
        // Prefer a D-Bus outage to other errors, since the engine retries after one.
        errors.into_values().min_by_key(|error| !is_bus_outage(error)).map_or(Ok(()), Err)
    }

    /// Whether a container's step needs none of the features that are still preparing.
    pub fn is_prepared_for(
        &self,
        preparing: &Preparing,
        spec: &TaskSpec,
        index: usize,
        step: Step,
    ) -> bool {
        !preparing.0.iter().any(|&position| self.list[position].must_prepare_for(spec, index, step))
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

/// The result of `prepare`, for a feature that fetches again when a container needs the data. The
/// containers of a live task that need none of it must still be able to start.
pub(super) fn prefetched(
    task: &Task,
    result: Result<(), FeatureError>,
) -> Result<(), FeatureError> {
    match result {
        Err(error) if task.has_active_containers() => {
            warn(
                &task.spec.arn,
                "Cannot prepare a task resource; retrying when a container needs it",
                &*error,
            );
            Ok(())
        }
        result => result,
    }
}
