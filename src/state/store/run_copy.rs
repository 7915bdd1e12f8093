//! The copy under `/run` of every live task, and of every change that is not saved yet.
//!
//! It is written before the state file, and does not depend on a disk. So after a crash the agent knows
//! everything that the previous process did, and can start even while the disk is stalled.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::finished::FinishedTasks;
use super::format::{self, FormatError, Progress};
use super::load::{Contents, Unsaved};
use crate::domain::identity::Identity;
use crate::domain::task::{Status, Task, TaskArn, TimelineEntry};
use crate::platform::linux::files::{ROOT_ONLY, replace_file};
use crate::platform::linux::run_files::{RUN_DIRECTORY, RunDirectory, RunFile};

const OWNER: RunFile = RunFile("tasks-owner");
pub const TASKS: RunDirectory = RunDirectory("tasks");
const STOPPED: &str = "tasks-stopped";

/// The data directory and the registration that the copies belong to.
#[derive(Serialize, Deserialize)]
struct Owner {
    data_dir: PathBuf,
    identity: String,
}

/// The next release reads it after an upgrade, so a new field needs a default. The texts are in the
/// state file's format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskCopy {
    pub arn: String,
    /// Gives the order of arrival.
    pub position: u64,
    /// Left out once the task has stopped and that is saved.
    pub definition: Option<String>,
    /// `None` if only reports are left of the task.
    pub progress: Option<String>,
    pub reports: Vec<String>,
    pub is_saved: bool,
    pub is_definition_saved: bool,
    pub unsaved_timeline: Vec<TimelineEntry>,
}

pub fn set_owner(data_dir: &Path, identity: &Identity) {
    OWNER.write(&Owner { data_dir: data_dir.to_owned(), identity: format::identity_to(identity) });
}

pub fn write(arn: &TaskArn, copy: Option<&TaskCopy>) {
    match copy {
        Some(copy) => TASKS.write(arn.id(), copy),
        None => {
            let mut stopped = FinishedTasks::default();
            stopped.insert(arn);
            append_stopped(&stopped);
            TASKS.remove(arn.id());
        }
    }
}

/// Records tasks that no longer have a copy. Without the state file, a late payload would look like a new
/// task.
#[expect(clippy::disallowed_methods, reason = "/run is a tmpfs")]
pub fn append_stopped(tasks: &FinishedTasks) {
    const MAX_BYTES: u64 = 256 << 10;
    let path = Path::new(RUN_DIRECTORY).join(STOPPED);
    let append = || {
        let mut file = File::options().append(true).create(true).mode(ROOT_ONLY).open(&path)?;
        file.write_all(&tasks.to_bytes())?;
        if file.metadata()?.len() > MAX_BYTES {
            replace_file(&path, &read_stopped().to_bytes(), ROOT_ONLY)?;
        }
        io::Result::Ok(())
    };
    if let Err(error) = append() {
        tracing::warn!("Cannot write {}: {error}", path.display());
    }
}

#[expect(clippy::disallowed_methods, reason = "/run is a tmpfs")]
fn read_stopped() -> FinishedTasks {
    FinishedTasks::from_bytes(&fs::read(Path::new(RUN_DIRECTORY).join(STOPPED)).unwrap_or_default())
}

pub fn remove_all_but(is_kept: impl Fn(&str) -> bool) {
    TASKS.names().iter().filter(|id| !is_kept(id)).for_each(|id| TASKS.remove(id));
}

fn owner(data_dir: &Path) -> Option<Identity> {
    let owner = OWNER.read::<Owner>().filter(|owner| owner.data_dir == data_dir)?;
    format::identity_from(&owner.identity).ok()
}

fn read_all() -> Vec<TaskCopy> {
    TASKS.names().iter().filter_map(|id| TASKS.read(id)).collect()
}

/// Adds what the last process could not save. After a reset of the state, nothing is added.
pub fn add_unsaved(contents: &mut Contents, data_dir: &Path) {
    let arn = |identity: &Identity| identity.instance_arn.clone();
    if owner(data_dir).is_some_and(|it| Some(arn(&it)) == contents.identity.as_ref().map(arn)) {
        contents.apply_unsaved(read_all());
    }
}

/// The state that `/run` holds, for a start without the state file.
pub fn read_without_state_file(data_dir: &Path) -> Option<Contents> {
    Some(Contents::from_copies(owner(data_dir)?, read_all(), read_stopped()))
}

impl Contents {
    pub fn from_copies(identity: Identity, copies: Vec<TaskCopy>, stopped: FinishedTasks) -> Self {
        let mut contents = Self { identity: Some(identity), finished: stopped, ..Self::default() };
        contents.apply(copies, true);
        contents
    }

    pub fn apply_unsaved(&mut self, mut copies: Vec<TaskCopy>) {
        let may_apply = copies.iter().filter(|copy| !copy.is_saved || self.needs_recovery);
        let may_apply: HashSet<_> = may_apply.map(|copy| copy.arn.as_str()).collect();
        self.unpack(|arn| may_apply.contains(arn.as_str()));
        // For a task whose record was lost, its copy is more complete than recovery from its containers.
        for copy in
            copies.iter_mut().filter(|copy| self.needs_recovery && copy.definition.is_some())
        {
            if self.tasks.iter().all(|task| task.spec.arn.as_str() != copy.arn) {
                (copy.is_saved, copy.is_definition_saved) = (false, false);
            }
        }
        copies.retain(|copy| !copy.is_saved);
        self.apply(copies, false);
    }

    fn apply(&mut self, mut copies: Vec<TaskCopy>, is_without_file: bool) {
        copies.sort_by_key(|copy| copy.position);
        for copy in copies {
            let arn = copy.arn.clone();
            if let Err(error) = self.apply_one(copy, is_without_file) {
                tracing::warn!("Ignored the unsaved state of {arn}, which is unreadable: {error}");
            }
        }
    }

    fn apply_one(&mut self, copy: TaskCopy, is_without_file: bool) -> Result<(), FormatError> {
        let arn = TaskArn::parse(&copy.arn)?;
        let reports = copy.reports.iter().map(|json| format::report_from(&copy.arn, json));
        let reports: Vec<_> = reports.collect::<Result<_, _>>()?;
        let position = self.tasks.iter().position(|task| task.spec.arn == arn);
        let saved = position.map(|position| &self.tasks[position]);
        let is_retired =
            saved.is_none() && (copy.is_definition_saved || self.finished.contains(&arn));
        let task = match (&copy.progress, &copy.definition, saved) {
            _ if is_retired && !is_without_file => None,
            (Some(progress), Some(definition), _) => Some(format::task_from(definition, progress)?),
            (Some(progress), None, Some(saved)) => {
                Some(format::task_with(saved.spec.clone(), progress)?)
            }
            _ => None,
        };
        if task.is_none() && is_without_file {
            self.finished.insert(&arn);
        }

        let mut unsaved = Unsaved::default();
        if let Some(task) = task {
            // The last process may have ended between a commit and the update of its copy.
            let is_in_file = saved.is_some_and(|saved| Progress::of(saved) == Progress::of(&task));
            if !is_in_file {
                if saved.is_some_and(|saved| is_ahead(saved, &task, copy.is_definition_saved)) {
                    return Ok(());
                }
                let lacks_definition = !copy.is_definition_saved;
                unsaved = Unsaved { lacks_definition, timeline: copy.unsaved_timeline };
                self.definitions.extend(copy.definition.map(|json| (arn.clone(), json)));
                match position {
                    Some(position) => self.tasks[position] = task,
                    None => self.tasks.push(task),
                }
            }
        }
        self.outbox.retain(|report| report.task != arn);
        self.outbox.extend(reports);
        if !copy.is_saved {
            self.unsaved.insert(arn, unsaved);
        }
        Ok(())
    }
}

/// The file is ahead if another release has run since the copy was written. It also wins for a stopped task
/// that a process without the file mistook for a new one.
fn is_ahead(saved: &Task, copy: &Task, is_definition_saved: bool) -> bool {
    saved.status > copy.status || (saved.status == Status::Stopped && !is_definition_saved)
}
