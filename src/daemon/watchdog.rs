//! Notifying systemd's watchdog, but only while every long-running loop makes progress.

use std::time::Duration;

use tokio::time::timeout;

use crate::health::{Condition, HealthReceiver, Heartbeats};
use crate::platform::logging::id;
use crate::platform::systemd::notify;
use crate::platform::timer::next_tick;
use crate::state::store::Store;

const NOTIFY_INTERVAL: Duration = Duration::from_secs(2);

/// A stalled disk does not count as a hang: a restart would not fix it, and would interrupt the
/// credentials endpoint.
pub async fn run(heartbeats: Heartbeats, health: HealthReceiver, store: Store) {
    let Some(watchdog_timeout) = notify::watchdog_timeout() else { return };
    let interval = NOTIFY_INTERVAL.min(watchdog_timeout / 4);
    let (mut ping, mut was_stalled) = (Box::pin(store.ping()), false);
    loop {
        let has_answered = timeout(interval, &mut ping).await.is_ok();
        let is_store_stuck = !has_answered
            && !store.is_waiting_for_disk()
            && !health.has(Condition::StateDiskUnwritable);
        let stalled = heartbeats.stalled().or(is_store_stuck.then_some("the state file's thread"));
        match stalled {
            None => notify::watchdog(),
            Some(_) if was_stalled => {}
            Some(name) => tracing::error!(
                message_id = id::STUCK,
                "Not notifying systemd's watchdog, because {name} is stuck"
            ),
        }
        was_stalled = stalled.is_some();
        if has_answered {
            next_tick(interval).await;
            ping = Box::pin(store.ping());
        }
    }
}
