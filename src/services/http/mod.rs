//! The local servers. They read snapshots, and never wait for the engine, Docker or the disk.
//! The exceptions are tags and task protection (ECS), stats and EFS mount credentials (the kernel), and fault injection
//! (Docker, tc and iptables).

mod audit;
mod buckets;
mod caller;
mod connections;
mod credentials;
mod introspection;
mod lookups;
mod metadata;
mod networks;
mod prometheus;
mod reply;
mod routes;
mod server;
mod stats;
mod tags;
mod tasks;
mod throttle;
mod views;

pub use introspection::Introspection;
pub use lookups::Lookups;
pub use prometheus::{AgentMetrics, Prometheus};
pub use server::Servers;
pub use tasks::TaskServer;
