//! Reads processes from `/proc`, to find out which is waiting for which.
//!
//! Reading another process's command line can block, so the agent lists processes on the blocking pool.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{self, FDTarget};
use procfs::{Current, LoadAverage, Uptime};

#[derive(Debug, Clone, Default)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    /// In clock ticks since boot.
    pub started: u64,
    /// The systemd service that it belongs to; empty if none.
    pub unit: String,
    pub arguments: Vec<String>,
    /// On a CPU or waiting for a disk, rather than asleep.
    pub is_working: bool,
    /// Started with `&`: a shell without job control makes such commands ignore SIGINT and SIGQUIT.
    pub is_background: bool,
    pub input_pipe: Option<u64>,
    pub output_pipes: Vec<u64>,
}

impl Process {
    pub fn program(&self) -> Option<&str> {
        self.arguments.first()?.rsplit('/').next()
    }

    pub fn runs(&self, program: &str) -> bool {
        self.program() == Some(program)
    }
}

/// Every live process of the units that `is_wanted` picks.
pub fn of_units(is_wanted: impl Fn(&str) -> bool) -> Vec<Process> {
    all()
        .filter_map(|process| {
            describe(&process, Some(unit_of(&process)).filter(|unit| is_wanted(unit))?)
        })
        .collect()
}

pub fn running(program: &str) -> Vec<Process> {
    all()
        .filter(|process| process.stat().is_ok_and(|stat| stat.comm == program))
        .filter_map(|process| describe(&process, unit_of(&process)))
        .collect()
}

/// Watches for `period`, and gives the newest processes of the units that `is_wanted` picks. It
/// samples, so it may miss a command that ends within a few milliseconds.
#[expect(clippy::disallowed_methods, reason = "the agent calls it on the blocking pool")]
pub fn started_during(period: Duration, is_wanted: impl Fn(&str) -> bool) -> Vec<Process> {
    const SAMPLE_INTERVAL: Duration = Duration::from_millis(3);
    const NEWEST: i32 = 4;
    let latest_pid = || LoadAverage::current().map_or(0, |load| load.latest_pid.cast_signed());
    let (began, first) = (Instant::now(), latest_pid());
    // A process changes its name as it executes a program, and is then described again.
    let (mut names, mut found) = (BTreeMap::new(), Vec::new());
    while began.elapsed() < period {
        let latest = latest_pid();
        for pid in (latest - NEWEST + 1).max(first)..=latest {
            if let Ok(process) = process::Process::new(pid)
                && let Ok(stat) = process.stat()
                && names.get(&pid) != Some(&stat.comm)
                && let Some(process) = describe(&process, unit_of(&process))
                && !process.arguments.is_empty()
            {
                names.insert(pid, stat.comm);
                found.extend(is_wanted(&process.unit).then_some(process));
            }
        }
        std::thread::sleep(SAMPLE_INTERVAL);
    }
    found
}

/// The systemd service that this process belongs to; empty if none.
pub fn own_service() -> String {
    process::Process::myself().map(|process| unit_of(&process)).unwrap_or_default()
}

/// The process on this host that holds the `client` end of a connection to `server`.
pub fn connected(client: SocketAddr, server: SocketAddr) -> Option<Process> {
    let same = |a: SocketAddr, b: SocketAddr| {
        (a.ip().to_canonical(), a.port()) == (b.ip().to_canonical(), b.port())
    };
    holder_of(|socket| same(socket.local_address, client) && same(socket.remote_address, server))
}

pub fn listening_on(port: u16) -> Option<Process> {
    holder_of(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)
}

fn holder_of(is_wanted: impl Fn(&TcpNetEntry) -> bool) -> Option<Process> {
    // An IPv6 socket may reach an IPv4 address.
    let mut sockets = [procfs::net::tcp, procfs::net::tcp6]
        .into_iter()
        .flat_map(|table| table().unwrap_or_default());
    let inode = sockets.find(is_wanted)?.inode;
    let holds_it = |process: &process::Process| {
        process
            .fd()
            .into_iter()
            .flatten()
            .flatten()
            .any(|fd| matches!(fd.target, FDTarget::Socket(held) if held == inode))
    };
    let process = all().filter(holds_it).last()?;
    describe(&process, unit_of(&process))
}

/// Unlike the wall clock, which may be stepped during boot, this only goes forward.
pub fn uptime() -> Duration {
    Uptime::current().map(|uptime| uptime.uptime_duration()).unwrap_or_default()
}

pub fn init_began_at() -> SystemTime {
    let ticks =
        process::Process::new(1).and_then(|init| init.stat()).map_or(0, |stat| stat.starttime);
    SystemTime::now()
        - uptime().saturating_sub(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()))
}

#[expect(clippy::disallowed_methods, reason = "the agent calls it on the blocking pool")]
fn all() -> impl Iterator<Item = process::Process> {
    process::all_processes().into_iter().flatten().flatten()
}

/// `sudo` and `su` may move a command into a login session. It then counts as part of its parent's unit.
fn unit_of(process: &process::Process) -> String {
    let parents = || {
        let parent = process.stat().ok()?.ppid;
        // 1 is systemd, and 2 the parent of the kernel's threads.
        let parent = (parent > 2).then(|| process::Process::new(parent))?.ok()?;
        Some(unit_of(&parent))
    };
    own_unit(process).or_else(parents).unwrap_or_default()
}

fn own_unit(process: &process::Process) -> Option<String> {
    let groups = process.cgroups().map(|groups| groups.0).unwrap_or_default();
    // On cgroup v1, systemd keeps track of units in a named hierarchy of its own.
    let named =
        groups.iter().find(|group| group.controllers.iter().any(|name| name == "name=systemd"));
    let path = named
        .or(groups.iter().find(|group| group.hierarchy == 0))
        .map_or("", |group| &group.pathname);
    path.rsplit('/').find(|part| part.ends_with(".service")).map(str::to_owned)
}

fn describe(process: &process::Process, unit: String) -> Option<Process> {
    const SIGINT_AND_SIGQUIT: u64 = 0b110;
    let stat = process.stat().ok().filter(|stat| stat.state != 'Z')?;
    let pipe = |fd| match process.fd_from_fd(fd).ok()?.target {
        FDTarget::Pipe(inode) => Some(inode),
        _ => None,
    };
    Some(Process {
        pid: stat.pid,
        parent: stat.ppid,
        started: stat.starttime,
        unit,
        arguments: process.cmdline().unwrap_or_default(),
        is_working: matches!(stat.state, 'R' | 'D'),
        is_background: stat.sigignore & SIGINT_AND_SIGQUIT == SIGINT_AND_SIGQUIT,
        input_pipe: pipe(0),
        output_pipes: [1, 2].into_iter().filter_map(pipe).collect(),
    })
}
