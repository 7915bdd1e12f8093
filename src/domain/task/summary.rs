//! A task's summary for operators. It contains no secrets.
//!
//! It is the JSON of `ecsd tasks` and `ecsd explain`, and what the state file keeps of a task after
//! cleanup. So no field is ever renamed or removed, and a new field needs a default.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Container, ContainerPhase, ContainerSpec, Failure, FailureKind, HealthStatus, LogDestination,
    MemoryLimit, Port, PortMapping, Status, StopCode, Task, TaskStage,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskSummary {
    pub id: String,
    pub arn: String,
    pub family: String,
    pub revision: String,
    pub service: Option<String>,
    pub stage: TaskStage,
    /// Its containers have been removed.
    pub cleaned_up: bool,
    pub accepted_at: Option<Timestamp>,
    pub stopped_at: Option<Timestamp>,
    pub waiting_for: Vec<String>,
    pub stop_reason: Option<String>,
    /// `None` until the task is stopping.
    pub stop_code: Option<StopCode>,
    pub task_role: Option<String>,
    pub execution_role: Option<String>,
    pub containers: Vec<ContainerSummary>,
    pub timeline: Vec<TimelineEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ContainerSummary {
    pub name: String,
    pub image: String,
    pub essential: bool,
    /// A pause container, which the agent has added.
    pub internal: bool,
    pub docker_id: Option<String>,
    pub status: String,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub restarts: u32,
    /// The exit code of the run before the latest restart.
    pub last_exit_code: Option<i32>,
    /// When the latest restart was requested.
    pub restarted_at: Option<Timestamp>,
    /// When the agent began to stop it. `None` if it ended by itself.
    pub stop_requested_at: Option<Timestamp>,
    /// Why its restart policy did not restart it.
    pub not_restarted: Option<String>,
    /// When it will be killed, while it has been sent its stop signal.
    pub kill_at: Option<Timestamp>,
    pub image_digest: Option<String>,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub ports: Vec<PortSummary>,
    pub logs: Option<LogDestination>,
    /// `None` until the health check has a result.
    pub healthy: Option<bool>,
    pub last_check: Option<HealthCheck>,
    pub out_of_memory: Option<OutOfMemory>,
    /// Its `x-ecsd.` labels.
    #[serde(default)]
    pub labels: Vec<LabelSummary>,
    /// Why one of those has no effect. A task that another agent has started keeps running.
    pub label_error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LabelSummary {
    pub name: String,
    pub value: String,
    /// Such as a deadline or a measurement, while the task runs.
    pub status: Option<String>,
    pub warning: bool,
}

/// `count` consecutive ports.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PortSummary {
    pub container_port: u16,
    /// `None` in awsvpc mode, and until a dynamic port has been chosen.
    pub host_port: Option<u16>,
    pub count: u16,
    pub protocol: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HealthCheck {
    pub exit_code: i32,
    pub output: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OutOfMemory {
    /// `None` if the kill was not found in the kernel log.
    pub limit: Option<MemoryLimit>,
    pub description: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimelineEntry {
    pub at: Timestamp,
    pub container: Option<String>,
    pub event: String,
    pub took_ms: Option<u32>,
}

impl Task {
    /// Without the timeline, which is in the state file.
    pub fn summary(&self, now: Timestamp) -> TaskSummary {
        TaskSummary {
            id: self.spec.arn.id().into(),
            arn: self.spec.arn.to_string(),
            family: self.spec.family.clone(),
            revision: self.spec.revision.clone(),
            service: self.spec.service_name.clone(),
            stage: self.stage(),
            cleaned_up: false,
            accepted_at: None,
            stopped_at: self.stopped_at,
            waiting_for: self.waits(now),
            stop_reason: self.stop_summary(),
            stop_code: self.stopping.then(|| self.stop_code.unwrap_or(StopCode::Unknown)),
            task_role: self.task_role_arn.clone(),
            execution_role: self.execution_role_arn.clone(),
            containers: self
                .each_container()
                .enumerate()
                .map(|(index, (spec, container))| self.container_summary(index, spec, container))
                .collect(),
            timeline: Vec::new(),
        }
    }

    fn container_summary(
        &self,
        index: usize,
        spec: &ContainerSpec,
        container: &Container,
    ) -> ContainerSummary {
        let is_flagged = container.oom_kills.is_some()
            || container.exited_from_oom()
            || matches!(
                container.phase(),
                Some(ContainerPhase::Exited { out_of_memory: true, .. })
            );
        let description =
            (is_flagged || container.oom_limit.is_some()).then(|| self.oom_limit_of(index));
        ContainerSummary {
            name: spec.name.clone(),
            image: spec.image.clone(),
            essential: spec.essential,
            internal: spec.kind.is_internal(),
            docker_id: container.docker_id().map(str::to_owned),
            status: container.status.name().into(),
            exit_code: container.exit_code,
            reason: container.failure.as_ref().map(ToString::to_string),
            restarts: container.restarts,
            last_exit_code: container.last_exit_code,
            restarted_at: container.restart_asked_at.filter(|_| container.restarts > 0),
            stop_requested_at: container.stop_asked_at,
            not_restarted: self.restart_refusal(index),
            kill_at: container.kill_at.filter(|_| container.status < Status::Stopped),
            image_digest: container.image_digest.clone(),
            addresses: self.addresses_of(index),
            ports: spec.ports.iter().map(|mapping| self.port_summary(index, mapping)).collect(),
            logs: spec.log_destination.clone(),
            // Docker calls every container unhealthy once it has stopped.
            healthy: container.health().map(|health| {
                health.status == HealthStatus::Healthy
                    || health.exit_code == 0
                    || container.observed.as_ref().is_some_and(|seen| seen.exited_healthy)
            }),
            last_check: container.health().map(|health| HealthCheck {
                exit_code: health.exit_code,
                output: health.output.clone(),
            }),
            labels: self.label_summaries(index),
            label_error: spec
                .extensions()
                .error
                .as_ref()
                .filter(|_| !self.stopping)
                .map(ToString::to_string),
            out_of_memory: description
                .map(|description| OutOfMemory { limit: container.oom_limit, description }),
        }
    }

    fn label_summaries(&self, index: usize) -> Vec<LabelSummary> {
        let statuses = &self.containers[index].scratch.label_statuses;
        let labels = self.spec.containers[index].extensions().labels.iter();
        let summaries = labels.map(|(label, value)| {
            let status = statuses.get(label).filter(|_| self.status < Status::Stopped);
            LabelSummary {
                name: label.to_string(),
                value: value.clone(),
                status: status.map(|it| it.text.clone()),
                warning: status.is_some_and(|it| it.is_warning),
            }
        });
        summaries.collect()
    }

    fn stop_summary(&self) -> Option<String> {
        let mut text = self.stop_reason.clone().or(self.stop_cause.clone())?;
        for (spec, container) in self.each_container() {
            if container.failure.as_ref().and_then(Failure::kind) == Some(FailureKind::StopTimeout)
            {
                text += &format!("; container {} was killed at its stop timeout", spec.name);
            }
        }
        Some(text)
    }

    fn addresses_of(&self, index: usize) -> Vec<IpAddr> {
        if let Some(eni) = &self.spec.eni {
            return eni.addresses().map(|network| network.addr()).collect();
        }
        let networks = self.network_observation(index).into_iter().flat_map(|seen| &seen.networks);
        networks.flat_map(|on| [on.ipv4.parse().ok(), on.ipv6.map(IpAddr::V6)]).flatten().collect()
    }

    fn port_summary(&self, index: usize, mapping: &PortMapping) -> PortSummary {
        let (range, seen) = (mapping.container_ports(), self.network_observation(index));
        let first = Port { number: *range.start(), protocol: mapping.protocol() };
        let is_on_host = seen.is_some_and(|seen| seen.networks.iter().any(|on| on.mode == "host"));
        let published = seen.and_then(|seen| seen.bindings.iter().find(|on| on.port == first));
        // One container port may be mapped to several fixed host ports.
        let host_port = (mapping.fixed_host_port().map(|port| port.number))
            .or(published.map(|on| on.host_port))
            .or(is_on_host.then_some(first.number));
        PortSummary {
            container_port: first.number,
            host_port: host_port.filter(|_| self.spec.eni.is_none()),
            count: range.len().try_into().unwrap_or(u16::MAX),
            protocol: first.protocol.as_str().into(),
        }
    }
}

impl ContainerSummary {
    pub fn has_stopped(&self) -> bool {
        self.status == Status::Stopped.name()
    }
}

impl TaskSummary {
    pub fn with_timeline(self, timeline: Vec<TimelineEntry>) -> Self {
        Self { accepted_at: timeline.first().map(|entry| entry.at), timeline, ..self }
    }

    /// Leaves out the pause containers.
    pub fn own_containers(&self) -> impl Iterator<Item = &ContainerSummary> {
        self.containers.iter().filter(|container| !container.internal)
    }
}
