//! The introspection API on port 51678, which describes the host and its tasks to scripts and monitors.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde::ser::SerializeSeq;
use serde::{Serialize, Serializer};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot, watch};

use super::caller::Caller;
use super::networks::{self, NetworkView};
use super::reply::{self, Reply, query_value};
use super::server::{Answer, Handler, Request};
use super::views::{self, Version};
use crate::domain::config;
use crate::domain::task::{Container, FailureKind, PortMapping, ReportedStatus, Task, TaskArn};
use crate::domain::util::{CachedBody, version};
use crate::health::{ActiveCondition, HealthReceiver};
use crate::platform::net::firewall;
use crate::state::{EarlyRequest, LatchReceiver, TaskRegistry};

const SHORT_DOCKER_ID: usize = 12;
const HOLD_TIMEOUT: Duration = Duration::from_mins(30);

pub struct Introspection {
    registry: TaskRegistry,
    health: HealthReceiver,
    firewall_ready: LatchReceiver,
    is_host_only: bool,
    /// Sends requests that arrive before registration to the boot gate, while it runs.
    early_requests: mpsc::Sender<EarlyRequest>,
    /// The list of all tasks can be megabytes long, so it is cached until the registry changes.
    list: Mutex<(watch::Receiver<()>, CachedBody)>,
}

impl Handler for Introspection {
    /// Scripts take any answer on this port to mean that the host is registered.
    async fn admits(&self, stream: &TcpStream) -> bool {
        let (Ok(client), Ok(server)) = (stream.peer_addr(), stream.local_addr()) else {
            return false;
        };
        // The port opens before the agent has set its rules.
        let is_early = !self.firewall_ready.is_set();
        let is_blocked =
            self.is_host_only && !firewall::introspection_allows(client.ip(), server.ip()).await;
        if is_blocked && (is_early || !firewall::has_drop_rule(client.ip()).await) {
            return false;
        }
        self.firewall_ready.wait().await;
        if !self.registry.is_registered() {
            let (hold, verdict) = oneshot::channel();
            if self.early_requests.try_send(EarlyRequest { client, server, hold }).is_ok()
                && verdict.await.is_ok()
            {
                let _ = tokio::time::timeout(HOLD_TIMEOUT, self.registry.until_registered()).await;
            }
        }
        self.registry.is_registered()
    }

    fn handle(&self, request: &Request, caller: &Caller) -> Answer {
        if let Some(normalized) = reply::with_single_slashes(request.uri()) {
            return reply::redirect(&normalized).into();
        }
        let reply = match request.uri().path() {
            "/v1/metadata" => self.metadata(),
            "/v1/tasks" => self.tasks(request),
            "/healthz" => self.healthz(caller),
            "/license" => reply::text(StatusCode::OK, include_str!("../../../LICENSE")),
            _ => reply::text(
                StatusCode::OK,
                r#"{"AvailableCommands":["/v1/metadata","/v1/tasks","/license"]}"#,
            ),
        };
        reply.into()
    }
}

impl Introspection {
    pub fn new(
        config: config::Firewall,
        registry: TaskRegistry,
        health: HealthReceiver,
        firewall_ready: LatchReceiver,
        early_requests: mpsc::Sender<EarlyRequest>,
    ) -> Self {
        Self {
            is_host_only: config.protect_introspection,
            list: Mutex::new((registry.changes(), CachedBody::default())),
            registry,
            health,
            firewall_ready,
            early_requests,
        }
    }

    /// Messages may name the host's files and roles, so containers and other hosts do not get them.
    fn healthz(&self, caller: &Caller) -> Reply {
        let (health, is_local) =
            (self.health.current(), caller.address.ip().to_canonical().is_loopback());
        let view = |active: &ActiveCondition| {
            let ActiveCondition { condition, message, cause, since } = active;
            json!({"condition": condition, "message": is_local.then_some(message), "cause": cause, "since": since})
        };
        let (healthy, conditions) =
            (health.is_healthy(), Vec::from_iter(health.active().map(view)));
        let status = if healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        reply::json(status, &json!({"healthy": healthy, "conditions": conditions}))
    }

    fn metadata(&self) -> Reply {
        let identity = self.registry.identity();
        let (cluster, arn) = identity
            .as_deref()
            .map(|identity| (identity.cluster.as_str(), &identity.instance_arn))
            .unzip();
        reply::json(
            StatusCode::OK,
            &json!({"Cluster": cluster, "ContainerInstanceArn": arn, "Version": version::banner()}),
        )
    }

    fn all_tasks(&self) -> Reply {
        let (changes, list) = &mut *self.list.lock().expect("panics abort");
        if changes.borrow_and_update().has_changed() {
            *list = CachedBody::default();
        }
        reply::cached_json(list, || BTreeMap::from([("Tasks", TaskList(&self.registry))]))
    }

    fn tasks(&self, request: &Request) -> Reply {
        let query = |name| query_value(request.uri(), name);
        let tasks: Vec<_> = match (query("taskarn"), query("dockerid")) {
            (None, None) => return self.all_tasks(),
            (Some(_), Some(_)) => {
                return reply::json(StatusCode::BAD_REQUEST, &TaskView::default());
            }
            (Some(arn), None) => {
                Vec::from_iter(TaskArn::parse(&arn).ok().and_then(|arn| self.registry.task(&arn)))
            }
            (None, Some(wanted)) => self.registry.tasks_with_container(|id| {
                if wanted.len() <= SHORT_DOCKER_ID { id.starts_with(&wanted) } else { id == wanted }
            }),
        };
        match tasks.as_slice() {
            [task] => reply::json(StatusCode::OK, &TaskView::of(task)),
            [] => reply::json(StatusCode::NOT_FOUND, &TaskView::default()),
            _ => reply::json(StatusCode::BAD_REQUEST, &TaskView::default()),
        }
    }
}

/// Serializes one task at a time, so that the stopped ones are never all unpacked at once.
struct TaskList<'a>(&'a TaskRegistry);

impl Serialize for TaskList<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut list = to.serialize_seq(None)?;
        self.0.all_tasks().try_for_each(|task| list.serialize_element(&TaskView::of(&task)))?;
        list.end()
    }
}

/// The default is the body of every error.
#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct TaskView<'a> {
    arn: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    desired_status: &'a str,
    known_status: &'a str,
    family: &'a str,
    version: &'a str,
    containers: Option<Vec<ContainerView<'a>>>,
}

impl<'a> TaskView<'a> {
    fn of(task: &'a Task) -> Self {
        let listed =
            task.spec.known_to_ecs().filter(|&index| was_sent_to_docker(&task.containers[index]));
        Self {
            arn: task.spec.arn.as_str(),
            desired_status: task.desired().name(),
            known_status: ReportedStatus::from(task.status).name(),
            family: &task.spec.family,
            version: &task.spec.revision,
            containers: Some(listed.map(|index| ContainerView::of(task, index)).collect()),
        }
    }
}

/// Upstream lists a container once it has asked Docker to create it, even if that failed.
fn was_sent_to_docker(container: &Container) -> bool {
    // Without an id, a failure to start is a dependency that was not met in time.
    container.docker_id().is_some()
        || container
            .failure
            .as_ref()
            .is_some_and(|failure| failure.kind() != Some(FailureKind::Start))
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerView<'a> {
    docker_id: &'a str,
    docker_name: &'a str,
    name: &'a str,
    image: &'a str,
    #[serde(rename = "ImageID")]
    image_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ports: Vec<views::Port<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    networks: Option<Vec<NetworkView<'a>>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<views::Volume<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    restart_count: Option<u32>,
}

impl<'a> ContainerView<'a> {
    fn of(task: &'a Task, index: usize) -> Self {
        let (spec, container) = (&task.spec.containers[index], &task.containers[index]);
        let published = views::ports(task, index, Version::V3);
        Self {
            docker_id: container.docker_id().unwrap_or_default(),
            docker_name: &container.docker_name,
            name: &spec.name,
            image: &spec.image,
            image_id: views::image_id(container),
            created_at: container.observed.as_ref().map(|seen| seen.created_at),
            started_at: container.started_at,
            ports: if published.is_empty() { declared_ports(task, index) } else { published },
            networks: task.spec.eni.as_ref().map(|_| networks::of(task, index, Version::V3)),
            volumes: views::volumes(container),
            restart_count: views::restart_count(spec, container),
        }
    }
}

/// In host and awsvpc mode nothing is published, and monitors find the ports here.
fn declared_ports(task: &Task, index: usize) -> Vec<views::Port<'_>> {
    let view = |mapping: &PortMapping| {
        let container_port = *mapping.container_ports().start();
        let host_port = match task.spec.eni {
            Some(_) => Some(container_port),
            None => mapping.fixed_host_port().map(|port| port.number),
        };
        views::Port {
            container_port,
            protocol: mapping.protocol().as_str(),
            host_port,
            host_ip: None,
        }
    };
    let mappings = task.spec.containers[index].ports.iter();
    mappings.filter(|mapping| !matches!(mapping, PortMapping::Range(..))).map(view).collect()
}
