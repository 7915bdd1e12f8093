//! Each long-running loop sends heartbeats. systemd's watchdog is notified only while all of them do.

use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior};

const BEAT_INTERVAL: Duration = Duration::from_secs(2);
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

type LastSeen = Mutex<Instant>;
type Registered = (&'static str, Weak<LastSeen>);

#[derive(Clone)]
pub struct Heartbeats {
    loops: Arc<Mutex<Vec<Registered>>>,
    /// All loops beat at multiples of the interval from this time, and so in one wake-up.
    epoch: Instant,
}

impl Heartbeats {
    pub fn new(epoch: Instant) -> Self {
        Self { loops: Arc::default(), epoch }
    }

    /// The loop is monitored until the returned [`Heartbeat`] is dropped.
    pub fn register(&self, name: &'static str) -> Heartbeat {
        let last_seen = Arc::new(Mutex::new(Instant::now()));
        self.loops.lock().expect("panics abort").push((name, Arc::downgrade(&last_seen)));
        let mut ticks = tokio::time::interval_at(self.epoch, BEAT_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Heartbeat { last_seen, ticks }
    }

    /// The name of a loop whose heartbeat is overdue, if there is one.
    pub fn stalled(&self) -> Option<&'static str> {
        let is_overdue =
            |seen: Arc<LastSeen>| seen.lock().expect("panics abort").elapsed() > STALL_TIMEOUT;
        self.loops
            .lock()
            .expect("panics abort")
            .iter()
            .find(|(_, seen)| seen.upgrade().is_some_and(is_overdue))
            .map(|(name, _)| *name)
    }
}

pub struct Heartbeat {
    last_seen: Arc<LastSeen>,
    ticks: Interval,
}

impl Heartbeat {
    /// Meant as a branch of the loop's `select!`.
    pub async fn beat(&mut self) {
        self.ticks.tick().await;
        *self.last_seen.lock().expect("panics abort") = Instant::now();
    }

    /// Keeps beating during `wait`, which must have its own timeout or be waiting for an outage to end.
    pub async fn during<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let mut wait = pin!(wait);
        loop {
            tokio::select! {
                biased;
                () = self.beat() => {}
                result = &mut wait => return result,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_loop_stuck_in_an_undeclared_wait_is_stalled() {
        let heartbeats = Heartbeats::new(Instant::now());
        let mut heartbeat = heartbeats.register("loop");
        heartbeat.during(sleep(Duration::from_hours(1))).await;
        assert_eq!(heartbeats.stalled(), None);
        sleep(Duration::from_secs(6)).await;
        assert_eq!(heartbeats.stalled(), Some("loop"));
        drop(heartbeat);
        assert_eq!(heartbeats.stalled(), None);
    }
}
