use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::last_lines::{self, Run};
use super::output::{Cell, Style, Table, count, from_now, print, print_json, span};
use super::{Exit, logs, lookup, tasks};
use crate::domain::task::{
    ContainerSummary, LabelSummary, PortSummary, StopCode, TaskSummary, TimelineEntry, short_id,
};

const DOCKER_TIMEOUT: Duration = Duration::from_secs(5);

/// Show a task's timeline, what it is waiting for, and why it stopped
///
/// Also covers the last 200 tasks whose containers have been removed. For a family or a port, shows the
/// latest task. Exits 1 if no task matches, or the start of an id matches several. If the agent is not
/// running, shows the last saved state and exits 3.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ecsd explain 235e\n  ecsd explain 8080\n  ecsd explain web --json | jq -r .stop_code"
)]
pub struct Arguments {
    #[arg(help = lookup::HELP)]
    task: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// By the name of the container.
type LastLines<'a> = BTreeMap<&'a str, Vec<String>>;

pub async fn run(Arguments { task, json }: Arguments) -> Exit {
    let (summary, exit) = match lookup::find_task(&task).await {
        Ok(found) => found,
        Err(exit) => return exit,
    };
    let last_lines = last_lines_of_failures(&summary).await;
    if json {
        let mut value = json!(summary);
        for (index, container) in summary.containers.iter().enumerate() {
            value["containers"][index]["last_lines"] = json!(last_lines.get(&*container.name));
        }
        print_json(&value);
        return exit;
    }
    let containers = summary.containers.iter().map(|it| container(it, &last_lines));
    for table in [overview(&summary)].into_iter().chain(containers) {
        table.print();
        print("");
    }
    timeline(&summary.timeline).print();
    exit
}

async fn last_lines_of_failures(summary: &TaskSummary) -> LastLines<'_> {
    let failed: Vec<_> = (summary.own_containers().filter(|_| !summary.cleaned_up))
        .filter_map(|it| Some((&*it.name, it.docker_id.as_ref()?, failed_run(it)?)))
        .collect();
    let mut last_lines = LastLines::new();
    if !failed.is_empty()
        && let Ok(Ok(docker)) = tokio::time::timeout(DOCKER_TIMEOUT, logs::connect()).await
    {
        for (name, id, run) in failed {
            last_lines.extend(last_lines::read(&docker, id, run).await.map(|lines| (name, lines)));
        }
    }
    last_lines
}

fn failed_run(container: &ContainerSummary) -> Option<Run> {
    // A container that was asked to stop often exits with the number of the signal.
    let own_exit_code = container.exit_code.filter(|_| container.stop_requested_at.is_none());
    let is_failure = |code: Option<i32>| code.is_some_and(|code| code != 0);
    if container.reason.is_some() || is_failure(own_exit_code) || container.healthy == Some(false) {
        return Some(Run::Latest);
    }
    container.restarted_at.filter(|_| is_failure(container.last_exit_code)).map(Run::EndedBefore)
}

fn overview(summary: &TaskSummary) -> Table {
    let dated = |time| format!("{time:.0}, {}", from_now(time));
    let mut table = Table::default();
    table.field("Task", [Style::Strong.cell(&summary.arn)]);
    table.field("Definition", [tasks::definition(summary)]);
    table.field("Service", &summary.service);
    table.field("Stage", [tasks::stage(summary)]);
    table.field("Waiting for", summary.waiting_for.iter().map(|what| Style::Warn.cell(what)));
    table.field("Stop reason", &summary.stop_reason);
    table.field("Stop code", summary.stop_code.map(StopCode::name));
    table.field("Task role", &summary.task_role);
    table.field("Execution role", &summary.execution_role);
    table.field("Accepted", summary.accepted_at.map(dated));
    table.field("Stopped", summary.stopped_at.map(dated));
    table.field("Cleaned up", summary.cleaned_up.then_some("its containers have been removed"));
    table
}

fn container(container: &ContainerSummary, last_lines: &LastLines) -> Table {
    let mut table = Table::default();
    table.field("Container", [Style::Strong.cell(&container.name)]);
    table.field("Image", [&container.image]);
    table.field("Digest", &container.image_digest);
    table.field("Docker id", container.docker_id.as_deref().map(short_id));
    table.field("Address", container.addresses.iter().map(ToString::to_string));
    table.field("Port", container.ports.iter().map(port));
    let driver = container.logs.as_ref().map(|logs| logs.driver.clone());
    table.field("Logs", logs::cloud_watch_stream(container).or(driver));
    table.field("Label", container.labels.iter().map(label));
    table.field(
        "Ignored label",
        container.label_error.iter().map(|it| Style::Warn.cell(format!("it {it}"))),
    );
    let status = [
        Some(container.status.clone()),
        container.exit_code.map(|code| format!("exit code {code}")),
        (container.restarts > 0).then(|| count(container.restarts, "restart")),
        container.last_exit_code.map(|code| format!("the last after exit code {code}")),
        (!container.essential).then(|| "not essential".into()),
    ];
    table.field("Status", [status.into_iter().flatten().collect::<Vec<_>>().join(", ")]);
    table.field("Reason", container.reason.iter().map(|reason| Style::Bad.cell(reason)));
    table.field("Not restarted", &container.not_restarted);
    table.field(
        "OOM kill",
        container
            .out_of_memory
            .iter()
            .map(|kill| Style::Bad.cell(format!("at {}", kill.description))),
    );
    let verdict =
        |healthy| if healthy { Style::Good.cell("healthy") } else { Style::Bad.cell("unhealthy") };
    table.field("Health", container.healthy.map(verdict));
    if let Some(check) = &container.last_check {
        let outcome = format!("exit code {}", check.exit_code);
        table.field("Last check", [outcome.as_str()].into_iter().chain(check.output.lines()));
    }
    table.field("Last output", last_lines.get(&*container.name).into_iter().flatten());
    table
}

fn label(LabelSummary { name, value, status, warning }: &LabelSummary) -> Cell {
    let status = status.as_ref().map_or(String::new(), |status| format!(" ({status})"));
    if *warning { Style::Warn } else { Style::Plain }.cell(format!("{name}={value}{status}"))
}

fn port(PortSummary { container_port, host_port, count, protocol }: &PortSummary) -> String {
    let range = |first: u16| match count {
        0 | 1 => first.to_string(),
        _ => format!("{first}-{}", first.saturating_add(count - 1)),
    };
    let published =
        host_port.map_or(String::new(), |first| format!(" on host port {}", range(first)));
    format!("{}/{protocol}{published}", range(*container_port))
}

fn timeline(entries: &[TimelineEntry]) -> Table {
    let mut table = Table::with_headings(&["UTC", "AFTER", "TOOK", "EVENT"]);
    for TimelineEntry { at, event, took_ms, .. } in entries {
        table.row([
            Style::Dim.cell(at.strftime("%H:%M:%S%.3f")),
            span(at.duration_since(entries[0].at).unsigned_abs()).into(),
            took_ms.map(|took| span(Duration::from_millis(took.into()))).unwrap_or_default().into(),
            event.into(),
        ]);
    }
    table
}
