//! The fault injection endpoints, with which a task impairs its own network.
//!
//! The kernel is the only record of which faults run, so they outlive the agent, and either agent can end
//! the other's.

mod blackhole;
mod endpoints;
mod error;
mod owners;
mod request;
mod shaping;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::time::{sleep, timeout};

use self::endpoints::{Operation, Parser};
use self::error::FaultError;
use self::owners::Owners;
use self::request::RequestError;
use self::shaping::{ShapedLink, Shaping, ShapingKind};
use super::locks::Locks;
use super::pause::{self, PauseError};
use super::routes::{FeatureRoute, RouteLimit, RouteRequest};
use super::{Capability, Feature, FeatureContext, FeatureError};
use crate::domain::task::{RequiredCapability, Status, Task, TaskArn};
use crate::domain::util::error_chain;
use crate::platform::docker::Docker;
use crate::platform::net::{Namespace, host_routes};
use crate::state::TaskRegistry;

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The host's network, or an awsvpc task's.
struct Network {
    namespace: Namespace,
    /// Otherwise a failure of `ip6tables` is ignored.
    needs_ipv6: bool,
}

pub struct FaultInjection {
    docker: Docker,
    registry: TaskRegistry,
    is_external: bool,
    is_ipv6_only: bool,
    /// Why this host cannot delay or drop packets.
    netem_error: Option<String>,
    /// A network's lock is held while its faults are read or changed. `None` is the host's.
    locks: Locks<Option<TaskArn>>,
    owners: Owners,
    removal_has_failed: Notify,
}

impl FaultInjection {
    pub async fn detect(host: &FeatureContext<'_>) -> Self {
        let netem_error = shaping::probe().await.err().map(|error| {
            let needs = "tc, and the kernel modules sch_netem, sch_prio, cls_u32 and cls_flow";
            format!("latency and packet loss need {needs}: {}", error_chain(&error))
        });
        if let Some(cause) = &netem_error {
            tracing::info!("Not advertising fault injection, because {cause}");
        }
        Self {
            docker: host.docker.clone(),
            registry: host.registry.clone(),
            is_external: host.config.instance.is_external,
            netem_error,
            is_ipv6_only: host.config.aws.is_ipv6_only,
            locks: Default::default(),
            owners: Owners::load(),
            removal_has_failed: Notify::new(),
        }
    }

    async fn respond(
        self: Arc<Self>,
        operation: Result<Operation, RequestError>,
        task: Option<Arc<Task>>,
    ) -> (StatusCode, Value) {
        // A task of its own, so that a client that hangs up cannot leave a fault half built.
        let work =
            async move { self.execute(operation?, &*task.ok_or(FaultError::UnknownId)?).await };
        match tokio::spawn(work).await.expect("panics abort") {
            Ok(status) => (StatusCode::OK, json!({"Status": status})),
            Err(error) => (error.status(), json!({"Error": error_chain(&error)})),
        }
    }

    async fn execute(&self, operation: Operation, task: &Task) -> Result<&'static str, FaultError> {
        let arn = &task.spec.arn;
        if !task.spec.has_fault_injection() {
            return Err(FaultError::NotEnabled(arn.clone()));
        }
        let network = &self.network_of(task).await?;
        let namespace = &network.namespace;
        let lock = timeout(LOCK_TIMEOUT, self.lock(Some(task)));
        let _guard = lock.await.map_err(|_| FaultError::Busy)?;
        // Checked under the lock, as nothing would remove a fault that starts after the stop hook.
        let is_start =
            matches!(operation, Operation::StartBlackhole(..) | Operation::StartShaping(..));
        if is_start && self.registry.is_stopping(arn) {
            return Err(FaultError::Stopping);
        }
        let fault = match operation {
            Operation::CheckBlackhole(it) => return Ok(state(it.is_running(network).await?)),
            Operation::CheckShaping(kind) => {
                return Ok(state(self.shaping_in(namespace).await? == Some(kind)));
            }
            Operation::AddTargets(kind, targets) => {
                if self.shaping_in(namespace).await? != Some(kind) {
                    return Err(FaultError::NotRunning(kind));
                }
                targets.add_to(namespace, &shaping::shaped_links(namespace).await?).await?;
                return Ok(state(true));
            }
            Operation::StartBlackhole(it, exempt) => {
                it.start(network, &exempt).await?;
                it.to_string()
            }
            Operation::StopBlackhole(it) => {
                blackhole::remove(network, |other| other == it).await?;
                it.to_string()
            }
            Operation::StartShaping(kind, shaping) => {
                self.start_shaping(&shaping, task, namespace).await?;
                kind.to_string()
            }
            Operation::StopShaping(kind) => {
                if self.shaping_in(namespace).await?.is_none_or(|running| running == kind) {
                    shaping::remove(namespace, |_| true).await?;
                }
                kind.to_string()
            }
        };
        match (is_on_host(task), is_start) {
            (true, true) => self.owners.add(&fault, task),
            (true, false) => self.owners.forget_fault(&fault),
            (false, _) => {}
        }
        let verb = if is_start { "Started" } else { "Stopped" };
        tracing::info!(
            task_id = arn.id(),
            "Task {}: {verb} the network fault {fault}",
            arn.short_id()
        );
        Ok(if is_start { state(true) } else { "stopped" })
    }

    async fn lock(&self, task: Option<&Task>) -> OwnedMutexGuard<()> {
        let key = task.filter(|task| !is_on_host(task)).map(|task| task.spec.arn.clone());
        self.locks.hold(key).await
    }

    async fn network_of(&self, task: &Task) -> Result<Network, FaultError> {
        let pause = task.spec.network_pause();
        match task.spec.eni.as_ref().zip(pause) {
            Some((eni, pause)) => Ok(Network {
                namespace: pause::network_of(&self.docker, task, pause).await?,
                needs_ipv6: !eni.ipv6.is_empty(),
            }),
            None if is_on_host(task) => self.host_network(),
            None => Err(FaultError::NetworkMode(docker_network(task).into())),
        }
    }

    fn host_network(&self) -> Result<Network, FaultError> {
        let namespace = Namespace::of_host().map_err(FaultError::HostNamespace)?;
        Ok(Network { namespace, needs_ipv6: self.is_ipv6_only })
    }

    /// The latency or loss fault that is running. One may run although this start's probe has failed.
    async fn shaping_in(&self, namespace: &Namespace) -> Result<Option<ShapingKind>, FaultError> {
        let links = shaping::shaped_links(namespace).await;
        match (links.map(|links| links.iter().find_map(|link| link.kind)), &self.netem_error) {
            (Err(_) | Ok(None), Some(cause)) => Err(FaultError::NoNetem(cause.clone())),
            (running, _) => Ok(running?),
        }
    }

    async fn start_shaping(
        &self,
        shaping: &Shaping,
        task: &Task,
        namespace: &Namespace,
    ) -> Result<(), FaultError> {
        if let Some(running) = self.shaping_in(namespace).await? {
            return Err(FaultError::AlreadyRunning(running));
        }
        let links = match task.spec.eni {
            Some(_) => vec!["eth0".to_owned()],
            None => host_routes::default_links().await?,
        };
        if links.is_empty() {
            return Err(FaultError::NoDefaultRoute);
        }
        // A crash, or a failed start by the Go agent, may have left a part of a qdisc tree.
        shaping::remove(namespace, |_| true).await?;
        Ok(shaping.start(namespace, &links).await?)
    }

    /// Removes the faults that are chosen by name, and any qdisc tree that was left incomplete.
    async fn remove_faults(
        &self,
        network: &Network,
        is_chosen: impl Fn(&str) -> bool,
    ) -> Result<(), FaultError> {
        let blackholes = blackhole::remove(network, |it| is_chosen(&it.to_string())).await;
        let has_chosen_kind =
            |link: &ShapedLink| link.kind.is_none_or(|it| is_chosen(&it.to_string()));
        let trees = shaping::remove(&network.namespace, has_chosen_kind).await;
        // Without a working `tc`, the second always fails.
        Ok(if self.netem_error.is_some() { blackholes } else { blackholes.and(trees) }?)
    }

    /// Removes the faults that no running task has started, counting `stopping` as stopped.
    async fn remove_host_faults(&self, stopping: Option<&TaskArn>) -> Result<(), FaultError> {
        let _guard = self.lock(None).await;
        let mut running = self.registry.live_tasks();
        running.retain(|task| {
            task.spec.has_fault_injection()
                && is_on_host(task)
                && Some(&task.spec.arn) != stopping
                && task.containers.iter().any(|it| it.status < Status::Stopped)
        });
        let is_unowned =
            |fault: &str| !running.iter().any(|task| self.owners.may_have_started(fault, task));
        let result = async { self.remove_faults(&self.host_network()?, is_unowned).await }.await;
        match result {
            Ok(()) => self.owners.keep_only(&running),
            Err(_) => self.removal_has_failed.notify_one(),
        }
        result
    }
}

fn is_on_host(task: &Task) -> bool {
    task.spec.eni.is_none() && docker_network(task) == "host"
}

fn state(is_running: bool) -> &'static str {
    if is_running { "running" } else { "not-running" }
}

/// As Docker reports it, since the definition of a stopped or recovered task no longer says.
fn docker_network(task: &Task) -> &str {
    let seen = task.containers.iter().flat_map(|container| &container.observed);
    seen.flat_map(|seen| &seen.networks)
        .map(|it| &*it.mode)
        .next()
        .or(task.spec.docker_network_mode())
        .unwrap_or("bridge")
}

#[async_trait]
impl Feature for FaultInjection {
    fn capabilities(&self) -> Vec<Capability> {
        let is_offered = self.netem_error.is_none() && !self.is_external;
        Vec::from_iter(is_offered.then(|| Capability::new("fault-injection")))
    }

    /// True even without netem, since the task and its blackholes still work.
    fn provides(&self, required: &RequiredCapability) -> bool {
        *required == RequiredCapability::FaultInjection
    }

    fn routes(self: Arc<Self>) -> Vec<FeatureRoute> {
        let route = |(path, parse): (String, Parser)| {
            let feature = self.clone();
            let handler = move |request: RouteRequest| {
                feature
                    .clone()
                    .respond(parse(&request.body), request.container.map(|(task, _)| task))
            };
            FeatureRoute::new(format!("/api/{{id}}/fault/v1/{path}"), &[Method::POST], handler)
                .with_limit(RouteLimit::OnceInFiveSeconds)
        };
        endpoints::all().into_iter().map(route).collect()
    }

    /// Retries a failed removal, since a leftover fault can cut the host off the network.
    async fn run(&self) {
        loop {
            self.removal_has_failed.notified().await;
            sleep(RETRY_DELAY).await;
            if let Err(error) = self.remove_host_faults(None).await {
                tracing::warn!(
                    "Cannot remove the network faults of stopped tasks; retrying: {}",
                    error_chain(&error)
                );
            }
        }
    }

    /// An awsvpc task's faults would go with its namespace, but could block the unmounting of its volumes.
    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        if !task.spec.has_fault_injection() {
            return Ok(());
        }
        if is_on_host(task) {
            return Ok(self.remove_host_faults(Some(&task.spec.arn)).await?);
        }
        match self.network_of(task).await {
            Err(FaultError::NetworkMode(_) | FaultError::Pause(PauseError::NotRunning)) => Ok(()),
            network => {
                let _guard = self.lock(Some(task)).await;
                Ok(self.remove_faults(&network?, |_| true).await?)
            }
        }
    }
}
