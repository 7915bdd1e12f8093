//! The task engine. It runs the steps that `domain::task` plans, and saves and publishes the results.
//!
//! Each task has its own driver, and only that driver changes it. The engine starts drivers and routes their
//! messages, so one slow task never delays another. A stopped task has no driver until a message arrives for
//! it, or its cleanup is due.
//!
//! The simulation runs this same code, and a seed must replay exactly. So it is deterministic: maps are
//! ordered, every `select!` is biased, and the time comes from the [`Kernel`].

mod abandon;
mod adapters;
mod cleanup;
mod docker_monitor;
mod driver;
mod feature_workers;
mod images;
mod inbox;
mod inspect;
mod intake;
mod journal;
mod launch;
mod orphans;
mod resources;
mod steps;
mod stop;
mod traits;

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, sleep};

use self::docker_monitor::{DockerEvent, DockerMonitor};
use self::driver::{Driver, Exit};
use self::inbox::{Mailbox, TaskMessage};
use self::resources::HostResources;
use crate::domain::config;
use crate::domain::identity::Identity;
use crate::domain::task::{
    self, Assignment, AvailableResources, Capacity, Credentials, OomKill, PackedTask, Role, Status,
    StopCode, Task, TaskArn,
};
use crate::domain::util::deadline;
use crate::features::Features;
use crate::health::{
    Condition, ConditionHandle, CrashAction, CrashTracker, HealthReceiver, Heartbeats, Outage,
    TaskMetrics,
};
use crate::platform::docker::ContainerEvent;
use crate::state::store::{Contents, TaskRecords};
use crate::state::{CredentialStore, EngineCommand, LatchReceiver, TaskRegistryWriter};

pub use adapters::Linux;
pub use traits::{Containers, Kernel};

/// A backstop for events that Docker never sent.
const REINSPECT_INTERVAL: Duration = Duration::from_mins(5);
const REQUESTED_BY_ECS: &str = "ECS requested the stop";
const DRAINED: &str = "Stopped by `ecsd drain` on its container instance";
const SHUTTING_DOWN: &str = "The host is shutting down";

pub struct EngineParts {
    pub config: config::Tasks,
    pub identity: Identity,
    pub docker: Arc<dyn Containers>,
    pub records: TaskRecords,
    pub kernel: Arc<dyn Kernel>,
    pub features: Arc<Features>,
    pub credential_store: CredentialStore,
    pub registry: TaskRegistryWriter,
    pub available_resources: watch::Sender<Option<AvailableResources>>,
    pub health: HealthReceiver,
    pub docker_unreachable: ConditionHandle,
    /// Until user data has ended, it may still mount volumes or restart Docker.
    pub tasks_allowed: LatchReceiver,
    pub firewall_ready: LatchReceiver,
    pub crash_tracker: CrashTracker,
    pub heartbeats: Heartbeats,
    pub metrics: TaskMetrics,
}

/// What the engine shares with its drivers.
struct Context {
    parts: EngineParts,
    resources: HostResources,
    docker_monitor: DockerMonitor,
    /// An image has been pulled under a new name.
    new_image: Notify,
    started_at: Timestamp,
}

impl Context {
    fn docker_outage(&self) -> Outage {
        Outage::local(&self.docker_unreachable, "Docker")
    }

    /// The conditions that a driver's plan depends on.
    fn blocking_conditions(&self) -> (Vec<Condition>, bool) {
        let health = self.health.current();
        (health.impairments(), health.has(Condition::DiskLow))
    }

    fn time_until(&self, time: Option<Timestamp>) -> Duration {
        time.map_or(Duration::MAX, |time| {
            time.duration_since(self.kernel.now()).try_into().unwrap_or_default()
        })
    }
}

impl std::ops::Deref for Context {
    type Target = EngineParts;

    fn deref(&self) -> &EngineParts {
        &self.parts
    }
}

pub struct Engine {
    context: Arc<Context>,
    mailboxes: BTreeMap<TaskArn, Mailbox>,
    drivers: JoinSet<(TaskArn, Exit)>,
    docker_events: mpsc::UnboundedReceiver<DockerEvent>,
    /// Stopped tasks without a driver, each with the time of its cleanup.
    idle: BTreeMap<TaskArn, Timestamp>,
    is_shutting_down: bool,
}

impl Engine {
    /// Takes the saved tasks and resumes them. If records were lost, it adds
    /// the tasks that can be recovered from Docker.
    pub async fn start(parts: EngineParts, capacity: Capacity, saved: &mut Contents) -> Self {
        // Loading may have unpacked settled tasks. Pack them again, so that they get no driver.
        take(&mut saved.tasks).into_iter().for_each(|task| saved.add_task(task));
        let (recover, settled) = (saved.needs_recovery, take(&mut saved.settled));
        let (docker_monitor, docker_events) = DockerMonitor::watch(&parts);
        let resources = HostResources::new(capacity, parts.available_resources.clone());
        let context = Arc::new(Context {
            started_at: parts.kernel.now(),
            parts,
            resources,
            docker_monitor,
            new_image: Notify::new(),
        });
        let mut tasks: Vec<_> =
            take(&mut saved.tasks).into_iter().map(|task| (task, None)).collect();
        if recover {
            let recoverable_containers =
                || context.docker.recoverable_containers(&context.identity.instance_arn);
            for (found, json) in
                task::recover(context.docker_outage().retry(recoverable_containers).await)
            {
                let known = tasks.iter().map(|(task, _)| &task.spec.arn);
                if known.chain(settled.iter().map(PackedTask::arn)).all(|it| *it != found.spec.arn)
                {
                    tasks.push((found, Some(json)));
                }
            }
        }
        // Admitted tasks come first, or a queued task would be given their resources.
        tasks.sort_by_key(|(task, _)| !task.admitted);

        let mut engine = Self {
            context,
            mailboxes: BTreeMap::new(),
            drivers: JoinSet::new(),
            docker_events,
            idle: BTreeMap::new(),
            is_shutting_down: false,
        };
        for (mut task, definition) in tasks {
            task.reinspect_all();
            engine.context.credential_store.expect(&task);
            engine.launch(task, definition);
        }
        for packed in settled {
            let (task, context) = (packed.unpack(), &engine.context);
            context.credential_store.expect(&task);
            context.registry.publish_packed(&packed);
            let wait = cleanup::delay(packed.arn(), &context.config);
            engine
                .idle
                .insert(packed.arn().clone(), deadline(task.stopped_at.unwrap_or_default(), wait));
        }
        engine.context.credential_store.revoke(|grant| !engine.knows(&grant.task));
        if recover {
            engine.finish_recovery();
        }
        engine
    }

    /// Ends recovery mode once all recovered tasks are saved.
    fn finish_recovery(&self) {
        let confirm = |mailbox: &Mailbox| {
            let (done, saved) = oneshot::channel();
            mailbox.send(TaskMessage::Confirm(done));
            saved
        };
        let saves: Vec<_> = self.mailboxes.values().map(confirm).collect();
        let records = self.context.records.clone();
        tokio::spawn(async move {
            futures_util::future::join_all(saves).await;
            records.end_recovery();
        });
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<EngineCommand>) {
        let mut heartbeat = self.context.heartbeats.register("the task engine");
        let mut reinspect_timer =
            interval_at(Instant::now() + REINSPECT_INTERVAL, REINSPECT_INTERVAL);
        let mut oom_kills = self.context.kernel.oom_kills();
        let (mut health, mut blocking) = (self.context.health.clone(), Default::default());
        tokio::spawn(orphans::keep_removing(self.context.clone()));
        tokio::spawn(images::keep_pruning_pull_records(self.context.clone()));
        loop {
            let latest = self.context.blocking_conditions();
            if latest != blocking {
                blocking = latest;
                self.send_to_all(|| TaskMessage::HostChanged);
                self.resume_due_cleanups();
            }
            let next_cleanup = self.context.time_until(self.idle.values().min().copied());
            tokio::select! {
                biased;
                () = heartbeat.beat() => {}
                Some(Ok((arn, exit))) = self.drivers.join_next() => self.end_driver(arn, exit),
                Some(command) = commands.recv() => self.handle_command(command),
                // An OOM kill is handled before Docker's event for the exit that it caused.
                Some(kill) = oom_kills.recv() => self.handle_oom_kill(kill),
                Some(event) = self.docker_events.recv() => match event {
                    DockerEvent::Container(ContainerEvent { task, container, is_oom }) => {
                        let has_kernel_log = !oom_kills.is_closed();
                        self.resume(&task);
                        self.send(&task, match is_oom {
                            true => TaskMessage::OomEvent { container, has_kernel_log },
                            false => TaskMessage::Reinspect(container),
                        });
                    }
                    DockerEvent::Reconnected => self.reinspect_all(),
                },
                _ = reinspect_timer.tick() => self.reinspect_all(),
                () = health.changed() => {}
                () = sleep(next_cleanup) => self.resume_due_cleanups(),
            }
        }
    }

    fn handle_command(&mut self, command: EngineCommand) {
        match command {
            EngineCommand::Assign { assignment, done } => self.assign(*assignment, done),
            EngineCommand::Stop { task, why } => {
                self.send(&task, TaskMessage::Stop(StopCode::StoppedByEcs, why))
            }
            EngineCommand::Drain(task) => {
                self.send(&task, TaskMessage::Fail(StopCode::Drained, DRAINED))
            }
            EngineCommand::StopAll => {
                self.is_shutting_down = true;
                self.send_to_all(|| TaskMessage::Fail(StopCode::HostShutdown, SHUTTING_DOWN));
            }
            EngineCommand::Refresh { task, role, credentials, done } if self.knows(&task) => {
                self.grant(&task, role, credentials);
                let _ = done.send(());
            }
            EngineCommand::Refresh { task, .. } => tracing::warn!(
                task_id = task.id(),
                "Ignored credentials for the unknown task {task}"
            ),
        }
    }

    /// For a known task, only the desired status and the credentials are applied.
    fn assign(&mut self, assignment: Assignment, done: oneshot::Sender<()>) {
        let Assignment { arn, wants_stop, credentials, definition } = assignment;
        if wants_stop {
            self.context.records.repeat_refused_stop(&arn);
        }
        if self.idle.contains_key(&arn) {
            credentials.into_iter().for_each(|(role, it)| self.grant(&arn, role, it));
            return self.context.records.confirm(&arn, done);
        }
        // The payload may have been sent before ECS received the stop report.
        if !self.mailboxes.contains_key(&arn) && self.context.records.is_finished(&arn) {
            let _ = done.send(());
            return;
        }
        let is_readable = definition.is_ok();
        if !self.mailboxes.contains_key(&arn) {
            let accept = || intake::accept(&self.context, &arn, definition);
            let (mut task, json) = self.context.crash_tracker.during(&arn, accept);
            if self.is_shutting_down {
                task.fail(StopCode::HostShutdown, SHUTTING_DOWN);
            }
            if wants_stop {
                task.stop(StopCode::StoppedByEcs, REQUESTED_BY_ECS);
            }
            for (role, credentials) in &credentials {
                task.record_role(*role, &credentials.id, &credentials.role_arn);
            }
            self.launch(task, Some(json));
        }
        for (role, credentials) in credentials {
            self.grant(&arn, role, credentials);
        }
        if wants_stop {
            self.send(&arn, TaskMessage::Stop(StopCode::StoppedByEcs, REQUESTED_BY_ECS));
        }
        // A stop needs only the ARN.
        if is_readable || wants_stop {
            self.send(&arn, TaskMessage::Confirm(done));
        }
    }

    fn grant(&self, arn: &TaskArn, role: Role, credentials: Credentials) {
        let has_stopped =
            self.context.registry.task(arn).is_some_and(|task| task.status == Status::Stopped);
        if role == Role::Execution || !has_stopped {
            self.send(
                arn,
                TaskMessage::Role(role, credentials.id.clone(), credentials.role_arn.clone()),
            );
            self.context.credential_store.put(arn, role, credentials);
        }
    }

    /// `definition` is set for a task that is not saved yet.
    fn launch(&mut self, task: Task, definition: Option<String>) {
        let (mailbox, inbox) = Mailbox::new();
        self.mailboxes.insert(task.spec.arn.clone(), mailbox);
        self.spawn_driver(task, definition, inbox);
    }

    fn spawn_driver(
        &mut self,
        mut task: Task,
        mut definition: Option<String>,
        inbox: mpsc::UnboundedReceiver<TaskMessage>,
    ) {
        let (context, arn) = (self.context.clone(), task.spec.arn.clone());
        let crash_action = context.crash_tracker.crash_action(&arn);
        if crash_action.is_some() {
            task.fail(StopCode::AgentCrashed, CrashAction::REASON);
        }
        let mailbox = self.mailboxes[&arn].clone();
        context.resources.enter(&task, &mailbox);
        let drive = async move {
            if crash_action == Some(CrashAction::Abandon) && !task.containers.is_empty() {
                let (blank, json) = abandon::run(&context, &task).await;
                (task, definition) = (blank, Some(json));
            }
            (
                task.spec.arn.clone(),
                Driver::new(context, task, definition, mailbox).run(inbox).await,
            )
        };
        self.drivers.spawn(self.context.crash_tracker.during_polls(&arn, drive));
    }

    fn end_driver(&mut self, arn: TaskArn, exit: Exit) {
        match (exit, self.context.registry.task(&arn)) {
            (Exit::Idle { inbox, .. }, Some(task)) if !inbox.is_empty() => {
                return self.spawn_driver(Task::clone(&task), None, inbox);
            }
            (Exit::Idle { cleanup_at, .. }, _) => _ = self.idle.insert(arn.clone(), cleanup_at),
            // Credentials are revoked only here, since ECS may resend them until cleanup has finished.
            (Exit::CleanedUp, _) => self.context.credential_store.revoke(|grant| grant.task == arn),
        }
        self.mailboxes.remove(&arn);
    }

    /// Gives an idle task a driver again.
    fn resume(&mut self, arn: &TaskArn) {
        if self.idle.remove(arn).is_some()
            && let Some(task) = self.context.registry.task(arn)
        {
            self.launch(Task::clone(&task), None);
        }
    }

    fn resume_where(&mut self, is_wanted: impl Fn(&TaskArn, Timestamp) -> bool) {
        let wanted = self.idle.iter().filter(|(arn, cleanup_at)| is_wanted(arn, **cleanup_at));
        let wanted: Vec<_> = wanted.map(|(arn, _)| arn.clone()).collect();
        wanted.iter().for_each(|arn| self.resume(arn));
    }

    fn resume_due_cleanups(&mut self) {
        let (now, is_disk_low) =
            (self.context.kernel.now(), self.context.health.has(Condition::DiskLow));
        self.resume_where(|_, cleanup_at| is_disk_low || cleanup_at <= now);
    }

    fn reinspect_all(&mut self) {
        let registry = self.context.registry.clone();
        self.resume_where(|arn, _| {
            registry.task(arn).is_some_and(|it| !it.containers_to_reinspect().is_empty())
        });
        self.send_to_all(|| TaskMessage::ReinspectAll);
    }

    fn handle_oom_kill(&mut self, kill: OomKill) {
        if let Some(task) = self.context.registry.tasks_with_container(|id| kill.was_in(id)).first()
        {
            self.resume(&task.spec.arn);
            self.send(&task.spec.arn, TaskMessage::OomKill(kill));
        }
    }

    fn knows(&self, arn: &TaskArn) -> bool {
        self.mailboxes.contains_key(arn) || self.idle.contains_key(arn)
    }

    fn send(&self, arn: &TaskArn, message: TaskMessage) {
        if let Some(mailbox) = self.mailboxes.get(arn) {
            mailbox.send(message);
        }
    }

    fn send_to_all(&self, message: impl Fn() -> TaskMessage) {
        self.mailboxes.values().for_each(|mailbox| mailbox.send(message()));
    }
}
