//! A cgroup around each task's containers, which carries the task's CPU and memory limits.
//!
//! Its form follows Docker's cgroup driver, because it becomes the containers' parent: a directory
//! `/ecs/<task id>` under cgroupfs, and a slice `ecstasks-<task id>.slice` under systemd.

#![expect(clippy::disallowed_methods, reason = "the hooks run this on the blocking pool")]

mod cap;

use std::path::{Path, PathBuf};
use std::{fs, io};

use async_trait::async_trait;
use rustix::process::{Pid, Signal, kill_process};

pub use self::cap::ParentCap;
use super::reason::{CGROUP, prefixed};
use super::{Capability, Feature, FeatureContext, FeatureError};
use crate::domain::config::Cgroups;
use crate::domain::task::{ContainerRequest, ContainerSpec, Step, Task, TaskSpec};
use crate::platform::linux::{blocking, machine};
use crate::platform::systemd::Manager;

const PARENT_SLICE: &str = "ecstasks.slice";

#[derive(Debug, thiserror::Error)]
pub enum CgroupError {
    #[error("on cgroup v2, Docker must use the systemd cgroup driver")]
    Driver,
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    #[error("cannot remove {}", .0.display())]
    Remove(PathBuf, #[source] io::Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Layout {
    DirectoryV1,
    SliceV1,
    SliceV2,
}

impl Layout {
    fn memory_property(self) -> &'static str {
        if self == Self::SliceV2 { "MemoryMax" } else { "MemoryLimit" }
    }
}

#[derive(Clone)]
pub struct TaskCgroups {
    config: Cgroups,
    layout: Layout,
    systemd: Manager,
}

impl TaskCgroups {
    pub async fn detect(
        host: &FeatureContext<'_>,
        docker_uses_systemd: bool,
    ) -> Result<Self, CgroupError> {
        let config = host.config.cgroups.clone();
        let layout = match (machine::has_cgroup_v2(&config.root), docker_uses_systemd) {
            (true, true) => Layout::SliceV2,
            (true, false) => return Err(CgroupError::Driver),
            (false, true) => Layout::SliceV1,
            (false, false) => Layout::DirectoryV1,
        };
        let root = config.root.clone();
        let set_up = move || match layout {
            Layout::DirectoryV1 => make_parents(&root),
            Layout::SliceV1 | Layout::SliceV2 => keep_slices_at_shutdown(),
        };
        blocking::run(set_up).await?;
        Ok(Self { config, layout, systemd: host.systemd.clone() })
    }

    fn name(&self, spec: &TaskSpec) -> String {
        match self.layout {
            Layout::DirectoryV1 => format!("/ecs/{}", spec.arn.id()),
            Layout::SliceV1 | Layout::SliceV2 => format!("ecstasks-{}.slice", spec.arn.id()),
        }
    }

    fn make_directories(&self, spec: &TaskSpec) -> Result<(), CgroupError> {
        let period = self.config.cpu_period.as_micros() as u64;
        let files = [
            ("cpu", "cfs_period_us", spec.vcpus.map(|_| period)),
            ("cpu", "cfs_quota_us", spec.vcpus.map(|vcpus| (vcpus * period as f64) as u64)),
            ("cpu", "shares", implied_shares(spec)),
            ("memory", "limit_in_bytes", spec.memory_mib.map(|mib| mib << 20)),
            ("pids", "max", self.config.pids_limit.map(u64::from)),
        ];
        for (controller, file, value) in files {
            let Some(value) = value else { continue };
            let directory = self.config.root.join(controller).join("ecs").join(spec.arn.id());
            let path = directory.join(format!("{controller}.{file}"));
            let written =
                fs::create_dir_all(directory).and_then(|()| fs::write(&path, value.to_string()));
            written.map_err(|source| CgroupError::Write(path, source))?;
        }
        Ok(())
    }

    /// Docker creates the parent in every hierarchy, not only in those that have a limit.
    async fn remove_directories(&self, group: String) -> Result<(), CgroupError> {
        let root = self.config.root.clone();
        blocking::run(move || {
            let groups = subdirectories(&root).map(|hierarchy| hierarchy.join(&group));
            for group in groups.filter(|group| group.is_dir()) {
                remove_group(&group).map_err(|source| CgroupError::Remove(group, source))?;
            }
            Ok(())
        })
        .await
    }

    fn slice_limits(&self, spec: &TaskSpec) -> Vec<(&'static str, u64)> {
        let v2 = self.layout == Layout::SliceV2;
        // Maps shares (2 to 262144) onto weights (1 to 10000), as runc does.
        let weight = |shares| 1 + (shares - 2) * 9_999 / 262_142;
        let limits = [
            ("CPUQuotaPerSecUSec", spec.vcpus.map(quota_per_second)),
            (
                "CPUQuotaPeriodUSec",
                spec.vcpus.filter(|_| v2).map(|_| self.config.cpu_period.as_micros() as u64),
            ),
            if v2 {
                ("CPUWeight", implied_shares(spec).map(weight))
            } else {
                ("CPUShares", implied_shares(spec))
            },
            (self.layout.memory_property(), spec.memory_mib.map(|mib| mib << 20)),
            ("TasksMax", self.config.pids_limit.map(u64::from)),
        ];
        limits.into_iter().filter_map(|(property, limit)| Some((property, limit?))).collect()
    }
}

/// In microseconds. systemd saves whole percents, and at a reload would round down.
fn quota_per_second(vcpus: f64) -> u64 {
    ((vcpus * 1e6).round() as u64).next_multiple_of(10_000)
}

fn subdirectories(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| path.is_dir())
}

/// Kills any remaining processes, as stopping a slice does: a Docker that dies during a start leaks its `runc
/// init`. The cgroup is busy until that process has exited, and cleanup is retried.
fn remove_group(group: &Path) -> io::Result<()> {
    subdirectories(group).try_for_each(|child| remove_group(&child))?;
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
        if kill_process(pid, Signal::KILL).is_ok() {
            tracing::warn!("Killed process {pid}, which was left in {}", group.display());
        }
    }
    // systemd may be removing the same directory.
    fs::remove_dir(group)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// A task without a CPU limit gets the sum of its containers' shares, excluding pause containers.
fn implied_shares(spec: &TaskSpec) -> Option<u64> {
    spec.vcpus.is_none().then(|| {
        let own = spec.containers.iter().filter(|container| !container.kind.is_internal());
        own.map(ContainerSpec::cpu_shares).sum::<u64>().clamp(2, 262_144)
    })
}

/// systemd would stop each slice as shutdown begins, and its containers all at once. Only a drop-in
/// prevents that: a slice has its default dependencies before any transient property is applied.
fn keep_slices_at_shutdown() -> Result<(), CgroupError> {
    let directory = Path::new("/run/systemd/system/ecstasks-.slice.d");
    let written = fs::create_dir_all(directory)
        .and_then(|()| fs::write(directory.join("ecsd.conf"), "[Unit]\nDefaultDependencies=no\n"));
    written.map_err(|source| CgroupError::Write(directory.into(), source))
}

fn make_parents(root: &Path) -> Result<(), CgroupError> {
    for controller in ["cpu", "memory"] {
        let path = root.join(controller).join("ecs");
        // Not `create_dir_all`: where the controller is not mounted, that would make a plain directory.
        match fs::create_dir(&path) {
            Err(source) if source.kind() != io::ErrorKind::AlreadyExists => {
                return Err(CgroupError::Write(path, source));
            }
            _ => {}
        }
    }
    // Without this, older kernels do not count a container's memory towards its task.
    let path = root.join("memory/ecs/memory.use_hierarchy");
    match fs::read_to_string(&path) {
        Ok(value) if value.trim() == "0" => {
            fs::write(&path, "1").map_err(|source| CgroupError::Write(path, source))
        }
        _ => Ok(()),
    }
}

#[async_trait]
impl Feature for TaskCgroups {
    fn capabilities(&self) -> Vec<Capability> {
        ["task-cpu-mem-limit", "increased-task-cpu-limit"].map(Capability::new).into()
    }

    fn must_prepare_for(&self, _: &TaskSpec, _: usize, step: Step) -> bool {
        !step.gets_image()
    }

    async fn prepare(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        match self.layout {
            Layout::DirectoryV1 => {
                let (this, spec) = (self.clone(), spec.clone());
                let made = blocking::run(move || this.make_directories(&spec)).await;
                made.map_err(|error| prefixed(CGROUP, error))
            }
            Layout::SliceV1 | Layout::SliceV2 => {
                let started =
                    self.systemd.start_slice(&self.name(spec), &self.slice_limits(spec)).await;
                started.map_err(|error| prefixed(CGROUP, error))
            }
        }
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        request.host_config.set("CgroupParent", self.name(&task.spec));
        // On v2 a container cannot see its parent's limit, and runtimes such as the JVM look for one.
        let inherits = self.layout == Layout::SliceV2
            && self.config.propagate_memory_limit
            && task.spec.containers[index].memory_mib.is_none();
        if let Some(mib) = task.spec.memory_mib.filter(|_| inherits) {
            request.host_config.set("Memory", mib << 20);
        }
        Ok(())
    }

    async fn clean_up(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        match self.layout {
            Layout::DirectoryV1 => {
                Ok(self.remove_directories(format!("ecs/{}", spec.arn.id())).await?)
            }
            Layout::SliceV1 => {
                self.systemd.stop_unit(&self.name(spec)).await?;
                Ok(self.remove_directories(format!("{PARENT_SLICE}/{}", self.name(spec))).await?)
            }
            Layout::SliceV2 => Ok(self.systemd.stop_unit(&self.name(spec)).await?),
        }
    }
}
