//! How tasks are run.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::FeatureMode;
use super::duration::{self, at_least, not_zero, seconds_at_least};
use super::reader::Reader;
use super::values::{self, Parsed, exact};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullBehavior {
    /// Pull every time, and fall back on a cached image.
    Default,
    Always,
    Once,
    PreferCached,
}

impl PullBehavior {
    pub fn failure_stops_the_task(self) -> bool {
        matches!(self, Self::Always | Self::Once)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tasks {
    pub pull_behavior: PullBehavior,
    /// Pull a container's image before its `dependsOn` conditions are met.
    pub pull_upfront: bool,
    pub pull_timeout: Duration,
    pub pull_inactivity_timeout: Duration,
    pub manifest_timeout: Duration,
    pub create_timeout: Duration,
    pub start_timeout: Duration,
    pub stop_timeout: Duration,
    pub cleanup_wait: Duration,
    pub cleanup_jitter: Duration,
    /// `None` means the kernel's ephemeral range.
    pub dynamic_ports: Option<RangeInclusive<u16>>,
    pub report_ipv4_bindings: bool,
    pub report_ipv6_bindings: bool,
    pub shared_volumes_match_fully: bool,
}

impl Tasks {
    pub(super) fn read(r: &mut Reader, is_ipv6_only: bool) -> Self {
        const BEHAVIORS: &[(&str, PullBehavior)] = &[
            ("default", PullBehavior::Default),
            ("always", PullBehavior::Always),
            ("once", PullBehavior::Once),
            ("prefer-cached", PullBehavior::PreferCached),
        ];
        Self {
            pull_behavior: r.get_or(
                "ECS_IMAGE_PULL_BEHAVIOR",
                "default",
                values::one_of(BEHAVIORS),
            ),
            pull_upfront: r.flag("ECS_PULL_DEPENDENT_CONTAINERS_UPFRONT", false),
            pull_timeout: r.get_or("ECS_IMAGE_PULL_TIMEOUT", "2h", not_zero(at_least(SECOND))),
            pull_inactivity_timeout: r.get_or(
                "ECS_IMAGE_PULL_INACTIVITY_TIMEOUT",
                "1m",
                at_least(MINUTE),
            ),
            manifest_timeout: r.get_or(
                "ECS_MANIFEST_PULL_TIMEOUT",
                "1m",
                not_zero(at_least(30 * SECOND)),
            ),
            create_timeout: r.get_or(
                "ECS_CONTAINER_CREATE_TIMEOUT",
                "4m",
                not_zero(seconds_at_least(MINUTE)),
            ),
            start_timeout: r.get_or(
                "ECS_CONTAINER_START_TIMEOUT",
                "3m",
                not_zero(seconds_at_least(45 * SECOND)),
            ),
            stop_timeout: r.get_or(
                "ECS_CONTAINER_STOP_TIMEOUT",
                "30s",
                not_zero(seconds_at_least(SECOND)),
            ),
            cleanup_wait: r.get_or(
                "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION",
                "3h",
                not_zero(at_least(SECOND)),
            ),
            cleanup_jitter: r.get_or(
                "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION_JITTER",
                "0",
                duration::any,
            ),
            dynamic_ports: r.get("ECS_DYNAMIC_HOST_PORT_RANGE", values::port_range),
            report_ipv4_bindings: !is_ipv6_only,
            report_ipv6_bindings: !r.flag("ECS_EXCLUDE_IPV6_PORTBINDING", !is_ipv6_only),
            shared_volumes_match_fully: r.flag("ECS_SHARED_VOLUME_MATCH_FULL_CONFIG", false),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Cgroups {
    pub task_limits: FeatureMode,
    pub root: PathBuf,
    pub cpu_period: Duration,
    pub pids_limit: Option<u32>,
    /// On cgroup v2, give a container without a memory limit its task's.
    pub propagate_memory_limit: bool,
    /// Keep tasks from using the memory and CPU that are reserved for the host.
    pub enforces_reserved: bool,
}

impl Cgroups {
    pub(super) fn read(r: &mut Reader) -> Self {
        Self {
            task_limits: r.feature_mode("ECS_ENABLE_TASK_CPU_MEM_LIMIT"),
            root: r.get_or("ECS_CGROUP_PATH", "/sys/fs/cgroup", values::host_path),
            cpu_period: r.get_or("ECS_CGROUP_CPU_PERIOD", "100ms", cpu_period),
            pids_limit: r.get("ECS_TASK_PIDS_LIMIT", values::number(1..=4_194_304)),
            propagate_memory_limit: r.flag("ECS_PROPAGATE_TASK_MEMORY_LIMIT_CGROUPV2", false),
            enforces_reserved: r.flag("ECSD_ENFORCE_RESERVED", true),
        }
    }
}

fn cpu_period(text: &str) -> Parsed<Duration> {
    let period = duration::any(text)?.value;
    if (8_000..=100_000).contains(&period.as_micros()) {
        exact(period)
    } else {
        Err("write 8ms to 100ms".into())
    }
}
