//! `x-ecsd.stop-delay`: keeps a task serving after ECS's stop, until DNS and load balancers have caught up.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::{Capability, Feature, FeatureContext, FeatureError, TaskHandle, wall_clock};
use crate::domain::task::{EventKind, Label, Task};
use crate::domain::util;
use crate::health::{Condition, HealthReceiver, Outcomes};
use crate::platform::aws::Imds;
use crate::platform::docker::Docker;

const NOTICE_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct StopDelay {
    docker: Docker,
    imds: Option<Arc<Imds>>,
    /// Lets only one waiting container at a time poll IMDS.
    polling: Mutex<()>,
    health: HealthReceiver,
    outcomes: Outcomes,
}

impl StopDelay {
    pub fn new(host: &FeatureContext) -> Self {
        Self {
            docker: host.docker.clone(),
            imds: host.imds.cloned(),
            polling: Mutex::default(),
            health: host.conditions.subscribe(),
            outcomes: host.metrics.stop_delays.clone(),
        }
    }

    /// Waits for a reason to end the delay early. `labelled` is the container whose delay it is.
    async fn interruption(&self, task: &Task, labelled: usize) -> String {
        tokio::select! {
            biased;
            () = self.health.until(|it| it.has(Condition::ShuttingDown)) => "the host is shutting down".into(),
            () = self.until_spot_interruption() => "EC2 is interrupting this Spot instance".into(),
            () = self.until_exit(task, labelled) => {
                format!("container {} has exited", task.spec.containers[labelled].name)
            }
        }
    }

    async fn until_spot_interruption(&self) {
        let Some(imds) = &self.imds else { return pending().await };
        let _guard = self.polling.lock().await;
        while imds.spot_interruption().await.is_none() {
            sleep(NOTICE_POLL_INTERVAL).await;
        }
    }

    async fn until_exit(&self, task: &Task, index: usize) {
        while self.docker.until_exit(task.containers[index].docker_ref()).await.is_err() {
            sleep(NOTICE_POLL_INTERVAL).await;
        }
    }
}

#[async_trait]
impl Feature for StopDelay {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::for_label(Label::StopDelay)]
    }

    async fn before_stop(
        &self,
        task: &Task,
        index: usize,
        handle: &TaskHandle,
    ) -> Result<(), FeatureError> {
        let delay = task.stop_by_ecs_began_at().zip(task.stop_delay_of(index));
        let Some((began, (delay, labelled))) = delay else { return Ok(()) };
        let deadline = util::deadline(began, delay);
        if deadline <= Timestamp::now() || task.containers[index].kill_at.is_some() {
            return Ok(());
        }
        let why = format!("{} ends at {deadline:.0}", Label::StopDelay);
        handle.add_event(index, EventKind::Progress, format_args!("keeps running: {why}"));
        handle.explain_wait(index, why);
        tokio::select! {
            () = wall_clock::sleep_until(deadline) => self.outcomes.count("elapsed"),
            why = self.interruption(task, labelled) => {
                let text = format!("had its stop delay cut short: {why}");
                handle.add_event(index, EventKind::Progress, text);
                self.outcomes.count("cut-short");
            }
        }
        Ok(())
    }
}
