//! Port 51679, which tasks see as 169.254.170.2.

use std::io;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use prometheus_client::metrics::counter::Counter;
use socket2::SockRef;
use tokio::net::TcpStream;

use super::audit::AuditLog;
use super::caller::{Caller, Warnings};
use super::lookups::Lookups;
use super::metadata::{ContainerView, TaskView};
use super::reply::{self, Reply};
use super::routes::{Route, Subject};
use super::server::{Answer, Handler, Request};
use super::stats::StatsReader;
use super::throttle::Throttle;
use super::views::Version;
use super::{credentials, tags};
use crate::domain::config::{self, RateLimit};
use crate::domain::task::Task;
use crate::features::stats::Stats;
use crate::features::{RouteLimit, RouteMatch, RouteRequest};
use crate::platform::net::bridge_guard::REPLY_PRIORITY;

pub struct TaskServer {
    lookups: Lookups,
    throttled_requests: Counter,
    stats: StatsReader,
    audit: Arc<AuditLog>,
    show_zone: bool,
    throttle: Throttle,
    warnings: Warnings,
}

impl TaskServer {
    pub fn new(
        config: &config::Host,
        throttled_requests: Counter,
        lookups: Lookups,
        stats: Stats,
    ) -> Self {
        Self {
            audit: AuditLog::start(config.logs.audit.clone(), lookups.registry.clone()).into(),
            throttled_requests,
            stats: StatsReader::new(stats),
            lookups,
            show_zone: config.zone_in_metadata,
            throttle: Throttle::new(config.rate_limit),
            warnings: Warnings::default(),
        }
    }

    fn refuse(&self, request: &Request, caller: &Caller, route: &Route) -> Reply {
        let task = route.owner().or(caller.task.as_ref());
        self.throttled_requests.inc();
        self.audit.record_throttled(request, caller.address, task);
        // `OnceInFiveSeconds` is part of the route's protocol, so the warning about the setting does not apply.
        if !matches!(route, Route::Feature(it, Some(_)) if it.route.limit == RouteLimit::OnceInFiveSeconds)
        {
            self.warnings.about(
            task,
            "asks for credentials or metadata more often than ECS_TASK_METADATA_RPS_LIMIT allows, \
             and gets status 429",
        );
        }
        reply::text(StatusCode::TOO_MANY_REQUESTS, "You have reached maximum request limit.")
    }

    fn describe(
        &self,
        task: Arc<Task>,
        index: Option<usize>,
        subject: Subject,
        version: Version,
    ) -> Answer {
        let reply = match (subject, index) {
            (Subject::Tagged, _) => {
                let (lookups, show_zone) = (self.lookups.clone(), self.show_zone);
                return Answer::later(async move |_| {
                    tags::reply(&lookups, &task, version, show_zone).await
                });
            }
            (Subject::Stats, _) => {
                let stats = self.stats.clone();
                return Answer::later(move |_| stats.reply(task, index, version));
            }
            (Subject::Metadata, Some(index)) => {
                reply::json(StatusCode::OK, &ContainerView::of(&task, index, version))
            }
            (Subject::Metadata, None) => match self.lookups.registry.identity() {
                Some(identity) => {
                    reply::cached_json(&task.scratch.metadata[version as usize], || {
                        TaskView::of(&task, &identity, version, self.show_zone)
                    })
                }
                None => reply::unregistered(),
            },
        };
        reply.into()
    }
}

fn call_feature(
    found: RouteMatch,
    container: Option<(Arc<Task>, usize)>,
    request: &Request,
) -> Answer {
    let (route, rest, method) = (found.route, found.rest.to_owned(), request.method().clone());
    if !route.methods.contains(&method) {
        return reply::text(StatusCode::METHOD_NOT_ALLOWED, "").into();
    }
    // Unknown ids bypass `OnceInFiveSeconds`, so they may not send a large body.
    let is_rare = route.limit == RouteLimit::OnceInFiveSeconds && container.is_some();
    let answer = Answer::later(async move |body| {
        let (status, body) = route.handle(RouteRequest { method, container, rest, body }).await;
        reply::typed(status, reply::JSON, body)
    });
    if is_rare { answer.with_large_body() } else { answer }
}

impl Handler for TaskServer {
    const SOFT_RATE_LIMIT: Option<RateLimit> = None;

    fn configure(&self, stream: &TcpStream) -> io::Result<()> {
        SockRef::from(stream).set_priority(REPLY_PRIORITY)
    }

    fn add_headers(&self, request: &Request, caller: &Caller, headers: &mut HeaderMap) {
        self.throttle.describe(request, caller, headers);
    }

    fn handle(&self, request: &Request, caller: &Caller) -> Answer {
        let normalized = reply::with_single_slashes(request.uri());
        let uri = normalized.as_ref().unwrap_or(request.uri());
        let route = Route::of(uri, caller.address.ip(), &self.lookups);
        if !self.throttle.allows(caller, uri, &route, normalized.is_some()) {
            return self.refuse(request, caller, &route).into();
        }
        if normalized.is_some() {
            return reply::redirect(uri).into();
        }
        match route {
            Route::Credentials { version, id, grant } => {
                let reply = credentials::reply(version, &id, grant.as_deref());
                let served = grant.as_deref().filter(|_| reply.status().is_success());
                self.audit.record(request, caller.address, reply.status(), served);
                reply.into()
            }
            Route::MountCredentials(grant) => {
                credentials::for_mount_helper(grant, request, caller, &self.audit)
            }
            Route::Description { task, index, subject, version } => {
                self.describe(task, index, subject, version)
            }
            Route::Feature(found, container) => call_feature(found, container, request),
            Route::Unmatched(reply) => reply.into(),
        }
    }
}
