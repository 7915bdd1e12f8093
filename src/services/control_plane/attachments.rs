//! Confirming to ECS that an attached network interface or volume is ready on the host.
//!
//! The device may come before the message or after it, and the agent may restart in between.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use crate::domain::identity::Identity;
use crate::domain::task::{Attached, Attachment, EbsVolume, Mac, Task, TaskArn, VolumeSource};
use crate::domain::util::{Backoff, error_chain};
use crate::features::{FeatureError, Features};
use crate::health::{ConditionHandle, Heartbeat, Outage};
use crate::platform::aws::{AwsError, Ecs};
use crate::platform::net;
use crate::state::TaskRegistry;
use crate::state::store::Store;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10), 1.5);
/// ECS sends a task within seconds after all of its attachments are confirmed.
const TASK_ARRIVAL_TIMEOUT: Duration = Duration::from_mins(10);

/// An attachment to wait for, and a sender that is signalled once it is saved.
pub type ExpectedAttachment = (Attachment, oneshot::Sender<()>);

pub struct Attachments {
    pub ecs: Ecs,
    pub identity: Identity,
    pub features: Arc<Features>,
    pub store: Store,
    pub registry: TaskRegistry,
    pub state_write_failing: ConditionHandle,
}

impl Attachments {
    pub async fn run(
        self,
        saved: Vec<Attachment>,
        mut incoming: mpsc::UnboundedReceiver<ExpectedAttachment>,
        mut heartbeat: Heartbeat,
    ) {
        let this = Arc::new(self);
        let watch = |attachment: Attachment| {
            let known = (attachment.arn.clone(), attachment.expires_at);
            tokio::spawn(this.clone().process(attachment));
            known
        };
        // Until an attachment expires, a repeated message is only acknowledged.
        let mut known: HashMap<_, _> = saved.into_iter().map(watch).collect();
        while let Some((attachment, done)) = heartbeat.during(incoming.recv()).await {
            known.retain(|_, expires_at| Timestamp::now() < *expires_at);
            if !known.contains_key(&attachment.arn) {
                heartbeat
                    .during(this.disk_outage().retry(|| this.store.save_attachment(&attachment)))
                    .await;
                known.extend([watch(attachment)]);
            }
            let _ = done.send(());
        }
    }

    fn disk_outage(&self) -> Outage {
        Outage::local(&self.state_write_failing, "the disk")
    }

    async fn process(self: Arc<Self>, attachment: Attachment) {
        let Attachment { arn, what, task, expires_at } = &attachment;
        let task_id = task.as_ref().map(|task| task.id());
        let mut last_error = "it did not appear".to_owned();
        let confirm = async {
            self.keep_checking(&attachment, &mut last_error).await;
            self.keep_confirming(&attachment, &mut last_error).await
        };
        let time_left = expires_at.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        let outcome = tokio::time::timeout(time_left, confirm).await.ok();
        match &outcome {
            Some(Ok(())) => tracing::info!(task_id, "Confirmed {what}"),
            Some(Err(error)) => {
                tracing::warn!(task_id, "ECS rejected the confirmation of {what}: {error}")
            }
            None => tracing::warn!(task_id, "The attachment of {what} has expired: {last_error}"),
        }
        if let Attached::Volume(volume) = what {
            let task_timeout =
                if matches!(outcome, Some(Ok(()))) { TASK_ARRIVAL_TIMEOUT } else { Duration::ZERO };
            if let Err(error) = self.release_unless_used(volume, task.as_ref(), task_timeout).await
            {
                tracing::warn!(task_id, "Cannot release {what}: {}", error_chain(&*error));
            }
        }
        self.disk_outage().retry(|| self.store.forget_attachment(arn)).await;
    }

    /// This and `keep_confirming` are cancelled on expiry, so each stores its latest error in `last_error`.
    async fn keep_checking(&self, attachment: &Attachment, last_error: &mut String) {
        let task_id = attachment.task.as_ref().map(|task| task.id());
        let mut backoff = BACKOFF;
        while let Err(error) = self.until_ready(attachment).await {
            let cause = error_chain(&*error);
            if cause != *last_error {
                tracing::warn!(task_id, "Cannot confirm {} yet: {cause}", attachment.what);
                *last_error = cause;
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    async fn keep_confirming(
        &self,
        attachment: &Attachment,
        last_error: &mut String,
    ) -> Result<(), AwsError> {
        let mut backoff = BACKOFF;
        loop {
            match self.ecs.confirm(&self.identity.cluster, attachment).await {
                Err(error) if !error.is_invalid() => *last_error = error_chain(&error),
                settled => return settled,
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }

    /// Waits for the task that uses the volume, and unmounts it if none arrives. A late task mounts it again.
    async fn release_unless_used(
        &self,
        volume: &EbsVolume,
        task: Option<&TaskArn>,
        task_timeout: Duration,
    ) -> Result<(), FeatureError> {
        let find = || task.and_then(|arn| self.registry.task(arn));
        let mut changes = self.registry.changes();
        drop(tokio::time::timeout(task_timeout, changes.wait_for(|()| find().is_some())).await);
        let uses_device = |task: &Arc<Task>| {
            let is_this_volume = |source: &VolumeSource| matches!(source, VolumeSource::Ebs(own) if own.id == volume.id);
            task.spec.volumes.values().any(is_this_volume)
        };
        if self.registry.live_tasks().iter().any(uses_device) {
            Ok(())
        } else {
            self.features.release_volume(volume).await
        }
    }

    async fn until_ready(&self, attachment: &Attachment) -> Result<(), FeatureError> {
        match &attachment.what {
            Attached::Interface(mac) if Some(*mac) == self.identity.placement.primary_mac => {
                Err("it did not appear, and its MAC address is that of the primary interface"
                    .into())
            }
            Attached::Interface(mac) => {
                Ok(self.until_present(*mac, attachment.task.as_ref()).await?)
            }
            Attached::Volume(volume) => self.features.attach_volume(volume).await,
        }
    }

    /// An interface that has moved into its task's network namespace is no longer among the host's links.
    async fn until_present(&self, mac: Mac, task: Option<&TaskArn>) -> Result<(), net::NetError> {
        let is_taken = |_: &()| {
            task.and_then(|arn| self.registry.task(arn)).is_some_and(|task| {
                let uses_device = task.spec.eni.as_ref().is_some_and(|eni| eni.mac == mac);
                uses_device && task.bridge_address.is_some() && task.is_live()
            })
        };
        let mut changes = self.registry.changes();
        tokio::select! {
            link = net::until_link(mac) => link.map(drop),
            true = async { changes.wait_for(is_taken).await.is_ok() } => Ok(()),
        }
    }
}
