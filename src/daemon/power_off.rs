//! Stopping the tasks when the host shuts down. `ecs-shutdown.service` connects to a socket, and waits until
//! the agent closes the connection.

use std::io;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::domain::task::ContainerSpec;
use crate::health::ConditionHandle;
use crate::platform::linux::run_files::{CHECK_INTERVAL, RUN_DIRECTORY};
use crate::platform::linux::run_socket::RunSocket;
use crate::state::store::TaskRecords;
use crate::state::{EngineCommand, TaskRegistry};

/// For Docker's own work, on top of the containers' stop timeouts.
const STOP_MARGIN: Duration = Duration::from_secs(30);
/// An unreachable ECS must not block the shutdown. Undelivered reports are sent at the next boot.
const REPORT_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn socket() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("power-off.sock")
}

/// Asks the agent to stop its tasks, and waits until it is done. Succeeds if no agent is running.
pub async fn request() -> io::Result<()> {
    let mut connected = UnixStream::connect(socket()).await;
    // If the run directory has just been deleted, a running agent is about to recreate it.
    if connected.as_ref().is_err_and(|error| error.kind() == NotFound) {
        sleep(CHECK_INTERVAL + POLL_INTERVAL * 5).await;
        connected = UnixStream::connect(socket()).await;
    }
    match connected {
        Ok(mut agent) => agent.read_to_end(&mut Vec::new()).await.map(drop),
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => {
            eprintln!("The agent is not managing any tasks, so no orderly stop is performed");
            Ok(())
        }
        Err(error) => Err(error),
    }
}

pub async fn serve(
    registry: TaskRegistry,
    shutting_down: ConditionHandle,
    records: TaskRecords,
    commands: mpsc::UnboundedSender<EngineCommand>,
    default_grace: Duration,
) {
    let _caller = RunSocket::for_root(socket()).accept().await;
    tracing::info!("The host is shutting down; stopping all tasks");
    shutting_down.set("Stopping tasks, because the host is shutting down");
    let _ = commands.send(EngineCommand::StopAll);

    if timeout(max_stop_duration(&registry, default_grace), until_stopped(&registry)).await.is_err()
    {
        tracing::warn!("Some tasks have not stopped in time, and are left to Docker");
    }
    if timeout(REPORT_TIMEOUT, until_reported(&registry, &records)).await.is_err() {
        tracing::warn!(
            "Some state changes have not reached ECS; they will be sent at the next start"
        );
    }
}

/// At worst, a task's containers stop one after the other.
fn max_stop_duration(registry: &TaskRegistry, default_grace: Duration) -> Duration {
    let grace = |container: &ContainerSpec| {
        let timeout = container.stop_timeout.unwrap_or(default_grace);
        if container.extensions().pre_stop.is_some() { timeout * 2 } else { timeout }
    };
    let running = registry.live_tasks().into_iter();
    let stops = running.map(|task| task.spec.containers.iter().map(grace).sum::<Duration>());
    stops.max().unwrap_or_default() + STOP_MARGIN
}

async fn until_stopped(registry: &TaskRegistry) {
    while registry.has_live_tasks() {
        sleep(POLL_INTERVAL).await;
    }
}

/// Waits until each task's state changes have reached ECS and the disk, since `/run` is lost at shutdown.
async fn until_reported(registry: &TaskRegistry, records: &TaskRecords) {
    for task in registry.all_tasks() {
        while records.has_reports(&task.spec.arn) {
            sleep(POLL_INTERVAL).await;
        }
        records.until_saved_or_lagging(&task.spec.arn).await;
    }
}
