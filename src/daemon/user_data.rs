//! Start-up's waits for the boot gate.

use std::pin::pin;

use tokio::sync::watch;

use super::{Fatal, Settings};
use crate::domain::config::Config;
use crate::platform::linux::blocking;
use crate::platform::systemd::notify;
use crate::services::boot_gate::{self, Released, unit_changes};
use crate::state::{Latch, LatchReceiver};

pub struct Gate(pub watch::Receiver<Released>);

pub fn allow_tasks(tasks_allowed: &Latch) {
    boot_gate::record_tasks_allowed();
    tasks_allowed.set();
}

impl Gate {
    pub fn released(&self) -> Released {
        *self.0.borrow()
    }

    /// Returns once the host may register. If user data has changed the unit by then, systemd
    /// restarts the agent instead.
    pub async fn until_registration(&mut self, firewall_ready: LatchReceiver) -> Released {
        if !self.until(|released| released.ready).await.everything {
            unit_changes::record_unit(self.released().registration).await;
            // User data, or the boot itself, is waiting for this.
            if !self.released().registration {
                firewall_ready.wait().await;
                notify::ready();
            }
        }
        let released = self.until(|released| released.registration).await;
        unit_changes::restart_if_changed().await;
        if released.everything {
            unit_changes::forget_unit();
        }
        released
    }

    /// The gatekeeper exits only after releasing everything, which satisfies any condition.
    async fn until(&mut self, condition: impl FnMut(&Released) -> bool) -> Released {
        let _ = self.0.wait_for(condition).await;
        self.released()
    }

    /// Runs `startup` while user data is still running, and returns when user data has finished.
    pub async fn run_during_user_data(
        &mut self,
        startup: impl Future<Output = Result<(), Fatal>>,
        config: &Config,
        tasks_allowed: &Latch,
    ) -> Result<(), Fatal> {
        let (mut startup, mut user_data) =
            (pin!(startup), pin!(self.until_user_data_ends(tasks_allowed)));
        tokio::select! {
            result = &mut startup => {
                result?;
                user_data.await;
            }
            // Cancelling a registration in progress could leave a duplicate container instance.
            () = &mut user_data => if blocking::run(Settings::current).await.config == *config {
                startup.await?;
            },
        }
        Ok(())
    }

    /// Allows tasks only if the gate releases them before user data ends. After that the agent re-executes, and
    /// may join another cluster.
    async fn until_user_data_ends(&mut self, tasks_allowed: &Latch) {
        if !self.until(|released| released.tasks).await.everything {
            allow_tasks(tasks_allowed);
            self.until(|released| released.everything).await;
        }
    }
}
