//! The Prometheus endpoint.

mod agent;
mod gpus;
mod options;
mod tasks;

use http::StatusCode;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

pub use self::agent::AgentMetrics;
use super::caller::Caller;
use super::reply::{self, Reply};
use super::server::{Answer, Handler, Request};
use crate::domain::config::RateLimit;
use crate::domain::gpu::GpuReport;
use crate::features::stats::Stats;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Prometheus {
    pub agent: AgentMetrics,
    pub gpus: watch::Receiver<GpuReport>,
    /// `None` unless there are to be series for each task.
    pub stats: Option<Stats>,
}

impl Handler for Prometheus {
    /// With task metrics a page can take milliseconds, on the thread that also serves credentials.
    const SOFT_RATE_LIMIT: Option<RateLimit> = Some(RateLimit { per_second: 20, burst: 100 });

    fn handle(&self, request: &Request, _: &Caller) -> Answer {
        if request.uri().path() != "/metrics" {
            return reply::not_found().into();
        }
        let mut registry = Registry::with_prefix("ecsd");
        self.agent.register(&mut registry);
        gpus::register(&mut registry, &self.gpus.borrow().readings);
        let Some(stats) = self.stats.clone() else { return page(&registry).into() };
        gpus::register_assignments(&mut registry, &self.agent.lookups.registry.live_tasks());
        Answer::later(|_| async move {
            tasks::register(&mut registry, &*stats.usage().await);
            page(&registry)
        })
    }
}

fn page(registry: &Registry) -> Reply {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry)
        .expect("a string takes any text");
    reply::typed(StatusCode::OK, OPEN_METRICS, text)
}
