//! The ECS API.

mod discover;
mod for_tasks;
mod instance;
mod register;
mod submit;

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_ecs::config::http::HttpRequest;
use aws_sdk_ecs::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_ecs::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_ecs::error::{BoxError, ProvideErrorMetadata, SdkError};
use backon::Retryable;
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use super::access::Destination;
use super::{Aws, AwsError, Signer};
use crate::domain::config::Cluster;
use crate::domain::util::{Backoff, version};

pub use discover::Endpoints;
pub use for_tasks::{Protection, ProtectionChange};
pub use instance::Instance;
pub use register::Registration;

#[derive(Clone)]
pub struct Ecs {
    client: aws_sdk_ecs::Client,
    aws: Aws,
    endpoints: Arc<Mutex<Option<discover::Endpoints>>>,
}

impl Ecs {
    pub fn new(aws: &Aws, detailed_os: &str) -> Self {
        let to = Destination { region: &aws.region, endpoint: aws.config.endpoints.ecs.as_deref() };
        let sdk = aws_sdk_ecs::config::Builder::from(&aws.sdk(to, &Signer::Instance));
        Self {
            client: aws_sdk_ecs::Client::from_conf(
                sdk.interceptor(UserAgent::new(detailed_os)).build(),
            ),
            aws: aws.clone(),
            endpoints: Arc::default(),
        }
    }

    pub fn credentials_expiry(&self) -> Option<jiff::Timestamp> {
        self.aws.credentials.expiry()
    }

    pub async fn create_cluster(&self, cluster: &Cluster) -> Result<(), AwsError> {
        self.checked(self.client.create_cluster().cluster_name(cluster.name()).send().await)
            .await
            .map(drop)
    }

    /// Forced, so that ECS reschedules any task that was accepted here and never started.
    pub async fn deregister(&self, cluster: &Cluster, instance_arn: &str) -> Result<(), AwsError> {
        // The caller moves the state aside next, so this is the only chance to retry.
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(4), 2.0);
        let attempt = || async {
            let call = self.client.deregister_container_instance().cluster(cluster.as_str());
            self.checked(call.container_instance(instance_arn).force(true).send().await).await
        };
        attempt.retry(backoff.take(2)).when(AwsError::is_transient).await.map(drop)
    }

    async fn checked<T, E>(&self, result: Result<T, SdkError<E>>) -> Result<T, AwsError>
    where
        E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    {
        self.aws.checked("ECS", &Signer::Instance, result).await
    }

    /// For a call that many roles may not make. A denial does not invalidate the instance's credentials.
    async fn checked_optional<T, E>(&self, result: Result<T, SdkError<E>>) -> Result<T, AwsError>
    where
        E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    {
        match result {
            Err(error) if error.code() == Some("AccessDeniedException") => {
                Err(AwsError::of("ECS", error))
            }
            result => self.checked(result).await,
        }
    }
}

/// For the fields that upstream sends and the public API model, and so the SDK, lacks.
fn edit_body(request: &mut HttpRequest, edit: impl FnOnce(&mut Map<String, Value>)) {
    let Some(Ok(mut fields)) = request.body().bytes().map(serde_json::from_slice) else { return };
    edit(&mut fields);
    let body = Value::Object(fields).to_string();
    request.headers_mut().insert("content-length", body.len().to_string());
    *request.body_mut() = body.into();
}

#[derive(Debug)]
struct UserAgent(String);

impl UserAgent {
    fn new(detailed_os: &str) -> Self {
        let os = detailed_os.replace(|c: char| !c.is_ascii_graphic(), "_");
        Self(format!("{} (linux; {os}) (+http://aws.amazon.com/ecs/)", version::banner()))
    }
}

impl Intercept for UserAgent {
    fn name(&self) -> &'static str {
        "UserAgent"
    }

    fn modify_before_transmit(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        context.request_mut().headers_mut().try_insert("user-agent", self.0.clone())?;
        Ok(())
    }
}
