//! The resource usage of every live task, for Prometheus and `ecsd top`.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::cgroup::Cgroup;
use super::sample::Counters;
use super::{Stats, lock};
use crate::domain::task::{HealthStatus, Status, Task};
use crate::platform::linux::blocking;

/// Anyone who can reach the metrics port can cause a reading, so they share one for this long.
const MAX_AGE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Usage {
    pub taken_at: Timestamp,
    pub tasks: Vec<TaskUsage>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TaskUsage {
    pub id: String,
    pub family: String,
    pub revision: String,
    pub service: Option<String>,
    /// From the task's cgroup or, if it has none, the sum of its containers.
    pub totals: Totals,
    pub cpu_limit: Option<f64>,
    /// `None` without a task cgroup.
    pub throttling: Option<Throttling>,
    /// Empty without a task cgroup, or if the kernel does not track pressure.
    pub pressure: Vec<Pressure>,
    pub containers: Vec<ContainerUsage>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ContainerUsage {
    pub name: String,
    /// `None` unless it is running.
    pub totals: Option<Totals>,
    pub restarts: u32,
    /// `None` until its health check has a result, and once it has stopped.
    pub healthy: Option<bool>,
}

/// All but the memory are cumulative.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
    pub memory_limit_bytes: Option<u64>,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Bytes received and sent. `None` on the host's network.
    pub network_bytes: Option<[u64; 2]>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_seconds: f64,
}

/// The time for which some or all of a task's processes were stalled on a resource.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pressure {
    /// `cpu`, `memory` or `io`.
    pub resource: String,
    /// `some` or `full`.
    pub kind: String,
    pub seconds: f64,
}

#[derive(Default)]
pub(super) struct UsageState {
    /// The latest reading, and when it was taken.
    cached: Option<(Arc<Usage>, Instant)>,
    /// By task id.
    tasks: HashMap<String, TaskHistory>,
}

/// What a task's counters need so that they do not fall when a container exits.
#[derive(Default)]
struct TaskHistory {
    /// It is found through a running container.
    cgroup: Option<Cgroup>,
    /// The latest totals of each container that has been read, by its index.
    containers: BTreeMap<usize, Totals>,
}

impl Stats {
    pub async fn usage(&self) -> Arc<Usage> {
        let mut state = self.usage.clone().lock_owned().await;
        if let Some((usage, _)) = state.cached.as_ref().filter(|(_, at)| at.elapsed() < MAX_AGE) {
            return usage.clone();
        }
        let stats = self.clone();
        blocking::run(move || {
            let usage = stats.read_usage(&mut state.tasks);
            state.cached.insert((usage.into(), Instant::now())).0.clone()
        })
        .await
    }

    fn read_usage(&self, histories: &mut HashMap<String, TaskHistory>) -> Usage {
        let mut cgroups = LazyCell::new(|| self.hierarchy.containers());
        let mut read = |task: &Task, history: &mut TaskHistory| {
            let mut read_container = |index| {
                let meter = self.meter(task, index, &mut cgroups)?;
                let mut meter = lock(&meter);
                if history.cgroup.is_none() {
                    history.cgroup = meter.cgroup().task_cgroup(task.spec.arn.id());
                }
                let (counters, memory_bytes) = meter.read().ok()?;
                let totals =
                    Totals::of(&counters, memory_bytes, task.spec.containers[index].memory_mib);
                history.containers.insert(index, totals);
                Some(totals)
            };
            let is_running = |index: usize| task.containers[index].status == Status::Running;
            let containers: Vec<_> = (task.spec.known_to_ecs())
                .map(|index| (index, is_running(index).then(|| read_container(index)).flatten()))
                .collect();
            let usage = TaskUsage::of(task, &containers, history);
            history.cgroup.iter().for_each(Cgroup::close_files);
            usage
        };
        let (mut earlier, mut tasks) = (std::mem::take(histories), Vec::new());
        for task in &self.registry.live_tasks() {
            let id = task.spec.arn.id();
            let mut history = earlier.remove(id).unwrap_or_default();
            tasks.extend(task.has_active_containers().then(|| read(task, &mut history)));
            histories.insert(id.into(), history);
        }
        Usage { taken_at: Timestamp::now(), tasks }
    }
}

impl TaskHistory {
    /// Without the memory, which only running containers use.
    fn sum(&self, task: &Task) -> Totals {
        let (mut sum, mut networks) = (Totals::default(), BTreeMap::<usize, [u64; 2]>::new());
        for (&index, totals) in &self.containers {
            sum.cpu_seconds += totals.cpu_seconds;
            sum.read_bytes += totals.read_bytes;
            sum.written_bytes += totals.written_bytes;
            if let Some([received, sent]) = totals.network_bytes {
                // Containers that share a network each show all of its traffic.
                let owner = task.spec.containers[index].network_of.unwrap_or(index);
                let known = networks.entry(owner).or_default();
                *known = [known[0].max(received), known[1].max(sent)];
            }
        }
        let network_bytes = networks.into_values().reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
        Totals { network_bytes, ..sum }
    }
}

impl TaskUsage {
    fn of(task: &Task, containers: &[(usize, Option<Totals>)], history: &TaskHistory) -> Self {
        let running = containers.iter().filter_map(|(_, totals)| *totals);
        let mut totals = Totals {
            memory_bytes: running.map(|totals| totals.memory_bytes).sum(),
            memory_limit_bytes: bytes(task.spec.memory_mib),
            ..history.sum(task)
        };
        let cgroup = history.cgroup.as_ref();
        let own = cgroup.and_then(|cgroup| cgroup.read().ok());
        if let Some((counters, memory_bytes)) = &own {
            let network_bytes = totals.network_bytes;
            totals = Totals {
                network_bytes,
                ..Totals::of(counters, *memory_bytes, task.spec.memory_mib)
            };
        }
        let container_usage = |&(index, totals): &(usize, Option<Totals>)| {
            let container = &task.containers[index];
            let health = container.health().filter(|_| container.running_since().is_some());
            ContainerUsage {
                name: task.spec.containers[index].name.clone(),
                totals,
                restarts: container.restarts,
                healthy: health.map(|health| health.status == HealthStatus::Healthy),
            }
        };
        Self {
            id: task.spec.arn.id().into(),
            family: task.spec.family.clone(),
            revision: task.spec.revision.clone(),
            service: task.spec.service_name.clone(),
            totals,
            cpu_limit: task.spec.vcpus,
            throttling: own.map(|(Counters { cpu, .. }, _)| Throttling {
                periods: cpu.periods,
                throttled_periods: cpu.throttled_periods,
                throttled_seconds: seconds(cpu.throttled_time),
            }),
            pressure: cgroup.map(Cgroup::pressure).unwrap_or_default(),
            containers: containers.iter().map(container_usage).collect(),
        }
    }
}

impl Totals {
    fn of(counters: &Counters, memory_bytes: u64, limit_mib: Option<u64>) -> Self {
        let traffic = (!counters.traffic.is_empty()).then(|| counters.all_traffic());
        Self {
            cpu_seconds: seconds(counters.cpu.total),
            memory_bytes,
            memory_limit_bytes: bytes(limit_mib),
            read_bytes: counters.read_bytes,
            written_bytes: counters.written_bytes,
            network_bytes: traffic.map(|traffic| [traffic.received[0], traffic.sent[0]]),
        }
    }
}

fn bytes(mebibytes: Option<u64>) -> Option<u64> {
    mebibytes.map(|mebibytes| mebibytes << 20)
}

fn seconds(nanoseconds: u64) -> f64 {
    Duration::from_nanos(nanoseconds).as_secs_f64()
}
