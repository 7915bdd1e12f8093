//! What the write-behind cache holds, and who waits for it to be saved.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tokio::sync::oneshot;

use super::entry::{Entry, Version};
use crate::domain::task::{Report, TaskArn};
use crate::state::store::finished::FinishedTasks;
use crate::state::store::format::Progress;
use crate::state::store::load::Contents;
use crate::state::store::queries::Batch;

#[derive(Default)]
pub struct State {
    pub entries: BTreeMap<TaskArn, Entry>,
    pub finished: FinishedTasks,
    pub pulled_images: BTreeSet<String>,
    /// The images that were added to that set or removed from it.
    pub pulled_changes: BTreeMap<String, Version>,
    /// Newest first.
    pub refused_stops: VecDeque<Report>,
    pub recovery_ended: Version,
    pub latest: Version,
    pub saved: Version,
    /// A save has been failing or in progress for too long to wait for it.
    pub is_lagging: bool,
    pub waiters: Vec<Waiter>,
}

pub struct Waiter {
    pub version: Version,
    pub or_until: SaveWaitLimit,
    pub done: oneshot::Sender<()>,
}

/// What else ends the wait for a save.
#[derive(PartialEq, Eq)]
pub enum SaveWaitLimit {
    Nothing,
    Lagging,
    StopDelivered(TaskArn),
}

impl State {
    pub fn load(contents: &mut Contents) -> Self {
        let mut state = Self {
            finished: std::mem::take(&mut contents.finished),
            pulled_images: std::mem::take(&mut contents.pulled_images),
            ..Self::default()
        };
        for task in &contents.tasks {
            let (arn, is_live) = (&task.spec.arn, task.is_live());
            let unsaved = contents.unsaved.remove(arn);
            if !is_live && unsaved.is_none() {
                continue;
            }
            let version = if unsaved.is_some() { state.touch(arn).version } else { 0 };
            let unsaved = unsaved.unwrap_or_default();
            let definition_version = if unsaved.lacks_definition { version } else { 0 };
            let entry = state.entry(arn);
            entry.definition = contents.definitions.remove(arn).map(|it| (definition_version, it));
            entry.progress = Some((version, Progress::of(task)));
            entry.timeline = unsaved.timeline.into_iter().map(|it| (version, it)).collect();
            entry.is_live = is_live;
        }
        // For the remaining tasks, only the outbox has changed.
        for arn in std::mem::take(&mut contents.unsaved).into_keys() {
            state.touch(&arn);
        }
        for report in std::mem::take(&mut contents.outbox) {
            state.entry(&report.task).reports.push_back(report);
        }
        state
    }

    fn entry(&mut self, arn: &TaskArn) -> &mut Entry {
        if !self.entries.contains_key(arn) {
            let position = self.entries.values().map(|entry| entry.position + 1).max();
            let entry = Entry { position: position.unwrap_or(0), ..Entry::default() };
            self.entries.insert(arn.clone(), entry);
        }
        self.entries.get_mut(arn).expect("it was just added")
    }

    /// The task's entry, marked as unsaved.
    pub fn touch(&mut self, arn: &TaskArn) -> &mut Entry {
        let version = self.next_version();
        let entry = self.entry(arn);
        entry.version = version;
        entry
    }

    pub fn next_version(&mut self) -> Version {
        self.latest += 1;
        self.latest
    }

    pub fn version_of(&self, arn: &TaskArn) -> Version {
        self.entries.get(arn).map_or(0, |entry| entry.version)
    }

    pub fn unsaved_tasks(&self) -> Vec<TaskArn> {
        let mut unsaved: Vec<_> =
            self.entries.iter().filter(|(_, entry)| entry.version > self.saved).collect();
        unsaved.sort_by_key(|(_, entry)| entry.position);
        unsaved.into_iter().map(|(arn, _)| arn.clone()).collect()
    }

    pub fn batch(&self) -> Batch {
        let listed = |image: &String| (image.clone(), self.pulled_images.contains(image));
        let mut batch = Batch {
            pulled: self.pulled_changes.keys().map(listed).collect(),
            ends_recovery: self.recovery_ended > self.saved,
            ..Batch::default()
        };
        for arn in self.unsaved_tasks() {
            self.entries[&arn].add_to(&mut batch, &arn, self.saved);
        }
        batch
    }

    /// Returns the tasks that were unsaved before.
    pub fn mark_saved(&mut self, version: Version) -> Vec<TaskArn> {
        let tasks = self.unsaved_tasks();
        (self.saved, self.is_lagging) = (version, false);
        self.pulled_changes.retain(|_, changed| *changed > version);
        self.entries.retain(|_, entry| {
            entry.trim(version);
            entry.is_needed(version)
        });
        self.wake_waiters();
        tasks
    }

    pub fn wake_waiters(&mut self) {
        let is_over = |waiter: &mut Waiter| {
            waiter.version <= self.saved
                || waiter.done.is_closed()
                || match &waiter.or_until {
                    SaveWaitLimit::Nothing => false,
                    SaveWaitLimit::Lagging => self.is_lagging,
                    SaveWaitLimit::StopDelivered(arn) => {
                        self.entries.get(arn).is_none_or(|it| !it.is_live && it.reports.is_empty())
                    }
                }
        };
        for waiter in self.waiters.extract_if(.., is_over) {
            let _ = waiter.done.send(());
        }
    }
}
