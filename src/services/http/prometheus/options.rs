//! The series of the features that a task's label or a host's setting turns on.

use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::agent::{AgentMetrics, gauges};
use crate::domain::task::Label;

impl AgentMetrics {
    pub(super) fn register_labels(&self, registry: &mut Registry) {
        let (tasks, metrics) = (self.lookups.registry.live_tasks(), self.metrics.features.clone());
        let containers_with = |label: Label| {
            let all = tasks.iter().flat_map(|task| task.each_container());
            let running = all.filter(|(_, container)| container.running_since().is_some());
            let labelled =
                running.filter(|(spec, _)| spec.extensions().labels.contains_key(&label));
            (label.name(), labelled.count() as i64)
        };
        let counts = gauges("label", Label::iter().map(containers_with));
        registry.register("labelled_containers", "Running containers that have a label", counts);
        for (name, help, outcomes) in [
            ("stop_delays", "Containers whose stop signal was delayed", metrics.stop_delays),
            ("pre_stop_commands", "Pre-stop commands that have ended", metrics.pre_stop_commands),
            (
                "secret_refreshes",
                "Refreshes of a container's secret files",
                metrics.secret_refreshes,
            ),
        ] {
            registry.register(name, help, outcomes.counters);
        }
        let help = "The disk space of each task that has a disk limit";
        registry.register("task_disk_bytes", help, metrics.task_disk_bytes);
    }

    pub(super) fn register_host_options(&self, registry: &mut Registry) {
        let metrics = self.metrics.features.clone();
        registry.register("prepulls", "Attempts to pre-pull an image", metrics.prepulls.counters);
        let actions = metrics.self_healing.counters;
        registry.register("self_healing_actions", "What self-healing has done", actions);

        let Some(options) = self.options.get() else { return };
        let cap = options.task_cap;
        for (name, help, value) in [
            (
                "task_cap_memory_bytes",
                "The memory that all tasks may use",
                cap.memory_mib.map(|mib| mib << 20),
            ),
            ("task_cap_cpu_units", "The CPU that all tasks may use", cap.cpu_units),
            (
                "json_file_max_bytes",
                "The default size of a json-file log file",
                options.json_file_max_bytes,
            ),
            (
                "bridge_imds_blocked",
                "Whether bridge tasks are kept from IMDS",
                Some(options.blocks_bridge_imds.into()),
            ),
        ] {
            if let Some(value) = value {
                registry.register(name, help, ConstGauge::new(value as i64));
            }
        }
    }
}
