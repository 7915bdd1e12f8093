//! TCS, the websocket over which the agent sends metrics, container health and the instance status.
//!
//! Nothing is queued. While it is disconnected, samples accumulate in their windows.

mod frames;
mod gpus;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use self::frames::InstanceCheck;
use self::gpus::GpuMetrics;
use super::session::{Received, SessionError, SessionOpenError, WsSession};
use crate::domain::config::Telemetry;
use crate::domain::gpu::{GpuReading, GpuReport};
use crate::domain::identity::Identity;
use crate::domain::task::{Status, Task};
use crate::domain::util::{Backoff, version};
use crate::features::Features;
use crate::features::stats::Stats;
use crate::health::{Condition, ConditionHandle, HealthReceiver, Heartbeat, LinkHandle, Outage};
use crate::platform::aws::{Aws, AwsError, Ecs, Socket, WebSocketUrl};
use crate::platform::docker::Docker;
use crate::state::TaskRegistry;

const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1), 2.0);
const PUBLISH_INTERVAL: Duration = Duration::from_secs(20);
/// Features' metrics, and an instance status that has not changed, go with one cycle in this many.
const CYCLES_PER_MINUTE: u32 = 3;

pub struct Tcs {
    pub config: Telemetry,
    pub identity: Identity,
    pub ecs: Ecs,
    pub aws: Aws,
    pub docker: Docker,
    pub features: Arc<Features>,
    pub stats: Stats,
    pub registry: TaskRegistry,
    pub health: HealthReceiver,
    pub gpus: watch::Receiver<GpuReport>,
    pub link: LinkHandle,
    pub disconnected: ConditionHandle,
}

/// State that is kept across connections.
struct Schedule {
    next_cycle: Instant,
    cycles: u32,
    /// The instance's statuses as last sent, each with the time of its last change.
    checks: Vec<(InstanceCheck, Timestamp)>,
    /// The last that were sent. Each is sent once.
    gpu_readings: Arc<Vec<GpuReading>>,
}

impl Tcs {
    pub async fn run(self, mut heartbeat: Heartbeat) {
        // Every wait inside has its own timeout.
        heartbeat.during(self.keep_connected()).await
    }

    async fn keep_connected(&self) {
        let mut outage = Outage::new(&self.disconnected, "the telemetry connection", BACKOFF);
        let mut schedule = Schedule {
            next_cycle: Instant::now(),
            cycles: 0,
            checks: Vec::new(),
            gpu_readings: Arc::default(),
        };
        loop {
            self.health.until(|health| !health.has(Condition::Deregistered)).await;
            let (socket, url) = match self.connect().await {
                Ok(connected) => connected,
                Err(error) => {
                    outage.failed(&error).await;
                    continue;
                }
            };
            outage.end();
            let mut session = WsSession::begin(socket, &self.link);
            let ending = tokio::select! {
                Err(ending) = self.run_session(&mut session, &url, &mut schedule) => ending,
                () = self.health.until(|health| health.has(Condition::Deregistered)) => SessionError::NormalClose,
            };
            session.end(ending, &mut outage).await;
        }
    }

    async fn connect(&self) -> Result<(Socket, WebSocketUrl), SessionOpenError> {
        let Identity { cluster, instance_arn, .. } = &self.identity;
        let endpoint = self.ecs.discover(cluster, instance_arn).await?.telemetry;
        let query = [
            ("agentHash", version::BUILD),
            ("agentVersion", version::COMPATIBLE_WITH),
            ("cluster", cluster.as_str()),
            ("containerInstance", instance_arn),
            ("dockerVersion", &self.docker.daemon().version),
        ];
        let url =
            WebSocketUrl::new(&endpoint.ok_or(AwsError::Incomplete("telemetryEndpoint"))?, &query)?;
        Ok((self.aws.dial(&url).await?, url))
    }

    async fn run_session(
        &self,
        session: &mut WsSession,
        url: &WebSocketUrl,
        schedule: &mut Schedule,
    ) -> Result<Infallible, SessionError> {
        let (mut is_new, mut health) = (true, self.health.clone());
        loop {
            tokio::select! {
                // ECS's heartbeats and acknowledgements need no reply.
                received = session.recv() => if let Received::Frame(frame) = received? {
                    frames::log_error(&frame);
                    session.mark_active();
                },
                () = sleep_until(schedule.next_cycle) => {
                    for message in self.cycle(schedule, std::mem::take(&mut is_new)).await {
                        self.send(session, url, &message).await?;
                    }
                }
                // Sent immediately, so that ECS does not keep placing tasks here until the next cycle.
                () = health.changed() => {
                    if let Some(message) = self.instance_status(&mut schedule.checks, false) {
                        self.send(session, url, &message).await?;
                    }
                }
            }
        }
    }

    async fn send(
        &self,
        session: &mut WsSession,
        url: &WebSocketUrl,
        message: &str,
    ) -> Result<(), SessionError> {
        let frame = self.aws.signed_frame(url, message).await;
        session.send(frame.map_err(SessionError::Unsigned)?).await
    }

    async fn cycle(&self, schedule: &mut Schedule, is_new_connection: bool) -> Vec<String> {
        schedule.next_cycle = Instant::now() + PUBLISH_INTERVAL;
        schedule.cycles += 1;
        let is_full_minute = schedule.cycles.is_multiple_of(CYCLES_PER_MINUTE);
        let status =
            self.instance_status(&mut schedule.checks, is_new_connection || is_full_minute);
        let mut messages = self.metrics(is_full_minute, &mut schedule.gpu_readings).await;
        let tasks = self.registry.live_tasks();
        messages.extend(frames::health(
            &self.identity,
            tasks.iter().filter_map(|task| frames::task_health(task)).collect(),
        ));

        messages.extend(status);
        messages
    }

    /// `None` if it has not changed since `last`, and need not be repeated.
    fn instance_status(
        &self,
        last: &mut Vec<(InstanceCheck, Timestamp)>,
        repeat: bool,
    ) -> Option<String> {
        let runtime = InstanceCheck::runtime(self.health.current().can_run_tasks());
        let gpus = self.gpus.borrow().status().map(InstanceCheck::gpus);
        let dated = |check| {
            last.iter().find(|(it, _)| *it == check).cloned().unwrap_or((check, Timestamp::now()))
        };
        let checks: Vec<_> = [runtime].into_iter().chain(gpus).map(dated).collect();
        let has_changed = std::mem::replace(last, checks) != *last;
        (has_changed || repeat).then(|| frames::instance_status(&self.identity, last))
    }

    async fn metrics(&self, with_features: bool, sent: &mut Arc<Vec<GpuReading>>) -> Vec<String> {
        let readings = self.gpus.borrow().readings.clone();
        let is_due = self.config.metrics && !readings.is_empty() && !Arc::ptr_eq(&readings, sent);
        let count = self.gpus.borrow().count;
        let gpus =
            GpuMetrics { count, readings: if is_due { &readings } else { &[] }, previous: sent };
        let messages = self.metrics_messages(with_features, &gpus).await;
        if is_due && !messages.is_empty() {
            *sent = readings;
        }
        messages
    }

    async fn metrics_messages(&self, with_features: bool, gpus: &GpuMetrics<'_>) -> Vec<String> {
        let is_measured = |task: &Arc<Task>| {
            (self.config.metrics || task.spec.service_connect.is_some())
                && task.containers.iter().any(|container| container.status == Status::Running)
        };
        let tasks: Vec<_> = self.registry.live_tasks().into_iter().filter(is_measured).collect();
        let instance = gpus.of_instance(&tasks);
        if tasks.is_empty() {
            return vec![frames::idle(&self.identity, instance)];
        }
        let entries = tasks.iter().map(async |task| {
            let groups =
                if with_features { self.features.proxy_metrics(task).await } else { Vec::new() };
            let container = |index| {
                let (window, restarts) = self.stats.take_window(task, index)?;
                let mut metrics = frames::container_metrics(task, index, &window, restarts);
                if let Some(payload) = gpus.of_container(&task.spec.containers[index].features.gpus)
                {
                    metrics["generalMetricsPayload"] = payload;
                }
                Some(metrics)
            };
            frames::task_metrics(
                task,
                (0..task.containers.len()).filter_map(container).collect(),
                &self.features.volume_use(task).await,
                &groups,
            )
        });
        frames::metrics(
            &self.identity,
            join_all(entries).await.into_iter().flatten().collect(),
            instance,
        )
    }
}
