//! Installing the host's firewall rules, and restoring them when they are removed.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use crate::domain::config;
use crate::domain::util::{Backoff, error_chain};
use crate::health::{ConditionHandle, Heartbeat, Outage};
use crate::platform::logging::id;
use crate::platform::net::bridge_guard::BridgeGuard;
use crate::platform::net::nftables::Watch;
use crate::platform::net::{NetError, firewall};
use crate::platform::timer::next_tick;
use crate::state::{Latch, LatchReceiver, TaskRegistry};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Docker deletes rules whenever a container with a published port stops.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Replies to a new container are blocked until the bridge guard knows it, so the first retries are quick.
const GUARD_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), CHECK_INTERVAL, 2.0);

/// Sets the rules and keeps them in place, since a reload of the host's firewall flushes them.
pub struct FirewallSupervisor {
    pub config: config::Firewall,
    pub registry: TaskRegistry,
    pub incomplete: ConditionHandle,
    pub guard_missing: ConditionHandle,
    /// Set after the first attempt, whether or not that succeeded.
    pub ready: Latch,
}

impl FirewallSupervisor {
    /// The two loops are separate because iptables can wait long for its lock.
    pub async fn run(self, mut heartbeat: Heartbeat) {
        let guard_was_tried = Latch::default();
        let both = async {
            tokio::join!(
                keep_bridge_guard(&self, &guard_was_tried),
                keep_iptables(&self, guard_was_tried.subscribe())
            )
        };
        heartbeat.during(both).await;
    }
}

async fn keep_iptables(supervisor: &FirewallSupervisor, guard_was_tried: LatchReceiver) {
    let mut outage = Outage::local(&supervisor.incomplete, "the firewall");
    let deletions = Watch::open().await.ok();
    // The generation of the rules that was last found to be complete.
    let mut complete = None;
    loop {
        let was_tried = supervisor.ready.is_set();
        let current = if was_tried { firewall::generation().await } else { None };
        let check_rules = current.is_none() || current != complete;
        let result = firewall::ensure(supervisor.config, check_rules).await;
        complete = current.filter(|_| matches!(result, Ok(0)));
        match result {
            Ok(missing) => {
                outage.end();
                if missing > 0 && was_tried {
                    tracing::warn!(
                        message_id = id::FIREWALL_RESTORED,
                        "Restored {missing} firewall rules that had been removed"
                    );
                }
            }
            Err(error) => outage.show(&error_chain(&error)),
        }
        guard_was_tried.wait().await;
        supervisor.ready.set();

        let (earliest, due) = (Instant::now() + MIN_CHECK_INTERVAL, next_tick(CHECK_INTERVAL));
        match &deletions {
            Some(watch) => _ = timeout_at(due.deadline(), watch.until_ip_rules_are_deleted()).await,
            None => due.await,
        }
        sleep_until(earliest).await;
    }
}

async fn keep_bridge_guard(supervisor: &FirewallSupervisor, was_tried: &Latch) {
    let what = "the bridge guard (nftables table `bridge ecsd`)";
    let mut outage = Outage::new(&supervisor.guard_missing, what, GUARD_BACKOFF);
    loop {
        let Err(error) = guard_bridges(&supervisor.registry, &mut outage, was_tried).await;
        was_tried.set();
        outage.failed(&error).await;
    }
}

async fn guard_bridges(
    registry: &TaskRegistry,
    outage: &mut Outage,
    was_tried: &Latch,
) -> Result<Infallible, NetError> {
    let (mut guard, mut last_address) = (BridgeGuard::open().await?, None);
    loop {
        guard.update().await?;
        was_tried.set();
        outage.end();
        outage.backoff = GUARD_BACKOFF;
        tokio::select! {
            () = guard.until_change() => {}
            address = until_other_bridge_address(registry, last_address) => {
                guard.include_bridge_of(*last_address.insert(address)).await;
            }
        }
    }
}

/// Waits until no running container has the address `known`, and returns another one on Docker's bridge.
async fn until_other_bridge_address(registry: &TaskRegistry, known: Option<Ipv4Addr>) -> Ipv4Addr {
    let mut changes = registry.changes();
    loop {
        let tasks = registry.live_tasks();
        let containers = tasks.iter().flat_map(|task| &task.containers);
        let running = containers.filter(|container| container.running_since().is_some());
        let networks = running.flat_map(|it| &it.observed).flat_map(|seen| &seen.networks);
        let addresses: Vec<Ipv4Addr> = networks
            .filter(|on| on.mode == "bridge")
            .filter_map(|on| on.ipv4.parse().ok())
            .collect();
        match addresses.first() {
            Some(&other) if !known.is_some_and(|known| addresses.contains(&known)) => return other,
            _ => _ = changes.changed().await,
        }
    }
}
