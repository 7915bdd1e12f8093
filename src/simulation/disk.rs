//! The state file, and its copy under `/run`. Tasks are stored as their real JSON, so a field that is not
//! serialized is lost in a crash.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;

use super::agent::{self, SimBackend};
use super::invariants;
use super::world::{Coverage, World};
use crate::domain::task::{Report, Status, Task, TaskArn};
use crate::state::store::{Backend, Batch, Change, Contents, Progress, StoreError, TaskCopy};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DiskFault {
    /// It is full or read-only.
    WritesFail,
    Frozen,
}

#[derive(Default)]
pub struct Disk {
    /// In order of arrival.
    tasks: Vec<Record>,
    outbox: Vec<Report>,
    finished: Vec<TaskArn>,
    pulled: BTreeSet<String>,
    /// With the time at which it ends.
    pub fault: Option<(DiskFault, Duration)>,
    /// The agent started without the file, and must restart to open it.
    pub is_unopened: bool,
    /// Since when the agent has been trying to save.
    pub unsaved_since: Option<Duration>,
    /// The agent may have acted on changes that only the copies have.
    has_lagged: bool,
    copies: BTreeMap<TaskArn, TaskCopy>,
    has_copies_owner: bool,
    /// The list under `/run` of the tasks that have no copy any more.
    stopped: Vec<TaskArn>,
}

struct Record {
    arn: TaskArn,
    definition: String,
    progress: Progress,
}

impl Record {
    fn task(&self) -> Task {
        self.progress.restore(&self.definition).expect("what was saved can be read")
    }
}

impl Disk {
    /// Mirrors the loading in `daemon::state`.
    pub fn load(&mut self) -> Contents {
        let copies = std::mem::take(&mut self.copies).into_values().collect();
        let has_owner = std::mem::replace(&mut self.has_copies_owner, true);
        self.is_unopened = has_owner && matches!(self.fault, Some((DiskFault::Frozen, _)));
        if self.is_unopened {
            let mut stopped = Contents::default().finished;
            self.stopped.iter().for_each(|arn| stopped.insert(arn));
            return Contents::from_copies(agent::identity(), copies, stopped);
        }
        let definition = |record: &Record| (record.arn.clone(), record.definition.clone());
        let mut contents = Contents {
            definitions: self.tasks.iter().map(definition).collect(),
            outbox: self.outbox.clone(),
            pulled_images: self.pulled.clone(),
            ..Contents::default()
        };
        self.tasks.iter().for_each(|record| contents.add_task(record.task()));
        self.finished.iter().for_each(|arn| contents.finished.insert(arn));
        contents.apply_unsaved(copies);
        self.stopped = contents.stopped_tasks().cloned().chain(self.finished.clone()).collect();
        contents
    }

    /// Returns the tasks that lose changes which the agent may have acted on.
    pub fn clear_run_directory(&mut self, now: Duration) -> Vec<TaskArn> {
        self.record_lag(now);
        let (copies, has_lagged) =
            (std::mem::take(&mut self.copies), std::mem::take(&mut self.has_lagged));
        (self.has_copies_owner, self.unsaved_since) = (false, None);
        copies
            .into_iter()
            .filter(|(_, copy)| has_lagged && !copy.is_saved)
            .map(|(arn, _)| arn)
            .collect()
    }

    pub fn has(&self, arn: &TaskArn) -> bool {
        self.tasks.iter().any(|record| record.arn == *arn)
    }

    pub fn has_finished(&self, arn: &TaskArn) -> bool {
        self.finished.contains(arn)
    }

    pub fn has_stop_request(&self, arn: &TaskArn) -> bool {
        self.tasks.iter().any(|record| record.arn == *arn && record.task().stopping)
    }

    /// What the saved tasks would claim after a crash.
    pub fn vcpus_held(&self) -> f64 {
        let tasks = self.tasks.iter().map(Record::task);
        let holders = tasks.filter(|task| task.admitted && task.status != Status::Stopped);
        holders.filter_map(|task| task.spec.vcpus).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.outbox.is_empty() && self.copies.is_empty()
    }

    fn record_lag(&mut self, now: Duration) {
        self.has_lagged |=
            self.unsaved_since.is_some_and(|since| now >= since + invariants::SAVE_TIMEOUT);
    }

    fn save(&mut self, Change { arn, definition, progress, .. }: Change) {
        if let Some(definition) = definition {
            self.tasks.retain(|record| record.arn != arn);
            self.tasks.push(Record { arn, definition, progress });
        } else {
            let record = self.tasks.iter_mut().find(|record| record.arn == arn);
            record.expect("a definition comes first").progress = progress;
        }
    }
}

impl World {
    fn commit(&mut self, batch: Batch) {
        let mut changed = Vec::new();
        for change in batch.changes {
            for entry in &change.timeline {
                self.trace(format_args!("Saved for {}: {}", change.arn.id(), entry.event));
                if entry.event.starts_with("Waiting for") {
                    self.count(Coverage::WaitedForCapacity);
                }
            }
            changed.push(self.task(&change.arn));
            self.disk.save(change);
        }
        for (arn, reports) in batch.outbox {
            self.disk.outbox.retain(|report| report.task != arn);
            self.disk.outbox.extend(reports);
        }
        for task in batch.retired {
            self.trace(format_args!("{} is deleted from the state file", task.spec.arn.id()));
            self.disk.tasks.retain(|record| record.arn != task.spec.arn);
            self.disk.finished.push(task.spec.arn.clone());
        }
        for (image, is_listed) in batch.pulled {
            _ = if is_listed {
                self.disk.pulled.insert(image)
            } else {
                self.disk.pulled.remove(&image)
            };
        }
        changed.into_iter().for_each(|task| invariants::on_save(self, task));
        self.disk.record_lag(self.now);
        self.disk.unsaved_since = None;
    }
}

#[async_trait]
impl Backend for SimBackend {
    /// Atomic, and never applied after a crash.
    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        self.call(|world, answer| {
            let now = world.now;
            world.disk.unsaved_since.get_or_insert(now);
            let max_ms = if world.should_fail() { 3000 } else { 10 };
            let frozen_for = match world.disk.fault {
                Some((DiskFault::Frozen, end)) if !world.disk.is_unopened => {
                    end.saturating_sub(now)
                }
                _ => Duration::ZERO,
            };
            let (takes, generation) =
                (frozen_for + world.millis(1..max_ms), world.agent.generation);
            world.after(takes, move |world| {
                if world.agent.process.is_none() || world.agent.generation != generation {
                    return;
                }
                if world.disk.is_unopened || world.disk.fault.is_some() || world.should_fail() {
                    return answer.send(Err(StoreError::Closed));
                }
                world.commit(batch);
                answer.send(Ok(()));
            });
        })
        .await
    }

    fn write_copy(&self, arn: &TaskArn, copy: Option<&TaskCopy>) {
        let mut world = self.world();
        if world.agent.process.is_none() {
            return;
        }
        let disk = &mut world.disk;
        match copy {
            Some(copy) => drop(disk.copies.insert(arn.clone(), copy.clone())),
            None => disk.stopped.extend(disk.copies.remove(arn).map(|_| arn.clone())),
        }
        disk.has_lagged &=
            disk.copies.values().any(|copy| !copy.is_saved) || disk.unsaved_since.is_some();
    }
}
