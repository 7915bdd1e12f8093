//! Service Connect: a proxy beside each task, and one relay for all of them on the host.

mod admin;
mod image;
mod layout;
mod metrics;
mod redirect;
pub mod relay;

use std::collections::{BTreeMap, HashMap};
use std::iter::repeat_n;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use backon::Retryable;
use serde_json::json;
use tokio::sync::OnceCell;

use self::image::{ImageError, Stamp};
use self::layout::HostDirectories;
use self::relay::RelaySupervisor;
use super::pause::{self, PauseError};
use super::{Capability, Feature, FeatureContext, FeatureError, TaskFailure, TaskHandle};
use crate::domain::task::{
    self, Container, ContainerRequest, ContainerSpec, RequiredCapability, Status, Task, TaskArn,
};
use crate::domain::util::error_chain;
use crate::platform::docker::{Docker, DockerError};
use crate::state::TaskRegistry;

pub use self::metrics::MetricGroup;
#[cfg(test)]
pub use self::metrics::Series;

pub struct ServiceConnect {
    /// Whether the image was available at start-up, when the host's capabilities were registered.
    is_offered: bool,
    is_ipv6_only: bool,
    relay: RelaySupervisor,
    docker: Docker,
    registry: TaskRegistry,
    /// A task's containers stop concurrently, and all wait for the same drain request.
    drains: Mutex<HashMap<TaskArn, Arc<OnceCell<()>>>>,
}

impl ServiceConnect {
    pub async fn detect(host: &FeatureContext<'_>) -> Result<Self, DockerError> {
        let is_offered = match image::ensure(host.docker).await {
            Ok(_) => true,
            Err(ImageError::DockerUnavailable(error)) => return Err(error),
            Err(error) => {
                let text = format!("Service Connect is not offered: {}", error_chain(&error));
                if Stamp::now().await.has_tarball() {
                    tracing::warn!("{text}")
                } else {
                    tracing::info!("{text}")
                }
                false
            }
        };
        let (docker, registry) = (host.docker.clone(), host.registry.clone());
        let (is_ipv6_only, relay) = (host.config.aws.is_ipv6_only, RelaySupervisor::new(host));
        Ok(Self { is_offered, is_ipv6_only, relay, docker, registry, drains: Mutex::default() })
    }

    async fn configure_proxy(
        &self,
        task: &Task,
        config: &task::ServiceConnect,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        // Only the proxy waits for the relay, so images are pulled meanwhile.
        self.relay.until_healthy().await.map_err(|error| TaskFailure(error.into()))?;
        let identity = self.registry.require_identity()?;
        let logs_to_files = request.log_driver().is_none();
        HostDirectories(task.spec.arn.id())
            .add_mounts(request, &identity.instance_arn, logs_to_files)
            .await?;
        request.set_variable(
            "APPMESH_XDS_ENDPOINT",
            &format!("unix://{}", layout::xds_socket_inside()),
        );
        request.set_variable("ENVOY_ENABLE_IAM_AUTH_FOR_XDS", "0");
        request.set_variable("ECS_CONTAINER_INSTANCE_ARN", &identity.instance_arn);

        request.set_variable("APPNET_LISTENER_PORT_MAPPING", &config.chosen_ports_json());

        let mut addresses = BTreeMap::new();
        for spec in task.spec.containers.iter().filter(|spec| !spec.kind.is_internal()) {
            let address = match &task.spec.eni {
                // The proxy assumes the IPv4 loopback address.
                Some(eni) => eni.is_ipv6_only().then_some(Ipv6Addr::LOCALHOST.into()),
                None => Some(self.address_for_proxy(task, spec).await?),
            };
            addresses.extend(address.map(|address| (&spec.name, address)));
        }
        if !addresses.is_empty() {
            request.set_variable("APPNET_CONTAINER_IP_MAPPING", &json!(addresses).to_string());
        }
        Ok(())
    }

    async fn address_for_proxy(
        &self,
        task: &Task,
        spec: &ContainerSpec,
    ) -> Result<IpAddr, FeatureError> {
        let mut addresses = self.bridge_addresses(task, spec).await?.into_iter();
        let address = addresses.find(|address| address.is_ipv6() || !self.is_ipv6_only);
        let kind =
            if self.is_ipv6_only { "IPv6 address, and the host is IPv6-only" } else { "address" };
        Ok(address
            .ok_or_else(|| format!("Docker's bridge gave container {} no {kind}", spec.name))?)
    }

    /// The addresses that Docker gave to a container's pause container, IPv4 first.
    async fn bridge_addresses(
        &self,
        task: &Task,
        spec: &ContainerSpec,
    ) -> Result<Vec<IpAddr>, PauseError> {
        let pause = &task.containers[spec.network_of.ok_or(PauseError::NotRunning)?];
        Ok(self.docker.sandbox(pause.docker_ref()).await?.ok_or(PauseError::NotRunning)?.addresses)
    }

    async fn redirect(
        &self,
        task: &Task,
        index: usize,
        config: &task::ServiceConnect,
    ) -> Result<(), FeatureError> {
        let namespace = pause::network_of(&self.docker, task, index).await?;
        if let Some(eni) = &task.spec.eni {
            let ipv4 = eni.ipv4.first().copied().map(IpAddr::V4);
            for family in ipv4.into_iter().chain(eni.ipv6.first().copied().map(IpAddr::V6)) {
                redirect::by_nat(&namespace, config, family).await?;
            }
            return Ok(());
        }
        let proxy = &task.spec.containers[config.proxy];
        for address in self.bridge_addresses(task, proxy).await? {
            match proxy.network_of == Some(index) {
                true => redirect::by_tproxy(&namespace, config, address).await?,
                false => redirect::by_route(&namespace, config, address).await?,
            }
        }
        Ok(())
    }
}

fn running_proxy(task: &Task) -> Option<&Container> {
    let proxy = &task.containers[task.spec.service_connect.as_ref()?.proxy];
    (proxy.status == Status::Running).then_some(proxy)
}

/// Makes the proxy reject new inbound connections, so that clients use another task.
async fn drain(arn: &TaskArn) {
    let socket = HostDirectories(arn.id()).admin_socket();
    if let Err(error) = (|| admin::drain(&socket)).retry(repeat_n(Duration::from_secs(1), 2)).await
    {
        super::warn(arn, "Cannot drain its Service Connect proxy", &*error);
    }
}

pub fn image_digest(container: &ContainerSpec) -> Option<String> {
    (container.kind == task::ContainerKind::Proxy).then(image::current)??.digest
}

pub async fn proxy_metrics(task: &Task) -> Result<Vec<MetricGroup>, FeatureError> {
    // Before its first health check, a proxy may not be listening yet.
    if running_proxy(task).and_then(Container::health).is_none() {
        return Ok(Vec::new());
    }

    let socket = HostDirectories(task.spec.arn.id()).admin_socket();
    let text =
        admin::get(&socket, "/stats/prometheus?usedonly&filter=metrics_extension&delta").await;
    let text = text.map_err(|error| {
        format!("the request to its Service Connect proxy failed: {}", error_chain(&*error))
    })?;
    Ok(metrics::parse(&String::from_utf8_lossy(&text))?)
}

#[async_trait]
impl Feature for ServiceConnect {
    fn capabilities(&self) -> Vec<Capability> {
        Vec::from_iter(self.is_offered.then(|| Capability::new("service-connect-v1")))
    }

    /// True even without the image, so that `prepare` can say what is wrong with it.
    fn provides(&self, required: &RequiredCapability) -> bool {
        *required == RequiredCapability::ServiceConnect
    }

    async fn run(&self) {
        self.relay.supervise().await
    }

    /// The proxy's digest is known once its image is loaded. Without that image, no container is created.
    fn must_prepare_for(&self, spec: &task::TaskSpec, index: usize, step: task::Step) -> bool {
        spec.containers[index].kind == task::ContainerKind::Proxy || !step.gets_image()
    }

    async fn prepare(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        if spec.service_connect.is_none() {
            return Ok(());
        }

        image::ensure(&self.docker).await?;
        self.relay.request_start();
        Ok(())
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let Some(config) = &task.spec.service_connect else { return Ok(()) };
        if task.spec.holds_a_network(index) {
            for (name, address) in &config.hosts {
                request.host_config.push("ExtraHosts", format!("{name}:{address}"));
            }
        }
        if index == config.proxy {
            self.configure_proxy(task, config, request).await
        } else {
            Ok(())
        }
    }

    /// The rules belong to the namespace and disappear with it, so there is nothing to undo.
    async fn set_up_network(
        &self,
        task: &Task,
        index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        if let Some(config) = &task.spec.service_connect {
            self.redirect(task, index, config).await?;
        }
        Ok(None)
    }

    async fn before_stop(
        &self,
        task: &Task,
        index: usize,
        _: &TaskHandle,
    ) -> Result<(), FeatureError> {
        if !task.stopping || running_proxy(task).is_none() || task.has_longer_stop_delay_than(index)
        {
            return Ok(());
        }
        let arn = &task.spec.arn;
        let drained =
            self.drains.lock().expect("panics abort").entry(arn.clone()).or_default().clone();

        drained.get_or_init(|| drain(arn)).await;
        Ok(())
    }

    async fn clean_up(&self, Task { spec, .. }: &Task) -> Result<(), FeatureError> {
        if spec.service_connect.is_none() {
            return Ok(());
        }
        self.drains.lock().expect("panics abort").remove(&spec.arn);
        Ok(HostDirectories(spec.arn.id()).remove().await?)
    }
}
