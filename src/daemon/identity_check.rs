//! Checks whether the saved registration is still valid for this host and its settings.

use std::collections::BTreeMap;

use crate::domain::config::{self, Config};
use crate::domain::identity::{Identity, Placement};
use crate::domain::task::Task;
use crate::platform::linux::machine;
use crate::platform::linux::run_files::RunFile;
use crate::state::store::Contents;
use crate::state::{CredentialStore, TaskRegistryWriter};

/// The ARN that ECS has confirmed since the host booted.
const REGISTERED: RunFile = RunFile("registered");
/// The attributes of a first registration that did not wait for the end of user data.
const EARLY_ATTRIBUTES: RunFile = RunFile("early-attributes");

#[derive(Debug, PartialEq, Eq)]
pub enum IdentityCheck {
    Unchanged,
    /// The state was baked into a machine image. Its registration belongs to another instance.
    Copied,
    /// The settings require a new registration, and no live tasks prevent it.
    Reregister,
    /// The settings require a new registration, but it would orphan live tasks.
    BlockedByLiveTasks,
}

fn classify(
    saved: &Placement,
    now: &Placement,
    needs_new_registration: bool,
    has_live_tasks: bool,
) -> IdentityCheck {
    let instance_ids = saved.ec2_instance_id.as_ref().zip(now.ec2_instance_id.as_ref());
    match (needs_new_registration, has_live_tasks) {
        _ if instance_ids.is_some_and(|(then, now)| then != now) => IdentityCheck::Copied,
        (false, _) => IdentityCheck::Unchanged,
        (true, true) => IdentityCheck::BlockedByLiveTasks,
        (true, false) => IdentityCheck::Reregister,
    }
}

pub fn of(
    saved: &Identity,
    placement: &Placement,
    config: &config::Instance,
    has_live_tasks: bool,
) -> IdentityCheck {
    classify(&saved.placement, placement, needs_new_registration(saved, config), has_live_tasks)
}

/// Custom attributes are sent only at the first registration, so an early one that missed some is redone.
fn needs_new_registration(saved: &Identity, config: &config::Instance) -> bool {
    config.cluster.as_ref().is_some_and(|named| !named.is_same_as(&saved.cluster))
        || EARLY_ATTRIBUTES
            .read::<BTreeMap<String, String>>()
            .is_some_and(|sent| sent != config.attributes)
}

pub fn is_registered_since_boot(identity: &Identity) -> bool {
    REGISTERED.read::<String>().is_some_and(|arn| arn == identity.instance_arn)
}

/// A task that was live before a reboot does not count.
pub fn has_live_tasks(contents: &Contents) -> bool {
    contents.identity.as_ref().is_some_and(is_registered_since_boot)
        && (contents.needs_recovery || contents.tasks.iter().any(Task::has_active_containers))
}

/// Publishes the saved state, so that the HTTP servers can answer immediately.
pub fn publish_saved(
    contents: &Contents,
    config: &Config,
    registry: &TaskRegistryWriter,
    credential_store: &CredentialStore,
) {
    for task in &contents.tasks {
        registry.publish(task);
        credential_store.expect(task);
    }
    contents.settled.iter().for_each(|task| registry.publish_packed(task));
    if let Some(identity) = &contents.identity {
        // A task that has changed under the Go agent since boot proves that the host has registered since.
        let last_activity = contents.takeover.as_ref().and_then(|it| it.last_activity);
        if last_activity.is_some_and(|time| time > machine::booted_at()) {
            REGISTERED.write(&identity.instance_arn);
        }
        let stays = !needs_new_registration(identity, &config.instance) || has_live_tasks(contents);
        registry.set_identity(identity, stays && is_registered_since_boot(identity));
    }
}

/// Lets introspection answer, now and straight after every restart until the host reboots.
pub fn publish_registered(identity: &Identity, registry: &TaskRegistryWriter) {
    registry.set_identity(identity, true);
    REGISTERED.write(&identity.instance_arn);
}

pub fn record_early_attributes(config: &config::Instance) {
    EARLY_ATTRIBUTES.write(&config.attributes);
}

pub fn forget_early_attributes() {
    EARLY_ATTRIBUTES.remove();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_always_registers_again_and_live_tasks_prevent_a_move() {
        let on = |id: Option<&str>| Placement {
            ec2_instance_id: id.map(str::to_owned),
            ..Placement::default()
        };
        for (instance, needs_new_registration, live, expected) in [
            (Some("i-1"), false, false, IdentityCheck::Unchanged),
            (None, false, false, IdentityCheck::Unchanged),
            (Some("i-2"), false, true, IdentityCheck::Copied),
            (Some("i-2"), true, false, IdentityCheck::Copied),
            (Some("i-1"), true, false, IdentityCheck::Reregister),
            (Some("i-1"), true, true, IdentityCheck::BlockedByLiveTasks),
        ] {
            assert_eq!(
                classify(&on(Some("i-1")), &on(instance), needs_new_registration, live),
                expected
            );
        }
    }
}
