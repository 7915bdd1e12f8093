//! Restores a task's state, and what the Go agent had reported to ECS.

use jiff::Timestamp;

use super::records::{self, GoStatus, NamedError};
use crate::domain::task::{
    AgentStatus, Binding, Container, CredentialsId, EndpointId, Failure, Observation, Port,
    Protocol, Status, StopCode, Task, TaskSpec,
};

pub fn of(
    spec: TaskSpec,
    record: &records::Task,
    containers: &[records::Container],
    now: Timestamp,
) -> Task {
    let mut task = Task::new(spec);
    task.add_event(format!(
        "Taken over from the Go agent: {}:{}",
        task.spec.family, task.spec.revision
    ));
    task.reported = record.sent_status.into();
    task.status = task.reported.max(record.known_status.into());
    let changed_at = record.known_time.get().unwrap_or(now);
    for (spec, container) in task.spec.containers.iter().zip(&mut task.containers) {
        if let Some(record) = containers.iter().find(|record| record.name == spec.name) {
            restore(container, record, changed_at);
        }
        // The Go agent saves a task before its containers, and reported their statuses with the task's.
        if task.reported >= Status::Running {
            container.reported = container.reported.max(task.reported);
        }
        if task.status == Status::Stopped {
            container.status = Status::Stopped;
        }
    }

    let has_ended = |container: &Container| container.status == Status::Stopped;
    task.stopping = record.is_stopping()
        || task.each_container().any(|(spec, container)| spec.essential && has_ended(container));
    task.stop_cause = task.stopping.then(|| "the Go agent had begun to stop it".into());
    // A queued task has no resources yet. Any other task may have some, which need cleanup.
    task.admitted = task.stopping
        || containers.iter().any(|it| it.known_status != GoStatus::None || it.was_created());

    // The id in the containers' environment takes precedence over the latest one from ECS.
    let given = containers.iter().find_map(|container| {
        container.variables.credentials_path.strip_prefix("/v2/credentials/")
    });
    let id = |id: &str| (!id.is_empty()).then(|| CredentialsId::new(id));
    task.task_role = id(given.unwrap_or(&record.task_role));
    task.execution_role = id(&record.execution_role);
    task.bridge_address = record.bridge_address.parse().ok().filter(|_| has_network(&task));
    task.pull_started_at = record.pull_started_at.get();
    task.pull_stopped_at = record.pull_stopped_at.get();
    task.execution_stopped_at = record.execution_stopped_at.get();
    task.stopped_at = (task.status == Status::Stopped).then_some(changed_at);

    if let Some(invalid) = task.spec.validate().err().filter(|_| !task.has_active_containers()) {
        task.fail(StopCode::InvalidTask, invalid.stop_reason(&task.spec.arn));
    }
    task
}

/// A network that was not finished is set up again, and gets another address.
fn has_network(task: &Task) -> bool {
    task.containers.iter().any(|container| container.is_provisioned)
}

fn restore(container: &mut Container, record: &records::Container, changed_at: Timestamp) {
    if let Some(name) = &record.docker_name {
        container.docker_name = name.clone();
    }
    if !record.endpoint_id.is_empty() {
        container.endpoint_id = EndpointId::new(&record.endpoint_id);
    }
    container.status = match record.known_status {
        // The Go agent decides after this status whether the cached image is usable; ecsd decides before.
        GoStatus::ManifestPulled => Status::None,
        status => status.into(),
    };
    container.reported = record.sent_status.into();
    container.is_provisioned = record.known_status == GoStatus::ResourcesProvisioned;
    container.image_digest = Some(record.image_digest.clone()).filter(|it| !it.is_empty());
    container.started_at = record.started_at.get();
    container.restarts = record.restart_tracker.restart_count;
    // A container that was restarted keeps the code of its last exit.
    container.exit_code = record.known_exit_code.filter(|_| container.status == Status::Stopped);
    if record.was_created() {
        container.status = container.status.max(Status::Created);
        container.observed = Some(observation(record, changed_at));
    }

    let failure = record.applying_error.as_ref().map(|NamedError { name, error }| {
        Failure(format!("{}: {error}", if name.is_empty() { "UnknownError" } else { name }))
    });
    match (container.status, record.desired_status) {
        (Status::Stopped, _) => container.failure = failure,
        (_, GoStatus::Stopped) if failure.is_some() => container.failure = failure,
        (status, _) if status < Status::Created => container.pull_failure = failure,
        _ => {}
    }

    if let Some(agent) = record.managed_agents.first()
        && matches!(agent.status, GoStatus::Running | GoStatus::Stopped)
    {
        let is_running = agent.status == GoStatus::Running;
        container.agent = Some(AgentStatus { is_running, reason: agent.reason.clone() });
        container.has_unreported_agent_status = agent.status != agent.sent_status;
    }
}

/// Enough for metadata and reports until the first inspect, and to detect that a container is gone.
fn observation(record: &records::Container, changed_at: Timestamp) -> Observation {
    let binding = |on: &records::Binding| {
        Some(Binding {
            port: Port { number: on.container_port, protocol: Protocol::parse(&on.protocol)? },
            host_address: on.bind_ip.clone(),
            host_port: on.host_port,
        })
    };
    let mut bindings: Vec<_> = record.known_port_bindings.iter().filter_map(binding).collect();
    bindings.sort();
    Observation {
        docker_id: record.docker_id.clone(),
        image_id: record.image_id.clone(),
        created_at: record.started_at.get().unwrap_or(changed_at),
        host_ports: bindings.iter().map(|on| Port { number: on.host_port, ..on.port }).collect(),
        bindings,
        ..Observation::default()
    }
}
