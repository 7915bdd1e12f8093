//! What the host registers with ECS.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use super::reader::Reader;
use super::values::{self, ParseWarning, Parsed, ParsedValue};
use super::{INTROSPECTION_PORT, TASK_PORT, collections, keys};

const LOG_DRIVERS: [&str; 11] = [
    "json-file",
    "syslog",
    "awslogs",
    "fluentd",
    "none",
    "journald",
    "gelf",
    "splunk",
    "logentries",
    "sumologic",
    "awsfirelens",
];

#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    /// `None` if no cluster is set, which is not the same as setting `default`.
    pub cluster: Option<Cluster>,
    /// ECS Anywhere: the host is not on EC2.
    pub is_external: bool,
    pub attributes: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    /// Whether the EC2 instance's tags are added. `tags` wins on a conflict.
    pub propagates_tags: bool,
    pub reserved_memory_mib: u32,
    pub reserved_cpu_units: u32,
    pub reserved_tcp_ports: Vec<u16>,
    pub reserved_udp_ports: Vec<u16>,
    pub detailed_os: Option<String>,
    pub log_drivers: Vec<&'static str>,
    pub privileged: bool,
    pub selinux: bool,
    pub apparmor: bool,
    pub task_roles: bool,
    pub task_roles_on_host_network: bool,
}

impl Instance {
    pub(super) fn read(r: &mut Reader) -> Self {
        Self {
            cluster: r.get(keys::CLUSTER, Cluster::parse),
            is_external: r.flag("ECS_EXTERNAL", false),
            attributes: r.get(keys::ATTRIBUTES, attributes).unwrap_or_default(),
            tags: r.get("ECS_CONTAINER_INSTANCE_TAGS", collections::map).unwrap_or_default(),
            propagates_tags: r.get_or(
                "ECS_CONTAINER_INSTANCE_PROPAGATE_TAGS_FROM",
                "none",
                values::one_of(&[("none", false), ("ec2_instance", true)]),
            ),
            reserved_memory_mib: r.get_or("ECS_RESERVED_MEMORY", "0", values::mebibytes),
            reserved_cpu_units: r.get_or("ECSD_RESERVED_CPU", "0", values::cpu_units),
            reserved_tcp_ports: r.get_or(
                "ECS_RESERVED_PORTS",
                "[22,2375,2376,51678,51679]",
                tcp_ports,
            ),
            reserved_udp_ports: r.get("ECS_RESERVED_PORTS_UDP", ports).unwrap_or_default(),
            detailed_os: r.get("ECS_DETAILED_OS_FAMILY", values::text),
            log_drivers: r.get_or(
                "ECS_AVAILABLE_LOGGING_DRIVERS",
                r#"["json-file","syslog","awslogs","fluentd","none"]"#,
                log_drivers,
            ),
            privileged: !r.flag("ECS_DISABLE_PRIVILEGED", false),
            selinux: r.flag("ECS_SELINUX_CAPABLE", false),
            apparmor: r.flag("ECS_APPARMOR_CAPABLE", false),
            task_roles: r.flag("ECS_ENABLE_TASK_IAM_ROLE", true),
            task_roles_on_host_network: r.flag("ECS_ENABLE_TASK_IAM_ROLE_NETWORK_HOST", true),
        }
    }
}

fn attributes(text: &str) -> Parsed<BTreeMap<String, String>> {
    let parsed = collections::map(text)?;
    let is_template = |text: &String| text.contains(['$', '{', '<']);
    match parsed
        .value
        .iter()
        .find(|(name, value)| name.is_empty() || is_template(name) || is_template(value))
    {
        Some((name, _)) => Err(format!(
            "the attribute {name:?} looks like a template that was not filled in; write its value"
        )),
        None => Ok(parsed),
    }
}

fn ports(text: &str) -> Parsed<Vec<u16>> {
    collections::list_of(text, |port| {
        // Some generators write every number with a decimal point.
        let whole = port.strip_suffix(".0").unwrap_or(port);
        whole.parse().map_err(|_| format!("{port} is not a port; write a list such as [22,9100]"))
    })
}

fn tcp_ports(text: &str) -> Parsed<Vec<u16>> {
    let parsed = ports(text)?;
    if parsed.value.is_empty() {
        return Err("name at least one port".into());
    }
    if [INTROSPECTION_PORT, TASK_PORT].iter().all(|port| parsed.value.contains(port)) {
        return Ok(parsed);
    }
    let (ports, own) =
        (format!("{:?}", parsed.value), format!("{INTROSPECTION_PORT} and {TASK_PORT}"));
    let text = format!("replaces the default list with {ports}; add the agent's own ports, {own}");
    values::repaired(parsed.value, text, ports)
}

fn log_drivers(text: &str) -> Parsed<Vec<&'static str>> {
    let list = collections::list(text)?;
    let (mut drivers, mut warnings) =
        (Vec::new(), Vec::from_iter(list.warning.map(|warning| warning.text)));
    let mut is_loss = false;
    for written in &list.value {
        let name = written.trim().to_lowercase().replace('_', "-");
        let name = if name.starts_with("cloudwatch") { "awslogs" } else { &name };
        match LOG_DRIVERS.into_iter().find(|driver| *driver == name) {
            Some(driver) => {
                warnings.extend(
                    (driver != written)
                        .then(|| format!("names {written}, which was read as {driver}")),
                );
                drivers.extend((!drivers.contains(&driver)).then_some(driver));
            }
            None => {
                is_loss = true;
                warnings.push(format!("names the unknown driver {written}, which was left out"));
            }
        }
    }
    if drivers.is_empty() {
        return Err(format!("name at least one of {}", LOG_DRIVERS.join(", ")));
    }
    let warning =
        ParseWarning { text: warnings.join(", and "), used: Some(format!("{drivers:?}")), is_loss };
    Ok(ParsedValue { value: drivers, warning: (!warnings.is_empty()).then_some(warning) })
}
