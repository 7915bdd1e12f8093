//! `x-ecsd.secret-files`: secrets as files, which `x-ecsd.secret-refresh` keeps up to date.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use super::directory::{self, RefreshState, SecretDirectory};
use super::{Secrets, Values, source};
use crate::domain::task::{ContainerRequest, EventKind, Label, SecretRef, Task, TaskSpec};
use crate::domain::util::{self, error_chain};
use crate::features::files::FileError;
use crate::features::{Capability, Feature, FeatureContext, FeatureError, TaskHandle, wall_clock};
use crate::health::Outcomes;
use crate::platform::docker::Docker;
use crate::state::TaskRegistry;

const MOUNT_POINT: &str = "/run/secrets";
const SOURCES_LOST: &str =
    "the sources of its secrets were lost with the agent's state, or in a hand-back";
const MAX_RETRY_DELAY: Duration = Duration::from_mins(1);
/// How long a container's start waits for a refresh that is due.
const REFRESH_AT_START_TIMEOUT: Duration = Duration::from_secs(5);

pub struct SecretFiles {
    secrets: Arc<Secrets>,
    docker: Docker,
    registry: TaskRegistry,
    has_selinux: bool,
    refreshes: Outcomes,
}

impl SecretFiles {
    pub fn new(host: &FeatureContext, secrets: Arc<Secrets>, has_selinux: bool) -> Self {
        Self {
            secrets,
            docker: host.docker.clone(),
            registry: host.registry.clone(),
            has_selinux,
            refreshes: host.metrics.secret_refreshes.clone(),
        }
    }

    /// Returns the names of the files that have changed. If any fetch fails, none changes.
    async fn refresh(&self, task: &Task, index: usize) -> Result<Vec<String>, FeatureError> {
        let files = files_of(&task.spec, index);
        if files.is_empty() {
            return Err(SOURCES_LOST.into());
        }
        let values = self.secrets.fetcher.fetch_all(&task.spec.arn, &files).await?;
        Ok(write_files(task, index, &values)?)
    }

    async fn send_pending_signal(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        let directory = SecretDirectory::of(&task.spec.arn, index);
        let state = directory.state();
        // A container that is shutting down must not be told to reload.
        let is_stopping = self.registry.is_stopping(&task.spec.arn);
        if let Some(signal) = &task.spec.containers[index].extensions().secret_signal
            && state.is_signal_pending
            && !is_stopping
        {
            self.docker.signal(task.containers[index].docker_ref(), signal).await?;
            directory.set_state(&RefreshState { is_signal_pending: false, ..state })?;
        }
        Ok(())
    }

    async fn refresh_periodically(
        &self,
        task: &Task,
        index: usize,
        interval: Duration,
        handle: &TaskHandle,
    ) {
        let directory = SecretDirectory::of(&task.spec.arn, index);
        let started_at = task.containers[index].running_since().unwrap_or_default();
        let mut last_error = None;
        loop {
            // A process that has just started may have no handler for the signal yet.
            let RefreshState { fetched_at, is_signal_pending } = directory.state();
            if last_error.is_none() && !is_signal_pending {
                let due = util::deadline(fetched_at.max(started_at), interval);
                let status = format!("fetched at {fetched_at:.0}, next at {due:.0}");
                handle.set_label_status(index, Label::SecretRefresh, Ok(status));
                wall_clock::sleep_until(due).await;
            }
            let refreshed = self.refresh(task, index).await;
            match refreshed.as_deref() {
                Ok([]) => self.refreshes.count("unchanged"),
                Ok(names) => {
                    let text = format!("has a new value for {}", names.join(", "));
                    handle.add_event(index, EventKind::Progress, text);
                    self.refreshes.count("changed");
                }
                Err(_) => self.refreshes.count("failed"),
            }
            let signalled = self.send_pending_signal(task, index).await;
            let error = (refreshed
                .err()
                .map(|it| format!("keeps its old secrets: {}", error_chain(&*it))))
            .or(signalled.err().map(|it| format!("cannot be signalled: {}", error_chain(&*it))));
            if let Some(error) = &error {
                if last_error.is_none() {
                    handle.add_event(index, EventKind::Warning, error);
                }
                handle.set_label_status(index, Label::SecretRefresh, Err(error.clone()));
            }
            last_error = error;
            if last_error.is_some() || directory.state().is_signal_pending {
                sleep(interval.min(MAX_RETRY_DELAY)).await;
            }
        }
    }
}

fn files_of(spec: &TaskSpec, index: usize) -> Vec<&SecretRef> {
    spec.containers[index].features.secrets.iter().filter(|secret| secret.is_file).collect()
}

/// Returns the names of the files that have changed.
fn write_files(task: &Task, index: usize, values: &Values) -> Result<Vec<String>, FileError> {
    let directory = SecretDirectory::of(&task.spec.arn, index);
    // As for a variable, the last secret of a name wins.
    let files = files_of(&task.spec, index).into_iter().map(|it| (&it.name, &values[&source(it)]));
    let mut changed = std::collections::BTreeMap::from_iter(files);
    changed.retain(|name, value| !directory.is_current(name, value));

    directory.create()?;
    let has_signal = task.spec.containers[index].extensions().secret_signal.is_some();
    let mut state = directory.state();
    state.is_signal_pending |= has_signal && !changed.is_empty();
    // First, so that a crash cannot lose the signal.
    directory.set_state(&state)?;
    changed.iter().try_for_each(|(name, value)| directory.write(name, value))?;
    directory.set_state(&RefreshState { fetched_at: Timestamp::now(), ..state })?;
    Ok(changed.into_keys().cloned().collect())
}

/// Whether `volumesFrom` would give the container the secret files of another.
fn inherits_files(spec: &TaskSpec, index: usize) -> bool {
    let sources = spec.containers[index].volumes_from.iter();
    let mut sources = sources.filter_map(|from| spec.index_of(&from.container));
    sources.any(|other| !files_of(spec, other).is_empty() || inherits_files(spec, other))
}

/// False also for a container that another agent has created, and that has its secrets as variables.
fn has_directory(task: &Task, index: usize) -> bool {
    let directory = SecretDirectory::of(&task.spec.arn, index);
    let mut mounts = task.containers[index].observed.iter().flat_map(|seen| &seen.mounts);
    mounts.any(|mount| Path::new(&mount.source) == directory.path())
}

#[async_trait]
impl Feature for SecretFiles {
    fn capabilities(&self) -> Vec<Capability> {
        [Label::SecretFiles, Label::SecretRefresh, Label::SecretSignal]
            .map(Capability::for_label)
            .into()
    }

    /// Removes the files of tasks that ended under another agent.
    async fn run(&self) {
        let tasks = self.registry.live_tasks();
        for id in directory::task_ids() {
            if tasks.iter().all(|task| task.spec.arn.id() != id)
                && let Err(error) = directory::remove_all_of(&id)
            {
                tracing::warn!("Cannot remove old secret files: {}", error_chain(&error));
            }
        }
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let mounts = &task.spec.containers[index].mounts;
        let has_own_mount = mounts.iter().any(|it| Path::new(&it.path) == Path::new(MOUNT_POINT));
        // An empty directory hides the other container's.
        if !files_of(&task.spec, index).is_empty()
            || (inherits_files(&task.spec, index) && !has_own_mount)
        {
            let directory = SecretDirectory::of(&task.spec.arn, index);
            directory.create()?;
            let options: &[_] = if self.has_selinux { &["ro", "Z"] } else { &["ro"] };
            request.bind(directory.path(), MOUNT_POINT, options);
        }
        Ok(())
    }

    /// The files are written here, since a reboot after the container's creation loses them.
    async fn before_start(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        if !has_directory(task, index) {
            return Ok(());
        }
        let directory = SecretDirectory::of(&task.spec.arn, index);
        directory.create()?;
        let mut seen = task.containers[index].observed.iter();
        let has_label = seen.any(|seen| seen.labels.contains_key(Label::SecretFiles.name()));
        if has_label && files_of(&task.spec, index).is_empty() && directory.is_empty() {
            return Err(SOURCES_LOST.into());
        }
        let interval = task.spec.containers[index].extensions().secret_refresh;
        let is_due = |it| util::deadline(directory.state().fetched_at, it) <= Timestamp::now();
        if !files_of(&task.spec, index).iter().all(|file| directory.has(&file.name)) {
            write_files(task, index, &self.secrets.values_for(&task.spec, index).await?)?;
        } else if interval.is_some_and(is_due) {
            // The container may have exited because its password expired. On failure it keeps the old value.
            let _ = timeout(REFRESH_AT_START_TIMEOUT, self.refresh(task, index)).await;
        }
        Ok(directory.set_state(&RefreshState { is_signal_pending: false, ..directory.state() })?)
    }

    async fn while_running(
        &self,
        task: &Task,
        index: usize,
        handle: &TaskHandle,
    ) -> Result<(), FeatureError> {
        let extensions = task.spec.containers[index].extensions();
        if !extensions.secret_files.is_empty() && !has_directory(task, index) {
            let status = "another agent has created the container, with variables instead";
            handle.set_label_status(index, Label::SecretFiles, Err(status.into()));
        } else if let Some(interval) =
            extensions.secret_refresh.filter(|_| has_directory(task, index))
        {
            self.refresh_periodically(task, index, interval, handle).await;
        }
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        Ok(directory::remove_all_of(task.spec.arn.id())?)
    }
}
