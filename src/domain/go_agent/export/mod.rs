//! Writes ecsd's tasks as the Go agent's state, for `ecsd hand-back`.
//!
//! The Go agent does not prepare a saved task again, and exits on any record that it cannot read. So each
//! record is complete, and nothing is left in a state from which a container would be started.

mod container;
mod losses;
mod network;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::Timestamp;
use serde_json::{Value, json};

pub use self::losses::{Loss, cluster_setting, imds_block_losses, losses};
use super::bolt::Records;
use super::{HANDED_BACK_RELAY, RELAY_CONTAINER, bolt_writer};
use crate::domain::config::Cluster;
use crate::domain::identity::Identity;
use crate::domain::task::{KerberosLeases, PROXY_IMAGE, Task, TaskArn};
use crate::domain::util::version::COMPATIBLE_WITH;

/// The only directory of state that `ecs-init` mounts in the Go agent's container, and where it does so.
pub const HOST_DATA_DIRECTORY: &str = "/var/lib/ecs/data";
const DATA_DIRECTORY: &str = "/data";

pub struct Export<'a> {
    pub identity: &'a Identity,
    /// Spelled as the Go agent reads it from its settings, or it exits.
    pub cluster: Cluster,
    pub manifest_timeline: Option<i64>,
    pub tasks: &'a [Task],
    /// The tasks with state changes that ECS has yet to accept. The Go agent reports them again.
    pub unreported: BTreeSet<TaskArn>,
    /// The names of the images that have come from a registry.
    pub pulled_images: &'a BTreeSet<String>,
    pub host: HostFacts,
    pub now: Timestamp,
}

/// What the Go agent saves, and ecsd looks up when it needs it.
#[derive(Default)]
pub struct HostFacts {
    /// `None` if tasks have no cgroups.
    pub cgroups: Option<Cgroups>,
    /// The process of each running pause container, by Docker id.
    pub pause_processes: BTreeMap<String, u32>,
    /// The SSM agent of each container that runs one, by Docker id.
    pub exec_agents: BTreeMap<String, ExecProcess>,
    /// By task id.
    pub kerberos_leases: BTreeMap<String, KerberosLeases>,
    /// The Docker id of the Service Connect relay, if it is running.
    pub relay: Option<String>,
}

pub struct Cgroups {
    pub root: PathBuf,
    pub are_slices: bool,
}

pub struct ExecProcess {
    pub program: String,
    pub exec_id: String,
    pub pid: i32,
}

impl Export<'_> {
    /// The content of `agent.db`.
    pub fn state_file(&self) -> Vec<u8> {
        let mut buckets = Buckets::default();
        let Identity { instance_arn, placement, zone, .. } = self.identity;
        for (key, value) in [
            ("agent-version", Some(COMPATIBLE_WITH.to_owned())),
            ("cluster-name", Some(self.cluster.to_string())),
            ("container-instance-arn", Some(instance_arn.clone())),
            ("ec2-instance-id", placement.ec2_instance_id.clone()),
            ("availability-zone", zone.clone()),
            ("task-manifest-seq-num", self.manifest_timeline.map(|it| it.to_string())),
        ] {
            value.into_iter().for_each(|value| buckets.put("metadata", key, value.into()));
        }
        for task in self.tasks {
            let docker_names = task.containers.iter().map(|it| it.docker_name.as_str());
            buckets.put_task(task.spec.arn.id(), task::record(self, task), docker_names);
            if let Some(attachment) = network::eni_attachment(task, self.now) {
                buckets.put("eniattachments", task.spec.arn.id(), attachment);
            }
        }
        for (id, record) in self.image_records() {
            buckets.put("images", id, record);
        }
        if let Some(docker_id) = &self.host.relay {
            let id = format!("service-connect-relay-{docker_id:.32}");
            buckets.put_task(&id, self.relay_record(&id, docker_id), [HANDED_BACK_RELAY]);
        }
        bolt_writer::write(&buckets.0)
    }

    /// The content of `eni-ipam.db`, from which the Go agent's network plugin gives out addresses on
    /// `ecs-bridge`.
    pub fn address_leases(&self) -> Vec<u8> {
        let live = self.tasks.iter().filter(|task| task.is_live());
        let leases = live.filter_map(|task| Some((task.bridge_address?, task.spec.eni.as_ref()?)));
        let records = leases.zip(1u64..).map(|((address, eni), revision)| {
            let owner = eni.mac.to_string();
            (address.to_string(), [&revision.to_le_bytes(), owner.as_bytes()].concat())
        });
        bolt_writer::write(&[("IPAM", records.collect())].into())
    }

    /// Without a record, the Go agent would never remove the image of an adopted container.
    fn image_records(&self) -> impl Iterator<Item = (&str, Value)> {
        let mut names_by_id = BTreeMap::<_, BTreeSet<_>>::new();
        for (spec, container) in self.tasks.iter().flat_map(Task::each_container) {
            if let Some(id) = container::tracked_image_id(spec, container) {
                names_by_id.entry(id).or_default().insert(&spec.image);
            }
        }
        names_by_id.into_iter().map(|(id, names)| {
            let record = json!({
                "Image": {"ImageID": id, "Names": names}, "PulledAt": self.now, "LastUsedAt": self.now,
                "PullSucceeded": names.iter().all(|name| self.pulled_images.contains(*name)),
            });
            (id, record)
        })
    }

    /// The Go agent starts a relay only when a new task needs one. As its own task, ours is restarted if it
    /// exits.
    fn relay_record(&self, id: &str, docker_id: &str) -> Value {
        let (arn, policy) =
            (format!("arn:::::/{id}"), json!({"enabled": true, "restartAttemptPeriod": 60}));
        json!({
            "Arn": arn, "IsInternal": true, "LaunchType": "EC2", "NetworkMode": "host",
            "DesiredStatus": "RUNNING", "KnownStatus": "RUNNING", "KnownTime": self.now,
            "MemoryCPULimitsEnabled": self.host.cgroups.is_some(), "resources": {},
            "Containers": [{
                "Name": RELAY_CONTAINER, "taskARN": arn, "RuntimeID": docker_id, "Image": PROXY_IMAGE,
                "Essential": true, "desiredStatus": "RUNNING", "KnownStatus": "RUNNING",
                "TransitionDependencySet": {},
                "restartPolicy": policy, "restartTracker": {"restartPolicy": policy},
            }],
        })
    }
}

#[derive(Default)]
struct Buckets(BTreeMap<&'static str, Records>);

impl Buckets {
    fn put(&mut self, bucket: &'static str, key: &str, record: Value) {
        self.0.entry(bucket).or_default().insert(key.to_owned(), record.to_string().into());
    }

    /// A container that exists has a record of its own, besides the copy in its task's.
    fn put_task<'a>(&mut self, id: &str, task: Value, names: impl IntoIterator<Item = &'a str>) {
        for (container, docker_name) in super::json::items(&task["Containers"]).iter().zip(names) {
            if let Some(docker_id) = container["RuntimeID"].as_str() {
                let key = format!("{id}-{}", super::json::text(&container["Name"]));
                let record = json!({"DockerId": docker_id, "DockerName": docker_name, "Container": container});
                self.put("containers", &key, record);
            }
        }
        self.put("tasks", id, task);
    }
}
