//! The latest snapshot of every task. The engine publishes; everyone else reads and never waits.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use strum::IntoEnumIterator;
use tokio::sync::watch;

use crate::domain::identity::Identity;
use crate::domain::task::{EndpointId, Status, Task, TaskArn, TaskStage};

#[derive(Clone, Default)]
pub struct TaskRegistry {
    snapshots: Arc<RwLock<Snapshots>>,
    changes: watch::Sender<()>,
}

#[derive(Default)]
struct Snapshots {
    identity: Option<Arc<Identity>>,
    registered: bool,
    tasks: BTreeMap<TaskArn, Arc<Task>>,
    endpoints: HashMap<EndpointId, (TaskArn, usize)>,
}

#[derive(Debug, thiserror::Error)]
#[error("the host is not registered")]
pub struct NotRegistered;

impl TaskRegistry {
    pub fn identity(&self) -> Option<Arc<Identity>> {
        self.read().identity.clone()
    }

    pub fn require_identity(&self) -> Result<Arc<Identity>, NotRegistered> {
        self.identity().ok_or(NotRegistered)
    }

    pub fn is_registered(&self) -> bool {
        self.read().registered
    }

    pub async fn until_registered(&self) {
        let _ = self.changes().wait_for(|()| self.is_registered()).await;
    }

    /// True also for a task that has been cleaned up.
    pub fn is_stopping(&self, arn: &TaskArn) -> bool {
        self.task(arn).is_none_or(|task| task.stopping)
    }

    pub async fn until_stopping(&self, arn: &TaskArn) {
        let _ = self.changes().wait_for(|()| self.is_stopping(arn)).await;
    }

    pub fn task(&self, arn: &TaskArn) -> Option<Arc<Task>> {
        self.read().tasks.get(arn).cloned()
    }

    pub fn tasks(&self) -> Vec<Arc<Task>> {
        self.read().tasks.values().cloned().collect()
    }

    pub fn has_relay_users(&self) -> bool {
        let uses_relay =
            |task: &Arc<Task>| task.spec.service_connect.is_some() && task.status < Status::Stopped;
        self.read().tasks.values().any(uses_relay)
    }

    pub fn count_by_stage(&self) -> Vec<(TaskStage, usize)> {
        let registry = self.read();
        let count = |stage| registry.tasks.values().filter(|task| task.stage() == stage).count();
        TaskStage::iter().map(|stage| (stage, count(stage))).collect()
    }

    /// The task and the index of the container that a metadata URL names.
    pub fn container_at(&self, endpoint_id: &str) -> Option<(Arc<Task>, usize)> {
        let registry = self.read();
        let (arn, index) = registry.endpoints.get(endpoint_id)?;
        Some((registry.tasks.get(arn)?.clone(), *index))
    }

    /// The awsvpc task that a request comes from. A stopped task's address may have been reassigned.
    pub fn task_at(&self, source: IpAddr) -> Option<Arc<Task>> {
        let IpAddr::V4(source) = source.to_canonical() else { return None };
        let is_there = |task: &&Arc<Task>| {
            task.bridge_address == Some(source) && task.status < Status::Stopped
        };
        self.read().tasks.values().find(is_there).cloned()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    fn read(&self) -> RwLockReadGuard<'_, Snapshots> {
        self.snapshots.read().expect("panics abort")
    }
}

/// Write access, for the engine and for start-up. It can also read.
#[derive(Clone, Default)]
pub struct TaskRegistryWriter(TaskRegistry);

impl std::ops::Deref for TaskRegistryWriter {
    type Target = TaskRegistry;

    fn deref(&self) -> &TaskRegistry {
        &self.0
    }
}

impl TaskRegistryWriter {
    pub fn reader(&self) -> TaskRegistry {
        self.0.clone()
    }

    pub fn publish(&self, task: &Task) {
        self.change(|registry| {
            let arn = &task.spec.arn;
            if registry.tasks.insert(arn.clone(), task.clone().into()).is_none() {
                for (index, container) in task.containers.iter().enumerate() {
                    registry.endpoints.insert(container.endpoint_id.clone(), (arn.clone(), index));
                }
            }
        });
    }

    pub fn remove(&self, arn: &TaskArn) {
        self.change(|registry| {
            for container in registry.tasks.remove(arn).iter().flat_map(|task| &task.containers) {
                registry.endpoints.remove(&container.endpoint_id);
            }
        });
    }

    pub fn clear(&self) {
        self.change(|registry| *registry = Snapshots::default());
    }

    /// An identity from the state file is good for task metadata before ECS has `confirmed` it.
    pub fn set_identity(&self, identity: &Identity, confirmed: bool) {
        self.change(|registry| {
            (registry.identity, registry.registered) = (Some(identity.clone().into()), confirmed);
            // Replace the snapshots to invalidate cached responses, which include the cluster and the zone.
            registry.tasks.values_mut().for_each(|task| *task = Task::clone(task).into());
        });
    }

    fn change(&self, change: impl FnOnce(&mut Snapshots)) {
        change(&mut self.snapshots.write().expect("panics abort"));
        self.changes.send_replace(());
    }
}
