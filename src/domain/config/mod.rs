//! Settings: upstream's files, precedence and effective defaults.
//!
//! Reading never fails. It gives a usable [`Config`] and every [`ConfigProblem`] found on the way, and
//! the caller decides what a fatal one means.

mod aws;
mod awsvpc;
mod boot;
mod cleanup;
mod cluster;
mod collections;
mod duration;
mod features;
mod host;
mod instance;
#[cfg(any(test, feature = "fuzzing"))]
pub mod invariants;
mod json;
mod keys;
pub mod label_value;
mod limits;
mod lines;
mod logs;
mod prepull;
mod problem;
mod prometheus;
#[cfg(test)]
mod properties;
mod reader;
mod registries;
mod self_healing;
mod sources;
mod tasks;
mod telemetry;
#[cfg(test)]
mod tests;
mod values;

use std::net::{Ipv4Addr, Ipv6Addr};

pub use aws::{Aws, Proxy, Roots};
pub use awsvpc::Awsvpc;
pub use boot::Boot;
pub use cleanup::Cleanup;
#[cfg(test)]
pub use cleanup::Untracked;
pub use cluster::Cluster;
pub use duration::timeout;
pub use features::{Features, JsonFileLimit};
pub use host::{DockerHost, Firewall, Host, RateLimit};
pub use instance::Instance;
pub use json::is_agent_configuration;
pub use limits::read_stream;
pub use lines::{decode, variables_in};
pub use logs::{LogFile, LogFormat, LogLevel, Logs, Rollover};
pub use prepull::{PrePull, image_name};
pub use problem::{ConfigProblem, Origin, Severity};
pub use prometheus::Prometheus;
pub use reader::Setting;
pub use registries::Logins;
pub use self_healing::{HealingMode, SelfHealing};
pub use sources::{HostFacts, Sources};
pub use tasks::{Cgroups, PullBehavior, Tasks};
pub use telemetry::Telemetry;

pub const INTROSPECTION_PORT: u16 = 51678;
pub const TASK_PORT: u16 = 51679;
/// Where tasks request their credentials and metadata. The firewall redirects it to [`TASK_PORT`].
pub const TASK_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 170, 2);
pub const IMDS_IPV4: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
pub const IMDS_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);

/// The setting of a feature that is on by default, but that some hosts cannot provide.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FeatureMode {
    Off,
    WhereAvailable,
    /// Explicitly enabled, so the agent must not start on a host that cannot provide it.
    Required,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub aws: Aws,
    pub awsvpc: Awsvpc,
    pub boot: Boot,
    pub cgroups: Cgroups,
    pub cleanup: Cleanup,
    pub features: Features,
    pub host: Host,
    pub instance: Instance,
    pub prepull: PrePull,
    /// `None` if it is off.
    pub self_healing: Option<SelfHealing>,
    pub tasks: Tasks,
    pub telemetry: Telemetry,
}

impl Config {
    pub fn read(sources: &Sources) -> (Self, Vec<ConfigProblem>) {
        let (config, _, problems) = Self::read_with_settings(sources);
        (config, problems)
    }

    /// Whether a restart would replace `self` with something else. That excludes the attributes, which ECS
    /// takes only at the first registration.
    pub fn needs_restart_for(&self, new: &Self) -> bool {
        let mut new = new.clone();
        new.instance.attributes.clone_from(&self.instance.attributes);
        new != *self
    }

    /// Also returns each effective value and its origin.
    pub fn read_with_settings(sources: &Sources) -> (Self, Vec<Setting>, Vec<ConfigProblem>) {
        let mut reader = reader::Reader::new(sources);
        let instance = Instance::read(&mut reader);
        let aws = Aws::read(&mut reader, instance.is_external, sources.facts);
        let mut config = Self {
            tasks: Tasks::read(&mut reader, aws.is_ipv6_only),
            aws,
            awsvpc: Awsvpc::read(&mut reader, instance.is_external),
            boot: Boot::read(&mut reader),
            cgroups: Cgroups::read(&mut reader),
            cleanup: Cleanup::read(&mut reader),
            features: Features::read(&mut reader, instance.is_external),
            host: Host::read(&mut reader),
            instance,
            prepull: PrePull::read(&mut reader),
            self_healing: SelfHealing::read(&mut reader),
            telemetry: Telemetry::read(&mut reader),
        };
        config.cleanup.excluded.extend(config.prepull.images.iter().cloned());
        let reserved = &mut config.instance.reserved_tcp_ports;
        let port = config.host.prometheus.map(|prometheus| prometheus.port);
        reserved.extend(port.filter(|port| !reserved.contains(port)));
        let (settings, problems) = reader.finish();
        (config, settings, problems)
    }
}

#[cfg(test)]
impl Default for Config {
    fn default() -> Self {
        Self::read(&Sources::default()).0
    }
}
