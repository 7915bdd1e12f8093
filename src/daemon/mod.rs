//! The agent as a service: start-up order, wiring and shutdown.
//!
//! Everything that running tasks depend on starts first, from local state alone. Whatever needs user data,
//! IMDS, Docker or ECS starts afterwards, and may wait indefinitely.

mod condition_log;
mod crashes;
pub mod docker;
mod fatal;
mod firewall;
mod gate_unit;
mod identity_check;
mod interim_server;
pub mod placement;
pub mod power_off;
mod prepull;
mod probes;
mod process;
mod relay;
mod settings;
mod settings_watch;
mod startup;
mod state;
mod status_line;
mod takeover;
mod user_data;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{SetOnce, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::crashes::CrashLoop;
pub use self::fatal::Fatal;
pub use self::gate_unit::run as run_gate_unit;
pub use self::interim_server::InterimServer;
pub use self::process::{ExitAction, run};
pub use self::relay::run_relay;
pub use self::settings::Settings;

use self::firewall::FirewallSupervisor;
use self::startup::Startup;
use self::user_data::Gate;
use crate::domain::config::{self, Config};
use crate::domain::gpu::GpuReport;
use crate::domain::task::AvailableResources;
use crate::domain::util::error_chain;
use crate::features::stats::Stats;
use crate::features::{Associations, FeatureRoutes, TaskProtection};
use crate::health::{
    Condition, Conditions, CrashTracker, Heartbeats, HostOptions, Metrics, Outage,
};
use crate::platform::linux::run_files::{RUN_DIRECTORY, RunDirectory};
use crate::platform::linux::{blocking, run_files};
use crate::platform::systemd::{self, Inherited, Listeners, Manager, notify};
use crate::platform::{net, timer};
use crate::services::admin_socket::{AdminServer, Dependencies};
use crate::services::boot_gate::{self, Gatekeeper};
use crate::services::http::{
    AgentMetrics, Introspection, Lookups, Prometheus, Servers, TaskServer,
};
use crate::state::store::Store;
use crate::state::{CredentialStore, Latch, TaskRegistryWriter};

/// The two timeouts together keep a stop under 3 s.
const REQUEST_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const FINAL_SAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// If the disk does not respond within this time, the state file is assumed to be still in place.
const DISK_TIMEOUT: Duration = Duration::from_secs(1);
/// How many requests on the introspection port may wait for the boot gate's decision.
const MAX_EARLY_REQUESTS: usize = 64;

/// Owns the sending side of all shared state, and gives each service only the handles that it needs.
struct Daemon {
    conditions: Conditions,
    heartbeats: Heartbeats,
    metrics: Metrics,
    options: Arc<SetOnce<HostOptions>>,
    crash_tracker: CrashTracker,
    registry: TaskRegistryWriter,
    unreported_changes: watch::Sender<usize>,
    available_resources: watch::Sender<Option<AvailableResources>>,
    gpu_report: watch::Sender<GpuReport>,
    user_data_commands: watch::Sender<Vec<String>>,
    /// Setting the rules takes as long as the rest of start-up, so only what needs them waits.
    firewall_ready: Latch,
    tasks_allowed: Latch,
    systemd: Manager,
    servers: Servers,
    feature_routes: FeatureRoutes,
    loops: JoinSet<()>,
    store: Option<Store>,
    /// Without socket activation the task port closes with this process, so the redirect must be removed too.
    owns_firewall: bool,
}

impl Daemon {
    fn new() -> Self {
        let (registry, heartbeats, metrics) =
            (TaskRegistryWriter::default(), Heartbeats::new(*timer::EPOCH), Metrics::default());
        Self {
            servers: Servers::new(
                registry.reader(),
                heartbeats.clone(),
                metrics.shed_connections.clone(),
            ),
            registry,
            heartbeats,
            metrics,
            options: Arc::default(),
            conditions: Conditions::default(),
            crash_tracker: CrashTracker::start(),
            unreported_changes: watch::Sender::default(),
            available_resources: watch::Sender::default(),
            gpu_report: watch::Sender::default(),
            user_data_commands: watch::Sender::default(),
            firewall_ready: Latch::default(),
            tasks_allowed: Latch::default(),
            systemd: Manager::default(),
            feature_routes: FeatureRoutes::default(),
            loops: JoinSet::new(),
            store: None,
            owns_firewall: false,
        }
    }

    /// Returns only if the process must be executed again, or with an error that a retry cannot fix.
    async fn serve(&mut self, early: &Config) -> Result<Inherited, Fatal> {
        let crashes = CrashLoop::count();
        self.loops.spawn(CrashLoop::reset_when_stable());
        self.loops.spawn(CrashTracker::reset_when_stable());
        self.loops.spawn(status_line::publish(self.conditions.subscribe(), self.registry.reader()));
        self.loops.spawn(condition_log::run(self.conditions.subscribe()));
        if notify::is_supervised() {
            self.loops.spawn(probes::journal(self.conditions.handle(Condition::JournalStalled)));
        }
        let (listeners, inherited) = Listeners::take()?;
        let dependencies = self.open_admin_socket();

        let (store, contents) = state::open(&early.host, &self.conditions, &self.systemd).await?;
        self.store = Some(store.clone());
        let credential_store = CredentialStore::in_run_directory();
        self.loops.spawn(watchdog::run(
            self.heartbeats.clone(),
            self.conditions.subscribe(),
            store.clone(),
        ));
        self.loops.spawn(restore_run_directory(credential_store.clone()));
        let expiring = self.conditions.handle(Condition::TaskCredentialsExpiring);
        self.loops.spawn(probes::task_credentials(credential_store.clone(), expiring));
        self.unreported_changes.send_replace(contents.outbox.len());
        identity_check::publish_saved(&contents, early, &self.registry, &credential_store);
        let _ = dependencies.state.set((store.clone(), credential_store.clone()));

        let stats = Stats::new(&early.cgroups.root, self.registry.reader());
        let _ = dependencies.stats.set(stats.clone());
        self.feature_routes.add(Arc::new(TaskProtection {
            registry: self.registry.reader(),
            credential_store: credential_store.clone(),
            ecs: dependencies.ecs.clone(),
        }));
        self.feature_routes.add(Arc::new(Associations));
        let lookups = Lookups {
            feature_routes: self.feature_routes.clone(),
            registry: self.registry.reader(),
            credential_store: credential_store.clone(),
            ecs: dependencies.ecs.clone(),
        };
        let mut gate = self.open_ports(listeners, early, lookups, &stats);
        let has_live_tasks = identity_check::has_live_tasks(&contents);
        if has_live_tasks {
            self.announce_readiness_after(std::future::ready(()));
        }

        let has_to_wait = !gate.released().everything;
        let released = gate.until_registration(self.firewall_ready.subscribe()).await;
        let settings = blocking::run(Settings::current)
            .await
            .or_last_good(has_live_tasks, &self.conditions.handle(Condition::SettingsNotApplied))?;
        // A re-exec closes the connection on which user data is waiting. So while user data runs, re-execute only if
        // the state file has moved.
        let host = &settings.config.host;
        let state_has_moved = host.data_dir != early.host.data_dir
            || (has_to_wait && is_state_file_replaced(&store).await);
        if state_has_moved || (released.everything && *host != early.host) {
            return Ok(inherited);
        }
        if !has_live_tasks {
            let systemd = self.systemd.clone();
            let docker = async move { boot_gate::until_docker_has_started(&systemd).await };
            self.announce_readiness_after(docker);
        }

        if released.tasks {
            user_data::allow_tasks(&self.tasks_allowed);
        }
        let tasks_allowed = self.tasks_allowed.clone();
        let (config, is_early) = (settings.config.clone(), !released.everything);
        let startup = Startup {
            starting: self.conditions.handle(Condition::Starting),
            store: store.clone(),
            credential_store,
            stats,
            dependencies,
            crashes,
            is_early,
            daemon: self,
        };
        let starting_up = startup.run(settings, contents);
        let running = async {
            if is_early {
                return gate.run_during_user_data(starting_up, &config, &tasks_allowed).await;
            }
            starting_up.await?;
            std::future::pending().await
        };
        tokio::select! {
            ended = running => ended.map(|()| inherited),
            () = store.until_reopen_is_needed() => Ok(inherited),
        }
    }

    fn open_ports(
        &mut self,
        listeners: Listeners,
        config: &Config,
        lookups: Lookups,
        stats: &Stats,
    ) -> Gate {
        if let Some(prometheus) = config.host.prometheus {
            self.open_prometheus_port(prometheus, lookups.clone(), stats);
        }
        let throttled_requests = self.metrics.throttled_requests.clone();
        let task_server = TaskServer::new(&config.host, throttled_requests, lookups, stats.clone());
        self.servers.serve(listeners.tasks, task_server);

        self.owns_firewall = !listeners.held_by_systemd;
        let firewall = FirewallSupervisor {
            config: config.host.firewall,
            registry: self.registry.reader(),
            incomplete: self.conditions.handle(Condition::FirewallIncomplete),
            guard_missing: self.conditions.handle(Condition::BridgeGuardMissing),
            ready: self.firewall_ready.clone(),
        };
        self.loops.spawn(firewall.run(self.heartbeats.register("the firewall check")));

        let (early_requests, received) = mpsc::channel(MAX_EARLY_REQUESTS);
        let introspection = Introspection::new(
            config.host.firewall,
            self.registry.reader(),
            self.conditions.subscribe(),
            self.firewall_ready.subscribe(),
            early_requests,
        );
        self.servers.serve(listeners.introspection, introspection);
        let (gatekeeper, released) = Gatekeeper::for_agent(
            &self.conditions,
            self.user_data_commands.clone(),
            self.registry.reader(),
            self.systemd.clone(),
        );
        self.loops.spawn(gatekeeper.run(received, self.heartbeats.register("the boot gate")));
        Gate(released)
    }

    fn open_prometheus_port(
        &mut self,
        config: config::Prometheus,
        lookups: Lookups,
        stats: &Stats,
    ) {
        let agent = AgentMetrics {
            metrics: self.metrics.clone(),
            options: self.options.clone(),
            health: self.conditions.subscribe(),
            lookups,
            unreported_changes: self.unreported_changes.subscribe(),
            available_resources: self.available_resources.subscribe(),
        };
        let prometheus = Prometheus {
            agent,
            gpus: self.gpu_report.subscribe(),
            stats: config.has_task_metrics.then(|| stats.clone()),
        };
        let (servers, unavailable) =
            (self.servers.clone(), self.conditions.handle(Condition::MetricsPortUnavailable));
        self.loops.spawn(async move {
            let listen = || std::future::ready(systemd::listen(config.address, config.port));
            let listeners = Outage::local(&unavailable, "the Prometheus port").retry(listen).await;
            servers.serve(listeners, prometheus);
        });
    }

    fn open_admin_socket(&mut self) -> Dependencies {
        let server = AdminServer {
            registry: self.registry.reader(),
            unreported_changes: self.unreported_changes.subscribe(),
            available_resources: self.available_resources.subscribe(),
            options: self.options.clone(),
            is_boot_gate: false,
            ..AdminServer::without_tasks(&self.conditions, self.user_data_commands.subscribe())
        };
        let dependencies = server.dependencies.clone();
        self.loops.spawn(server.serve());
        dependencies
    }

    /// Sends `READY=1` once the firewall is set and `wait` has ended.
    fn announce_readiness_after(&mut self, wait: impl Future<Output = ()> + Send + 'static) {
        let firewall_ready = self.firewall_ready.subscribe();
        self.loops.spawn(async move {
            tokio::join!(firewall_ready.wait(), wait);
            notify::ready();
        });
    }

    async fn shut_down(&mut self) {
        self.loops.shutdown().await;
        let _ = timeout(REQUEST_DRAIN_TIMEOUT, self.servers.close()).await;
        // Every change was saved as it happened, so this only waits for writes in progress.
        if let Some(store) = &self.store
            && timeout(FINAL_SAVE_TIMEOUT, store.close()).await.is_err()
        {
            tracing::warn!(
                "The final write to the state file timed out; the next start reconciles with Docker"
            );
        }
        if self.owns_firewall
            && let Err(error) = net::firewall::remove().await
        {
            tracing::warn!("Cannot remove the firewall rules: {}", error_chain(&error));
        }
        CrashLoop::record_clean_exit();
    }
}

async fn restore_run_directory(credential_store: CredentialStore) {
    let restore = || {
        tracing::warn!("{RUN_DIRECTORY} was deleted, and has been recreated");
        run_files::restore_run_files();
        CrashTracker::recreate_marker_file();
        credential_store.rewrite();
    };
    RunDirectory("credentials").whenever_deleted(restore).await
}

/// Whether user data has deleted the state, or mounted something over it.
async fn is_state_file_replaced(store: &Store) -> bool {
    let store = store.clone();
    timeout(DISK_TIMEOUT, blocking::run(move || !store.is_in_place())).await.unwrap_or(false)
}
