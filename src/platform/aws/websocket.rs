//! Websockets to ECS, opened with a signed request.

use std::io;
use std::time::Duration;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_ecs::error::BoxError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningInstructions};
use http::header::{HOST, USER_AGENT};
use http_body_util::Empty;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::Aws;
use super::access::signature;
use super::message_filter::OversizedMessageFilter;
use super::upgrade::{Stream, upgrade};
use crate::domain::util::version;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A task definition is at most 64 KiB, so this leaves room for hundreds in one payload.
const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub type Socket = WebSocketStream<OversizedMessageFilter<Stream>>;

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("the endpoint {0:?} is not an http or https URL")]
    BadEndpoint(String),
    #[error("the instance has no credentials")]
    NoCredentials(#[from] CredentialsError),
    #[error("cannot sign the request")]
    Signing(#[source] BoxError),
    #[error("cannot connect")]
    Connect(#[from] io::Error),
    #[error("refused with {status}: {body}")]
    Refused { status: u16, body: String },
    #[error("the handshake failed")]
    Handshake(#[from] hyper::Error),
    #[error("the response is not a valid websocket handshake")]
    NoWebSocket,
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
        let attempt = tokio::time::timeout(CONNECT_TIMEOUT, self.open(url)).await;
        let result =
            attempt.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()));
        if let Err(ConnectError::Refused { status: 400..=403, .. }) = result {
            self.credentials.invalidate().await;
        }
        result
    }

    /// TCS expects each message to be prefixed with the signed headers of a request that has it as its body.
    pub async fn signed_frame(
        &self,
        url: &WebSocketUrl,
        message: &str,
    ) -> Result<String, ConnectError> {
        let signed =
            tokio::time::timeout(CONNECT_TIMEOUT, self.sign(url, message.as_bytes())).await;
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

    async fn open(&self, url: &WebSocketUrl) -> Result<Socket, ConnectError> {
        let target = url.uri.path_and_query().map_or("/", |target| target.as_str());
        let request = http::Request::get(target)
            .header(HOST, &url.host)
            .header(USER_AGENT, version::banner());
        let mut request =
            request.body(Empty::new()).map_err(|_| ConnectError::BadEndpoint(url.text.clone()))?;
        self.sign(url, &[]).await?.apply_to_request_http1x(&mut request);
        let stream = upgrade(self.network.connect(&url.uri).await?, request).await?;

        let limits = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(Some(MAX_MESSAGE_BYTES))
            .read_buffer_size(16 << 10);
        let stream = OversizedMessageFilter::new(stream, MAX_MESSAGE_BYTES);
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(limits)).await)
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
