//! Containers' output. It goes from Docker straight to the terminal, and never through the agent.

use std::future::ready;
use std::io::{self, Write};
use std::pin::pin;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tokio::time::sleep;

use super::{Exit, fail, lookup};
use crate::daemon;
use crate::domain::task::{ContainerSummary, LogDestination, Selection, TaskSummary};
use crate::domain::util::error_chain;
use crate::platform::docker::{Docker, DockerError, LogChunk, LogQuery, split_timestamp};
use crate::platform::systemd::Manager;
use crate::services::admin_socket::{self, AdminError};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Print the output of a task's containers
///
/// Without CONTAINER, prints that of each container, after its name. Docker keeps the output until the task
/// is cleaned up.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ecsd logs 235e app -f\n  ecsd logs web --tail 100")]
pub struct Arguments {
    #[arg(help = lookup::HELP)]
    task: String,
    /// The container's name in the task definition
    container: Option<String>,
    /// Keep printing until the containers have stopped, through their restarts
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines of each container
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<usize>,
    /// Begin each line with its time
    #[arg(short, long)]
    timestamps: bool,
}

pub async fn run(Arguments { task, container, follow, tail, timestamps }: Arguments) -> Exit {
    let summary = match lookup::find_task(&task).await {
        Ok((summary, _)) => summary,
        Err(exit) => return exit,
    };
    let containers = match choose(&summary, container.as_deref(), follow) {
        Ok(containers) => containers,
        Err(problem) => {
            eprintln!("ecsd: {problem}");
            return Exit::Failure;
        }
    };
    let docker = match connect().await {
        Ok(docker) => docker,
        Err(error) => return fail(&error),
    };
    let query = LogQuery { follow, tail, timestamps, since: None };
    let has_prefix = container.is_none() && summary.own_containers().count() > 1;
    let printers = containers.into_iter().map(|container| {
        let prefix = has_prefix.then(|| format!("{} | ", container.name.escape_debug()));
        Printer { docker: &docker, container: container.clone(), prefix, query }
    });
    let results = match follow {
        true => join_all(printers.map(|printer| printer.follow(&summary.id))).await,
        false => futures_util::stream::iter(printers).then(Printer::print).collect().await,
    };
    if results.contains(&false) { Exit::Failure } else { Exit::Success }
}

pub async fn connect() -> Result<Docker, DockerError> {
    let config = super::config::of_this_host().await;
    daemon::docker::connect(&config.host.docker, &Manager::default()).await
}

/// The containers to print. Each has a Docker id, unless it is to be followed and may still get one.
fn choose<'a>(
    summary: &'a TaskSummary,
    name: Option<&str>,
    follow: bool,
) -> Result<Vec<&'a ContainerSummary>, String> {
    let chosen: Vec<_> =
        summary.own_containers().filter(|it| name.is_none_or(|name| it.name == name)).collect();
    if let (Some(name), true) = (name, chosen.is_empty()) {
        let names: Vec<_> = summary.own_containers().map(|it| &it.name).collect();
        return Err(format!("the task has no container {name:?}; it has {names:?}"));
    }
    if summary.cleaned_up {
        let elsewhere =
            chosen.iter().filter_map(|it| Some(format!("; see {}", cloud_watch_stream(it)?)));
        return Err(format!(
            "the task has been cleaned up, and its logs were removed{}",
            String::from_iter(elsewhere)
        ));
    }
    let (created, absent): (Vec<_>, Vec<_>) =
        chosen.into_iter().partition(|it| it.docker_id.is_some() || (follow && !it.has_stopped()));
    if created.is_empty() {
        return Err("no such container has been created; `ecsd explain` says why".into());
    }
    for container in absent {
        eprintln!("ecsd: container {:?} has not been created, so it is left out", container.name);
    }
    Ok(created)
}

pub fn cloud_watch_stream(container: &ContainerSummary) -> Option<String> {
    let LogDestination { region, group, stream, .. } = container.logs.as_ref()?;
    let (group, stream) = (group.as_ref()?, stream.as_ref().or(container.docker_id.as_ref())?);
    let region = region.as_ref().map_or(String::new(), |region| format!(" in {region}"));
    Some(format!("stream {stream} of the log group {group}{region}"))
}

struct Printer<'a> {
    docker: &'a Docker,
    container: ContainerSummary,
    prefix: Option<String>,
    query: LogQuery,
}

impl Printer<'_> {
    /// Returns whether Docker gave the output.
    async fn print(self) -> bool {
        let id = self.container.docker_id.as_deref().unwrap_or_default();
        self.copy(self.docker.logs(id, self.query)).await != Copied::Unreadable
    }

    /// Docker's stream ends at each exit, and at once before the first start, so it is opened repeatedly.
    async fn follow(mut self, task_id: &str) -> bool {
        if self.container.docker_id.is_none() {
            eprintln!("ecsd: waiting for container {:?} to be created", self.container.name);
        }
        let mut printed_until = None;
        loop {
            if let Some(id) = &self.container.docker_id {
                // If `--tail` printed nothing, follow from now, so that older lines stay omitted.
                let mut latest = printed_until.or(self.query.tail.map(|_| Timestamp::now()));
                let tail = self.query.tail.filter(|_| printed_until.is_none());
                let query = LogQuery { timestamps: true, since: printed_until, tail, ..self.query };
                let chunks = self.docker.logs(id, query).try_filter_map(|mut chunk| {
                    let (at, line) = split_timestamp(chunk.bytes.clone());
                    latest = latest.max(Some(at));
                    if !self.query.timestamps {
                        chunk.bytes = line;
                    }
                    ready(Ok((Some(at) > printed_until).then_some(chunk)))
                });
                match self.copy(chunks).await {
                    Copied::All if !self.container.has_stopped() => printed_until = latest,
                    copied => return copied != Copied::Unreadable,
                }
            } else if self.container.has_stopped() {
                eprintln!("ecsd: container {:?} was never created", self.container.name);
                return false;
            }
            sleep(POLL_INTERVAL).await;
            match self.refreshed(task_id).await {
                Ok(Some(container)) => self.container = container,
                Ok(None) => return true,
                Err(error) => {
                    eprintln!("ecsd: cannot follow {} any further: {error}", self.container.name);
                    return false;
                }
            }
        }
    }

    /// `None` once the task has been cleaned up. The retries outlast a restart of the agent.
    async fn refreshed(&self, task_id: &str) -> Result<Option<ContainerSummary>, AdminError> {
        let query = || admin_socket::query_summaries(Selection::Matching(task_id.into()));
        let retries = ConstantBuilder::new().with_delay(POLL_INTERVAL).with_max_times(10);
        let tasks = query.retry(retries).await?.into_iter().filter(|task| !task.cleaned_up);
        Ok(tasks.flat_map(|task| task.containers).find(|it| it.name == self.container.name))
    }

    async fn copy(&self, chunks: impl Stream<Item = Result<LogChunk, DockerError>>) -> Copied {
        let (mut chunks, mut is_at_line_start) = (pin!(chunks), true);
        while let Some(chunk) = chunks.next().await {
            let LogChunk { is_stderr, bytes } = match chunk {
                Ok(chunk) => chunk,
                Err(error) => {
                    let elsewhere = cloud_watch_stream(&self.container)
                        .map_or(String::new(), |it| format!("; see {it}"));
                    eprintln!(
                        "ecsd: cannot read the output of {}: {}{elsewhere}",
                        self.container.name,
                        error_chain(&error)
                    );
                    return Copied::Unreadable;
                }
            };
            let mut text = Vec::new();
            for line in bytes.split_inclusive(|&byte| byte == b'\n') {
                if std::mem::replace(&mut is_at_line_start, line.ends_with(b"\n")) {
                    text.extend(self.prefix.iter().flat_map(|prefix| prefix.bytes()));
                }
                text.extend(line);
            }
            let output: &mut dyn Write =
                if is_stderr { &mut io::stderr() } else { &mut io::stdout() };
            if let Err(error) = output.write_all(&text).and_then(|()| output.flush()) {
                super::output::record_write_error(error);
                return Copied::OutputClosed;
            }
        }
        if self.prefix.is_some() && !is_at_line_start {
            super::output::print("");
        }
        Copied::All
    }
}

#[derive(PartialEq)]
enum Copied {
    All,
    OutputClosed,
    Unreadable,
}
