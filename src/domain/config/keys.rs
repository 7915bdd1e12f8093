//! Every setting, upstream's and our own, and what this agent does with it.

use Support::{NotApplicable, Works};

use super::values;

pub const CLUSTER: &str = "ECS_CLUSTER";
pub const REGION: &str = "AWS_DEFAULT_REGION";
pub const ATTRIBUTES: &str = "ECS_INSTANCE_ATTRIBUTES";

/// The keys that decide where, and as what, a host registers.
pub const IDENTITY: [&str; 3] = [CLUSTER, REGION, ATTRIBUTES];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Support {
    Works,
    /// Does not apply to a native agent, for the given reason.
    NotApplicable(&'static str),
}

/// Each key is followed by its field in the JSON forms, if it has one. Keys that ecs-init presets
/// have none here: upstream's presets override JSON, so their fields never took effect.
const KEYS: &[(Support, &[&str])] = &[
    (
        Works,
        &[
            "ECS_CLUSTER Cluster",
            "AWS_DEFAULT_REGION AWSRegion",
            "ECS_BACKEND_HOST APIEndpoint",
            "ECS_INSTANCE_ATTRIBUTES InstanceAttributes",
            "ECS_CONTAINER_INSTANCE_TAGS ContainerInstanceTags",
            "ECS_RESERVED_MEMORY ReservedMemory",
            "ECSD_RESERVED_CPU",
            "ECSD_ENFORCE_RESERVED",
            "ECS_RESERVED_PORTS ReservedPorts",
            "ECS_RESERVED_PORTS_UDP ReservedPortsUDP",
            "ECS_DETAILED_OS_FAMILY",
            "ECS_AGENT_CONFIG_FILE_PATH",
            "ECS_DATADIR",
            "ECS_EXTERNAL External",
            "ECS_ALTERNATE_CREDENTIAL_PROFILE",
            "ECS_WARM_POOLS_CHECK WarmPoolsSupport",
            "ECS_ENABLE_SPOT_INSTANCE_DRAINING SpotInstanceDrainingEnabled",
            "ECSD_DRAIN_ON_REBALANCE",
            "ECSD_WAIT_FOR_USER_DATA",
            "ECSD_SELF_HEALING",
            "ECSD_SELF_HEALING_AFTER",
            "ECSD_SELF_HEALING_JITTER",
            "ECSD_SELF_HEALING_MAINTENANCE_LEAD",
            "ECSD_PREPULL_IMAGES",
            "ECSD_PREPULL_TIMEOUT",
            "ECSD_JSON_FILE_MAX_SIZE",
            "ECSD_JSON_FILE_MAX_FILES",
            "ECSD_BRIDGE_BLOCK_IMDS",
            "DOCKER_HOST DockerEndpoint",
            "ECS_IMAGE_PULL_BEHAVIOR ImagePullBehavior",
            "ECS_IMAGE_PULL_TIMEOUT ImagePullTimeout",
            "ECS_IMAGE_PULL_INACTIVITY_TIMEOUT ImagePullInactivityTimeout",
            "ECS_MANIFEST_PULL_TIMEOUT ManifestPullTimeout",
            "ECS_PULL_DEPENDENT_CONTAINERS_UPFRONT DependentContainersPullUpfront",
            "ECS_CONTAINER_CREATE_TIMEOUT ContainerCreateTimeout",
            "ECS_CONTAINER_START_TIMEOUT ContainerStartTimeout",
            "ECS_CONTAINER_STOP_TIMEOUT DockerStopTimeout",
            "ECS_DISABLE_PRIVILEGED PrivilegedDisabled",
            "ECS_SELINUX_CAPABLE SELinuxCapable",
            "ECS_APPARMOR_CAPABLE AppArmorCapable",
            "ECS_GMSA_SUPPORTED GMSACapable",
            "ECS_DOMAIN_JOINED_LINUX_INSTANCE",
            "CREDENTIALS_FETCHER_HOST",
            "CREDENTIALS_FETCHER_HOST_DIR",
            "CREDENTIALS_FETCHER_SECRET_NAME_FOR_DOMAINLESS_GMSA",
            "ECS_AVAILABLE_LOGGING_DRIVERS",
            "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION TaskCleanupWaitDuration",
            "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION_JITTER TaskCleanupWaitDurationJitter",
            "ECS_ENABLE_TASK_CPU_MEM_LIMIT TaskCPUMemLimit",
            "ECS_CGROUP_PATH CgroupPath",
            "ECS_CGROUP_CPU_PERIOD CgroupCPUPeriod",
            "ECS_TASK_PIDS_LIMIT TaskPidsLimit",
            "ECS_PROPAGATE_TASK_MEMORY_LIMIT_CGROUPV2 PropagateTaskMemoryLimitCgroupV2",
            "ECS_ENABLE_TASK_IAM_ROLE",
            "ECS_ENABLE_TASK_IAM_ROLE_NETWORK_HOST",
            "ECS_AUDIT_LOGFILE CredentialsAuditLogFile",
            "ECS_AUDIT_LOGFILE_DISABLED CredentialsAuditLogDisabled",
            "ECS_TASK_METADATA_RPS_LIMIT",
            "ECS_DISABLE_TASK_METADATA_AZ TaskMetadataAZDisabled",
            "ECS_DYNAMIC_HOST_PORT_RANGE DynamicHostPortRange",
            "ECS_EXCLUDE_IPV6_PORTBINDING ShouldExcludeIPv6PortBinding",
            "ECS_SKIP_LOCALHOST_TRAFFIC_FILTER",
            "ECS_ALLOW_OFFHOST_INTROSPECTION_ACCESS",
            "ECS_SHARED_VOLUME_MATCH_FULL_CONFIG SharedVolumeMatchFullConfig",
            "ECS_ENABLE_TASK_ENI",
            "ECS_ENABLE_HIGH_DENSITY_ENI ENITrunkingEnabled",
            "ECS_AWSVPC_BLOCK_IMDS AWSVPCBlockInstanceMetdata",
            "ECS_AWSVPC_ADDITIONAL_LOCAL_ROUTES AWSVPCAdditionalLocalRoutes",
            "ECS_PAUSE_LABELS",
            "ECS_DISABLE_METRICS DisableMetrics",
            "ECS_POLL_METRICS PollMetrics",
            "ECS_POLLING_METRICS_WAIT_DURATION PollingMetricsWaitDuration",
            "ECS_ENABLE_PROMETHEUS_METRICS PrometheusMetricsEnabled",
            "ECSD_PROMETHEUS_ADDRESS",
            "ECSD_PROMETHEUS_TASK_METRICS",
            "ECSD_INSTANCE_STATUS_INTERVAL",
            "ECS_DISABLE_DOCKER_HEALTH_CHECK DisableDockerHealthCheck",
            "ECS_CONTAINER_INSTANCE_PROPAGATE_TAGS_FROM ContainerInstancePropagateTagsFrom",
            "ECS_ENGINE_AUTH_TYPE EngineAuthType",
            "ECS_ENGINE_AUTH_DATA EngineAuthData",
            "ECS_ENABLE_AWSLOGS_EXECUTIONROLE_OVERRIDE",
            "ECS_ENABLE_FIRELENS_ASYNC FirelensAsyncEnabled",
            "ECS_ENABLE_CONTAINER_METADATA ContainerMetadataEnabled",
            "ECS_INSTANCE_IP_COMPATIBILITY",
            "ECS_VOLUME_PLUGIN_CAPABILITIES",
            "ECS_EBSTA_SUPPORTED",
            "ECS_DISABLE_IMAGE_CLEANUP ImageCleanupDisabled",
            "ECS_IMAGE_CLEANUP_INTERVAL ImageCleanupInterval",
            "ECS_IMAGE_MINIMUM_CLEANUP_AGE MinimumImageDeletionAge",
            "ECS_NUM_IMAGES_DELETE_PER_CYCLE NumImagesToDeletePerCycle",
            "ECS_ENABLE_UNTRACKED_IMAGE_CLEANUP DeleteNonECSImagesEnabled",
            "ECS_EXCLUDE_UNTRACKED_IMAGE ImageCleanupExclusionList",
            "NON_ECS_IMAGE_MINIMUM_CLEANUP_AGE NonECSMinimumImageDeletionAge",
            "NONECS_NUM_CONTAINERS_DELETE_PER_CYCLE NumNonECSContainersToDeletePerCycle",
            "ECSD_DISK_CLEANUP_PERCENT",
            "ECS_ENABLE_GPU_SUPPORT GPUSupportEnabled",
            "ECS_NVIDIA_RUNTIME NvidiaRuntime",
            "ECS_ENABLE_INF_SUPPORT InferentiaSupportEnabled",
            "ECS_LOGLEVEL",
            "ECS_LOGLEVEL_ON_INSTANCE",
            "ECS_LOGFILE",
            "ECS_LOG_OUTPUT_FORMAT",
            "ECS_LOG_ROLLOVER_TYPE",
            "ECS_LOG_MAX_FILE_SIZE_MB",
            "ECS_LOG_MAX_ROLL_COUNT",
            "AWS_REGION",
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_PROFILE",
            "AWS_CONFIG_FILE",
            "AWS_SHARED_CREDENTIALS_FILE",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "AWS_ROLE_ARN",
            "AWS_ROLE_SESSION_NAME",
            "AWS_CA_BUNDLE",
            "SSL_CERT_FILE",
            "SSL_CERT_DIR",
            "AWS_ENDPOINT_URL",
            "AWS_ENDPOINT_URL_AUTO_SCALING",
            "AWS_ENDPOINT_URL_EC2",
            "AWS_ENDPOINT_URL_ECR",
            "AWS_ENDPOINT_URL_ECS",
            "AWS_ENDPOINT_URL_S3",
            "AWS_ENDPOINT_URL_SECRETS_MANAGER",
            "AWS_ENDPOINT_URL_SSM",
            "AWS_USE_FIPS_ENDPOINT",
            "AWS_USE_DUALSTACK_ENDPOINT",
            "AWS_EC2_METADATA_DISABLED",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
            "HTTP_PROXY",
            "HTTPS_PROXY",
            "NO_PROXY",
            "http_proxy",
            "https_proxy",
            "no_proxy",
        ],
    ),
    (
        NotApplicable("the agent does not run in a container"),
        &[
            "ECS_HOST_DATA_DIR DataDirOnHost",
            "ECS_LOG_DRIVER",
            "ECS_LOG_OPTS",
            "ECS_INIT_DOCKER_LOG_FILE_SIZE",
            "ECS_INIT_DOCKER_LOG_FILE_NUM",
            "ECS_AGENT_LABELS",
            "ECS_AGENT_RUN_PRIVILEGED",
            "ECS_AGENT_APPARMOR_PROFILE",
            "ECS_AGENT_PID_NAMESPACE_HOST",
            "ECS_AGENT_HEALTHCHECK_HOST",
        ],
    ),
    (
        NotApplicable("packages update the agent"),
        &["ECS_UPDATES_ENABLED", "ECS_UPDATE_DOWNLOAD_DIR"],
    ),
    (NotApplicable("state is always saved"), &["ECS_CHECKPOINT Checkpoint"]),
    (NotApplicable("there is no Go runtime"), &["ECS_ENABLE_RUNTIME_STATS EnableRuntimeStats"]),
    (
        NotApplicable("the Go agent does not read it either"),
        &["ECS_OFFHOST_INTROSPECTION_INTERFACE_NAME"],
    ),
    (
        NotApplicable("the agent sets up task networks by itself"),
        &["ECS_CNI_PLUGINS_PATH CNIPluginsPath"],
    ),
];

/// Values of unsupported keys that ask for what this agent does anyway.
const REDUNDANT_VALUES: [(&str, &str); 9] = [
    ("ECS_CHECKPOINT", "true"),
    ("ECS_UPDATES_ENABLED", "false"),
    ("ECS_ENABLE_RUNTIME_STATS", "false"),
    ("ECS_AGENT_RUN_PRIVILEGED", "true"),
    ("ECS_AGENT_PID_NAMESPACE_HOST", "true"),
    ("ECS_AGENT_HEALTHCHECK_HOST", "localhost"),
    ("ECS_AGENT_HEALTHCHECK_HOST", "127.0.0.1"),
    ("ECS_HOST_DATA_DIR", "/var/lib/ecs"),
    ("ECS_LOG_DRIVER", "journald"),
];

pub fn is_redundant(key: &str, value: &str) -> bool {
    let value = values::boolean(value).map_or(value.into(), |flag| flag.value.to_string());
    REDUNDANT_VALUES.contains(&(key, value.trim_end_matches('/')))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub name: &'static str,
    pub json_field: Option<&'static str>,
    pub support: Support,
}

pub fn all() -> impl Iterator<Item = Key> {
    KEYS.iter().flat_map(|&(support, entries)| {
        entries.iter().map(move |entry| match entry.split_once(' ') {
            Some((name, field)) => Key { name, json_field: Some(field), support },
            None => Key { name: entry, json_field: None, support },
        })
    })
}

pub fn named(name: &str) -> Option<Key> {
    all().find(|key| key.name == name)
}

/// The key that differs from `name` only in case and word separators.
pub fn spelled_like(name: &str) -> Option<Key> {
    let wanted: String = normalized(name).collect();
    all().find(|key| normalized(key.name).eq(wanted.chars()))
}

/// The key that `name` is most likely a typo for.
pub fn closest(name: &str) -> Option<Key> {
    let typed: String = normalized(name).collect();
    let max_edits = typed.len().div_ceil(5);
    let distance = |key: Key| {
        let known: String = normalized(key.name).collect();
        // Comparing costs the product of the lengths, and a name may be as long as its file.
        let is_alike = known.len().abs_diff(typed.len()) <= max_edits;
        is_alike.then(|| (strsim::osa_distance(&typed, &known), key))
    };
    let nearest = all().filter_map(distance).min_by_key(|&(edits, _)| edits);
    let nearest = nearest.filter(|&(edits, _)| edits <= max_edits).map(|(_, key)| key);
    // ECS_CLUSTER_NAME and CLUSTER are far from ECS_CLUSTER by edits, but not to a reader.
    let names_the_cluster = ["CLUSTER", "CLUSTERNAME", "CLUSTERARN", "CLUSTERID"]
        .iter()
        .any(|end| typed.ends_with(end));
    nearest.or_else(|| named(CLUSTER).filter(|_| names_the_cluster))
}

/// Whether the key's value must stay out of messages. Proxy URLs may hold a password.
pub fn is_secret(name: &str) -> bool {
    ["SECRET_", "SESSION_TOKEN", "AUTH_DATA", "HTTP_PROXY", "HTTPS_PROXY"]
        .iter()
        .any(|part| name.to_uppercase().contains(part))
}

fn normalized(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_uppercase())
}
