//! The series about the agent and its host.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;
use tokio::sync::{SetOnce, watch};

use crate::domain::task::{AvailableResources, HealthStatus, ResourceAmount};
use crate::domain::util::version;
use crate::features::relay;
use crate::health::{Condition, HealthReceiver, HostOptions, Metrics};
use crate::platform::logging::{DROPPED_LINES, SUPPRESSED_LINES};
use crate::services::http::Lookups;

type Labelled<M> = Family<[(&'static str, String); 1], M>;

pub struct AgentMetrics {
    pub metrics: Metrics,
    pub options: Arc<SetOnce<HostOptions>>,
    pub health: HealthReceiver,
    pub lookups: Lookups,
    pub unreported_changes: watch::Receiver<usize>,
    pub available_resources: watch::Receiver<Option<AvailableResources>>,
}

impl AgentMetrics {
    pub(super) fn register(&self, registry: &mut Registry) {
        let build = [
            ("version", env!("CARGO_PKG_VERSION")),
            ("compatible_with", version::COMPATIBLE_WITH),
            ("commit", version::COMMIT.unwrap_or_default()),
        ];
        registry.register("build", "The agent's release", Info::new(build));
        self.register_health(registry);
        self.register_resources(registry);
        self.register_tasks(registry);
        self.register_labels(registry);
        self.register_host_options(registry);

        let depth = ConstGauge::new(*self.unreported_changes.borrow() as i64);
        registry.register("outbox_depth", "State changes not yet delivered to ECS", depth);
        let help = "Restarts of the Service Connect relay container since boot";
        registry.register("relay_restarts", help, ConstCounter::new(relay::restarts()));
        let help = "Task requests rejected with status 429";
        registry.register("throttled_requests", help, self.metrics.throttled_requests.clone());
        let help = "Connections to the agent that it closed because there were too many";
        registry.register("shed_connections", help, self.metrics.shed_connections.clone());
        let lost = [
            ("stalled", DROPPED_LINES.load(Relaxed)),
            ("rate-limit", SUPPRESSED_LINES.load(Relaxed)),
        ];
        registry.register(
            "log_lines_dropped",
            "Log entries that were not written",
            counters("reason", lost),
        );
    }

    fn register_health(&self, registry: &mut Registry) {
        let health = self.health.current();
        let is_healthy = ConstGauge::new(i64::from(health.is_healthy()));
        registry.register("healthy", "Whether the host can take and run tasks", is_healthy);
        let conditions = Condition::iter().map(|it| (it.name(), health.has(it).into()));
        registry.register(
            "condition",
            "Whether a host condition holds",
            gauges("condition", conditions),
        );

        let links = [("acs", health.acs), ("tcs", health.tcs)];
        let connected = gauges("link", links.map(|(name, link)| (name, link.connected.into())));
        registry.register("connected", "Whether a websocket to ECS is open", connected);
        let connections = counters("link", links.map(|(name, link)| (name, link.connections)));
        registry.register("connections", "Websockets opened to ECS", connections);

        let status =
            gauges("status", health.instance.iter().map(|it| (&*it.status, it.at.as_second())));
        let help = "When ECS last gave the instance's status, and what that was";
        registry.register("instance_status_timestamp_seconds", help, status);

        let expiries = [
            ("instance", self.lookups.ecs.get().and_then(|ecs| ecs.credentials_expiry())),
            ("task", self.lookups.credential_store.first_expiry()),
        ];
        let expiries = expiries.into_iter().filter_map(|(role, at)| Some((role, at?.as_second())));
        let help = "When the instance's credentials expire, and the earliest of any task's";
        registry.register("credentials_expiry_timestamp_seconds", help, gauges("role", expiries));
    }

    fn register_resources(&self, registry: &mut Registry) {
        let Some(AvailableResources { cpu_units, memory_mib, gpus }) =
            *self.available_resources.borrow()
        else {
            return;
        };
        for (name, ResourceAmount { free, total }, unit) in
            [("cpu_units", cpu_units, 1), ("memory_bytes", memory_mib, 1 << 20), ("gpus", gpus, 1)]
        {
            let gauge = |amount| ConstGauge::new(amount as i64 * unit);
            registry.register(
                format!("free_{name}"),
                "The amount that no task has reserved",
                gauge(free),
            );
            registry.register(
                format!("registered_{name}"),
                "The amount offered to ECS",
                gauge(total),
            );
        }
    }

    fn register_tasks(&self, registry: &mut Registry) {
        let (tasks, metrics) = (&self.lookups.registry, self.metrics.tasks.clone());
        let stages =
            tasks.count_by_stage().into_iter().map(|(stage, count)| (stage.name(), count as i64));
        registry.register("tasks", "Tasks on this host", gauges("state", stages));
        let tasks = tasks.live_tasks();
        let running = tasks
            .iter()
            .flat_map(|task| &task.containers)
            .filter(|it| it.running_since().is_some());
        let unhealthy =
            running.filter(|it| it.health().is_some_and(|it| it.status == HealthStatus::Unhealthy));
        let help = "Running containers that fail their health check";
        registry.register("unhealthy_containers", help, ConstGauge::new(unhealthy.count() as i64));

        let help = "Time from accepting a task until it is RUNNING";
        registry.register("task_start_seconds", help, metrics.start_seconds);
        registry.register("task_stops", "Tasks that have stopped", metrics.stops.counters);
        registry.register("oom_kills", "OOM kills in tasks' containers", metrics.oom_kills);
        registry.register(
            "restarts",
            "Containers restarted by their restart policy",
            metrics.restarts,
        );
        registry.register(
            "image_pull_seconds",
            "Duration of successful pulls",
            metrics.pull_seconds,
        );
        registry.register(
            "image_pull_failures",
            "Pulls that failed after all retries",
            metrics.pull_failures,
        );
    }
}

pub(super) fn gauges<'a>(
    label: &'static str,
    values: impl IntoIterator<Item = (&'a str, i64)>,
) -> Labelled<Gauge> {
    let family = Labelled::<Gauge>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name.to_owned())]).set(value);
    }
    family
}

fn counters(label: &'static str, values: [(&str, u64); 2]) -> Labelled<Counter> {
    let family = Labelled::<Counter>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name.to_owned())]).inc_by(value);
    }
    family
}
