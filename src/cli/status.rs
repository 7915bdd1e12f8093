use jiff::Timestamp;
use serde_json::json;
use strum::IntoEnumIterator;

use super::Exit;
use super::output::{Cell, Style, Table, count, from_now, print_json};
use super::unit_status::UnitStatus;
use crate::domain::task::{AvailableResources, ResourceAmount, TaskStage};
use crate::domain::util::{error_chain, format_bytes, version};
use crate::health::{HostOptions, InstanceStatus, LinkState, TaskCap};
use crate::services::admin_socket::{self, AdminError, Phase, StatusReport};

/// Show the agent's status, and what it is waiting for
///
/// Exits 0 if the host can take and run tasks, 1 if not, and 3 if the agent is not running. In the last
/// case it shows what systemd knows. Any user may run it.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ecsd status\n  ecsd status --json | jq -r .container_instance_arn"
)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(Arguments { json }: Arguments) -> Exit {
    let report = match admin_socket::query_status().await {
        Ok(report) => report,
        Err(error) => return without_the_agent(&error, json).await,
    };
    if json {
        print_json(&report);
    } else {
        table(&report).print();
    }
    if report.healthy { Exit::Success } else { Exit::Failure }
}

async fn without_the_agent(error: &AdminError, json: bool) -> Exit {
    let unit = UnitStatus::query().await;
    if json {
        print_json(&json!({"error": error_chain(error), "unit": unit}));
    } else if let Some(UnitStatus { state, status_line }) = unit {
        let mut table = Table::default();
        table.field("Unit", [if state == "active" { Style::Good } else { Style::Bad }.cell(state)]);
        table.field("Status", status_line);
        table.print();
    }
    error.report()
}

fn table(report: &StatusReport) -> Table {
    let mut table = Table::default();
    table.field("Phase", [phase(report.phase)]);
    table.field("Notice", report.notices.iter().map(|notice| Style::Warn.cell(notice)));
    table.field("Cluster", &report.cluster);
    table.field("Instance", &report.container_instance_arn);
    table.field("ECS status", report.instance_status.as_ref().map(instance_status));
    let machine = report.ec2_instance_id.as_ref().zip(report.availability_zone.as_ref());
    table.field("EC2", machine.map(|(id, zone)| format!("{id} in {zone}")));
    table.field("ACS", [link(&report.acs)]);
    table.field("TCS", [link(&report.tcs)]);
    table.field("Docker", [docker(report)]);
    table.field("Credentials", expiries(report));
    table.field("Relay", [relay(report)]);
    table.field("Tasks", [tasks(report)]);
    let unreported = Some(report.unreported_changes).filter(|&changes| changes > 0);
    table.field(
        "Unreported",
        unreported.map(|changes| Style::Warn.cell(count(changes, "state change"))),
    );
    table.field("Available", report.available.map(capacity));
    report.options.iter().for_each(|options| add_options(&mut table, options));
    table.field("Version", [version::describe(&report.version, report.commit.as_deref())]);
    table
}

fn add_options(table: &mut Table, options: &HostOptions) {
    let TaskCap { memory_mib, cpu_units } = options.task_cap;
    let caps =
        [cpu_units.map(|it| format!("{it} CPU units")), memory_mib.map(|it| format!("{it} MiB"))];
    let caps = Vec::from_iter(caps.into_iter().flatten());
    table.field("Tasks capped at", (!caps.is_empty()).then(|| caps.join(", ")));
    table.field("Pre-pull", &options.prepull_images);
    let log_limit = options.json_file_max_bytes.map(|bytes| format_bytes(bytes as f64));
    table.field("json-file logs", log_limit.map(|limit| format!("rotate at {limit} by default")));
    table.field("IMDS", options.blocks_bridge_imds.then_some("blocked for bridge tasks"));
    table.field("Self-healing", options.self_healing.map(|mode| mode.to_string()));
}

fn phase(phase: Phase) -> Cell {
    match phase {
        Phase::WaitingForUserData => Style::Warn.cell("waiting for user data"),
        Phase::Registering => Style::Warn.cell("registering"),
        Phase::Connecting => Style::Warn.cell("connecting"),
        Phase::Active => Style::Good.cell("active"),
        Phase::Deregistered => Style::Bad.cell("deregistered"),
    }
}

fn instance_status(InstanceStatus { status, at }: &InstanceStatus) -> Cell {
    let style = if status == "ACTIVE" { Style::Good } else { Style::Warn };
    style.cell(format!("{status}, as of {}", from_now(*at)))
}

fn link(link: &LinkState) -> Cell {
    if link.connected { Style::Good.cell("connected") } else { Style::Warn.cell("not connected") }
}

fn docker(report: &StatusReport) -> Cell {
    let Some(docker) = &report.docker else { return Style::Warn.cell("not reached yet") };
    match &docker.fault {
        Some(fault) => Style::Bad.cell(fault),
        None => Style::Good.cell(&docker.version),
    }
}

fn relay(report: &StatusReport) -> Cell {
    let Some(relay) = &report.relay else { return Style::Dim.cell("not needed") };
    match &relay.fault {
        Some(fault) => Style::Bad.cell(fault),
        None => Style::Good.cell(format!("healthy, {}", count(relay.restarts, "restart"))),
    }
}

fn expiries(report: &StatusReport) -> impl Iterator<Item = Cell> {
    let expiry = |which, at| match at > Timestamp::now() {
        true => Style::Plain.cell(format!("{which} expire {}", from_now(at))),
        false => Style::Bad.cell(format!("{which} expired {}", from_now(at))),
    };
    let instances =
        report.instance_credentials_expire_at.map(|at| expiry("instance credentials", at));
    let tasks =
        report.task_credentials_expire_at.map(|at| expiry("the earliest task credentials", at));
    instances.into_iter().chain(tasks)
}

fn tasks(report: &StatusReport) -> String {
    let of = |stage: TaskStage| {
        let tasks = report.tasks.get(stage.name()).filter(|&&tasks| tasks > 0)?;
        Some(format!("{tasks} {}", stage.name()))
    };
    let parts: Vec<_> = TaskStage::iter().filter_map(of).collect();
    if parts.is_empty() { "none".into() } else { parts.join(", ") }
}

fn capacity(AvailableResources { cpu_units, memory_mib, gpus }: AvailableResources) -> String {
    let shares = [(cpu_units, "CPU units"), (memory_mib, "MiB"), (gpus, "GPUs")];
    let offered = shares.into_iter().filter(|(share, _)| share.total > 0);
    offered
        .map(|(ResourceAmount { free, total }, unit)| format!("{free} of {total} {unit}"))
        .collect::<Vec<_>>()
        .join(", ")
}
