//! Manages Docker's disk space: old images are removed periodically, and more when space is low. On a full
//! disk, where Docker would hang, new tasks fail at once. On an unwritable disk they wait.

mod image_gc;
mod image_usage;
mod inventory;
mod probe;
mod requested;
mod space;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use self::probe::{DiskReading, Probe, UnwritableError};
pub use self::requested::RequestedImages;
pub use self::space::Space;

use self::image_gc::ImageGc;
use super::{Feature, FeatureContext, FeatureError};
use crate::domain::config::{Cleanup, PullBehavior};
use crate::domain::task::{ImageUse, Step, Task, TaskSpec};
use crate::domain::util::error_chain;
use crate::health::{Condition, ConditionHandle, HealthReceiver, Outage};
use crate::platform::logging::id;
use crate::platform::timer::next_tick;
use crate::state::TaskRegistry;

const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Cleanup continues until usage is this far below the threshold, so that it does not restart at once.
const HYSTERESIS_PERCENT: u8 = 5;
/// Time for the engine to remove the containers of stopped tasks, which may free enough space.
const CONTAINER_REMOVAL_TIMEOUT: Duration = Duration::from_secs(20);
/// How often cleanup is retried while nothing can be freed.
const RETRY_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub(super) enum DiskError {
    #[error("the disk that holds {} is full ({space})", path.display())]
    Full { path: PathBuf, space: Space },
    #[error(transparent)]
    Unwritable(#[from] UnwritableError),
}

pub struct Disk {
    config: Cleanup,
    has_timer: bool,
    /// Docker's root directory, and containerd's if the images are there.
    docker_disks: Vec<Probe>,
    state_disk: Probe,
    docker_unwritable: Mutex<Outage>,
    state_unwritable: Mutex<Outage>,
    low: ConditionHandle,
    full: ConditionHandle,
    image_gc: ImageGc,
    health: HealthReceiver,
    registry: TaskRegistry,
}

impl Disk {
    pub fn new(host: &FeatureContext, docker_root: PathBuf, image_store: Option<PathBuf>) -> Self {
        let config = host.config.cleanup.clone();
        let unwritable =
            |condition| Outage::local(&host.conditions.handle(condition), "a writable disk").into();
        Self {
            // With `prefer-cached`, images are expected to stay as long as there is space.
            has_timer: config.is_on
                && host.config.tasks.pull_behavior != PullBehavior::PreferCached,
            config,
            docker_disks: [docker_root].into_iter().chain(image_store).map(Probe::new).collect(),
            state_disk: Probe::new(host.config.host.data_dir.clone()),
            docker_unwritable: unwritable(Condition::DockerDiskUnwritable),
            state_unwritable: unwritable(Condition::StateDiskUnwritable),
            low: host.conditions.handle(Condition::DiskLow),
            full: host.conditions.handle(Condition::DiskFull),
            image_gc: ImageGc::new(host),
            health: host.conditions.subscribe(),
            registry: host.registry.clone(),
        }
    }

    pub async fn track_images(&self, images: &[ImageUse]) {
        self.image_gc.track(images).await
    }

    /// Probes the disks and updates the host conditions. Fails if no task can be started.
    pub(super) async fn check(&self) -> Result<(), DiskError> {
        let (docker, state) = tokio::join!(
            join_all(self.docker_disks.iter().map(Probe::read)),
            self.state_disk.read()
        );
        show_unwritable(&self.docker_unwritable, docker.iter().find_map(|it| it.as_ref().err()));
        show_unwritable(&self.state_unwritable, state.as_ref().err());
        if docker.iter().all(Result::is_ok) {
            self.set_low(self.first_low(&docker));
        }

        let (mut full, mut unwritable) = (None, None);
        let disks = self.docker_disks.iter().chain([&self.state_disk]);
        for (disk, reading) in disks.zip(docker.into_iter().chain([state])) {
            match reading {
                Ok(Some(space)) if space.is_full() => _ = full.get_or_insert((disk.path(), space)),
                Ok(_) => {}
                Err(error) => _ = unwritable.get_or_insert(error),
            }
        }
        let full = full.map(|(path, space)| DiskError::Full { path: path.to_owned(), space });
        self.set_full(full.as_ref());
        unwritable.map(DiskError::from).or(full).map_or(Ok(()), Err)
    }

    fn is_low(&self, reading: &DiskReading) -> bool {
        let Ok(Some(space)) = reading else { return false };
        let slack = if self.low.is_active() { HYSTERESIS_PERCENT } else { 0 };
        let threshold = self.config.disk_percent - slack;
        self.config.is_on && (space.used_percent() >= threshold.into() || space.is_full())
    }

    /// The first of Docker's disks that is low on space, given a reading of each.
    fn first_low(&self, readings: &[DiskReading]) -> Option<&Path> {
        Some(self.docker_disks[readings.iter().position(|it| self.is_low(it))?].path())
    }

    fn set_low(&self, path: Option<&Path>) {
        let Some(path) = path else {
            self.low.clear();
            return;
        };
        let text = format!(
            "The disk that holds {} is low on space; removing stopped tasks and unused images",
            path.display()
        );
        if !self.low.is_active() {
            tracing::warn!("{text}");
        }
        self.low.set(text);
    }

    fn set_full(&self, full: Option<&DiskError>) {
        if let Some(error @ DiskError::Full { path, .. }) = full {
            if !self.full.is_active() {
                tracing::error!(message_id = id::DISK_FULL, "New tasks will fail, since {error}");
            }
            self.full
                .set(format!("Refusing tasks: the disk that holds {} is full", path.display()));
        } else if self.full.clear() {
            tracing::info!("The disk is no longer full");
        }
    }

    async fn watch(&self) {
        loop {
            let _ = self.check().await;
            next_tick(POLL_INTERVAL).await;
        }
    }

    async fn free_space_when_low(&self) {
        let mut changes = self.registry.changes();
        loop {
            self.health.until(|health| health.has(Condition::DiskLow)).await;
            let are_gone = |_: &()| !self.registry.has_stopped_tasks();
            drop(timeout(CONTAINER_REMOVAL_TIMEOUT, changes.wait_for(are_gone)).await);
            // Removing images frees no space on any other disk.
            let image_disk = self.docker_disks.last().expect("there is Docker's root");
            let has_space = || async { !self.is_low(&image_disk.read().await) };
            if let Err(error) = self.image_gc.remove_until(has_space).await {
                tracing::warn!("Cannot free disk space: {}", error_chain(&error));
            }
            let _ = self.check().await;
            let (began, released) = (Instant::now(), self.image_gc.releases());
            while self.low.is_active()
                && released == self.image_gc.releases()
                && began.elapsed() < RETRY_INTERVAL
            {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    async fn clean_up_periodically(&self) {
        if !self.has_timer {
            return;
        }
        loop {
            sleep(self.config.interval).await;
            if let Err(error) = self.image_gc.cycle().await {
                tracing::warn!("Cannot clean up images: {}", error_chain(&error));
            }
        }
    }
}

fn show_unwritable(outage: &Mutex<Outage>, error: Option<&UnwritableError>) {
    let mut outage = outage.lock().expect("panics abort");
    match error {
        Some(error) => outage.show(&error_chain(error)),
        None => outage.end(),
    }
}

#[async_trait]
impl Feature for Disk {
    async fn run(&self) {
        tokio::join!(self.watch(), self.free_space_when_low(), self.clean_up_periodically());
    }

    /// Nothing is pulled onto a full disk, and no image is looked up while it is being removed.
    fn must_prepare_for(&self, _: &TaskSpec, _: usize, _: Step) -> bool {
        true
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        if !task.has_active_containers() {
            self.check().await?;
            self.image_gc.wait_for_removal().await;
        }
        Ok(())
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        Ok(self.image_gc.record_use(task).await?)
    }
}
