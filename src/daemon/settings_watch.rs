//! Comparing the settings files and the unit's variables with what the agent runs with, and with what ECS has.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::Settings;
use crate::domain::config::{Config, Severity, Sources};
use crate::domain::identity::Attributes;
use crate::health::{Condition, ConditionHandle, Conditions};
use crate::platform::linux::blocking;
use crate::platform::linux::config_files::read_if_present;
use crate::platform::systemd::{AGENT, Manager};
use crate::platform::timer::next_tick;
use crate::state::TaskRegistry;
use crate::state::next_start::UnitVariables;

const INTERVAL: Duration = Duration::from_secs(5);
const BUS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct SettingsWatch {
    registry: TaskRegistry,
    /// `None` until ECS has answered this process's registration.
    attributes_in_ecs: watch::Receiver<Option<Attributes>>,
    changed: ConditionHandle,
    invalid: ConditionHandle,
    not_applied: ConditionHandle,
    attributes_not_applied: ConditionHandle,
}

impl SettingsWatch {
    pub fn new(
        conditions: &Conditions,
        registry: TaskRegistry,
        attributes_in_ecs: watch::Receiver<Option<Attributes>>,
    ) -> Self {
        Self {
            registry,
            attributes_in_ecs,
            changed: conditions.handle(Condition::SettingsChanged),
            invalid: conditions.handle(Condition::SettingsInvalid),
            not_applied: conditions.handle(Condition::SettingsNotApplied),
            attributes_not_applied: conditions.handle(Condition::AttributesNotApplied),
        }
    }

    /// `adopted` are the sources of the settings in effect. Never returns.
    pub async fn run(self, adopted: Sources, systemd: Manager) {
        let in_effect = Config::read(&adopted).0;
        // A wrapper script may set variables that systemd cannot see. So keep the process's variables until those of
        // the unit change.
        let (mut first_variables, mut changed_variables) = (None, None);
        loop {
            if let Ok(Ok(environment)) = timeout(BUS_TIMEOUT, systemd.environment(AGENT)).await {
                let variables = blocking::run(|| UnitVariables::read(environment).variables).await;
                let first = first_variables.get_or_insert_with(|| variables.clone());
                changed_variables = (*first != variables).then_some(variables);
            }
            let (adopted, variables) = (adopted.clone(), changed_variables.clone());
            let read = move || {
                Settings::of(match variables {
                    Some(variables) => adopted.with_current(&read_if_present, variables),
                    None => adopted.with_current_files(&read_if_present),
                })
            };
            self.compare(&in_effect, &blocking::run(read).await);
            next_tick(INTERVAL).await;
        }
    }

    fn compare(&self, in_effect: &Config, files: &Settings) {
        self.invalid.show(describe_errors(files));
        if files.fatal().is_some() {
            self.changed.clear();
            return;
        }
        let (instance, identity) = (&files.config.instance, self.registry.identity());
        // The agent may have stayed in its cluster although it started with another name.
        let names_own_cluster = identity.as_ref().is_some_and(|identity| {
            instance.cluster.as_ref().is_none_or(|it| it.is_same_as(&identity.cluster))
        });
        let mut in_effect = in_effect.clone();
        if names_own_cluster {
            in_effect.instance.cluster.clone_from(&instance.cluster);
        }
        let has_changed = in_effect.needs_restart_for(&files.config);
        let text = "The settings have changed; `systemctl restart ecs` applies them";
        self.changed.show(has_changed.then(|| text.into()));

        let in_ecs = self.attributes_in_ecs.borrow();
        let Some((identity, in_ecs)) = identity.zip(in_ecs.as_ref()) else { return };
        if !has_changed && names_own_cluster {
            self.not_applied.clear();
        }
        let commands = identity.attribute_commands(&instance.attributes, in_ecs);
        self.attributes_not_applied.show((!commands.is_empty()).then(|| {
            format!(
                "ECS_INSTANCE_ATTRIBUTES differs from what ECS has, and a restart does not send it. Unless the \
                 role allows ecs:DescribeContainerInstances, this notice stays until a restart after you run: {}",
                commands.join(" && ")
            )
        }));
    }
}

/// Any user can read the message, so it does not quote the files.
fn describe_errors(files: &Settings) -> Option<String> {
    let what = match files.fatal() {
        Some(fatal) => format!("The agent would not start with the setting at {}", fatal.origin),
        None => {
            let mut problems = files.problems.iter().cloned().chain(files.sources.overridden());
            let error = problems.find(|problem| problem.severity != Severity::Warning)?;
            format!("The setting at {} is invalid", error.origin)
        }
    };
    Some(format!("{what}; see `ecsd config check`"))
}
