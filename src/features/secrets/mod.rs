//! Secrets from SSM and Secrets Manager, as variables and as log options.

mod directory;
mod fetch;
mod files;
mod managed;
mod redact;

use std::sync::Arc;

use async_trait::async_trait;

use self::fetch::{SecretError, SecretFetcher, Values, source};
pub use self::files::SecretFiles;
use super::aws_client::{PerTaskCache, TaskAwsClient};
use super::preparation::prefetched;
use super::{Capability, Feature, FeatureError, firelens};
use crate::domain::task::{ContainerRequest, SecretRef, Step, Task, TaskSpec};

pub struct Secrets {
    fetcher: SecretFetcher,
    values: PerTaskCache<Values>,
}

impl Secrets {
    pub fn new(aws_client: &TaskAwsClient) -> Self {
        Self {
            fetcher: SecretFetcher { aws_client: aws_client.clone() },
            values: PerTaskCache::new(),
        }
    }

    /// Docker quotes a log option that it rejects.
    pub fn redact(&self, task: &Task, message: String) -> String {
        let mut options = all_of(&task.spec).filter(|secret| secret.is_log_option).peekable();
        match self.values.get(&task.spec.arn) {
            Some(values) => (options.map(|secret| values[&source(secret)].expose()))
                .filter(|value| !value.is_empty())
                .fold(message, |message, value| redact::without(value, &message)),
            None if options.peek().is_none() => message,
            None => {
                "Docker's message may quote a secret log option; see journalctl -u docker".into()
            }
        }
    }

    async fn values(&self, spec: &TaskSpec) -> Result<Arc<Values>, SecretError> {
        let fetch = async {
            let values = self.fetcher.fetch(&spec.arn, &Vec::from_iter(all_of(spec))).await?;
            // Docker would pass these on, and the runtime would quote them in its error.
            let is_invalid = |secret: &&SecretRef| {
                secret.name.is_empty()
                    || secret.name.contains(['=', '\0'])
                    || values[&source(secret)].expose().contains('\0')
            };
            match all_of(spec).filter(|secret| !secret.is_file).find(is_invalid) {
                Some(secret) => Err(SecretError::InvalidVariable(secret.name.clone())),
                None => Ok(values),
            }
        };
        self.values.get_or_fetch(&spec.arn, fetch).await
    }
}

fn all_of(spec: &TaskSpec) -> impl Iterator<Item = &SecretRef> {
    spec.containers.iter().flat_map(|container| &container.features.secrets)
}

#[async_trait]
impl Feature for Secrets {
    fn capabilities(&self) -> Vec<Capability> {
        let uses = |store| {
            ["environment-variables", "bootstrap.log-driver"]
                .map(|used_as| Capability::new(format!("secrets.{store}.{used_as}")))
        };
        ["ssm", "asm"].into_iter().flat_map(uses).collect()
    }

    fn must_prepare_for(&self, spec: &TaskSpec, index: usize, step: Step) -> bool {
        let features = &spec.containers[index].features;
        !step.gets_image() && (!features.secrets.is_empty() || features.log_router.is_some())
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        // Once a container is created, values are needed only to redact errors about log options.
        let is_needed = task.each_container().any(|(spec, container)| {
            spec.features
                .secrets
                .iter()
                .any(|secret| container.observed.is_none() || secret.is_log_option)
        });
        if !is_needed {
            return Ok(());
        }
        prefetched(task, self.values(&task.spec).await.map(drop).map_err(SecretError::with_prefix))
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let container = &task.spec.containers[index];
        let is_router = container.features.log_router.is_some();
        let for_router: Vec<_> =
            firelens::secret_variables(&task.spec).filter(|_| is_router).collect();
        if container.features.secrets.is_empty() && for_router.is_empty() {
            return Ok(());
        }

        let values = self.values(&task.spec).await?;
        for secret in container.features.secrets.iter().filter(|secret| !secret.is_file) {
            let value = values[&source(secret)].expose();
            if !secret.is_log_option {
                request.set_variable(&secret.name, value);
            } else if !container.logs_to_router()
                && request.log_driver().is_some()
                && !value.is_empty()
            {
                request.set_log_option(&secret.name, value);
            }
        }
        for (variable, secret) in for_router {
            request.set_variable(&variable, values[&source(secret)].expose());
        }
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.values.forget(&task.spec.arn);
        Ok(())
    }
}
