//! The [`Feature`] trait: the points at which a feature takes part in a task's life.

use std::net::Ipv4Addr;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Capability, FeatureRoute, TaskHandle};
use crate::domain::task::{ContainerRequest, RequiredCapability, Step, Task, TaskSpec};

pub type FeatureError = Box<dyn std::error::Error + Send + Sync>;

/// Returned by a hook for one container to stop the whole task, even if that container is not essential.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TaskFailure(#[source] pub FeatureError);

/// The lifecycle hooks are listed in the order in which they run. Each may run again after a crash,
/// so each must be idempotent. `index` is a container's position in the task.
#[async_trait]
pub trait Feature: Send + Sync {
    /// The attributes that tell ECS that this host has the feature.
    fn capabilities(&self) -> Vec<Capability> {
        Vec::new()
    }

    /// A task that requires something which no feature provides is stopped.
    fn provides(&self, _: &RequiredCapability) -> bool {
        false
    }

    /// Paths that the feature serves to tasks, on the task metadata port.
    fn routes(self: Arc<Self>) -> Vec<FeatureRoute> {
        Vec::new()
    }

    /// Background work for the whole host. It starts once the saved tasks are loaded.
    async fn run(&self) {}

    /// Whether this step of a container must wait for `prepare`, and for its own `fetch_for`. Pause containers
    /// and images seldom need to.
    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        !step.gets_image() && !spec.containers[index].kind.is_internal()
    }

    /// Runs once for a task in each run of the agent, side by side with that of the other features.
    ///
    /// It may still be running at `after_containers_stop`, so it must mount nothing. If it fails for a task
    /// with active containers, it is repeated before `configure_container` and `before_start`, and must succeed.
    async fn prepare(&self, _: &Task) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Fetches and caches what one container needs, side by side with `prepare`. In a new task, no other container
    /// waits for it, and it is cancelled if the preparation fails.
    ///
    /// In a task with active containers a failure is only logged, so the hook that uses the data must be able to
    /// fetch it too.
    async fn fetch_for(&self, _: &Task, _index: usize) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Begins slow work that a later hook would otherwise do, such as a mount. Nothing waits for it.
    ///
    /// It starts once the task has its network, and is cancelled when the task begins to stop.
    async fn while_task_starts(&self, _: &Task) {}

    /// Changes the request that creates a container. It is cancelled if the task begins to stop.
    ///
    /// The pause container may not be running yet, unless `Task::may_create` waits for it.
    async fn configure_container(
        &self,
        _: &Task,
        _index: usize,
        _: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Runs before each start, since the host may have rebooted after the container was created.
    /// It is cancelled if the task begins to stop.
    async fn before_start(&self, _: &Task, _index: usize) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Sets up the network of a started pause container, before other containers join it. May return
    /// the source address from which the task will reach the agent.
    async fn set_up_network(
        &self,
        _: &Task,
        _index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        Ok(None)
    }

    /// Starts once one of the task's own containers runs, and is cancelled when the task begins to stop.
    async fn while_task_runs(&self, _: &Task, _: &TaskHandle) {}

    /// Starts with each run of a container, and is cancelled at its end. An error is only logged.
    async fn while_running(
        &self,
        _: &Task,
        _index: usize,
        _: &TaskHandle,
    ) -> Result<(), FeatureError> {
        Ok(())
    }

    /// The stop signal waits for this, and is sent even if this fails.
    async fn before_stop(
        &self,
        _: &Task,
        _index: usize,
        _: &TaskHandle,
    ) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Runs once the task's own containers have stopped or will never start, and again before `clean_up`.
    ///
    /// If the task has mounts, the teardown of its network and its STOPPED report wait for this. So it
    /// needs a timeout, and must wait neither for the host's disks nor for D-Bus.
    async fn after_containers_stop(&self, _: &Task) -> Result<(), FeatureError> {
        Ok(())
    }

    /// Undoes `prepare`, which may not have run, once the task's containers are removed.
    async fn clean_up(&self, _: &Task) -> Result<(), FeatureError> {
        Ok(())
    }
}
