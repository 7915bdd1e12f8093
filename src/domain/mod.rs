//! Types and decisions. Nothing here does I/O, which `tests/layers.rs` checks.

pub mod config;
pub mod go_agent;
pub mod gpu;
pub mod identity;
pub mod self_healing;
pub mod task;
pub mod util;
