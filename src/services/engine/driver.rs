//! The single owner of a task. Each turn it advances the state, plans steps, saves, and only then acts.
//!
//! If the disk cannot save, it still stops containers and reports to ECS. Only new containers wait.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::Instant;

use super::feature_workers::FeatureWorkers;
use super::inbox::{Mailbox, TaskMessage};
use super::{Context, cleanup, journal, steps};
use crate::domain::task::{
    AdmissionResult, Event, EventKind, Outcome, PackedTask, Policy, Report, ReportedStatus, Role,
    Status, Step, StopCode, Task,
};
use crate::features::Preparing;
use crate::health::Condition;
use crate::state::store::{Change, Progress};

/// On cgroup v1, Docker's event comes just before the kill.
const OOM_COUNT_DELAY: Duration = Duration::from_millis(250);

pub enum Exit {
    CleanedUp,
    /// The task has stopped. Until its cleanup, only its snapshot in the registry is needed.
    Idle {
        cleanup_at: Timestamp,
        inbox: mpsc::UnboundedReceiver<TaskMessage>,
    },
}

/// A planned step that the host is not ready for.
struct HeldStep {
    index: usize,
    /// Planning the step recorded a start request that has not been sent to Docker.
    has_recorded_start: bool,
}

enum Done {
    Step(usize, Outcome),
    Preparation {
        result: Result<(), String>,
        took: Duration,
        /// When preparation began.
        had_active_containers: bool,
    },
    OomKillCount(usize, Option<u64>),
    StopHooks,
    Cleanup,
}

enum DriverState {
    Unprepared,
    /// `None` until the first features have finished.
    Preparing(Option<Preparing>),
    Prepared,
    CleaningUp,
}

pub struct Driver {
    context: Arc<Context>,
    policy: Policy,
    task: Task,
    work: JoinSet<Done>,
    /// The latest step begun for each container.
    steps: Vec<Option<(Step, AbortHandle)>>,
    held: Vec<HeldStep>,
    mailbox: Mailbox,
    feature_workers: FeatureWorkers,
    state: DriverState,
    has_begun_stop_hooks: bool,
    /// Held until the first save.
    definition: Option<String>,
    saved: Option<Progress>,
    confirmations: Vec<oneshot::Sender<()>>,
    /// The status last passed to the resource accounting, once the task is stopping.
    released_resources_at: Option<Status>,
    cleanup_wait: Duration,
    /// Set for a task that this process accepted, until it is RUNNING.
    accepted_at: Option<Instant>,
}

impl Driver {
    pub fn new(
        context: Arc<Context>,
        mut task: Task,
        definition: Option<String>,
        mailbox: Mailbox,
    ) -> Self {
        // A task that is loaded or unpacked has lost this flag. Cleanup runs the stop hooks again.
        if !task.is_live() {
            task.finish_stop_hooks();
        }
        Self {
            policy: (&context.config).into(),
            work: JoinSet::new(),
            steps: task.containers.iter().map(|_| None).collect(),
            held: Vec::new(),
            feature_workers: FeatureWorkers::new(mailbox.clone()),
            mailbox,
            state: DriverState::Unprepared,
            has_begun_stop_hooks: false,
            saved: definition.is_none().then(|| Progress::of(&task)),
            accepted_at: (definition.is_some() && !task.admitted).then(Instant::now),
            definition,
            confirmations: Vec::new(),
            released_resources_at: None,
            cleanup_wait: cleanup::delay(&task.spec.arn, &context.config),
            context,
            task,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<TaskMessage>) -> Exit {
        let (records, arn) = (self.context.records.clone(), self.task.spec.arn.clone());
        loop {
            while let Ok(message) = inbox.try_recv() {
                self.handle_message(message);
            }
            let (next, cleanup_at) = self.turn().await;
            if let Some(cleanup_at) = cleanup_at.filter(|_| next.is_none() && self.work.is_empty())
            {
                self.pack();
                return Exit::Idle { cleanup_at, inbox };
            }
            let until_next = self.context.time_until(next.into_iter().chain(cleanup_at).min());
            let awaits_save = !self.held.is_empty() && !records.is_saved(&arn);
            tokio::select! {
                biased;
                Some(done) = self.work.join_next_with_id() => match done {
                    Ok((_, Done::Cleanup)) => return Exit::CleanedUp,
                    Ok((id, Done::Step(index, outcome))) => self.end_step(id, index, outcome),
                    Ok((_, Done::Preparation { result, took, had_active_containers })) => {
                        self.end_preparation(result, took, had_active_containers)
                    }
                    Ok((_, Done::OomKillCount(index, count))) => {
                        self.task.record_oom_kill_count(index, count.unwrap_or(0))
                    }
                    Ok((_, Done::StopHooks)) => self.task.finish_stop_hooks(),
                    Err(_abandoned) => {}
                },
                Some(message) = inbox.recv() => self.handle_message(message),
                () = records.until_saved(&arn), if awaits_save => {}
                () = tokio::time::sleep(until_next) => {}
            }
        }
    }

    fn handle_message(&mut self, message: TaskMessage) {
        match message {
            TaskMessage::Stop(code, why) => self.task.stop(code, why),
            TaskMessage::Fail(code, reason) => self.task.fail(code, reason),
            TaskMessage::Role(role, id, arn) => self.task.record_role(role, &id, &arn),
            TaskMessage::Progress(index, step, progress) => {
                self.task.record_progress(index, step, progress)
            }
            TaskMessage::AdmissionResult(AdmissionResult::Admitted) => {
                (self.task.admitted, self.task.scratch.waiting_for) = (true, None)
            }
            TaskMessage::AdmissionResult(AdmissionResult::Waiting(what)) => self.record_wait(what),
            TaskMessage::AdmissionResult(AdmissionResult::Refused(why)) => self.task.fail(
                StopCode::InsufficientResources,
                format!("InsufficientResourcesError: {why}"),
            ),
            TaskMessage::Feature(update) => self.task.record_feature_update(update),
            TaskMessage::Preparing(features) => {
                if let DriverState::Preparing(pending) = &mut self.state {
                    *pending = Some(features);
                }
            }
            TaskMessage::OomKill(kill) => {
                self.task.record_oom_kill(&kill, self.context.kernel.now())
            }
            TaskMessage::OomEvent { container, has_kernel_log } => {
                self.handle_oom_event(&container, has_kernel_log)
            }
            TaskMessage::Reinspect(container) => self.task.reinspect(&container),
            TaskMessage::ReinspectAll => self.task.reinspect_all(),
            TaskMessage::HostChanged => {}
            TaskMessage::Confirm(done) => self.confirmations.push(done),
        }
    }

    /// Returns the task's next timer deadline, and the time at which its cleanup is due.
    async fn turn(&mut self) -> (Option<Timestamp>, Option<Timestamp>) {
        let now = self.context.kernel.now();
        self.withdraw_held_steps();
        let reports = self.task.advance(self.policy, now);
        let steps = self.plan_steps(now);
        let prepares = self.plan_preparation(now);
        let steps: Vec<_> = steps
            .into_iter()
            .map(|(index, step)| (index, step, self.record_intent(index, step)))
            .collect();
        self.measure_start(&reports);
        let has_new_stopping_status = self.take_stopping_status_change();
        if has_new_stopping_status && self.task.status == Status::Stopped {
            self.revoke_role();
        }

        let events = self.task.take_events();
        for event in &events {
            journal::log(&self.task, event);
            self.context.metrics.count(&self.task, event);
        }
        if !matches!(self.state, DriverState::CleaningUp) {
            self.context.registry.publish(&self.task);
            self.save(reports, events, now).await;
        }
        for done in self.confirmations.drain(..) {
            self.context.records.confirm(&self.task.spec.arn, done);
        }
        // Only after the save. Otherwise a crash could revive this task beside the one that got its resources.
        if has_new_stopping_status {
            self.context.resources.leave(&self.task);
        }

        self.abandon_unwanted_steps();
        for (index, step, has_recorded_start) in steps {
            match self.is_host_ready_for(index, step) {
                true => self.begin(index, step),
                false => self.held.push(HeldStep { index, has_recorded_start }),
            }
        }
        if !self.held.is_empty() {
            self.task.scratch.waiting_for = Some("the host to recover; see `ecsd status`".into());
            self.context.registry.publish(&self.task);
        }
        if prepares {
            self.prepare();
        }
        let may_start =
            matches!(self.state, DriverState::Preparing(Some(_)) | DriverState::Prepared);
        self.feature_workers.follow_start(&self.context, &self.task, may_start);
        self.feature_workers.follow(&self.context, &self.task);
        self.run_stop_hooks_if_due();
        (self.task.next_deadline(now), self.clean_up_if_due(now))
    }

    fn plan_steps(&mut self, now: Timestamp) -> Vec<(usize, Step)> {
        let (features, spec) = (&self.context.features, self.task.spec.clone());
        let is_prepared = |index, step| match &self.state {
            DriverState::Prepared => true,
            DriverState::Preparing(Some(pending)) => {
                features.is_prepared_for(pending, &spec, index, step)
            }
            _ => false,
        };
        self.task.plan(is_prepared, self.policy, now)
    }

    /// A container that is not saved on disk could be started a second time after a power cut.
    fn is_host_ready_for(&self, index: usize, step: Step) -> bool {
        let health = self.context.health.current();
        match step {
            Step::Create | Step::Start if self.task.containers[index].status < Status::Running => {
                self.context.records.is_saved(&self.task.spec.arn) && !health.blocks_new_tasks()
            }
            Step::Pull | Step::Create | Step::Start => !health.blocks_docker(),
            Step::Resolve | Step::Provision | Step::Stop | Step::Inspect => true,
        }
    }

    /// Held steps are planned again in each turn, since the task may have been stopped meanwhile.
    fn withdraw_held_steps(&mut self) {
        for HeldStep { index, has_recorded_start } in self.held.drain(..) {
            self.task.withdraw(index);
            self.task.containers[index].start_asked_of.take_if(|_| has_recorded_start);
            self.task.scratch.waiting_for = None;
        }
    }

    fn handle_oom_event(&mut self, container: &str, has_kernel_log: bool) {
        let Some(index) = self.task.spec.index_of(container) else { return };
        self.task.record_oom_event(index, self.context.kernel.now());
        if !has_kernel_log {
            self.spawn(|context, task| async move {
                tokio::time::sleep(OOM_COUNT_DELAY).await;
                let count = context.docker.oom_kill_count(task.containers[index].docker_ref());
                Done::OomKillCount(index, count.await)
            });
        }
    }

    fn pack(self) {
        let Self { context, task, .. } = self;
        context.records.shorten_definition(&task.spec.arn, || task.spec.short_definition());
        context.registry.publish_packed(&PackedTask::new(task));
    }

    /// Whether preparation is to begin in this turn.
    fn plan_preparation(&mut self, now: Timestamp) -> bool {
        if !matches!(self.state, DriverState::Unprepared)
            || !self.task.wants_to_start_something(self.policy, now)
        {
            return false;
        }
        if !self.context.tasks_allowed.is_set() {
            self.record_wait("user data to finish".into());
        } else {
            self.task.scratch.waiting_for =
                Some("its volumes, secrets and other resources to be prepared".into());
        }
        true
    }

    /// Records what a restarted agent must know about a step, so that it is saved before the Docker call.
    /// Returns whether it recorded a start request.
    fn record_intent(&mut self, index: usize, step: Step) -> bool {
        let Self { context, task, .. } = self;
        match step {
            Step::Create if task.containers[index].host_ports.is_empty() => {
                let ports = context.resources.host_ports(task, index, &*context.kernel);
                task.containers[index].host_ports = ports.unwrap_or_default();
            }
            Step::Start if task.containers[index].start_asked_of.is_none() => {
                task.containers[index].start_asked_of = context.docker.up_since();
                return true;
            }
            _ => {}
        }
        false
    }

    fn measure_start(&mut self, reports: &[Report]) {
        let is_running = reports.iter().any(|report| report.status == ReportedStatus::Running);
        if let Some(accepted_at) = self.accepted_at.take_if(|_| is_running) {
            let seconds = accepted_at.elapsed().as_secs_f64();
            self.context.metrics.start_seconds.observe(seconds);
        }
    }

    fn record_wait(&mut self, what: String) {
        self.task.add_event(format!("Waiting for {what}"));
        self.task.scratch.waiting_for = Some(what);
    }

    /// True once for each status that a stopping task has.
    fn take_stopping_status_change(&mut self) -> bool {
        self.task.stopping
            && self.released_resources_at.replace(self.task.status) != Some(self.task.status)
    }

    fn revoke_role(&self) {
        let arn = &self.task.spec.arn;
        self.context
            .credential_store
            .revoke(|grant| grant.task == *arn && grant.role == Role::Application);
    }

    async fn save(&mut self, reports: Vec<Report>, events: Vec<Event>, at: Timestamp) {
        let progress = Progress::of(&self.task);
        if self.saved.as_ref() == Some(&progress) && events.is_empty() && reports.is_empty() {
            return;
        }
        self.saved = Some(progress.clone());
        let (arn, definition) = (self.task.spec.arn.clone(), self.definition.take());
        let timeline = events.into_iter().map(|event| event.at(at)).collect();
        let (records, change) =
            (&self.context.records, Change { arn, definition, progress, timeline });
        records.put(change, self.task.status, reports);
        records.until_saved_or_lagging(&self.task.spec.arn).await;
    }

    fn abandon_unwanted_steps(&mut self) {
        for (index, slot) in self.steps.iter_mut().enumerate() {
            slot.take_if(|(step, _)| !self.task.is_busy_with(index, *step))
                .inspect(|(_, work)| work.abort());
        }
    }

    fn begin(&mut self, index: usize, step: Step) {
        let mailbox = self.mailbox.clone();
        let work = self.spawn(|context, task| async move {
            Done::Step(index, steps::run(&context, &task, index, step, &mailbox).await)
        });
        self.steps[index] = Some((step, work));
    }

    /// A step may finish just before it is aborted. Its outcome must not be applied to the next step.
    fn end_step(&mut self, id: task::Id, index: usize, outcome: Outcome) {
        if self.steps[index].take_if(|(_, work)| work.id() == id).is_some() {
            self.task.apply(index, outcome, self.policy, self.context.kernel.now());
        }
    }

    fn prepare(&mut self) {
        self.state = DriverState::Preparing(None);
        let (began, mailbox) = (Instant::now(), self.mailbox.clone());
        self.spawn(|context, task| async move {
            let result = steps::prepare(&context, &task, &mailbox).await;
            Done::Preparation {
                result,
                took: began.elapsed(),
                had_active_containers: task.has_active_containers(),
            }
        });
    }

    fn end_preparation(
        &mut self,
        result: Result<(), String>,
        took: Duration,
        had_active_containers: bool,
    ) {
        self.task.scratch.waiting_for = None;
        match result {
            Ok(()) => self.task.add_event_of_kind(EventKind::Detail, "Prepared").took = Some(took),
            // An earlier agent process prepared this task, so a failure to repeat that must not stop it.
            Err(cause) if had_active_containers => self.task.add_event(format!(
                "Preparation failed; continuing with the resources prepared earlier: {cause}"
            )),
            Err(cause) => return self.task.fail(StopCode::ResourceFailed, cause),
        }
        self.state = DriverState::Prepared;
    }

    fn run_stop_hooks_if_due(&mut self) {
        if self.task.needs_stop_hooks() && !std::mem::replace(&mut self.has_begun_stop_hooks, true)
        {
            self.spawn(|context, task| async move {
                context.features.after_containers_stop(&task).await;
                Done::StopHooks
            });
        }
    }

    /// Returns the time for cleanup, if that is still ahead.
    fn clean_up_if_due(&mut self, now: Timestamp) -> Option<Timestamp> {
        let is_disk_low = self.context.health.has(Condition::DiskLow);
        let wait = if is_disk_low { Duration::ZERO } else { self.cleanup_wait };
        let due = self.task.stopped_at.filter(|_| !self.task.is_live())?.checked_add(wait).ok()?;
        if now >= due && self.work.is_empty() && !matches!(self.state, DriverState::CleaningUp) {
            self.state = DriverState::CleaningUp;
            self.spawn(|context, task| async move {
                cleanup::run(&context, &task).await;
                Done::Cleanup
            });
        }
        (now < due && !matches!(self.state, DriverState::CleaningUp)).then_some(due)
    }

    /// `work` gets a copy of the task's current state.
    fn spawn<F>(&mut self, work: impl FnOnce(Arc<Context>, Task) -> F) -> AbortHandle
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let work = work(self.context.clone(), self.task.clone());
        self.work.spawn(self.context.crash_tracker.during_polls(&self.task.spec.arn, work))
    }
}
