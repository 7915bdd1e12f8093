//! Pulls the images of `ECSD_PREPULL_IMAGES`, and retries those that fail for as long as the agent runs.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::domain::util::{Backoff, error_chain};
use crate::features::HostPuller;
use crate::health::{Condition, ConditionHandle, HealthReceiver, Outcomes};
use crate::state::Latch;

/// Docker downloads three layers at a time, whatever the number of pulls.
const CONCURRENT_PULLS: usize = 3;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(5), Duration::from_mins(30), 2.0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    All,
    /// A restart of the agent must not change the image that a tag names on a host in service.
    Missing,
}

struct PullFailure {
    image: String,
    cause: String,
}

impl PullFailure {
    /// Docker has no code for this, and passes on the kernel's message.
    fn is_out_of_space(&self) -> bool {
        self.cause.contains("no space left on device")
    }
}

pub struct PrePull {
    pub images: Vec<String>,
    pub scope: Scope,
    pub puller: HostPuller,
    pub incomplete: ConditionHandle,
    pub health: HealthReceiver,
    pub outcomes: Outcomes,
    /// Set once each image has had one attempt.
    pub was_tried: Latch,
}

impl PrePull {
    pub async fn run(mut self) {
        let (mut backoff, mut given_up) = (RETRY_BACKOFF, Vec::<PullFailure>::new());
        self.incomplete.set("Pre-pulling images");
        loop {
            let pulls =
                stream::iter(std::mem::take(&mut self.images)).map(|image| self.pull(image));
            let results: Vec<_> = pulls.buffer_unordered(CONCURRENT_PULLS).collect().await;
            // An image that does not fit would fill the disk at each attempt.
            let (too_large, to_retry): (Vec<_>, Vec<_>) =
                results.into_iter().filter_map(Result::err).partition(PullFailure::is_out_of_space);
            given_up.extend(too_large);
            let all = Vec::from_iter(
                given_up.iter().chain(&to_retry).map(|it| format!("{}: {}", it.image, it.cause)),
            );
            self.incomplete
                .show((!all.is_empty()).then(|| format!("Cannot pre-pull {}", all.join("; "))));
            self.images = to_retry.into_iter().map(|it| it.image).collect();
            self.was_tried.set();
            if self.images.is_empty() {
                return;
            }
            sleep(backoff.next_delay()).await;
            self.health
                .until(|it| !it.has(Condition::DiskLow) && !it.has(Condition::DiskFull))
                .await;
        }
    }

    async fn pull(&self, image: String) -> Result<(), PullFailure> {
        let only_if_missing = self.scope == Scope::Missing || self.was_tried.is_set();
        if only_if_missing && self.puller.has(&image).await {
            return Ok(());
        }
        if let Err(error) = self.puller.pull(&image).await {
            self.outcomes.count("failed");
            return Err(PullFailure { image, cause: error_chain(&error) });
        }
        tracing::info!("Pre-pulled {image}");
        self.outcomes.count("succeeded");
        Ok(())
    }
}
