//! Task summaries for operators, covering current tasks and the most recently removed ones.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{Connection, params};

use super::{Store, StoreError, file, finished, format, load};
use crate::domain::task::{Selection, StopCode, Task, TaskSummary, TimelineEntry};

const KEPT: u32 = 200;

/// Replaces a task's records with its summary.
pub fn retire(db: &Connection, task: &Task) -> rusqlite::Result<()> {
    let summary =
        TaskSummary { cleaned_up: true, ..with_timeline(db, task.summary(Timestamp::now()))? };
    db.execute(
        "INSERT OR REPLACE INTO history (task_id, account) VALUES (?, ?)",
        params![summary.id, format::to_json(&summary)],
    )?;
    db.execute("DELETE FROM history WHERE id <= last_insert_rowid() - ?", [KEPT])?;
    for rows in ["tasks WHERE arn", "progress WHERE arn", "timeline WHERE task_arn"] {
        db.execute(&format!("DELETE FROM {rows} = ?"), [&summary.arn])?;
    }
    finished::save(db, &task.spec.arn)
}

impl Store {
    /// Adds timelines to the `current` candidates, and the tasks that have been cleaned up.
    pub async fn summaries(
        &self,
        current: Vec<TaskSummary>,
        selection: Selection,
    ) -> Result<Vec<TaskSummary>, StoreError> {
        self.run(move |worker| worker.read(|db| summaries(db, current, &selection))).await
    }
}

/// Reads summaries from the state file, without writing to it, when no agent is running.
pub fn saved_summaries(
    directory: &Path,
    selection: &Selection,
) -> Result<Vec<TaskSummary>, StoreError> {
    let Some(db) = file::open_to_read(directory)? else { return Ok(Vec::new()) };
    let mut current = Vec::new();
    load::each_task_record(&db, |(_, _, saved)| {
        let task = saved.ok().map(|(task, _)| Arc::new(task));
        current.extend(selection.candidates(task, Timestamp::now()));
    })?;
    Ok(summaries(&db, current, selection)?)
}

fn summaries(
    db: &Connection,
    current: Vec<TaskSummary>,
    selection: &Selection,
) -> rusqlite::Result<Vec<TaskSummary>> {
    let ids: HashSet<_> = current.iter().map(|summary| summary.id.clone()).collect();
    let mut summaries: Vec<_> =
        current.into_iter().map(|it| with_timeline(db, it)).collect::<Result<_, _>>()?;
    if *selection != Selection::NotStopped {
        // ECS may send a task again after its cleanup.
        let is_wanted =
            |summary: &TaskSummary| selection.may_include(summary) && !ids.contains(&summary.id);
        let mut rows = db.prepare("SELECT account FROM history")?;
        for summary in rows.query_map([], |row| Ok(row.get(0).ok().and_then(read_retired)))? {
            summaries.extend(summary?.filter(is_wanted));
        }
    }
    Ok(selection.choose(summaries))
}

/// `None` if the row is damaged. An earlier release stored no stop code.
fn read_retired(json: String) -> Option<TaskSummary> {
    let mut summary: TaskSummary = serde_json::from_str(&json).ok()?;
    summary.stop_code.get_or_insert(StopCode::Unknown);
    Some(summary)
}

fn with_timeline(db: &Connection, summary: TaskSummary) -> rusqlite::Result<TaskSummary> {
    let mut timeline = db.prepare(
        "SELECT at, container, event, took_ms FROM timeline WHERE task_arn = ? ORDER BY id",
    )?;
    let entries = timeline.query_map([&summary.arn], |row| {
        let (at, container, event, took_ms): (String, _, _, _) = row.try_into()?;
        Ok(TimelineEntry { at: at.parse().unwrap_or_default(), container, event, took_ms })
    })?;
    // An unreadable timeline entry must not keep a task from being cleaned up.
    let entries = entries.flatten().collect();
    Ok(summary.with_timeline(entries))
}
