//! The second half of start-up: from the instance metadata to a connection with ECS.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::crashes::Crashes;
use super::placement::{self, Metadata};
use super::settings::Settings;
use super::standing::{self, Standing};
use super::takeover::Adoption;
use super::{Fatal, docker, power_off};
use crate::aws::{Aws, Ecs, Imds};
use crate::base::with_causes;
use crate::config::{Config, Telemetry, Wish};
use crate::control::{Acs, Attachments, Outbox, Registrar, Tcs, auto_scaling, capabilities};
use crate::docker::Docker;
use crate::engine::{self, Engine};
use crate::features::{Features, Surroundings};
use crate::hub::{Hub, Order, Outage, Topic};
use crate::identity::{Identity, Placement};
use crate::logs::id;
use crate::operator::Reached;
use crate::stats::Stats;
use crate::store::{Contents, Outgoing, Store, Takeover};
use crate::systemd::Manager;
use crate::task::{Capacity, Task};
use crate::vault::Vault;
use crate::{boot, machine, net};

pub struct Join<'a> {
    pub hub: Hub,
    pub store: Store,
    pub vault: Vault,
    pub stats: Stats,
    pub reached: Reached,
    pub systemd: Manager,
    pub crashes: Crashes,
    /// User data is still running, and may yet change the settings.
    pub is_early: bool,
    pub loops: &'a mut JoinSet<()>,
}

/// The control plane's ends of its lines to the engine.
type Lines = (mpsc::UnboundedSender<Order>, mpsc::UnboundedReceiver<Outgoing>);

/// The systems outside, once each has been reached.
struct Reach {
    imds: Option<Arc<Imds>>,
    aws: Aws,
    ecs: Ecs,
    docker: Docker,
    features: Arc<Features>,
}

impl Join<'_> {
    pub async fn run(mut self, settings: Settings, mut contents: Contents) -> Result<(), Fatal> {
        let imds = settings.config.aws.imds_endpoint.as_deref().map(Imds::new).map(Arc::new);
        let head_start = docker::HeadStart::begin(&settings.config.host.docker, &self.systemd);
        let (config, metadata) = self.settle_config(settings, imds.as_deref(), &contents).await?;
        let placement = metadata.placement.clone();
        let aws = Aws::new(&config.aws, &placement.region, imds.clone());
        let detailed_os = config.instance.detailed_os.clone().unwrap_or_else(machine::detailed_os);
        let ecs = Ecs::new(&aws, &detailed_os);
        drop(self.reached.ecs.set(ecs.clone()));
        let takeover = contents.takeover.take();
        let mut contents = self.settle_identity(contents, &config, &placement, &ecs).await;
        let saved = contents.identity.take();
        if saved.is_none() {
            self.check_data_source(&metadata)?;
        }
        if let Some(imds) = &imds
            && config.boot.wait_in_warm_pool
            && !saved.as_ref().is_some_and(standing::is_registered_since_boot)
        {
            auto_scaling::until_in_service(imds, &self.hub.status).await;
        }

        let reach = self.reach_docker(head_start, &config, &placement, imds, aws, ecs).await?;
        if let Some(takeover) = takeover {
            self.adopt(takeover, &mut contents.tasks, &config, &reach).await;
        }
        let capacity =
            machine::capacity(&config, net::ports::ephemeral_range(), &reach.features.gpus());
        let registrar = Registrar {
            capabilities: capabilities(&config, &reach.docker.daemon(), &reach.features),
            attributes: reach.features.attributes(),
            config: config.instance.clone(),
            capacity: capacity.clone(),
            ecs: reach.ecs.clone(),
            aws: reach.aws.clone(),
            status: self.hub.status.clone(),
            imds: reach.imds.clone(),
            placement,
            detailed_os,
        };

        // A host that is already registered looks after its tasks without waiting for ECS.
        let mut identity = match &saved {
            Some(saved) => saved.clone(),
            None => self.register(&registrar, None).await?,
        };
        let lines = self.start_engine(&config, &reach, &identity, capacity, &mut contents).await;
        if saved.is_some() {
            identity = self.register(&registrar, saved.as_ref()).await?;
        }
        self.start_control(&config, reach, identity, lines, contents);
        Ok(())
    }

    async fn adopt(
        &mut self,
        takeover: Takeover,
        tasks: &mut [Task],
        config: &Config,
        reach: &Reach,
    ) {
        let adoption = Adoption {
            docker: reach.docker.clone(),
            features: reach.features.clone(),
            store: self.store.clone(),
            hub: self.hub.clone(),
            data_dir: config.host.data_dir.clone(),
        };
        let listed = adoption.find_containers(tasks).await;
        self.loops.spawn(adoption.finish(listed, takeover.images));
    }

    async fn start_engine(
        &mut self,
        config: &Config,
        reach: &Reach,
        identity: &Identity,
        capacity: Capacity,
        contents: &mut Contents,
    ) -> Lines {
        let (outbox, outgoing) = mpsc::unbounded_channel();
        self.hub.metrics.outbox_depth.set(contents.outbox.len() as i64);
        contents.outbox.drain(..).for_each(|report| outbox.send(report).unwrap_or_default());
        let (orders, orders_received) = mpsc::unbounded_channel();
        self.loops.spawn(power_off::serve(
            self.hub.clone(),
            self.store.clone(),
            orders.clone(),
            config.tasks.stop_timeout,
        ));
        let parts = engine::Parts {
            config: config.tasks.clone(),
            identity: identity.clone(),
            docker: reach.docker.clone(),
            store: self.store.clone(),
            vault: self.vault.clone(),
            hub: self.hub.clone(),
            features: reach.features.clone(),
            outbox,
        };
        let tasks = std::mem::take(&mut contents.tasks);
        let engine = Engine::start(parts, capacity, tasks, contents.needs_recovery).await;
        self.loops.spawn(engine.run(orders_received));
        let features = reach.features.clone();
        self.loops.spawn(async move { features.serve().await });
        let Telemetry { sample_every, metrics, .. } = config.telemetry;
        let pulse = self.hub.pulses.enrol("the sampling of containers");
        self.loops.spawn(self.stats.clone().sweep_every(sample_every, metrics, pulse));
        (orders, outgoing)
    }

    fn start_control(
        self,
        config: &Config,
        reach: Reach,
        identity: Identity,
        (orders, outgoing): Lines,
        contents: Contents,
    ) {
        let (Self { hub, store, stats, loops, .. }, Reach { imds, aws, ecs, docker, features }) =
            (self, reach);
        loops.spawn(
            Outbox::new(ecs.clone(), identity.cluster.clone(), store.clone(), hub.clone())
                .run(outgoing),
        );
        if let Some(imds) = imds {
            loops.spawn(auto_scaling::drain_on_notice(
                config.boot.clone(),
                imds,
                ecs.clone(),
                identity.clone(),
                hub.clone(),
            ));
        }
        let (expect, expected) = mpsc::unbounded_channel();
        let watcher = Attachments {
            ecs: ecs.clone(),
            identity: identity.clone(),
            features: features.clone(),
            store: store.clone(),
            hub: hub.clone(),
        };
        loops.spawn(watcher.run(contents.attachments, expected));
        hub.status.set(Topic::Link, "Waiting for the connection to ECS");
        let acs = Acs {
            identity: identity.clone(),
            ecs: ecs.clone(),
            aws: aws.clone(),
            docker: docker.clone(),
            hub: hub.clone(),
        };
        loops.spawn(acs.run(orders, expect, store, contents.manifest_timeline));
        let config = config.telemetry;
        if config.metrics || config.health {
            loops.spawn(Tcs { config, identity, ecs, aws, docker, features, stats, hub }.run());
        }
    }

    fn check_data_source(&self, metadata: &Metadata) -> Result<(), Fatal> {
        let Some(instance_id) = &metadata.placement.ec2_instance_id else { return Ok(()) };
        let is_for_cloud_init = metadata.has_user_data_for_cloud_init();
        Ok(boot::check_data_source(Path::new("/"), instance_id, !self.is_early, is_for_cloud_init)?)
    }

    /// User data is the last source of settings, and may be the only one that names the cluster.
    async fn settle_config(
        &self,
        settings: Settings,
        imds: Option<&Imds>,
        contents: &Contents,
    ) -> Result<(Config, Metadata), Fatal> {
        let registered =
            contents.identity.as_ref().filter(|saved| standing::is_registered_since_boot(saved));
        let mut metadata = match imds {
            Some(imds) => {
                self.waiting_for("the instance metadata service")
                    .wait_out(|| placement::ask_or_recall(imds, registered))
                    .await
            }
            None => Metadata::default(),
        };
        let settings = settings.with_user_data(&metadata.user_data);
        let has_live_tasks = standing::has_live_tasks(contents);
        let mut config = settings.or_last_good(has_live_tasks, &self.hub.status)?.adopt();
        // Like a broken file, a feature that cannot be had is no reason to take live tasks' credentials away.
        for wish in [&mut config.cgroups.task_limits, &mut config.awsvpc.wish] {
            if has_live_tasks && *wish == Wish::Required {
                *wish = Wish::WhereAvailable;
            }
        }
        let own_region = imds.map(|_| &metadata.placement.region);
        metadata.placement.region = placement::region(&config.aws, own_region).unwrap_or_default();
        Ok((config, metadata))
    }

    /// Returns the state to go on with, which is empty if the host must register anew.
    async fn settle_identity(
        &self,
        mut contents: Contents,
        config: &Config,
        placement: &Placement,
        ecs: &Ecs,
    ) -> Contents {
        let has_live_tasks = standing::has_live_tasks(&contents);
        let Some(saved) = &mut contents.identity else { return contents };
        let standing = standing::of(saved, placement, &config.instance, has_live_tasks);
        if !self.is_early {
            standing::forget_early_attributes();
        }
        match standing {
            Standing::Unchanged => {
                saved.cluster = config.instance.cluster.as_ref().unwrap_or(&saved.cluster).clone();
                return contents;
            }
            Standing::Held => {
                let text = format!(
                    "Staying in cluster {} for its live tasks; stop them and restart the agent to move",
                    saved.cluster
                );
                tracing::error!(
                    message_id = id::SETTINGS_HELD,
                    "The cluster or the attributes have changed. {text}"
                );
                self.hub.status.set(Topic::Config, text);
                return contents;
            }
            Standing::Copied => tracing::warn!(
                "The saved state is another EC2 instance's, so this one registers anew"
            ),
            Standing::Moving => {
                tracing::warn!(
                    "The cluster or the attributes have changed, so this host registers anew"
                );
                if let Err(error) = ecs.deregister(&saved.cluster, &saved.instance_arn).await {
                    tracing::warn!(
                        "Cannot deregister {}, so it stays listed: {}",
                        saved.instance_arn,
                        with_causes(&error)
                    );
                }
            }
        }
        let aside = self.hub.disk_outage().wait_out(|| self.store.start_over()).await;
        tracing::info!("The old state was set aside as {}", aside.display());
        self.hub.board.clear();
        Contents::default()
    }

    async fn reach_docker(
        &self,
        head_start: docker::HeadStart,
        config: &Config,
        placement: &Placement,
        imds: Option<Arc<Imds>>,
        aws: Aws,
        ecs: Ecs,
    ) -> Result<Reach, Fatal> {
        let Self { systemd, hub, vault, .. } = self;
        let outage = self.waiting_for("Docker");
        let docker = match head_start.connection_to(&config.host.docker).await {
            Some(docker) => docker,
            None => outage.wait_out(|| docker::connect(&config.host.docker, systemd)).await,
        };
        drop(self.reached.docker.set(docker.clone()));
        let host = Surroundings {
            config,
            placement,
            docker: &docker,
            systemd,
            aws: &aws,
            ecs: &ecs,
            imds: imds.as_ref(),
            vault,
            hub,
        };
        let features = self.waiting_for("Docker").wait_out(|| Features::detect(&host)).await?;
        Ok(Reach { imds, aws, ecs, docker, features: features.into() })
    }

    async fn register(
        &self,
        registrar: &Registrar,
        saved: Option<&Identity>,
    ) -> Result<Identity, Fatal> {
        self.crashes.hold_back(&self.hub.status).await;
        let identity = registrar.register(saved).await?;
        if saved.is_none() && self.is_early {
            standing::note_early_attributes(&registrar.config);
        }
        self.hub.disk_outage().wait_out(|| self.store.save_identity(&identity)).await;
        standing::publish_registered(&identity, &self.hub);
        Ok(identity)
    }

    fn waiting_for(&self, what: &'static str) -> Outage {
        self.hub.status.set(Topic::Link, format!("Waiting for {what}"));
        Outage::new(&self.hub.status, Topic::Link, what, Outage::NEARBY)
    }
}
