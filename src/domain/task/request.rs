//! Docker's create request, built in three layers: fields of the task definition, then the raw Docker
//! objects from ECS, then the fields that the agent enforces.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Value, json};

use super::overlay::DockerObject;
use super::{ContainerKind, Port, Task, VolumeSource};

pub mod labels {
    pub const TASK_ARN: &str = "com.amazonaws.ecs.task-arn";
    pub const CONTAINER_NAME: &str = "com.amazonaws.ecs.container-name";
    pub const FAMILY: &str = "com.amazonaws.ecs.task-definition-family";
    pub const REVISION: &str = "com.amazonaws.ecs.task-definition-version";
    pub const CLUSTER: &str = "com.amazonaws.ecs.cluster";

    /// The prefix of the labels from which a task can be recovered without the state file.
    pub const OWN_PREFIX: &str = "ecsd.";
    pub const INSTANCE: &str = "ecsd.container-instance";
    pub const OUTLINE: &str = "ecsd.task";
    pub const IMAGE_DIGEST: &str = "ecsd.image-digest";
}

const MIB: u64 = 1 << 20;
/// Docker rejects a lower limit.
const MIN_MEMORY_LIMIT_MIB: u64 = 6;

pub struct RequestContext<'a> {
    pub cluster: &'a str,
    pub instance_arn: &'a str,
}

#[derive(Debug, Clone, Default)]
pub struct ContainerRequest {
    pub config: DockerObject,
    pub host_config: DockerObject,
}

impl ContainerRequest {
    pub fn build(task: &Task, index: usize, context: &RequestContext) -> Self {
        let mut request = Self::default();
        request.add_definition(task, index);
        request.add_ports(task, index);
        request.add_mounts_and_links(task, index);

        let overlay = &task.spec.containers[index].docker;
        request.config.overlay(&overlay.config);
        request.host_config.overlay(&overlay.host_config);

        request.add_namespaces(task, index);
        request.add_labels(task, index, context);
        request
    }

    pub fn has_variable(&self, name: &str) -> bool {
        self.variables().any(|entry| is_entry_for(entry, name))
    }

    /// Replaces any value that the task gave.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        let others = self.variables().filter(|entry| !is_entry_for(entry, name)).cloned();
        let variables: Vec<_> = others.chain([format!("{name}={value}").into()]).collect();
        self.config.set("Env", variables);
    }

    /// Keeps existing values. If `more` repeats a name, the first value wins.
    pub fn add_missing_variables<'a>(&mut self, more: impl Iterator<Item = (&'a str, &'a str)>) {
        let name = |entry: &Value| Some(entry.as_str()?.split('=').next()?.to_owned());
        let mut names: HashSet<_> = self.variables().filter_map(name).collect();
        for (name, value) in more.filter(|(name, _)| names.insert((*name).to_owned())) {
            self.config.push("Env", format!("{name}={value}"));
        }
    }

    /// The names and values of its variables.
    pub fn each_variable(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables().filter_map(|entry| entry.as_str()?.split_once('='))
    }

    pub fn log_driver(&self) -> Option<String> {
        self.host_config.child("LogConfig").text("Type").map(str::to_owned)
    }

    pub fn log_option(&self, name: &str) -> Option<String> {
        self.host_config.child("LogConfig").child("Config").text(name).map(str::to_owned)
    }

    pub fn set_log_option(&mut self, name: &str, value: &str) {
        let mut log = self.host_config.child("LogConfig");
        log.insert("Config", name, value);
        self.host_config.set("LogConfig", log);
    }

    /// `options` are Docker's, such as `ro`.
    pub fn bind(&mut self, source: &Path, destination: &str, options: &[&str]) {
        let parts = [&source.to_string_lossy(), destination, &options.join(",")].join(":");
        self.host_config.push("Binds", parts.trim_end_matches(':'));
    }

    pub fn into_body(mut self) -> Value {
        self.config.remove("NetworkingConfig");
        self.config.set("HostConfig", self.host_config);
        self.config.into()
    }

    fn variables(&self) -> impl Iterator<Item = &Value> {
        self.config.get("Env").and_then(Value::as_array).into_iter().flatten()
    }

    fn add_definition(&mut self, task: &Task, index: usize) {
        let spec = &task.spec.containers[index];
        self.config.set("Image", spec.image.as_str());
        self.config.set("Cmd", spec.command.clone());
        self.config.set("Entrypoint", spec.entry_point.clone());
        self.config.set(
            "Env",
            spec.environment
                .iter()
                .map(|(name, value)| format!("{name}={value}"))
                .collect::<Vec<_>>(),
        );
        self.host_config.set("CpuShares", spec.cpu_shares());
        self.host_config
            .set("Memory", spec.memory_mib.map_or(0, |mib| mib.max(MIN_MEMORY_LIMIT_MIB) * MIB));
    }

    fn add_ports(&mut self, task: &Task, index: usize) {
        let host_ports = &task.containers[index].host_ports;
        let mut published = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (mapping, &first) in task.spec.published_ports(index).iter().zip(host_ports) {
            for (number, host_port) in mapping.container_ports().zip(first..=u16::MAX) {
                let port = Port { number, protocol: mapping.protocol() };
                published
                    .entry(port)
                    .or_default()
                    .push(json!({"HostIp": "", "HostPort": host_port.to_string()}));
            }
        }
        for (port, bindings) in published {
            self.config.insert("ExposedPorts", port.to_string(), json!({}));
            self.host_config.insert("PortBindings", port.to_string(), bindings);
        }
    }

    fn add_mounts_and_links(&mut self, task: &Task, index: usize) {
        let spec = &task.spec.containers[index];
        let access = |read_only| if read_only { ":ro" } else { "" };
        for mount in &spec.mounts {
            let source = task.spec.volumes.get(&mount.volume).and_then(VolumeSource::bind_source);
            let Some(source) = source else { continue };
            self.host_config
                .push("Binds", format!("{source}:{}{}", mount.path, access(mount.read_only)));
        }
        let docker_ref =
            |name| task.spec.index_of(name).map_or("", |other| task.containers[other].docker_ref());
        for from in &spec.volumes_from {
            self.host_config.push(
                "VolumesFrom",
                format!("{}{}", docker_ref(&from.container), access(from.read_only)),
            );
        }
        for link in &spec.links {
            self.host_config
                .push("Links", format!("{}:{}", docker_ref(&link.container), link.alias));
        }
    }

    fn add_namespaces(&mut self, task: &Task, index: usize) {
        let spec = &task.spec.containers[index];
        let joining = |pause: usize| {
            format!("container:{}", task.containers[pause].docker_id().unwrap_or_default())
        };
        if let Some(pause) = spec.network_of {
            self.host_config.set("NetworkMode", joining(pause));
        }
        let shared = task
            .spec
            .containers
            .iter()
            .position(|other| other.kind == ContainerKind::NamespacePause);
        for (field, mode) in [("PidMode", &task.spec.pid_mode), ("IpcMode", &task.spec.ipc_mode)] {
            match (mode.as_deref(), shared) {
                (Some("task"), Some(pause)) if pause == index && field == "IpcMode" => {
                    self.host_config.set(field, "shareable")
                }
                _ if spec.kind.is_internal() => {}
                (Some("task"), Some(pause)) => self.host_config.set(field, joining(pause)),
                (Some(mode), _) => self.host_config.set(field, mode),
                (None, _) => {}
            }
        }
    }

    fn add_labels(&mut self, task: &Task, index: usize, context: &RequestContext) {
        let spec = &task.spec;
        for (label, value) in [
            (labels::TASK_ARN, spec.arn.as_str()),
            (labels::CONTAINER_NAME, &spec.containers[index].name),
            (labels::FAMILY, &spec.family),
            (labels::REVISION, &spec.revision),
            (labels::CLUSTER, context.cluster),
            (labels::INSTANCE, context.instance_arn),
            (labels::OUTLINE, &spec.outline),
            (
                labels::IMAGE_DIGEST,
                task.containers[index].image_digest.as_deref().unwrap_or_default(),
            ),
        ] {
            self.config.insert("Labels", label, value);
        }
    }
}

fn is_entry_for(entry: &Value, name: &str) -> bool {
    entry.as_str().and_then(|entry| entry.split('=').next()) == Some(name)
}
