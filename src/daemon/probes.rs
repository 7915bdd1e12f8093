//! Periodic checks of Docker, D-Bus, the journal and credentials. Each keeps one host condition up to date.

use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use crate::domain::util::error_chain;
use crate::health::{Condition, ConditionHandle, HealthReceiver, Outage};
use crate::platform::aws::Aws;
use crate::platform::docker::{Docker, DockerError};
use crate::platform::logging;
use crate::platform::net::http2;
use crate::platform::systemd::{BusError, DOCKER, Manager};
use crate::platform::timer::next_tick;
use crate::state::CredentialStore;

const INTERVAL: Duration = Duration::from_secs(5);
const INTERVAL_AFTER_FAILURE: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const BUS_TIMEOUT: Duration = Duration::from_secs(3);
/// ECS renews a task's credentials hours ahead. AWS's SDKs begin to ask for new ones at this point.
const TASK_CREDENTIALS_MARGIN: SignedDuration = SignedDuration::from_mins(15);
/// IMDS has new credentials at least five minutes ahead, and the agent asks once a minute by then.
const INSTANCE_CREDENTIALS_MARGIN: SignedDuration = SignedDuration::from_mins(3);
/// The socket of the containerd that dockerd starts itself, and that of containerd.service.
const CONTAINERD_SOCKETS: [&str; 2] =
    ["/run/docker/containerd/containerd.sock", "/run/containerd/containerd.sock"];

/// A frozen Docker keeps its event stream open, so the engine does not notice it. Docker answers pings without
/// containerd, but then starts no container.
pub async fn docker(
    docker: Docker,
    checks_containerd: bool,
    unresponsive: ConditionHandle,
    health: HealthReceiver,
) {
    // If neither socket has ever accepted a connection, containerd has a custom address and is not checked.
    let has_found_containerd = AtomicBool::new(false);
    let ping = || async {
        if health.has(Condition::DockerUnreachable) {
            return None;
        }
        let result = timeout(PING_TIMEOUT, docker.ping()).await;
        if let Err(error) = result.unwrap_or(Err(DockerError::Timeout(PING_TIMEOUT))) {
            return Some(error_chain(&error));
        }
        if !checks_containerd {
            return None;
        }
        let Some(containerd) = connect_to_containerd().await else {
            return has_found_containerd.load(Relaxed).then(|| "containerd is not running".into());
        };
        has_found_containerd.store(true, Relaxed);
        let answered = timeout(PING_TIMEOUT, http2::ping(containerd)).await;
        answered.is_err().then(|| format!("containerd has not answered within {PING_TIMEOUT:?}"))
    };
    repeat(Outage::local(&unresponsive, "Docker"), ping).await
}

async fn connect_to_containerd() -> Option<UnixStream> {
    for path in CONTAINERD_SOCKETS {
        if let Ok(stream) = UnixStream::connect(path).await {
            return Some(stream);
        }
    }
    None
}

/// With Docker's systemd cgroup driver, no container starts while D-Bus is stalled.
pub async fn system_bus(docker: Docker, systemd: Manager, unreachable: ConditionHandle) {
    let setup = loop {
        sleep(INTERVAL).await;
        if let Ok(setup) = docker.setup().await {
            break setup;
        }
    };
    let call = || async {
        match timeout(BUS_TIMEOUT, systemd.active_state(DOCKER)).await {
            Ok(result) => result.err().filter(BusError::is_outage).map(|it| error_chain(&it)),
            Err(_) => Some(format!("it has not answered within {BUS_TIMEOUT:?}")),
        }
    };
    if setup.uses_systemd_cgroups {
        repeat(Outage::local(&unreachable, "D-Bus"), call).await
    }
}

/// Keeps one ping open during a stall. More would fill the queue of a socket that every new service needs.
pub async fn journal(stalled: ConditionHandle) {
    let mut outage = Outage::local(&stalled, "the journal");
    loop {
        next_tick(INTERVAL).await;
        let mut ping = pin!(logging::ping_journal());
        let result = match timeout(INTERVAL, &mut ping).await {
            Ok(result) => result,
            Err(_) => {
                outage.show(&format!("it has not answered within {INTERVAL:?}"));
                ping.await
            }
        };
        match result {
            Ok(()) => outage.end(),
            Err(error) => outage.show(&error.to_string()),
        }
    }
}

pub async fn task_credentials(credential_store: CredentialStore, expiring: ConditionHandle) {
    loop {
        next_tick(INTERVAL).await;
        let expiry = credential_store.first_expiry();
        expiring.show(expiry_notice("A task's credentials", expiry, TASK_CREDENTIALS_MARGIN));
    }
}

/// Asking for the credentials also renews them, if that is due.
pub async fn instance_credentials(aws: Aws, expiring: ConditionHandle) {
    loop {
        next_tick(INTERVAL).await;
        let expiry = aws.credentials.get().await.ok().and_then(|it| it.expiry()?.try_into().ok());
        expiring.show(expiry_notice(
            "The instance's credentials",
            expiry,
            INSTANCE_CREDENTIALS_MARGIN,
        ));
    }
}

fn expiry_notice(
    subject: &str,
    expiry: Option<Timestamp>,
    margin: SignedDuration,
) -> Option<String> {
    let expiry = expiry.filter(|at| at.duration_since(Timestamp::now()) < margin)?;
    let verb = if expiry > Timestamp::now() { "expire" } else { "expired" };
    Some(format!("{subject} {verb} at {expiry:.0}, and have not been renewed"))
}

/// `probe` returns its error, if any. A single failure is ignored, since a restart or a busy moment
/// is over by the next attempt.
async fn repeat<F: Future<Output = Option<String>>>(mut outage: Outage, probe: impl Fn() -> F) {
    let mut has_just_failed = false;
    loop {
        let error = probe().await;
        match &error {
            None => outage.end(),
            Some(error) if has_just_failed => outage.show(error),
            Some(_) => {}
        }
        has_just_failed = error.is_some();
        if has_just_failed { sleep(INTERVAL_AFTER_FAILURE) } else { next_tick(INTERVAL) }.await;
    }
}
