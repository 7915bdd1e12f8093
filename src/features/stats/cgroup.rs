//! Finds and reads a container's cgroup, on cgroup v1 or v2.

#![expect(clippy::disallowed_methods, reason = "cgroups are read only on the blocking pool")]

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::CWD;
use serde::Serialize;

use super::kernel::{self, NANOSECONDS_PER_TICK, field, numbers};
use super::sample::{Counters, Cpu};
use super::usage::Pressure;

/// What Docker passes on from `memory.stat`.
const MEMORY_FIELDS_V1: &str = "active_anon active_file cache dirty hierarchical_memory_limit \
    hierarchical_memsw_limit inactive_anon inactive_file mapped_file pgfault pgmajfault pgpgin pgpgout rss \
    rss_huge total_active_anon total_active_file total_cache total_dirty total_inactive_anon \
    total_inactive_file total_mapped_file total_pgfault total_pgmajfault total_pgpgin total_pgpgout \
    total_rss total_rss_huge total_unevictable total_writeback unevictable writeback";
const MEMORY_FIELDS_V2: &str = "active_anon active_file anon anon_thp file file_dirty file_mapped \
    file_writeback inactive_anon inactive_file kernel_stack pgactivate pgdeactivate pgfault pglazyfree \
    pglazyfreed pgmajfault pgrefill pgscan pgsteal shmem slab slab_reclaimable slab_unreclaimable sock \
    thp_collapse_alloc thp_fault_alloc unevictable workingset_activate workingset_nodereclaim \
    workingset_refault";

/// Enough for a slice whose name has several hyphens, each of which is a level.
const MAX_DEPTH: usize = 8;

#[derive(Clone)]
pub struct Hierarchy {
    root: PathBuf,
    is_v2: bool,
}

pub struct Cgroup {
    hierarchy: Hierarchy,
    /// The same in every controller's tree.
    path: PathBuf,
    /// On v1, a task's figures are in other fields and files, which include the cgroups below.
    is_task: bool,
    /// Opening a file costs more than reading it.
    open_files: RefCell<Vec<(Box<str>, OwnedFd)>>,
    /// The kernel has no CFQ scheduler, so looking for its files again would be wasted.
    lacks_scheduler_files: Cell<bool>,
}

/// The fields that only the `/stats` endpoints return.
pub struct Details {
    pub is_v2: bool,
    pub memory: Memory,
    pub pids: u64,
    pub pids_limit: u64,
    pub io_bytes: Vec<DeviceCount>,
    pub io_requests: Vec<DeviceCount>,
}

pub struct Memory {
    pub usage: u64,
    pub peak: u64,
    pub failures: u64,
    pub limit: u64,
    pub fields: BTreeMap<&'static str, u64>,
}

/// An entry of Docker's `blkio_stats`.
#[derive(Debug, PartialEq, Serialize)]
pub struct DeviceCount {
    major: u64,
    minor: u64,
    op: String,
    value: u64,
}

impl Hierarchy {
    pub fn at(root: &Path) -> Self {
        Self { root: root.to_owned(), is_v2: crate::platform::linux::machine::has_cgroup_v2(root) }
    }

    /// Every container's cgroup, by Docker id. The search needs neither Docker nor a process id, so it works
    /// as soon as a container starts, under any cgroup driver and parent.
    pub fn containers(&self) -> HashMap<String, Cgroup> {
        let (top, mut found) = (self.tree("memory"), HashMap::new());
        let mut unvisited = vec![PathBuf::new()];
        while let Some(parent) = unvisited.pop() {
            let entries = fs::read_dir(top.join(&parent)).into_iter().flatten().flatten();
            for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                let name = entry.file_name();
                let path = parent.join(&name);
                // Do not descend into a container's cgroup: the container controls what is in it.
                match name.to_str().and_then(docker_id) {
                    Some(id) => _ = found.insert(id.to_owned(), Cgroup::new(self, path, false)),
                    None if path.iter().count() < MAX_DEPTH => unvisited.push(path),
                    None => {}
                }
            }
        }
        found
    }

    fn tree(&self, controller: &str) -> PathBuf {
        if self.is_v2 { self.root.clone() } else { self.root.join(controller) }
    }
}

fn docker_id(name: &str) -> Option<&str> {
    let id =
        name.strip_prefix("docker-").and_then(|rest| rest.strip_suffix(".scope")).unwrap_or(name);
    (id.len() == 64 && id.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(id)
}

impl Cgroup {
    fn new(hierarchy: &Hierarchy, path: PathBuf, is_task: bool) -> Self {
        let (open_files, lacks_scheduler_files) = Default::default();
        Self { hierarchy: hierarchy.clone(), path, is_task, open_files, lacks_scheduler_files }
    }

    /// Changes with each start of the container. Fails while it is not running.
    pub fn run_id(&self) -> io::Result<u64> {
        Ok(self.directory("memory").metadata()?.ino())
    }

    /// Needed when the container restarts in a new cgroup of the same name.
    pub fn close_files(&self) {
        self.open_files.take();
    }

    /// The cgroup of the container's task, if the task has one.
    pub fn task_cgroup(&self, task_id: &str) -> Option<Self> {
        let path = self.path.parent()?.to_owned();
        let is_tasks = path.file_name()?.to_str()?.contains(task_id);
        is_tasks.then(|| Self::new(&self.hierarchy, path, true))
    }

    /// Only cgroup v2 tracks pressure. Beside v1, systemd may have mounted it as `unified`.
    pub fn pressure(&self) -> Vec<Pressure> {
        let of = |resource: &'static str| {
            let file = self.directory("unified").join(format!("{resource}.pressure"));
            let entry = |line: &str| {
                let microseconds = line.rsplit_once("total=")?.1.parse().ok()?;
                Some(Pressure {
                    resource: resource.into(),
                    kind: line.split(' ').next()?.into(),
                    seconds: Duration::from_micros(microseconds).as_secs_f64(),
                })
            };
            Vec::from_iter(kernel::read(CWD, file).unwrap_or_default().lines().filter_map(entry))
        };
        ["cpu", "memory", "io"].into_iter().flat_map(of).collect()
    }

    /// Any process of the container.
    pub fn process(&self) -> Option<u64> {
        fn within(directory: &Path) -> Option<u64> {
            let own = numbers(&kernel::read(CWD, directory.join("cgroup.procs")).ok()?).next();
            // An init system in the container moves itself to a cgroup below.
            own.or_else(|| {
                fs::read_dir(directory).ok()?.flatten().find_map(|entry| within(&entry.path()))
            })
        }
        within(&self.directory("memory"))
    }

    /// Returns the counters, except for network traffic, and the memory in use.
    pub fn read(&self) -> io::Result<(Counters, u64)> {
        let (usage, stat) = self.memory()?;
        let droppable = match (self.hierarchy.is_v2, self.is_task) {
            (true, _) => field(&stat, "inactive_file"),
            (false, true) => field(&stat, "total_cache"),
            (false, false) => field(&stat, "cache"),
        };
        let io = self.io_bytes();
        let bytes = |op| {
            io.iter()
                .filter(|count| count.op.eq_ignore_ascii_case(op))
                .map(|count| count.value)
                .sum()
        };
        let counters = Counters {
            cpu: self.cpu()?,
            read_bytes: bytes("read"),
            written_bytes: bytes("write"),
            ..Counters::default()
        };
        Ok((counters, if droppable < usage { usage - droppable } else { usage }))
    }

    pub fn details(&self) -> io::Result<Details> {
        let is_v2 = self.hierarchy.is_v2;
        let (usage, stat) = self.memory()?;
        let names = if is_v2 { MEMORY_FIELDS_V2 } else { MEMORY_FIELDS_V1 }.split(' ');
        let fields = names.map(|name| (name, field(&stat, name))).collect();
        let memory = match is_v2 {
            true => Memory {
                usage,
                peak: 0,
                failures: field(&self.file("memory.events").unwrap_or_default(), "oom"),
                limit: self.number("memory.max").unwrap_or(u64::MAX),
                fields,
            },
            false => Memory {
                usage,
                peak: self.number("memory.max_usage_in_bytes").unwrap_or(0),
                failures: self.number("memory.failcnt").unwrap_or(0),
                limit: self.number("memory.limit_in_bytes").unwrap_or(u64::MAX),
                fields,
            },
        };
        Ok(Details {
            is_v2,
            memory,
            pids: self.number("pids.current").unwrap_or(0),
            pids_limit: self.number("pids.max").unwrap_or(if is_v2 { u64::MAX } else { 0 }),
            io_bytes: self.io_bytes(),
            io_requests: if is_v2 { Vec::new() } else { self.blkio("io_serviced") },
        })
    }

    fn memory(&self) -> io::Result<(u64, String)> {
        let usage = self.file(if self.hierarchy.is_v2 {
            "memory.current"
        } else {
            "memory.usage_in_bytes"
        })?;
        Ok((numbers(&usage).sum(), self.file("memory.stat")?))
    }

    fn cpu(&self) -> io::Result<Cpu> {
        if self.hierarchy.is_v2 {
            let stat = self.file("cpu.stat")?;
            let nanoseconds = |name| field(&stat, name) * 1000;
            return Ok(Cpu {
                total: nanoseconds("usage_usec"),
                per_cpu: Vec::new(),
                kernel: nanoseconds("system_usec"),
                user: nanoseconds("user_usec"),
                periods: field(&stat, "nr_periods"),
                throttled_periods: field(&stat, "nr_throttled"),
                throttled_time: nanoseconds("throttled_usec"),
            });
        }
        let per_cpu: Vec<_> = numbers(&self.file("cpuacct.usage_percpu")?).collect();
        let (ticks, stat) = (self.file("cpuacct.stat")?, self.file("cpu.stat").unwrap_or_default());
        Ok(Cpu {
            total: per_cpu.iter().sum(),
            per_cpu,
            kernel: field(&ticks, "system") * NANOSECONDS_PER_TICK,
            user: field(&ticks, "user") * NANOSECONDS_PER_TICK,
            periods: field(&stat, "nr_periods"),
            throttled_periods: field(&stat, "nr_throttled"),
            throttled_time: field(&stat, "throttled_time"),
        })
    }

    fn io_bytes(&self) -> Vec<DeviceCount> {
        if !self.hierarchy.is_v2 {
            return self.blkio("io_service_bytes");
        }
        let stat = self.file("io.stat").unwrap_or_default();
        let counts = stat.lines().flat_map(|line| {
            [("read", " rbytes="), ("write", " wbytes=")].map(|(op, key)| {
                DeviceCount::of(
                    line.split(' ').next()?,
                    op,
                    line.split_once(key)?.1.split(' ').next()?,
                )
            })
        });
        counts.flatten().collect()
    }

    /// The I/O scheduler's counters if it has any, or else those of the throttling policy.
    fn blkio(&self, name: &str) -> Vec<DeviceCount> {
        let count = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [device, op, value] => DeviceCount::of(device, op, value),
            _ => None,
        };
        let table =
            |file: String| Some(Vec::from_iter(self.file(&file).ok()?.lines().filter_map(count)));
        let scheduled = (!self.lacks_scheduler_files.get())
            .then(|| table(format!("blkio.{name}_recursive")))
            .flatten();
        let lacks_file = scheduled.is_none();
        let has_counts = |counts: &Vec<_>| !counts.is_empty();
        let counts = (scheduled.filter(has_counts))
            .or_else(|| {
                self.is_task
                    .then(|| table(format!("blkio.throttle.{name}_recursive")))?
                    .filter(has_counts)
            })
            .or_else(|| table(format!("blkio.throttle.{name}")));
        // If no file can be read, the cgroup may not be complete yet.
        self.lacks_scheduler_files.set(lacks_file && counts.is_some());
        counts.unwrap_or_default()
    }

    /// `None` also for `max`.
    fn number(&self, name: &str) -> Option<u64> {
        numbers(&self.file(name).ok()?).next()
    }

    /// A file's name starts with that of its controller.
    fn file(&self, name: &str) -> io::Result<String> {
        let mut open_files = self.open_files.borrow_mut();
        if let Some((_, file)) = open_files.iter().find(|(open, _)| **open == *name) {
            return kernel::reread(file);
        }
        let controller = name.split('.').next().unwrap_or_default();
        let file = kernel::open(CWD, self.directory(controller).join(name))?;
        let text = kernel::reread(&file)?;
        open_files.push((name.into(), file));
        Ok(text)
    }

    fn directory(&self, controller: &str) -> PathBuf {
        self.hierarchy.tree(controller).join(&self.path)
    }
}

impl DeviceCount {
    fn of(device: &str, op: &str, value: &str) -> Option<Self> {
        let (major, minor) = device.split_once(':')?;
        Some(Self {
            major: major.parse().ok()?,
            minor: minor.parse().ok()?,
            op: op.to_owned(),
            value: value.parse().ok()?,
        })
    }
}
