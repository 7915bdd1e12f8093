//! What is read from and written to the state file.

use std::sync::Arc;

use jiff::Timestamp;
use rusqlite::{Connection, params};

use super::format::{self, Progress};
use super::{Store, StoreError, file, identity_copy, tally};
use crate::base::{ROOT_ONLY, replace_file};
use crate::identity::Identity;
use crate::task::{Attachment, Event, ImageUse, Report, Task, TaskArn};

pub const IDENTITY: &str = "identity";
pub const RECOVER: &str = "recover-from-labels";
pub const MANIFEST: &str = "manifest-timeline";
pub const TAKEOVER: &str = "takeover";
/// Followed by the attachment's ARN.
pub const ATTACHMENT: &str = "attachment ";

/// A flapping health check must not grow the file for ever. A task's first events always stay.
const TIMELINE_HEAD: u32 = 50;
const TIMELINE_TAIL: u32 = 150;

/// On record from the import of upstream's state until all that upstream left has been dealt with.
#[derive(Debug, Default, PartialEq)]
pub struct Takeover {
    /// When upstream last saw a task move that was still live.
    pub last_activity: Option<Timestamp>,
    pub images: Vec<ImageUse>,
}

/// A report that is safe in the outbox.
#[derive(Debug, PartialEq)]
pub struct Outgoing {
    pub id: i64,
    pub report: Report,
}

/// One step of a task's life, saved whole or not at all.
#[derive(Debug)]
pub struct Change {
    pub arn: TaskArn,
    /// Given with a task's first change.
    pub definition: Option<String>,
    pub progress: Progress,
    pub reports: Vec<Report>,
    pub events: Vec<Event>,
    pub at: Timestamp,
}

impl Change {
    /// The task as it stands, with the events that it has gathered.
    pub fn of(task: &mut Task, at: Timestamp) -> Self {
        Self {
            arn: task.spec.arn.clone(),
            definition: None,
            progress: Progress::of(task),
            reports: Vec::new(),
            events: task.take_events(),
            at,
        }
    }
}

impl Store {
    pub async fn save(&self, change: Arc<Change>) -> Result<Vec<Outgoing>, StoreError> {
        self.write(move |db| save(db, &change)).await
    }

    pub async fn delivered(&self, id: i64) -> Result<(), StoreError> {
        self.execute("DELETE FROM outbox WHERE id = ?", [id]).await
    }

    pub async fn has_undelivered(&self, arn: &TaskArn) -> Result<bool, StoreError> {
        self.exists("SELECT 1 FROM outbox WHERE task_arn = ?", arn.to_string()).await
    }

    pub async fn record_pull(&self, image: &str) -> Result<(), StoreError> {
        self.execute("INSERT OR IGNORE INTO pulled_images VALUES (?)", [image.to_owned()]).await
    }

    pub async fn was_pulled(&self, image: &str) -> Result<bool, StoreError> {
        self.exists("SELECT 1 FROM pulled_images WHERE name = ?", image.to_owned()).await
    }

    pub async fn save_manifest_timeline(&self, timeline: i64) -> Result<(), StoreError> {
        self.write(move |db| put_meta(db, MANIFEST, &timeline.to_string())).await
    }

    pub async fn save_attachment(&self, attachment: &Attachment) -> Result<(), StoreError> {
        let attachment = attachment.clone();
        self.write(move |db| put_attachment(db, &attachment)).await
    }

    pub async fn forget_attachment(&self, arn: &str) -> Result<(), StoreError> {
        self.execute("DELETE FROM meta WHERE key = ?", [format!("{ATTACHMENT}{arn}")]).await
    }

    pub async fn finish_recovery(&self) -> Result<(), StoreError> {
        self.execute("DELETE FROM meta WHERE key = ?", [RECOVER]).await
    }

    pub async fn finish_takeover(&self) -> Result<(), StoreError> {
        self.execute("DELETE FROM meta WHERE key = ?", [TAKEOVER]).await
    }

    pub async fn save_identity(&self, identity: &Identity) -> Result<(), StoreError> {
        let json = format::identity_to(identity);
        self.run(move |keeper| {
            // A restart changes nothing, and must work on a disk that takes no write.
            let sql = "SELECT 1 FROM meta WHERE key = ? AND value = ?";
            if !keeper.db.prepare(sql)?.exists([IDENTITY, &json])? {
                keeper.write(|db| put_meta(db, IDENTITY, &json))?;
            }
            keeper.keep_copy_of(json);
            Ok(())
        })
        .await
    }

    /// Empties the state for a new registration, and returns where the old one was copied to.
    pub async fn start_over(&self) -> Result<std::path::PathBuf, StoreError> {
        let aside = file::aside(&self.directory, "old");
        self.run(move |keeper| {
            replace_file(&aside, &[], ROOT_ONLY).map_err(StoreError::io(&aside))?;
            let copied = keeper.db.execute("VACUUM INTO ?", [aside.to_string_lossy()]);
            // Each further attempt has a new name.
            copied.inspect_err(|_| file::remove(&aside).unwrap_or_default())?;
            keeper.uncopied = None;
            identity_copy::remove(&keeper.directory)?;
            keeper.write(|db| {
                for table in ["tasks", "progress", "outbox", "timeline", "history", "set_aside"] {
                    db.execute(&format!("DELETE FROM {table}"), [])?;
                }
                db.execute("DELETE FROM meta WHERE key IS NOT ?", [tally::KEY])
            })?;
            Ok(aside)
        })
        .await
    }

    async fn execute(
        &self,
        sql: &'static str,
        parameters: impl rusqlite::Params + Send + 'static,
    ) -> Result<(), StoreError> {
        self.write(move |db| db.prepare_cached(sql)?.execute(parameters).map(drop)).await
    }

    async fn exists(&self, sql: &'static str, key: String) -> Result<bool, StoreError> {
        self.run(move |keeper| Ok(keeper.db.prepare_cached(sql)?.exists([key])?)).await
    }
}

pub fn save(db: &Connection, change: &Change) -> rusqlite::Result<Vec<Outgoing>> {
    let arn = change.arn.as_str();
    if let Some(definition) = &change.definition {
        db.prepare_cached("INSERT OR REPLACE INTO tasks (arn, definition) VALUES (?, ?)")?
            .execute([arn, definition])?;
    }
    put_progress(db, &change.arn, &change.progress)?;

    for event in &change.events {
        let mut insert = db.prepare_cached(
            "INSERT INTO timeline (task_arn, at, container, event, took_ms) VALUES (?, ?, ?, ?, ?)",
        )?;
        let took_ms = event.took.and_then(|took| u32::try_from(took.as_millis()).ok());
        insert.execute(params![
            arn,
            change.at.to_string(),
            event.container,
            event.text,
            took_ms
        ])?;
        let mut trim = db.prepare_cached(
            "DELETE FROM timeline WHERE id = (SELECT id FROM timeline WHERE task_arn = ?1 ORDER BY id LIMIT 1 OFFSET ?2)
             AND (SELECT count(*) FROM timeline WHERE task_arn = ?1) > ?2 + ?3",
        )?;
        trim.execute(params![arn, TIMELINE_HEAD, TIMELINE_TAIL])?;
    }

    let mut insert = db.prepare_cached("INSERT INTO outbox (task_arn, report) VALUES (?, ?)")?;
    let enqueue = |report: &Report| {
        Ok(Outgoing {
            id: insert.insert([arn, &format::report_to(report)])?,
            report: report.clone(),
        })
    };
    change.reports.iter().map(enqueue).collect()
}

pub fn put_progress(db: &Connection, arn: &TaskArn, progress: &Progress) -> rusqlite::Result<()> {
    let mut insert = db.prepare_cached("INSERT OR REPLACE INTO progress VALUES (?, ?)")?;
    insert.execute([arn.as_str(), progress.as_json()]).map(drop)
}

pub fn put_meta(db: &Connection, key: &str, value: &str) -> rusqlite::Result<()> {
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", [key, value]).map(drop)
}

pub fn put_attachment(db: &Connection, attachment: &Attachment) -> rusqlite::Result<()> {
    put_meta(db, &format!("{ATTACHMENT}{}", attachment.arn), &format::attachment_to(attachment))
}

pub fn put_takeover(db: &Connection, takeover: &Takeover) -> rusqlite::Result<()> {
    put_meta(db, TAKEOVER, &format::takeover_to(takeover))
}
