use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Exit;
use super::output::{Style, Table, count, print, print_json};
use crate::daemon;
use crate::domain::config::{Config, ConfigProblem, Origin, Setting, Severity, Sources};
use crate::health::Condition;
use crate::platform::linux::config_files;
use crate::platform::systemd::Manager;
use crate::services::admin_socket;
use crate::state::next_start;
use crate::state::next_start::NextStart;

/// Check the settings, or show those in effect
#[derive(clap::Subcommand)]
pub enum Command {
    /// List every problem in the settings, with its line
    ///
    /// Exits 1 if any value would be rejected. A typo that the agent corrects is only a warning. It needs no
    /// agent, Docker or network, so it can run in an image build.
    #[command(after_help = "Examples:\n  ecsd config check\n  ecsd config check files/ecs.config")]
    Check {
        /// Check this file instead of the host's settings; - is standard input, and a *.json file is read as ecs.config.json
        file: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show each effective value and its source; secrets are hidden
    #[command(
        after_help = "Examples:\n  ecsd config show | grep -i timeout\n  ecsd config show --json | jq -r .ECS_CLUSTER.value"
    )]
    Show {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub async fn run(command: Command) -> Exit {
    match command {
        Command::Check { file, json } => check(file.as_deref(), json).await,
        Command::Show { json } => show(json).await,
    }
}

pub async fn of_this_host() -> Config {
    Config::read(&sources_of_this_host().await).0
}

/// Warns about files that this user cannot read.
pub async fn sources_of_this_host() -> Sources {
    let next = NextStart::predict(&Manager::default()).await;
    for path in &next.private_files {
        eprintln!("ecsd: only root may read {path}, so its variables are not included");
    }
    next.into_sources_with_cached_facts()
}

async fn check(file: Option<&Path>, json: bool) -> Exit {
    let sources = match file {
        None => sources_of_this_host().await,
        Some(path) => match config_files::sources_in_file(path) {
            Ok(sources) => sources,
            Err(error) => {
                eprintln!("ecsd: cannot read {}: {error}", path.display());
                return Exit::Failure;
            }
        },
    };
    // A file by itself may be meant for another host.
    let found = match file {
        None => daemon::Settings::of(sources.clone()).problems,
        Some(_) => Config::read(&sources).1,
    };
    let mut problems = [found, sources.overridden()].concat();
    problems.sort_by(|a, b| a.origin.cmp(&b.origin));
    let warnings = problems.iter().filter(|problem| problem.severity == Severity::Warning).count();
    let errors = problems.len() - warnings;
    if json {
        let each = |problem: &ConfigProblem| {
            let Origin { source, line } = &problem.origin;
            json!({"source": source, "line": line, "severity": severity(problem).1, "text": problem.text})
        };
        print_json(&problems.iter().map(each).collect::<Vec<_>>());
    } else if problems.is_empty() {
        print("No problems.");
    } else {
        let mut table = Table::default();
        for problem in &problems {
            let (style, name) = severity(problem);
            table.row([
                format!("{}:", problem.origin).into(),
                style.cell(name),
                (&problem.text).into(),
            ]);
        }
        table.print();
        print(format!("{}, {}.", count(errors, "error"), count(warnings, "warning")));
    }
    if errors == 0 { Exit::Success } else { Exit::Failure }
}

fn severity(problem: &ConfigProblem) -> (Style, &'static str) {
    match problem.severity {
        Severity::Warning => (Style::Warn, "warning"),
        Severity::Unused => (Style::Bad, "error"),
        Severity::Fatal | Severity::FatalWithout(_) => (Style::Bad, "fatal"),
    }
}

async fn show(json: bool) -> Exit {
    let sources = sources_of_this_host().await;
    let (config, mut settings, problems) = Config::read_with_settings(&sources);
    settings.sort_by_key(|setting| (setting.origin.is_none(), setting.key));
    if json {
        print_json(
            &settings.iter().map(|setting| (setting.key, as_json(setting))).collect::<Value>(),
        );
    } else {
        table(&settings).print();
    }
    match next_start::adopted_sources().map(|adopted| Config::read(&adopted).0) {
        Some(adopted) if adopted.needs_restart_for(&config) => eprintln!(
            "ecsd: the settings have changed since the agent started; `systemctl restart ecs` applies them"
        ),
        Some(_) => {}
        None => eprintln!(
            "ecsd: settings from user data are not shown; root can see them once the agent has started"
        ),
    }
    if let Some(notice) = attribute_notice(&config).await {
        eprintln!("ecsd: {notice}");
    }
    if problems.iter().any(|problem| problem.severity != Severity::Warning) {
        eprintln!("ecsd: some settings are invalid; see `ecsd config check`");
    }
    if problems.iter().any(|problem| problem.severity == Severity::Fatal) {
        Exit::Failure
    } else {
        Exit::Success
    }
}

/// The agent needs a few seconds to notice an edit, so this also compares the files itself.
async fn attribute_notice(config: &Config) -> Option<String> {
    let report = admin_socket::query_status().await.ok();
    let mut conditions = report.into_iter().flat_map(|report| report.conditions);
    if let Some(active) = conditions.find(|it| it.condition == Condition::AttributesNotApplied) {
        return Some(active.message);
    }
    let adopted = Config::read(&next_start::adopted_sources()?).0;
    (adopted.instance.attributes != config.instance.attributes).then(|| {
        "ECS_INSTANCE_ATTRIBUTES has changed, and a restart does not send it. If ECS has other values, \
         `ecsd status` will show the command that applies it"
            .into()
    })
}

fn as_json(Setting { value, origin, .. }: &Setting) -> Value {
    let (source, line) =
        origin.as_ref().map_or(("default", None), |origin| (&origin.source, origin.line));
    json!({"value": value, "source": source, "line": line})
}

fn table(settings: &[Setting]) -> Table {
    let mut table = Table::with_headings(&["KEY", "FROM", "VALUE"]);
    for Setting { key, value, origin } in settings {
        let style = if origin.is_some() { Style::Plain } else { Style::Dim };
        let from = origin.as_ref().map_or("default".into(), Origin::to_string);
        table.row(
            [key, from.as_str(), value.as_deref().unwrap_or("(hidden)")]
                .map(|text| style.cell(text)),
        );
    }
    table
}
