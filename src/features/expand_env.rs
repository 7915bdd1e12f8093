//! `x-ecsd.expand-env`: replaces placeholders in a container's variables with facts of its host and task.

use std::iter::repeat_n;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use backon::Retryable;
use tokio::net::UdpSocket;

use super::reason::prefixed;
use super::{Capability, Feature, FeatureContext, FeatureError, TaskFailure};
use crate::domain::task::{ContainerRequest, Fact, Label, Port, Segment, Task};
use crate::platform::aws::{HostAddress, Imds};
use crate::state::TaskRegistry;

const IMDS_RETRIES: usize = 10;
/// From the ranges reserved for documentation, so only a default route matches them.
const ANY_IPV4_HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const ANY_IPV6_HOST: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);

#[derive(Debug, thiserror::Error)]
#[error("this host has no {0}")]
struct NoValue(Fact);

pub struct ExpandEnv {
    imds: Option<Arc<Imds>>,
    is_ipv6_only: bool,
    registry: TaskRegistry,
}

impl ExpandEnv {
    pub fn new(host: &FeatureContext) -> Self {
        Self {
            imds: host.imds.cloned(),
            is_ipv6_only: host.config.aws.is_ipv6_only,
            registry: host.registry.clone(),
        }
    }

    async fn expand(&self, task: &Task, index: usize, value: &str) -> Result<String, FeatureError> {
        let mut expanded = String::new();
        for segment in task.spec.containers[index].segments(value)? {
            expanded += &match segment {
                Segment::Text(text) => text.to_owned(),
                Segment::Fact(fact) => self.fact(task, fact).await?.ok_or(NoValue(fact))?,
                Segment::HostPort(port, mapping) => {
                    host_port(task, index, port, mapping)?.to_string()
                }
            };
        }
        Ok(expanded)
    }

    async fn fact(&self, task: &Task, fact: Fact) -> Result<Option<String>, FeatureError> {
        let identity = self.registry.require_identity()?;
        Ok(match fact {
            Fact::HostIp if self.imds.is_none() => Some(self.default_source().await?.to_string()),
            Fact::HostIp if self.is_ipv6_only => self.address(HostAddress::Ipv6).await?,
            Fact::HostIp => self.address(HostAddress::PrivateIpv4).await?,
            Fact::PublicIp => self.address(HostAddress::PublicIpv4).await?,
            Fact::InstanceId => identity.placement.ec2_instance_id.clone(),
            Fact::Zone => identity.zone.clone(),
            Fact::Region => Some(identity.placement.region.clone()),
            Fact::Cluster => Some(identity.cluster.name().to_owned()),
            Fact::TaskId => Some(task.spec.arn.id().to_owned()),
        })
    }

    async fn address(&self, kind: HostAddress) -> Result<Option<String>, FeatureError> {
        let Some(imds) = &self.imds else { return Ok(None) };
        let read = || imds.address(kind);
        Ok(read.retry(repeat_n(Duration::from_secs(1), IMDS_RETRIES)).await?)
    }

    /// The address from which the host reaches others. Connecting a UDP socket sends nothing.
    async fn default_source(&self) -> std::io::Result<IpAddr> {
        let (local, remote): (IpAddr, IpAddr) = match self.is_ipv6_only {
            true => (Ipv6Addr::UNSPECIFIED.into(), ANY_IPV6_HOST.into()),
            false => (Ipv4Addr::UNSPECIFIED.into(), ANY_IPV4_HOST.into()),
        };
        let socket = UdpSocket::bind((local, 0)).await?;
        socket.connect((remote, 9)).await?;
        Ok(socket.local_addr()?.ip())
    }
}

/// In host and awsvpc mode, other hosts connect to the container port itself.
fn host_port(task: &Task, index: usize, port: Port, mapping: usize) -> Result<u16, FeatureError> {
    let spec = &task.spec.containers[index];
    if task.spec.eni.is_some() || spec.docker_network_mode() == Some("host") {
        return Ok(port.number);
    }
    let publisher = &task.containers[spec.network_of.unwrap_or(index)];
    let offset = port.number - spec.ports[mapping].container_ports().start();
    let number = publisher.host_ports.get(mapping).and_then(|first| first.checked_add(offset));
    Ok(number.ok_or_else(|| format!("{port} has no host port"))?)
}

#[async_trait]
impl Feature for ExpandEnv {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::for_label(Label::ExpandEnv)]
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let spec = &task.spec.containers[index];
        if !spec.extensions().expands_variables {
            return Ok(());
        }
        let written = request.clone();
        for (name, value) in Vec::from_iter(written.each_variable()) {
            let failed = |error| {
                let what = format!("container {} cannot expand its variable {name}", spec.name);
                TaskFailure(prefixed(format!("ResourceInitializationError: {what}"), error))
            };
            let expanded = self.expand(task, index, value).await.map_err(failed)?;
            if expanded != value {
                request.set_variable(name, &expanded);
            }
        }
        Ok(())
    }
}
