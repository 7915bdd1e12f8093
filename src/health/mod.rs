//! How the host and the agent are doing: host conditions, the watchdog's heartbeats, crash counts
//! and metrics.

mod conditions;
mod crash_tracker;
mod handles;
mod heartbeat;
mod metrics;
mod options;
mod outage;

pub use conditions::{ActiveCondition, Cause, Condition, HostHealth, InstanceStatus, LinkState};
pub use crash_tracker::{CrashAction, CrashTracker};
pub use handles::{
    ConditionHandle, Conditions, HealthReceiver, InstanceStatusHandle, Link, LinkHandle,
};
pub use heartbeat::{Heartbeat, Heartbeats};
pub use metrics::{FeatureMetrics, Metrics, Outcomes, TaskMetrics};
pub use options::{HostOptions, TaskCap};
pub use outage::Outage;
