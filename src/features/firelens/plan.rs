//! A log router's settings, validated so that none can inject directives into its configuration file.

use std::collections::BTreeMap;

use super::BUFFER_LIMIT;
use crate::domain::identity::Identity;
use crate::domain::task::{ContainerSpec, SecretRef, TaskSpec, is_plain_name};

const DEFAULT_BUFFER_MB: u64 = 25;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PlanError {
    #[error("container {0} logs to awsfirelens, and no container has a firelensConfiguration")]
    NoRouter(String),
    #[error("the FireLens type {0:?} is neither fluentbit nor fluentd")]
    Kind(String),
    #[error("the FireLens option {0} is missing or has a value that cannot be used")]
    RouterOption(&'static str),
    #[error("the container name {0:?} cannot be part of a FireLens tag")]
    Name(String),
    #[error("the log option {option:?} of container {container} {fault}")]
    LogOption { container: String, option: String, fault: &'static str },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Router {
    FluentBit,
    Fluentd,
}

pub enum Include {
    /// In the router's image.
    File(String),
    S3(String),
}

pub enum Setting {
    Text(String),
    /// Taken from the router's environment.
    Variable(String),
}

pub struct Client {
    pub name: String,
    pub keep: Option<Setting>,
    pub drop: Option<Setting>,
    /// The plugin and its options. An included file may have the output instead.
    pub output: Option<(Setting, BTreeMap<String, Setting>)>,
}

pub struct Plan {
    pub index: usize,
    pub router: Router,
    /// The address of the TCP input. There is none on the host network.
    pub listen: Option<&'static str>,
    pub buffer_mb: u64,
    /// Added to each record.
    pub fields: Vec<(&'static str, String)>,
    pub include: Option<Include>,
    pub clients: Vec<Client>,
}

impl Router {
    pub fn config_path(self) -> &'static str {
        match self {
            Self::FluentBit => "/fluent-bit/etc/fluent-bit.conf",
            Self::Fluentd => "/fluentd/etc/fluent.conf",
        }
    }

    pub fn external_path(self) -> &'static str {
        match self {
            Self::FluentBit => "/fluent-bit/etc/external.conf",
            Self::Fluentd => "/fluentd/etc/external.conf",
        }
    }

    fn plugin_option(self) -> &'static str {
        match self {
            Self::FluentBit => "Name",
            Self::Fluentd => "@type",
        }
    }

    fn accepts_option(self, name: &str) -> bool {
        match self {
            // Its key is the first word, and the rest joins the value, as in `Header X-Team`. These
            // would start a directive, a section, a comment, or another level of indentation.
            Self::FluentBit => is_one_line(name) && !name.starts_with(['@', '[', '#', ' ', '\t']),
            // A second word would be a value, and could be Ruby.
            Self::Fluentd => {
                name != "@include" && is_plain_name(name.strip_prefix('@').unwrap_or(name))
            }
        }
    }
}

pub fn variable_for(secret: &SecretRef, container: usize) -> String {
    format!("{}_{container}", secret.name)
}

impl Plan {
    pub fn of(spec: &TaskSpec, identity: &Identity) -> Result<Self, PlanError> {
        let (index, config) = spec.log_router().ok_or(PlanError::RouterOption("type"))?;
        let container = &spec.containers[index];
        let router = match config.kind.as_str() {
            "fluentbit" => Router::FluentBit,
            "fluentd" => Router::Fluentd,
            other => return Err(PlanError::Kind(other.to_owned())),
        };
        let option = |name| config.options.get(name).map(String::as_str);
        let value =
            option("config-file-value").filter(|value| is_one_line(value)).map(str::to_owned);
        let value = value.ok_or(PlanError::RouterOption("config-file-value"));
        let include = match option("config-file-type") {
            None => None,
            Some("file") => Some(Include::File(value?)),
            Some("s3") => Some(Include::S3(value?)),
            Some(_) => return Err(PlanError::RouterOption("config-file-type")),
        };
        let adds_fields = option("enable-ecs-log-metadata")
            .is_none_or(|on| matches!(on, "true" | "True" | "TRUE" | "t" | "T" | "1"));
        let clients =
            spec.containers.iter().enumerate().filter(|(_, client)| client.logs_to_router());
        let half_its_memory = container.reserved_memory_mib().map(|mib| mib / 2);
        Ok(Self {
            index,
            router,
            listen: match (&spec.eni, container.docker_network_mode()) {
                (Some(_), _) => Some("127.0.0.1"),
                (None, None | Some("bridge" | "default")) => Some("0.0.0.0"),
                (None, Some(_)) => None,
            },
            buffer_mb: half_its_memory.filter(|&mib| mib > 0).unwrap_or(DEFAULT_BUFFER_MB),
            fields: if adds_fields { fields(spec, container, identity) } else { Vec::new() },
            include,
            clients: clients
                .map(|(index, client)| Client::of(client, index, router))
                .collect::<Result<_, _>>()?,
        })
    }
}

fn fields(
    spec: &TaskSpec,
    router: &ContainerSpec,
    identity: &Identity,
) -> Vec<(&'static str, String)> {
    let is_on_ec2 =
        router.environment.get("AWS_EXECUTION_ENV").is_some_and(|it| it == "AWS_ECS_EC2");
    let instance = identity.placement.ec2_instance_id.clone().filter(|_| is_on_ec2);
    let always = [
        ("ecs_cluster", identity.cluster.to_string()),
        ("ecs_task_arn", spec.arn.to_string()),
        ("ecs_task_definition", format!("{}:{}", spec.family, spec.revision)),
    ];
    let all = instance.map(|id| ("ec2_instance_id", id)).into_iter().chain(always);
    all.filter(|(_, value)| is_one_line(value)).collect()
}

impl Client {
    fn of(spec: &ContainerSpec, index: usize, router: Router) -> Result<Self, PlanError> {
        if !is_plain_name(&spec.name) {
            return Err(PlanError::Name(spec.name.clone()));
        }
        let fault = |option: &str, fault| PlanError::LogOption {
            container: spec.name.clone(),
            option: option.to_owned(),
            fault,
        };
        let plain = spec.log_options().into_iter().map(|(name, text)| (name, Setting::Text(text)));
        let secret = (spec.features.secrets.iter().filter(|secret| secret.is_log_option))
            .map(|secret| (secret.name.clone(), Setting::Variable(variable_for(secret, index))));
        let mut options: BTreeMap<_, _> = plain.chain(secret).collect();
        options.remove(BUFFER_LIMIT);
        for (name, setting) in &options {
            match setting {
                _ if !router.accepts_option(name) => {
                    return Err(fault(
                        name,
                        "has a name that is invalid in the log router's configuration",
                    ));
                }
                Setting::Text(text) if text.contains(is_break) => {
                    return Err(fault(name, "has a line break or a control character"));
                }
                _ => {}
            }
        }
        if router == Router::FluentBit {
            // Fluent Bit refuses to start with a key that has no value.
            options.retain(|name, setting| {
                name.trim_end().contains(' ')
                    || !matches!(setting, Setting::Text(text) if text.trim().is_empty())
            });
        }
        let (keep, drop) = (options.remove("include-pattern"), options.remove("exclude-pattern"));
        let output = match options.remove(router.plugin_option()) {
            Some(plugin) => Some((plugin, options)),
            None if options.is_empty() => None,
            None => {
                return Err(fault(
                    router.plugin_option(),
                    "is missing; it names the output plugin",
                ));
            }
        };
        Ok(Self { name: spec.name.clone(), keep, drop, output })
    }
}

fn is_break(c: char) -> bool {
    c.is_control() && c != '\t'
}

fn is_one_line(text: &str) -> bool {
    !text.trim().is_empty() && !text.contains(is_break)
}
