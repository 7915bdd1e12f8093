//! The resource usage of processes, read from outside the host so that measuring costs them nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use ecsd_lab::Host;

use crate::docker::Docker;

/// A cgroup. Its CPU time includes that of processes that have exited.
pub struct Cgroup(PathBuf);

impl Cgroup {
    /// A cgroup that systemd made, such as `system.slice/docker.service`.
    pub fn named(host: &Host, name: &str) -> Cgroup {
        let root = [host.path("/sys/fs/cgroup"), host.path("/sys/fs/cgroup/unified")]
            .into_iter()
            .find(|root| root.join("cgroup.controllers").exists())
            .expect("CPU time is read from cgroup v2, alone or beside v1");
        Cgroup(root.join(name.trim_start_matches('/')))
    }

    pub fn of_service(host: &Host, service: &str) -> Cgroup {
        Cgroup::named(host, &format!("system.slice/{service}.service"))
    }

    /// In hybrid mode (v1 and v2), a container need not have a v2 cgroup of its own.
    fn of_container(host: &Host, pid: u64) -> Cgroup {
        let memberships = host.sh(&format!("cat /proc/{pid}/cgroup"));
        let path_in = |controller| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == controller).then_some(path)
            })
        };
        match path_in("cpuacct") {
            Some(path) => Cgroup(host.path(&format!("/sys/fs/cgroup/cpuacct{path}"))),
            None => Cgroup::named(host, path_in("").expect("the container is in a cgroup")),
        }
    }

    pub fn cpu_milliseconds(&self) -> f64 {
        let v1 = || Some(read(&self.0, "cpuacct.usage").trim().parse::<f64>().ok()? / 1e6);
        let v2 = || Some(field(&read(&self.0, "cpu.stat"), "usage_usec")? / 1e3);
        v1().or_else(v2).unwrap_or_else(|| panic!("no CPU time in {}", self.0.display()))
    }

    /// The PIDs as seen from outside the host.
    pub fn pids(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let children = entries.map(|entry| entry.path()).filter(|path| path.is_dir());
        let mut pids: Vec<_> = read(&self.0, "cgroup.procs").lines().map(String::from).collect();
        pids.extend(children.flat_map(|child| Cgroup(child).pids()));
        pids
    }
}

/// All of a running agent: `ecs.service`, and an `ecs-agent` container with its shim if it has one.
pub struct Agent {
    cgroups: Vec<Cgroup>,
    /// Its directory in `/proc`.
    shim: Option<PathBuf>,
}

impl Agent {
    pub fn find(host: &Host) -> Agent {
        let mut agent = Agent { cgroups: vec![Cgroup::of_service(host, "ecs")], shim: None };
        let container = Docker::of(host).inspect("ecs-agent");
        if let Some(pid @ 1..) = container.and_then(|it| it["State"]["Pid"].as_u64()) {
            let status = read(&host.path(&format!("/proc/{pid}")), "status");
            let parent = field(&status, "PPid:").expect("the agent's container has a shim");
            agent.cgroups.push(Cgroup::of_container(host, pid));
            agent.shim = Some(host.path(&format!("/proc/{parent}")));
        }
        agent
    }

    pub fn pids(&self) -> Vec<String> {
        let pids: Vec<_> = self.cgroups.iter().flat_map(Cgroup::pids).collect();
        assert!(!pids.is_empty(), "the agent is not running");
        pids
    }

    /// Excludes the shim, which is in containerd's cgroup.
    pub fn cpu_milliseconds(&self) -> f64 {
        self.cgroups.iter().map(Cgroup::cpu_milliseconds).sum()
    }

    pub fn resident_mib(&self) -> f64 {
        self.total("status", "VmRSS:") / 1024.0
    }

    /// Excludes file-backed pages: the kernel may drop them at any time, which could hide a leak.
    pub fn anonymous_mib(&self) -> f64 {
        self.total("status", "RssAnon:") / 1024.0
    }

    /// Counts writes to both files and sockets.
    pub fn written_kib(&self) -> f64 {
        self.total("io", "wchar:") / 1024.0
    }

    pub fn threads(&self) -> f64 {
        self.total("status", "Threads:")
    }

    /// How often the threads that exist now have gone to sleep.
    pub fn wake_ups(&self) -> f64 {
        let threads = self.processes().flat_map(|process| fs::read_dir(process.join("task")));
        let statuses = threads.flatten().flatten().map(|thread| read(&thread.path(), "status"));
        statuses.filter_map(|status| field(&status, "voluntary_ctxt_switches:")).sum()
    }

    pub fn descriptors(&self) -> f64 {
        let open = self.processes().flat_map(|process| fs::read_dir(process.join("fd")));
        open.flatten().count() as f64
    }

    /// The distinct programs that the agent runs. The shim belongs to Docker and is excluded.
    pub fn programs(&self) -> Vec<PathBuf> {
        let links = self.pids().into_iter().map(|pid| PathBuf::from(format!("/proc/{pid}/exe")));
        let by_name: BTreeMap<_, _> =
            links.filter_map(|link| Some((fs::read_link(&link).ok()?, link))).collect();
        by_name.into_values().collect()
    }

    fn processes(&self) -> impl Iterator<Item = PathBuf> {
        self.pids().into_iter().map(|pid| Path::new("/proc").join(pid)).chain(self.shim.clone())
    }

    /// Some processes may exit while they are being read, but at least one must remain.
    fn total(&self, file: &str, name: &str) -> f64 {
        let values = self.processes().filter_map(|process| field(&read(&process, file), name));
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no process has {name}"))
    }
}

/// The number after `name` at the start of a line.
pub fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

fn read(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file)).unwrap_or_default()
}
