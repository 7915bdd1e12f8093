//! Keeps self-healing's state across restarts of the agent, and its stage across reboots.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::domain::self_healing::{Healing, HealingStage};
use crate::features::SavedState;
use crate::platform::linux::run_files::RunFile;

const NAME: &str = "self-healing";
/// Read first, because the disk may be what has failed.
const SINCE_BOOT: RunFile = RunFile(NAME);
const DISK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Saved {
    /// The disk may have been copied, or the host registered anew.
    instance_arn: String,
    stage: HealingStage,
}

pub struct HealingStore {
    disk: SavedState<Saved>,
    /// What the disk should have.
    wanted: watch::Sender<Saved>,
}

impl HealingStore {
    pub fn new(data_dir: &Path) -> Self {
        Self { disk: SavedState::new(data_dir, NAME), wanted: watch::Sender::default() }
    }

    /// For when self-healing is off. If it is turned on again, a drain may be somebody else's by then.
    pub async fn forget(self) {
        SINCE_BOOT.remove();
        self.disk.delete().await;
    }

    pub(super) async fn load(&self, instance_arn: &str) -> Healing {
        if let Some((_, healing)) =
            SINCE_BOOT.read::<(String, Healing)>().filter(|(arn, _)| arn == instance_arn)
        {
            return healing;
        }
        let saved = timeout(DISK_TIMEOUT, self.disk.lock()).await.ok();
        let saved = saved.filter(|saved| saved.instance_arn == instance_arn);
        Healing::new(saved.map(|saved| saved.stage.clone()).unwrap_or_default())
    }

    /// Never waits for the disk.
    pub(super) fn save(&self, instance_arn: &str, healing: &Healing) {
        SINCE_BOOT.write(&(instance_arn, healing));
        let saved = Saved { instance_arn: instance_arn.to_owned(), stage: healing.stage.clone() };
        self.wanted.send_if_modified(|wanted| std::mem::replace(wanted, saved.clone()) != saved);
    }

    pub(super) async fn keep_writing_to_disk(&self) {
        let mut wanted = self.wanted.subscribe();
        while wanted.changed().await.is_ok() {
            let mut disk = self.disk.lock().await;
            *disk = wanted.borrow_and_update().clone();
            if disk.save().await.is_err() {
                sleep(DISK_TIMEOUT).await;
                wanted.mark_changed();
            }
        }
    }
}
