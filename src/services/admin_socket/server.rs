use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::{PUBLIC_SOCKET, Request, Response, StatusReport, socket};
use crate::domain::identity::Identity;
use crate::domain::task::{AvailableResources, Selection, TaskSummary};
use crate::domain::util::error_chain;
use crate::features::stats::{Stats, Usage};
use crate::health::{Conditions, HealthReceiver, HostOptions, InstanceStatusHandle};
use crate::platform::aws::Ecs;
use crate::platform::docker::Docker;
use crate::platform::linux::blocking;
use crate::platform::linux::run_socket::RunSocket;
use crate::platform::logging::id;
use crate::state::store::Store;
use crate::state::{CredentialStore, EngineCommand, TaskRegistry};

const NOT_OPEN: &str = "the agent has not opened its state file yet; see `ecsd status`";
const NOT_REGISTERED: &str = "the host is not in a cluster yet; see `ecsd status`";

const MAX_REQUEST_BYTES: u64 = 4096;
const DOCKER_TIMEOUT: Duration = Duration::from_secs(3);
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
/// Limits what a local user can make the agent do.
const PUBLIC_ANSWER_INTERVAL: Duration = Duration::from_millis(10);
const CONNECTION_TIMEOUT: Duration = Duration::from_mins(1);

/// Set one by one as start-up proceeds, since a request may arrive at any stage.
#[derive(Clone, Default)]
pub struct Dependencies {
    pub state: Arc<SetOnce<(Store, CredentialStore)>>,
    pub ecs: Arc<SetOnce<Ecs>>,
    pub docker: Arc<SetOnce<Docker>>,
    pub stats: Arc<SetOnce<Stats>>,
    pub engine: Arc<SetOnce<mpsc::UnboundedSender<EngineCommand>>>,
}

#[derive(Clone)]
pub struct AdminServer {
    pub health: HealthReceiver,
    pub registry: TaskRegistry,
    pub dependencies: Dependencies,
    pub unreported_changes: watch::Receiver<usize>,
    /// `None` until the engine has started.
    pub available_resources: watch::Receiver<Option<AvailableResources>>,
    pub user_data_commands: watch::Receiver<Vec<String>>,
    pub instance_status: InstanceStatusHandle,
    pub options: Arc<SetOnce<HostOptions>>,
    /// The boot gate does not open the state file, so callers read it themselves.
    pub is_boot_gate: bool,
}

impl AdminServer {
    /// For a process without an engine, which is the boot gate.
    pub fn without_tasks(
        conditions: &Conditions,
        user_data_commands: watch::Receiver<Vec<String>>,
    ) -> Self {
        Self {
            health: conditions.subscribe(),
            registry: TaskRegistry::default(),
            dependencies: Dependencies::default(),
            unreported_changes: watch::channel(0).1,
            available_resources: watch::channel(None).1,
            user_data_commands,
            instance_status: conditions.instance_status(),
            options: Arc::default(),
            is_boot_gate: true,
        }
    }

    pub async fn serve(self) {
        tokio::join!(self.serve_root(), self.serve_all_users());
    }

    async fn serve_root(&self) {
        let mut socket = RunSocket::for_root(socket());
        loop {
            let caller = socket.accept().await;
            tokio::spawn(timeout(CONNECTION_TIMEOUT, answer(caller, self.clone())));
        }
    }

    /// The answer fits in the socket's buffer, so a caller that does not read delays nobody.
    async fn serve_all_users(&self) {
        let mut socket = RunSocket::for_all_users(PUBLIC_SOCKET.into());
        loop {
            let mut caller = socket.accept().await;
            let report =
                StatusReport { user_data_commands: Vec::new(), ..StatusReport::gather(self) };
            let answer = line(Ok(report)).unwrap_or_default();
            let _ = timeout(Duration::from_secs(1), caller.write_all(answer.as_bytes())).await;
            drop(caller);
            sleep(PUBLIC_ANSWER_INTERVAL).await;
        }
    }
}

async fn answer(mut caller: UnixStream, server: AdminServer) -> io::Result<()> {
    let mut request = String::new();
    BufReader::new((&mut caller).take(MAX_REQUEST_BYTES)).read_line(&mut request).await?;
    let line = match serde_json::from_str(&request) {
        Ok(Request::Status) => line(Ok(StatusReport::gather(&server))),
        Ok(Request::Summaries(_)) if server.is_boot_gate => line(Ok(None::<Vec<TaskSummary>>)),
        Ok(Request::Summaries(selection)) => line(summaries(&server, selection).await),
        Ok(Request::Usage) => line(usage(&server).await),
        Ok(Request::Drain) => line(drain(&server).await),
        Ok(Request::Activate) => line(activate(&server).await),
        Ok(Request::StopStandalone) => line(stop_standalone(&server)),
        Err(_) => line::<()>(Err(
            "the agent does not know this request; if ecsd was upgraded, restart it".into(),
        )),
    };
    caller.write_all(line?.as_bytes()).await
}

fn line<T: Serialize>(answer: Response<T>) -> serde_json::Result<String> {
    Ok(serde_json::to_string(&answer)? + "\n")
}

async fn summaries(
    AdminServer { health, registry, dependencies, .. }: &AdminServer,
    selection: Selection,
) -> Response<Vec<TaskSummary>> {
    let (store, _) = dependencies.state.get().ok_or(NOT_OPEN)?;
    let current = {
        let (registry, selection) = (registry.clone(), selection.clone());
        blocking::run(move || match selection {
            Selection::NotStopped => selection.candidates(registry.live_tasks(), Timestamp::now()),
            _ => selection.candidates(registry.all_tasks(), Timestamp::now()),
        })
        .await
    };
    let mut summaries =
        match timeout(DISK_TIMEOUT, store.summaries(current.clone(), selection.clone())).await {
            Ok(Ok(summaries)) => summaries,
            Ok(Err(error)) if health.current().impairments().is_empty() => {
                return Err(error_chain(&error));
            }
            // Without the disk there are no timelines, and no tasks that have been cleaned up.
            _ => selection.choose(current),
        };
    if let (Selection::Matching(_), Some(summary), Some(docker)) =
        (&selection, summaries.last_mut(), dependencies.docker.get())
    {
        let _ = timeout(DOCKER_TIMEOUT, refresh_checks(summary, docker)).await;
    }
    Ok(summaries)
}

/// The engine sees a health check's result only when the container's health status changes.
async fn refresh_checks(summary: &mut TaskSummary, docker: &Docker) {
    for container in &mut summary.containers {
        if let Some(id) = &container.docker_id
            && let Ok(Some(check)) = docker.last_check(id).await
        {
            container.last_check = Some(check);
        }
    }
}

async fn usage(server: &AdminServer) -> Response<Usage> {
    Ok(Usage::clone(&*server.dependencies.stats.get().ok_or(NOT_OPEN)?.usage().await))
}

fn registration(
    AdminServer { registry, dependencies, .. }: &AdminServer,
) -> Response<(&Ecs, Arc<Identity>)> {
    let identity = registry.identity().filter(|_| registry.is_registered());
    Ok(dependencies.ecs.get().zip(identity).ok_or(NOT_REGISTERED)?)
}

async fn drain(server: &AdminServer) -> Response<()> {
    let (ecs, identity) = registration(server)?;
    let instance = (ecs.drain(&identity).await)
        .map_err(|error| format!("cannot set the instance to DRAINING: {}", error_chain(&error)))?;
    let reason = "requested by `ecsd drain`";
    tracing::info!(message_id = id::DRAINING, "Draining this instance: {reason}");
    server.instance_status.record(&instance, Some(reason));
    Ok(())
}

async fn activate(server: &AdminServer) -> Response<()> {
    let (ecs, identity) = registration(server)?;
    let instance = (ecs.activate(&identity).await)
        .map_err(|error| format!("cannot set the instance to ACTIVE: {}", error_chain(&error)))?;
    tracing::info!("Set this instance to ACTIVE: requested by `ecsd drain --undo`");
    server.instance_status.record(&instance, None);
    Ok(())
}

fn stop_standalone(server: &AdminServer) -> Response<()> {
    if !server.health.current().instance.is_some_and(|it| it.is_draining()) {
        return Err(
            "the instance is not known to be DRAINING, so its tasks are left running".into()
        );
    }
    let engine = server.dependencies.engine.get().ok_or("the agent is still starting")?;
    for task in server
        .registry
        .live_tasks()
        .iter()
        .filter(|it| it.spec.service_name.is_none() && !it.stopping)
    {
        let _ = engine.send(EngineCommand::Drain(task.spec.arn.clone()));
    }
    Ok(())
}
