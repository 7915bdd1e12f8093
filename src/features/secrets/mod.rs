//! Secrets from SSM and Secrets Manager, as variables and as log options.

mod directory;
mod fetch;
mod files;
mod managed;
mod redact;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;

use self::fetch::{Batch, SecretError, SecretFetcher, Values, source};
pub use self::files::SecretFiles;
use super::aws_client::TaskAwsClient;
use super::task_cache::TaskCache;
use super::{Capability, Feature, FeatureError, firelens};
use crate::domain::task::{ContainerRequest, SecretRef, Step, Task, TaskSpec};

pub struct Secrets {
    fetcher: SecretFetcher,
    /// By the position of the batch, among those of all of the task's secrets.
    values: TaskCache<usize, Values, SecretError>,
}

impl Secrets {
    pub fn new(aws_client: &TaskAwsClient) -> Self {
        Self { fetcher: SecretFetcher { aws_client: aws_client.clone() }, values: TaskCache::new() }
    }

    /// Docker quotes a log option that it rejects.
    pub fn redact(&self, spec: &TaskSpec, index: usize, message: String) -> String {
        let mut options = needed_by(spec, index);
        options.retain(|secret| secret.is_log_option);
        let cached = batches_with(spec, &options).map(|(key, _)| self.values.get(&spec.arn, key));
        let Some(values) = cached.collect::<Option<_>>().map(merge) else {
            return "Docker's message may quote a secret log option; see journalctl -u docker"
                .into();
        };
        (options.iter().map(|secret| values[&source(secret)].expose()))
            .filter(|value| !value.is_empty())
            .fold(message, |message, value| redact::without(value, &message))
    }

    /// Has a value for each secret that the container needs.
    async fn values_for(&self, spec: &TaskSpec, index: usize) -> Result<Values, Arc<SecretError>> {
        let (needed, mut fetches) = (needed_by(spec, index), Vec::new());
        for (key, batch) in batches_with(spec, &needed) {
            let fetch = async move { self.fetcher.fetch(&spec.arn, &batch).await };
            fetches.push(self.values.get_or_fetch(&spec.arn, key, fetch));
        }
        let values = merge(try_join_all(fetches).await?);
        // Docker would pass these on, and the runtime would quote them in its error.
        let is_invalid = |secret: &&SecretRef| {
            secret.name.is_empty()
                || secret.name.contains(['=', '\0'])
                || values[&source(secret)].expose().contains('\0')
        };
        match needed.into_iter().filter(|secret| !secret.is_file).find(is_invalid) {
            Some(secret) => Err(SecretError::InvalidVariable(secret.name.clone()).into()),
            None => Ok(values),
        }
    }
}

/// A FireLens router also gets the other containers' secret log options.
fn needed_by(spec: &TaskSpec, index: usize) -> Vec<&SecretRef> {
    let for_router = router_variables(spec, index).map(|(_, secret)| secret);
    spec.containers[index].features.secrets.iter().chain(for_router).collect()
}

fn router_variables(spec: &TaskSpec, index: usize) -> impl Iterator<Item = (String, &SecretRef)> {
    let is_router = spec.containers[index].features.log_router.is_some();
    firelens::secret_variables(spec).filter(move |_| is_router)
}

/// The task's batches that have any of these secrets, each with its position.
fn batches_with<'a>(
    spec: &'a TaskSpec,
    secrets: &[&SecretRef],
) -> impl Iterator<Item = (usize, Batch<'a>)> {
    let all = spec.containers.iter().flat_map(|container| &container.features.secrets);
    Batch::split(all).into_iter().enumerate().filter(|(_, batch)| batch.has_any_of(secrets))
}

fn merge(batches: Vec<Arc<Values>>) -> Values {
    batches.into_iter().flat_map(Arc::unwrap_or_clone).collect()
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
        !step.gets_image() && !needed_by(spec, index).is_empty()
    }

    async fn fetch_for(&self, task: &Task, index: usize) -> Result<(), FeatureError> {
        // Once a container is created, values are needed only to redact errors about log options.
        let is_created = task.containers[index].observed.is_some();
        if needed_by(&task.spec, index).iter().any(|secret| !is_created || secret.is_log_option) {
            self.values_for(&task.spec, index).await.map_err(SecretError::with_prefix)?;
        }
        Ok(())
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let container = &task.spec.containers[index];
        let values = self.values_for(&task.spec, index).await?;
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
        for (variable, secret) in router_variables(&task.spec, index) {
            request.set_variable(&variable, values[&source(secret)].expose());
        }
        Ok(())
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.values.forget(&task.spec.arn);
        Ok(())
    }
}
