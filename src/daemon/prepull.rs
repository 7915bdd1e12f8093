//! Pulls the images of `ECSD_PREPULL_IMAGES`, and retries those that fail for as long as the agent runs.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use crate::domain::util::{Backoff, error_chain};
use crate::features::HostPuller;
use crate::health::{ConditionHandle, Outcomes};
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

pub struct PrePull {
    pub images: Vec<String>,
    pub scope: Scope,
    pub puller: HostPuller,
    pub incomplete: ConditionHandle,
    pub outcomes: Outcomes,
    /// Set once each image has had one attempt.
    pub was_tried: Latch,
}

impl PrePull {
    pub async fn run(mut self) {
        let mut backoff = RETRY_BACKOFF;
        self.incomplete.set("Pre-pulling images");
        loop {
            let pulls =
                stream::iter(std::mem::take(&mut self.images)).map(|image| self.pull(image));
            let results: Vec<_> = pulls.buffered(CONCURRENT_PULLS).collect().await;
            let (failed, errors): (_, Vec<_>) = results.into_iter().filter_map(Result::err).unzip();
            self.images = failed;
            let message = format!("Cannot pre-pull {}", errors.join("; "));
            self.incomplete.show((!errors.is_empty()).then_some(message));
            self.was_tried.set();
            if self.images.is_empty() {
                return;
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// The error has the image, and a message that names it.
    async fn pull(&self, image: String) -> Result<(), (String, String)> {
        let only_if_missing = self.scope == Scope::Missing || self.was_tried.is_set();
        if only_if_missing && self.puller.has(&image).await {
            return Ok(());
        }
        if let Err(error) = self.puller.pull(&image).await {
            self.outcomes.count("failed");
            let message = format!("{image}: {}", error_chain(&error));
            return Err((image, message));
        }
        tracing::info!("Pre-pulled {image}");
        self.outcomes.count("succeeded");
        Ok(())
    }
}
