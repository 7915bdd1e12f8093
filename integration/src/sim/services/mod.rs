//! The AWS services that an agent calls, all behind one port.
//!
//! [`call`] routes a request to its service and [`access`] authorizes it. Each service's module holds its
//! state, its operations and the methods by which a test controls it.

mod access;
mod auto_scaling;
mod call;
mod ec2;
mod ecr;
mod logs;
mod protection;
mod s3;
mod secrets;
mod ssm;
mod sts;
mod tags;

use serde_json::Value;

pub use self::call::{Call, Service};
pub use self::logs::LogEvent;
pub use self::secrets::SecretVersion;
pub use self::tags::Tags;
use super::State;
use super::server::{Refusal, Response, respond};
use super::shape::Shape;

pub const GET_PARAMETERS: &str = "GetParameters";
pub const GET_SECRET: &str = "GetSecretValue";
pub const GET_OBJECT: &str = "GetObject";
pub const PUT_OBJECT: &str = "PutObject";
pub const HEAD_BUCKET: &str = "HeadBucket";
pub const GET_BUCKET_LOCATION: &str = "GetBucketLocation";
pub const GET_ECR_TOKEN: &str = "GetAuthorizationToken";
pub const CREATE_LOG_GROUP: &str = "CreateLogGroup";
pub const CREATE_LOG_STREAM: &str = "CreateLogStream";
pub const PUT_LOG_EVENTS: &str = "PutLogEvents";
pub const DESCRIBE_TAGS: &str = "DescribeTags";
pub const SET_INSTANCE_HEALTH: &str = "SetInstanceHealth";
pub const GET_CALLER_IDENTITY: &str = "GetCallerIdentity";
pub const LIST_TAGS: &str = "ListTagsForResource";
pub const GET_PROTECTION: &str = "GetTaskProtection";
pub const UPDATE_PROTECTION: &str = "UpdateTaskProtection";

#[derive(Default)]
pub struct Services {
    pub ssm: ssm::Ssm,
    pub secrets: secrets::Secrets,
    pub s3: s3::S3,
    ecr: ecr::Ecr,
    pub logs: logs::Logs,
    /// The regions and ids of the registries that the host itself pulls from.
    host_registries: Vec<(String, String)>,
    ec2: ec2::Ec2,
    pub tags: Tags,
    protection: protection::Protection,
}

/// The service that has one of the operations above, and the shape of its input.
fn operation(name: &str) -> Option<(Service, &'static Shape)> {
    Some(match name {
        GET_PARAMETERS => (Service::Ssm, &ssm::INPUT),
        GET_SECRET => (Service::SecretsManager, &secrets::INPUT),
        GET_OBJECT | HEAD_BUCKET | GET_BUCKET_LOCATION => (Service::S3, &s3::INPUT),
        GET_ECR_TOKEN => (Service::Ecr, &ecr::INPUT),
        CREATE_LOG_GROUP => (Service::Logs, &logs::GROUP),
        CREATE_LOG_STREAM => (Service::Logs, &logs::STREAM),
        PUT_LOG_EVENTS => (Service::Logs, &logs::EVENTS),
        DESCRIBE_TAGS => (Service::Ec2, &ec2::INPUT),
        SET_INSTANCE_HEALTH => (Service::AutoScaling, &auto_scaling::INPUT),
        GET_CALLER_IDENTITY => (Service::Sts, &sts::INPUT),
        LIST_TAGS => (Service::Ecs, &tags::INPUT),
        GET_PROTECTION => (Service::Ecs, &protection::QUERY),
        UPDATE_PROTECTION => (Service::Ecs, &protection::UPDATE),
        _ => return None,
    })
}

impl State {
    /// Serves a call that has been admitted.
    pub(super) fn serve(&mut self, call: &Call, base_url: &str) -> Result<Response, Refusal> {
        let services = &mut self.services;
        let reply: Value = match (call.service, call.operation.as_str()) {
            (Service::S3, _) => return services.s3.serve(call, &self.imds.region),
            (Service::Ec2, _) => return services.ec2.describe(&call.input, &self.imds.instance_id),
            (Service::AutoScaling, _) => {
                return auto_scaling::set_health(&call.input, &self.imds.instance_id);
            }
            (Service::Sts, _) => return Ok(self.identify(call)),
            (Service::Ssm, _) => services.ssm.get(call)?,
            (Service::SecretsManager, _) => services.secrets.get(call)?,
            (Service::Ecr, _) => services.ecr.token(call)?,
            (Service::Logs, _) => services.logs.serve(call)?,
            (Service::Ecs, LIST_TAGS) => self.list_tags(&call.input)?,
            (Service::Ecs, GET_PROTECTION | UPDATE_PROTECTION) => self.protect(&call.input)?,
            (Service::Ecs, operation) => self.call(operation, &call.input, base_url)?,
        };
        Ok(respond(200, call::JSON_1_1, reply.to_string()))
    }
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
