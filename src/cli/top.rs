use std::time::Duration;

use serde::Serialize;
use terminal_size::{Height, terminal_size};
use tokio::time::sleep;

use super::Exit;
use super::output::{Cell, Style, Table, count, is_on_terminal, print, print_json};
use crate::domain::task::short_id;
use crate::domain::util::{error_chain, format_bytes};
use crate::features::stats::{TaskUsage, Usage};
use crate::services::admin_socket::{self, AdminError};

const MIN_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
/// A task that is throttled in more of its scheduling periods than this is highlighted.
const HIGH_THROTTLING_PERCENT: f64 = 25.0;

/// Show what each task is using, and update that until Ctrl-C
///
/// 100% of CPU is one core. THROTTLED is the share of scheduling periods in which the task reached its CPU
/// limit. With --json, or if the output is not a terminal, prints one sample.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ecsd top --sort memory\n  ecsd top --json | jq -r '.[0].id'")]
pub struct Arguments {
    /// The column to sort by, highest first
    #[arg(long, value_enum, default_value_t = Column::Cpu)]
    sort: Column,
    /// The time between samples, such as 5 (seconds) or 1m
    #[arg(long, default_value = "2", value_parser = crate::domain::config::timeout)]
    interval: Duration,
    /// Print one sample as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Column {
    Cpu,
    Memory,
    Throttling,
    Disk,
}

/// The JSON of `ecsd top`. No field is ever renamed or removed.
#[derive(Serialize)]
struct Row {
    id: String,
    family: String,
    revision: String,
    service: Option<String>,
    cpu_percent: f64,
    cpu_limit_percent: Option<f64>,
    /// `None` unless the task has a CPU limit.
    throttled_percent: Option<f64>,
    memory_bytes: u64,
    memory_limit_bytes: Option<u64>,
    read_bytes_per_second: f64,
    written_bytes_per_second: f64,
}

pub async fn run(Arguments { sort, interval, json }: Arguments) -> Exit {
    let (interval, is_live) = (interval.max(MIN_INTERVAL), !json && is_on_terminal());
    let mut before = match admin_socket::query_usage().await {
        Ok(usage) => usage,
        Err(error) => return error.report(),
    };
    sleep(if is_live { MIN_INTERVAL } else { interval }).await;
    loop {
        let sample = admin_socket::query_usage().await.map(|now| {
            let rows = rows(&before, &now, sort);
            before = now;
            rows
        });
        match sample {
            sample if is_live => redraw(&sample),
            Ok(rows) if json => print_json(&rows),
            Ok(rows) => table(&rows).print(),
            Err(error) => return error.report(),
        }
        if !is_live {
            return Exit::Success;
        }
        sleep(interval).await;
    }
}

/// An error is shown in place of the table, so that the command outlasts a restart of the agent.
fn redraw(sample: &Result<Vec<Row>, AdminError>) {
    let rows = match sample {
        Ok(rows) => rows,
        Err(error) => return print(format!("{CLEAR_SCREEN}{}", error_chain(error))),
    };
    print(format!("{CLEAR_SCREEN}{:.0}, {}", jiff::Timestamp::now(), count(rows.len(), "task")));
    let fit = terminal_size()
        .map_or(usize::MAX, |(_, Height(lines))| usize::from(lines).saturating_sub(3));
    table(&rows[..rows.len().min(fit)]).print();
}

fn rows(before: &Usage, now: &Usage, sort: Column) -> Vec<Row> {
    let seconds = now.taken_at.duration_since(before.taken_at).as_secs_f64().max(0.001);
    let row = |task: &TaskUsage| {
        let earlier = before.tasks.iter().find(|earlier| earlier.id == task.id).unwrap_or(task);
        Row::of(earlier, task, seconds)
    };
    let key = |row: &Row| match sort {
        Column::Cpu => row.cpu_percent,
        Column::Memory => row.memory_bytes as f64,
        Column::Throttling => row.throttled_percent.unwrap_or(-1.0),
        Column::Disk => row.read_bytes_per_second + row.written_bytes_per_second,
    };
    let mut rows: Vec<_> = now.tasks.iter().map(row).collect();
    rows.sort_by(|a, b| key(b).total_cmp(&key(a)));
    rows
}

impl Row {
    fn of(earlier: &TaskUsage, task: &TaskUsage, seconds: f64) -> Self {
        let growth = |then: u64, now: u64| now.saturating_sub(then) as f64;
        let throttling =
            earlier.throttling.zip(task.throttling).filter(|_| task.cpu_limit.is_some());
        let (then, now) = (earlier.totals, task.totals);
        Self {
            id: task.id.clone(),
            family: task.family.clone(),
            revision: task.revision.clone(),
            service: task.service.clone(),
            cpu_percent: 100.0 * (now.cpu_seconds - then.cpu_seconds).max(0.0) / seconds,
            cpu_limit_percent: task.cpu_limit.map(|cores| 100.0 * cores),
            throttled_percent: throttling.map(|(then, now)| {
                let periods = growth(then.periods, now.periods).max(1.0);
                100.0 * growth(then.throttled_periods, now.throttled_periods) / periods
            }),
            memory_bytes: now.memory_bytes,
            memory_limit_bytes: now.memory_limit_bytes,
            read_bytes_per_second: growth(then.read_bytes, now.read_bytes) / seconds,
            written_bytes_per_second: growth(then.written_bytes, now.written_bytes) / seconds,
        }
    }
}

fn table(rows: &[Row]) -> Table {
    let headings = ["ID", "DEFINITION", "CPU", "THROTTLED", "MEMORY", "DISK READ", "DISK WRITE"];
    let mut table = Table::with_headings(&headings);
    let percent = |percent: f64| format!("{percent:.0}%");
    let with_limit = |used: String, limit: Option<String>| -> Cell {
        limit.map_or(used.clone(), |limit| format!("{used} / {limit}")).into()
    };
    for row in rows {
        let is_throttled = row.throttled_percent.is_some_and(|it| it > HIGH_THROTTLING_PERCENT);
        let style = if is_throttled { Style::Warn } else { Style::Plain };
        table.row([
            short_id(&row.id).into(),
            format!("{}:{}", row.family, row.revision).into(),
            with_limit(percent(row.cpu_percent), row.cpu_limit_percent.map(percent)),
            style.cell(row.throttled_percent.map_or("-".into(), percent)),
            with_limit(
                format_bytes(row.memory_bytes as f64),
                row.memory_limit_bytes.map(|it| format_bytes(it as f64)),
            ),
            format!("{}/s", format_bytes(row.read_bytes_per_second)).into(),
            format!("{}/s", format_bytes(row.written_bytes_per_second)).into(),
        ]);
    }
    table
}
