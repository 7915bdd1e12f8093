//! Rebuilds tasks from their containers when the state file is lost.
//!
//! Monitoring tools export labels, so the label holds only an outline of the definition: enough to
//! supervise, stop and clean up, with no variables, commands or options. The credentials and metadata
//! ids are read back from the container's environment.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    ContainerPhase, ContainerSpec, CredentialsId, Definition, EndpointId, Failure, FailureKind,
    Observation, PortMapping, Status, Task, TaskSpec, VolumeSource, labels, mps_requirements,
};

#[derive(Debug, Clone)]
pub struct RecoveredContainer {
    pub docker_name: String,
    pub own_labels: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
    pub seen: Observation,
}

/// Each task that the containers belong to, with the definition to store for it.
pub fn recover(recoverable_containers: Vec<RecoveredContainer>) -> Vec<(Task, String)> {
    let mut tasks = BTreeMap::new();
    for recovered in recoverable_containers {
        let outline = recovered
            .own_labels
            .get(labels::OUTLINE)
            .and_then(|label| serde_json::from_str(label).ok());
        if let Some(Definition { spec, json }) =
            outline.and_then(|outline| Definition::parse(&outline).ok())
        {
            let (task, _) =
                tasks.entry(spec.arn.clone()).or_insert_with(|| (Task::new(spec), json));
            adopt(task, recovered);
        }
    }
    for (task, _) in tasks.values_mut() {
        task.admitted = true;
        task.reported = task.reported.max(Status::Created);
        task.add_event("Recovered from its containers' labels");
        for index in 0..task.containers.len() {
            if task.containers[index].observed.is_none() {
                task.fail_container(
                    index,
                    Failure::new(
                        FailureKind::Create,
                        "the agent's state was lost before the container was created",
                    ),
                );
            }
        }
    }
    tasks.into_values().collect()
}

fn adopt(task: &mut Task, recovered: RecoveredContainer) {
    let Some(index) =
        recovered.seen.labels.get(labels::CONTAINER_NAME).and_then(|name| task.spec.index_of(name))
    else {
        return;
    };
    let id_in = |variable| recovered.variables.get(variable).and_then(|url| url.rsplit('/').next());
    if let Some(id) = id_in("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
        task.task_role = Some(CredentialsId::new(id));
    }
    let container = &mut task.containers[index];
    if let Some(id) = id_in("ECS_CONTAINER_METADATA_URI_V4") {
        container.endpoint_id = EndpointId::new(id);
    }
    container.docker_name = recovered.docker_name;
    container.image_digest =
        recovered.own_labels.get(labels::IMAGE_DIGEST).filter(|digest| !digest.is_empty()).cloned();
    // What was reported to ECS is unknown. Repeating a status is harmless, but going back to RUNNING is not.
    if matches!(recovered.seen.phase, ContainerPhase::Exited { .. }) {
        container.reported = Status::Running;
        if task.spec.containers[index].essential {
            task.reported = Status::Running;
        }
    }
    task.observe(index, recovered.seen);
}

impl Task {
    /// Adopts a container that the Go agent created for this task.
    pub fn adopt_container(&mut self, index: usize, docker_name: &str, seen: Observation) {
        let container = &mut self.containers[index];
        container.docker_name = docker_name.to_owned();
        container.status = container.status.max(Status::Created);
        self.admitted = true;
        self.observe(index, seen);
    }
}

/// A cut-down definition, in ECS's own format. `spec` has yet to be expanded.
pub(super) fn outline(spec: &TaskSpec, whole: &Value) -> String {
    let volume = |(name, source): (_, &VolumeSource)| match source {
        VolumeSource::Scoped(_) => Some(json!({"name": name})),
        VolumeSource::Efs(_) => Some(json!({"name": name, "type": "efs"})),
        _ => None,
    };
    let mut outline = json!({
        "arn": spec.arn.as_str(),
        "family": spec.family,
        "version": spec.revision,
        "cpu": spec.vcpus,
        "memory": spec.memory_mib,
        "pidMode": spec.pid_mode,
        "ipcMode": spec.ipc_mode,
        "elasticNetworkInterfaces": whole["elasticNetworkInterfaces"],
        "attachments": whole["attachments"],
        "associations": whole["associations"],
        "enableFaultInjection": spec.has_fault_injection().then_some(true),
        "inherited": whole["inherited"],
        "launchType": spec.launch_type,
        "serviceName": spec.service_name,
        "containers": spec.containers.iter().map(container_outline).collect::<Vec<_>>(),
        "volumes": spec.volumes.iter().filter_map(volume).collect::<Vec<_>>(),
    });
    super::definition::drop_nulls(&mut outline);
    outline.to_string()
}

fn container_outline(spec: &ContainerSpec) -> Value {
    let port = |mapping: &PortMapping| match mapping {
        PortMapping::Range(range, protocol) => {
            json!({"containerPortRange": format!("{}-{}", range.start(), range.end()), "protocol": protocol.as_str()})
        }
        PortMapping::Fixed { port, .. } | PortMapping::Dynamic(port) => json!({
            "containerPort": port.number,
            "hostPort": mapping.fixed_host_port().map(|host| host.number),
            "protocol": port.protocol.as_str(),
        }),
    };
    let dependencies = spec.dependencies.iter().map(|on| on.to_json());
    json!({
        "name": spec.name,
        "containerArn": spec.arn,
        "image": spec.image,
        "essential": spec.essential,
        "cpu": spec.cpu_units,
        "memory": spec.memory_mib,
        "portMappings": spec.ports.iter().map(port).collect::<Vec<_>>(),
        "dependsOn": dependencies.collect::<Vec<_>>(),
        "stopTimeout": spec.stop_timeout.map(|timeout| timeout.as_secs()),
        "managedAgents": spec.features.exec_agent.map(|_| json!([{"name": "ExecuteCommandAgent"}])),
        "credentialSpecs": spec.features.credential_spec.as_ref().map(|it| [it]),
        "resourceRequirements": spec.features.valid_gpu_share().map(|it| mps_requirements(it.to_json())),
        "healthCheckType": spec.has_health_check.then_some("docker"),
        "restartPolicy": spec.restart_policy.as_ref().map(|policy| policy.to_json()),
        "dockerConfig": docker_outline(spec),
    })
}

fn docker_outline(spec: &ContainerSpec) -> Option<Value> {
    let labels = &spec.extensions().labels;
    let config = (!labels.is_empty()).then(|| {
        let labels = labels.iter().map(|(label, value)| (label.name(), value.as_str()));
        json!({"Labels": Value::from_iter(labels)}).to_string()
    });
    let host_config = spec
        .memory_reservation_bytes()
        .map(|bytes| json!({"MemoryReservation": bytes}).to_string());
    (config.is_some() || host_config.is_some())
        .then(|| json!({"config": config, "hostConfig": host_config}))
}
