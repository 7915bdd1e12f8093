//! `ecsd hand-back`: leaves the host's tasks to the Go agent.

#![expect(clippy::disallowed_methods, reason = "a command, and not the daemon")]

mod host;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::output::{count, print, print_json};
use super::{Exit, fail};
use crate::daemon;
use crate::domain::config::{Cluster, Config, Sources};
use crate::domain::go_agent::export::{self, Export, Loss};
use crate::domain::identity::Identity;
use crate::domain::task::Status;
use crate::platform::docker::{Docker, DockerError};
use crate::platform::linux::command::CommandError;
use crate::platform::linux::{config_files, machine};
use crate::platform::net::NetError;
use crate::platform::systemd::Manager;
use crate::state::store::hand_back::{self, Saved};
use crate::state::store::{Contents, StoreError};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const NEXT_STEPS: &str = "Tasks get no credentials until an agent runs. Now remove ecsd, install ecs-init, and run \
    `systemctl enable --now ecs`. To stay with ecsd instead, run `systemctl start ecs`.";

/// Stop ecsd, and leave its tasks and registration in a state file that the Go agent adopts
///
/// Tasks keep running. If anything would not survive, the command names it, changes nothing and exits 1.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ecsd hand-back --check\n  ecsd hand-back && yum remove -y ecsd && yum install -y ecs-init && systemctl enable --now ecs"
)]
pub struct Arguments {
    /// Only name what would not survive
    #[arg(long, conflicts_with = "force")]
    check: bool,
    /// Go on even if something would not survive
    #[arg(long)]
    force: bool,
    /// How long to wait for tasks that are starting
    #[arg(long, default_value = "1m", value_parser = crate::domain::config::timeout)]
    timeout: Duration,
    /// Print the result of --check as JSON
    #[arg(long, requires = "check")]
    json: bool,
}

#[derive(Debug, thiserror::Error)]
enum HandBackError {
    #[error("this host has not registered with ECS, so there is nothing to hand back")]
    NotRegistered,
    #[error("the state is incomplete; run the agent until `ecsd status` succeeds, and try again")]
    Incomplete,
    #[error("nothing was handed back; --force goes on in spite of the above")]
    Refused,
    #[error("the state is already the Go agent's, and that agent is running")]
    GoAgentIsRunning,
    #[error("something started the agent again, so nothing was handed back")]
    Restarted,
    #[error("cannot write {}", host::UNMOUNT_SCRIPT_PATH)]
    Script(#[source] std::io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Docker(#[from] DockerError),
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    Net(#[from] NetError),
}

/// The saved state of a registered host, and what would be lost of it.
struct Plan {
    contents: Contents,
    identity: Identity,
    cluster: Cluster,
    losses: Vec<Loss>,
}

struct HandBack {
    sources: Sources,
    config: Config,
}

pub async fn run(arguments: Arguments) -> Exit {
    if !machine::is_root() {
        return super::needs_root();
    }
    let sources = super::config::sources_of_this_host().await;
    let hand_back = HandBack { config: Config::read(&sources).0, sources };
    let result = match arguments.check {
        true => hand_back.check(arguments.json),
        false => hand_back.run(&arguments).await.map(|()| Exit::Success),
    };
    result.unwrap_or_else(|error| fail(&error))
}

impl HandBack {
    fn check(&self, as_json: bool) -> Result<Exit, HandBackError> {
        let plan = self.plan()?;
        let losses = plan.as_ref().map_or(&[][..], |plan| &plan.losses);
        match &plan {
            _ if as_json => {
                print_json(&json!({"losses": Vec::from_iter(losses.iter().map(Loss::to_string))}))
            }
            None => print("The state is already the Go agent's."),
            Some(plan) if losses.is_empty() => print(format!(
                "Nothing would be lost. The Go agent would adopt {}.",
                plan.describe()
            )),
            Some(plan) => plan.print_losses(),
        }
        Ok(if losses.is_empty() { Exit::Success } else { Exit::Failure })
    }

    /// Each step can be repeated, so a second run finishes one that was interrupted.
    async fn run(&self, arguments: &Arguments) -> Result<(), HandBackError> {
        let docker = daemon::docker::connect(&self.config.host.docker, &Manager::default()).await?;
        let deadline = Instant::now() + arguments.timeout;
        while let Some(plan) = self.plan()? {
            let is_worth_waiting = Instant::now() < deadline
                && plan.losses.iter().any(Loss::is_transient)
                && (arguments.force || plan.losses.iter().all(Loss::is_transient))
                && host::is_agent_running().await?;
            if is_worth_waiting {
                sleep(POLL_INTERVAL).await;
            } else if plan.losses.is_empty() || arguments.force {
                self.stop_and_replace(&docker, arguments.force).await?;
            } else {
                plan.print_losses();
                return Err(HandBackError::Refused);
            }
        }
        if host::is_agent_running().await? {
            return Err(HandBackError::GoAgentIsRunning);
        }
        hand_back::remove_leftovers(&self.config.host.data_dir)?;
        host::release(&docker).await?;
        print(NEXT_STEPS);
        Ok(())
    }

    /// Starts the agent again if that fails, or if a task has arrived since the last look at the state.
    async fn stop_and_replace(&self, docker: &Docker, force: bool) -> Result<(), HandBackError> {
        let was_running = host::is_agent_running().await?;
        let result = match host::stop_agent().await {
            Ok(()) => self.replace(docker, force).await,
            Err(error) => Err(error.into()),
        };
        if was_running && !matches!(result, Ok(true)) {
            host::start_agent().await?;
        }
        result.map(drop)
    }

    /// Returns whether the state is now the Go agent's.
    async fn replace(&self, docker: &Docker, force: bool) -> Result<bool, HandBackError> {
        let Some(plan) = self.plan()? else { return Ok(true) };
        if !force && !plan.losses.is_empty() {
            return Ok(false);
        }
        let Contents { tasks, outbox, manifest_timeline, pulled_images, .. } = &plan.contents;
        let export = Export {
            identity: &plan.identity,
            cluster: plan.cluster.clone(),
            manifest_timeline: *manifest_timeline,
            tasks,
            pulled_images,
            unreported: outbox.iter().map(|report| report.task.clone()).collect(),
            host: host::facts(docker, &self.config, tasks).await?,
            now: Timestamp::now(),
        };
        host::unmount_efs_after_cleanup(docker, tasks).await?;
        if host::is_agent_running().await? {
            return Err(HandBackError::Restarted);
        }
        let directory = &self.config.host.data_dir;
        hand_back::replace(directory, &export.state_file(), &export.address_leases()).await?;
        plan.print_losses();
        print(format!("Stopped ecsd, and wrote the Go agent's state, with {}.", plan.describe()));
        Ok(true)
    }

    /// `None` if the state has been handed back.
    fn plan(&self) -> Result<Option<Plan>, HandBackError> {
        let mut contents = match hand_back::read(&self.config.host.data_dir)? {
            Saved::Nothing => return Err(HandBackError::NotRegistered),
            Saved::Ours(contents) => *contents,
            Saved::TheGoAgents => return Ok(None),
        };
        if contents.needs_recovery {
            return Err(HandBackError::Incomplete);
        }
        let identity = contents.identity.take().ok_or(HandBackError::NotRegistered)?;
        let mut losses = export::losses(&contents.tasks, &contents.attachments);
        if self.config.host.firewall.block_bridge_imds {
            losses.extend(export::imds_block_losses(&contents.tasks));
        }
        let files =
            Sources::line_files().map(|it| config_files::read_file(&it).unwrap_or_default());
        let mut cluster = export::cluster_setting(&files, &self.sources);
        if !cluster.is_same_as(&identity.cluster) {
            let read = std::mem::replace(&mut cluster, identity.cluster.clone()).to_string();
            losses.insert(0, Loss::Cluster { read, actual: cluster.to_string() });
        }
        let directory = &self.config.host.data_dir;
        if !directory.starts_with(export::HOST_DATA_DIRECTORY) {
            losses.insert(0, Loss::DataDirectory(directory.display().to_string()));
        }
        Ok(Some(Plan { contents, identity, cluster, losses }))
    }
}

impl Plan {
    fn describe(&self) -> String {
        let tasks = &self.contents.tasks;
        let stopped = tasks.iter().filter(|task| task.status == Status::Stopped).count();
        format!("{} and {stopped} stopped", count(tasks.len() - stopped, "live task"))
    }

    fn print_losses(&self) {
        for loss in &self.losses {
            print(format!(
                "Would not survive: {}",
                loss.to_string().replace(char::is_control, " ")
            ));
        }
    }
}
