//! Containers' resource usage, read from their cgroups and network namespaces.
//!
//! Docker's stats stream would cost a fifth of a core at 50 containers, and would end with Docker.

mod cgroup;
mod kernel;
mod meter;
mod sample;
#[cfg(test)]
mod tests;
mod usage;
mod window;

use std::cell::LazyCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::MissedTickBehavior;

use self::cgroup::{Cgroup, Hierarchy};
use self::meter::{Meter, NetworkSource, Unreported};
use crate::domain::task::{Status, Task};
use crate::health::Heartbeat;
use crate::platform::linux::blocking;
use crate::state::TaskRegistry;

pub use meter::StatsReading;
pub use sample::Sample;
pub use usage::{TaskUsage, Totals, Usage};
pub use window::{Direction, StatsSet, Window};

/// A meter is locked while the kernel is read, so only blocking threads may lock one.
type Meters = HashMap<String, (Arc<Mutex<Meter>>, Unreported)>;

/// Clones share their meters.
#[derive(Clone)]
pub struct Stats {
    hierarchy: Hierarchy,
    registry: TaskRegistry,
    /// By Docker id.
    meters: Arc<Mutex<Meters>>,
    usage: Arc<tokio::sync::Mutex<usage::UsageState>>,
}

impl Stats {
    pub fn new(cgroup_root: &Path, registry: TaskRegistry) -> Self {
        Self {
            hierarchy: Hierarchy::at(cgroup_root),
            registry,
            meters: Arc::default(),
            usage: Arc::default(),
        }
    }

    /// Periodically drops the meters of stopped containers and, if `samples` is true, samples the running
    /// ones.
    pub async fn sweep_every(self, period: Duration, samples: bool, mut heartbeat: Heartbeat) {
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut changes = self.registry.changes();
        loop {
            heartbeat.during(ticks.tick()).await;
            changes.mark_unchanged();
            let stats = self.clone();
            // Reading a cgroup can wait for locks in the kernel. That is no reason to restart the agent.
            heartbeat.during(blocking::run(move || stats.sweep(samples))).await;
            // With nothing to sample, only a change of a task can bring work.
            if !samples || !self.registry.has_live_tasks() {
                let _ = heartbeat.during(changes.changed()).await;
            }
        }
    }

    /// A reading that is at most a second old. `None` unless the container is running. This blocks.
    pub fn reading(&self, task: &Task, index: usize) -> Option<Arc<StatsReading>> {
        let meter = self.meter(task, index, &mut LazyCell::new(|| self.hierarchy.containers()))?;
        lock(&meter).reading().ok()
    }

    /// The samples since the last call, and the number of restarts.
    pub fn take_window(&self, task: &Task, index: usize) -> Option<(Window, u32)> {
        let container = &task.containers[index];
        let unreported = lock(&self.meters).get(container.docker_id()?)?.1.clone();
        unreported.take(container.restarts)
    }

    fn sweep(&self, samples: bool) {
        let mut stale: Meters = lock(&self.meters).clone();
        let mut cgroups = LazyCell::new(|| self.hierarchy.containers());
        let host = LazyCell::new(kernel::host_sample);
        for task in self.registry.live_tasks() {
            for (index, container) in task.containers.iter().enumerate() {
                if container.status < Status::Stopped {
                    container.docker_id().and_then(|id| stale.remove(id));
                }
                if samples
                    && container.status == Status::Running
                    && let Some(meter) = self.meter(&task, index, &mut cgroups)
                {
                    lock(&meter).add_to_window(*host);
                }
            }
        }
        lock(&self.meters).retain(|id, _| !stale.contains_key(id));
    }

    fn meter(
        &self,
        task: &Task,
        index: usize,
        cgroups: &mut LazyCell<HashMap<String, Cgroup>, impl FnOnce() -> HashMap<String, Cgroup>>,
    ) -> Option<Arc<Mutex<Meter>>> {
        let container = &task.containers[index];
        let id = container.docker_id().filter(|_| container.status < Status::Stopped)?;
        if let Some((meter, _)) = lock(&self.meters).get(id) {
            return Some(meter.clone());
        }
        let meter = Meter::new(cgroups.remove(id)?, network_of(task, index), container.restarts);
        let unreported = meter.unreported();
        let entry = (Mutex::new(meter).into(), unreported);
        Some(lock(&self.meters).entry(id.to_owned()).or_insert(entry).0.clone())
    }
}

fn network_of(task: &Task, index: usize) -> NetworkSource {
    let networks = task.containers[index].observed.iter().flat_map(|seen| &seen.networks);
    match task.spec.containers[index].network_of {
        Some(_) => NetworkSource::Pause,
        None if networks.into_iter().any(|network| network.mode == "host") => NetworkSource::Host,
        None => NetworkSource::Own,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("panics abort")
}
