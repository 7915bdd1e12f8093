//! Logins to private registries: ECR, those kept in Secrets Manager, and the host's own.

mod ecr;
mod host_logins;
mod host_puller;

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use self::ecr::Tokens;
pub use self::host_puller::HostPuller;
use super::aws_client::{CallError, TaskAwsClient};
use super::reason::{no_execution_role, prefixed};
use super::task_cache::TaskCache;
use super::{Capability, Feature, FeatureError};
use crate::domain::config::Logins;
use crate::domain::task::{Registry, Status, Step, Task, TaskArn, TaskSpec};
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
    fn with_prefix(self: Arc<Self>) -> FeatureError {
        let prefix = match &*self {
            Self::Fetch(_, source) if source.lacks_credentials() => no_execution_role("Asm"),
            Self::Fetch(id, _) => format!("Asm fetching secret from the service for {id}"),
            Self::Shape(_) => "Asm fetching authorization data".into(),
            Self::Ecr(_) => return self.into(),
        };
        prefixed(prefix, self)
    }
}

pub struct Registries {
    aws_client: TaskAwsClient,
    host_logins: Logins,
    tokens: Tokens,
    /// By the ARN of the secret.
    managed: TaskCache<String, Login, LoginError>,
}

impl Registries {
    pub fn new(aws_client: &TaskAwsClient, host_logins: &Logins) -> Self {
        Self {
            aws_client: aws_client.clone(),
            host_logins: host_logins.clone(),
            tokens: Tokens::default(),
            managed: TaskCache::new(),
        }
    }

    pub async fn login(&self, task: &Task, index: usize) -> Result<Option<Login>, FeatureError> {
        let container = &task.spec.containers[index];

        Ok(match &container.features.registry {
            Some(Registry::Ecr(registry)) => Some(
                self.tokens.get(&self.aws_client, task, registry).await.map_err(LoginError::Ecr)?,
            ),
            Some(Registry::Private { region, secret }) => {
                Some(Login::clone(&*self.managed(&task.spec.arn, region, secret).await?))
            }
            None => host_logins::best_match(&self.host_logins, &container.image).cloned(),
        })
    }

    async fn managed(
        &self,
        task: &TaskArn,
        region: &str,
        secret: &str,
    ) -> Result<Arc<Login>, Arc<LoginError>> {
        let fetch = async {
            let version = &SecretVersion { id: secret.to_owned(), ..Default::default() };
            let call =
                |signer| async move { self.aws_client.aws.secret(&signer, region, version).await };
            let json = self.aws_client.call(Some(task), call).await;
            let json = json.map_err(|error| LoginError::Fetch(secret.to_owned(), error))?;
            json.as_ref().and_then(parse).ok_or_else(|| LoginError::Shape(secret.to_owned()))
        };
        self.managed.get_or_fetch(task, secret.to_owned(), fetch).await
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

    async fn fetch_for(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        if let Some(Registry::Private { region, secret }) =
            &task.spec.containers[index].features.registry
            && task.containers[index].status < Status::Pulled
        {
            self.managed(&task.spec.arn, region, secret).await.map_err(LoginError::with_prefix)?;
        }
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.managed.forget(&task.spec.arn);
        self.tokens.forget(&task.spec.arn);
        Ok(())
    }
}
