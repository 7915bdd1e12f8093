//! Logins to private registries: ECR, those kept in Secrets Manager, and the host's own.

mod ecr;
mod host_logins;
mod host_puller;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use self::ecr::Tokens;
pub use self::host_puller::HostPuller;
use super::aws_client::{CallError, PerTaskCache, TaskAwsClient};
use super::preparation::prefetched;
use super::reason::{no_execution_role, prefixed};
use super::{Capability, Feature, FeatureError};
use crate::domain::config::Logins;
use crate::domain::task::{Registry, Status, Step, Task, TaskSpec};
use crate::domain::util::{Login, Secret};
use crate::platform::aws::SecretVersion;

#[derive(Debug, thiserror::Error)]
enum LoginError {
    #[error("cannot log in to ECR")]
    Ecr(#[source] CallError),
    #[error("cannot fetch the registry login {0} from Secrets Manager")]
    Fetch(String, #[source] CallError),
    #[error("the registry login {0} must be a JSON object with a username and a password")]
    Shape(String),
}

impl LoginError {
    fn with_prefix(self) -> FeatureError {
        let prefix = match &self {
            Self::Fetch(_, source) if source.lacks_credentials() => no_execution_role("Asm"),
            Self::Fetch(id, _) => format!("Asm fetching secret from the service for {id}"),
            Self::Shape(_) => "Asm fetching authorization data".into(),
            Self::Ecr(_) => return self.into(),
        };
        prefixed(prefix, self)
    }
}

/// By the ARN of its secret.
type Managed = BTreeMap<String, Login>;

pub struct Registries {
    aws_client: TaskAwsClient,
    host_logins: Logins,
    tokens: Tokens,
    managed: PerTaskCache<Managed>,
}

impl Registries {
    pub fn new(aws_client: &TaskAwsClient, host_logins: &Logins) -> Self {
        Self {
            aws_client: aws_client.clone(),
            host_logins: host_logins.clone(),
            tokens: Tokens::default(),
            managed: PerTaskCache::new(),
        }
    }

    pub async fn login(&self, task: &Task, index: usize) -> Result<Option<Login>, FeatureError> {
        let container = &task.spec.containers[index];

        Ok(match &container.features.registry {
            Some(Registry::Ecr(registry)) => Some(
                self.tokens.get(&self.aws_client, task, registry).await.map_err(LoginError::Ecr)?,
            ),
            Some(Registry::Private { secret, .. }) => {
                self.managed(&task.spec).await?.get(secret).cloned()
            }
            None => host_logins::best_match(&self.host_logins, &container.image).cloned(),
        })
    }

    async fn managed(&self, spec: &TaskSpec) -> Result<Arc<Managed>, LoginError> {
        let fetch = async {
            let mut logins = Managed::new();
            for container in &spec.containers {
                if let Some(Registry::Private { region, secret }) = &container.features.registry
                    && !logins.contains_key(secret)
                {
                    let version = &SecretVersion { id: secret.clone(), ..Default::default() };
                    let call = |signer| async move {
                        self.aws_client.aws.secret(&signer, region, version).await
                    };
                    let json = self.aws_client.call(Some(&spec.arn), call).await;
                    let json = json.map_err(|error| LoginError::Fetch(secret.clone(), error))?;
                    let login = json
                        .as_ref()
                        .and_then(parse)
                        .ok_or_else(|| LoginError::Shape(secret.clone()))?;
                    logins.insert(secret.clone(), login);
                }
            }
            Ok(logins)
        };
        self.managed.get_or_fetch(&spec.arn, fetch).await
    }
}

fn parse(json: &Secret) -> Option<Login> {
    Login::from_json(&serde_json::from_str::<Value>(json.expose()).ok()?)
}

#[async_trait]
impl Feature for Registries {
    fn capabilities(&self) -> Vec<Capability> {
        let names = [
            "execution-role-ecr-pull",
            "ecr-endpoint",
            "private-registry-authentication.secretsmanager",
        ];
        names.into_iter().map(Capability::new).chain([Capability::legacy("ecr-auth")]).collect()
    }

    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        step.gets_image()
            && matches!(spec.containers[index].features.registry, Some(Registry::Private { .. }))
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        let is_needed = task.each_container().any(|(spec, container)| {
            matches!(spec.features.registry, Some(Registry::Private { .. }))
                && container.status < Status::Pulled
        });
        if !is_needed {
            return Ok(());
        }
        prefetched(task, self.managed(&task.spec).await.map(drop).map_err(LoginError::with_prefix))
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.managed.forget(&task.spec.arn);
        self.tokens.forget(&task.spec.arn);
        Ok(())
    }
}
