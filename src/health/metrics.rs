//! Counters for Prometheus. Nothing reads them as state: gauges are computed from the state at each scrape.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use strum::IntoEnumIterator;

use crate::domain::task::{Event, EventKind, StopCode, Task};

/// Clones share their values.
#[derive(Clone, Default)]
pub struct Metrics {
    pub tasks: TaskMetrics,
    pub features: FeatureMetrics,
    pub throttled_requests: Counter,
    pub shed_connections: Counter,
}

/// A counter for each value of one Prometheus label.
#[derive(Clone)]
pub struct Outcomes {
    label: &'static str,
    pub counters: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Outcomes {
    fn new(label: &'static str, values: impl IntoIterator<Item = &'static str>) -> Self {
        let counters = Family::default();
        // Prometheus does not see the increase with which a series appears.
        values.into_iter().for_each(|value| drop(counters.get_or_create(&[(label, value)])));
        Self { label, counters }
    }

    pub fn count(&self, value: &'static str) {
        self.counters.get_or_create(&[(self.label, value)]).inc();
    }
}

/// The metrics of the features that a label or a setting enables.
#[derive(Clone)]
pub struct FeatureMetrics {
    pub stop_delays: Outcomes,
    pub pre_stop_commands: Outcomes,
    pub secret_refreshes: Outcomes,
    /// By task id, for the tasks that have a disk limit.
    pub task_disk_bytes: Family<[(&'static str, String); 1], Gauge>,
    pub prepulls: Outcomes,
    pub self_healing: Outcomes,
}

impl Default for FeatureMetrics {
    fn default() -> Self {
        Self {
            stop_delays: Outcomes::new("outcome", ["elapsed", "cut-short"]),
            pre_stop_commands: Outcomes::new("outcome", ["succeeded", "failed", "timed-out"]),
            secret_refreshes: Outcomes::new("outcome", ["unchanged", "changed", "failed"]),
            task_disk_bytes: Family::default(),
            prepulls: Outcomes::new("outcome", ["succeeded", "failed"]),
            self_healing: Outcomes::new("action", ["report", "drain", "set-unhealthy", "undo"]),
        }
    }
}

/// What the engine counts.
#[derive(Clone)]
pub struct TaskMetrics {
    pub start_seconds: Histogram,
    pub pull_seconds: Histogram,
    pub pull_failures: Counter,
    pub stops: Outcomes,
    pub oom_kills: Counter,
    pub restarts: Counter,
}

impl Default for TaskMetrics {
    fn default() -> Self {
        // From a cached image on a quiet host to a pull of eight minutes.
        let seconds = || Histogram::new(exponential_buckets(0.25, 2.0, 12));
        Self {
            start_seconds: seconds(),
            pull_seconds: seconds(),
            pull_failures: Counter::default(),
            stops: Outcomes::new("cause", StopCode::iter().map(StopCode::name)),
            oom_kills: Counter::default(),
            restarts: Counter::default(),
        }
    }
}

impl TaskMetrics {
    pub fn count(&self, task: &Task, event: &Event) {
        let cause = task.stop_code.unwrap_or(StopCode::Unknown).name();
        match event.kind {
            EventKind::Stopped => self.stops.count(cause),
            EventKind::OutOfMemory => _ = self.oom_kills.inc(),
            EventKind::Restart => _ = self.restarts.inc(),
            EventKind::Detail | EventKind::Progress | EventKind::Warning | EventKind::Running => {}
        }
    }
}
