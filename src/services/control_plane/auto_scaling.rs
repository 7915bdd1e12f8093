//! EC2 lifecycle events: waiting in a warm pool, and draining on a Spot notice.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::domain::config;
use crate::domain::identity::Identity;
use crate::domain::util::{Backoff, error_chain};
use crate::health::{Cause, ConditionHandle, Heartbeat, InstanceStatusHandle, Outage};
use crate::platform::aws::{Ecs, Imds};
use crate::platform::logging::id;

pub(super) const IN_SERVICE: &str = "InService";

/// An instance that is being warmed is about to be stopped, so it must not be given tasks. Returns whether
/// the instance was in a warm pool.
pub async fn until_in_service(imds: &Imds, starting: &ConditionHandle) -> bool {
    let mut was_in_pool = false;
    let mut outage = Outage::local(starting, "this instance to leave its warm pool");
    loop {
        match imds.target_lifecycle_state().await {
            Ok(Some(state)) if state == IN_SERVICE => {
                outage.end();
                return was_in_pool;
            }
            Ok(Some(state)) => {
                was_in_pool = true;
                outage.show_cause(Cause::WarmPool, &format!("its target state is {state}"))
            }
            Ok(None) => {
                outage.show_cause(Cause::WarmPool, "Auto Scaling has not given it a target state")
            }
            Err(error) => outage.show_cause(Cause::WarmPool, &error_chain(&error)),
        }
        outage.wait().await;
    }
}

/// Sets the instance DRAINING at the first notice that the operator has opted into.
pub async fn drain_on_notice(
    config: config::Boot,
    imds: Arc<Imds>,
    ecs: Ecs,
    identity: Identity,
    drain_pending: ConditionHandle,
    status: InstanceStatusHandle,
    mut heartbeat: Heartbeat,
) {
    if !config.drain_on_interruption && !config.drain_on_rebalance {
        return;
    }
    let notice = loop {
        if let Some(notice) = heartbeat.during(notice(&config, &imds)).await {
            break notice;
        }
        heartbeat.during(sleep(Duration::from_secs(1))).await;
    };
    tracing::warn!(message_id = id::DRAINING, "Draining this instance: {notice}");
    // Only two minutes may be left, so the pauses stay short.
    let backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4), 2.0);
    let outage = Outage::new(&drain_pending, "ECS to drain this instance", backoff);
    let instance = heartbeat.during(outage.retry(|| ecs.drain(&identity))).await;
    status.record(&instance, Some(&notice));
}

async fn notice(config: &config::Boot, imds: &Imds) -> Option<String> {
    if config.drain_on_interruption
        && let Some(notice) = imds.spot_interruption().await
    {
        return Some(notice);
    }
    let is_at_risk = config.drain_on_rebalance && imds.recommends_rebalance().await;
    is_at_risk.then(|| "EC2 recommends a rebalance".to_owned())
}
