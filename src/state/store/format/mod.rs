//! Format 1 of the JSON in the state file.
//!
//! These records are separate from the domain types on purpose: a field added there does not compile until it
//! is added here, and no rename there can change what is on disk. Once released, a field here is never
//! renamed or removed, and a new one needs a default.
//!
//! The exceptions are `Status`, `StopCode`, `HeldSignal` and `MemoryLimit`, whose own names are stored.

mod observation;

mod report;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::observation::ObservationRecord;
use crate::domain::config::Cluster;
use crate::domain::identity::{Identity, Placement};
use crate::domain::task::*;

pub use report::{report_from, report_to};

pub type FormatError = Box<dyn std::error::Error + Send + Sync>;

pub fn to_json(record: &impl Serialize) -> String {
    serde_json::to_string(record).expect("records have only strings for keys")
}

fn status_from(name: &str) -> Result<Status, FormatError> {
    Status::named(name).ok_or_else(|| format!("{name:?} is not a status").into())
}

#[derive(Serialize, Deserialize)]
struct IdentityRecord {
    cluster: String,
    container_instance_arn: String,
    region: String,
    ec2_instance_id: Option<String>,
    zone: Option<String>,
    zone_id: Option<String>,
    vpc_id: Option<String>,
    subnet_id: Option<String>,
    primary_mac: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    configured_attributes: BTreeSet<String>,
}

pub fn identity_to(identity: &Identity) -> String {
    let Identity { cluster, instance_arn, zone, placement, configured_attributes } =
        identity.clone();
    let Placement { region, ec2_instance_id, zone_id, vpc_id, subnet_id, primary_mac } = placement;
    to_json(&IdentityRecord {
        cluster: cluster.to_string(),
        container_instance_arn: instance_arn,
        region,
        ec2_instance_id,
        zone,
        zone_id,
        vpc_id,
        subnet_id,
        primary_mac: primary_mac.map(|mac| mac.to_string()),
        configured_attributes,
    })
}

pub fn identity_from(json: &str) -> Result<Identity, FormatError> {
    let record: IdentityRecord = serde_json::from_str(json)?;
    let placement = Placement {
        region: record.region,
        ec2_instance_id: record.ec2_instance_id,
        zone_id: record.zone_id,
        vpc_id: record.vpc_id,
        subnet_id: record.subnet_id,
        primary_mac: record.primary_mac.map(|mac| mac.parse()).transpose()?,
    };
    Ok(Identity {
        cluster: Cluster::new(record.cluster),
        instance_arn: record.container_instance_arn,
        zone: record.zone,
        configured_attributes: record.configured_attributes,
        placement,
    })
}

/// Has either a MAC address or a volume.
#[derive(Serialize, Deserialize)]
struct AttachmentRecord {
    arn: String,
    mac: Option<String>,
    /// Id, device, directory and file system.
    volume: Option<[String; 4]>,
    task: Option<String>,
    expires_at: Timestamp,
}

pub fn attachment_to(attachment: &Attachment) -> String {
    let Attachment { arn, what, task, expires_at } = attachment.clone();
    let (mac, volume) = match what {
        Attached::Interface(mac) => (Some(mac.to_string()), None),
        Attached::Volume(EbsVolume { id, device, directory, file_system }) => {
            (None, Some([id, device, directory, file_system]))
        }
    };
    to_json(&AttachmentRecord {
        arn,
        mac,
        volume,
        task: task.map(|task| task.to_string()),
        expires_at,
    })
}

pub fn attachment_from(json: &str) -> Result<Attachment, FormatError> {
    let AttachmentRecord { arn, mac, volume, task, expires_at } = serde_json::from_str(json)?;
    let what = match volume {
        Some([id, device, directory, file_system]) => {
            Attached::Volume(EbsVolume { id, device, directory, file_system })
        }
        None => Attached::Interface(mac.unwrap_or_default().parse()?),
    };
    Ok(Attachment { arn, what, task: task.as_deref().map(TaskArn::parse).transpose()?, expires_at })
}

/// Saved from the import of upstream's state until the takeover is complete.
#[derive(Debug, Default, PartialEq)]
pub struct Takeover {
    /// When upstream last saw a state change in a task that is still live.
    pub last_activity: Option<Timestamp>,
    pub images: Vec<ImageUse>,
}

#[derive(Serialize, Deserialize)]
struct TakeoverRecord {
    last_activity: Option<Timestamp>,
    /// Id, name, first use and last use.
    images: Vec<(String, String, Timestamp, Timestamp)>,
}

pub fn takeover_to(Takeover { last_activity, images }: &Takeover) -> String {
    let image = |ImageUse { id, name, first, last }| (id, name, first, last);
    let images = images.iter().cloned().map(image).collect();
    to_json(&TakeoverRecord { last_activity: *last_activity, images })
}

pub fn takeover_from(json: &str) -> Result<Takeover, FormatError> {
    let TakeoverRecord { last_activity, images } = serde_json::from_str(json)?;
    let image = |(id, name, first, last)| ImageUse { id, name, first, last };
    Ok(Takeover { last_activity, images: images.into_iter().map(image).collect() })
}

/// The part of a task that is saved as it changes. Equal values need no new save.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Progress(String);

impl Progress {
    pub fn of(task: &Task) -> Self {
        let id = |id: &Option<CredentialsId>| id.as_ref().map(|id| id.expose().to_owned());
        Self(to_json(&TaskRecord {
            status: task.status.name().into(),
            reported: task.reported.name().into(),
            stopping: task.stopping,
            stop_reason: task.stop_reason.clone(),
            stop_cause: task.stop_cause.clone(),
            stop_code: task.stop_code,
            task_role_arn: task.task_role_arn.clone(),
            execution_role_arn: task.execution_role_arn.clone(),
            admitted: task.admitted,
            task_role: id(&task.task_role),
            execution_role: id(&task.execution_role),
            bridge_address: task.bridge_address,
            pull_started_at: task.pull_started_at,
            pull_stopped_at: task.pull_stopped_at,
            execution_stopped_at: task.execution_stopped_at,
            stopped_at: task.stopped_at,
            containers: task.containers.iter().map(ContainerRecord::of).collect(),
        }))
    }

    #[cfg(test)]
    pub fn restore(&self, definition: &str) -> Result<Task, FormatError> {
        task_from(definition, &self.0)
    }

    pub(super) fn as_json(&self) -> &str {
        &self.0
    }
}

#[derive(Serialize, Deserialize)]
struct TaskRecord {
    status: String,
    reported: String,
    stopping: bool,
    stop_reason: Option<String>,
    stop_cause: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop_code: Option<StopCode>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    task_role_arn: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    execution_role_arn: Option<String>,
    admitted: bool,
    task_role: Option<String>,
    execution_role: Option<String>,
    bridge_address: Option<Ipv4Addr>,
    pull_started_at: Option<Timestamp>,
    pull_stopped_at: Option<Timestamp>,
    execution_stopped_at: Option<Timestamp>,
    stopped_at: Option<Timestamp>,
    containers: Vec<ContainerRecord>,
}

pub fn task_from(definition: &str, progress: &str) -> Result<Task, FormatError> {
    task_with(Definition::parse(&serde_json::from_str(definition)?)?.spec.into(), progress)
}

/// A stopped task comes back compacted.
pub fn task_with(spec: Arc<TaskSpec>, progress: &str) -> Result<Task, FormatError> {
    let record: TaskRecord = serde_json::from_str(progress)?;
    if record.containers.len() != spec.containers.len() {
        return Err("its containers do not match its definition".into());
    }
    let mut task = Task {
        spec,
        containers: record
            .containers
            .into_iter()
            .map(ContainerRecord::restore)
            .collect::<Result<_, _>>()?,
        status: status_from(&record.status)?,
        reported: status_from(&record.reported)?,
        stopping: record.stopping,
        stop_reason: record.stop_reason,
        stop_cause: record.stop_cause,
        stop_code: record.stop_code,
        task_role_arn: record.task_role_arn,
        execution_role_arn: record.execution_role_arn,
        admitted: record.admitted,
        task_role: record.task_role.as_deref().map(CredentialsId::new),
        execution_role: record.execution_role.as_deref().map(CredentialsId::new),
        bridge_address: record.bridge_address,
        pull_started_at: record.pull_started_at,
        pull_stopped_at: record.pull_stopped_at,
        execution_stopped_at: record.execution_stopped_at,
        stopped_at: record.stopped_at,
        scratch: Default::default(),
    };
    task.compact_if_stopped();
    Ok(task)
}

#[derive(Serialize, Deserialize)]
struct ContainerRecord {
    docker_name: String,
    endpoint_id: String,
    status: String,
    reported: String,
    image_digest: Option<String>,
    /// Separate from `image_digest`, so that it is not reported after a restart either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    digest_to_pull: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_pulled: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    host_ports: Vec<u16>,
    pull_failure: Option<String>,
    failure: Option<String>,
    exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start_asked_of: Option<Timestamp>,
    started_at: Option<Timestamp>,
    restarts: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    last_exit_code: Option<i32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    restart_asked_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop_asked_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    held_signal: Option<HeldSignal>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kill_at: Option<Timestamp>,
    oom_limit: Option<MemoryLimit>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_oom_limit_shared: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    oom_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    oom_kills: Option<u64>,
    #[serde(default)]
    is_provisioned: bool,
    observed: Option<ObservationRecord>,
    /// The managed agent: whether it is running, and the reason.
    agent: Option<(bool, String)>,
    #[serde(default)]
    has_agent_news: bool,
}

impl ContainerRecord {
    fn of(container: &Container) -> Self {
        Self {
            docker_name: container.docker_name.clone(),
            endpoint_id: container.endpoint_id.expose().into(),
            status: container.status.name().into(),
            reported: container.reported.name().into(),
            image_digest: container.image_digest.clone(),
            host_ports: container.host_ports.clone(),
            pull_failure: container.pull_failure.as_ref().map(Failure::to_string),
            failure: container.failure.as_ref().map(Failure::to_string),
            exit_code: container.exit_code,
            start_asked_of: container.start_asked_of,
            started_at: container.started_at,
            restarts: container.restarts,
            last_exit_code: container.last_exit_code,
            restart_asked_at: container.restart_asked_at,
            stop_asked_at: container.stop_asked_at,
            held_signal: container.held_signal,
            kill_at: container.kill_at,
            oom_limit: container.oom_limit,
            is_oom_limit_shared: container.is_oom_limit_shared,
            oom_at: container.oom_at,
            oom_kills: container.oom_kills,
            digest_to_pull: container.digest_to_pull.clone(),
            was_pulled: container.was_pulled,
            is_provisioned: container.is_provisioned,
            observed: container.observed.clone().map(ObservationRecord::of),
            agent: container.agent.clone().map(|agent| (agent.is_running, agent.reason)),
            has_agent_news: container.has_unreported_agent_status,
        }
    }

    fn restore(self) -> Result<Container, FormatError> {
        Ok(Container {
            docker_name: self.docker_name,
            endpoint_id: EndpointId::new(&self.endpoint_id),
            status: status_from(&self.status)?,
            reported: status_from(&self.reported)?,
            image_digest: self.image_digest,
            host_ports: self.host_ports,
            pull_failure: self.pull_failure.map(Failure),
            failure: self.failure.map(Failure),
            exit_code: self.exit_code,
            start_asked_of: self.start_asked_of,
            started_at: self.started_at,
            restarts: self.restarts,
            last_exit_code: self.last_exit_code,
            restart_asked_at: self.restart_asked_at,
            stop_asked_at: self.stop_asked_at,
            held_signal: self.held_signal,
            kill_at: self.kill_at,
            oom_limit: self.oom_limit,
            is_oom_limit_shared: self.is_oom_limit_shared,
            oom_at: self.oom_at,
            oom_kills: self.oom_kills,
            digest_to_pull: self.digest_to_pull,
            was_pulled: self.was_pulled,
            is_provisioned: self.is_provisioned,
            observed: self.observed.map(ObservationRecord::restore).transpose()?,
            agent: self.agent.map(|(is_running, reason)| AgentStatus { is_running, reason }),
            has_unreported_agent_status: self.has_agent_news,
            scratch: Default::default(),
        })
    }
}
