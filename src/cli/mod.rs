//! The command line. Each subcommand that is more than one call has a file of its own.

mod config;
mod doctor;
mod drain;
mod explain;
mod hand_back;
mod install;
mod last_lines;
mod logs;
mod lookup;
mod on_shutdown;
mod output;
mod pull;
mod run;
mod status;
mod tasks;
mod top;
mod unit_status;
mod wait;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

use crate::daemon;
use crate::platform::net::firewall;

/// How a command ended. The numbers are part of the interface.
#[derive(Debug, Clone, Copy)]
enum Exit {
    Success = 0,
    Failure = 1,
    Usage = 2,
    NotRunning = 3,
    NotPermitted = 4,
    /// A restart cannot fix it, so `ecs.service` does not try.
    Terminal = 5,
}

/// A systemd-native Amazon ECS container agent
#[derive(Parser)]
#[command(name = "ecsd", version = crate::domain::util::version::FULL.as_str())]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Status(status::Arguments),
    Tasks(tasks::Arguments),
    Explain(explain::Arguments),
    Logs(logs::Arguments),
    Top(top::Arguments),
    Doctor(doctor::command::Arguments),
    #[command(subcommand)]
    Config(config::Command),
    Drain(drain::Arguments),
    Pull(pull::Arguments),
    /// Run the agent; this is what ecs.service does
    #[command(hide = true)]
    Run,
    /// Wait until the agent is connected to ECS, and print the container instance ARN
    ///
    /// Safe to call from user data, once that has written ecs.config. Exits 1 at the timeout, and 5
    /// if the agent has failed or the instance was deregistered.
    #[command(after_help = "Example:\n  arn=$(ecsd wait --timeout 5m)")]
    Wait {
        /// Give up after this long, such as 90 (seconds) or 5m
        #[arg(long, value_parser = crate::domain::config::timeout)]
        timeout: Option<Duration>,
    },
    /// Keep the agent's start queued while user data runs; ecs-boot-gate.service does this
    #[command(hide = true)]
    BootGate,
    /// If the host is going down, stop its tasks in order; ecs-shutdown.service does this when it stops
    #[command(hide = true)]
    OnShutdown,
    /// Remove the agent's firewall rules; ecs.socket does this when it stops
    #[command(hide = true)]
    RemoveFirewall,
    /// Run the Service Connect relay; ecs-service-connect-relay.service does this
    #[command(hide = true)]
    Relay,
    Install(install::command::Arguments),
    /// Stop the agent and remove what `ecsd install` wrote; tasks, settings and state are kept
    Uninstall,
    HandBack(hand_back::Arguments),
    #[command(hide = true, subcommand)]
    Package(install::command::PackageStep),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let exit = match Cli::try_parse() {
        Ok(cli) => execute(cli.command),
        Err(error) => {
            let _ = error.print();
            match error.use_stderr() {
                false => Exit::Success,
                // A bad flag in a unit's drop-in would otherwise be retried ten times a second.
                true if std::env::args_os().nth(1).is_some_and(|command| command == "run") => {
                    Exit::Terminal
                }
                true => Exit::Usage,
            }
        }
    };
    ExitCode::from(exit as u8)
}

fn execute(command: Command) -> Exit {
    // One thread is plenty: the agent mostly waits, and disk work has threads of its own.
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return fail(&error),
    };
    let exit = runtime.block_on(async {
        match command {
            Command::Status(arguments) => status::run(arguments).await,
            Command::Tasks(arguments) => tasks::run(arguments).await,
            Command::Explain(arguments) => explain::run(arguments).await,
            Command::Logs(arguments) => logs::run(arguments).await,
            Command::Top(arguments) => top::run(arguments).await,
            Command::Doctor(arguments) => doctor::command::run(arguments).await,
            Command::Config(command) => config::run(command).await,
            Command::Drain(arguments) => drain::run(arguments).await,
            Command::Pull(arguments) => pull::run(arguments).await,
            Command::Run => run::run().await,
            Command::Wait { timeout } => wait::run(timeout).await,
            Command::BootGate => exit_after(daemon::run_gate_unit().await),
            Command::OnShutdown => on_shutdown::run().await,
            Command::Relay => exit_after(daemon::run_relay().await),
            Command::RemoveFirewall => exit_after(firewall::remove().await),
            Command::Install(arguments) => install::command::install(arguments).await,
            Command::Uninstall => install::command::uninstall().await,
            Command::HandBack(arguments) => hand_back::run(arguments).await,
            Command::Package(step) => install::command::package(step).await,
        }
    });
    // A hung DNS lookup must not delay the exit.
    runtime.shutdown_background();
    let Some(error) = output::write_error() else { return exit };
    eprintln!("ecsd: cannot write the output: {error}");
    if matches!(exit, Exit::Success) { Exit::Failure } else { exit }
}

fn exit_after(result: Result<(), impl std::error::Error>) -> Exit {
    result.map_or_else(|error| fail(&error), |()| Exit::Success)
}

fn needs_root() -> Exit {
    eprintln!("ecsd: only root may do this; try again with sudo");
    Exit::NotPermitted
}

fn fail(error: &dyn std::error::Error) -> Exit {
    eprintln!("ecsd: {}", crate::domain::util::error_chain(error));
    Exit::Failure
}
