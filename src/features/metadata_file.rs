//! The container metadata file, which is older than the metadata endpoint.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::files::{self, FileError};
use super::reason::prefixed;
use super::{Feature, FeatureContext, FeatureError, TaskHandle};
use crate::domain::task::{ContainerRequest, Observation, Task, TaskArn};
use crate::platform::aws::{HostAddress, Imds, ImdsError};
use crate::state::TaskRegistry;

const FILE: &str = "ecs-container-metadata.json";

pub struct MetadataFile {
    directory: PathBuf,
    has_selinux: bool,
    is_ipv6_only: bool,
    imds: Option<Arc<Imds>>,
    /// The fields with the host's addresses.
    addresses: OnceCell<Vec<(&'static str, String)>>,
    registry: TaskRegistry,
}

impl MetadataFile {
    pub fn new(host: &FeatureContext, has_selinux: bool) -> Self {
        Self {
            directory: host.config.host.data_dir.join("metadata"),
            has_selinux,
            is_ipv6_only: host.config.aws.is_ipv6_only,
            imds: host.imds.cloned(),
            addresses: OnceCell::new(),
            registry: host.registry.clone(),
        }
    }

    /// The cluster's name, where the ARN has it, and then the task's id.
    fn task_directory(&self, arn: &TaskArn) -> Result<PathBuf, FileError> {
        let (_, path) = arn.as_str().split_once('/').unwrap_or(("", arn.id()));
        path.split('/').try_fold(self.directory.clone(), |parent, name| files::child(&parent, name))
    }

    /// Returns the file's directory. If `seen` is given, the file's status is READY.
    async fn write(
        &self,
        task: &Task,
        index: usize,
        seen: Option<&Observation>,
    ) -> Result<PathBuf, FeatureError> {
        let (spec, container) = (&task.spec, &task.spec.containers[index]);
        let identity = self.registry.require_identity()?;
        let mut fields = json!({
            "Cluster": identity.cluster.as_str(),
            "ContainerInstanceARN": identity.instance_arn,
            "TaskARN": spec.arn.as_str(),
            "TaskDefinitionFamily": spec.family,
            "TaskDefinitionRevision": spec.revision,
            "ContainerName": container.name,
        });
        let mut set = |name: &str, value: Value| fields[name] = value;
        identity.zone.iter().for_each(|zone| set("AvailabilityZone", json!(zone)));
        // During an IMDS outage, containers start without the host's addresses.
        for (name, address) in
            self.addresses.get_or_try_init(|| self.fetch_addresses()).await.into_iter().flatten()
        {
            set(name, json!(address));
        }
        if let Some(seen) = seen {
            set("ContainerID", json!(seen.docker_id));
            set("DockerContainerName", json!(format!("/{}", task.containers[index].docker_name)));
            set("ImageID", json!(seen.image_id));
            set("ImageName", json!(container.image));
            set("Networks", networks(seen));
            set("MetadataFileStatus", json!("READY"));
            if !seen.bindings.is_empty() {
                set("PortMappings", ports(seen));
            }
        }
        let directory = files::child(&self.task_directory(&spec.arn)?, &container.name)?;
        files::write(&directory.join(FILE), format!("{fields:#}\n")).await?;
        Ok(directory)
    }

    async fn fetch_addresses(&self) -> Result<Vec<(&'static str, String)>, ImdsError> {
        let Some(imds) = &self.imds else { return Ok(Vec::new()) };
        let wanted: &[_] = match self.is_ipv6_only {
            true => &[("HostIPv6Address", HostAddress::Ipv6)],
            false => &[
                ("HostPrivateIPv4Address", HostAddress::PrivateIpv4),
                ("HostPublicIPv4Address", HostAddress::PublicIpv4),
            ],
        };
        let mut addresses = Vec::new();
        for &(field, kind) in wanted {
            addresses.extend(imds.address(kind).await?.map(|address| (field, address)));
        }
        Ok(addresses)
    }
}

fn ports(seen: &Observation) -> Value {
    let each = seen.bindings.iter().map(|binding| {
        json!({
            "ContainerPort": binding.port.number,
            "ContainerPortRange": "",
            "HostPort": binding.host_port,
            "BindIp": binding.host_address,
            "Protocol": binding.port.protocol.as_str(),
        })
    });
    each.collect()
}

fn networks(seen: &Observation) -> Value {
    let each = seen.networks.iter().map(|network| {
        let mut fields = json!({"NetworkMode": network.mode, "IPv4Addresses": [network.ipv4]});
        if let Some(address) = network.ipv6 {
            fields["IPv6Addresses"] = json!([address]);
        }
        fields
    });
    each.collect()
}

#[async_trait]
impl Feature for MetadataFile {
    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let container = &task.spec.containers[index];
        if container.kind.is_internal() {
            return Ok(());
        }

        let directory = self.write(task, index, None).await?;
        let inside = format!("/opt/ecs/metadata/{}", task.spec.arn.uuid_for(&container.name));
        request.bind(&directory, &inside, if self.has_selinux { &["Z"] } else { &[] });
        request.set_variable("ECS_CONTAINER_METADATA_FILE", &format!("{inside}/{FILE}"));
        Ok(())
    }

    async fn while_running(
        &self,
        task: &Task,
        index: usize,
        _: &TaskHandle,
    ) -> Result<(), FeatureError> {
        if task.spec.containers[index].kind.is_internal() {
            return Ok(());
        }

        let written = self.write(task, index, task.containers[index].observed.as_ref()).await;
        written.map(drop).map_err(|error| prefixed("cannot update its metadata file", error))
    }

    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        let Ok(path) = self.task_directory(&task.spec.arn) else { return Ok(()) };
        Ok(files::remove_directory(&path).await?)
    }
}
