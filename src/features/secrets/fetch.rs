//! Fetches secrets from SSM and Secrets Manager, with a task's execution role.

use std::collections::BTreeMap;
use std::sync::Arc;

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
    pub fn with_prefix(self: Arc<Self>) -> FeatureError {
        let prefix = match &*self {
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

/// The secrets that one call to AWS returns. There is at least one, and all are in one store and region.
pub struct Batch<'a>(Vec<&'a SecretRef>);

impl<'a> Batch<'a> {
    /// Each version of a Secrets Manager secret is in one batch, so that a username and a password from it are
    /// consistent.
    pub fn split(secrets: impl IntoIterator<Item = &'a SecretRef>) -> Vec<Self> {
        let mut parameters = BTreeMap::<_, Vec<_>>::new();
        let mut versions = BTreeMap::<_, Vec<_>>::new();
        for secret in secrets {
            match secret.store {
                SecretStore::Parameters => {
                    parameters.entry(source(secret)).or_default().push(secret)
                }
                SecretStore::SecretsManager => {
                    let version = Reference::parse(&secret.value_from).ok().map(|it| it.version);
                    versions.entry((&secret.region, version)).or_default().push(secret);
                }
            }
        }
        let parameters = Vec::from_iter(parameters.into_values());
        let regions = parameters.chunk_by(|a, b| a[0].region == b[0].region);
        let calls = regions.flat_map(|names| names.chunks(MAX_PARAMETERS_PER_CALL));
        calls.map(<[_]>::concat).chain(versions.into_values()).map(Self).collect()
    }

    pub fn has_any_of(&self, secrets: &[&SecretRef]) -> bool {
        secrets.iter().any(|secret| self.0.contains(secret))
    }
}

impl SecretFetcher {
    /// Returns a value for the [`source`] of each secret.
    pub async fn fetch_all(
        &self,
        task: &TaskArn,
        secrets: &[&SecretRef],
    ) -> Result<Values, SecretError> {
        let batches = Batch::split(secrets.iter().copied());
        let fetches: Vec<_> = batches.iter().map(|batch| self.fetch(task, batch)).collect();
        Ok(try_join_all(fetches).await?.into_iter().flatten().collect())
    }

    pub async fn fetch(
        &self,
        task: &TaskArn,
        Batch(secrets): &Batch<'_>,
    ) -> Result<Values, SecretError> {
        match secrets[0].store {
            SecretStore::Parameters => self.parameters(task, secrets).await,
            SecretStore::SecretsManager => self.managed(task, secrets).await,
        }
    }

    async fn parameters(
        &self,
        task: &TaskArn,
        secrets: &[&SecretRef],
    ) -> Result<Values, SecretError> {
        let mut sources: Vec<_> = secrets.iter().copied().map(source).collect();
        sources.dedup();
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

    async fn managed(&self, task: &TaskArn, secrets: &[&SecretRef]) -> Result<Values, SecretError> {
        let unusable =
            |secret: &SecretRef, fault| SecretError::Unusable(secret.value_from.clone(), fault);
        let first = secrets[0];
        let version =
            &Reference::parse(&first.value_from).map_err(|it| unusable(first, it))?.version;
        let call = |signer| async move {
            self.aws_client.aws.secret(&signer, &first.region, version).await
        };
        let whole = self.aws_client.call(Some(task), call).await;
        let whole = whole.map_err(|error| SecretError::Managed(first.value_from.clone(), error))?;
        if whole.is_none() {
            if let Some(file) = secrets.iter().find(|secret| secret.is_file) {
                return Err(unusable(file, ValueError::Binary));
            }
            let consequence = format!("The secret {} is passed as an empty value", version.id);
            warn(task, &consequence, &ValueError::Binary);
        }
        let mut values = Values::new();
        for secret in secrets {
            let value = Reference::parse(&secret.value_from)
                .and_then(|it| managed::pick(whole.as_ref(), it.key.as_deref()));
            values.insert(source(secret), value.map_err(|fault| unusable(secret, fault))?);
        }
        Ok(values)
    }
}

pub fn source(secret: &SecretRef) -> Source {
    Source { region: secret.region.clone(), value_from: secret.value_from.clone() }
}
