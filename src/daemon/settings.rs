//! The settings to run with: those in the files, or the last good ones if live tasks depend on the agent.

use crate::domain::config::{Config, ConfigProblem, HostFacts, Severity, Sources};
use crate::health::ConditionHandle;
use crate::platform::linux::{config_files, machine};
use crate::platform::logging::id;
use crate::platform::net::host_routes;
use crate::state::next_start::{LAST_GOOD, adopted_sources};

#[derive(Clone)]
pub struct Settings {
    pub config: Config,
    pub sources: Sources,
    pub problems: Vec<ConfigProblem>,
}

impl Settings {
    pub fn current() -> Self {
        Self::of(config_files::current_sources())
    }

    /// Settings for opening the state file and the ports, before user data has finished.
    pub fn provisional() -> Self {
        let current = Self::current();
        if current.fatal().is_some() { Self::last_good().unwrap_or(current) } else { current }
    }

    /// Also reads the routes, which are in place by the time that user data can be fetched.
    pub async fn with_user_data(mut self, user_data: &str) -> Self {
        self.sources.facts = HostFacts {
            has_only_ipv6_routes: host_routes::is_ipv6_only().await,
            is_kernel_in_fips_mode: machine::is_in_fips_mode(),
        };
        Self::of(self.sources.with_user_data(user_data.as_bytes()))
    }

    /// Invalid settings are fatal, unless exiting would cut live tasks off from their credentials.
    pub fn or_last_good(
        self,
        has_live_tasks: bool,
        not_applied: &ConditionHandle,
    ) -> Result<Self, ConfigProblem> {
        let Some(fatal) = self.fatal().cloned() else { return Ok(self) };
        self.problems.iter().filter(|&problem| *problem != fatal).for_each(warn);
        let last_good = Self::last_good().filter(|_| has_live_tasks).ok_or(fatal.clone())?;
        let text = format!("Running on the last good settings to protect live tasks: {fatal}");
        tracing::error!(message_id = id::SETTINGS_NOT_APPLIED, "{text}");
        not_applied.set(text);
        Ok(Self { problems: Vec::new(), ..last_good })
    }

    /// Logs the warnings, and keeps these settings as the last good ones.
    pub fn adopt(self) -> Config {
        self.problems.iter().for_each(warn);
        LAST_GOOD.write(&self.sources);
        self.config
    }

    pub fn of(sources: Sources) -> Self {
        let (config, mut problems) = Config::read(&sources);
        problems.extend(check_against_host(&config, &sources));
        Self { config, sources, problems }
    }

    fn last_good() -> Option<Self> {
        adopted_sources().map(Self::of).filter(|settings| settings.fatal().is_none())
    }

    pub fn fatal(&self) -> Option<&ConfigProblem> {
        self.problems.iter().find(|problem| problem.severity == Severity::Fatal)
    }
}

fn warn(problem: &ConfigProblem) {
    tracing::warn!(message_id = id::BAD_SETTING, "{problem}");
}

/// Finds a setting that parses, but cannot work on this host.
fn check_against_host(config: &Config, sources: &Sources) -> Option<ConfigProblem> {
    let (aws, instance) = (&config.aws, &config.instance);
    for (key, reserved, total, unit) in [
        ("ECS_RESERVED_MEMORY", instance.reserved_memory_mib, machine::memory_mib(), "MiB"),
        ("ECSD_RESERVED_CPU", instance.reserved_cpu_units, machine::cpu_units(), "CPU units"),
    ] {
        if u64::from(reserved) > total {
            let text = format!(
                "{key} is {reserved} {unit}, but the host has only {total} {unit}; lower it"
            );
            return Some(ConfigProblem::new(Severity::Fatal, &sources.origin_of(key), text));
        }
    }
    let has_region =
        aws.imds_endpoint.is_some() || aws.region.is_some() || aws.fallback_region.is_some();
    let text = "cannot determine the region without instance metadata; set AWS_DEFAULT_REGION";
    (!has_region).then(|| {
        ConfigProblem::new(Severity::Fatal, &sources.origin_of("AWS_DEFAULT_REGION"), text)
    })
}
