//! Resolving the final settings, and whether the saved registration still applies.

use std::path::Path;

use super::Startup;
use crate::daemon::Fatal;
use crate::daemon::identity_check::{self, IdentityCheck};
use crate::daemon::placement::{self, Metadata};
use crate::daemon::settings::Settings;
use crate::domain::config::{Config, FeatureMode};
use crate::domain::identity::Placement;
use crate::domain::util::error_chain;
use crate::health::Condition;
use crate::platform::aws::{Ecs, Imds};
use crate::platform::linux::blocking;
use crate::platform::logging::id;
use crate::services::boot_gate;
use crate::state::store::Contents;

impl Startup<'_> {
    pub(super) async fn check_data_source(&self, metadata: &Metadata) -> Result<(), Fatal> {
        let Some(instance_id) = metadata.placement.ec2_instance_id.clone() else { return Ok(()) };
        let is_for_cloud_init = metadata.has_user_data_for_cloud_init();
        let has_ended = !self.is_early;
        let check = move || {
            boot_gate::check_data_source(Path::new("/"), &instance_id, has_ended, is_for_cloud_init)
        };
        Ok(blocking::run(check).await?)
    }

    /// User data is the last source of settings, and may be the only one that names the cluster.
    pub(super) async fn resolve_config(
        &self,
        settings: Settings,
        imds: Option<&Imds>,
        contents: &Contents,
    ) -> Result<(Config, Metadata), Fatal> {
        let registered = contents
            .identity
            .as_ref()
            .filter(|saved| identity_check::is_registered_since_boot(saved));
        let mut metadata = match imds {
            Some(imds) => {
                self.waiting_for("the instance metadata service")
                    .retry(|| placement::fetch_or_use_saved(imds, registered))
                    .await
            }
            None => Metadata::default(),
        };
        let settings = settings.with_user_data(&metadata.user_data).await;
        let has_live_tasks = identity_check::has_live_tasks(contents);
        let mut config = settings
            .or_last_good(
                has_live_tasks,
                &self.daemon.conditions.handle(Condition::SettingsNotApplied),
            )?
            .adopt();
        // As with invalid settings, an unavailable feature must not cut live tasks off from their credentials.
        for mode in [&mut config.cgroups.task_limits, &mut config.awsvpc.mode] {
            if has_live_tasks && *mode == FeatureMode::Required {
                *mode = FeatureMode::WhereAvailable;
            }
        }
        let own_region = imds.map(|_| &metadata.placement.region);
        metadata.placement.region = placement::region(&config.aws, own_region).unwrap_or_default();
        Ok((config, metadata))
    }

    /// Returns the state to continue with, which is empty if the host must register as a new instance.
    pub(super) async fn resolve_identity(
        &self,
        mut contents: Contents,
        config: &Config,
        placement: &Placement,
        ecs: &Ecs,
    ) -> Contents {
        let has_live_tasks = identity_check::has_live_tasks(&contents);
        let Some(saved) = &mut contents.identity else { return contents };
        let identity_check = identity_check::of(saved, placement, &config.instance, has_live_tasks);
        if !self.is_early {
            identity_check::forget_early_attributes();
        }
        match identity_check {
            IdentityCheck::Unchanged => {
                saved.cluster = config.instance.cluster.as_ref().unwrap_or(&saved.cluster).clone();
                return contents;
            }
            IdentityCheck::BlockedByLiveTasks => {
                let text = format!(
                    "Staying in cluster {} because tasks are still running; stop them and restart the agent to move",
                    saved.cluster
                );
                tracing::error!(
                    message_id = id::SETTINGS_NOT_APPLIED,
                    "The cluster or the attributes have changed. {text}"
                );
                self.daemon.conditions.handle(Condition::SettingsNotApplied).set(text);
                return contents;
            }
            IdentityCheck::Copied => tracing::warn!(
                "The saved state belongs to another EC2 instance; registering as a new container instance"
            ),
            IdentityCheck::Reregister => {
                tracing::warn!(
                    "The cluster or the attributes have changed; registering as a new container instance"
                );
                self.starting.set(format!("Deregistering {}", saved.instance_arn));
                if let Err(error) = ecs.deregister(&saved.cluster, &saved.instance_arn).await {
                    tracing::warn!(
                        "Cannot deregister {}, so it remains in the old cluster: {}",
                        saved.instance_arn,
                        error_chain(&error)
                    );
                }
            }
        }
        let aside = self.disk_outage().retry(|| self.store.back_up_and_reset()).await;
        tracing::info!("The old state was set aside as {}", aside.display());
        self.daemon.registry.clear();
        Contents::default()
    }
}
