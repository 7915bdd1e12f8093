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
        let (mut backoff, began) = (BACKOFF, Instant::now());
        let is_final = |error: &AwsError| {
            error.is_invalid() || (error.is("ClientException") && began.elapsed() > PATIENCE)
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
