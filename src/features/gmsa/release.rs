//! Releases the leases of tasks that have stopped.

use tokio::time::sleep;

use super::{Gmsa, RETRY_DELAY};
use crate::domain::util::error_chain;

impl Gmsa {
    /// Returns whether all were released.
    async fn release_unused_leases(&self) -> bool {
        let mut saved = self.leases.lock().await.clone();
        let in_use = self.registry.live_tasks();
        saved.retain(|id, _| in_use.iter().all(|task| task.spec.arn.id() != id));
        let mut are_all_released = true;
        for (task_id, leases) in &saved {
            for id in leases.keys() {
                if let Err(error) = self.fetcher.delete_lease(id).await {
                    tracing::warn!(task_id, "Cannot release the Kerberos lease {id}: {error}");
                    if error.is_outage() {
                        are_all_released = false;
                        continue;
                    }
                }
                let mut saved = self.leases.lock().await;
                saved.entry(task_id.clone()).or_default().remove(id);
                saved.retain(|_, leases| !leases.is_empty());
                if let Err(error) = saved.save().await {
                    tracing::warn!(
                        task_id,
                        "Cannot record the release of a Kerberos lease: {}",
                        error_chain(&error)
                    );
                }
            }
        }
        are_all_released
    }

    pub(super) async fn keep_releasing(&self) {
        let mut changes = self.registry.changes();
        loop {
            if self.release_unused_leases().await {
                // The timeout is for a lease that is added after its task's last change.
                let _ = tokio::time::timeout(RETRY_DELAY, changes.changed()).await;
            } else {
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
