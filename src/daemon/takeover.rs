//! The remaining work on the host after the Go agent's state has been imported.
//!
//! Every step is idempotent, and runs at each start until the takeover has completed.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use backon::Retryable;
use jiff::Timestamp;

use crate::domain::config::DockerHost;
use crate::domain::go_agent::{self, AGENT_CONTAINER};
use crate::domain::task::{ImageUse, Task};
use crate::domain::util::error_chain;
use crate::features::{FeatureError, Features};
use crate::health::{ConditionHandle, Outage};
use crate::platform::docker::{Docker, DockerError, ListedContainer};
use crate::platform::net::firewall::interim;
use crate::platform::systemd::Manager;
use crate::state::store::{Change, Store};
use crate::state::{LatchReceiver, TaskRegistry};

/// The Go agent allows 8 s for its final save.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// Shorter than the watchdog timeout.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// The Go agent's container belongs to no unit, so it may outlive the unit that started it.
pub async fn stop_upstream(host: &DockerHost, systemd: &Manager) {
    let stop = async {
        super::docker::connect(host, systemd).await?.stop(AGENT_CONTAINER, STOP_GRACE_PERIOD).await
    };
    // If this fails, the state file stays locked, and that error is shown to the operator.
    drop(tokio::time::timeout(STOP_TIMEOUT, stop).await);
}

/// The installer serves the tasks until the agent knows their containers.
pub async fn end_interim_redirect(firewall_ready: LatchReceiver) {
    firewall_ready.wait().await;
    let retries = std::iter::repeat_n(Duration::from_secs(1), 5);
    if let Err(error) = interim::remove_redirect.retry(retries).await {
        tracing::warn!("Cannot remove the installer's redirect: {}", error_chain(&error));
    }
}

pub struct Adoption {
    pub docker: Docker,
    pub features: Arc<Features>,
    pub store: Store,
    pub registry: TaskRegistry,
    pub docker_unreachable: ConditionHandle,
    pub state_write_failing: ConditionHandle,
    pub data_dir: PathBuf,
}

impl Adoption {
    fn docker_outage(&self) -> Outage {
        Outage::local(&self.docker_unreachable, "Docker")
    }

    fn disk_outage(&self) -> Outage {
        Outage::local(&self.state_write_failing, "the disk")
    }

    /// The Go agent saves a container only after creating it, so Docker may have some that its state lacks.
    /// Returns all containers on the host.
    pub async fn find_containers(&self, tasks: &mut [Task]) -> Vec<ListedContainer> {
        let listed = self.docker_outage().retry(|| self.docker.containers()).await;
        for task in tasks.iter_mut().filter(|task| task.is_live()) {
            for index in 0..task.containers.len() {
                let Some(name) = container_for(task, index, &listed) else { continue };
                let seen = self.docker_outage().retry(|| self.docker.observe(name)).await;
                if let Some(seen) = seen {
                    task.adopt_container(index, name, seen);
                }
            }
            let (task_id, short_id) = (task.spec.arn.id(), task.spec.arn.short_id());
            match self.features.check(&task.spec).err().filter(|_| task.has_active_containers()) {
                None => tracing::info!(task_id, "Task {short_id}: Taken over"),
                Some(error) => {
                    tracing::warn!(task_id, "Task {short_id}: Taken over, but {error}")
                }
            }
            let change = Arc::new(Change::of(task, Timestamp::now()));
            self.disk_outage().retry(|| self.store.save(change.clone())).await;
        }
        listed
    }

    /// Runs concurrently with the engine, because tasks have no credentials until ECS is reached.
    pub async fn finish(self, listed: Vec<ListedContainer>, images: Vec<ImageUse>) {
        match self.remove_leftovers(&listed, &images).await {
            Ok(()) => self.disk_outage().retry(|| self.store.finish_takeover()).await,
            Err(error) => tracing::warn!(
                "Cannot remove the Go agent's leftovers; will retry at the next start: {}",
                error_chain(&*error)
            ),
        }
    }

    async fn remove_leftovers(
        &self,
        listed: &[ListedContainer],
        images: &[ImageUse],
    ) -> Result<(), FeatureError> {
        self.features.track_images(images).await;
        let is_relay_in_use = self.registry.has_relay_users();
        for container in listed.iter().filter(|it| is_leftover(it, is_relay_in_use)) {
            self.remove(&container.name).await?;
        }
        // These files may hold secrets. ecsd downloads them again, and never writes them to disk.
        let files = self.data_dir.join("envfiles");
        if tokio::fs::try_exists(&files).await? {
            tokio::fs::remove_dir_all(files).await?;
        }
        Ok(())
    }

    async fn remove(&self, name: &str) -> Result<(), DockerError> {
        match self.docker.destroy(name).await {
            // Our relay is removing it too.
            Err(error) if error.has_status(409) => Ok(()),
            result => {
                result.inspect(|()| tracing::info!("Removed the Go agent's container {name}"))
            }
        }
    }
}

/// The name of the recorded container or, if none is recorded, of the container with matching labels.
fn container_for<'a>(task: &Task, index: usize, listed: &'a [ListedContainer]) -> Option<&'a str> {
    let labels = (task.spec.arn.as_str(), task.spec.containers[index].name.as_str());
    let on_record = task.containers[index].docker_id();
    let candidates = listed.iter().filter(|it| {
        (&*it.task_arn, &*it.name_in_task) == labels && on_record.is_none_or(|id| id == it.id)
    });
    candidates.min_by_key(|it| !it.is_running).map(|it| it.name.as_str())
}

/// The Go agent's relay, if in use, stays until ecsd's relay is ready to replace it.
fn is_leftover(container: &ListedContainer, is_relay_in_use: bool) -> bool {
    if go_agent::is_relay(&container.name, &container.name_in_task, &container.task_arn) {
        return !(container.is_running && is_relay_in_use);
    }
    container.name == AGENT_CONTAINER || go_agent::is_own_task(&container.task_arn)
}
