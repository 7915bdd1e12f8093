//! Loads the state at start-up. An unreadable record does not affect the others.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use rusqlite::{Connection, OptionalExtension, Row};

use super::finished::{self, FinishedTasks};
use super::format::{self, FormatError, Progress};
use super::queries::{ATTACHMENT, IDENTITY, MANIFEST, RECOVER, TAKEOVER, put_meta, put_progress};
use super::{StoreError, Takeover, file, identity_copy};
use crate::domain::identity::Identity;
use crate::domain::task::{Attachment, PackedTask, Report, Status, Task, TaskArn, TimelineEntry};
use crate::platform::logging::id;

#[derive(Debug, Default)]
pub struct Contents {
    pub identity: Option<Identity>,
    /// In order of arrival.
    pub tasks: Vec<Task>,
    /// The stopped tasks that only await their cleanup. They are not in `tasks`.
    pub settled: Vec<PackedTask>,
    /// Definitions of the tasks that have not stopped, and those that are not saved yet.
    pub definitions: BTreeMap<TaskArn, String>,
    /// In the order of delivery.
    pub outbox: Vec<Report>,
    /// The tasks whose state has come from `/run`, because the file is behind.
    pub unsaved: BTreeMap<TaskArn, Unsaved>,
    pub finished: FinishedTasks,
    pub pulled_images: BTreeSet<String>,
    /// Acknowledged, and not yet confirmed.
    pub attachments: Vec<Attachment>,
    pub manifest_timeline: Option<i64>,
    /// Records were lost, so Docker may have tasks that are not in `tasks`.
    pub needs_recovery: bool,
    pub takeover: Option<Takeover>,
}

impl Contents {
    /// Packs a settled task at once. The allocator would never return the memory of thousands of them.
    pub fn add_task(&mut self, task: Task) {
        match task.stopped_at.is_some() && task.is_settled() {
            true => self.settled.push(PackedTask::new(task)),
            false => self.tasks.push(task),
        }
    }

    /// Moves tasks from `settled` to `tasks`.
    pub fn unpack(&mut self, is_wanted: impl Fn(&TaskArn) -> bool) {
        let wanted = self.settled.extract_if(.., |task| is_wanted(task.arn()));
        self.tasks.extend(wanted.map(|task| task.unpack()));
    }

    pub fn stopped_tasks(&self) -> impl Iterator<Item = &TaskArn> {
        let unpacked = self.tasks.iter().filter(|task| !task.is_live());
        self.settled.iter().map(PackedTask::arn).chain(unpacked.map(|task| &task.spec.arn))
    }
}

/// What the state file lacks for a task, besides its progress and its reports.
#[derive(Debug, Default)]
pub struct Unsaved {
    pub lacks_definition: bool,
    pub timeline: Vec<TimelineEntry>,
}

pub fn all(connection: &mut Connection, directory: &Path) -> Result<Contents, StoreError> {
    let db = connection.transaction()?;
    let mut contents = Contents { identity: identity(&db, directory)?, ..Contents::default() };
    add_tasks(&db, &mut contents)?;
    let contents = Contents {
        outbox: outbox(&db, &mut contents)?,
        finished: finished::load(&db)?,
        pulled_images: pulled_images(&db)?,
        attachments: attachments(&db)?,
        manifest_timeline: meta(&db, MANIFEST, |text| Ok(text.parse()?))?.and_then(Result::ok),
        needs_recovery: meta(&db, RECOVER, |_| Ok(()))?.is_some(),
        takeover: meta(&db, TAKEOVER, format::takeover_from)?.map(Result::unwrap_or_default),
        ..contents
    };
    db.commit()?;
    Ok(contents)
}

/// Damage may have left anything in a column.
fn text<'row>(row: &'row Row, column: usize) -> Result<&'row str, FormatError> {
    Ok(row.get_ref(column)?.as_str()?)
}

fn meta<T>(
    db: &Connection,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, FormatError>,
) -> rusqlite::Result<Option<Result<T, FormatError>>> {
    let sql = "SELECT value FROM meta WHERE key = ?";
    db.query_one(sql, [key], |row| Ok(text(row, 0).and_then(parse))).optional()
}

fn identity(db: &Connection, directory: &Path) -> Result<Option<Identity>, StoreError> {
    let saved = meta(db, IDENTITY, format::identity_from)?;
    if let Some(Ok(identity)) = saved {
        return Ok(Some(identity));
    }
    let Some(identity) = identity_copy::read(directory)? else {
        return saved.map_or(Ok(None), |_| Err(StoreError::IdentityLost(file::path(directory))));
    };
    tracing::error!(
        message_id = id::STATE_DAMAGED,
        "The saved registration cannot be read, and was restored from its copy in identity.json"
    );
    put_meta(db, IDENTITY, &format::identity_to(&identity))?;
    Ok(Some(identity))
}

/// A row's id, its name for messages, and its parsed content.
type Record<T> = (i64, String, Result<T, FormatError>);

/// The query's first two columns are the id and the name.
fn records<T>(
    db: &Connection,
    query: &str,
    parse: impl Fn(&Row) -> Result<T, FormatError>,
) -> rusqlite::Result<Vec<Record<T>>> {
    let mut all = Vec::new();
    each_record(db, query, parse, |record| all.push(record)).map(|()| all)
}

fn each_record<T>(
    db: &Connection,
    query: &str,
    parse: impl Fn(&Row) -> Result<T, FormatError>,
    mut visit: impl FnMut(Record<T>),
) -> rusqlite::Result<()> {
    let name = |row: &Row| text(row, 1).unwrap_or("an unknown name").to_owned();
    let read = |row: &Row| Ok((row.get(0)?, name(row), parse(row)));
    db.prepare(query)?.query_map([], read)?.try_for_each(|record| record.map(&mut visit))
}

/// `columns` are the name and the content.
fn set_aside(db: &Connection, table: &str, columns: &str, which: &str) -> rusqlite::Result<()> {
    db.execute_batch(&format!(
        "INSERT OR IGNORE INTO set_aside SELECT {columns} FROM {table} WHERE {which};
         DELETE FROM {table} WHERE {which}"
    ))
}

/// A task and, unless it has stopped, its definition.
type SavedTask = (Task, Option<String>);

pub fn each_task_record(
    db: &Connection,
    visit: impl FnMut(Record<SavedTask>),
) -> rusqlite::Result<()> {
    let query = "SELECT id, arn, definition, progress FROM tasks LEFT JOIN progress USING (arn) ORDER BY id";
    let parse = |row: &Row| {
        let task = format::task_from(text(row, 2)?, text(row, 3)?)?;
        if task.spec.arn.as_str() != text(row, 1)? {
            return Err("its definition belongs to another task".into());
        }
        let definition = text(row, 2).ok().filter(|_| task.is_live());
        Ok((task, definition.map(str::to_owned)))
    };
    each_record(db, query, parse, visit)
}

fn add_tasks(db: &Connection, contents: &mut Contents) -> rusqlite::Result<()> {
    const DEFINITIONLESS: &str = "NOT EXISTS (SELECT 1 FROM tasks WHERE arn = progress.arn)";
    let lose = |arn: &str, fault: &dyn std::fmt::Display| {
        tracing::error!(
            message_id = id::STATE_DAMAGED,
            "The record of {arn} cannot be read ({fault}); the task will be recovered from its containers"
        );
        put_meta(db, RECOVER, "")
    };
    let mut unreadable = Vec::new();
    each_task_record(db, |(id, arn, saved)| match saved {
        Ok((task, definition)) => {
            contents.definitions.extend(definition.map(|json| (task.spec.arn.clone(), json)));
            contents.add_task(task);
        }
        Err(error) => unreadable.push((id, arn, error)),
    })?;
    let mut lost = HashSet::new();
    for (id, arn, error) in unreadable {
        lose(&arn, &error)?;
        set_aside(db, "tasks", "arn, definition", &format!("id = {id}"))?;
        lost.insert(arn);
    }
    let query = format!("SELECT rowid, arn FROM progress WHERE {DEFINITIONLESS}");
    for (id, arn, _) in records(db, &query, |_| Ok(()))? {
        if !lost.contains(&arn) {
            lose(&arn, &"it has no definition")?;
        }
        set_aside(db, "progress", "arn, progress", &format!("rowid = {id}"))?;
    }
    Ok(())
}

fn pulled_images(db: &Connection) -> rusqlite::Result<BTreeSet<String>> {
    let rows = records(db, "SELECT rowid, name FROM pulled_images", |_| Ok(()))?;
    Ok(rows.into_iter().map(|(_, name, _)| name).collect())
}

fn attachments(db: &Connection) -> rusqlite::Result<Vec<Attachment>> {
    let query = format!("SELECT rowid, key, value FROM meta WHERE key GLOB '{ATTACHMENT}*'");
    let mut attachments = Vec::new();
    for (id, key, attachment) in records(db, &query, |row| format::attachment_from(text(row, 2)?))?
    {
        match attachment {
            Ok(attachment) => attachments.push(attachment),
            Err(error) => {
                tracing::error!(
                    message_id = id::STATE_DAMAGED,
                    "The {key} cannot be read ({error}), and was set aside"
                );
                set_aside(db, "meta", "key, value", &format!("rowid = {id}"))?;
            }
        }
    }
    Ok(attachments)
}

fn outbox(db: &Connection, contents: &mut Contents) -> rusqlite::Result<Vec<Report>> {
    let query = "SELECT id, task_arn, report FROM outbox ORDER BY id";
    let parse = |row: &Row| format::report_from(text(row, 1)?, text(row, 2)?);
    let mut outbox = Vec::new();
    for (id, arn, report) in records(db, query, parse)? {
        match report {
            Ok(report) => outbox.push(report),
            Err(error) => {
                tracing::error!(
                    message_id = id::STATE_DAMAGED,
                    "A state change of {arn} cannot be read ({error}); the task's current status will be reported to ECS instead"
                );
                set_aside(db, "outbox", "task_arn, report", &format!("id = {id}"))?;
                contents.unpack(|_| true);
                let tasks = &mut contents.tasks;
                let is_named = |task: &Task| task.spec.arn.as_str() == arn;
                let could_be_any = !tasks.iter().any(is_named);
                for task in tasks.iter_mut().filter(|task| could_be_any || is_named(task)) {
                    report_again(task);
                    put_progress(db, &task.spec.arn, &Progress::of(task))?;
                }
            }
        }
    }
    Ok(outbox)
}

/// Repeats only the current status: ECS may already have it, and must not then receive an earlier one.
fn report_again(task: &mut Task) {
    let before = |status| if status == Status::Stopped { Status::Running } else { Status::Created };
    task.reported = task.reported.min(before(task.status));
    for container in &mut task.containers {
        container.reported = container.reported.min(before(container.status));
    }
}
