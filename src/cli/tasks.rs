use super::output::{Cell, Style, Table, count, from_now, print, print_json};
use super::unit_status::UnitStatus;
use super::{Exit, fail};
use crate::domain::task::{
    ContainerSummary, Selection, StopCode, TaskStage, TaskSummary, short_id,
};
use crate::domain::util::truncate;
use crate::platform::linux::machine;
use crate::services::admin_socket::{self, AdminError};
use crate::state::store;

/// List the tasks on this host
///
/// If the agent is not running, lists the last saved state and exits 3.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ecsd tasks --all\n  ecsd tasks --failed --service web\n  ecsd tasks --json | jq -r '.[] | select(.family == \"web\").id'"
)]
pub struct Arguments {
    /// Also list stopped tasks
    #[arg(short, long)]
    all: bool,
    /// List only tasks that are stopping or have stopped because of a failure
    #[arg(long)]
    failed: bool,
    /// List only tasks of this task definition
    #[arg(long, value_name = "FAMILY[:REVISION]")]
    family: Option<String>,
    /// List only tasks of this service
    #[arg(long)]
    service: Option<String>,
    /// Print JSON, with the same fields for each task as `ecsd explain --json`
    #[arg(long)]
    json: bool,
}

pub async fn run(Arguments { all, failed, family, service, json }: Arguments) -> Exit {
    let all = all || failed;
    let (mut summaries, exit) =
        match summaries(if all { Selection::All } else { Selection::NotStopped }).await {
            Ok(found) => found,
            Err(exit) => return exit,
        };
    summaries.retain(|summary| {
        (!failed || summary.stop_code.is_some_and(StopCode::is_failure))
            && family.as_ref().is_none_or(|family| summary.is_of_family(family))
            && (service.is_none() || summary.service == service)
    });
    match summaries.is_empty() {
        _ if json => print_json(&summaries),
        true if all => print("No tasks."),
        true => print("No tasks. Pass --all to see those that have stopped."),
        false => table(&summaries).print(),
    }
    exit
}

/// Queries the agent, or reads its state file if it is not running. The exit code says which.
pub async fn summaries(selection: Selection) -> Result<(Vec<TaskSummary>, Exit), Exit> {
    match admin_socket::query_summaries(selection.clone()).await {
        Ok(summaries) => Ok((summaries, Exit::Success)),
        Err(error @ (AdminError::NotRunning | AdminError::Queued)) if machine::is_root() => {
            eprintln!("ecsd: {error}; showing its last saved state");
            let exit =
                if matches!(error, AdminError::Queued) { Exit::Success } else { Exit::NotRunning };
            let config = super::config::of_this_host().await;
            let saved = store::saved_summaries(&config.host.data_dir, &selection);
            saved.map(|summaries| (summaries, exit)).map_err(|error| fail(&error))
        }
        Err(error) => {
            let exit = error.report();
            if let Some(line) = UnitStatus::query().await.and_then(|unit| unit.status_line) {
                eprintln!("Its status line is: {line}");
            }
            Err(exit)
        }
    }
}

pub fn table(summaries: &[TaskSummary]) -> Table {
    let mut table =
        Table::with_headings(&["ID", "DEFINITION", "STAGE", "CONTAINERS", "ACCEPTED", "DETAIL"]);
    for summary in summaries {
        let own = || summary.own_containers();
        let running = own().filter(|container| container.status == "RUNNING").count();
        table.row([
            short_id(&summary.id).into(),
            definition(summary).into(),
            stage(summary),
            format!("{running}/{}", own().count()).into(),
            summary.accepted_at.map(from_now).unwrap_or_default().into(),
            detail(summary),
        ]);
    }
    table
}

pub fn definition(summary: &TaskSummary) -> String {
    format!("{}:{}", summary.family, summary.revision)
}

pub fn stage(summary: &TaskSummary) -> Cell {
    let style = match summary.stage {
        TaskStage::Running => Style::Good,
        TaskStage::Stopped => Style::Dim,
        TaskStage::Starting | TaskStage::Waiting | TaskStage::Stopping => Style::Warn,
    };
    style.cell(summary.stage.name())
}

fn detail(summary: &TaskSummary) -> Cell {
    let mut containers = summary.containers.iter();
    let unhealthy = containers.find(|it| it.healthy == Some(false) && !it.has_stopped());
    match (summary.waiting_for.first(), &summary.stop_reason, unhealthy) {
        (Some(what), ..) => format!("waiting for {what}").into(),
        (_, Some(reason), _) => {
            let code = summary.stop_code.unwrap_or(StopCode::Unknown);
            let style = if code.is_failure() { Style::Bad } else { Style::Plain };
            style.cell(format!("{}: {}", code.name(), truncate(reason, 200)))
        }
        (.., Some(container)) => {
            Style::Bad.cell(format!("container {} is unhealthy", container.name))
        }
        _ => summary.own_containers().find_map(restarts).unwrap_or_default().into(),
    }
}

fn restarts(container: &ContainerSummary) -> Option<String> {
    let (name, code) = (&container.name, container.last_exit_code?);
    Some(format!(
        "container {name} has had {}, the last after exit code {code}",
        count(container.restarts, "restart")
    ))
}
