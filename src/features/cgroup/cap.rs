//! Caps the tasks' parent cgroup at what the host offers ECS, so that tasks cannot use what is reserved.

use std::time::Duration;

use async_trait::async_trait;
use tokio::fs;
use tokio::time::sleep;

use super::{CgroupError, Layout, PARENT_SLICE, TaskCgroups, quota_per_second};
use crate::domain::util::error_chain;
use crate::features::{Feature, FeatureContext, FeatureError};
use crate::health::{Condition, ConditionHandle, TaskCap};
use crate::platform::linux::machine;
use crate::platform::linux::run_files::RunFile;

/// The cap that the agent has set since boot. A limit that the operator has set is never removed.
const APPLIED: RunFile = RunFile("task-cap");
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// The kernel's default, in microseconds.
const CPU_PERIOD: u64 = 100_000;

pub struct ParentCap {
    cgroups: TaskCgroups,
    pub cap: TaskCap,
    not_enforced: ConditionHandle,
}

impl ParentCap {
    pub fn new(host: &FeatureContext, cgroups: TaskCgroups) -> Self {
        let config = host.config;
        let limit = |reserved: u32, offered: u64| {
            (config.cgroups.enforces_reserved && reserved > 0 && offered > 0).then_some(offered)
        };
        let cap = TaskCap {
            memory_mib: limit(
                config.instance.reserved_memory_mib,
                machine::offered_memory_mib(config),
            ),
            cpu_units: limit(
                config.instance.reserved_cpu_units,
                machine::offered_cpu_units(config),
            ),
        };
        Self { cgroups, cap, not_enforced: host.conditions.handle(Condition::ReservedNotEnforced) }
    }

    async fn apply(&self) -> Result<(), FeatureError> {
        let (TaskCap { memory_mib, cpu_units }, old) =
            (self.cap, APPLIED.read::<TaskCap>().unwrap_or_default());
        if self.cap == old {
            return Ok(());
        }
        if cpu_units != old.cpu_units {
            self.set_cpu_limit(cpu_units).await?;
            APPLIED.write(&TaskCap { cpu_units, ..old });
        }
        if memory_mib != old.memory_mib {
            // The kernel would kill running tasks to get below the new limit. The 10% margin is
            // for kernel memory, which `unreclaimable_bytes` leaves out.
            let used_mib = self.unreclaimable_bytes().await >> 20;
            if let Some(cap) = memory_mib.filter(|&cap| used_mib >= cap * 9 / 10) {
                return Err(
                    format!("they already use {used_mib} of the {cap} MiB of memory").into()
                );
            }
            self.set_memory_limit(memory_mib.map(|mib| mib << 20)).await?;
            APPLIED.write(&self.cap);
        }
        Ok(())
    }

    async fn set_memory_limit(&self, bytes: Option<u64>) -> Result<(), FeatureError> {
        match self.cgroups.layout {
            Layout::DirectoryV1 => self.write("memory/ecs/memory.limit_in_bytes", bytes).await,
            layout => self.set_property(layout.memory_property(), bytes).await,
        }
    }

    async fn set_cpu_limit(&self, units: Option<u64>) -> Result<(), FeatureError> {
        // Both round up, since cgroup v1 refuses a task's quota that is above its parent's.
        match self.cgroups.layout {
            Layout::DirectoryV1 => {
                let quota = units.map(|units| (units * CPU_PERIOD).div_ceil(1024).max(1000));
                self.write("cpu/ecs/cpu.cfs_quota_us", quota).await
            }
            Layout::SliceV1 | Layout::SliceV2 => {
                let quota = units.map(|units| quota_per_second(units as f64 / 1024.0));
                self.set_property("CPUQuotaPerSecUSec", quota).await
            }
        }
    }

    async fn write(&self, file: &str, limit: Option<u64>) -> Result<(), FeatureError> {
        let path = self.cgroups.config.root.join(file);
        let written = fs::write(&path, limit.map_or("-1".into(), |it| it.to_string())).await;
        Ok(written.map_err(|source| CgroupError::Write(path, source))?)
    }

    async fn set_property(&self, name: &str, limit: Option<u64>) -> Result<(), FeatureError> {
        Ok(self
            .cgroups
            .systemd
            .limit_slice(PARENT_SLICE, &[(name, limit.unwrap_or(u64::MAX))])
            .await?)
    }

    /// Zero if the cgroup does not exist yet.
    async fn unreclaimable_bytes(&self) -> u64 {
        let (directory, fields) = match self.cgroups.layout {
            Layout::DirectoryV1 => ("memory/ecs".into(), ["total_rss", "total_shmem"]),
            Layout::SliceV1 => (format!("memory/{PARENT_SLICE}"), ["total_rss", "total_shmem"]),
            Layout::SliceV2 => (PARENT_SLICE.into(), ["anon", "shmem"]),
        };
        let path = self.cgroups.config.root.join(directory).join("memory.stat");
        let stat = fs::read_to_string(path).await.unwrap_or_default();
        let lines = stat.lines().filter_map(|line| line.split_once(' '));
        lines
            .filter(|(name, _)| fields.contains(name))
            .filter_map(|(_, it)| it.parse::<u64>().ok())
            .sum()
    }
}

#[async_trait]
impl Feature for ParentCap {
    async fn run(&self) {
        while let Err(error) = self.apply().await {
            let cause = error_chain(&*error);
            self.not_enforced.show(Some(format!("Cannot cap the tasks' resources yet: {cause}")));
            sleep(RETRY_INTERVAL).await;
        }
        self.not_enforced.clear();
    }
}
