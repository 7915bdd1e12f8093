//! Serves credentials and metadata from the installer's process, while the Go agent is replaced by ecsd.
//!
//! The tasks come from the Go agent's state file. Their keys, which it holds only in memory, come from its
//! credentials endpoint, and are left under `/run` for the agent.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use tokio::net::TcpStream;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use crate::domain::config::{Config, TASK_PORT};
use crate::domain::go_agent::GoAgentState;
use crate::domain::identity::Identity;
use crate::domain::task::{Credentials, Role, Status, Task};
use crate::features::stats::Stats;
use crate::features::{Associations, FeatureRoutes, TaskProtection};
use crate::health::{Heartbeats, Metrics};
use crate::platform::aws::{Aws, Ecs, Imds};
use crate::platform::docker::{Docker, DockerError};
use crate::platform::linux::{blocking, machine};
use crate::platform::net::firewall::{FirewallError, interim};
use crate::platform::net::{http1, nftables};
use crate::platform::systemd::{self, ListenError, Manager};
use crate::services::http::{Lookups, Servers, TaskServer};
use crate::state::{CredentialStore, TaskRegistryWriter, store};

/// The Go agent may start containers until it has stopped.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum InterimError {
    #[error(transparent)]
    Docker(#[from] DockerError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Firewall(#[from] FirewallError),
}

pub struct InterimServer {
    config: Config,
    docker: Docker,
    registry: TaskRegistryWriter,
    credential_store: CredentialStore,
    servers: Servers,
}

impl InterimServer {
    /// `None` if the Go agent has no live task. Once this returns, tasks no longer depend on the Go agent.
    pub async fn start(config: Config) -> Result<Option<Self>, InterimError> {
        let Some(state) = read_state(&config).await else { return Ok(None) };
        let Some(identity) = state.identity.clone() else { return Ok(None) };
        if state.tasks.iter().all(|(task, _)| task.status == Status::Stopped) {
            return Ok(None);
        }
        let credential_store = CredentialStore::in_run_directory();
        // Discard credentials left in /run, unless an interrupted install has just fetched them.
        if !interim::has_redirect().await? {
            credential_store.revoke(|_| true);
        }
        let (registry, metrics) = (TaskRegistryWriter::default(), Metrics::default());
        registry.set_identity(&identity, true);
        let server = Self {
            docker: super::docker::connect(&config.host.docker, &Manager::default()).await?,
            credential_store,
            servers: Servers::new(
                registry.reader(),
                Heartbeats::new(tokio::time::Instant::now()),
                metrics.shed_connections,
            ),
            registry,
            config,
        };
        server.publish(state).await;

        let (host, lookups) = (&server.config.host, server.lookups(&identity).await);
        let stats = Stats::new(&server.config.cgroups.root, server.registry.reader());
        let handler = TaskServer::new(host, metrics.throttled_requests, lookups, stats);
        server.servers.serve(systemd::listen(Some(interim::ADDRESS.into()), TASK_PORT)?, handler);
        // A bridge guard left by an earlier installation would drop replies to newer containers.
        let _ = nftables::delete_table(nftables::Family::Bridge).await;
        if let Err(error) = interim::add_redirect().await {
            let _ = interim::remove_all().await;
            return Err(error.into());
        }
        Ok(Some(server))
    }

    /// Keeps the tasks up to date while `work` runs.
    pub async fn serve_during<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            result = work => result,
            never = self.keep_refreshing() => match never {},
        }
    }

    /// False once the agent has taken the requests over, which it does by removing the redirect.
    pub async fn is_in_use(&self) -> bool {
        interim::has_redirect().await.unwrap_or(true)
    }

    pub async fn stop(&self) -> Result<(), FirewallError> {
        // The agent may be removing it at this moment.
        let _ = interim::remove_redirect().await;
        // A connection that was redirected just before may have yet to be accepted.
        sleep(REFRESH_INTERVAL).await;
        let _ = timeout(DRAIN_TIMEOUT, self.servers.close()).await;
        // The last replies must reach their clients before the address goes.
        sleep(REFRESH_INTERVAL).await;
        interim::remove_all().await
    }

    async fn lookups(&self, identity: &Identity) -> Lookups {
        let imds = Imds::from_config(&self.config.aws);
        let aws = Aws::new(&self.config.aws, &identity.placement.region, imds);
        let ecs = Ecs::new(&aws, &blocking::run(machine::detailed_os).await);
        let (ecs, feature_routes) = (Arc::new(SetOnce::from(ecs)), FeatureRoutes::default());
        let (registry, credential_store) = (self.registry.reader(), self.credential_store.clone());
        feature_routes.add(Arc::new(TaskProtection {
            registry: registry.clone(),
            credential_store: credential_store.clone(),
            ecs: ecs.clone(),
        }));
        feature_routes.add(Arc::new(Associations));
        Lookups { registry, credential_store, ecs, feature_routes }
    }

    async fn keep_refreshing(&self) -> Infallible {
        loop {
            sleep(REFRESH_INTERVAL).await;
            if let Some(state) = read_state(&self.config).await {
                self.publish(state).await;
            }
        }
    }

    async fn publish(&self, state: GoAgentState) {
        let progress = |task: &Task| {
            Vec::from_iter(task.containers.iter().map(|it| it.docker_id().map(str::to_owned)))
        };
        for (mut task, _) in state.tasks.into_iter().filter(|(it, _)| it.status < Status::Stopped) {
            self.fetch_keys(&task).await;
            let known = self.registry.reader().task(&task.spec.arn);
            if known
                .is_some_and(|it| it.status >= Status::Running && progress(&it) == progress(&task))
            {
                continue;
            }
            // The Go agent does not save containers' addresses, labels or health.
            for index in 0..task.containers.len() {
                let container = &task.containers[index];
                if let Some(id) = container.docker_id()
                    && let Ok(Some(seen)) = self.docker.observe(id).await
                {
                    task.adopt_container(index, &container.docker_name.clone(), seen);
                }
            }
            self.registry.publish(&task);
        }
    }

    /// Keys that cannot be fetched come from ECS later.
    async fn fetch_keys(&self, task: &Task) {
        self.credential_store.expect(task);
        let roles = [(Role::Application, &task.task_role), (Role::Execution, &task.execution_role)];
        for (role, id) in roles.into_iter().filter_map(|(role, id)| Some((role, id.as_ref()?))) {
            if self.credential_store.get(id.expose()).is_some_and(|it| it.credentials.is_some()) {
                continue;
            }
            let connect = TcpStream::connect((Ipv4Addr::LOCALHOST, TASK_PORT));
            if let Ok(reply) = http1::request(connect, Method::GET, &id.path()).await
                && let Ok(credentials) = Credentials::from_endpoint(id, &reply)
            {
                self.credential_store.put(&task.spec.arn, role, credentials);
            }
        }
    }
}

async fn read_state(config: &Config) -> Option<GoAgentState> {
    let directory = config.host.data_dir.clone();
    blocking::run(move || store::peek_at_go_agent_state(&directory)).await
}
