//! The parts of start-up that settings turn on: the warm pool, pre-pulled images and self-healing.

use std::sync::Arc;

use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::Startup;
use crate::daemon::prepull::{PrePull, Scope};
use crate::daemon::{Daemon, identity_check};
use crate::domain::config::{Config, DockerHost};
use crate::domain::identity::Identity;
use crate::features::HostPuller;
use crate::health::Condition;
use crate::platform::aws::{Aws, Ecs, Imds};
use crate::services::control_plane::{HealingStore, SelfHealer, auto_scaling};
use crate::state::Latch;

impl Startup<'_> {
    /// Pre-pulls images, and waits in the warm pool. A host that has registered before waits for no image.
    pub(super) async fn warm_up(
        &mut self,
        config: &Config,
        saved: Option<&Identity>,
        aws: &Aws,
        imds: Option<&Imds>,
    ) {
        let scope = if saved.is_some() { Scope::Missing } else { Scope::All };
        let pulling = self.prepull(config, aws, scope).await;
        let is_in_service = saved.is_some_and(identity_check::is_registered_since_boot);
        if let Some(imds) = imds.filter(|_| config.boot.wait_in_warm_pool && !is_in_service)
            && auto_scaling::until_in_service(imds, &self.starting).await
        {
            // A tag may point to a newer image after the time in the warm pool, so pull again.
            pulling.inspect(AbortHandle::abort);
            self.prepull(config, aws, scope).await;
        }
    }

    async fn prepull(&mut self, config: &Config, aws: &Aws, scope: Scope) -> Option<AbortHandle> {
        let images = Some(config.prepull.images.clone()).filter(|images| !images.is_empty())?;
        let docker = self.wait_for_docker(&config.host.docker).await;
        let was_tried = Latch::default();
        let prepull = PrePull {
            images,
            scope,
            puller: HostPuller::new(config, docker, aws.clone()),
            incomplete: self.daemon.conditions.handle(Condition::PrepullIncomplete),
            health: self.daemon.conditions.subscribe(),
            outcomes: self.daemon.metrics.features.prepulls.clone(),
            was_tried: was_tried.clone(),
        };
        let pulling = self.daemon.loops.spawn(prepull.run());
        if scope == Scope::All {
            let limit = config.prepull.timeout;
            self.starting.set(format!("Waiting up to {limit:?} for images to be pre-pulled"));
            if timeout(limit, was_tried.subscribe().wait()).await.is_err() {
                tracing::warn!(
                    "Pre-pulling has taken over {limit:?}, and continues in the background"
                );
            }
        }
        Some(pulling)
    }

    pub(super) fn start_self_healing(
        &mut self,
        config: &Config,
        aws: &Aws,
        ecs: &Ecs,
        imds: Option<Arc<Imds>>,
    ) {
        let Daemon { conditions, registry, metrics, loops, .. } = self.daemon;
        let store = HealingStore::new(&config.host.data_dir);
        let Some(self_healing) = config.self_healing else {
            loops.spawn(store.forget());
            return;
        };
        let healer = SelfHealer {
            config: self_healing,
            is_docker_local: matches!(config.host.docker, DockerHost::Socket(_)),
            aws: aws.clone(),
            ecs: ecs.clone(),
            imds,
            registry: registry.reader(),
            health: conditions.subscribe(),
            instance_status: conditions.instance_status(),
            condition: conditions.handle(Condition::SelfHealing),
            actions: metrics.features.self_healing.clone(),
            store,
        };
        loops.spawn(healer.run());
    }
}
