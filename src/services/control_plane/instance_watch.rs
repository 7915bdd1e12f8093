//! Following the instance's status and attributes, which operators change through ECS's API. ECS does not
//! notify the agent of that.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::domain::identity::{Attributes, Identity};
use crate::domain::task::TaskArn;
use crate::domain::util::{error_chain, jittered};
use crate::health::{HealthReceiver, InstanceStatus, InstanceStatusHandle};
use crate::platform::aws::Ecs;
use crate::state::TaskRegistry;

/// Each denied call is an error in CloudTrail.
const DELAY_AFTER_DENIAL: Duration = Duration::from_hours(1);
/// The operator's own calls count against the same rate limit.
const DELAY_AFTER_THROTTLING: Duration = Duration::from_mins(10);
/// ECS's API is eventually consistent, so a query could contradict a change that was just made.
const CONSISTENCY_DELAY: Duration = Duration::from_secs(3);
/// A task that ECS placed before a drain has arrived within this time.
const PLACEMENT_DELAY: SignedDuration = SignedDuration::from_secs(30);

pub struct InstanceWatch {
    pub ecs: Ecs,
    pub identity: Identity,
    pub interval: Duration,
    pub status: InstanceStatusHandle,
    pub attributes: watch::Sender<Option<Attributes>>,
    pub registry: TaskRegistry,
    pub health: HealthReceiver,
}

impl InstanceWatch {
    pub async fn run(self) {
        tokio::join!(self.poll(), self.forget_drain_once_tasks_arrive());
    }

    async fn poll(&self) {
        let (mut delay, mut was_denied) = (self.interval, false);
        loop {
            sleep(jittered(delay * 9 / 10, delay / 10)).await;
            // During an outage, a call would only add to the load.
            self.health.until(|health| health.is_connected()).await;
            let is_fresh = |status: InstanceStatus| {
                Timestamp::now().duration_since(status.at).unsigned_abs() < CONSISTENCY_DELAY
            };
            if self.health.current().instance.is_some_and(is_fresh) {
                sleep(CONSISTENCY_DELAY).await;
            }
            delay = match self.ecs.describe_instance(&self.identity).await {
                Ok(instance) => {
                    self.status.record(&instance, None);
                    self.attributes.send_replace(Some(instance.attributes));
                    self.interval
                }
                Err(error) if error.is_access_denied() => {
                    if !std::mem::replace(&mut was_denied, true) {
                        tracing::info!(
                            "The instance's role lacks ecs:DescribeContainerInstances, so the agent will not \
                             see a drain that is made or undone through ECS's API"
                        );
                    }
                    DELAY_AFTER_DENIAL.max(self.interval)
                }
                Err(error) => {
                    tracing::debug!("Cannot get the instance's status: {}", error_chain(&error));
                    if error.is_overload() {
                        DELAY_AFTER_THROTTLING.max(self.interval)
                    } else {
                        self.interval
                    }
                }
            };
        }
    }

    /// ECS places no task on a draining instance. This works without any permission.
    async fn forget_drain_once_tasks_arrive(&self) {
        let mut changes = self.registry.changes();
        let arns = || -> BTreeSet<TaskArn> {
            self.registry
                .live_tasks()
                .iter()
                .filter(|it| !it.stopping)
                .map(|it| it.spec.arn.clone())
                .collect()
        };
        let drained_at =
            || self.health.current().instance.filter(|it| it.is_draining()).map(|it| it.at);
        loop {
            self.health
                .until(|health| health.instance.as_ref().is_some_and(|it| it.is_draining()))
                .await;
            let known = arns();
            let _ = changes.changed().await;
            let is_old = drained_at()
                .is_some_and(|at| Timestamp::now().duration_since(at) > PLACEMENT_DELAY);
            if is_old && !arns().is_subset(&known) {
                self.status.forget();
            }
        }
    }
}
