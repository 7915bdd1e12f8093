//! The agent's process, from its first line in the log to its last.

use tokio::signal::unix::{SignalKind, signal};

use super::{Daemon, Settings};
use crate::base::{version, with_causes};
use crate::hub::Blame;
use crate::logs::{Log, id};
use crate::systemd::{self, Inherited, notify};

pub enum Ending {
    Stopped,
    /// The settings may have changed. Running anew in the same process keeps systemd's job and the ports.
    RunAnew(Inherited),
    /// Its cause has been logged.
    Fatal,
}

pub async fn run() -> Ending {
    let early = Settings::provisional().config;
    let log = Log::start(&early.host.logs, notify::is_supervised());
    tracing::info!(message_id = id::STARTED, "Starting {}", version::banner());

    let mut daemon = Daemon::default();
    daemon.hub.blame = Blame::take_up();
    daemon.loops.spawn(log.clone().count_floods());
    let outcome = tokio::select! {
        biased;
        () = stop_signal() => None,
        outcome = daemon.serve(&early) => Some(outcome),
    };
    if !matches!(outcome, Some(Ok(_))) {
        notify::stopping();
    }
    daemon.shut_down().await;
    let ending = match outcome {
        None => {
            tracing::info!(message_id = id::STOPPED, "Stopped; tasks keep running");
            Ending::Stopped
        }
        Some(Ok(sockets)) => {
            tracing::info!("Starting over, to read the settings and the state anew");
            Ending::RunAnew(sockets)
        }
        Some(Err(fatal)) => {
            let line = with_causes(&fatal);
            notify::status(&line);
            log.last_words(systemd::AGENT, &line);
            Ending::Fatal
        }
    };
    log.finish();
    ending
}

async fn stop_signal() {
    let signals = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
    let [Ok(mut terminate), Ok(mut interrupt)] = signals else {
        return std::future::pending().await;
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}
