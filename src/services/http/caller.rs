//! Identifies the client of a connection.

use std::net::SocketAddr;

use super::buckets::Buckets;
use crate::domain::task::{Task, TaskArn};
use crate::platform::logging::id;
use crate::state::TaskRegistry;

pub struct Caller {
    pub address: SocketAddr,
    /// The task that has this address. All other clients share one identity, since a process on the host's
    /// network can choose from millions of loopback addresses.
    pub task: Option<TaskArn>,
}

impl Caller {
    pub fn at(address: SocketAddr, registry: &TaskRegistry) -> Self {
        let ip = address.ip().to_canonical();
        if ip.is_loopback() {
            return Self { address, task: None };
        }
        let text = ip.to_string();
        let is_on_dockers_bridge = |task: &Task| {
            let seen = task.containers.iter().flat_map(|container| &container.observed);
            seen.flat_map(|seen| &seen.networks).any(|network| network.ipv4 == text)
        };
        let task = registry.task_at(ip).or_else(|| {
            let mut tasks = registry.live_tasks().into_iter();
            tasks.find(|task| is_on_dockers_bridge(task))
        });
        Self { address, task: task.map(|task| task.spec.arn.clone()) }
    }
}

/// Logs a warning about a client that exceeds a limit, at most once a minute for each.
pub struct Warnings(Buckets);

impl Default for Warnings {
    fn default() -> Self {
        Self(Buckets::once_in(std::time::Duration::from_mins(1)))
    }
}

impl Warnings {
    pub fn about(&self, task: Option<&TaskArn>, problem: &str) {
        if self.0.take(task) {
            let who = task.map_or("A client whose address belongs to no task".into(), |task| {
                format!("Task {}", task.short_id())
            });
            let task_id = task.map(TaskArn::id);
            tracing::warn!(message_id = id::THROTTLED, task_id, "{who} {problem}");
        }
    }
}
