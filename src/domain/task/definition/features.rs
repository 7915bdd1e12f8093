//! Extracts the features that a container definition requires.

use serde_json::Value;

use super::text::non_empty;
use super::wire;
use crate::domain::task::container_features::*;
use crate::domain::task::overlay::DockerObject;
use crate::domain::task::spec::{Condition, Dependency, DockerOverlay};
use crate::domain::task::{ContainerSpec, Extensions, RequiredCapability, TaskSpec};
use crate::domain::util::unquoted;

const GPU: &str = "gpu";
const EXEC_AGENT: &str = "ExecuteCommandAgent";
const DEFAULT_SESSION_LIMIT: u32 = 2;

pub fn of(
    container: &wire::Container,
    docker: &DockerOverlay,
    task: &wire::Task,
) -> ContainerFeatures {
    let router = &container.firelens_configuration;
    let exec_agent = container.managed_agents.iter().find(|agent| agent.name == EXEC_AGENT);
    let gpus = (task.associations.iter())
        .filter(|device| device.r#type == GPU && device.containers.contains(&container.name));
    let mut secrets: Vec<_> = container.secrets.iter().filter_map(secret).collect();
    let extensions = extensions(&docker.config, &secrets);
    for secret in secrets.iter_mut().filter(|secret| !secret.is_log_option) {
        secret.is_file = extensions.secret_files.contains(&secret.name);
    }
    ContainerFeatures {
        secrets,
        extensions,
        environment_files: container
            .environment_files
            .iter()
            .map(|file| file.value.clone())
            .collect(),
        registry: registry(&container.registry_authentication),
        logs_with_execution_role: container.logs_auth_strategy == "ExecutionRole",
        log_router: non_empty(&router.r#type)
            .map(|kind| LogRouter { kind, options: router.options.clone() }),
        exec_agent: exec_agent.map(|agent| {
            let limit = agent.properties.get("sessionLimit").and_then(|limit| limit.parse().ok());
            ExecAgent {
                session_limit: limit.filter(|&limit| limit > 0).unwrap_or(DEFAULT_SESSION_LIMIT),
            }
        }),
        gpus: gpus.map(|device| device.name.clone()).collect(),
        gpu_share: gpu_share(container).map(|share| share.map_err(str::to_owned)),
        credential_spec: credential_spec(container, &docker.host_config),
    }
}

fn extensions(config: &DockerObject, secrets: &[SecretRef]) -> Extensions {
    let variables = secrets.iter().filter(|it| !it.is_log_option).map(|it| it.name.as_str());
    Extensions::parse(&config.child("Labels").texts(), &Vec::from_iter(variables))
}

fn gpu_share(container: &wire::Container) -> Option<Result<GpuShare, &'static str>> {
    let mut requirements = container.resource_requirements.as_array()?.iter();
    let requirement = requirements.find(|it| !it["sharingStrategy"].is_null())?;
    let limits = &requirement["sharingStrategy"]["nvidiaMps"];
    let percent = &limits["maxComputePercent"];
    let max_compute_percent = percent.as_u64().filter(|it| (1..=100).contains(it));
    Some(match limits["memory"].as_u64() {
        _ if requirement["type"] != "GPU" => Err("only a GPU can be shared"),
        _ if !limits.is_object() => Err("the only known strategy is nvidiaMps"),
        _ if !percent.is_null() && max_compute_percent.is_none() => {
            Err("maxComputePercent is not from 1 to 100")
        }
        Some(memory_mib @ 1..=0xffff_ffff) => Ok(GpuShare { memory_mib, max_compute_percent }),
        _ => Err("nvidiaMps needs a memory of at least 1 MiB"),
    })
}

pub fn required_capabilities(
    container: &wire::Container,
    features: &ContainerFeatures,
) -> impl Iterator<Item = RequiredCapability> {
    let login = &container.registry_authentication;
    let single = [
        features.credential_spec.as_ref().map(|_| RequiredCapability::CredentialSpecs),
        features.valid_gpu_share().map(|_| RequiredCapability::Mps),
        non_empty(&login.r#type)
            .filter(|_| features.registry.is_none())
            .map(RequiredCapability::RegistryLogin),
        non_empty(&container.logs_auth_strategy)
            .filter(|kind| kind != "ExecutionRole")
            .map(RequiredCapability::LogLogin),
    ];
    let secrets = container.secrets.iter().filter(|wire| secret(wire).is_none());
    let files = container.environment_files.iter().filter(|file| file.r#type != "s3");
    let agents = container.managed_agents.iter().filter(|agent| agent.name != EXEC_AGENT);
    (single.into_iter().flatten())
        .chain(secrets.map(|secret| RequiredCapability::Secret(secret.name.clone())))
        .chain(files.map(|file| RequiredCapability::EnvironmentFile(file.r#type.clone())))
        .chain(agents.map(|agent| RequiredCapability::ManagedAgent(agent.name.clone())))
}

fn credential_spec(container: &wire::Container, host_config: &DockerObject) -> Option<String> {
    let options = host_config.get("SecurityOpt").and_then(Value::as_array).into_iter().flatten();
    let spec = container
        .credential_specs
        .iter()
        .chain(options.filter(|it| is_credential_spec(it)))
        .next()?;
    Some(unquoted(spec))
}

pub fn device_capability(device: &wire::Association, task: &wire::Task) -> RequiredCapability {
    let named = |name: &String| task.containers.iter().find(|it| it.name == *name);
    let has_valid_owners = match &device.containers[..] {
        [] => false,
        [only] => named(only).is_some(),
        several => several.iter().all(|name| named(name).and_then(gpu_share).is_some()),
    };
    match device.r#type.as_str() {
        GPU if has_valid_owners => RequiredCapability::Gpu,
        GPU => RequiredCapability::SharedGpu(device.name.clone()),
        other => RequiredCapability::Device(other.to_owned()),
    }
}

/// Makes the log router's clients depend on it. A router with dependencies of its own is skipped,
/// because it may depend on one of its clients.
pub fn start_log_router_first(spec: &mut TaskSpec) {
    let router = spec.log_router().map(|(index, _)| &spec.containers[index]);
    let Some(name) = router.filter(|it| it.dependencies.is_empty()).map(|it| it.name.clone())
    else {
        return;
    };
    let must_wait = |client: &&mut ContainerSpec| {
        client.logs_to_router()
            && client.name != name
            && client.dependencies.iter().all(|on| on.container != name)
    };
    for client in spec.containers.iter_mut().filter(must_wait) {
        client
            .dependencies
            .push(Dependency { container: name.clone(), condition: Condition::Start });
    }
}

fn secret(wire: &wire::Secret) -> Option<SecretRef> {
    Some(SecretRef {
        name: wire.name.clone(),
        is_log_option: match (wire.r#type.as_str(), wire.target.as_str()) {
            (_, "LOG_DRIVER") => true,
            ("ENVIRONMENT_VARIABLE", _) => false,
            _ => return None,
        },
        is_file: false,
        store: match wire.provider.as_str() {
            "ssm" => SecretStore::Parameters,
            "asm" => SecretStore::SecretsManager,
            _ => return None,
        },
        region: wire.region.clone(),
        value_from: wire.value_from.clone(),
    })
}

fn registry(wire: &wire::RegistryAuthentication) -> Option<Registry> {
    let (ecr, asm) = (&wire.ecr_auth_data, &wire.asm_auth_data);
    match wire.r#type.as_str() {
        "ecr" => Some(Registry::Ecr(EcrRegistry {
            region: ecr.region.clone(),
            id: non_empty(&ecr.registry_id),
            endpoint: non_empty(&ecr.endpoint_override),
            uses_execution_role: ecr.use_execution_role,
        })),
        "asm" => Some(Registry::Private {
            region: asm.region.clone(),
            secret: asm.credentials_parameter.clone(),
        }),
        _ => None,
    }
}
