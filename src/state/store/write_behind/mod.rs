//! The tasks' state and the outbox, as the engine sees them: a write-behind cache of the state file.
//!
//! A change takes effect at once, in memory and in its [copy under `/run`](super::run_copy). One
//! writer then saves all that has changed. On a healthy disk callers wait for that. When the disk is
//! full, read-only or stalled, only the start of a new container does.

mod entry;
mod state;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::sleep;

use self::state::{SaveWaitLimit, State, Waiter};
use super::run_copy::{self, TaskCopy};
use super::{Batch, Change, Contents, Store, StoreError};
use crate::domain::identity::Identity;
use crate::domain::task::{Report, ReportedStatus, Status, Task, TaskArn};
use crate::health::{Condition, ConditionHandle, Conditions, Outage};

/// After this long without a save, stops and reports go ahead unsaved.
const LAG_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long, the disk is not merely slow.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

const REFUSED_STOPS_KEPT: usize = 100;

/// Where the cache writes to. The simulation has its own.
#[async_trait]
pub trait Backend: Send + Sync {
    async fn commit(&self, batch: Batch) -> Result<(), StoreError>;
    /// `None` removes the copy.
    fn write_copy(&self, arn: &TaskArn, copy: Option<&TaskCopy>);
}

#[async_trait]
impl Backend for Store {
    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        Store::commit(self, batch).await
    }

    fn write_copy(&self, arn: &TaskArn, copy: Option<&TaskCopy>) {
        run_copy::write(arn, copy);
    }
}

/// Names each task that has a new report.
pub type NewReports = mpsc::UnboundedReceiver<TaskArn>;

#[derive(Clone)]
pub struct TaskRecords(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    backend: Box<dyn Backend>,
    changed: Notify,
    new_reports: mpsc::UnboundedSender<TaskArn>,
    status: RecordsStatus,
}

/// The conditions and the count that [`TaskRecords`] publishes.
pub struct RecordsStatus {
    write_failing: ConditionHandle,
    not_saved: ConditionHandle,
    unreported_changes: watch::Sender<usize>,
}

impl RecordsStatus {
    pub fn new(conditions: &Conditions, unreported_changes: watch::Sender<usize>) -> Self {
        Self {
            write_failing: conditions.handle(Condition::StateWriteFailing),
            not_saved: conditions.handle(Condition::StateNotSaved),
            unreported_changes,
        }
    }
}

impl TaskRecords {
    /// Moves what the cache needs out of `contents`, leaving the tasks.
    pub fn open(
        store: Store,
        identity: &Identity,
        contents: &mut Contents,
        status: RecordsStatus,
    ) -> (Self, NewReports) {
        let data_dir = store.directory.clone();
        let mut stopped = contents.finished.clone();
        contents.stopped_tasks().for_each(|arn| stopped.insert(arn));
        let (records, new_reports) = Self::with_backend(Box::new(store), contents, status);
        let state = records.state();
        run_copy::remove_all_but(|id| state.entries.keys().any(|arn| arn.id() == id));
        run_copy::append_stopped(&stopped);
        run_copy::set_owner(&data_dir, identity);
        drop(state);
        (records, new_reports)
    }

    pub fn with_backend(
        backend: Box<dyn Backend>,
        contents: &mut Contents,
        status: RecordsStatus,
    ) -> (Self, NewReports) {
        let (new_reports, receiver) = mpsc::unbounded_channel();
        let state = State::load(contents).into();
        let records =
            Self(Arc::new(Shared { state, backend, changed: Notify::new(), new_reports, status }));
        records.rewrite_copies();
        (records, receiver)
    }

    /// Writes the copies again if they are deleted. Never returns.
    pub async fn restore_deleted_copies(self) {
        let restore = || {
            self.rewrite_copies();
            run_copy::append_stopped(&self.state().finished);
        };
        run_copy::TASKS.whenever_deleted(restore).await;
    }

    fn rewrite_copies(&self) {
        let state = self.state();
        state.entries.keys().for_each(|arn| self.publish(&state, arn));
    }

    pub fn put(&self, change: Change, status: Status, reports: Vec<Report>) {
        self.update(&change.arn.clone(), |entry| {
            entry.apply(change);
            entry.is_live = status < Status::Stopped;
            entry.reports.extend(reports);
        });
    }

    /// Replaces a definition that is not saved yet with a shorter one.
    pub fn shorten_definition(&self, arn: &TaskArn, shorter: impl FnOnce() -> Option<String>) {
        let mut state = self.state();
        let saved = state.saved;
        let definition = state.entries.get_mut(arn).and_then(|entry| entry.definition.as_mut());
        if let Some((_, json)) = definition.filter(|(version, _)| *version > saved)
            && let Some(shorter) = shorter()
        {
            *json = shorter;
            self.publish(&state, arn);
        }
    }

    /// The task has been cleaned up.
    pub fn retire(&self, task: Arc<Task>) {
        self.state().finished.insert(&task.spec.arn);
        self.update(&task.spec.arn.clone(), |entry| entry.retired = Some(task));
    }

    pub fn is_finished(&self, arn: &TaskArn) -> bool {
        self.state().finished.contains(arn)
    }

    pub fn end_recovery(&self) {
        let mut state = self.state();
        state.recovery_ended = state.next_version();
        self.0.changed.notify_one();
    }

    pub fn is_saved(&self, arn: &TaskArn) -> bool {
        let state = self.state();
        state.version_of(arn) <= state.saved
    }

    /// Returns when the task's changes so far are on the disk.
    pub async fn until_saved(&self, arn: &TaskArn) {
        self.wait(arn, SaveWaitLimit::Nothing).await;
    }

    /// Like [`Self::until_saved`], but also returns if the disk is lagging.
    pub async fn until_saved_or_lagging(&self, arn: &TaskArn) {
        self.wait(arn, SaveWaitLimit::Lagging).await;
    }

    /// Signals once a payload for the task may be acknowledged: when nothing would be lost if ECS
    /// never sent it again.
    pub fn confirm(&self, arn: &TaskArn, done: oneshot::Sender<()>) {
        self.add_waiter(arn, SaveWaitLimit::StopDelivered(arn.clone()), done);
    }

    pub fn first_report(&self, arn: &TaskArn) -> Option<Report> {
        self.state().entries.get(arn)?.reports.front().cloned()
    }

    /// The status in the task's last undelivered report.
    pub fn last_reported_status(&self, arn: &TaskArn) -> Option<ReportedStatus> {
        Some(self.state().entries.get(arn)?.reports.back()?.status)
    }

    pub fn has_reports(&self, arn: &TaskArn) -> bool {
        self.last_reported_status(arn).is_some()
    }

    pub fn mark_delivered(&self, arn: &TaskArn) {
        self.update(arn, |entry| drop(entry.reports.pop_front()));
    }

    /// Drops the first report, which ECS has rejected.
    pub fn skip_report(&self, arn: &TaskArn) {
        if let Some(stop) = self.first_report(arn).filter(|it| it.status == ReportedStatus::Stopped)
        {
            let refused = &mut self.state().refused_stops;
            refused.truncate(REFUSED_STOPS_KEPT - 1);
            refused.push_front(stop);
        }
        self.update(arn, entry::Entry::skip_report);
    }

    /// Resends a STOPPED report that ECS rejected. A stop request shows that ECS still counts the task as
    /// live.
    pub fn repeat_refused_stop(&self, arn: &TaskArn) {
        let mut state = self.state();
        let position = state.refused_stops.iter().position(|report| report.task == *arn);
        if let Some(stop) = position.and_then(|position| state.refused_stops.remove(position)) {
            drop(state);
            self.update(arn, |entry| entry.reports.push_back(stop));
        }
    }

    pub fn pulled_images(&self) -> Vec<String> {
        self.state().pulled_images.iter().cloned().collect()
    }

    pub fn was_pulled(&self, image: &str) -> bool {
        self.state().pulled_images.contains(image)
    }

    pub fn set_pulled(&self, image: &str, is_pulled: bool) {
        let mut state = self.state();
        let images = &mut state.pulled_images;
        if if is_pulled { images.insert(image.to_owned()) } else { images.remove(image) } {
            let version = state.next_version();
            state.pulled_changes.insert(image.to_owned(), version);
            self.0.changed.notify_one();
        }
    }

    /// The writer. Never returns.
    pub async fn run_writer(self) {
        let RecordsStatus { write_failing, not_saved, .. } = &self.0.status;
        loop {
            while self.is_all_saved() {
                self.0.changed.notified().await;
            }
            let mut stall = Outage::local(not_saved, "the disk");
            let watch_lag = async {
                sleep(LAG_TIMEOUT).await;
                {
                    let mut state = self.state();
                    state.is_lagging = true;
                    state.wake_waiters();
                }
                sleep(STALL_TIMEOUT - LAG_TIMEOUT).await;
                stall.show(&format!(
                    "no write to the state file has succeeded for {STALL_TIMEOUT:?}"
                ));
                std::future::pending().await
            };
            tokio::select! {
                biased;
                result = Outage::local(write_failing, "the disk").retry(|| self.save_once()) => result,
                () = watch_lag => {}
            }
            stall.end();
            not_saved.clear();
        }
    }

    async fn save_once(&self) -> Result<(), StoreError> {
        let (version, batch) = {
            let state = self.state();
            (state.latest, state.batch())
        };
        self.0.backend.commit(batch).await?;
        let mut state = self.state();
        for arn in state.mark_saved(version) {
            self.write_copy(&state, &arn);
        }
        Ok(())
    }

    fn is_all_saved(&self) -> bool {
        let state = self.state();
        state.latest == state.saved
    }

    fn update(&self, arn: &TaskArn, change: impl FnOnce(&mut entry::Entry)) {
        let mut state = self.state();
        change(state.touch(arn));
        self.publish(&state, arn);
        state.wake_waiters();
        self.0.changed.notify_one();
    }

    fn publish(&self, state: &State, arn: &TaskArn) {
        self.write_copy(state, arn);
        let depth: usize = state.entries.values().map(|entry| entry.reports.len()).sum();
        self.0.status.unreported_changes.send_replace(depth);
        if state.entries.get(arn).is_some_and(|entry| !entry.reports.is_empty()) {
            let _ = self.0.new_reports.send(arn.clone());
        }
    }

    fn write_copy(&self, state: &State, arn: &TaskArn) {
        let copy = state.entries.get(arn).map(|entry| entry.copy(arn, state.saved));
        self.0.backend.write_copy(arn, copy.as_ref());
    }

    async fn wait(&self, arn: &TaskArn, or_until: SaveWaitLimit) {
        let (done, over) = oneshot::channel();
        self.add_waiter(arn, or_until, done);
        let _ = over.await;
    }

    fn add_waiter(&self, arn: &TaskArn, or_until: SaveWaitLimit, done: oneshot::Sender<()>) {
        let mut state = self.state();
        let version = state.version_of(arn);
        state.waiters.push(Waiter { version, or_until, done });
        state.wake_waiters();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("panics abort")
    }
}
