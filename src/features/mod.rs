//! One module for each thing that a task may ask for. The engine knows them only as [`Feature`]s.

mod accelerators;
mod app_mesh;
mod associations;
mod aws_client;
mod awsvpc;
mod capability;
mod cgroup;
mod delegates;
mod detect;
mod disk;
mod disk_limit;
mod ebs;
mod efs;
mod endpoints;
mod environment_files;
mod exec;
mod expand_env;
mod fault_injection;
mod files;
mod firelens;
mod gmsa;
mod handle;
mod hooks;
mod locks;
mod logs;
mod max_runtime;
mod metadata_file;
mod mounts;
mod pause;
mod pre_stop;
mod preparation;
mod reason;
mod region;
mod registries;
mod routes;
mod saved_state;
mod secrets;
mod service_connect;
pub mod stats;
mod stop_delay;
mod task_cache;
mod task_protection;
mod volumes;
mod wall_clock;

use std::error::Error;
use std::net::Ipv4Addr;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};

use self::delegates::Delegates;
use self::preparation::Unprepared;
use crate::domain::task::{ContainerRequest, RequiredCapability, Task, TaskArn, TaskSpec};
use crate::domain::util::error_chain;
use crate::state::TaskRegistry;

pub use associations::Associations;
pub use capability::{Capability, enabled};
pub use detect::{FeatureContext, Unavailable};
pub use disk::{RequestedImages, Space};
pub use ebs::VolumeUse;
pub use efs::mount_point as efs_mount_point;
pub use exec::program_in as exec_program_in;
pub use gmsa::saved_leases as saved_kerberos_leases;
pub use handle::TaskHandle;
pub use hooks::{Feature, FeatureError, TaskFailure};
pub use mounts::has_mount;
pub use preparation::Preparing;
pub use reason::{is_bus_outage, stop_reason};
pub use registries::HostPuller;
pub use routes::{FeatureRoute, FeatureRoutes, RouteLimit, RouteMatch, RouteRequest};
pub use saved_state::SavedState;
#[cfg(test)]
pub use service_connect::Series;
pub use service_connect::{MetricGroup, relay};
pub use task_protection::TaskProtection;

type Hook<'a> = BoxFuture<'a, Result<(), FeatureError>>;

#[derive(Debug, thiserror::Error)]
#[error("the task requires {0}, which is not available on this host")]
pub struct Unsupported(String);

/// A container's setup hooks run in list order, and teardown hooks in reverse.
#[derive(Default)]
pub struct Features {
    list: Vec<Arc<dyn Feature>>,
    delegates: Delegates,
    unprepared: Unprepared,
    /// Used to notice that a task is stopping. `None` in the simulation.
    registry: Option<TaskRegistry>,
}

impl Features {
    #[cfg(test)]
    pub fn only(feature: impl Feature + 'static) -> Self {
        Self { list: vec![Arc::new(feature)], ..Self::default() }
    }

    pub fn capabilities(&self) -> Vec<Capability> {
        self.list.iter().flat_map(|feature| feature.capabilities()).collect()
    }

    pub fn add_routes_to(&self, routes: &FeatureRoutes) {
        self.list.iter().for_each(|feature| routes.add(feature.clone()));
        routes.mark_complete();
    }

    /// Fails if the task asks for something that no feature provides.
    pub fn check(&self, spec: &TaskSpec) -> Result<(), Unsupported> {
        self.check_required(&spec.required_capabilities)
    }

    fn check_required(
        &self,
        required_capabilities: &[RequiredCapability],
    ) -> Result<(), Unsupported> {
        let is_missing = |required: &&RequiredCapability| {
            !self.list.iter().any(|feature| feature.provides(required))
        };
        let missing: Vec<_> = required_capabilities
            .iter()
            .filter(is_missing)
            .map(RequiredCapability::to_string)
            .collect();
        if missing.is_empty() { Ok(()) } else { Err(Unsupported(missing.join(", "))) }
    }

    /// Never returns.
    pub async fn run(&self) {
        join_all(self.list.iter().map(|feature| feature.run())).await;
        std::future::pending().await
    }

    pub async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        // A feature may have been turned off since the task was accepted.
        self.check(&task.spec)?;
        // Only a task that another agent has accepted can have such a label.
        if let Some(error) = &task.spec.containers[index].extensions().error {
            return Err(format!("it {error}").into());
        }
        let configure_container = async {
            for feature in &self.list {
                feature.configure_container(task, index, request).await?;
            }
            Ok(())
        };
        self.unless_stopping(task, configure_container).await
    }

    pub async fn before_start(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        let before_start = async {
            for feature in &self.list {
                feature.before_start(task, index).await?;
            }
            Ok(())
        };
        self.unless_stopping(task, before_start).await
    }

    /// Runs `hooks`, but cancels them if the task begins to stop: they may be blocked on a disk or a server.
    async fn unless_stopping(
        &self,
        task: &Task,
        hooks: impl Future<Output = Result<(), FeatureError>>,
    ) -> Result<(), FeatureError> {
        let work = async {
            self.complete_preparation(task).await?;
            hooks.await
        };
        let Some(registry) = &self.registry else { return work.await };
        tokio::select! {
            biased;
            result = work => result,
            () = registry.until_stopping(&task.spec.arn) => Err(TaskFailure("the task is stopping".into()).into()),
        }
    }

    pub async fn while_task_starts(&self, task: &Task) {
        join_all(self.list.iter().map(|feature| feature.while_task_starts(task))).await;
    }

    pub async fn while_task_runs(&self, task: &Task, handle: &TaskHandle) {
        join_all(self.list.iter().map(|feature| feature.while_task_runs(task, handle))).await;
    }

    pub async fn while_running(&self, task: &Task, index: usize, handle: &TaskHandle) {
        let mut workers = Vec::new();
        for feature in &self.list {
            workers.push(async move {
                let result = feature.while_running(task, index, handle).await;
                result.unwrap_or_else(|error| {
                    let name = &task.spec.containers[index].name;
                    warn(&task.spec.arn, &format!("Container {name}"), &*error)
                });
            });
        }
        join_all(workers).await;
    }

    pub async fn set_up_network(
        &self,
        task: &Task,
        index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        self.check(&task.spec)?;
        let mut address = None;
        for feature in &self.list {
            address = feature.set_up_network(task, index).await?.or(address);
        }
        Ok(address)
    }

    pub async fn before_stop(
        &self,
        task: &Task,
        index: usize,
        handle: &TaskHandle,
    ) -> Result<(), FeatureError> {
        self.run_teardown_hooks(|feature| feature.before_stop(task, index, handle)).await
    }

    /// Errors are only logged, since the task stops regardless.
    pub async fn after_containers_stop(&self, task: &Task) {
        let result = self.run_teardown_hooks(|feature| feature.after_containers_stop(task)).await;
        result.unwrap_or_else(|error| {
            warn(&task.spec.arn, "Cannot release its resources; stopping anyway", &*error)
        });
    }

    pub async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        self.unprepared.forget(&task.spec.arn);
        // An unmount may have failed, or a fetch may have been in progress when the task stopped.
        self.run_teardown_hooks(|feature| feature.after_containers_stop(task)).await?;
        self.run_teardown_hooks(|feature| feature.clean_up(task)).await
    }

    /// Runs the hook of every feature, even if one fails.
    async fn run_teardown_hooks<'a>(
        &'a self,
        hook: impl Fn(&'a dyn Feature) -> Hook<'a>,
    ) -> Result<(), FeatureError> {
        let mut result = Ok(());
        for feature in self.list.iter().rev() {
            result = result.and(hook(feature.as_ref()).await);
        }
        result
    }
}

fn warn(arn: &TaskArn, consequence: &str, error: &dyn Error) {
    let cause = error_chain(error);
    tracing::warn!(task_id = arn.id(), "Task {}: {consequence}: {cause}", arn.short_id());
}
