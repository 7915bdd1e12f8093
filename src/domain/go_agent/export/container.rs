//! The Go agent's record of a container. It has no secrets, and only the variables that name an id or a port.

use serde_json::{Map, Value, json};

use super::task::{Statuses, status_name};
use super::{Export, network};
use crate::domain::task::{
    Container, ContainerKind, ContainerSpec, GpuShare, Port, PortMapping, Status, Task,
};

pub fn record(export: &Export, task: &Task, index: usize, statuses: Statuses) -> Value {
    let (spec, container) = (&task.spec.containers[index], &task.containers[index]);
    let (kind, steady) = spec.kind.upstream_names();
    let is_steady = container.status == Status::Running
        && (container.is_provisioned || !task.spec.holds_a_network(index));
    let must_stop = statuses.is_stopping || container.failure.is_some();
    let reported = if statuses.is_reported { container.reported } else { Status::None };
    let is_own = |name: &str| {
        task.spec.index_of(name).is_some_and(|it| !task.spec.containers[it].kind.is_internal())
    };
    let dependencies =
        (spec.dependencies.iter().filter(|on| is_own(&on.container))).map(|on| on.to_json());
    let mounts = spec.mounts.iter().map(
        |it| json!({"sourceVolume": it.volume, "containerPath": it.path, "readOnly": it.read_only}),
    );
    let policy = spec.restart_policy.as_ref().map(|policy| policy.to_json());
    let last_restart = container.running_since().filter(|_| container.restarts > 0);
    let failure = container.failure.as_ref().map(|failure| {
        let (name, error) = failure.0.split_once(": ").unwrap_or(("UnknownError", &failure.0));
        json!({"name": name, "error": error})
    });
    let mut json = json!({
        "Name": spec.name, "taskARN": task.spec.arn.as_str(), "ContainerArn": spec.arn,
        "IsInternal": kind, "Essential": spec.essential, "Image": spec.image,
        "ImageID": tracked_image_id(spec, container),
        "ImageDigest": container.image_digest,
        "RuntimeID": container.docker_id().filter(|id| !id.is_empty()),
        "V3EndpointID": container.endpoint_id.expose(),
        "Cpu": spec.cpu_units, "Memory": spec.memory_mib, "GPUIDs": spec.features.gpus,
        "environment": variables(task, index),
        "mountPoints": Value::from_iter(mounts),
        "dependsOn": Value::from_iter(dependencies),
        "TransitionDependencySet": stop_order(task, index),
        "StartTimeout": spec.start_timeout.map(|it| it.as_secs()),
        "StopTimeout": spec.stop_timeout.map(|it| it.as_secs()),
        "healthCheckType": spec.has_health_check.then_some("docker"),
        "dockerConfig": {
            "config": spec.docker.config.to_json(), "hostConfig": spec.docker.host_config.to_json(),
            "version": spec.docker.api_version,
        },
        "firelensConfiguration": spec.features.log_router.as_ref().map(|it| json!({"type": it.kind})),
        "managedAgents": spec.features.exec_agent.map(|_| [exec_agent(export, container)]),
    });
    let progress = json!({
        "credentialSpecs": spec.features.credential_spec.as_ref().map(|it| [it]),
        "mpsConfig": spec.features.valid_gpu_share().map(GpuShare::to_json),
        "restartPolicy": policy,
        // A policy without a tracker crashes the Go agent.
        "restartTracker": policy.as_ref().map(|policy| {
            json!({"restartPolicy": policy, "restartCount": container.restarts, "lastRestartAt": last_restart})
        }),
        "SteadyStateStatus": spec.kind.is_internal().then_some(steady),
        "desiredStatus": if must_stop { "STOPPED" } else { steady },
        "KnownStatus": if is_steady { steady } else { status_name(container.status) },
        "SentStatus": status_name(reported),
        "KnownExitCode": container.exit_code,
        "ApplyingError": failure,
        "startedAt": container.started_at,
        "containerTornDown": spec.kind.is_internal() && container.status == Status::Stopped,
        "metadataFileUpdated": true,
    });
    for more in [progress, ports(task, index)] {
        if let (Value::Object(fields), Value::Object(more)) = (&mut json, more) {
            fields.extend(more);
        }
    }
    json
}

/// A later takeover reads these.
fn variables(task: &Task, index: usize) -> Value {
    let variables = [
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", task.task_role.as_ref().map(|id| id.path())),
        ("APPNET_LISTENER_PORT_MAPPING", network::chosen_listener_ports(&task.spec, index)),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// A pause container stops only after all of the task's own containers.
fn stop_order(task: &Task, index: usize) -> Value {
    if !task.spec.containers[index].kind.is_internal() {
        return json!({});
    }
    let after = task.spec.known_to_ecs().map(
        |it| json!({"ContainerName": task.spec.containers[it].name, "SatisfiedStatus": "STOPPED"}),
    );
    json!({"STOPPED": {"ContainerDependencies": Value::from_iter(after)}})
}

fn ports(task: &Task, index: usize) -> Value {
    let spec = &task.spec.containers[index];
    let seen = task.network_observation(index);
    let bindings = seen.map_or(&[][..], |seen| &seen.bindings);
    let (mut mappings, mut single, mut ranges) = (Vec::new(), Map::new(), Map::new());
    // In bridge mode a pause container has a copy of its container's mappings, which must not count twice.
    for mapping in spec.ports.iter().filter(|_| !spec.kind.is_internal()) {
        let (range, protocol) = (mapping.container_ports(), mapping.protocol());
        let mut json = json!({"Protocol": protocol.as_str()});
        if let PortMapping::Range(..) = mapping {
            let host_port = |number| {
                let is_for_it = |port: Port| (port.number, port.protocol) == (number, protocol);
                bindings.iter().find(|on| is_for_it(on.port)).map_or(number, |on| on.host_port)
            };
            let (first, last) = range.into_inner();
            let text = format!("{first}-{last}");
            ranges.insert(text.clone(), format!("{}-{}", host_port(first), host_port(last)).into());
            json["ContainerPortRange"] = text.into();
        } else {
            single.insert(range.start().to_string(), json!({}));
            json["ContainerPort"] = (*range.start()).into();
            json["HostPort"] = mapping.fixed_host_port().map_or(0, |port| port.number).into();
        }
        mappings.push(json);
    }
    let known = bindings.iter().map(|on| {
        json!({
            "ContainerPort": on.port.number, "Protocol": on.port.protocol.as_str(),
            "HostPort": on.host_port, "BindIp": on.host_address,
        })
    });
    json!({
        "portMappings": mappings, "KnownPortBindings": Value::from_iter(known),
        "ContainerHasPortRange": !ranges.is_empty(),
        "ContainerPortSet": single, "ContainerPortRangeMap": ranges,
    })
}

/// The Go agent restarts the SSM agent when Docker says that its exec has ended.
fn exec_agent(export: &Export, container: &Container) -> Value {
    let process = container.docker_id().and_then(|id| export.host.exec_agents.get(id));
    let status = if process.is_some() { "RUNNING" } else { "STOPPED" };
    json!({
        "name": "ExecuteCommandAgent", "id": container.exec_mount_id(),
        "status": status, "sentStatus": status,
        "lastStartedAt": process.and(container.running_since()),
        "metadata": process.map(|it| {
            json!({"PID": it.pid.to_string(), "DockerExecID": it.exec_id, "CMD": it.program})
        }),
    })
}

/// The Go agent expects a record of each image that has an id here. It looks its own images up itself.
pub fn tracked_image_id<'a>(spec: &ContainerSpec, container: &'a Container) -> Option<&'a str> {
    let id = container.observed.as_ref()?.image_id.as_str();
    (spec.kind == ContainerKind::Normal && !id.is_empty()).then_some(id)
}
