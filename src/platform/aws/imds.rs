//! The instance metadata service, version 2.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_config::imds;
use aws_config::provider_config::ProviderConfig;
use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_types::body::SdkBody;
use bytes::Bytes;
use http::Request;
use tokio::time::timeout;

use super::{Dialer, Http};
use crate::domain::config;

const READ_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum ImdsError {
    #[error("cannot read {path} from the instance metadata service")]
    Unreachable { path: String, source: BoxError },
    #[error("the instance metadata service answered {status} for {path}")]
    Status { path: String, status: u16 },
    #[error("the instance metadata service has no usable {0}")]
    Unusable(String),
}

#[derive(Debug, Clone, Copy)]
pub enum HostAddress {
    PrivateIpv4,
    PublicIpv4,
    Ipv6,
}

pub struct Imds {
    endpoint: String,
    http: Http,
    client: Mutex<Option<imds::Client>>,
}

impl Imds {
    pub fn new(endpoint: &str) -> Self {
        Self {
            endpoint: endpoint.to_owned(),
            http: Http::new(Dialer::plain().into()),
            client: Mutex::new(None),
        }
    }

    /// `None` if instance metadata is disabled.
    pub fn from_config(config: &config::Aws) -> Option<Arc<Self>> {
        config.imds_endpoint.as_deref().map(Self::new).map(Arc::new)
    }

    pub async fn address(&self, kind: HostAddress) -> Result<Option<String>, ImdsError> {
        let path = match kind {
            HostAddress::PrivateIpv4 => "meta-data/local-ipv4",
            HostAddress::PublicIpv4 => "meta-data/public-ipv4",
            HostAddress::Ipv6 => "meta-data/ipv6",
        };
        self.optional(path).await
    }

    /// A value under `/latest/` that every instance has.
    pub async fn get(&self, path: &str) -> Result<String, ImdsError> {
        self.optional(path).await?.ok_or_else(|| ImdsError::Unusable(path.to_owned()))
    }

    pub async fn optional(&self, path: &str) -> Result<Option<String>, ImdsError> {
        let error = match self.client()?.get(format!("/latest/{path}")).await {
            Ok(text) => return Ok(Some(text.into())),
            Err(imds::client::error::ImdsError::ErrorResponse(reply)) => {
                match reply.response().status().as_u16() {
                    // A proxy in front of IMDS may forbid single paths.
                    403 | 404 => return Ok(None),
                    status => ImdsError::Status { path: path.to_owned(), status },
                }
            }
            Err(source) => {
                ImdsError::Unreachable { path: path.to_owned(), source: Box::new(source) }
            }
        };
        self.drop_token();
        Err(error)
    }

    /// Empty if there is none. It may be binary, such as gzip, and the SDK's client returns only text.
    pub async fn user_data(&self) -> Result<Bytes, ImdsError> {
        let url = |path| format!("{}/latest/{path}", self.endpoint.trim_end_matches('/'));
        let fetch = async {
            let request = Request::put(url("api/token"))
                .header("x-aws-ec2-metadata-token-ttl-seconds", "21600");
            let token = self.http.send(request.body(SdkBody::empty())?).await?;
            if !token.status().is_success() {
                return Err(format!("the request for a token got status {}", token.status()).into());
            }
            let request = Request::get(url("user-data"))
                .header("x-aws-ec2-metadata-token", &token.body()[..]);
            Ok::<_, BoxError>(self.http.send(request.body(SdkBody::empty())?).await?)
        };
        let reply =
            timeout(2 * READ_TIMEOUT, fetch).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let path = "user-data".to_owned();
        match reply.map(|reply| (reply.status().as_u16(), reply.into_body())) {
            Ok((200, body)) => Ok(body),
            Ok((403 | 404, _)) => Ok(Bytes::new()),
            Ok((status, _)) => Err(ImdsError::Status { path, status }),
            Err(source) => Err(ImdsError::Unreachable { path, source }),
        }
    }

    /// The client would keep a revoked token for hours, and the only way to drop it is a new client.
    pub(super) fn drop_token(&self) {
        *self.client.lock().expect("panics abort") = None;
    }

    pub(super) fn client(&self) -> Result<imds::Client, ImdsError> {
        let mut client = self.client.lock().expect("panics abort");
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let config = ProviderConfig::without_region()
            .with_behavior_version(Some(super::behavior_version()))
            .with_http_client(self.http.for_sdk());
        let builder =
            imds::Client::builder().configure(&config).max_attempts(1).read_timeout(READ_TIMEOUT);
        let builder = builder
            .endpoint(&self.endpoint)
            .map_err(|why| ImdsError::Unusable(format!("endpoint at {} ({why})", self.endpoint)))?;
        Ok(client.insert(builder.build()).clone())
    }
}
