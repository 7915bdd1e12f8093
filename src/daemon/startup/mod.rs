//! The second half of start-up: from the instance metadata to a connection with ECS.

mod launch;
mod options;
mod resolve;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use tokio::sync::watch;
use tokio::time::timeout;

use super::crashes::CrashLoop;
use super::settings::Settings;
use super::{Daemon, Fatal, docker, identity_check, takeover};
use crate::domain::config::{Config, DockerHost};
use crate::domain::identity::{Attributes, Identity, Placement};
use crate::domain::util::error_chain;
use crate::features::stats::Stats;
use crate::features::{FeatureContext, Features};
use crate::health::{Condition, ConditionHandle, HostOptions, Outage};
use crate::platform::aws::{Aws, Ecs, Imds};
use crate::platform::docker::Docker;
use crate::platform::linux::{blocking, machine};
use crate::platform::net;
use crate::services::admin_socket::Dependencies;
use crate::services::control_plane::{Registrar, capabilities};
use crate::state::CredentialStore;
use crate::state::store::{Contents, Store};

/// At boot, Docker may still be starting.
const DOCKER_START_ALLOWANCE: Duration = Duration::from_secs(5);

pub struct Startup<'a> {
    pub daemon: &'a mut Daemon,
    pub starting: ConditionHandle,
    pub store: Store,
    pub credential_store: CredentialStore,
    pub stats: Stats,
    pub dependencies: Dependencies,
    pub crashes: CrashLoop,
    /// User data is still running, and may yet change the settings.
    pub is_early: bool,
}

/// Clients for the external systems, once each is reachable.
struct Clients {
    imds: Option<Arc<Imds>>,
    aws: Aws,
    ecs: Ecs,
    docker: Docker,
    features: Arc<Features>,
}

impl Startup<'_> {
    pub async fn run(mut self, settings: Settings, mut contents: Contents) -> Result<(), Fatal> {
        let imds = Imds::from_config(&settings.config.aws);
        let (config, metadata) = self.resolve_config(settings, imds.as_deref(), &contents).await?;
        let attributes = watch::Sender::default();
        self.watch_settings(attributes.subscribe());
        let placement = metadata.placement.clone();
        let aws = Aws::new(&config.aws, &placement.region, imds.clone());
        let detailed_os = match config.instance.detailed_os.clone() {
            Some(configured) => configured,
            None => blocking::run(machine::detailed_os).await,
        };
        let ecs = Ecs::new(&aws, &detailed_os);
        drop(self.dependencies.ecs.set(ecs.clone()));
        let takeover = contents.takeover.take();
        let mut contents = self.resolve_identity(contents, &config, &placement, &ecs).await;
        let saved = contents.identity.take();
        if saved.is_none() {
            self.check_data_source(&metadata).await?;
        }
        self.start_self_healing(&config, &aws, &ecs, imds.clone());
        self.warm_up(&config, saved.as_ref(), &aws, imds.as_deref()).await;

        let clients = self.connect_clients(&config, &placement, imds, aws, ecs).await?;
        let is_takeover = takeover.is_some();
        if let Some(takeover) = takeover {
            self.adopt(takeover, &mut contents.tasks, &config, &clients).await;
        }
        let capacity =
            machine::capacity(&config, net::ports::ephemeral_range(), clients.features.gpus());
        let registrar = Registrar {
            capabilities: capabilities(&config, &clients.docker.daemon(), &clients.features),
            config: config.instance.clone(),
            capacity: capacity.clone(),
            ecs: clients.ecs.clone(),
            aws: clients.aws.clone(),
            starting: self.starting.clone(),
            imds: clients.imds.clone(),
            placement,
            detailed_os,
        };

        // A host that is already registered manages its tasks without waiting for ECS.
        let mut identity = match &saved {
            Some(saved) => saved.clone(),
            None => self.register(&registrar, None, &attributes).await?,
        };
        let channels =
            self.start_engine(&config, &clients, &identity, capacity, &mut contents).await;
        if is_takeover {
            self.daemon
                .loops
                .spawn(takeover::end_interim_redirect(self.daemon.firewall_ready.subscribe()));
        }
        if saved.is_some() {
            identity = self.register(&registrar, saved.as_ref(), &attributes).await?;
        }
        self.watch_instance(&config, &clients.ecs, &identity, attributes);
        self.start_control_plane(&config, clients, identity, channels, contents);
        Ok(())
    }

    async fn connect_clients(
        &self,
        config: &Config,
        placement: &Placement,
        imds: Option<Arc<Imds>>,
        aws: Aws,
        ecs: Ecs,
    ) -> Result<Clients, Fatal> {
        let (daemon, systemd) = (&*self.daemon, &self.daemon.systemd);
        let docker = self.wait_for_docker(&config.host.docker).await;
        drop(self.dependencies.docker.set(docker.clone()));
        let host = FeatureContext {
            config,
            placement,
            docker: &docker,
            systemd,
            aws: &aws,
            ecs: &ecs,
            imds: imds.as_ref(),
            credential_store: &self.credential_store,
            registry: &daemon.registry,
            conditions: &daemon.conditions,
            heartbeats: &daemon.heartbeats,
            metrics: &daemon.metrics.features,
            gpu_report: &daemon.gpu_report,
        };
        // Docker's probe has not started yet, and self-healing must see a Docker that hangs only here.
        let unresponsive = daemon.conditions.handle(Condition::DockerUnresponsive);
        let detect = || {
            Features::detect(&host).inspect_err(|error| _ = unresponsive.set(error_chain(error)))
        };
        let features = self.waiting_for("Docker").retry(detect).await?;
        unresponsive.clear();
        let _ = daemon.options.set(HostOptions::new(config, features.task_cap()));
        features.add_routes_to(&daemon.feature_routes);
        Ok(Clients { imds, aws, ecs, docker, features: features.into() })
    }

    /// The engine and the probes, which report on Docker later, have not started yet.
    async fn wait_for_docker(&self, host: &DockerHost) -> Docker {
        let connect = || docker::connect(host, &self.daemon.systemd);
        let mut connecting = pin!(self.waiting_for("Docker").retry(connect));
        if let Ok(docker) = timeout(DOCKER_START_ALLOWANCE, &mut connecting).await {
            return docker;
        }
        let unreachable = self.daemon.conditions.handle(Condition::DockerUnreachable);
        unreachable.set("Docker has not answered since the agent started");
        let docker = connecting.await;
        unreachable.clear();
        docker
    }

    async fn register(
        &self,
        registrar: &Registrar,
        saved: Option<&Identity>,
        attributes_in_ecs: &watch::Sender<Option<Attributes>>,
    ) -> Result<Identity, Fatal> {
        self.crashes.back_off(&self.starting).await;
        let (identity, instance) = registrar.register(saved).await?;
        self.daemon.conditions.instance_status().record(&instance, None);
        attributes_in_ecs.send_replace(Some(instance.attributes));
        if saved.is_none() && self.is_early {
            identity_check::record_early_attributes(&registrar.config);
        }
        self.disk_outage().retry(|| self.store.save_identity(&identity)).await;
        identity_check::publish_registered(&identity, &self.daemon.registry);
        Ok(identity)
    }

    fn disk_outage(&self) -> Outage {
        Outage::local(&self.daemon.conditions.handle(Condition::StateWriteFailing), "the disk")
    }

    fn waiting_for(&self, what: &'static str) -> Outage {
        self.starting.set(format!("Waiting for {what}"));
        Outage::local(&self.starting, what)
    }
}
