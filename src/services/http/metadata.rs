//! The response bodies of task metadata. Version 2 uses those of version 3, and version 4 adds fields.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::networks::{self, NetworkView};
use super::views::{self, Version};
use crate::domain::identity::Identity;
use crate::domain::task::{
    Container, ContainerPhase, ContainerSpec, HealthStatus, Status, Task, labels,
};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct TaskView<'a> {
    cluster: &'a str,
    #[serde(rename = "TaskARN")]
    task_arn: &'a str,
    family: &'a str,
    revision: &'a str,
    desired_status: &'a str,
    known_status: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    containers: Vec<ContainerView<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Limits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pull_started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pull_stopped_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    execution_stopped_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    availability_zone: Option<&'a str>,
    #[serde(flatten)]
    v4: Option<TaskV4<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct TaskV4<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    launch_type: Option<&'a str>,
    #[serde(rename = "VPCID", skip_serializing_if = "Option::is_none")]
    vpc_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    service_name: Option<&'a str>,
    fault_injection_enabled: bool,
    #[serde(rename = "AvailabilityZoneID", skip_serializing_if = "Option::is_none")]
    zone_id: Option<&'a str>,
}

impl<'a> TaskView<'a> {
    pub fn of(task: &'a Task, identity: &'a Identity, version: Version, show_zone: bool) -> Self {
        let spec = &task.spec;
        let is_listed = |container: &Container| {
            container.observed.is_some()
                || (version == Version::V4 && container.status >= Status::Pulled)
        };
        let mut listed: Vec<_> = (0..task.containers.len())
            .filter(|&index| is_listed(&task.containers[index]))
            .collect();
        // In bridge mode only the pause containers of Service Connect have networks of their own.
        if spec.eni.is_none() {
            listed.sort_by_key(|&index| !spec.holds_a_network(index));
        }
        Self {
            cluster: identity.cluster.as_str(),
            task_arn: spec.arn.as_str(),
            family: &spec.family,
            revision: &spec.revision,
            desired_status: task.desired().name(),
            known_status: task.status.name(),
            containers: listed
                .into_iter()
                .map(|index| ContainerView::of(task, index, version))
                .collect(),
            limits: (spec.vcpus.is_some() || spec.memory_mib.is_some())
                .then(|| Limits { cpu: spec.vcpus.map(plain_number), memory: spec.memory_mib }),
            pull_started_at: task.pull_started_at,
            pull_stopped_at: task.pull_stopped_at,
            execution_stopped_at: task.execution_stopped_at,
            availability_zone: identity.zone.as_deref().filter(|_| show_zone),
            v4: (version == Version::V4).then(|| TaskV4 {
                launch_type: spec.launch_type.as_deref(),
                vpc_id: identity.placement.vpc_id.as_deref(),
                service_name: spec.service_name.as_deref(),
                fault_injection_enabled: spec.has_fault_injection(),
                zone_id: identity.placement.zone_id.as_deref().filter(|_| show_zone),
            }),
        }
    }
}

#[derive(Serialize)]
struct Limits {
    #[serde(rename = "CPU", skip_serializing_if = "Option::is_none")]
    cpu: Option<Value>,
    #[serde(rename = "Memory", skip_serializing_if = "Option::is_none")]
    memory: Option<u64>,
}

/// Go writes 2.0 as `2`, and clients that decode it into an integer depend on that.
fn plain_number(number: f64) -> Value {
    if number.fract() == 0.0 { (number as u64).into() } else { number.into() }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ContainerView<'a> {
    docker_id: &'a str,
    name: &'a str,
    docker_name: &'a str,
    image: &'a str,
    #[serde(rename = "ImageID")]
    image_id: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ports: Vec<views::Port<'a>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    labels: BTreeMap<&'a str, &'a str>,
    desired_status: &'a str,
    known_status: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    limits: Limits,
    #[serde(skip_serializing_if = "Option::is_none")]
    created_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    finished_at: Option<Timestamp>,
    r#type: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    networks: Vec<NetworkView<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    health: Option<Health<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    volumes: Vec<views::Volume<'a>>,
    #[serde(flatten)]
    v4: Option<ContainerV4<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerV4<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    log_driver: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    log_options: Option<Value>,
    #[serde(rename = "ContainerARN", skip_serializing_if = "Option::is_none")]
    arn: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    restart_count: Option<u32>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Health<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    status: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    status_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    #[serde(skip_serializing_if = "str::is_empty")]
    output: &'a str,
}

impl<'a> ContainerView<'a> {
    pub fn of(task: &'a Task, index: usize, version: Version) -> Self {
        let (spec, container) = (&task.spec.containers[index], &task.containers[index]);
        let seen = container.observed.as_ref();
        let (kind, steady) = spec.kind.upstream_names();
        let will_never_start = container.started_at.is_none()
            && (container.failure.is_some() || container.status == Status::Stopped);
        let has_network = seen.is_some() && (task.spec.eni.is_some() || !will_never_start);
        let v4 = (version == Version::V4).then(|| {
            let log = spec.docker.host_config.child("LogConfig");
            ContainerV4 {
                log_driver: log.text("Type").map(Value::from),
                log_options: log
                    .get("Config")
                    .filter(|options| options.as_object().is_some_and(|map| !map.is_empty()))
                    .cloned(),
                arn: spec.arn.as_deref(),
                restart_count: views::restart_count(spec, container),
            }
        });
        Self {
            docker_id: container.docker_id().unwrap_or_default(),
            name: &spec.name,
            docker_name: if seen.is_some() { &container.docker_name } else { "" },
            image: &spec.image,
            image_id: views::image_id(container),
            ports: views::ports(task, index, version),
            labels: labels(spec, container),
            desired_status: if task.stopping || will_never_start {
                Status::Stopped.name()
            } else {
                steady
            },
            known_status: match container.status {
                Status::Running if container.is_provisioned => steady,
                status => status.name(),
            },
            exit_code: container.exit_code,
            limits: Limits {
                cpu: Some(spec.cpu_units.max(2).into()),
                memory: Some(spec.memory_mib.unwrap_or(0)),
            },
            created_at: seen.map(|seen| seen.created_at),
            started_at: container.started_at,
            finished_at: match container.phase() {
                Some(ContainerPhase::Exited { finished_at, .. }) => Some(finished_at),
                _ => seen.and_then(|seen| seen.previous_exit_at),
            },
            r#type: kind,
            networks: if has_network { networks::of(task, index, version) } else { Vec::new() },
            health: spec.has_health_check.then(|| health(container)),
            volumes: views::volumes(container),
            v4,
        }
    }
}

/// The labels that the container was created with, without those that Docker adds from its image.
fn labels<'a>(spec: &ContainerSpec, container: &'a Container) -> BTreeMap<&'a str, &'a str> {
    use labels::{CLUSTER, CONTAINER_NAME, FAMILY, REVISION, TASK_ARN};
    let defined = spec.docker.config.get("Labels");
    let is_own = |name: &str| {
        spec.kind.is_internal()
            || [CLUSTER, CONTAINER_NAME, FAMILY, REVISION, TASK_ARN].contains(&name)
            || defined.is_some_and(|defined| defined.get(name).is_some())
    };
    let all = container.observed.iter().flat_map(|seen| &seen.labels);
    all.filter(|(name, _)| is_own(name)).map(|(name, value)| (&**name, &**value)).collect()
}

fn health(container: &Container) -> Health<'_> {
    let checked = container.health().map(|health| Health {
        status: health.status.name(),
        status_since: Some(health.since),
        exit_code: Some(health.exit_code).filter(|&code| code != 0),
        output: &health.output,
    });
    let (checked, unhealthy) = (checked.unwrap_or_default(), HealthStatus::Unhealthy.name());
    match container.phase() {
        Some(ContainerPhase::Exited { finished_at, .. }) if checked.status != unhealthy => {
            Health { status: unhealthy, status_since: Some(finished_at), ..checked }
        }
        _ => checked,
    }
}
