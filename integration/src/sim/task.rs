//! Builders of the tasks in a payload. They hold plain JSON, so a test can also build an invalid one.

use std::fmt;

use serde_json::{Value, json};

use super::{ACCOUNT, Eni, arn, random_id, text};

/// The busybox image that every started host has in its Docker.
pub const TEST_IMAGE: &str = "busybox:local";

/// Runs until SIGTERM, or until `/tmp/exit` names an exit code.
const IDLE: &str = r#"until [ -s /tmp/exit ]; do sleep 0.2; done; read code </tmp/exit; rm /tmp/exit; exit "$code""#;

#[derive(Clone)]
#[must_use]
pub struct Task(pub(super) Value);

impl Task {
    /// A task in bridge mode, as yet with no container.
    pub fn new(family: &str) -> Task {
        Task(json!({
            "arn": arn(&format!("task/lab/{}", random_id())),
            "family": family,
            "version": "3",
            "desiredStatus": "RUNNING",
            "launchType": "EC2",
            "networkMode": "bridge",
            "overrides": "{}",
            "containers": [],
        }))
    }

    /// A task of one [idle](Container::idle) container, named `app`.
    pub fn idle(family: &str) -> Task {
        Task::new(family).container(Container::idle("app"))
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Task {
        self.0[field] = value.into();
        self
    }

    /// Adds a container. As ECS does, this puts the task's network mode in its host config.
    pub fn container(mut self, container: Container) -> Task {
        let Container { mut fields, config, mut host_config } = container;
        host_config["NetworkMode"] = self.0["networkMode"].clone();

        if fields["dockerConfig"].is_null() {
            fields["dockerConfig"] = json!({"version": "1.25", "config": config.to_string(), "hostConfig": host_config.to_string()});
        }
        push(&mut self.0["containers"], fields);
        self
    }

    #[track_caller]
    pub fn network(self, mode: &str) -> Task {
        assert_eq!(
            self.0["containers"],
            json!([]),
            "set the network mode before adding containers"
        );
        self.set("networkMode", mode)
    }

    /// Puts the task in awsvpc mode, on this interface.
    #[track_caller]
    pub fn eni(self, eni: &Eni) -> Task {
        self.network("awsvpc").set("elasticNetworkInterfaces", json!([eni.json()]))
    }

    /// Adds an entry to `attachments`, with its properties as names and values.
    pub fn attachment(mut self, kind: &str, properties: &[(&str, &str)]) -> Task {
        let properties: Vec<_> =
            properties.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
        let attachment = json!({
            "attachmentArn": arn(&format!("attachment/{}", uuid::Uuid::new_v4())),
            "attachmentType": kind,
            "attachmentProperties": properties,
        });
        push(&mut self.0["attachments"], attachment);
        self
    }

    /// Limits for the whole task, in vCPUs and MiB.
    pub fn limits(self, cpu: f64, memory: u32) -> Task {
        self.set("cpu", cpu).set("memory", memory)
    }

    pub fn role(self, role: &Role) -> Task {
        self.set("roleCredentials", role.json())
    }

    pub fn execution_role(self, role: &Role) -> Task {
        self.set("executionRoleCredentials", role.json())
    }

    /// A directory of the host or, without a path, scratch space for the task.
    pub fn host_volume(self, name: &str, path: Option<&str>) -> Task {
        let host = path.map_or(json!({}), |path| json!({"sourcePath": path}));
        self.volume(json!({"name": name, "type": "host", "host": host}))
    }

    pub fn docker_volume(self, name: &str, configuration: Value) -> Task {
        self.volume(
            json!({"name": name, "type": "docker", "dockerVolumeConfiguration": configuration}),
        )
    }

    pub fn volume(mut self, volume: Value) -> Task {
        push(&mut self.0["volumes"], volume);
        self
    }

    pub fn arn(&self) -> &str {
        text(&self.0["arn"])
    }

    pub fn id(&self) -> &str {
        self.arn().rsplit('/').next().unwrap_or_default()
    }

    pub fn json(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "task {} ({:.12})", text(&self.0["family"]), self.id())
    }
}

#[derive(Clone)]
#[must_use]
pub struct Container {
    fields: Value,
    config: Value,
    host_config: Value,
}

impl Container {
    /// An essential container that runs a shell script in the test image.
    pub fn new(name: &str, script: &str) -> Container {
        let fields = json!({
            "name": name,
            "containerArn": arn(&format!("container/lab/{}", random_id())),
            "image": TEST_IMAGE,
            "command": ["sh", "-c", script],
            "essential": true,
            "cpu": 0,
            "memory": 32,
            "overrides": "{}",
        });
        Container { fields, config: json!({}), host_config: json!({}) }
    }

    /// Runs until it is stopped, when it exits 0, or until [`crate::Host::end_container`].
    pub fn idle(name: &str) -> Container {
        Container::idle_after(name, "true")
    }

    /// Like [`Container::idle`], but runs a script first.
    pub fn idle_after(name: &str, script: &str) -> Container {
        Container::new(name, &format!("trap 'exit 0' TERM\n{script}\n{IDLE}"))
    }

    /// Idles, and answers HTTP on each of these ports with its own name and the port: `app:80`.
    pub fn web(name: &str, ports: &[u16]) -> Container {
        let serve = |port| {
            format!(
                "mkdir /{port}; echo {name}:{port} >/{port}/index.html; httpd -p {port} -h /{port}"
            )
        };
        Container::idle_after(name, &ports.iter().map(serve).collect::<Vec<_>>().join("\n"))
    }

    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Container {
        self.fields[field] = value.into();
        self
    }

    /// Sets a field of `dockerConfig.config`.
    pub fn config(mut self, field: &str, value: impl Into<Value>) -> Container {
        self.config[field] = value.into();
        self
    }

    /// Sets a field of `dockerConfig.hostConfig`.
    pub fn host_config(mut self, field: &str, value: impl Into<Value>) -> Container {
        self.host_config[field] = value.into();
        self
    }

    /// Adds one of `dockerLabels`.
    pub fn label(mut self, name: &str, value: &str) -> Container {
        self.config["Labels"][name] = value.into();
        self
    }

    pub fn image(self, image: &str) -> Container {
        self.set("image", image)
    }

    pub fn optional(self) -> Container {
        self.set("essential", false)
    }

    pub fn variable(mut self, name: &str, value: &str) -> Container {
        self.fields["environment"][name] = value.into();
        self
    }

    pub fn after(self, container: &str, condition: &str) -> Container {
        self.add("dependsOn", json!({"containerName": container, "condition": condition}))
    }

    /// Publishes a TCP port. Host port 0 leaves the choice to the agent.
    pub fn port(self, container_port: u16, host_port: u16) -> Container {
        self.add(
            "portMappings",
            json!({"containerPort": container_port, "hostPort": host_port, "protocol": "tcp"}),
        )
    }

    pub fn port_range(self, range: &str, protocol: &str) -> Container {
        self.add("portMappings", json!({"containerPortRange": range, "protocol": protocol}))
    }

    pub fn mount(self, volume: &str, path: &str) -> Container {
        self.add(
            "mountPoints",
            json!({"sourceVolume": volume, "containerPath": path, "readOnly": false}),
        )
    }

    pub fn health_check(self, script: &str) -> Container {
        let seconds = |seconds: u64| seconds * 1_000_000_000;
        let check = json!({"Test": ["CMD-SHELL", script], "Interval": seconds(1), "Timeout": seconds(10), "Retries": 2});
        self.set("healthCheckType", "docker").config("Healthcheck", check)
    }

    /// Appends to a list field.
    pub fn add(mut self, field: &str, item: Value) -> Container {
        push(&mut self.fields[field], item);
        self
    }
}

/// The credentials of an IAM role, as ECS issues them to one task.
#[derive(Clone)]
pub struct Role {
    pub id: String,
    pub arn: String,
    pub access_key: String,
    pub secret_key: String,
    pub token: String,
    pub expiration: String,
}

impl Role {
    pub fn new(name: &str) -> Role {
        let key = random_id();
        Role {
            id: uuid::Uuid::new_v4().to_string(),
            arn: format!("arn:aws:iam::{ACCOUNT}:role/{name}"),
            access_key: format!("LAB{}", key[..12].to_uppercase()),
            secret_key: format!("secret-{}", &key[12..22]),
            token: format!("token-{}", &key[22..]),
            expiration: "2090-01-01T00:00:00Z".into(),
        }
    }

    /// New keys under the same id.
    pub fn rotated(&self) -> Role {
        Role {
            id: self.id.clone(),
            arn: self.arn.clone(),
            expiration: "2091-01-01T00:00:00Z".into(),
            ..Role::new("")
        }
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "credentialsId": self.id,
            "roleArn": self.arn,
            "accessKeyId": self.access_key,
            "secretAccessKey": self.secret_key,
            "sessionToken": self.token,
            "expiration": self.expiration,
        })
    }
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}
