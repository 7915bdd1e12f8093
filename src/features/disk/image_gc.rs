//! Removes unused images and untracked containers, but nothing that a task needs.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Mutex;

use super::RequestedImages;
use super::image_usage::{self, Uses};
use super::inventory::{ImageInventory, is_named};
use crate::domain::config::{Cleanup, PullBehavior};
use crate::domain::task::{Container, ContainerKind, ContainerPhase, ImageRef, ImageUse, Task};
use crate::domain::util::error_chain;
use crate::features::FeatureContext;
use crate::features::saved_state::{SavedState, StateGuard};
use crate::platform::docker::{Docker, DockerError, Image, ListedContainer};
use crate::state::TaskRegistry;

pub struct ImageGc {
    config: Cleanup,
    /// How long a stopped container is kept.
    cleanup_wait: Duration,
    prefers_cached: bool,
    docker: Docker,
    registry: TaskRegistry,
    image_usage: SavedState<Uses>,
    requested: RequestedImages,
    /// Held from the last check of the tasks until the removal has finished.
    removing: Mutex<()>,
    releases: AtomicUsize,
}

impl ImageGc {
    pub fn new(host: &FeatureContext) -> Self {
        Self {
            config: host.config.cleanup.clone(),
            cleanup_wait: host.config.tasks.cleanup_wait,
            prefers_cached: host.config.tasks.pull_behavior == PullBehavior::PreferCached,
            docker: host.docker.clone(),
            registry: host.registry.clone(),
            image_usage: host.saved_state(image_usage::STATE_NAME),
            requested: RequestedImages::new(&host.config.host.data_dir),
            removing: Mutex::new(()),
            releases: AtomicUsize::new(0),
        }
    }

    /// Records the task's use of its images, which its containers have protected so far.
    pub async fn record_use(&self, task: &Task) -> Result<(), DockerError> {
        let to = task.stopped_at.unwrap_or_else(Timestamp::now);
        let mut uses = self.image_usage.lock().await;
        let before = uses.clone();
        for (spec, container) in
            task.each_container().filter(|(spec, _)| spec.kind == ContainerKind::Normal)
        {
            let found = match (&container.observed, task.pull_stopped_at) {
                (Some(seen), _) => Some((seen.image_id.clone(), seen.created_at)),
                (None, Some(at)) => {
                    self.pulled_for(container, &spec.image).await?.map(|id| (id, at))
                }
                (None, None) => None,
            };
            let Some((id, from)) = found else { continue };
            let is_new = uses.get(&id).is_none_or(|used| !used.names.contains(&spec.image));
            let used = image_usage::record(&mut uses, id, &spec.image, from, to);
            if container.was_pulled {
                used.unpullable.remove(&spec.image);
            } else if container.pull_failure.is_some() || (is_new && self.prefers_cached) {
                used.unpullable.insert(spec.image.clone());
            }
        }
        if *uses != before {
            save(&uses).await;
            self.releases.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The image id for a container that was never created. Its tag may have moved since the pull.
    async fn pulled_for(
        &self,
        container: &Container,
        image: &str,
    ) -> Result<Option<String>, DockerError> {
        let digest = container.image_digest.as_ref().filter(|_| container.pull_failure.is_none());
        let by_digest =
            digest.map(|digest| format!("{}@{digest}", ImageRef::parse(image).repository));
        match self.docker.image(by_digest.as_deref().unwrap_or(image)).await {
            Err(error) if error.is_outage() => Err(error),
            // The name may not even be valid.
            found => Ok(found.ok().flatten().map(|image| image.id)),
        }
    }

    pub async fn track(&self, images: &[ImageUse]) {
        let mut uses = self.image_usage.lock().await;
        for image in images {
            image_usage::record(&mut uses, image.id.clone(), &image.name, image.first, image.last);
        }
        save(&uses).await;
    }

    /// Changes whenever an image may have become removable.
    pub fn releases(&self) -> usize {
        self.releases.load(Ordering::Relaxed)
    }

    /// Waits for any removal that began before the caller's task was known.
    pub async fn wait_for_removal(&self) {
        drop(self.removing.lock().await);
    }

    pub async fn cycle(&self) -> Result<(), DockerError> {
        if let Some(rule) = self.config.untracked {
            self.remove_untracked_containers(rule.containers_per_cycle).await?;
        }
        let inventory = self.inventory().await?;
        let mut left = self.config.images_per_cycle;
        // Only successes count, or an unremovable image would block the others in every cycle.
        for image in inventory.due(&self.config, Timestamp::now()) {
            left -= usize::from(self.remove(image, &inventory).await);
            if left == 0 {
                break;
            }
        }
        Ok(())
    }

    pub async fn remove_until<F: Future<Output = bool>>(
        &self,
        is_enough: impl Fn() -> F,
    ) -> Result<(), DockerError> {
        let inventory = self.inventory().await?;
        // Under `prefer-cached`, even untracked cleanup keeps an image that was loaded or built locally.
        let has_source =
            |image: &&Image| !self.prefers_cached || image.tags.is_empty() || image.was_pulled;
        let images: Vec<_> =
            inventory.removable(&self.config).into_iter().filter(has_source).collect();
        for image in images {
            if is_enough().await {
                break;
            }
            self.remove(image, &inventory).await;
        }
        Ok(())
    }

    async fn inventory(&self) -> Result<ImageInventory, DockerError> {
        let mut uses = self.image_usage.lock().await;
        // First, since `ecsd pull` adds a name only once Docker has its image.
        let requested = self.requested.names().await;
        let (images, containers) = (self.docker.images().await?, self.docker.containers().await?);
        let known = uses.len();
        uses.retain(|id, _| images.iter().any(|image| image.id == *id));
        if uses.len() < known {
            save(&uses).await;
        }
        for name in requested.iter().filter(|name| !images.iter().any(|it| is_named(it, name))) {
            self.requested.remove(name).await;
        }
        let in_use = containers.into_iter().map(|container| container.image_id).collect();
        Ok(ImageInventory { images, in_use, uses: uses.clone(), requested })
    }

    /// Returns whether the image was removed.
    async fn remove(&self, image: &Image, inventory: &ImageInventory) -> bool {
        let name = image.tags.iter().chain(&image.repo_digests).next().unwrap_or(&image.id);
        let result = self.remove_names(&image.id, inventory).await;
        match &result {
            Ok(true) => tracing::info!("Removed the unused image {name}"),
            Ok(false) => {}
            // Another image is built on it, or a container has just been created from it.
            Err(error) if error.has_status(409) => {
                tracing::debug!("Keeping the image {name}: {error}")
            }
            Err(error) => tracing::warn!("Cannot remove the image {name}: {}", error_chain(error)),
        }
        result.unwrap_or(false)
    }

    /// Removes one name at a time, and never with `force`.
    async fn remove_names(
        &self,
        id: &str,
        inventory: &ImageInventory,
    ) -> Result<bool, DockerError> {
        let _removing = self.removing.lock().await;
        let Some(image) = self.docker.image(id).await? else { return Ok(false) };
        // It may have been tagged since the inventory was taken.
        if !inventory.may_remove(&image, &self.config)
            || self.registry.all_tasks().any(|task| needs(&task, &image))
        {
            return Ok(false);
        }
        let names: Vec<_> =
            image.tags.iter().chain(&image.repo_digests).chain([&image.id]).collect();
        for name in names {
            self.docker.remove_image(name).await?;
        }
        Ok(true)
    }

    async fn remove_untracked_containers(&self, mut left: usize) -> Result<(), DockerError> {
        let listed = self.docker.containers().await?;
        let mut of_tasks = HashSet::new();
        for task in self.registry.all_tasks() {
            of_tasks.extend(task.containers.iter().map(|it| it.docker_ref().to_owned()));
        }
        let belongs_to_task = |listed: &ListedContainer| {
            of_tasks.contains(&listed.id) || of_tasks.contains(&listed.name)
        };
        // Docker lists the newest first.
        for container in listed.iter().rev() {
            if left == 0 || container.is_running || belongs_to_task(container) {
                continue;
            }
            let Some(seen) = self.docker.observe(&container.id).await? else { continue };
            let idle_since = match seen.phase {
                ContainerPhase::Exited { finished_at, .. } => finished_at,
                ContainerPhase::Idle => seen.created_at,
                ContainerPhase::Running { .. } => continue,
            };
            if idle_since.checked_add(self.cleanup_wait).is_ok_and(|due| due <= Timestamp::now()) {
                match self.docker.remove(&container.id).await {
                    Ok(()) => tracing::info!(
                        "Removed the stopped container {}, which belongs to no task",
                        container.name
                    ),
                    Err(error) => tracing::warn!(
                        "Cannot remove the container {}: {}",
                        container.name,
                        error_chain(&error)
                    ),
                }
                left -= 1;
            }
        }
        Ok(())
    }
}

/// This fails on a full disk. The next save then includes these changes.
async fn save(uses: &StateGuard<'_, Uses>) {
    if let Err(error) = uses.save().await {
        tracing::warn!("Cannot save when images were last used: {}", error_chain(&error));
    }
}

/// Until its container is created, a task knows the image only by name, or by the digest being pulled.
fn needs(task: &Task, image: &Image) -> bool {
    task.each_container().any(|(spec, container)| match &container.observed {
        Some(seen) => seen.image_id == image.id,
        None => {
            let has_digest =
                |digest: &String| image.repo_digests.iter().any(|own| own.ends_with(digest));
            task.is_live()
                && (is_named(image, &spec.image) || container.image_digest.iter().any(has_digest))
        }
    })
}
