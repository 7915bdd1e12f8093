//! Starting the loops that do the agent's work.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::{Clients, Startup};
use crate::daemon::docker::is_systemd_managed;
use crate::daemon::settings_watch::SettingsWatch;
use crate::daemon::takeover::Adoption;
use crate::daemon::{Daemon, power_off, probes};
use crate::domain::config::{Config, Telemetry};
use crate::domain::identity::{Attributes, Identity};
use crate::domain::task::{Capacity, Task};
use crate::health::{Condition, Link};
use crate::platform::aws::Ecs;
use crate::services::control_plane::{
    Acs, AcsStatus, Attachments, InstanceWatch, Messages, Outbox, Tcs, auto_scaling,
};
use crate::services::engine::{self, Engine};
use crate::state::EngineCommand;
use crate::state::next_start::adopted_sources;
use crate::state::store::{Contents, NewReports, RecordsStatus, Takeover, TaskRecords};

/// The control plane's ends of its channels to the engine.
pub(super) struct EngineChannels {
    commands: mpsc::UnboundedSender<EngineCommand>,
    records: TaskRecords,
    new_reports: NewReports,
}

impl Startup<'_> {
    pub(super) async fn adopt(
        &mut self,
        takeover: Takeover,
        tasks: &mut [Task],
        config: &Config,
        clients: &Clients,
    ) {
        let adoption = Adoption {
            docker: clients.docker.clone(),
            features: clients.features.clone(),
            store: self.store.clone(),
            registry: self.daemon.registry.reader(),
            docker_unreachable: self.daemon.conditions.handle(Condition::DockerUnreachable),
            state_write_failing: self.daemon.conditions.handle(Condition::StateWriteFailing),
            data_dir: config.host.data_dir.clone(),
        };
        let listed = adoption.find_containers(tasks).await;
        self.daemon.loops.spawn(adoption.finish(listed, takeover.images));
    }

    pub(super) async fn start_engine(
        &mut self,
        config: &Config,
        clients: &Clients,
        identity: &Identity,
        capacity: Capacity,
        contents: &mut Contents,
    ) -> EngineChannels {
        let Daemon { conditions, heartbeats, registry, systemd, loops, .. } = self.daemon;
        let status = RecordsStatus::new(conditions, self.daemon.unreported_changes.clone());
        let (records, new_reports) =
            TaskRecords::open(self.store.clone(), identity, contents, status);
        loops.spawn(records.clone().run_writer());
        loops.spawn(records.clone().restore_deleted_copies());

        let docker = &clients.docker;
        let unreachable = conditions.handle(Condition::SystemBusUnreachable);
        loops.spawn(probes::system_bus(docker.clone(), systemd.clone(), unreachable));
        let unresponsive = conditions.handle(Condition::DockerUnresponsive);
        let checks_containerd = is_systemd_managed(&config.host.docker);
        loops.spawn(probes::docker(
            docker.clone(),
            checks_containerd,
            unresponsive,
            conditions.subscribe(),
        ));

        let expiring = conditions.handle(Condition::InstanceCredentialsExpiring);
        loops.spawn(probes::instance_credentials(clients.aws.clone(), expiring));

        let (commands, commands_received) = mpsc::unbounded_channel();
        let _ = self.dependencies.engine.set(commands.clone());
        loops.spawn(power_off::serve(
            registry.reader(),
            conditions.handle(Condition::ShuttingDown),
            records.clone(),
            commands.clone(),
            config.tasks.stop_timeout,
        ));
        let parts = engine::EngineParts {
            config: config.tasks.clone(),
            identity: identity.clone(),
            docker: Arc::new(docker.clone()),
            records: records.clone(),
            kernel: Arc::new(engine::Linux),
            features: clients.features.clone(),
            credential_store: self.credential_store.clone(),
            registry: registry.clone(),
            available_resources: self.daemon.available_resources.clone(),
            health: conditions.subscribe(),
            docker_unreachable: conditions.handle(Condition::DockerUnreachable),
            tasks_allowed: self.daemon.tasks_allowed.subscribe(),
            firewall_ready: self.daemon.firewall_ready.subscribe(),
            crash_tracker: self.daemon.crash_tracker.clone(),
            heartbeats: heartbeats.clone(),
            metrics: self.daemon.metrics.tasks.clone(),
        };
        let engine = Engine::start(parts, capacity, contents).await;
        loops.spawn(engine.run(commands_received));

        let features = clients.features.clone();
        loops.spawn(async move { features.run().await });
        let Telemetry { sample_interval, metrics, .. } = config.telemetry;
        let heartbeat = heartbeats.register("the container stats sampler");
        loops.spawn(self.stats.clone().sweep_every(sample_interval, metrics, heartbeat));
        EngineChannels { commands, records, new_reports }
    }

    /// While user data runs, the settings are expected to change. They are read again when it ends.
    pub(super) fn watch_settings(&mut self, attributes: watch::Receiver<Option<Attributes>>) {
        let Daemon { conditions, registry, loops, systemd, .. } = self.daemon;
        if let Some(adopted) = adopted_sources().filter(|_| !self.is_early) {
            let watch = SettingsWatch::new(conditions, registry.reader(), attributes);
            loops.spawn(watch.run(adopted, systemd.clone()));
        }
    }

    pub(super) fn watch_instance(
        &mut self,
        config: &Config,
        ecs: &Ecs,
        identity: &Identity,
        attributes: watch::Sender<Option<Attributes>>,
    ) {
        let Daemon { conditions, registry, loops, .. } = self.daemon;
        let instance_watch = InstanceWatch {
            ecs: ecs.clone(),
            identity: identity.clone(),
            interval: config.telemetry.instance_status_interval,
            status: conditions.instance_status(),
            attributes,
            registry: registry.reader(),
            health: conditions.subscribe(),
        };
        loops.spawn(instance_watch.run());
    }

    pub(super) fn start_control_plane(
        self,
        config: &Config,
        clients: Clients,
        identity: Identity,
        EngineChannels { commands, records, new_reports }: EngineChannels,
        contents: Contents,
    ) {
        let Self { daemon, starting, store, stats, .. } = self;
        let Daemon { gpu_report, conditions, heartbeats, registry, crash_tracker, loops, .. } =
            daemon;
        let Clients { imds, aws, ecs, docker, features } = clients;
        starting.clear();

        let undelivered = conditions.handle(Condition::ReportsUndelivered);
        let outbox = Outbox::new(ecs.clone(), identity.cluster.clone(), records, &undelivered);
        loops.spawn(outbox.run(new_reports, heartbeats.register("the outbox")));
        if let Some(imds) = imds {
            loops.spawn(auto_scaling::drain_on_notice(
                config.boot.clone(),
                imds,
                ecs.clone(),
                identity.clone(),
                conditions.handle(Condition::DrainPending),
                conditions.instance_status(),
                heartbeats.register("the check for spot notices"),
            ));
        }

        let (expect, expected) = mpsc::unbounded_channel();
        let watcher = Attachments {
            ecs: ecs.clone(),
            identity: identity.clone(),
            features: features.clone(),
            store: store.clone(),
            registry: registry.reader(),
            state_write_failing: conditions.handle(Condition::StateWriteFailing),
        };
        let heartbeat = heartbeats.register("the attachment watcher");
        loops.spawn(watcher.run(contents.attachments, expected, heartbeat));

        let messages = Messages::new(
            commands,
            expect,
            registry.reader(),
            crash_tracker.clone(),
            store,
            contents.manifest_timeline,
        );
        let acs = Acs {
            identity: identity.clone(),
            ecs: ecs.clone(),
            aws: aws.clone(),
            docker: docker.clone(),
            status: AcsStatus::connecting(conditions),
        };
        loops.spawn(acs.run(messages, heartbeats.register("the ACS connection")));

        let config = config.telemetry;
        if config.metrics || config.health {
            let tcs = Tcs {
                gpus: gpu_report.subscribe(),
                config,
                identity,
                ecs,
                aws,
                docker,
                features,
                stats,
                registry: registry.reader(),
                health: conditions.subscribe(),
                link: conditions.link(Link::Tcs),
                disconnected: conditions.handle(Condition::TcsDisconnected),
            };
            loops.spawn(tcs.run(heartbeats.register("the TCS connection")));
        }
    }
}
