//! Self-healing: watches for local faults and scheduled maintenance, and carries out what
//! [`Healing`] decides.

mod store;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

pub use self::store::HealingStore;
use super::auto_scaling::IN_SERVICE;
use crate::domain::config::{self, HealingMode};
use crate::domain::identity::Identity;
use crate::domain::self_healing::{Action, Healing, HealingStage, Inputs, Maintenance};
use crate::domain::util::{Backoff, error_chain};
use crate::health::{
    Condition, ConditionHandle, HealthReceiver, HostHealth, InstanceStatusHandle, Outcomes,
};
use crate::platform::aws::{Aws, AwsError, Ecs, Imds, ImdsError};
use crate::platform::logging::id;
use crate::state::TaskRegistry;

const DOCKER_FAULTS: [Condition; 2] = [Condition::DockerUnresponsive, Condition::DockerUnreachable];
/// A full disk is left out, since one bad deployment can fill those of a whole fleet.
const OTHER_FAULTS: [Condition; 3] =
    [Condition::DockerDiskUnwritable, Condition::StateDiskUnwritable, Condition::GpuFailed];
/// Every condition shows within this time of the agent's start.
const DETECTION_TIME: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_secs(1);
const MAX_MAINTENANCE_POLL_INTERVAL: Duration = Duration::from_mins(1);
const RETRY_BACKOFF: Backoff = Backoff::new(TICK, Duration::from_mins(2), 2.0);

#[derive(Debug, thiserror::Error)]
enum ActionError {
    #[error("cannot drain this instance")]
    Drain(#[source] AwsError),
    #[error("need not drain this instance, since somebody else has: {0}")]
    AlreadyDraining(String),
    #[error("cannot set this instance to ACTIVE again")]
    Undo(#[source] AwsError),
    #[error("cannot tell whether Auto Scaling is removing this instance")]
    Lifecycle(#[from] ImdsError),
    #[error("cannot set this instance unhealthy in Auto Scaling")]
    SetUnhealthy(#[source] AwsError),
    #[error("cannot set this host unhealthy in Auto Scaling, since it is not an EC2 instance")]
    NotOnEc2,
}

/// `None` until IMDS has answered.
type KnownMaintenance = Option<Option<Maintenance>>;

pub struct SelfHealer {
    pub config: config::SelfHealing,
    /// Otherwise an outage of the network would look like a fault of Docker.
    pub is_docker_local: bool,
    pub aws: Aws,
    pub ecs: Ecs,
    pub imds: Option<Arc<Imds>>,
    pub registry: TaskRegistry,
    pub health: HealthReceiver,
    pub instance_status: InstanceStatusHandle,
    pub condition: ConditionHandle,
    pub actions: Outcomes,
    pub store: HealingStore,
}

impl SelfHealer {
    /// Needs only a saved registration, since start-up may be waiting for the very Docker that has hung.
    pub async fn run(self) {
        let _ = self.registry.changes().wait_for(|()| self.registry.identity().is_some()).await;
        let Some(identity) = self.registry.identity() else { return };
        let maintenance = watch::Sender::new(None);
        tokio::join!(
            self.store.keep_writing_to_disk(),
            self.watch_maintenance(&maintenance),
            self.heal(&identity, &maintenance),
        );
    }

    /// While IMDS fails, its last answer stands.
    async fn watch_maintenance(&self, known: &watch::Sender<KnownMaintenance>) {
        let Some(imds) = self.imds.as_ref().filter(|_| !self.config.maintenance_lead.is_zero())
        else {
            return drop(known.send_replace(Some(None)));
        };
        loop {
            match imds.next_maintenance().await {
                Ok(next) => _ = known.send_replace(Some(next)),
                Err(error) => tracing::debug!("{}", error_chain(&error)),
            }
            sleep(self.config.after.min(MAX_MAINTENANCE_POLL_INTERVAL)).await;
        }
    }

    async fn heal(&self, identity: &Identity, maintenance: &watch::Sender<KnownMaintenance>) {
        let mut healing = self.store.load(&identity.instance_arn).await;
        let (started, mut changes, mut saved) = (Instant::now(), self.health.clone(), None);
        let (mut backoff, mut failure) = (RETRY_BACKOFF, None::<(String, Instant)>);
        loop {
            let known = maintenance.borrow().clone();
            let inputs = self.inputs(&healing.stage, known, started.elapsed());
            let action = healing.next_action(&self.config, &inputs, Timestamp::now());
            let may_retry = failure.as_ref().is_none_or(|(_, at)| *at <= Instant::now());
            let result = match action.filter(|_| !self.health.has(Condition::ShuttingDown)) {
                Some(action) if may_retry => {
                    Some(self.perform(identity, &mut healing, action).await)
                }
                Some(_) => None,
                None => Some(Ok(healing.stage.clone())),
            };
            match result {
                Some(Ok(stage)) => (healing.stage, backoff, failure) = (stage, RETRY_BACKOFF, None),
                Some(Err(error)) => {
                    failure = Some((error_chain(&error), Instant::now() + backoff.next_delay()))
                }
                None => {}
            }
            if saved.replace(healing.clone()).as_ref() != Some(&healing) {
                self.store.save(&identity.instance_arn, &healing);
            }
            let message = failure.as_ref().map(|(error, _)| error.clone());
            let message = message.or_else(|| self.describe(&healing, &inputs));
            self.condition.show(message.map(|text| format!("Self-healing {text}")));
            let _ = timeout(TICK, changes.changed()).await;
        }
    }

    fn inputs(&self, stage: &HealingStage, known: KnownMaintenance, uptime: Duration) -> Inputs {
        let health = self.health.current();
        let docker_faults = DOCKER_FAULTS.into_iter().filter(|_| self.is_docker_local);
        let mut faults = docker_faults.chain(OTHER_FAULTS);
        let needs_tasks = matches!(stage, HealingStage::Drained { .. });
        Inputs {
            fault: faults.find(|&fault| health.has(fault)).map(Condition::name),
            is_detection_complete: uptime >= DETECTION_TIME,
            // Until IMDS has answered, maintenance may be scheduled, so the host does not count as healthy.
            is_healthy: health.is_healthy() && known.is_some(),
            maintenance: known.flatten(),
            has_live_tasks: needs_tasks && self.registry.has_live_tasks(),
            is_overridden: is_overridden(stage, &health),
        }
    }

    fn describe(&self, healing: &Healing, inputs: &Inputs) -> Option<String> {
        Some(match &healing.stage {
            HealingStage::Watching => {
                let (at, reason) = healing.drain_time(&self.config, inputs)?;
                let verb = if self.config.mode == HealingMode::Report { "would" } else { "will" };
                format!("{verb} drain this instance at {at:.0}: {reason}")
            }
            HealingStage::Reported { reason } => {
                format!("would have drained this instance, but only reports: {reason}")
            }
            HealingStage::Drained { reason, can_undo: true, .. } => {
                format!("has drained this instance: {reason}")
            }
            HealingStage::Drained { reason, .. } => format!(
                "has drained this instance: {reason}. It will not undo that, since the instance's role \
                 lacks ecs:DescribeContainerInstances"
            ),
            HealingStage::SetUnhealthy { reason } => {
                format!("has told Auto Scaling that this instance is unhealthy: {reason}")
            }
            HealingStage::LeftAlone => {
                let (_, reason) = healing.drain_time(&self.config, inputs)?;
                format!("leaves the instance's status as somebody else has set it: {reason}")
            }
        })
    }

    /// Returns the next stage.
    async fn perform(
        &self,
        identity: &Identity,
        healing: &mut Healing,
        action: Action,
    ) -> Result<HealingStage, ActionError> {
        match action {
            Action::Report(reason) => {
                self.actions.count("report");
                Ok(HealingStage::Reported { reason })
            }
            Action::Drain(reason) => self.drain(identity, healing, reason).await,
            Action::SetUnhealthy(reason) => {
                let id =
                    identity.placement.ec2_instance_id.as_ref().ok_or(ActionError::NotOnEc2)?;
                self.aws.set_instance_unhealthy(id).await.map_err(ActionError::SetUnhealthy)?;
                self.actions.count("set-unhealthy");
                Ok(HealingStage::SetUnhealthy { reason })
            }
            Action::Undo => self.undo(identity).await,
        }
    }

    async fn drain(
        &self,
        identity: &Identity,
        healing: &mut Healing,
        reason: String,
    ) -> Result<HealingStage, ActionError> {
        let can_undo = match self.ecs.describe_instance(identity).await {
            Ok(instance) => {
                self.instance_status.record(&instance, None);
                true
            }
            Err(error) if error.is_access_denied() => false,
            Err(error) => return Err(ActionError::Drain(error)),
        };
        let HostHealth { instance, drain_reason, .. } = self.health.current();
        if !instance.is_some_and(|it| it.is_draining()) {
            healing.drain_requested_at = Some(Timestamp::now());
            self.store.save(&identity.instance_arn, healing);
        } else if drain_reason.is_some() || !healing.has_just_requested_drain(Timestamp::now()) {
            return Err(ActionError::AlreadyDraining(reason));
        }
        let result = self.ecs.drain(identity).await;
        // Only without a reply, or after an error of the server, is the outcome unknown.
        if !result.as_ref().is_err_and(AwsError::is_transient) {
            healing.drain_requested_at = None;
        }
        let instance = result.map_err(ActionError::Drain)?;
        tracing::warn!(message_id = id::DRAINING, "Draining this instance: {reason}");
        self.instance_status.record(&instance, Some(&reason));
        self.actions.count("drain");
        Ok(HealingStage::Drained { at: instance.asked_at, reason, can_undo })
    }

    async fn undo(&self, identity: &Identity) -> Result<HealingStage, ActionError> {
        // ECS drains an instance that is being removed, and the agent is not told if it was draining already.
        if let Some(imds) = &self.imds
            && (imds.target_lifecycle_state().await?.is_some_and(|state| state != IN_SERVICE)
                || imds.spot_interruption().await.is_some())
        {
            return Ok(HealingStage::LeftAlone);
        }
        let instance = self.ecs.activate(identity).await.map_err(ActionError::Undo)?;
        tracing::info!("Set this instance to ACTIVE: it has recovered");
        self.instance_status.record(&instance, None);
        self.actions.count("undo");
        Ok(HealingStage::Watching)
    }
}

fn is_overridden(stage: &HealingStage, health: &HostHealth) -> bool {
    let HealingStage::Drained { at, reason, .. } = stage else {
        return health.instance.as_ref().is_some_and(|it| !it.is_draining());
    };
    health.instance.as_ref().is_some_and(|it| !it.is_draining() && it.at > *at)
        || health.drain_reason.as_ref().is_some_and(|latest| latest != reason)
}
