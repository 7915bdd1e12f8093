//! Websockets to ECS, opened with a signed request.

use std::io;
use std::time::Duration;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ecs::error::BoxError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningInstructions};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{WebSocketStream, client_async_with_config, tungstenite};

use super::Aws;
use super::access::signature;
use super::network::Connection;
use super::sieve::Sieve;
use crate::base::{clip, version};

const DEADLINE: Duration = Duration::from_secs(30);
/// A task definition is at most 64 KiB, so this leaves room for hundreds in one payload.
const LARGEST_MESSAGE: usize = 16 << 20;

pub type Socket = WebSocketStream<Sieve<Box<dyn Connection>>>;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the endpoint {0:?} is not an http or https URL")]
    BadEndpoint(String),
    #[error("the instance has no credentials")]
    NoCredentials(#[from] CredentialsError),
    #[error("cannot sign the request")]
    Signing(#[source] BoxError),
    #[error("cannot connect")]
    Network(#[from] io::Error),
    #[error("refused with {status}: {body}")]
    Refused { status: u16, body: String },
    #[error("the handshake failed")]
    Handshake(#[source] Box<tungstenite::Error>),
}

/// `ws` under a discovered endpoint. It keeps the scheme `http` or `https`, under which it is signed.
pub struct WebSocketUrl {
    text: String,
    uri: http::Uri,
    host: String,
}

impl WebSocketUrl {
    pub fn new(endpoint: &str, query: &[(&str, &str)]) -> Result<Self, ConnectError> {
        let bad_endpoint = || ConnectError::BadEndpoint(endpoint.to_owned());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        let text = format!("{}/ws?{query}", endpoint.trim_end_matches('/'));
        let uri: http::Uri = text.parse().map_err(|_| bad_endpoint())?;
        let authority =
            uri.authority().filter(|_| matches!(uri.scheme_str(), Some("http" | "https")));
        Ok(Self { host: authority.ok_or_else(bad_endpoint)?.to_string(), text, uri })
    }
}

impl Aws {
    pub async fn dial(&self, url: &WebSocketUrl) -> Result<Socket, ConnectError> {
        let attempt = tokio::time::timeout(DEADLINE, self.upgrade(url)).await;
        let result =
            attempt.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()));
        if let Err(ConnectError::Refused { status: 400..=403, .. }) = result {
            self.credentials.invalidate().await;
        }
        result
    }

    /// TCS wants each message behind the headers of a request that has it as its body.
    pub async fn signed_frame(
        &self,
        url: &WebSocketUrl,
        message: &str,
    ) -> Result<String, ConnectError> {
        let signed = tokio::time::timeout(DEADLINE, self.sign(url, message.as_bytes())).await;
        let signed = signed.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))??;
        let header = |name: &str| {
            let (_, value) = signed.headers().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
            Some(format!("{name}: {value}\r\n"))
        };
        let host = Some(format!("Host: {}\r\n", url.host));
        let head =
            [header("Authorization"), host, header("X-Amz-Date"), header("X-Amz-Security-Token")];
        Ok(format!("{}\r\n{message}", head.into_iter().flatten().collect::<String>()))
    }

    async fn upgrade(&self, url: &WebSocketUrl) -> Result<Socket, ConnectError> {
        let request = url.text.replacen("http", "ws", 1).into_client_request();
        let mut request = request.map_err(|error| ConnectError::Handshake(Box::new(error)))?;
        // The websocket's own headers are not part of the signature.
        self.sign(url, &[]).await?.apply_to_request_http1x(&mut request);
        let banner = version::banner().parse().expect("the banner is plain text");
        request.headers_mut().insert(http::header::USER_AGENT, banner);

        let limits = WebSocketConfig::default()
            .max_message_size(Some(LARGEST_MESSAGE))
            .max_frame_size(Some(LARGEST_MESSAGE))
            .read_buffer_size(16 << 10);
        let stream = Sieve::new(self.network.connect(&url.uri).await?, LARGEST_MESSAGE);
        match client_async_with_config(request, stream, Some(limits)).await {
            Ok((socket, _)) => Ok(socket),
            Err(tungstenite::Error::Http(reply)) => {
                let body = String::from_utf8_lossy(reply.body().as_deref().unwrap_or_default());
                Err(ConnectError::Refused {
                    status: reply.status().as_u16(),
                    body: clip(body.trim(), 500).to_owned(),
                })
            }
            Err(error) => Err(ConnectError::Handshake(Box::new(error))),
        }
    }

    async fn sign(
        &self,
        url: &WebSocketUrl,
        body: &[u8],
    ) -> Result<SigningInstructions, ConnectError> {
        let keys = self.credentials.get().await?;
        let headers = [("host", url.host.as_str())].into_iter();
        SignableRequest::new("GET", &url.text, headers, SignableBody::Bytes(body))
            .map_err(Into::into)
            .and_then(|request| signature(keys, &self.region, "ecs", request))
            .map_err(ConnectError::Signing)
    }
}
