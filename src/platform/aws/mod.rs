//! AWS: instance metadata, the instance's credentials, ECS and its websockets, and the services
//! that tasks draw on.

mod access;
mod auto_scaling;
mod client;
mod credentials;
mod ec2;
mod ecr;
mod ecs;
mod error;
mod imds;
mod message_filter;
mod network;
mod notices;
mod probe;
mod query;
mod roots;
mod s3;
mod secrets;
mod ssm;
mod upgrade;
mod websocket;
mod xml;

pub use access::{Aws, Signer, domain_of};
use client::Http;
use credentials::InstanceCredentials;
pub use ecs::{Ecs, Endpoints, Instance, Protection, ProtectionChange, Registration};
pub use error::AwsError;
pub use imds::{HostAddress, Imds, ImdsError};
use network::Dialer;
pub use probe::ProbeError;
pub use s3::S3Object;
pub use secrets::SecretVersion;
pub use ssm::MAX_PARAMETERS_PER_CALL;
pub use websocket::{ConnectError, Socket, WebSocketUrl};

fn behavior_version() -> aws_config::BehaviorVersion {
    aws_config::BehaviorVersion::v2026_12_14()
}
