//! What a container needs from features, as ECS sent it. Each feature validates its own part, so an
//! invalid value stops the task with a reason, and the definition can still be parsed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Extensions;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ContainerFeatures {
    pub secrets: Vec<SecretRef>,
    /// ARNs of S3 objects. The first that sets a variable wins.
    pub environment_files: Vec<String>,
    pub registry: Option<Registry>,
    pub logs_with_execution_role: bool,
    /// Set for the container that is the task's FireLens router.
    pub log_router: Option<LogRouter>,
    pub exec_agent: Option<ExecAgent>,
    pub gpus: Vec<String>,
    /// Set if it shares its GPU. The error is what is wrong with its `sharingStrategy`.
    pub gpu_share: Option<Result<GpuShare, String>>,
    /// Such as `credentialspec:file:///etc/ecs/web.json`.
    pub credential_spec: Option<String>,
    pub extensions: Extensions,
}

/// The part of a GPU that NVIDIA's Multi-Process Service (MPS) lets a container use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuShare {
    pub memory_mib: u64,
    pub max_compute_percent: Option<u64>,
}

/// A task's leases from credentials-fetcher, by id. Each has the ticket directory for its credential specs.
pub type KerberosLeases = BTreeMap<String, BTreeMap<String, String>>;

impl ContainerFeatures {
    pub fn valid_gpu_share(&self) -> Option<GpuShare> {
        self.gpu_share.clone()?.ok()
    }
}

impl GpuShare {
    /// As in a container's `resourceRequirements`.
    pub fn to_json(self) -> Value {
        json!({"memory": self.memory_mib, "maxComputePercent": self.max_compute_percent})
    }
}

/// The `resourceRequirements` of a container with these MPS limits.
pub fn mps_requirements(limits: Value) -> Value {
    json!([{"type": "GPU", "sharingStrategy": {"nvidiaMps": limits}}])
}

/// gMSA's older form is a security option, which is meant for the agent and not for Docker.
pub fn is_credential_spec(security_option: &Value) -> bool {
    security_option.as_str().is_some_and(|option| option.starts_with("credentialspec"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretRef {
    /// The name of the environment variable, file or log option.
    pub name: String,
    pub is_log_option: bool,
    /// It is named in `x-ecsd.secret-files`.
    pub is_file: bool,
    pub store: SecretStore,
    pub region: String,
    pub value_from: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SecretStore {
    Parameters,
    SecretsManager,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Registry {
    Ecr(EcrRegistry),
    /// A registry whose credentials are in Secrets Manager.
    Private {
        region: String,
        secret: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EcrRegistry {
    pub region: String,
    pub id: Option<String>,
    pub endpoint: Option<String>,
    pub uses_execution_role: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogRouter {
    pub kind: String,
    pub options: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExecAgent {
    pub session_limit: u32,
}

impl ExecAgent {
    /// With an id, the directory in which a container has the SSM agent's files.
    pub const MOUNT_PREFIX: &str = "/ecs-execute-command-";
}
