//! Handlers for the messages from ECS. None of them waits: replies that depend on the engine or the disk are
//! returned as futures, so that heartbeats are never answered late.

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::attach::{self, Owner};
use super::frames::{
    CredentialsRefresh, Envelope, Inbound, Manifest, Outbound, Payload, RoleType, StopVerification,
    TaskStatus,
};
use crate::domain::task::{Assignment, Attachment, Credentials, InvalidArn, Role, TaskArn};
use crate::domain::util::{error_chain, truncate};
use crate::health::CrashTracker;
use crate::services::control_plane::attachments::ExpectedAttachment;
use crate::state::store::Store;
use crate::state::{EngineCommand, TaskRegistry};

pub type Replies = BoxFuture<'static, Vec<Outbound>>;

pub struct Messages {
    commands: mpsc::UnboundedSender<EngineCommand>,
    attachments: mpsc::UnboundedSender<ExpectedAttachment>,
    registry: TaskRegistry,
    crash_tracker: CrashTracker,
    store: Store,
    /// The highest sequence number of any payload or manifest. An older manifest lacks a newer payload's tasks.
    high_water: Option<i64>,
    /// The manifest whose stop candidates ECS has yet to confirm.
    unverified: Option<String>,
}

impl Messages {
    pub fn new(
        commands: mpsc::UnboundedSender<EngineCommand>,
        attachments: mpsc::UnboundedSender<ExpectedAttachment>,
        registry: TaskRegistry,
        crash_tracker: CrashTracker,
        store: Store,
        manifest_timeline: Option<i64>,
    ) -> Self {
        Self {
            commands,
            attachments,
            registry,
            crash_tracker,
            store,
            high_water: manifest_timeline,
            unverified: None,
        }
    }

    pub fn handle(&mut self, message: Inbound) -> Option<Replies> {
        let at_once = |reply| Some(std::future::ready(vec![reply]).boxed());
        match message {
            Inbound::Heartbeat { message_id } => at_once(Outbound::HeartbeatAck { message_id }),
            Inbound::Payload(payload) => Some(self.payload(payload)),
            Inbound::Credentials(refresh) => self.credentials(refresh),
            Inbound::Manifest(manifest) => self.manifest(manifest),
            Inbound::StopVerification(verification) => {
                self.stop_verified(verification);
                None
            }
            Inbound::AttachToTask(message) => {
                self.attach(attach::interfaces(&message, Owner::Task), message.envelope)
            }
            Inbound::AttachToInstance(message) => {
                self.attach(attach::interfaces(&message, Owner::Instance), message.envelope)
            }
            Inbound::AttachVolume(message) => {
                self.attach(attach::volume(&message), message.envelope)
            }
            Inbound::Update(envelope) => at_once(Outbound::Nack {
                envelope,
                reason: "ecsd is updated through its package, not by ECS",
            }),
            Inbound::Other { kind, text } => {
                let text =
                    text.map(|text| format!(": {}", truncate(&text, 500))).unwrap_or_default();
                tracing::warn!("Ignored a message of type {} from ECS{text}", truncate(&kind, 100));
                None
            }
        }
    }

    fn payload(&mut self, Payload { envelope, seq_num, tasks }: Payload) -> Replies {
        self.high_water = self.high_water.max(seq_num);
        let parsed = tasks.into_iter().flatten().map(|task| parse(&self.crash_tracker, task));
        let parsed: Vec<_> = parsed
            .map(|task| {
                task.inspect_err(|error| tracing::warn!("Ignored a task from ECS: {error}")).ok()
            })
            .collect();
        let all_have_arns = parsed.iter().all(Option::is_some);
        let mut assignments: Vec<_> = parsed.into_iter().flatten().collect();
        // Stops go first, because new tasks may be counting on what they free.
        assignments.sort_by_key(|assignment| !assignment.wants_stop);

        let credentials = assignments.iter().flat_map(|assignment| &assignment.credentials);
        let mut acks: Vec<_> = credentials
            .map(|(_, credentials)| credentials_ack(&envelope.message_id, credentials))
            .collect();
        acks.insert(0, Outbound::Ack(envelope));
        let saves: Vec<_> = assignments
            .into_iter()
            .map(|task| self.submit(|done| EngineCommand::Assign { assignment: task.into(), done }))
            .collect();
        async move {
            let all_saved = join_all(saves).await.iter().all(Result::is_ok);
            if all_have_arns && all_saved { acks } else { Vec::new() }
        }
        .boxed()
    }

    fn credentials(&self, refresh: CredentialsRefresh) -> Option<Replies> {
        let (Ok(task), Ok(credentials)) =
            (TaskArn::parse(&refresh.task_arn), Credentials::from_wire(&refresh.role_credentials))
        else {
            tracing::warn!(
                "Ignored malformed credentials for {}",
                truncate(&refresh.task_arn, 200)
            );
            return None;
        };
        let role = match refresh.role_type {
            RoleType::TaskApplication => Role::Application,
            RoleType::TaskExecution => Role::Execution,
        };
        let ack = credentials_ack(&refresh.message_id, &credentials);
        let taken = self.submit(|done| EngineCommand::Refresh { task, role, credentials, done });
        Some(taken.map(|taken| Vec::from_iter(taken.ok().map(|()| ack))).boxed())
    }

    /// The acknowledgement only says that the agent is waiting for the devices. They are confirmed separately.
    fn attach(
        &self,
        attachments: Result<Vec<Attachment>, String>,
        envelope: Envelope,
    ) -> Option<Replies> {
        let warn = |error: &String| {
            tracing::warn!("Ignored a malformed attachment message: {}", truncate(error, 500))
        };
        let expect = |attachment| {
            let (done, saved) = oneshot::channel();
            let _ = self.attachments.send((attachment, done));
            saved
        };
        let saves: Vec<_> = attachments.inspect_err(warn).ok()?.into_iter().map(expect).collect();
        let ack = Outbound::Ack(envelope);
        Some(
            join_all(saves)
                .map(|saves| Vec::from_iter(saves.iter().all(Result::is_ok).then_some(ack)))
                .boxed(),
        )
    }

    /// A manifest stops no task by itself: ECS is asked to verify each task that it omits.
    fn manifest(&mut self, Manifest { envelope, timeline, tasks }: Manifest) -> Option<Replies> {
        if Some(timeline) <= self.high_water {
            tracing::debug!("Ignored the outdated manifest {timeline}");
            return None;
        }
        self.high_water = Some(timeline);
        self.unverified = Some(envelope.message_id.clone());

        let listed =
            tasks.iter().flatten().filter(|task| task.desired_status.as_deref() == Some("RUNNING"));
        let listed: std::collections::HashSet<_> =
            listed.map(|task| task.task_arn.as_str()).collect();
        let left_out = self
            .registry
            .live_tasks()
            .into_iter()
            .filter(|task| !task.stopping && !listed.contains(task.spec.arn.as_str()));
        let stop_candidates: Vec<_> = left_out
            .map(|task| TaskStatus {
                task_arn: task.spec.arn.to_string(),
                task_cluster_arn: Some(envelope.cluster.clone()),
                desired_status: Some("STOPPED".to_owned()),
            })
            .collect();
        let verify = (!stop_candidates.is_empty()).then(|| Outbound::VerifyStop {
            message_id: envelope.message_id.clone(),
            stop_candidates,
        });

        // The stops that this may lead to must not wait for the disk.
        let store = self.store.clone();
        tokio::spawn(async move {
            if let Err(error) = store.save_manifest_timeline(timeline).await {
                tracing::warn!(
                    "Cannot save the task manifest's sequence number: {}",
                    error_chain(&error)
                );
            }
        });
        let replies = [Outbound::Ack(envelope)].into_iter().chain(verify).collect();
        Some(std::future::ready(replies).boxed())
    }

    fn stop_verified(&mut self, StopVerification { message_id, stop_tasks }: StopVerification) {
        if self.unverified.take_if(|manifest| *manifest == message_id).is_none() {
            return tracing::debug!(
                "Ignored a stop verification that is not for the latest manifest"
            );
        }
        for task in
            stop_tasks.iter().flatten().filter_map(|task| TaskArn::parse(&task.task_arn).ok())
        {
            let _ = self
                .commands
                .send(EngineCommand::Stop { task, why: "ECS no longer lists it on this instance" });
        }
    }

    fn submit(
        &self,
        command: impl FnOnce(oneshot::Sender<()>) -> EngineCommand,
    ) -> oneshot::Receiver<()> {
        let (done, outcome) = oneshot::channel();
        let _ = self.commands.send(command(done));
        outcome
    }
}

/// Parsing can crash the agent too, so it is tracked, and skipped for a task that keeps causing crashes.
fn parse(crash_tracker: &CrashTracker, task: Value) -> Result<Assignment, InvalidArn> {
    let arn = Assignment::arn_in(&task)?;
    match crash_tracker.crash_action(&arn) {
        Some(_) => Ok(Assignment::blank(arn)),
        None => crash_tracker.during(&arn, || Assignment::parse(task)),
    }
}

fn credentials_ack(message_id: &str, credentials: &Credentials) -> Outbound {
    Outbound::CredentialsAck {
        message_id: message_id.to_owned(),
        credentials_id: credentials.id.expose().to_owned(),
        expiration: credentials.expiration.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use serde_json::json;

    use super::*;

    #[test]
    fn parsing_is_tracked_and_skipped_for_a_task_that_keeps_crashing() {
        let tracked = Arc::new(Mutex::new(Vec::new()));
        let recorded = tracked.clone();
        let crash_counts = [("guilty".to_owned(), 3), ("suspect".to_owned(), 2)].into();
        let crash_tracker =
            CrashTracker::new(crash_counts, move |id| recorded.lock().unwrap().push(id.to_owned()));
        let family_of = |id: &str| {
            let task = parse(&crash_tracker, json!({"arn": format!("task/{id}"), "family": "web"}));
            task.unwrap().definition.unwrap().spec.family
        };
        assert_eq!([family_of("guilty"), family_of("suspect")], ["", "web"]);
        assert_eq!(*tracked.lock().unwrap(), ["suspect", ""]);
    }
}
