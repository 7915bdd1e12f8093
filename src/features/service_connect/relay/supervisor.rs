//! The agent's side of the relay: it starts the unit, and recreates it whenever it has been stopped.

use std::error::Error;
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::health::{self, RelayHealthError};
use super::{PLAN, Plan, UNIT};
use crate::domain::config::DockerHost;
use crate::domain::identity::Identity;
use crate::domain::util::error_chain;
use crate::features::service_connect::image::{self, ImageError, Stamp};
use crate::features::{FeatureContext, FeatureError};
use crate::health::{Condition, ConditionHandle, Heartbeats, Outage};
use crate::platform::aws::{AwsError, Ecs};
use crate::platform::docker::{Docker, DockerError};
use crate::platform::systemd::{self, BusError, Manager, Service};
use crate::state::TaskRegistry;

/// Polling is cheap, and systemd's signals would be lost during a D-Bus outage.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const HEALTHY_TIMEOUT: Duration = Duration::from_mins(1);

const HEALTH_INTERVAL: Duration = Duration::from_secs(4);
/// A relay that is only being restarted is back within this time.
const HEALTH_GRACE: Duration = Duration::from_secs(8);

const WHAT: &str = "the Service Connect relay";

const SERVICE: Service = Service {
    name: UNIT,
    description: "Amazon ECS Service Connect relay",
    subcommand: "relay",
    after: systemd::DOCKER,
    // Units stop in reverse, so at shutdown the relay outlives the tasks.
    before: systemd::SHUTDOWN,
};

#[derive(Debug, thiserror::Error)]
#[error("{WHAT} did not become healthy within {HEALTHY_TIMEOUT:?} ({0}); see journalctl -u {UNIT}")]
pub struct NotHealthy(String);

#[derive(Clone)]
struct Fault {
    text: String,
    /// Docker or D-Bus did not answer, which says nothing about the relay.
    is_outage: bool,
    found_at: Instant,
}

pub struct RelaySupervisor {
    docker: Docker,
    docker_host: DockerHost,
    systemd: Manager,
    ecs: Ecs,
    registry: TaskRegistry,
    heartbeats: Heartbeats,
    unsupervised: ConditionHandle,
    unhealthy: ConditionHandle,
    tasks_wait: ConditionHandle,
    is_wanted: watch::Sender<bool>,
    /// Held while the unit is started or stopped.
    unit: Mutex<()>,
    /// Held by the one task that is checking on the relay.
    last_fault: Mutex<Option<Fault>>,
}

impl RelaySupervisor {
    pub fn new(host: &FeatureContext) -> Self {
        Self {
            docker: host.docker.clone(),
            docker_host: host.config.host.docker.clone(),
            systemd: host.systemd.clone(),
            ecs: host.ecs.clone(),
            registry: host.registry.clone(),
            heartbeats: host.heartbeats.clone(),
            unsupervised: host.conditions.handle(Condition::RelayUnsupervised),
            tasks_wait: host.conditions.handle(Condition::TasksWaitForRelay),
            unhealthy: host.conditions.handle(Condition::RelayUnhealthy),
            is_wanted: watch::Sender::new(false),
            unit: Mutex::new(()),
            last_fault: Mutex::new(None),
        }
    }

    /// Asks the background loop to start the relay.
    pub fn request_start(&self) {
        self.is_wanted.send_if_modified(|wanted| !std::mem::replace(wanted, true));
    }

    /// Starts the relay if it is not running. A Docker or D-Bus outage restarts the timeout.
    pub async fn until_healthy(&self) -> Result<(), NotHealthy> {
        let mut deadline = Instant::now() + HEALTHY_TIMEOUT;
        let _shown = ClearOnDrop(&self.tasks_wait);
        while let Some(Fault { text, is_outage, found_at }) = self.fault().await {
            if is_outage {
                deadline = found_at + HEALTHY_TIMEOUT;
            } else if found_at >= deadline {
                return Err(NotHealthy(text));
            }
            self.tasks_wait.set(format!("Tasks are waiting for {WHAT}: {text}"));
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Waiting tasks share a failed check, so that their number adds no load.
    async fn fault(&self) -> Option<Fault> {
        let mut last = self.last_fault.lock().await;
        if last.as_ref().is_none_or(|fault| fault.found_at.elapsed() >= POLL_INTERVAL) {
            *last = self.check_or_start().await.err().map(|error| Fault {
                text: error_chain(&*error),
                is_outage: is_outage(&*error),
                found_at: Instant::now(),
            });
        }
        last.clone()
    }

    /// Checks health first: a healthy relay does not need systemd, which may be unreachable.
    async fn check_or_start(&self) -> Result<(), FeatureError> {
        let health = health::check(&self.docker).await;
        if health.is_err() {
            self.start_unless_running().await?;
        }
        Ok(health?)
    }

    pub async fn supervise(&self) {
        if super::is_wanted() || self.registry.has_relay_users() {
            self.is_wanted.send_replace(true);
        }
        let mut heartbeat = self.heartbeats.register("the relay supervisor");
        // Loading an image can take a minute, and the unit must not go unwatched meanwhile.
        heartbeat
            .during(async {
                tokio::join!(self.watch_unit(), self.watch_tarball(), self.watch_health())
            })
            .await;
    }

    async fn watch_unit(&self) {
        let mut outage = Outage::local(&self.unsupervised, WHAT);
        loop {
            self.next_poll().await;
            let is_unused = !Stamp::now().await.has_tarball() && !self.registry.has_relay_users();
            let result =
                if is_unused { self.stop().await } else { self.start_unless_running().await };
            match result {
                Ok(()) => outage.end(),
                Err(error) => outage.show(&error_chain(&*error)),
            }
        }
    }

    async fn watch_health(&self) {
        let (mut outage, mut failing_since) = (Outage::local(&self.unhealthy, WHAT), None);
        loop {
            if !*self.is_wanted.borrow() {
                outage.end();
            }
            self.next_poll().await;
            let began = Instant::now();
            let fault = match timeout(HEALTH_GRACE, health::check(&self.docker)).await {
                // Docker has conditions of its own.
                Ok(Ok(()) | Err(RelayHealthError::Docker(_))) => None,
                Ok(Err(error)) => Some(error_chain(&error)),
                Err(_) => Some(format!("it has not answered within {HEALTH_GRACE:?}")),
            };
            match fault {
                Some(fault) if failing_since.get_or_insert(began).elapsed() >= HEALTH_GRACE => {
                    outage.show(&fault)
                }
                Some(_) => {}
                None => {
                    failing_since = None;
                    outage.end();
                    sleep(HEALTH_INTERVAL).await;
                }
            }
        }
    }

    /// `ecsd relay` replaces its container when it sees that another image has been loaded.
    async fn watch_tarball(&self) {
        let (mut seen, mut examined) = (Stamp::now().await, None);
        loop {
            self.next_poll().await;
            let stamp = Stamp::now().await;
            let is_settled = std::mem::replace(&mut seen, stamp) == stamp;
            if is_settled && stamp.has_tarball() && examined != Some(stamp) {
                match image::ensure(&self.docker).await {
                    Err(ImageError::DockerUnavailable(_)) => continue,
                    Err(error) => {
                        tracing::warn!(
                            "Cannot update the Service Connect relay: {}",
                            error_chain(&error)
                        )
                    }
                    Ok(_) => {}
                }
                examined = Some(stamp);
            }
        }
    }

    async fn next_poll(&self) {
        let _ = self.is_wanted.subscribe().wait_for(|&is_wanted| is_wanted).await;
        sleep(POLL_INTERVAL).await;
    }

    async fn start_unless_running(&self) -> Result<(), FeatureError> {
        let _unit = self.unit.lock().await;
        self.request_start();
        // A fast path: this runs twice a second, and a running relay has already read its plan.
        if self.systemd.active_state(UNIT).await? == "active" {
            return Ok(());
        }
        if Plan::read().is_none() {
            let identity = self.registry.require_identity()?;
            PLAN.write(&self.plan(&identity).await?);
        }
        if !self.systemd.is_down(UNIT).await? {
            return Ok(());
        }
        let jobs = self.systemd.jobs().await?;
        if !jobs.has(UNIT) && !jobs.is_shutting_down() {
            self.systemd.keep_running(&SERVICE).await?;
            tracing::info!("Started {UNIT}");
        }
        Ok(())
    }

    async fn stop(&self) -> Result<(), FeatureError> {
        let _unit = self.unit.lock().await;
        self.systemd.discard(&SERVICE).await?;
        PLAN.remove();
        self.is_wanted.send_replace(false);
        tracing::info!("Stopped {UNIT}: its tarball is gone, and no task uses it");
        Ok(())
    }

    /// Fails if ECS does not respond, since a wrongly guessed endpoint would be used until the next boot.
    async fn plan(
        &self,
        Identity { cluster, instance_arn, placement, .. }: &Identity,
    ) -> Result<Plan, AwsError> {
        let discovered = self.ecs.discover(cluster, instance_arn).await?.service_connect;
        let region = placement.region.clone();
        Ok(Plan {
            docker: self.docker_host.clone(),
            endpoint: discovered.unwrap_or_else(|| format!("https://ecs-sc.{region}.api.aws")),
            instance_arn: instance_arn.clone(),
            region,
        })
    }
}

fn is_outage(error: &(dyn Error + 'static)) -> bool {
    if let Some(RelayHealthError::Docker(error)) = error.downcast_ref() {
        return error.is_outage() || matches!(error, DockerError::Timeout(_));
    }
    error.downcast_ref().is_some_and(BusError::is_outage) || error.source().is_some_and(is_outage)
}

/// Clears the condition when dropped, so also when the waiting task is cancelled.
struct ClearOnDrop<'a>(&'a ConditionHandle);

impl Drop for ClearOnDrop<'_> {
    fn drop(&mut self) {
        self.0.clear();
    }
}
