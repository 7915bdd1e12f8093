//! The size of the machine, and its operating system.

use std::fs;
use std::path::Path;

use jiff::Timestamp;
use procfs::Current;

use crate::domain::config::Config;
use crate::domain::gpu::GpuDevice;
use crate::domain::task::{Capacity, Port, Protocol};

pub fn memory_bytes() -> u64 {
    procfs::Meminfo::current().map_or(0, |memory| memory.mem_total)
}

pub fn memory_mib() -> u64 {
    memory_bytes() >> 20
}

pub fn booted_at() -> Timestamp {
    let seconds = procfs::boot_time_secs().unwrap_or_default();
    Timestamp::from_second(seconds as i64).unwrap_or_default()
}

pub fn cpu_units() -> u64 {
    u64::from(rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count())) * 1024
}

pub fn offered_cpu_units(config: &Config) -> u64 {
    cpu_units().saturating_sub(config.instance.reserved_cpu_units.into())
}

pub fn offered_memory_mib(config: &Config) -> u64 {
    memory_mib().saturating_sub(config.instance.reserved_memory_mib.into())
}

/// The resources that tasks may use.
pub fn capacity(
    config: &Config,
    ephemeral_ports: std::ops::RangeInclusive<u16>,
    gpus: &[GpuDevice],
) -> Capacity {
    let ports = |numbers: &[u16], protocol| {
        numbers.iter().map(|&number| Port { number, protocol }).collect::<Vec<_>>()
    };
    let reserved_ports = [
        ports(&config.instance.reserved_tcp_ports, Protocol::Tcp),
        ports(&config.instance.reserved_udp_ports, Protocol::Udp),
    ];
    Capacity {
        gpus: gpus.to_vec(),
        cpu_units: offered_cpu_units(config),
        memory_mib: offered_memory_mib(config),
        reserved_ports: reserved_ports.into_iter().flatten().collect(),
        dynamic_ports: config.tasks.dynamic_ports.clone().unwrap_or(ephemeral_ports),
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

#[expect(clippy::disallowed_methods, reason = "one lookup in the cgroup file system")]
pub fn has_cgroup_v2(root: &Path) -> bool {
    root.join("cgroup.controllers").exists()
}

#[expect(clippy::disallowed_methods, reason = "one small file of /proc")]
pub fn is_in_fips_mode() -> bool {
    fs::read_to_string("/proc/sys/crypto/fips_enabled").is_ok_and(|on| on.trim() == "1")
}

/// Such as `amzn_2023`. It blocks.
#[expect(clippy::disallowed_methods, reason = "the daemon calls it on the blocking pool")]
pub fn detailed_os() -> String {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field = |key| {
        release
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .map(|value| value.trim().trim_matches(['"', '\'']))
    };
    match (field("ID="), field("VERSION_ID=")) {
        (Some(id), Some(version)) => format!("{id}_{version}"),
        _ => "linux".to_owned(),
    }
}
