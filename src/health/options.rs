//! The optional host features that are in effect, for `ecsd status` and the metrics.

use serde::{Deserialize, Serialize};

use crate::domain::config::{Config, HealingMode};

/// Part of the JSON of `ecsd status`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostOptions {
    pub prepull_images: Vec<String>,
    pub task_cap: TaskCap,
    /// For each file.
    pub json_file_max_bytes: Option<u64>,
    pub blocks_bridge_imds: bool,
    pub self_healing: Option<HealingMode>,
}

/// What all tasks together may use. `None` is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskCap {
    pub memory_mib: Option<u64>,
    pub cpu_units: Option<u64>,
}

impl HostOptions {
    pub fn new(config: &Config, task_cap: TaskCap) -> Self {
        Self {
            prepull_images: config.prepull.images.clone(),
            task_cap,
            json_file_max_bytes: config.features.json_file_limit.map(|it| it.bytes_per_file),
            blocks_bridge_imds: config.host.firewall.block_bridge_imds,
            self_healing: config.self_healing.map(|it| it.mode),
        }
    }
}
