//! Start-up's waits for the boot gate.

use std::pin::pin;

use tokio::sync::watch;

use super::{Fatal, Settings};
use crate::boot::Released;
use crate::config::Config;
use crate::hub::Hub;

pub struct Gate(pub watch::Receiver<Released>);

impl Gate {
    /// The gatekeeper ends only after releasing everything, which meets any condition.
    pub async fn until(&mut self, condition: impl FnMut(&Released) -> bool) -> Released {
        self.0.wait_for(condition).await.map(drop).unwrap_or_default();
        *self.0.borrow()
    }

    /// Joins the cluster of `config` while user data is still running, and returns when that has ended.
    pub async fn join_early(
        &mut self,
        join: impl Future<Output = Result<(), Fatal>>,
        config: &Config,
        hub: &Hub,
    ) -> Result<(), Fatal> {
        let (mut join, mut user_data) = (pin!(join), pin!(self.outlast_user_data(hub)));
        tokio::select! {
            joined = &mut join => {
                joined?;
                user_data.await;
            }
            // Giving up a registration that is under way could leave a second one behind.
            () = &mut user_data => if Settings::current().config == *config {
                join.await?;
            },
        }
        Ok(())
    }

    /// At the end of user data, tasks stay held: the next run may find that they are in the wrong cluster.
    async fn outlast_user_data(&mut self, hub: &Hub) {
        if !self.until(|released| released.tasks).await.everything {
            hub.tasks_are_held.send_replace(false);
            self.until(|released| released.everything).await;
        }
    }
}
