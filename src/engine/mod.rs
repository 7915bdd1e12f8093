//! Drives tasks: asks `task` what is next, does it, saves it and publishes a snapshot.
//!
//! Each task has a driver of its own, which alone changes it. The engine starts drivers and routes
//! their mail, so one slow task never holds up another.
//!
//! The simulation runs this very code, and a seed must replay. So nothing here depends on chance
//! or on the real time: maps are ordered, every `select!` is biased, and the clock is the [`Kernel`]'s.

mod abandon;
mod attendants;
mod cleanup;
mod driver;
mod images;
mod intake;
mod journal;
mod mail;
mod outside;
mod presence;
mod real;
mod room;
mod steps;
mod strays;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at};

use self::driver::Driver;
use self::mail::{Mail, Mailbox};
use self::presence::{News, Presence};
use self::room::Room;
use crate::config;
use crate::features::Features;
use crate::hub::{Hub, Order, Sentence};
use crate::identity::Identity;
use crate::store::Outgoing;
use crate::task::{self, Assignment, Capacity, Credentials, OomKill, Role, Status, Task, TaskArn};
use crate::vault::Vault;

pub use outside::{Containers, Kernel, Records};
pub use real::Linux;

/// A backstop for events that Docker never sent.
const LOOK_AGAIN: Duration = Duration::from_mins(5);
/// For this long after a task's cleanup, a payload may be from before ECS heard of the stop.
const AFTERMATH: Duration = Duration::from_mins(1);

const ASKED_BY_ECS: &str = "ECS asked for it";
const SHUTTING_DOWN: &str = "The host is shutting down";

/// What the engine is given.
pub struct Parts {
    pub config: config::Tasks,
    pub identity: Identity,
    pub docker: Arc<dyn Containers>,
    pub store: Arc<dyn Records>,
    pub kernel: Arc<dyn Kernel>,
    pub features: Arc<Features>,
    pub vault: Vault,
    pub hub: Hub,
    pub outbox: mpsc::UnboundedSender<Outgoing>,
}

/// What the engine shares with its drivers.
struct Context {
    parts: Parts,
    room: Room,
    presence: Presence,
}

impl std::ops::Deref for Context {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.parts
    }
}

pub struct Engine {
    context: Arc<Context>,
    mailboxes: BTreeMap<TaskArn, Mailbox>,
    drivers: JoinSet<TaskArn>,
    news: mpsc::UnboundedReceiver<News>,
    /// The latest tasks to be cleaned up, which a late payload must not run again.
    cleaned_up: BTreeMap<TaskArn, Instant>,
    is_shutting_down: bool,
}

impl Engine {
    /// Takes over the saved tasks and, if records were lost, those that only Docker remembers.
    pub async fn start(parts: Parts, capacity: Capacity, saved: Vec<Task>, recover: bool) -> Self {
        let (presence, news) = Presence::watch(&parts);
        let room = Room::new(capacity, parts.hub.spare.clone());
        let context = Arc::new(Context { parts, room, presence });
        let mut tasks: Vec<_> = saved.into_iter().map(|task| (task, None)).collect();
        if recover {
            let survivors = || context.docker.survivors(&context.identity.instance_arn);
            for (found, json) in
                task::recover(context.hub.docker_outage().wait_out(survivors).await)
            {
                if tasks.iter().all(|(known, _)| known.spec.arn != found.spec.arn) {
                    tasks.push((found, Some(json)));
                }
            }
        }
        // Those that hold room come first, or a waiting task would be given what they hold.
        tasks.sort_by_key(|(task, _)| !task.admitted);

        let mut engine = Self {
            context,
            mailboxes: BTreeMap::new(),
            drivers: JoinSet::new(),
            news,
            cleaned_up: BTreeMap::new(),
            is_shutting_down: false,
        };
        for (mut task, definition) in tasks {
            task.look_at_all();
            engine.context.vault.expect(&task);
            engine.launch(task, definition);
        }
        engine.context.vault.revoke(|grant| !engine.mailboxes.contains_key(&grant.task));
        if recover {
            engine.finish_recovery().await;
        }
        engine
    }

    async fn finish_recovery(&self) {
        for mailbox in self.mailboxes.values() {
            let (done, saved) = oneshot::channel();
            mailbox.send(Mail::Confirm(done));
            saved.await.unwrap_or_default();
        }
        self.context.hub.disk_outage().wait_out(|| self.context.store.finish_recovery()).await;
    }

    pub async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        let mut pulse = self.context.hub.pulses.enrol("the task engine");
        let mut look_again = interval_at(Instant::now() + LOOK_AGAIN, LOOK_AGAIN);
        let mut oom_kills = self.context.kernel.oom_kills();
        let mut disk = self.context.hub.disk.subscribe();
        tokio::spawn(strays::keep_removing(self.context.clone()));
        loop {
            tokio::select! {
                biased;
                () = pulse.beat() => {}
                Some(Ok(cleaned_up)) = self.drivers.join_next() => self.forget(cleaned_up),
                Some(order) = orders.recv() => self.obey(order),
                // The cause of a death goes ahead of the news of it.
                Some(kill) = oom_kills.recv() => self.tell_of(kill),
                Some(news) = self.news.recv() => match news {
                    News::Container(event) => self.send(&event.task, Mail::LookAt(event.container)),
                    News::Returned => self.send_to_all(|| Mail::LookAtAll),
                },
                _ = look_again.tick() => self.send_to_all(|| Mail::LookAtAll),
                Ok(()) = disk.changed() => self.send_to_all(|| Mail::DiskChanged),
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Assign { assignment, done } => self.assign(*assignment, done),
            Order::Stop { task, why } => self.send(&task, Mail::Stop(why)),
            Order::StopAll => {
                self.is_shutting_down = true;
                self.send_to_all(|| Mail::Fail(SHUTTING_DOWN));
            }
            Order::Refresh { task, role, credentials, done }
                if self.mailboxes.contains_key(&task) =>
            {
                self.grant(&task, role, credentials);
                done.send(()).unwrap_or_default();
            }
            Order::Refresh { task, .. } => tracing::warn!(
                task_id = task.id(),
                "Ignored credentials for the unknown task {task}"
            ),
        }
    }

    /// For a task that is known, only its desired status and its credentials count.
    fn assign(&mut self, assignment: Assignment, done: oneshot::Sender<()>) {
        let Assignment { arn, wants_stop, credentials, definition } = assignment;
        if self.cleaned_up.get(&arn).is_some_and(|at| at.elapsed() < AFTERMATH) {
            return done.send(()).unwrap_or_default();
        }
        let is_readable = definition.is_ok();
        if !self.mailboxes.contains_key(&arn) {
            let accept = || intake::accept(&self.context, &arn, definition);
            let (mut task, json) = self.context.hub.blame.during(&arn, accept);
            if self.is_shutting_down {
                task.fail(SHUTTING_DOWN);
            }
            if wants_stop {
                task.stop(ASKED_BY_ECS);
            }
            for (role, credentials) in &credentials {
                task.learn_role(*role, &credentials.id);
            }
            self.launch(task, Some(json));
        }
        for (role, credentials) in credentials {
            self.grant(&arn, role, credentials);
        }
        if wants_stop {
            self.send(&arn, Mail::Stop(ASKED_BY_ECS));
        }
        // A stop needs only the ARN.
        if is_readable || wants_stop {
            self.send(&arn, Mail::Confirm(done));
        }
    }

    fn grant(&self, arn: &TaskArn, role: Role, credentials: Credentials) {
        let has_stopped =
            self.context.hub.board.task(arn).is_some_and(|task| task.status == Status::Stopped);
        if role == Role::Execution || !has_stopped {
            self.send(arn, Mail::Role(role, credentials.id.clone()));
            self.context.vault.put(arn, role, credentials);
        }
    }

    /// A task that is not on disk yet comes with its definition.
    fn launch(&mut self, mut task: Task, mut definition: Option<String>) {
        let (context, arn) = (self.context.clone(), task.spec.arn.clone());
        let sentence = context.hub.blame.sentence(&arn);
        if sentence.is_some() {
            task.fail(Sentence::REASON);
        }
        let (mailbox, mail) = Mailbox::new();
        context.room.enter(&task, &mailbox);
        self.mailboxes.insert(arn.clone(), mailbox.clone());
        let drive = async move {
            if sentence == Some(Sentence::Abandon) && !task.containers.is_empty() {
                let (blank, json) = abandon::run(&context, &task).await;
                (task, definition) = (blank, Some(json));
            }
            Driver::new(context, task, definition, mailbox).run(mail).await
        };
        self.drivers.spawn(self.context.hub.blame.throughout(&arn, drive));
    }

    /// Credentials go only now, since ECS may send them again until the very end.
    fn forget(&mut self, arn: TaskArn) {
        self.mailboxes.remove(&arn);
        self.context.vault.revoke(|grant| grant.task == arn);
        self.cleaned_up.retain(|_, at| at.elapsed() < AFTERMATH);
        self.cleaned_up.insert(arn, Instant::now());
    }

    fn tell_of(&self, kill: OomKill) {
        let tasks = self.context.hub.board.tasks();
        if let Some(task) = tasks.iter().find(|task| task.struck_by(&kill).is_some()) {
            self.send(&task.spec.arn, Mail::OomKill(kill));
        }
    }

    fn send(&self, arn: &TaskArn, mail: Mail) {
        if let Some(mailbox) = self.mailboxes.get(arn) {
            mailbox.send(mail);
        }
    }

    fn send_to_all(&self, mail: impl Fn() -> Mail) {
        self.mailboxes.values().for_each(|mailbox| mailbox.send(mail()));
    }
}
