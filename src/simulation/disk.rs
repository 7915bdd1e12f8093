//! The state file. Tasks are kept in its real JSON, so what that leaves out is lost in a crash.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::agent::Line;
use super::rules;
use super::world::{Occasion, World};
use crate::engine::Records;
use crate::store::{Change, Outgoing, Progress, StoreError};
use crate::task::{Report, Status, Task, TaskArn};

#[derive(Default)]
pub struct Disk {
    /// In order of arrival.
    tasks: Vec<Record>,
    outbox: Vec<(i64, Report)>,
    last_id: i64,
    pulled: BTreeSet<String>,
    /// One job is done at a time.
    busy_until: Duration,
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
    pub fn load(&mut self) -> (Vec<Task>, Vec<Outgoing>) {
        self.busy_until = Duration::ZERO;
        let outbox = self.outbox.iter().cloned().map(|(id, report)| Outgoing { id, report });
        (self.tasks.iter().map(Record::task).collect(), outbox.collect())
    }

    pub fn has(&self, arn: &TaskArn) -> bool {
        self.tasks.iter().any(|record| record.arn == *arn)
    }

    pub fn says_stop(&self, arn: &TaskArn) -> bool {
        self.tasks.iter().any(|record| record.arn == *arn && record.task().stopping)
    }

    /// What the saved tasks would claim after a crash.
    pub fn vcpus_held(&self) -> f64 {
        let tasks = self.tasks.iter().map(Record::task);
        let holders = tasks.filter(|task| task.admitted && task.status != Status::Stopped);
        holders.filter_map(|task| task.spec.vcpus).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.outbox.is_empty()
    }

    pub fn strike_off(&mut self, delivered: i64) {
        self.outbox.retain(|(id, _)| *id != delivered);
    }

    fn save(&mut self, change: &Change) -> Vec<Outgoing> {
        let (arn, progress) = (change.arn.clone(), change.progress.clone());
        if let Some(definition) = change.definition.clone() {
            self.tasks.retain(|record| record.arn != arn);
            self.tasks.push(Record { arn, definition, progress });
        } else {
            let record = self.tasks.iter_mut().find(|record| record.arn == arn);
            record.expect("a definition comes first").progress = progress;
        }
        let enqueue = |report: &Report| {
            self.last_id += 1;
            self.outbox.push((self.last_id, report.clone()));
            Outgoing { id: self.last_id, report: report.clone() }
        };
        change.reports.iter().map(enqueue).collect()
    }
}

impl Line {
    /// A job is done whole or not at all, and not after a crash.
    pub async fn on_disk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut World) -> T + Send + 'static,
    ) -> Result<T, StoreError> {
        self.call(|world, answer| {
            let longest = if world.has_mishap() { 3000 } else { 10 };
            let done_at = world.disk.busy_until.max(world.now) + world.millis(1..longest);
            world.disk.busy_until = done_at;
            let life = world.agent.lives;
            world.after(done_at - world.now, move |world| {
                if world.agent.process.is_some() && world.agent.lives == life {
                    let is_full = world.has_mishap();
                    answer.give(if is_full { Err(StoreError::Closed) } else { Ok(job(world)) });
                }
            });
        })
        .await
    }
}

#[async_trait]
impl Records for Line {
    async fn save(&self, change: Arc<Change>) -> Result<Vec<Outgoing>, StoreError> {
        self.on_disk(move |world| {
            for event in &change.events {
                world.tell(format_args!("Saved for {}: {}", change.arn.id(), event.text));
                if event.text.starts_with("Waiting for") {
                    world.count(Occasion::WaitedForRoom);
                }
            }
            let outgoing = world.disk.save(&change);
            rules::on_save(world, world.task(&change.arn));
            outgoing
        })
        .await
    }

    async fn has_undelivered(&self, arn: &TaskArn) -> Result<bool, StoreError> {
        let arn = arn.clone();
        self.on_disk(move |world| world.disk.outbox.iter().any(|(_, it)| it.task == arn)).await
    }

    async fn retire(&self, task: Task) -> Result<(), StoreError> {
        self.on_disk(move |world| {
            world.tell(format_args!("{} is forgotten", task.spec.arn.id()));
            world.disk.tasks.retain(|record| record.arn != task.spec.arn);
        })
        .await
    }

    async fn record_pull(&self, image: &str) -> Result<(), StoreError> {
        let image = image.to_owned();
        self.on_disk(|world| _ = world.disk.pulled.insert(image)).await
    }

    async fn was_pulled(&self, image: &str) -> Result<bool, StoreError> {
        let image = image.to_owned();
        self.on_disk(move |world| world.disk.pulled.contains(&image)).await
    }

    async fn finish_recovery(&self) -> Result<(), StoreError> {
        unreachable!("this disk loses nothing")
    }
}
