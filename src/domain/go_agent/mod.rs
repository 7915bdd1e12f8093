//! Imports and writes the state file of the Go agent (upstream).
//!
//! Its records contain containers' secrets in plain text. They are never passed on, not even in an error.

mod bolt;
mod bolt_writer;
mod definition;
pub mod export;
#[cfg(any(test, feature = "fuzzing"))]
pub mod invariants;
mod json;
mod progress;
mod records;
#[cfg(test)]
pub mod tests;
mod volumes;

use std::io::{self, Read, Seek};

use jiff::Timestamp;
use serde_json::Value;

use self::bolt::{Database, Records};
use self::records::{RecordError, Time};
use crate::domain::config::Cluster;
use crate::domain::identity::{Identity, Placement};
use crate::domain::task::{Attached, Attachment, Definition, EbsVolume, ImageUse, Task, TaskArn};
use crate::domain::util::{error_chain, truncate};

/// The container in which upstream itself runs.
pub const AGENT_CONTAINER: &str = "ecs-agent";
/// The value of the container-name label of the Go agent's Service Connect relay.
const RELAY_CONTAINER: &str = "instance-service-connect-relay";
/// The Docker name of ecsd's relay once it has been handed back. It has none of the Go agent's labels.
pub const HANDED_BACK_RELAY: &str = "ecs-instance-service-connect-relay";

/// Whether a container is a relay that belongs to the Go agent. The last two arguments are its labels.
pub fn is_relay(docker_name: &str, name_in_task: &str, task_arn: &str) -> bool {
    docker_name == HANDED_BACK_RELAY || (name_in_task == RELAY_CONTAINER && is_own_task(task_arn))
}

/// The Go agent runs its relay and its EBS driver as internal tasks, unknown to ECS.
pub fn is_own_task(arn: &str) -> bool {
    arn.starts_with("arn:::::/")
}

#[derive(Debug, Default)]
pub struct GoAgentState {
    /// `None` if upstream never registered.
    pub identity: Option<Identity>,
    /// Each with the definition to store for it.
    pub tasks: Vec<(Task, String)>,
    /// The attachments that still need handling.
    pub attachments: Vec<Attachment>,
    pub manifest_timeline: Option<i64>,
    pub images: Vec<ImageUse>,
    /// The names of the images that have been pulled.
    pub pulled: Vec<String>,
    /// The time of the latest state change of any live task.
    pub last_activity: Option<Timestamp>,
    /// A message for each part that could not be read, with the consequence.
    pub import_errors: Vec<String>,
}

#[derive(Debug)]
pub enum ReadOutcome {
    Foreign,
    /// The file is too corrupt to identify the container instance.
    Damaged(String),
    GoAgentState(Box<GoAgentState>),
}

pub fn read(file: impl Read + Seek, now: Timestamp) -> io::Result<ReadOutcome> {
    let Some(Database { mut buckets, damage }) = bolt::read(file)? else {
        return Ok(ReadOutcome::Foreign);
    };
    if damage.is_empty() && !buckets.contains_key("metadata") {
        return Ok(ReadOutcome::Foreign);
    }
    let mut bucket = |name| buckets.remove(name).unwrap_or_default();
    let (metadata, tasks) = (bucket("metadata"), bucket("tasks"));
    let mut state = GoAgentState {
        identity: identity(&metadata),
        manifest_timeline: text(&metadata, "task-manifest-seq-num").and_then(|it| it.parse().ok()),
        ..GoAgentState::default()
    };
    match (damage.first(), &state.identity) {
        (Some(first), None) => return Ok(ReadOutcome::Damaged(first.to_string())),
        (None, None) if !tasks.is_empty() => {
            return Ok(ReadOutcome::Damaged("it has tasks, but no container instance".into()));
        }
        (Some(first), Some(_)) => state.import_errors.push(format!(
            "Part of the Go agent's state cannot be read ({first}); any tasks in it are not taken over"
        )),
        (None, _) => {}
    }
    let containers = bucket("containers");
    state.add_each("task", tasks, |state, json| state.add_task(json, &containers, now));
    for name in ["eniattachments", "resattachments"] {
        state.add_each("attachment", bucket(name), |state, json| state.add_attachment(json, now));
    }
    state.add_each("image", bucket("images"), |state, json| state.add_image(json, now));
    Ok(ReadOutcome::GoAgentState(state.into()))
}

fn text(metadata: &Records, key: &str) -> Option<String> {
    serde_json::from_slice(metadata.get(key)?).ok().filter(|text: &String| !text.is_empty())
}

/// The rest of the placement comes with the next registration.
fn identity(metadata: &Records) -> Option<Identity> {
    let instance_arn = text(metadata, "container-instance-arn")?;
    Some(Identity {
        configured_attributes: Default::default(),
        cluster: Cluster::new(text(metadata, "cluster-name")?),
        placement: Placement {
            region: instance_arn.split(':').nth(3).unwrap_or_default().to_owned(),
            ec2_instance_id: text(metadata, "ec2-instance-id"),
            ..Placement::default()
        },
        zone: text(metadata, "availability-zone"),
        instance_arn,
    })
}

impl GoAgentState {
    fn add_each(
        &mut self,
        what: &str,
        records: Records,
        add: impl Fn(&mut Self, Value) -> Result<(), RecordError>,
    ) {
        for (key, bytes) in records {
            if let Err(error) = records::parse(&bytes).and_then(|json| add(self, json)) {
                self.record_error(what, &key, &error, &format!("that {what} is not taken over"));
            }
        }
    }

    fn record_error(&mut self, what: &str, key: &str, error: &RecordError, outcome: &str) {
        // In a damaged page, what is taken for a key may be part of a record.
        let is_plain = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_~:".contains(c));
        self.import_errors.push(format!(
            "The Go agent's record of the {what} {} cannot be read ({}); {outcome}",
            if is_plain { truncate(key, 200) } else { "with a garbled key" },
            error_chain(error)
        ));
    }

    fn add_task(
        &mut self,
        mut json: Value,
        containers: &Records,
        now: Timestamp,
    ) -> Result<(), RecordError> {
        let record: records::Task = records::view(&json)?;
        if record.is_internal {
            return Ok(());
        }
        let arn = TaskArn::parse(&record.arn)?;
        let mut own = Vec::new();
        for copy in json.get_mut("Containers").and_then(Value::as_array_mut).into_iter().flatten() {
            own.push(self.latest_container_record(&arn, copy, containers)?);
        }
        let Definition { spec, json } = Definition::parse(&definition::of(&json, &record, &own))?;
        let task = progress::of(spec, &record, &own, now);
        if task.has_active_containers() {
            let times = own.iter().map(|it| it.started_at).chain([record.known_time]);
            self.last_activity = times.filter_map(Time::get).chain(self.last_activity).max();
        }
        self.tasks.push((task, json));
        Ok(())
    }

    /// A task's copy of a container may be stale, so it is replaced by the container's own record.
    fn latest_container_record(
        &mut self,
        arn: &TaskArn,
        copy: &mut Value,
        containers: &Records,
    ) -> Result<records::Container, RecordError> {
        let name = copy["Name"].as_str().unwrap_or_default();
        let key = format!("{}-{name}", arn.id());
        match containers.get(&key).map(|bytes| records::container(bytes, name)) {
            Some(Ok((json, container))) => {
                *copy = json;
                return Ok(container);
            }
            Some(Err(error)) => {
                self.record_error("container", &key, &error, "using the task's copy")
            }
            None => {}
        }
        records::view(copy)
    }

    fn add_attachment(&mut self, json: Value, now: Timestamp) -> Result<(), RecordError> {
        let record: records::Attachment = records::view(&json)?;
        let task = Some(&*record.task_arn).filter(|arn| !arn.is_empty());
        let task = task.map(TaskArn::parse).transpose()?;
        let expires_at = record.expires_at.get().unwrap_or(now);
        let what = if record.resource_type == EbsVolume::ATTACHMENT_TYPE {
            // Even a confirmed volume must be unmounted if its task never arrives.
            let has_task = self.tasks.iter().any(|(it, _)| Some(&it.spec.arn) == task.as_ref());
            let volume = EbsVolume::of(|name| record.properties.get(name).map(String::as_str));
            (!has_task).then_some(Attached::Volume(volume))
        } else if record.attach_sent || expires_at <= now {
            None
        } else {
            Some(Attached::Interface(record.mac_address.parse().map_err(|_| RecordError::Mac)?))
        };
        let arn = record.attachment_arn;
        self.attachments.extend(what.map(|what| Attachment { arn, what, task, expires_at }));
        Ok(())
    }

    fn add_image(&mut self, json: Value, now: Timestamp) -> Result<(), RecordError> {
        let record: records::ImageState = records::view(&json)?;
        let first = record.pulled_at.get().unwrap_or(now);
        let last = record.last_used_at.get().unwrap_or(first);
        for name in record.image.names {
            self.pulled.extend(record.pull_succeeded.then(|| name.clone()));
            self.images.push(ImageUse { id: record.image.id.clone(), name, first, last });
        }
        Ok(())
    }
}
