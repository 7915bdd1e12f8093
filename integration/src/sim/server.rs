//! HTTP, TLS and the proxy: takes each request through its checks and faults to its handler.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, net};

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::log::{Channel, Event};
use super::services::{Call, Service};
use super::{
    ACS_CONNECT, Fault, IMDS, Keys, Listeners, Scheme, Shared, TCS_CONNECT, acs, imds, random_id,
    sigv4, tcs,
};

pub type Response = http::Response<Full<Bytes>>;

/// Why a request is not served.
pub enum Refusal {
    Error { status: u16, kind: String, message: String, is_violation: bool },
    HangUp,
}

impl Refusal {
    /// An error that a correct agent can meet.
    pub fn error(status: u16, kind: &str, message: &str) -> Refusal {
        Refusal::Error { status, kind: kind.into(), message: message.into(), is_violation: false }
    }

    /// A protocol violation, which fails the test.
    pub fn violation(status: u16, kind: &str, message: &str) -> Refusal {
        Refusal::Error { status, kind: kind.into(), message: message.into(), is_violation: true }
    }
}

/// A plain description of a problem is a violation.
impl From<String> for Refusal {
    fn from(problem: String) -> Refusal {
        Refusal::violation(400, "InvalidParameterException", &problem)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ListenerKind {
    Imds,
    Ecs,
    Proxy,
    /// ECS, by way of the proxy.
    Tunnel,
}

pub fn run(
    shared: Arc<Shared>,
    listeners: Listeners,
    mut further: mpsc::UnboundedReceiver<net::TcpListener>,
) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("start a runtime");
    runtime.spawn(accept(shared.clone(), listeners.imds, ListenerKind::Imds));
    runtime.spawn(accept(shared.clone(), listeners.ecs, ListenerKind::Ecs));
    runtime.spawn(accept(shared.clone(), listeners.proxy, ListenerKind::Proxy));
    while let Some(listener) = runtime.block_on(further.recv()) {
        runtime.spawn(accept(shared.clone(), listener, ListenerKind::Ecs));
    }
}

async fn accept(
    shared: Arc<Shared>,
    listener: net::TcpListener,
    listener_kind: ListenerKind,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        let _ = stream.set_nodelay(true);
        tokio::spawn(serve(shared.clone(), Box::new(stream), listener_kind));
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// The future is boxed because a tunnel is a connection within a connection.
fn serve(
    shared: Arc<Shared>,
    mut stream: Box<dyn Stream>,
    listener_kind: ListenerKind,
) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    Box::pin(async move {
        if shared.scheme == Scheme::Https
            && matches!(listener_kind, ListenerKind::Ecs | ListenerKind::Tunnel)
        {
            let certificates = &shared.certificates;
            let acceptor = if shared.lock().is_impostor {
                &certificates.impostor
            } else {
                &certificates.genuine
            };
            match acceptor.accept(stream).await {
                Ok(secured) => stream = Box::new(secured),
                Err(error) => {
                    return shared.lock().log.record(
                        Channel::Transport,
                        "HandshakeFailed",
                        error.to_string().into(),
                    );
                }
            }
        }
        let service = service_fn(|request| answer(shared.clone(), request, listener_kind));
        // An agent may drop a connection at any moment: tests kill it.
        let _ = http1::Builder::new()
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
            .await;
    })
}

/// One request, read whole.
struct Exchange {
    shared: Arc<Shared>,
    listener_kind: ListenerKind,
    head: Parts,
    body: Bytes,
}

async fn answer(
    shared: Arc<Shared>,
    mut request: Request<Incoming>,
    listener_kind: ListenerKind,
) -> io::Result<Response> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let exchange = Exchange { shared, listener_kind, head, body };
    match (listener_kind, exchange.head.uri.path()) {
        (ListenerKind::Imds, _) => exchange.imds().await,
        (ListenerKind::Proxy, _) => Ok(exchange.tunnel(upgrade)),
        (_, "/acs/ws") => exchange.websocket(ACS_CONNECT, upgrade).await,
        (_, "/tcs/ws") => exchange.websocket(TCS_CONNECT, upgrade).await,
        (_, "/ping" | "/acs/ping" | "/tcs/ping") => exchange.probe().await,
        _ => exchange.call().await,
    }
}

impl Exchange {
    async fn imds(&self) -> io::Result<Response> {
        let entry = self.record(Channel::Imds, self.head.uri.path(), Value::Null);
        let outcome = async {
            self.inject_fault(Service::Ecs, IMDS).await?;
            self.inject_fault(Service::Ecs, self.head.uri.path()).await?;
            let mut response =
                respond(200, "text/plain", self.shared.lock().imds.serve(&self.head)?);
            if let Some(ttl) = self.head.headers.get(imds::TTL_HEADER) {
                response.headers_mut().insert(imds::TTL_HEADER, ttl.clone());
            }
            Ok(response)
        };
        self.conclude(entry, outcome.await, "text/plain", |kind, _| kind.into())
    }

    /// An unsigned request, which shows only that the endpoint is reachable, and what its clock says.
    async fn probe(&self) -> io::Result<Response> {
        let entry = self.record(Channel::Transport, self.head.uri.path(), Value::Null);
        let outcome = self.inject_fault(Service::Ecs, self.head.uri.path()).await.map(|()| {
            let now = jiff::Timestamp::now() + self.shared.lock().clock_lead;
            let date = now.strftime("%a, %d %b %Y %T GMT").to_string();
            let mut response = respond(404, "text/xml", "<UnknownOperationException/>");
            response.headers_mut().insert(header::DATE, date.parse().expect("a date is ASCII"));
            response
        });
        self.conclude(entry, outcome, "text/plain", |kind, _| kind.into())
    }

    async fn call(&self) -> io::Result<Response> {
        let call = Call::parse(&self.head, &self.body);
        let entry = self.record(Channel::Api, &call.operation, call.input.clone());
        let outcome = async {
            if call.access_key == Keys::operator().id {
                self.inject_fault(call.service, &super::by_operator(&call.operation)).await?;
                return self.shared.lock().serve_operator(&call, &self.head, &self.body);
            }
            if !call.is_well_formed {
                let (method, uri) = (&self.head.method, &self.head.uri);
                return Err(format!("{method} {uri} is no call in the service's protocol").into());
            }
            self.admit(&call, call.service.expired()).await?;
            let base_url = format!("{}://{}", self.shared.scheme, call.host);
            self.shared.lock().serve(&call, &base_url)
        };
        self.conclude(entry, outcome.await, call.service.content_type(), |kind, message| {
            call.service.error_body(kind, message)
        })
    }

    async fn websocket(&self, name: &'static str, upgrade: OnUpgrade) -> io::Result<Response> {
        let query = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes())
            .collect::<Value>();
        let entry = self.record(Channel::Api, name, query.clone());
        let outcome = async {
            let key = self.header("sec-websocket-key");
            if self.head.method != Method::GET
                || key.is_empty()
                || self.header("sec-websocket-version") != "13"
            {
                return Err(String::from("the request is not a websocket upgrade").into());
            }
            let call = Call::new(&self.head, Service::Ecs, name, query.clone());
            let message = "The security token included in the request is expired";
            self.admit(&call, Refusal::error(403, "ExpiredTokenException", message)).await?;
            let (cluster, instance) = if name == ACS_CONNECT {
                ("clusterArn", "containerInstanceArn")
            } else {
                ("cluster", "containerInstance")
            };
            self.shared.lock().find_instance(&query[cluster], &query[instance])?;

            let (shared, head, query) = (self.shared.clone(), self.head.clone(), query.clone());
            let wants_credentials = query["sendCredentials"] == "true";
            tokio::spawn(async move {
                let Ok(stream) = upgrade.await else { return };
                let limits = WebSocketConfig::default().max_frame_size(Some(acs::MAX_FRAME_BYTES));
                let socket = WebSocketStream::from_raw_socket(
                    TokioIo::new(stream),
                    Role::Server,
                    Some(limits),
                )
                .await;
                match name {
                    ACS_CONNECT => acs::run_connection(shared, socket, wants_credentials).await,
                    _ => tcs::run_connection(shared, socket, head, query).await,
                }
            });
            let response = http::Response::builder()
                .status(101)
                .header(header::CONNECTION, "Upgrade")
                .header(header::UPGRADE, "websocket")
                .header(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
            Ok(response.body(Full::default()).expect("the headers are valid"))
        };
        self.conclude(entry, outcome.await, "application/json", |kind, message| {
            json!({kind: message}).to_string()
        })
    }

    fn tunnel(&self, upgrade: OnUpgrade) -> Response {
        self.record(Channel::Transport, "Proxy", self.head.uri.to_string().into());
        let name = self.head.uri.host().unwrap_or_default();
        let is_ours = name == super::DNS_NAME || self.shared.aws_names.iter().any(|it| it == name);
        if self.head.method != Method::CONNECT || !is_ours {
            let problem =
                format!("{} {} should not have come to the proxy", self.head.method, self.head.uri);
            self.shared.lock().log.violation("Proxy", &problem);
            return respond(403, "text/plain", problem);
        }
        let shared = self.shared.clone();
        tokio::spawn(async move {
            if let Ok(stream) = upgrade.await {
                serve(shared, Box::new(TokioIo::new(stream)), ListenerKind::Tunnel).await;
            }
        });
        Response::default()
    }

    /// Checks come before faults, so that an outage hides no violation.
    async fn admit(&self, call: &Call, if_expired: Refusal) -> Result<(), Refusal> {
        if self.shared.lock().admit(call, &self.head, &self.body)? {
            return Err(if_expired);
        }
        self.inject_fault(call.service, &call.operation).await?;
        for item in call.items() {
            self.inject_fault(call.service, &item).await?;
        }
        Ok(())
    }

    async fn inject_fault(&self, service: Service, name: &str) -> Result<(), Refusal> {
        let fault = self.shared.lock().faults.take(name);
        match fault {
            None => Ok(()),
            Some(Fault::Error { status, kind, message }) => {
                Err(Refusal::error(status, &kind, &message))
            }
            Some(Fault::Throttle) => Err(service.throttled()),
            Some(Fault::Deny) => Err(service.denied()),
            Some(Fault::HangUp) => Err(Refusal::HangUp),
            Some(Fault::Delay(delay)) => {
                tokio::time::sleep(delay).await;
                Ok(())
            }
            Some(Fault::Stall) => {
                while self.shared.lock().faults.is_stalling(name) {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Ok(())
            }
        }
    }

    /// Logs the request as it arrives, and returns its index in the log.
    fn record(&self, channel: Channel, kind: &str, body: Value) -> usize {
        let (access_key, region) = sigv4::claims(self.header("authorization"));
        let events = &mut self.shared.lock().log.events;
        events.push(Event {
            host: self.header("host").into(),
            proxied: self.listener_kind == ListenerKind::Tunnel,
            access_key: access_key.into(),
            region: region.into(),
            request_id: random_id(),
            ..Event::new(channel, kind, body)
        });
        events.len() - 1
    }

    /// Logs a refusal, and formats it as this service does. An `Err` makes hyper close the connection.
    fn conclude(
        &self,
        entry: usize,
        outcome: Result<Response, Refusal>,
        content_type: &str,
        error_body: impl Fn(&str, &str) -> String,
    ) -> io::Result<Response> {
        let log = &mut self.shared.lock().log;
        let mut response = match outcome {
            Ok(response) => response,
            Err(Refusal::HangUp) => {
                log.events[entry].refusal = Some("hung up".into());
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            Err(Refusal::Error { status, kind, message, is_violation }) => {
                log.events[entry].refusal = Some(format!("{status} {kind}"));
                if is_violation {
                    log.violation(&log.events[entry].kind.clone(), &message);
                }
                respond(status, content_type, error_body(&kind, &message))
            }
        };
        let request_id = log.events[entry].request_id.parse().expect("an id is ASCII");
        response.headers_mut().insert("x-amzn-requestid", request_id);
        Ok(response)
    }

    fn header(&self, name: &str) -> &str {
        header(&self.head, name)
    }
}

/// The value of a header, or the empty string if it is absent.
pub fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub fn respond(status: u16, content_type: &str, body: impl Into<Bytes>) -> Response {
    let response =
        http::Response::builder().status(status).header(header::CONTENT_TYPE, content_type);
    response.body(Full::new(body.into())).expect("the status is valid")
}
