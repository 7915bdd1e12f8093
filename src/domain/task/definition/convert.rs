use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::text::non_empty;
use super::{DefinitionError, eni, features, service_connect, volumes, wire};
use crate::domain::task::overlay::DockerObject;
use crate::domain::task::spec::*;
use crate::domain::task::{
    ContainerFeatures, EbsVolume, Port, PortMapping, Protocol, S3_FILES, TaskArn,
};
use crate::domain::util::unquoted;

pub fn task(wire: wire::Task) -> Result<TaskSpec, DefinitionError> {
    let mut spec = empty_task(TaskArn::parse(&wire.arn)?, &wire);
    spec.volumes = volumes::convert(&wire, &spec);
    let parse = |container| {
        overlay(container).map(|docker| (features::of(container, &docker, &wire), docker))
    };
    let parsed: Vec<_> = wire.containers.iter().map(parse).collect::<Result<_, _>>()?;
    let containers = wire.containers.iter().zip(&parsed);
    let of_containers =
        containers.flat_map(|(it, (own, _))| features::required_capabilities(it, own));
    for capability in required_capabilities(&wire, &spec).into_iter().chain(of_containers) {
        if !spec.required_capabilities.contains(&capability) {
            spec.required_capabilities.push(capability);
        }
    }
    spec.containers.reserve_exact(parsed.len());
    for (container, (features, docker)) in wire.containers.into_iter().zip(parsed) {
        spec.containers.push(self::container(container, docker, features)?);
    }
    features::start_log_router_first(&mut spec);
    spec.eni = match (wire.elastic_network_interfaces.first(), wire.network_mode.as_str()) {
        (Some(first), _) => Some(eni::convert(first).map_err(DefinitionError::Eni)?),
        (None, "awsvpc") => {
            return Err(DefinitionError::Eni("ECS sent none for this awsvpc task".into()));
        }
        (None, _) => None,
    };
    let mut attachments = wire.attachments.iter();
    if let Some(attachment) =
        attachments.find(|on| on.attachment_type == service_connect::ATTACHMENT_TYPE)
    {
        let config = match (&spec.eni, wire.network_mode.as_str()) {
            (None, mode @ ("host" | "none")) => Err(format!("it cannot be used in {mode} mode")),
            _ => service_connect::convert(attachment, &spec, &wire.inherited.listeners),
        };
        spec.service_connect = Some(config.map_err(DefinitionError::ServiceConnect)?);
    }
    Ok(spec)
}

pub fn empty_task(arn: TaskArn, wire: &wire::Task) -> TaskSpec {
    TaskSpec {
        arn,
        family: wire.family.clone(),
        revision: wire.version.clone(),
        vcpus: Some(wire.cpu).filter(|&cpu| cpu > 0.0),
        memory_mib: positive(wire.memory),
        pid_mode: non_empty(&wire.pid_mode),
        ipc_mode: non_empty(&wire.ipc_mode),
        launch_type: non_empty(&wire.launch_type),
        service_name: non_empty(&wire.service_name),
        containers: Vec::new(),
        volumes: Default::default(),
        eni: None,
        service_connect: None,
        proxy: proxy(&wire.proxy_configuration),
        associations: wire.associations.iter().map(association).collect(),
        inherited_leases: wire.inherited.leases.clone(),
        required_capabilities: Vec::new(),
        outline: String::new(),
    }
}

fn proxy(wire: &wire::ProxyConfiguration) -> Option<Box<ProxyConfiguration>> {
    let properties = wire
        .properties
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| (name.clone(), unquoted(value)));
    Some(
        ProxyConfiguration { kind: non_empty(&wire.r#type)?, properties: properties.collect() }
            .into(),
    )
}

fn association(wire: &wire::Association) -> Association {
    Association {
        kind: wire.r#type.clone(),
        name: wire.name.clone(),
        containers: wire.containers.clone(),
        content: wire.content["value"].as_str().unwrap_or_default().to_owned(),
    }
}

fn required_capabilities(wire: &wire::Task, spec: &TaskSpec) -> Vec<RequiredCapability> {
    let mode = wire.network_mode.as_str();
    let interfaces = wire.elastic_network_interfaces.len();
    let single = [
        (interfaces > 0).then_some(RequiredCapability::Awsvpc),
        (interfaces > 1).then_some(RequiredCapability::SeveralInterfaces),
        (!["", "default", "bridge", "host", "none", "awsvpc"].contains(&mode))
            .then(|| RequiredCapability::NetworkMode(mode.to_owned())),
        (wire.pid_mode == "task").then(|| RequiredCapability::SharedNamespace("pidMode".into())),
        (wire.ipc_mode == "task").then(|| RequiredCapability::SharedNamespace("ipcMode".into())),
        (!wire.proxy_configuration.r#type.is_empty()).then_some(RequiredCapability::AppMesh),
        wire.enable_fault_injection.then_some(RequiredCapability::FaultInjection),
    ];
    (single.into_iter().flatten())
        .chain(volumes::unknown(wire, spec))
        .chain(wire.attachments.iter().filter_map(attachment_capability))
        .chain(wire.associations.iter().map(|device| features::device_capability(device, wire)))
        .collect()
}

/// Upstream handles three attachment types, and ignores all others.
fn attachment_capability(attachment: &wire::Attachment) -> Option<RequiredCapability> {
    match attachment.attachment_type.as_str() {
        service_connect::ATTACHMENT_TYPE => Some(RequiredCapability::ServiceConnect),
        kind @ (EbsVolume::ATTACHMENT_TYPE | S3_FILES) => {
            Some(RequiredCapability::Attachment(kind.to_owned()))
        }
        _ => None,
    }
}

fn container(
    wire: wire::Container,
    docker: DockerOverlay,
    features: ContainerFeatures,
) -> Result<ContainerSpec, DefinitionError> {
    let invalid = |field| invalid(&wire.name, field);
    let links: Vec<_> = wire
        .links
        .iter()
        .map(|text| link(text))
        .collect::<Result<_, _>>()
        .map_err(invalid("link"))?;
    let volumes_from: Vec<_> = (wire.volumes_from.into_iter())
        .map(|from| VolumesFrom { container: from.source_container, read_only: from.read_only })
        .collect();

    let mut dependencies: Vec<_> = wire
        .depends_on
        .iter()
        .map(dependency)
        .collect::<Result<_, _>>()
        .map_err(invalid("dependsOn"))?;
    let implied =
        |container: &String, condition| Dependency { container: container.clone(), condition };
    dependencies.extend(links.iter().map(|link| implied(&link.container, Condition::Start)));
    dependencies
        .extend(volumes_from.iter().map(|from| implied(&from.container, Condition::Create)));

    Ok(ContainerSpec {
        kind: ContainerKind::Normal,
        log_destination: docker.log_destination(),
        network_of: None,
        arn: non_empty(&wire.container_arn),
        image: wire.image,
        essential: wire.essential,
        cpu_units: wire.cpu.into(),
        memory_mib: positive(wire.memory),
        command: overrides(&wire.overrides).map_err(invalid("overrides"))?.command.or(wire.command),
        // To Docker an empty list means "no entry point", where ECS means "the image's own".
        entry_point: wire.entry_point.filter(|words| !words.is_empty()),
        environment: wire.environment,
        ports: wire
            .port_mappings
            .iter()
            .map(port_mapping)
            .collect::<Result<_, _>>()
            .map_err(invalid("port mapping"))?,
        mounts: (wire.mount_points.into_iter())
            .map(|mount| MountPoint {
                volume: mount.source_volume,
                path: mount.container_path,
                read_only: mount.read_only,
            })
            .collect(),
        volumes_from,
        links,
        dependencies,
        start_timeout: positive(wire.start_timeout).map(Duration::from_secs),
        stop_timeout: positive(wire.stop_timeout).map(Duration::from_secs),
        has_health_check: wire.health_check_type == "docker",
        restart_policy: wire.restart_policy.enabled.then(|| RestartPolicy {
            ignored_exit_codes: wire.restart_policy.ignored_exit_codes,
            attempt_period: Duration::from_secs(wire.restart_policy.restart_attempt_period.into()),
        }),
        docker,
        features,
        name: wire.name.clone(),
    })
}

fn invalid(container: &str, field: &'static str) -> impl Fn(String) -> DefinitionError {
    move |problem| DefinitionError::Container { container: container.to_owned(), field, problem }
}

fn overlay(wire: &wire::Container) -> Result<DockerOverlay, DefinitionError> {
    let object = |json, field| {
        DockerObject::parse(json).map_err(|error| invalid(&wire.name, field)(error.to_string()))
    };
    Ok(DockerOverlay {
        api_version: non_empty(&wire.docker_config.version),
        config: object(&wire.docker_config.config, "dockerConfig.config")?,
        host_config: object(&wire.docker_config.host_config, "dockerConfig.hostConfig")?,
    })
}

fn overrides(json: &Value) -> Result<wire::Overrides, String> {
    let parsed = match json {
        Value::String(text) if text.trim().is_empty() => Ok(None),
        Value::String(text) => serde_json::from_str(text),
        object => Option::deserialize(object),
    };
    parsed.map(Option::unwrap_or_default).map_err(|error| error.to_string())
}

fn link(text: &str) -> Result<Link, String> {
    let (container, alias) = text.split_once(':').unwrap_or((text, text));
    if alias.contains(':') {
        return Err(format!("{text:?} is not name or name:alias"));
    }
    Ok(Link { container: container.to_owned(), alias: alias.to_owned() })
}

fn dependency(wire: &wire::DependsOn) -> Result<Dependency, String> {
    let condition = Condition::named(&wire.condition)
        .ok_or_else(|| format!("{:?} is not a condition", wire.condition))?;
    Ok(Dependency { container: wire.container_name.clone(), condition })
}

fn port_mapping(wire: &wire::PortMapping) -> Result<PortMapping, String> {
    let protocol = match wire.protocol.as_str() {
        "" => Protocol::Tcp,
        text => Protocol::parse(text).ok_or_else(|| format!("{text:?} is not tcp or udp"))?,
    };
    let port = Port { number: wire.container_port, protocol };
    match (wire.container_port, wire.host_port) {
        (1.., 0) => Ok(PortMapping::Dynamic(port)),
        (1.., host_port) => Ok(PortMapping::Fixed { port, host_port }),
        (0, _) => match wire
            .container_port_range
            .split_once('-')
            .map(|(low, high)| (low.parse(), high.parse()))
        {
            Some((Ok(low @ 1..), Ok(high))) if low <= high => {
                Ok(PortMapping::Range(low..=high, protocol))
            }
            _ => Err(format!("it has no port, and {:?} is not a range", wire.container_port_range)),
        },
    }
}

fn positive(number: u32) -> Option<u64> {
    (number > 0).then_some(number.into())
}
