//! One run of the agent. It has its own runtime, which a crash drops along with all its tasks.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};

use super::world::{Coverage, World};
use super::{invariants, scenario};
use crate::domain::config::{self, Cluster, Config};
use crate::domain::identity::Identity;
use crate::domain::task::{AvailableResources, OomKill, Port};
use crate::features::Features;
use crate::health::{Condition, Conditions, CrashTracker, Heartbeats, Metrics};
use crate::services::control_plane::Outbox;
use crate::services::engine::{Engine, EngineParts, Kernel};
use crate::state::store::{RecordsStatus, TaskRecords};
use crate::state::{CredentialStore, EngineCommand, Latch, TaskRegistryWriter};

/// The agent's state, as the simulation sees it.
pub struct Agent {
    pub config: config::Tasks,
    /// `None` while it is down.
    pub process: Option<Process>,
    pub generation: u32,
    /// Decremented on each call that the agent makes, and on each response.
    pub steps_to_crash: Option<u32>,
    /// These two are under `/run`.
    pub credential_store: CredentialStore,
    pub crash_counts: BTreeMap<String, u32>,
}

pub struct Process {
    pub conditions: Conditions,
    pub registry: TaskRegistryWriter,
    pub unreported_changes: watch::Sender<usize>,
    pub available_resources: watch::Sender<Option<AvailableResources>>,
    pub commands: mpsc::UnboundedSender<EngineCommand>,
    /// The id of the task that it is working for.
    suspect: Arc<Mutex<String>>,
}

impl Process {
    pub fn set_bus_stalled(&self, is_stalled: bool) {
        let condition = self.conditions.handle(Condition::SystemBusUnreachable);
        if is_stalled {
            condition.set("D-Bus is stalled")
        } else {
            condition.clear()
        };
    }
}

impl Default for Agent {
    fn default() -> Self {
        Self {
            config: Config::default().tasks,
            process: None,
            generation: 0,
            steps_to_crash: None,
            credential_store: CredentialStore::default(),
            crash_counts: BTreeMap::new(),
        }
    }
}

impl World {
    pub fn crash(&mut self) {
        if self.agent.process.take().is_some() {
            self.trace(format_args!("The agent crashes"));
            self.count(Coverage::Crash);
            self.wakeup.notify_one();
        }
    }

    /// A crash caused by the agent itself, which it should attribute to a task.
    pub fn abort(&mut self) {
        let Some(process) = &self.agent.process else { return };
        let suspect = process.suspect.lock().unwrap().clone();
        *self.agent.crash_counts.entry(suspect.clone()).or_default() += 1;
        invariants::on_abort(self, &suspect);
        self.crash();
    }

    fn survives_a_step(&mut self) -> bool {
        match &mut self.agent.steps_to_crash {
            Some(0) => self.crash(),
            Some(steps) => *steps -= 1,
            None => {}
        }
        self.agent.process.is_some()
    }
}

/// The agent's only access to the world. It fakes Docker, the disk, ECS and the features.
#[derive(Clone)]
pub struct SimBackend {
    world: Arc<Mutex<World>>,
    /// The start of this run, on the runtime's clock and on the world's.
    started_at: (Instant, Duration),
}

pub struct Responder<T>(oneshot::Sender<T>);

impl<T> Responder<T> {
    /// The caller may have crashed or timed out.
    pub fn send(self, answer: T) {
        let _ = self.0.send(answer);
    }
}

impl SimBackend {
    pub fn world(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock().unwrap();
        world.now = self.started_at.1 + self.started_at.0.elapsed();
        world
    }

    /// The agent may crash before the call, during it, or just after receiving the response.
    pub async fn call<T>(&self, serve: impl FnOnce(&mut World, Responder<T>)) -> T {
        let (answer, response) = oneshot::channel();
        {
            let mut world = self.world();
            if world.survives_a_step() {
                serve(&mut world, Responder(answer));
            }
        }
        match response.await {
            Ok(answer) if self.world().survives_a_step() => answer,
            _ => pending().await,
        }
    }
}

impl Kernel for SimBackend {
    fn now(&self) -> Timestamp {
        self.world().timestamp()
    }

    fn booted_at(&self) -> Timestamp {
        self.world().booted_at
    }

    fn is_unused(&self, port: Port) -> bool {
        self.world().user_of(port).is_none()
    }

    fn oom_kills(&self) -> mpsc::UnboundedReceiver<OomKill> {
        mpsc::unbounded_channel().1
    }
}

/// Runs the agent until it crashes and is due to restart, or the scenario is over.
pub fn run_once(world: &Arc<Mutex<World>>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let started_at = (Instant::now(), world.lock().unwrap().now);
        let backend = SimBackend { world: world.clone(), started_at };
        start(&backend).await;
        run_event_loop(&backend).await;
    });
    drop(runtime);

    let mut world = world.lock().unwrap();
    if world.is_over() {
        return;
    }
    // systemd waits 100 ms, but IMDS or a reboot can take much longer.
    let max_ms = if world.should_fail() { 60_000 } else { 500 };
    let back_at = world.now + world.millis(100..max_ms);
    world.run_until(back_at);
}

/// Mirrors the start-up in `daemon`.
async fn start(backend: &SimBackend) {
    let (commands, commands_received) = mpsc::unbounded_channel();
    let (parts, mut contents, new_reports, undelivered) = {
        let mut world = backend.world();
        let suspect = Arc::<Mutex<String>>::default();
        let current = suspect.clone();
        let record_suspect = move |task_id: &str| task_id.clone_into(&mut current.lock().unwrap());
        let process = Process {
            conditions: Conditions::default(),
            registry: TaskRegistryWriter::default(),
            unreported_changes: watch::Sender::default(),
            available_resources: watch::Sender::default(),
            commands,
            suspect,
        };
        process.set_bus_stalled(world.docker.is_bus_stalled);
        let mut contents = world.disk.load();
        contents.tasks.iter().for_each(|task| process.registry.publish(task));
        contents.settled.iter().for_each(|task| process.registry.publish_packed(task));
        world.trace(format_args!("The agent starts, with {} tasks", contents.tasks.len()));
        if world.disk.is_unopened {
            world.count(Coverage::StartedWithoutDisk);
            process
                .conditions
                .handle(Condition::StateNotSaved)
                .set("Running without the state file");
        } else if !contents.unsaved.is_empty() {
            world.count(Coverage::UnsavedChangesRestored);
        }
        let (crash_counts, config, credential_store) = (
            world.agent.crash_counts.clone(),
            world.agent.config.clone(),
            world.agent.credential_store.clone(),
        );
        let status = RecordsStatus::new(&process.conditions, process.unreported_changes.clone());
        // The records write their copies through `backend`, which needs a process and locks the world.
        world.agent.process = Some(process);
        drop(world);
        let (records, new_reports) =
            TaskRecords::with_backend(Box::new(backend.clone()), &mut contents, status);

        let mut world = backend.world();
        let process = world.agent.process.as_ref().expect("it has just started");
        let (conditions, open) = (&process.conditions, Latch::default());
        open.set();
        let parts = EngineParts {
            config,
            identity: identity(),
            docker: Arc::new(backend.clone()),
            records,
            kernel: Arc::new(backend.clone()),
            features: Arc::new(Features::only(backend.clone())),
            credential_store,
            registry: process.registry.clone(),
            available_resources: process.available_resources.clone(),
            health: conditions.subscribe(),
            docker_unreachable: conditions.handle(Condition::DockerUnreachable),
            tasks_allowed: open.subscribe(),
            firewall_ready: open.subscribe(),
            crash_tracker: CrashTracker::new(crash_counts, record_suspect),
            heartbeats: Heartbeats::new(tokio::time::Instant::now()),
            metrics: Metrics::default().tasks,
        };
        let undelivered = conditions.handle(Condition::ReportsUndelivered);

        world.agent.generation += 1;
        world.plan_next_crash();
        world.connect_to_ecs();
        (parts, contents, new_reports, undelivered)
    };
    tokio::spawn(parts.records.clone().run_writer());
    let outbox = Outbox::with_sink(Box::new(backend.clone()), parts.records.clone(), &undelivered);
    tokio::spawn(outbox.run(new_reports, parts.heartbeats.register("the outbox")));
    let engine = Engine::start(parts, scenario::capacity(), &mut contents).await;
    tokio::spawn(engine.run(commands_received));
}

/// Runs scheduled events until the agent crashes, or the scenario is over.
async fn run_event_loop(backend: &SimBackend) {
    let wakeup = backend.world().wakeup.clone();
    loop {
        let next = {
            let mut world = backend.world();
            world.take_acknowledgements();
            let now = world.now;
            world.run_until(now);
            if world.is_over() || world.agent.process.is_none() {
                return;
            }
            world.next_time().expect("the final check is always scheduled")
        };
        let _ = timeout_at(backend.started_at.0 + (next - backend.started_at.1), wakeup.notified())
            .await;
    }
}

pub fn identity() -> Identity {
    Identity {
        configured_attributes: Default::default(),
        cluster: Cluster::new("blue".to_owned()),
        instance_arn: "instance".into(),
        placement: Default::default(),
        zone: None,
    }
}
