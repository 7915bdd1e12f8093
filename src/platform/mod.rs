//! Adapters for the systems outside the agent, each with its own timeouts and quirks.

pub mod aws;
pub mod docker;
pub mod linux;
pub mod logging;
pub mod net;
pub mod systemd;
pub mod timer;
