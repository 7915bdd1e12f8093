//! The three AWS protocols: which service a request is for, how it is parsed, and how errors are formatted.

use http::Method;
use http::request::Parts;
use serde_json::{Value, json};

use super::{GET_OBJECT, auto_scaling, escape_xml, s3, sts};
use crate::sim::server::{Refusal, header};
use crate::sim::{items, sigv4, text};

pub const JSON_1_1: &str = "application/x-amz-json-1.1";
const FORM: &str = "application/x-www-form-urlencoded";
const TARGETS: [(&str, Service); 5] = [
    ("AmazonEC2ContainerServiceV20141113.", Service::Ecs),
    ("AmazonSSM.", Service::Ssm),
    ("secretsmanager.", Service::SecretsManager),
    ("AmazonEC2ContainerRegistry_V20150921.", Service::Ecr),
    ("Logs_20140328.", Service::Logs),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Ecs,
    Ssm,
    SecretsManager,
    S3,
    Ecr,
    Logs,
    Ec2,
    Sts,
    AutoScaling,
}

impl Service {
    pub fn signing_name(self) -> &'static str {
        match self {
            Service::Ecs => "ecs",
            Service::Ssm => "ssm",
            Service::SecretsManager => "secretsmanager",
            Service::S3 => "s3",
            Service::Ecr => "ecr",
            Service::Logs => "logs",
            Service::Ec2 => "ec2",
            Service::Sts => "sts",
            Service::AutoScaling => "autoscaling",
        }
    }

    pub fn throttled(self) -> Refusal {
        match self {
            Service::S3 => Refusal::error(503, "SlowDown", "Please reduce your request rate."),
            Service::Ec2 => Refusal::error(503, "RequestLimitExceeded", "Request limit exceeded."),
            _ => Refusal::error(400, "ThrottlingException", "Rate exceeded"),
        }
    }

    /// The message names no resource, so a stop reason that names one got it from the agent.
    pub fn denied(self) -> Refusal {
        let (status, kind) = match self {
            Service::S3 | Service::AutoScaling => (403, "AccessDenied"),
            Service::Ec2 => (403, "UnauthorizedOperation"),
            _ => (400, "AccessDeniedException"),
        };
        Refusal::error(status, kind, "You are not authorized to perform this operation.")
    }

    pub fn expired(self) -> Refusal {
        let kind = match self {
            Service::S3 => "ExpiredToken",
            Service::Ec2 => "RequestExpired",
            _ => "ExpiredTokenException",
        };
        Refusal::error(400, kind, "The security token included in the request is expired")
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Service::S3 => "application/xml",
            Service::Ec2 | Service::Sts | Service::AutoScaling => "text/xml;charset=UTF-8",
            _ => JSON_1_1,
        }
    }

    pub fn error_body(self, kind: &str, message: &str) -> String {
        let error =
            format!("<Error><Code>{kind}</Code><Message>{}</Message></Error>", escape_xml(message));
        match self {
            Service::S3 => error,
            Service::Ec2 => format!("<Response><Errors>{error}</Errors></Response>"),
            Service::Sts | Service::AutoScaling => {
                format!("<ErrorResponse>{error}</ErrorResponse>")
            }
            _ => json!({"__type": kind, "message": message}).to_string(),
        }
    }
}

/// A parsed request. None of it is verified yet.
pub struct Call {
    pub service: Service,
    pub operation: String,
    pub input: Value,
    /// These two are from the signature, and empty if there is none.
    pub access_key: String,
    pub region: String,
    pub host: String,
    /// Whether the request keeps to its service's protocol.
    pub is_well_formed: bool,
}

impl Call {
    pub fn new(head: &Parts, service: Service, operation: &str, input: Value) -> Call {
        let (access_key, region) = sigv4::claims(header(head, "authorization"));
        Call {
            service,
            operation: operation.into(),
            input,
            access_key: access_key.into(),
            region: region.into(),
            host: header(head, "host").into(),
            is_well_formed: true,
        }
    }

    pub fn parse(head: &Parts, body: &[u8]) -> Call {
        let (target, content_type) = (header(head, "x-amz-target"), header(head, "content-type"));
        if target.is_empty() && [Method::GET, Method::HEAD, Method::PUT].contains(&head.method) {
            let (operation, input) = s3::parse(head);
            return Call::new(head, Service::S3, operation, input);
        }
        let is_post = head.method == Method::POST && head.uri == "/";
        if content_type.starts_with(FORM) {
            let input: Value = form_urlencoded::parse(body).collect();
            let service = match text(&input["Version"]) {
                sts::VERSION => Service::Sts,
                auto_scaling::VERSION => Service::AutoScaling,
                _ => Service::Ec2,
            };
            let call = Call::new(head, service, text(&input["Action"]), input.clone());
            return Call { is_well_formed: is_post, ..call };
        }

        let known = (TARGETS.into_iter())
            .find_map(|(prefix, service)| Some((service, target.strip_prefix(prefix)?)));
        let (service, operation) = known.unwrap_or((Service::Ecs, target));
        let input =
            serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into());
        Call {
            is_well_formed: is_post && known.is_some() && content_type == JSON_1_1,
            ..Call::new(head, service, operation, input)
        }
    }

    /// The parameters, secret, object, bucket or log group that the call is about.
    pub fn items(&self) -> Vec<String> {
        let field = |name: &str| text(&self.input[name]).to_owned();
        match self.service {
            Service::Ssm => items(&self.input["Names"]).iter().map(|it| text(it).into()).collect(),
            Service::SecretsManager => vec![field("SecretId")],
            Service::S3 if self.operation == GET_OBJECT => {
                vec![format!("{}/{}", field("bucket"), field("key"))]
            }
            Service::S3 => vec![field("bucket")],
            Service::Logs => vec![field("logGroupName")],
            Service::Ecs | Service::Ecr | Service::Ec2 | Service::Sts | Service::AutoScaling => {
                Vec::new()
            }
        }
    }
}
