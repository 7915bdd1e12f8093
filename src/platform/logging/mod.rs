//! Where the agent's log goes: to the journal or the terminal, and to `ecs-agent.log`.

mod appender;
mod entry;
pub mod id;
mod journal;
mod queue;
mod rate_limit;
mod rotation;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use self::entry::Entry;
use self::journal::Journal;
use self::rate_limit::{RateLimiter, Suppressed};
use crate::domain::config::{LogLevel, Logs};

pub use appender::Appender;
pub use journal::ping as ping_journal;

/// The entries that were lost since the process started, because a log's queue was full.
pub static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);
/// The entries that the rate limit has suppressed since the process started.
pub static SUPPRESSED_LINES: AtomicU64 = AtomicU64::new(0);

const RATE_LIMIT_PERIOD: Duration = Duration::from_mins(1);
/// The target for entries that are logged whatever the configured level.
const FATAL_TARGET: &str = concat!(env!("CARGO_CRATE_NAME"), "::fatal");

#[derive(Clone)]
pub struct Log(Arc<Sinks>);

struct Sinks {
    config: Logs,
    journal: Journal,
    file: Option<Appender>,
    limiter: Mutex<RateLimiter>,
}

impl Log {
    pub fn start(config: &Logs, to_journal: bool) -> Self {
        let log = Self(Arc::new(Sinks {
            config: config.clone(),
            journal: Journal::start(to_journal),
            file: (config.file_level != LogLevel::Off)
                .then(|| Appender::start(config.file.clone())),
            limiter: Mutex::default(),
        }));
        // Libraries stay silent at every level: some of them log requests whole, with their secrets.
        let only_ours = Targets::new()
            .with_target(
                env!("CARGO_CRATE_NAME"),
                filter(config.journal_level.min(config.file_level)),
            )
            .with_target(FATAL_TARGET, Level::ERROR);
        tracing_subscriber::registry().with(log.clone()).with(only_ours).init();
        log
    }

    pub async fn report_suppressed(self) {
        loop {
            tokio::time::sleep(RATE_LIMIT_PERIOD).await;
            self.log_suppressed_counts();
        }
    }

    /// Logs the reason for an exit.
    ///
    /// journald finds an entry's unit by looking at its sender, which may be gone by then. So this
    /// entry names the unit itself.
    pub fn fatal_exit(&self, unit: &str, line: &str) {
        tracing::error!(target: FATAL_TARGET, message_id = id::FATAL_EXIT, object_systemd_unit = unit, "{line}");
    }

    /// To be called before the process ends.
    pub fn finish(&self) {
        self.log_suppressed_counts();
        self.0.journal.flush();
        self.0.file.iter().for_each(Appender::flush);
    }

    fn log_suppressed_counts(&self) {
        let counts = self.0.limiter.lock().expect("panics abort").end_period();
        for Suppressed { count, level, task_id, last_message } in counts {
            let text = format!(
                "Suppressed {count} similar messages, the last of which was: {last_message}"
            );
            let (message_id, task_id) = (id::LOGS_SUPPRESSED, task_id.as_deref());
            match level {
                Level::ERROR => tracing::error!(message_id, task_id, "{text}"),
                Level::WARN => tracing::warn!(message_id, task_id, "{text}"),
                _ => tracing::info!(message_id, task_id, "{text}"),
            }
        }
    }
}

impl Layer<Registry> for Log {
    fn on_event(&self, event: &Event, _: Context<Registry>) {
        let Sinks { config, journal, file, limiter } = &*self.0;
        let (entry, about) = (Entry::of(event), event.metadata());
        // Debug messages are never rate limited.
        let is_limited = entry.level < Level::DEBUG && about.module_path() != Some(module_path!());
        if is_limited && !limiter.lock().expect("panics abort").admits(about.name(), &entry) {
            SUPPRESSED_LINES.fetch_add(1, Relaxed);
            return;
        }
        let is_wanted = |level| entry.level <= filter(level) || about.target() == FATAL_TARGET;
        if let Some(file) = file.as_ref().filter(|_| is_wanted(config.file_level)) {
            file.append(entry.line(config.format, Timestamp::now()));
        }
        if is_wanted(config.journal_level) {
            journal.send(event);
        }
    }
}

fn filter(level: LogLevel) -> LevelFilter {
    match level {
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Off => LevelFilter::OFF,
    }
}
