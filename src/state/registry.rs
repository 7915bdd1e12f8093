//! The latest snapshot of every task. The engine publishes; everyone else reads and never waits.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, RwLock, RwLockReadGuard};

use strum::IntoEnumIterator;
use tokio::sync::watch;

use crate::domain::identity::Identity;
use crate::domain::task::{Container, EndpointId, PackedTask, Task, TaskArn, TaskStage};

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
    /// Stopped tasks that only await their cleanup. They are not in `tasks`.
    packed: BTreeMap<TaskArn, PackedTask>,
    endpoints: HashMap<EndpointId, (TaskArn, usize)>,
}

impl Snapshots {
    fn task(&self, arn: &TaskArn) -> Option<Arc<Task>> {
        let packed = || Some(self.packed.get(arn)?.unpack().into());
        self.tasks.get(arn).cloned().or_else(packed)
    }

    fn live(&self) -> impl Iterator<Item = &Arc<Task>> {
        self.tasks.values().filter(|task| task.is_live())
    }

    /// Returns whether the task had a snapshot.
    fn remove_snapshot(&mut self, arn: &TaskArn) -> bool {
        self.tasks.remove(arn).is_some() || self.packed.remove(arn).is_some()
    }

    fn add_endpoints(&mut self, arn: &TaskArn, task: &Task) {
        for (index, container) in task.containers.iter().enumerate() {
            self.endpoints.insert(container.endpoint_id.clone(), (arn.clone(), index));
        }
    }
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
        self.read().task(arn)
    }

    /// The tasks that have not stopped.
    pub fn live_tasks(&self) -> Vec<Arc<Task>> {
        self.read().live().cloned().collect()
    }

    /// Includes the stopped tasks, which may be thousands. They are unpacked one at a time, so avoid collecting
    /// them.
    pub fn all_tasks(&self) -> impl Iterator<Item = Arc<Task>> + Send + use<> {
        let registry = self.read();
        let tasks: Vec<_> = registry.tasks.values().cloned().collect();
        let packed: Vec<_> = registry.packed.values().cloned().collect();
        tasks.into_iter().chain(packed.into_iter().map(|task| task.unpack().into()))
    }

    /// The tasks that have a container whose Docker id is wanted.
    pub fn tasks_with_container(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<Task>> {
        let registry = self.read();
        let has_it = |task: &&Arc<Task>| {
            task.containers.iter().filter_map(Container::docker_id).any(&is_wanted)
        };
        let packed = registry.packed.values().filter(|task| task.docker_ids().any(&is_wanted));
        let unpacked = packed.map(|task| task.unpack().into());
        registry.tasks.values().filter(has_it).cloned().chain(unpacked).collect()
    }

    pub fn has_live_tasks(&self) -> bool {
        self.read().live().next().is_some()
    }

    /// Whether any task has yet to be cleaned up after its stop.
    pub fn has_stopped_tasks(&self) -> bool {
        let registry = self.read();
        !registry.packed.is_empty() || registry.tasks.values().any(|task| !task.is_live())
    }

    pub fn has_relay_users(&self) -> bool {
        self.read().live().any(|task| task.spec.service_connect.is_some())
    }

    pub fn count_by_stage(&self) -> Vec<(TaskStage, usize)> {
        let registry = self.read();
        let count = |stage| {
            let packed = if stage == TaskStage::Stopped { registry.packed.len() } else { 0 };
            packed + registry.tasks.values().filter(|task| task.stage() == stage).count()
        };
        TaskStage::iter().map(|stage| (stage, count(stage))).collect()
    }

    /// The task and the index of the container that a metadata URL names.
    pub fn container_at(&self, endpoint_id: &str) -> Option<(Arc<Task>, usize)> {
        let registry = self.read();
        let (arn, index) = registry.endpoints.get(endpoint_id)?;
        Some((registry.task(arn)?, *index))
    }

    /// The awsvpc task that a request comes from. A stopped task's address may have been reassigned.
    pub fn task_at(&self, source: IpAddr) -> Option<Arc<Task>> {
        let IpAddr::V4(source) = source.to_canonical() else { return None };
        self.read().live().find(|task| task.bridge_address == Some(source)).cloned()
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
            if !registry.remove_snapshot(arn) {
                registry.add_endpoints(arn, task);
            }
            registry.tasks.insert(arn.clone(), task.clone().into());
        });
    }

    pub fn publish_packed(&self, packed: &PackedTask) {
        self.change(|registry| {
            if !registry.remove_snapshot(packed.arn()) {
                registry.add_endpoints(packed.arn(), &packed.unpack());
            }
            registry.packed.insert(packed.arn().clone(), packed.clone());
        });
    }

    pub fn remove(&self, arn: &TaskArn) {
        self.change(|registry| {
            for container in registry.task(arn).iter().flat_map(|task| &task.containers) {
                registry.endpoints.remove(&container.endpoint_id);
            }
            registry.remove_snapshot(arn);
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
