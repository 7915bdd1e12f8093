//! Delivers state changes to ECS: in order for each task, and side by side across tasks.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::time::Instant;

use crate::aws::{AwsError, Ecs};
use crate::base::{Backoff, with_causes};
use crate::config::Cluster;
use crate::hub::{Hub, Outage, Topic};
use crate::store::{Outgoing, Store, StoreError};
use crate::task::{Report, TaskArn};

const CALLS_AT_ONCE: usize = 10;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30), 1.5);
/// ECS also says `ClientException` of faults that pass. After this long, later changes matter more.
const PATIENCE: Duration = Duration::from_mins(10);

/// All that the outbox asks of the world outside. The simulation puts its own in its place.
#[async_trait]
pub trait Post: Send + Sync {
    async fn submit(&self, report: &Report) -> Result<(), AwsError>;
    async fn strike_off(&self, id: i64) -> Result<(), StoreError>;
}

struct ToEcs {
    ecs: Ecs,
    cluster: Cluster,
    store: Store,
}

#[async_trait]
impl Post for ToEcs {
    async fn submit(&self, report: &Report) -> Result<(), AwsError> {
        self.ecs.submit(&self.cluster, report).await
    }

    async fn strike_off(&self, id: i64) -> Result<(), StoreError> {
        self.store.delivered(id).await
    }
}

pub struct Outbox {
    post: Box<dyn Post>,
    hub: Hub,
    calls: Semaphore,
    /// One for all tasks, so that an outage is one line in the journal.
    outage: Mutex<Outage>,
}

impl Outbox {
    pub fn new(ecs: Ecs, cluster: Cluster, store: Store, hub: Hub) -> Self {
        Self::through(Box::new(ToEcs { ecs, cluster, store }), hub)
    }

    pub fn through(post: Box<dyn Post>, hub: Hub) -> Self {
        let outage =
            Outage::new(&hub.status, Topic::Outbox, "ECS to take state changes", BACKOFF).into();
        Self { post, hub, calls: Semaphore::new(CALLS_AT_ONCE), outage }
    }

    pub async fn run(self, mut incoming: mpsc::UnboundedReceiver<Outgoing>) {
        let mut pulse = self.hub.pulses.enrol("the outbox");
        // A task has an entry while one of its changes is being delivered; the rest wait in it.
        let mut queues: HashMap<TaskArn, VecDeque<Outgoing>> = HashMap::new();
        let mut deliveries = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                () = pulse.beat() => {}
                Some(outgoing) = incoming.recv() => match queues.entry(outgoing.report.task.clone()) {
                    Entry::Occupied(queue) => queue.into_mut().push_back(outgoing),
                    Entry::Vacant(queue) => {
                        queue.insert(VecDeque::new());
                        deliveries.push(self.deliver(outgoing));
                    }
                },
                Some(task) = deliveries.next() => match queues.get_mut(&task).and_then(VecDeque::pop_front) {
                    Some(next) => deliveries.push(self.deliver(next)),
                    None => drop(queues.remove(&task)),
                },
            }
            if queues.is_empty() {
                self.outage.lock().await.over();
            }
        }
    }

    async fn deliver(&self, Outgoing { id, report }: Outgoing) -> TaskArn {
        let (task_id, status) = (report.task.id(), report.status.name());
        let (mut backoff, mut first_refused) = (BACKOFF, None);
        let mut is_final = |error: &AwsError| {
            error.is_invalid()
                || (error.is("ClientException")
                    && first_refused.get_or_insert_with(Instant::now).elapsed() > PATIENCE)
        };
        loop {
            let turn = self.calls.acquire().await;
            let result = self.post.submit(&report).await;
            drop(turn);
            match result {
                Ok(()) => break tracing::debug!(task_id, "Reported {status} for {}", report.task),
                Err(error) if is_final(&error) => {
                    break tracing::warn!(
                        task_id,
                        "Task {}: ECS refused the report of {status}: {error}",
                        report.task.short_id()
                    );
                }
                Err(error) => self.outage.lock().await.show(&with_causes(&error)),
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
        // The next change must wait for this: sent again after a restart, this one would undo it.
        self.hub.disk_outage().wait_out(|| self.post.strike_off(id)).await;
        self.hub.metrics.outbox_depth.dec();
        report.task
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::ReportedStatus;

    /// Away for an hour, and refusing from then on.
    struct Grudging(Instant);

    #[async_trait]
    impl Post for Grudging {
        async fn submit(&self, _: &Report) -> Result<(), AwsError> {
            let is_back = self.0.elapsed() > Duration::from_hours(1);
            let code = if is_back { "ClientException" } else { "ServerException" }.into();
            Err(AwsError::Refused { status: 400, code, message: String::new(), request_id: None })
        }

        async fn strike_off(&self, _: i64) -> Result<(), StoreError> {
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_does_not_use_up_the_patience_with_refusals() {
        let report = Report {
            task: TaskArn::parse("task/a").unwrap(),
            status: ReportedStatus::Stopped,
            reason: None,
            containers: Vec::new(),
            agents: Vec::new(),
            pull_started_at: None,
            pull_stopped_at: None,
            execution_stopped_at: None,
        };
        let began = Instant::now();
        let outbox = Outbox::through(Box::new(Grudging(began)), Hub::default());
        outbox.deliver(Outgoing { id: 1, report }).await;
        assert!((70..73).contains(&(began.elapsed().as_secs() / 60)), "{:?}", began.elapsed());
    }
}
