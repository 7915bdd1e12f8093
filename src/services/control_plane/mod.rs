//! The agent's side of ECS's control plane.

pub mod acs;
mod attachments;
pub mod auto_scaling;
mod capabilities;
mod instance_watch;
mod outbox;
mod registration;
mod self_healing;
mod session;
mod tcs;

pub use acs::{Acs, AcsStatus, Messages};
pub use attachments::Attachments;
pub use capabilities::capabilities;
pub use instance_watch::InstanceWatch;
pub use outbox::Outbox;
#[cfg(test)]
pub use outbox::ReportSink;
pub use registration::{Registrar, RegistrationError};
pub use self_healing::{HealingStore, SelfHealer};
pub use tcs::Tcs;
