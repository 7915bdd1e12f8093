//! A task's definition, as ECS sent it. None of it changes while the task runs.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::overlay::DockerObject;
use super::{
    ContainerFeatures, Eni, KerberosLeases, LogRouter, PortMapping, ServiceConnect, TaskArn,
    VolumeSource,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub arn: TaskArn,
    pub family: String,
    pub revision: String,
    pub vcpus: Option<f64>,
    pub memory_mib: Option<u64>,
    pub pid_mode: Option<String>,
    pub ipc_mode: Option<String>,
    pub launch_type: Option<String>,
    pub service_name: Option<String>,
    /// The containers of the task definition, followed by the pause containers.
    pub containers: Vec<ContainerSpec>,
    pub volumes: BTreeMap<String, VolumeSource>,
    pub eni: Option<Eni>,
    pub service_connect: Option<ServiceConnect>,
    pub proxy: Option<Box<ProxyConfiguration>>,
    pub associations: Vec<Association>,
    /// The leases that the Go agent took for this task.
    pub inherited_leases: KerberosLeases,
    pub required_capabilities: Vec<RequiredCapability>,
    /// The label from which the task can be recovered.
    pub outline: String,
}

/// As ECS sent it. The feature validates it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyConfiguration {
    pub kind: String,
    pub properties: BTreeMap<String, String>,
}

impl ProxyConfiguration {
    /// The comma-separated values of a property.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let values = self.properties.get(name).into_iter().flat_map(|text| text.split(','));
        values.map(str::trim).filter(|value| !value.is_empty())
    }
}

/// A device that ECS has assigned to some of the task's containers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Association {
    pub kind: String,
    pub name: String,
    pub containers: Vec<String>,
    /// Opaque to the agent.
    pub content: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContainerKind {
    #[default]
    Normal,
    /// The Service Connect sidecar: ECS's container, with the host's image.
    Proxy,
    /// Holds a network namespace, which is provisioned once it runs.
    NetworkPause,
    /// Holds the task's PID and IPC namespaces.
    NamespacePause,
}

impl ContainerKind {
    /// Upstream's names for the container's type and its steady state.
    pub fn upstream_names(self) -> (&'static str, &'static str) {
        match self {
            Self::Normal | Self::Proxy => ("NORMAL", "RUNNING"),
            Self::NetworkPause => ("CNI_PAUSE", "RESOURCES_PROVISIONED"),
            Self::NamespacePause => ("NAMESPACE_PAUSE", "RUNNING"),
        }
    }

    /// Pause containers are internal: they are never reported to ECS.
    pub fn is_internal(self) -> bool {
        matches!(self, Self::NetworkPause | Self::NamespacePause)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ContainerSpec {
    pub name: String,
    pub kind: ContainerKind,
    pub arn: Option<String>,
    pub image: String,
    pub essential: bool,
    /// In 1/1024 of a CPU.
    pub cpu_units: u64,
    pub memory_mib: Option<u64>,
    pub command: Option<Vec<String>>,
    pub entry_point: Option<Vec<String>>,
    pub environment: BTreeMap<String, String>,
    pub ports: Vec<PortMapping>,
    /// The pause container whose network this one joins, and which publishes its ports.
    pub network_of: Option<usize>,
    pub mounts: Vec<MountPoint>,
    pub volumes_from: Vec<VolumesFrom>,
    pub links: Vec<Link>,
    /// Includes what `volumes_from` and `links` imply.
    pub dependencies: Vec<Dependency>,
    /// How long others wait for this container to complete or become healthy.
    pub start_timeout: Option<Duration>,
    pub stop_timeout: Option<Duration>,
    pub has_health_check: bool,
    pub restart_policy: Option<RestartPolicy>,
    #[serde(skip)]
    pub docker: DockerOverlay,
    /// A copy from `docker`, which is dropped when the task stops. `None` for Docker's default driver.
    pub log_destination: Option<LogDestination>,
    pub features: ContainerFeatures,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct DockerOverlay {
    /// The API version that the two objects were written for.
    pub api_version: Option<String>,
    pub config: DockerObject,
    pub host_config: DockerObject,
}

/// Where a container's output goes. Other log options are left out, since they may hold secrets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogDestination {
    pub driver: String,
    /// This and the rest are for `awslogs`. Without a stream, Docker uses the container's id.
    pub region: Option<String>,
    pub group: Option<String>,
    pub stream: Option<String>,
}

impl DockerOverlay {
    pub(super) fn log_destination(&self) -> Option<LogDestination> {
        let config = self.host_config.child("LogConfig");
        let option = |name| config.child("Config").text(name).map(str::to_owned);
        Some(LogDestination {
            driver: config.text("Type")?.to_owned(),
            region: option("awslogs-region"),
            group: option("awslogs-group"),
            stream: option("awslogs-stream"),
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountPoint {
    pub volume: String,
    pub path: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumesFrom {
    pub container: String,
    pub read_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub container: String,
    pub alias: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub container: String,
    pub condition: Condition,
}

impl Dependency {
    /// As ECS sends it.
    pub fn to_json(&self) -> Value {
        json!({"containerName": self.container, "condition": self.condition.name()})
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    Create,
    Start,
    Complete,
    Success,
    Healthy,
    /// Only for pause containers, so no task definition can name it.
    Provisioned,
}

impl Condition {
    const NAMED: [Self; 5] =
        [Self::Create, Self::Start, Self::Complete, Self::Success, Self::Healthy];

    pub fn name(self) -> &'static str {
        ["CREATE", "START", "COMPLETE", "SUCCESS", "HEALTHY", "PROVISIONED"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::NAMED.into_iter().find(|condition| condition.name() == name)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestartPolicy {
    pub ignored_exit_codes: Vec<i32>,
    /// A container that ran for less than this is not restarted.
    pub attempt_period: Duration,
}

impl RestartPolicy {
    /// As ECS sends it.
    pub fn to_json(&self) -> Value {
        json!({
            "enabled": true,
            "ignoredExitCodes": self.ignored_exit_codes,
            "restartAttemptPeriod": self.attempt_period.as_secs(),
        })
    }
}

/// Something that not every host provides. A task runs only if features provide all that it requires.
///
/// The `Display` text completes "the task requires ...".
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RequiredCapability {
    Awsvpc,
    ServiceConnect,
    SeveralInterfaces,
    NetworkMode(String),
    SharedNamespace(String),
    VolumeType(String),
    Attachment(String),
    Device(String),
    ManagedAgent(String),
    RegistryLogin(String),
    LogLogin(String),
    Secret(String),
    EnvironmentFile(String),
    Gpu,
    SharedGpu(String),
    Mps,
    AppMesh,
    CredentialSpecs,
    FaultInjection,
}

impl fmt::Display for RequiredCapability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Awsvpc => f.write_str("networkMode=awsvpc"),
            Self::ServiceConnect => f.write_str("Service Connect"),
            Self::SeveralInterfaces => f.write_str("more than one network interface"),
            Self::NetworkMode(mode) => write!(f, "networkMode={mode}"),
            Self::SharedNamespace(field) => write!(f, "{field}=task"),
            Self::VolumeType(kind) => write!(f, "a volume of type {kind}"),
            Self::Attachment(kind) => write!(f, "an attachment of type {kind}"),
            Self::Device(kind) => write!(f, "a device of type {kind}"),
            Self::ManagedAgent(name) => write!(f, "the managed agent {name}"),
            Self::RegistryLogin(kind) => write!(f, "registryAuthentication of type {kind}"),
            Self::LogLogin(kind) => write!(f, "the logsAuthStrategy {kind}"),
            Self::Secret(name) => write!(f, "an unknown provider or type for the secret {name}"),
            Self::EnvironmentFile(kind) => write!(f, "environmentFiles of type {kind}"),
            Self::Gpu => f.write_str("a GPU (ECS_ENABLE_GPU_SUPPORT is not true)"),
            Self::SharedGpu(id) => {
                write!(
                    f,
                    "a GPU that is assigned neither to one container nor to several that use MPS ({id})"
                )
            }
            Self::Mps => f.write_str("GPU sharing through nvidia-mps.service"),
            Self::AppMesh => f.write_str("an App Mesh proxyConfiguration"),
            Self::CredentialSpecs => {
                f.write_str("gMSA credentialSpecs (ECS_GMSA_SUPPORTED is not true)")
            }
            Self::FaultInjection => f.write_str("fault injection"),
        }
    }
}

impl TaskSpec {
    pub fn index_of(&self, container: &str) -> Option<usize> {
        self.containers.iter().position(|spec| spec.name == container)
    }

    /// The mappings that Docker binds host ports for when it starts this container.
    pub fn published_ports(&self, index: usize) -> &[PortMapping] {
        let spec = &self.containers[index];
        if spec.network_of.is_some() { &[] } else { &spec.ports }
    }

    /// The indices of all but the pause containers.
    pub fn known_to_ecs(&self) -> impl Iterator<Item = usize> {
        (0..self.containers.len()).filter(|&index| !self.containers[index].kind.is_internal())
    }

    pub fn log_router(&self) -> Option<(usize, &LogRouter)> {
        let mut containers = self.containers.iter().enumerate();
        containers.find_map(|(index, spec)| Some((index, spec.features.log_router.as_ref()?)))
    }

    pub fn volumes_of(&self, index: usize) -> impl Iterator<Item = (&String, &VolumeSource)> {
        let mounts = &self.containers[index].mounts;
        self.volumes.iter().filter(|(name, _)| mounts.iter().any(|mount| mount.volume == **name))
    }

    /// Whether the container waits for any container but a pause container.
    pub fn depends_on_user_container(&self, index: usize) -> bool {
        let targets = self.containers[index].dependencies.iter();
        let mut targets = targets.filter_map(|on| self.index_of(&on.container));
        targets.any(|target| !self.containers[target].kind.is_internal())
    }

    pub fn has_fault_injection(&self) -> bool {
        self.required_capabilities.contains(&RequiredCapability::FaultInjection)
    }

    pub fn has_mounts_by_the_agent(&self) -> bool {
        self.volumes.values().any(VolumeSource::is_mounted_by_the_agent)
    }

    /// The pause container of an awsvpc task.
    pub fn network_pause(&self) -> Option<usize> {
        (0..self.containers.len()).find(|&index| self.holds_a_network(index))
    }

    /// The pause container that gets the task's ENI. `None` unless the task is awsvpc.
    pub fn eni_pause(&self) -> Option<usize> {
        self.network_pause().filter(|_| self.eni.is_some())
    }

    /// ECS puts the task's mode in each container's host configuration.
    pub fn docker_network_mode(&self) -> Option<&str> {
        self.containers.iter().find_map(ContainerSpec::docker_network_mode)
    }

    pub fn holds_a_network(&self, index: usize) -> bool {
        self.containers[index].kind == ContainerKind::NetworkPause
    }

    pub(super) fn container_name_in_docker(&self, container: &str) -> String {
        let plain: String =
            container.chars().filter(|&c| c.is_ascii_alphanumeric() || c == '-').collect();
        format!("ecs-{}-{}-{plain}-{}", self.family, self.revision, self.arn.suffix_for(container))
    }
}

impl ContainerSpec {
    pub fn docker_network_mode(&self) -> Option<&str> {
        self.docker.host_config.text("NetworkMode")
    }

    /// Clamped to Docker's bounds. Zero would mean its default of 1024, far more than "no CPU reserved".
    pub fn cpu_shares(&self) -> u64 {
        self.cpu_units.clamp(2, 262_144)
    }

    pub fn logs_to_router(&self) -> bool {
        self.docker.host_config.child("LogConfig").text("Type") == Some("awsfirelens")
    }

    pub fn log_options(&self) -> BTreeMap<String, String> {
        self.docker.host_config.child("LogConfig").child("Config").texts()
    }

    /// The memory that admission counts: the container's reservation, or else its limit.
    pub fn reserved_memory_mib(&self) -> Option<u64> {
        self.memory_reservation_bytes().map(|bytes| bytes >> 20).or(self.memory_mib)
    }

    pub(super) fn memory_reservation_bytes(&self) -> Option<u64> {
        self.docker.host_config.get("MemoryReservation")?.as_u64().filter(|&bytes| bytes > 0)
    }
}
