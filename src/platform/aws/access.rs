//! What all AWS calls share: the region, the network path and the signing credentials.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::{Region, SdkConfig};
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sdk_ecs::config::IdentityCache;
use aws_sdk_ecs::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sdk_ecs::config::retry::RetryConfig;
use aws_sdk_ecs::config::timeout::TimeoutConfig;
use aws_sdk_ecs::error::{BoxError, ProvideErrorMetadata, SdkError};
use aws_sigv4::http_request::{SignableRequest, SigningInstructions, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;

use super::{AwsError, Dialer, Http, Imds, InstanceCredentials};
use crate::domain::config;
use crate::domain::task::Credentials;
use crate::domain::util::error_chain;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(42);

pub enum Signer {
    Instance,
    Role(Credentials),
}

/// Each call is one attempt: callers know best when, and whether, to try again.
#[derive(Clone)]
pub struct Aws {
    pub(super) config: Arc<config::Aws>,
    pub(super) network: Arc<Dialer>,
    pub(super) http: Http,
    pub credentials: InstanceCredentials,
    pub region: String,
}

#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    /// Empty means the instance's region.
    pub region: &'a str,
    /// Overrides the endpoint that the SDK would resolve.
    pub endpoint: Option<&'a str>,
}

impl Aws {
    pub fn new(config: &config::Aws, region: &str, imds: Option<Arc<Imds>>) -> Self {
        let network = Arc::new(Dialer::new(config));
        let http = Http::new(network.clone());
        Self {
            credentials: InstanceCredentials::new(config, region, &http, imds),
            config: config.clone().into(),
            network,
            http,
            region: region.to_owned(),
        }
    }

    pub async fn ecs_url(&self) -> Result<String, AwsError> {
        match &self.config.endpoints.ecs {
            Some(chosen) => Ok(chosen.clone()),
            None => ecs_url(&self.region, self.config.use_dual_stack, self.config.use_fips).await,
        }
    }

    pub(super) fn sdk(&self, to: Destination, signer: &Signer) -> SdkConfig {
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(30))
            .operation_timeout(CALL_TIMEOUT);
        let region = if to.region.is_empty() { &self.region } else { to.region };
        let mut sdk = SdkConfig::builder()
            .behavior_version(super::behavior_version())
            .region(Region::new(region.to_owned()))
            .http_client(self.http.for_sdk())
            .credentials_provider(self.credentials_of(signer))
            .identity_cache(IdentityCache::no_cache())
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts.build())
            // The SDK rejects these two together with a custom endpoint.
            .use_fips(self.config.use_fips && to.endpoint.is_none())
            .use_dual_stack(self.config.use_dual_stack && to.endpoint.is_none());
        sdk.set_endpoint_url(to.endpoint.map(str::to_owned));
        sdk.build()
    }

    pub(super) fn credentials_of(&self, signer: &Signer) -> SharedCredentialsProvider {
        match signer {
            Signer::Instance => SharedCredentialsProvider::new(self.credentials.clone()),
            Signer::Role(role) => {
                SharedCredentialsProvider::new(aws_credential_types::Credentials::new(
                    &role.access_key_id,
                    role.secret_access_key.expose(),
                    Some(role.session_token.expose().to_owned()),
                    None,
                    "ECS",
                ))
            }
        }
    }

    /// Converts the result of an SDK call, and invalidates the instance's credentials if AWS rejected them.
    pub(super) async fn checked<T, E>(
        &self,
        service: &'static str,
        signer: &Signer,
        result: Result<T, SdkError<E>>,
    ) -> Result<T, AwsError>
    where
        E: ProvideErrorMetadata + Error + Send + Sync + 'static,
    {
        match result {
            Ok(reply) => Ok(reply),
            Err(error) => {
                Err(self.invalidate_if_rejected(signer, AwsError::of(service, error)).await)
            }
        }
    }

    /// Invalidates the instance's credentials if AWS rejected them.
    pub(super) async fn invalidate_if_rejected(
        &self,
        signer: &Signer,
        error: AwsError,
    ) -> AwsError {
        if matches!(signer, Signer::Instance) && error.rejects_credentials() {
            self.credentials.invalidate().await;
        }
        error
    }
}

/// Task definitions supply regions, and a region becomes part of a host name.
pub(super) fn check_region(region: &str) -> Result<(), AwsError> {
    let is_valid = region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_valid
        .then_some(())
        .ok_or_else(|| AwsError::refusal("InvalidRegion", &format!("{region:?} is not a region")))
}

/// What follows a service's name in its host name, such as `eu-north-1.amazonaws.com`.
///
/// It is the same for all services of a partition, so it is derived from the SDK's rules for ECS.
pub async fn domain_of(region: &str, is_dual_stack: bool) -> Result<String, AwsError> {
    let url = ecs_url(region, is_dual_stack, false).await?;
    Ok(url.trim_start_matches("https://ecs.").to_owned())
}

async fn ecs_url(region: &str, is_dual_stack: bool, is_fips: bool) -> Result<String, AwsError> {
    let params = Params::builder().region(region).use_dual_stack(is_dual_stack).use_fips(is_fips);
    let resolve = async { DefaultResolver::new().resolve_endpoint(&params.build()?).await };
    let endpoint =
        resolve.await.map_err(|error| AwsError::refusal("NoEndpoint", &error_chain(&*error)))?;
    Ok(endpoint.url().to_owned())
}

/// Signs a request that is not made through an SDK client.
pub(super) fn signature(
    keys: aws_credential_types::Credentials,
    region: &str,
    service: &str,
    request: SignableRequest,
) -> Result<SigningInstructions, BoxError> {
    let identity = keys.into();
    let parameters = SigningParams::builder().identity(&identity).region(region).name(service);
    let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default());
    Ok(sign(request, &parameters.build()?.into())?.into_parts().0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_partition_has_its_own_domain() {
        for (region, is_dual_stack, suffix) in [
            ("eu-north-1", false, "amazonaws.com"),
            ("eu-north-1", true, "api.aws"),
            ("cn-north-1", false, "amazonaws.com.cn"),
            ("us-iso-east-1", false, "c2s.ic.gov"),
        ] {
            assert_eq!(
                domain_of(region, is_dual_stack).await.unwrap(),
                format!("{region}.{suffix}")
            );
        }
    }
}
