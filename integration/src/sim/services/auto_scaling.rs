//! Auto Scaling's SetInstanceHealth: a form in, and XML out.

use serde_json::Value;

use super::{SET_INSTANCE_HEALTH, Service};
use crate::sim::server::{Refusal, Response, respond};
use crate::sim::shape::Field::{Optional, Required};
use crate::sim::shape::Shape::{self, Object, OneOf, Text};

pub const VERSION: &str = "2011-01-01";
pub const INPUT: Shape = Object(&[
    Required("Action", OneOf(&[SET_INSTANCE_HEALTH])),
    Required("Version", OneOf(&[VERSION])),
    Required("InstanceId", Text(1, 19)),
    Required("HealthStatus", OneOf(&["Healthy", "Unhealthy"])),
    Optional("ShouldRespectGracePeriod", OneOf(&["true", "false"])),
]);

pub fn set_health(form: &Value, instance_id: &str) -> Result<Response, Refusal> {
    if form["InstanceId"] != instance_id {
        return Err(format!("the instance is {instance_id}, and must not judge another").into());
    }
    let reply = format!(
        "<SetInstanceHealthResponse xmlns=\"http://autoscaling.amazonaws.com/doc/{VERSION}/\">\
         <ResponseMetadata><RequestId>7c6e177f</RequestId></ResponseMetadata></SetInstanceHealthResponse>"
    );
    Ok(respond(200, Service::AutoScaling.content_type(), reply))
}
