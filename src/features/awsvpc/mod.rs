//! awsvpc mode: a task with a network interface of its own, in its pause container's namespace.

mod bridge;
mod interface;
mod support;

use std::net::{IpAddr, Ipv4Addr};

use async_trait::async_trait;

use self::bridge::Bridge;
use super::pause::{self, PauseError};
use super::{Capability, Feature, FeatureContext, FeatureError, TaskHandle, enabled};
use crate::domain::config;
use crate::domain::task::{ContainerRequest, Eni, Mac, RequiredCapability, Task, TaskSpec};
use crate::domain::util::version;
use crate::health::Condition;
use crate::platform::docker::Docker;
use crate::platform::net::{NetError, Netlink};
use crate::state::TaskRegistry;

#[derive(Debug, thiserror::Error)]
pub enum UnsupportedHostError {
    #[error("the instance metadata names no VPC")]
    Vpc,
    #[error("the kernel lacks support")]
    Kernel(#[from] NetError),
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is this instance's primary network interface, which cannot be given to a task")]
struct PrimaryInterface(Mac);

pub struct Awsvpc {
    config: config::Awsvpc,
    vpc_id: String,
    subnet_id: String,
    primary_mac: Option<Mac>,
    has_trunking: bool,
    bridge: Bridge,
    docker: Docker,
    registry: TaskRegistry,
}

impl Awsvpc {
    pub async fn detect(host: &FeatureContext<'_>) -> Result<Self, UnsupportedHostError> {
        let placement = host.placement.clone();
        let (vpc_id, subnet_id) =
            placement.vpc_id.zip(placement.subnet_id).ok_or(UnsupportedHostError::Vpc)?;
        let has_vlans = support::check(&host.conditions.handle(Condition::Starting)).await?;
        Ok(Self {
            config: host.config.awsvpc.clone(),
            vpc_id,
            subnet_id,
            primary_mac: placement.primary_mac,
            has_trunking: has_vlans && host.config.awsvpc.trunking,
            bridge: Bridge::default(),
            docker: host.docker.clone(),
            registry: host.registry.clone(),
        })
    }

    async fn connect(
        &self,
        task: &Task,
        index: usize,
        eni: &Eni,
    ) -> Result<Ipv4Addr, FeatureError> {
        if Some(eni.mac) == self.primary_mac {
            return Err(PrimaryInterface(eni.mac).into());
        }
        let inside = Netlink::open(pause::network_of(&self.docker, task, index).await?).await?;
        let host = Netlink::in_host().await?;
        if self.config.block_imds {
            interface::block_instance_metadata(&inside).await?;
        }
        interface::attach(&host, &inside, eni).await?;
        let others = self.registry.live_tasks().into_iter();
        let known: Vec<_> = others.filter_map(|other| other.bridge_address).collect();
        Ok(self.bridge.connect(&host, &inside, &known, &self.config.local_routes).await?)
    }

    /// If the pause container has died, the kernel frees all this once the other containers have stopped.
    async fn disconnect(&self, task: &Task, index: usize, eni: &Eni) -> Result<(), FeatureError> {
        let inside = match pause::network_of(&self.docker, task, index).await {
            Err(PauseError::NotRunning) => return Ok(()),
            namespace => Netlink::open(namespace?).await?,
        };
        let disconnected = bridge::disconnect(&inside).await;
        Ok(interface::detach(&Netlink::in_host().await?, &inside, eni).await.and(disconnected)?)
    }
}

/// The task's ENI, if this is the pause container that owns its namespace.
fn held_by(spec: &TaskSpec, index: usize) -> Option<&Eni> {
    spec.eni.as_ref().filter(|_| spec.holds_a_network(index))
}

#[async_trait]
impl Feature for Awsvpc {
    fn capabilities(&self) -> Vec<Capability> {
        let features = [
            ("task-eni", true),
            ("task-eni.ipv6", true),
            ("task-eni-block-instance-metadata", self.config.block_imds),
            ("task-eni-trunking", self.has_trunking),
        ];
        let plugins =
            [("cni-plugin-version", true), ("branch-cni-plugin-version", self.has_trunking)];
        (enabled(features).map(Capability::new))
            .chain(enabled(plugins).map(|name| Capability::new(name).with_value(version::BUILD)))
            .chain([Capability::attribute("ecs.vpc-id", &self.vpc_id)])
            .chain([Capability::attribute("ecs.subnet-id", &self.subnet_id)])
            .collect()
    }

    fn provides(&self, required: &RequiredCapability) -> bool {
        *required == RequiredCapability::Awsvpc
    }

    /// Containers that join the pause container's network get its name, resolver and hosts file.
    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let Some(eni) = held_by(&task.spec, index) else { return Ok(()) };
        request.host_config.set("Dns", eni.name_servers.clone());
        request.host_config.set("DnsSearch", eni.search_domains.clone());
        if !eni.ipv6.is_empty() {
            request.host_config.insert("Sysctls", "net.ipv6.conf.all.disable_ipv6", "0");
        }
        if let Some(name) = &eni.hostname {
            request.config.set("Hostname", name.as_str());
            let is_listed = |address: &IpAddr| address.is_ipv4() || eni.is_ipv6_only();
            for address in eni.addresses().map(|address| address.addr()).filter(is_listed) {
                request.host_config.push("ExtraHosts", format!("{name}:{address}"));
            }
        }
        Ok(())
    }

    async fn set_up_network(
        &self,
        task: &Task,
        index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        let Some(eni) = held_by(&task.spec, index) else { return Ok(None) };
        self.connect(task, index, eni).await.map(Some)
    }

    async fn before_stop(
        &self,
        task: &Task,
        index: usize,
        _: &TaskHandle,
    ) -> Result<(), FeatureError> {
        let Some(eni) = held_by(&task.spec, index) else { return Ok(()) };
        self.disconnect(task, index, eni).await
    }
}
