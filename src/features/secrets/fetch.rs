//! Fetches secrets from SSM and Secrets Manager, with a task's execution role.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use super::managed::{self, Reference, ValueError};
use crate::domain::task::{SecretRef, SecretStore, TaskArn};
use crate::domain::util::Secret;
use crate::features::aws_client::{CallError, TaskAwsClient};
use crate::features::reason::{no_execution_role, prefixed};
use crate::features::{FeatureError, warn};
use crate::platform::aws::MAX_PARAMETERS_PER_CALL;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("cannot fetch the parameters {names} from SSM")]
    Parameters { region: String, names: String, source: CallError },
    #[error("invalid parameters: {names}")]
    NoParameter { region: String, names: String },
    #[error("cannot fetch the secret {0} from Secrets Manager")]
    Managed(String, #[source] CallError),
    #[error("cannot use the secret {0}")]
    Unusable(String, #[source] ValueError),
    #[error("the secret {0:?} cannot be an environment variable: its name or its value is invalid")]
    InvalidVariable(String),
}

impl SecretError {
    pub fn with_prefix(self) -> FeatureError {
        let prefix = match &self {
            Self::Parameters { source, .. } if source.lacks_credentials() => {
                no_execution_role("Ssm secret")
            }
            Self::Parameters { region, .. } | Self::NoParameter { region, .. } => {
                format!("Fetching secret data from SSM Parameter Store in {region}")
            }
            Self::Managed(_, source) if source.lacks_credentials() => {
                no_execution_role("ASM secret")
            }
            Self::Managed(from, source) => {
                let id = Reference::parse(from).map_or_else(|_| from.clone(), |it| it.version.id);
                match source {
                    CallError::Aws(error) if error.is("ResourceNotFoundException") => format!(
                        "ResourceNotFoundException: The task can't retrieve the secret with ARN '{id}' from AWS Secrets Manager"
                    ),
                    _ => format!("Secret {id}"),
                }
            }
            Self::Unusable(from, ValueError::Malformed) => {
                format!("Trying to retrieve secret with value {from} resulted in error")
            }
            Self::Unusable(_, ValueError::NoKey(key)) => {
                format!("Retrieved secret from Secrets Manager did not contain json key {key}")
            }
            Self::Unusable(..) | Self::InvalidVariable(_) => return self.into(),
        };
        prefixed(prefix, self)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    region: String,
    value_from: String,
}

pub type Values = BTreeMap<Source, Secret>;

pub struct SecretFetcher {
    pub aws_client: TaskAwsClient,
}

impl SecretFetcher {
    /// Returns a value for the [`source`] of each secret.
    pub async fn fetch(
        &self,
        task: &TaskArn,
        secrets: &[&SecretRef],
    ) -> Result<Values, SecretError> {
        let (mut values, more) =
            tokio::try_join!(self.parameters(task, secrets), self.managed(task, secrets))?;
        values.extend(more);
        Ok(values)
    }

    async fn parameters(
        &self,
        task: &TaskArn,
        secrets: &[&SecretRef],
    ) -> Result<Values, SecretError> {
        let mut sources: Vec<_> = stored_in(secrets, SecretStore::Parameters).map(source).collect();
        sources.sort();
        sources.dedup();
        let regions = sources.chunk_by(|a, b| a.region == b.region);
        let batches = regions.flat_map(|sources| sources.chunks(MAX_PARAMETERS_PER_CALL));
        let batches: Vec<_> = batches.map(|batch| self.batch(task, batch)).collect();
        Ok(try_join_all(batches).await?.into_iter().flatten().collect())
    }

    async fn batch(&self, task: &TaskArn, sources: &[Source]) -> Result<Values, SecretError> {
        let names: &Vec<_> = &sources.iter().map(|source| source.value_from.as_str()).collect();
        let region = &sources[0].region;
        let call =
            |signer| async move { self.aws_client.aws.parameters(&signer, region, names).await };
        let found = self.aws_client.call(Some(task), call).await;
        let found = found.map_err(|source| SecretError::Parameters {
            region: region.clone(),
            names: names.join(", "),
            source,
        })?;
        let absent: Vec<_> = names
            .iter()
            .zip(&found)
            .filter(|(_, value)| value.is_none())
            .map(|(name, _)| *name)
            .collect();
        if !absent.is_empty() {
            return Err(SecretError::NoParameter {
                region: region.clone(),
                names: absent.join(","),
            });
        }
        Ok(sources.iter().cloned().zip(found.into_iter().flatten()).collect())
    }

    /// Each version is fetched once, so that a username and a password from it are consistent.
    async fn managed(&self, task: &TaskArn, secrets: &[&SecretRef]) -> Result<Values, SecretError> {
        let unusable =
            |secret: &SecretRef, fault| SecretError::Unusable(secret.value_from.clone(), fault);
        let mut versions = BTreeMap::<_, Vec<_>>::new();
        for secret in stored_in(secrets, SecretStore::SecretsManager) {
            let Reference { version, key } =
                Reference::parse(&secret.value_from).map_err(|fault| unusable(secret, fault))?;
            versions.entry((secret.region.as_str(), version)).or_default().push((secret, key));
        }
        let mut fetches = Vec::new();
        for ((region, version), users) in &versions {
            fetches.push(async move {
                let call = |signer| async move {
                    self.aws_client.aws.secret(&signer, region, version).await
                };
                let whole = self.aws_client.call(Some(task), call).await;
                let (first, _) = users[0];
                let whole =
                    whole.map_err(|error| SecretError::Managed(first.value_from.clone(), error))?;
                if whole.is_none() {
                    if let Some((file, _)) = users.iter().find(|(secret, _)| secret.is_file) {
                        return Err(unusable(file, ValueError::Binary));
                    }
                    let consequence =
                        format!("The secret {} is passed as an empty value", version.id);
                    warn(task, &consequence, &ValueError::Binary);
                }
                let mut values = Values::new();
                for (secret, key) in users {
                    let value = managed::pick(whole.as_ref(), key.as_deref());
                    values.insert(source(secret), value.map_err(|fault| unusable(secret, fault))?);
                }
                Ok::<_, SecretError>(values)
            });
        }
        Ok(try_join_all(fetches).await?.into_iter().flatten().collect())
    }
}

fn stored_in<'a>(
    secrets: &[&'a SecretRef],
    store: SecretStore,
) -> impl Iterator<Item = &'a SecretRef> {
    secrets.iter().copied().filter(move |secret| secret.store == store)
}

pub fn source(secret: &SecretRef) -> Source {
    Source { region: secret.region.clone(), value_from: secret.value_from.clone() }
}
