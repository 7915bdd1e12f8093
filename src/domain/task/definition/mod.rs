//! Parses ECS's JSON into a [`TaskSpec`].
//!
//! The JSON itself is stored, without its credentials: ECS keeps that format stable, and a later
//! release can read fields that this one ignores.

mod convert;
mod eni;
mod expand;
mod features;
mod service_connect;
mod text;
mod volumes;
mod wire;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::credentials::MalformedCredentials;
use super::ids::InvalidArn;
use super::{Credentials, EbsVolume, Eni, Role, TaskArn, TaskSpec, recovery};

pub use expand::{PAUSE_IMAGE, PROXY_IMAGE};

#[derive(Debug, thiserror::Error)]
pub enum DefinitionError {
    #[error(transparent)]
    Arn(#[from] InvalidArn),
    #[error(transparent)]
    Credentials(#[from] MalformedCredentials),
    #[error(transparent)]
    Shape(#[from] serde_path_to_error::Error<serde_json::Error>),
    #[error("container {container} has an invalid {field}: {problem}")]
    Container { container: String, field: &'static str, problem: String },
    #[error("the task's network interface is invalid: {0}")]
    Eni(String),
    #[error("the Service Connect configuration is invalid: {0}")]
    ServiceConnect(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Definition {
    pub spec: TaskSpec,
    pub json: String,
}

impl Definition {
    pub fn parse(json: &Value) -> Result<Self, DefinitionError> {
        let mut spec = convert::task(serde_path_to_error::deserialize(json)?)?;
        spec.outline = recovery::outline(&spec, json);
        spec.expand();
        Ok(Self { spec, json: json.to_string() })
    }

    /// A placeholder for a definition that cannot be parsed, so that the task can still be reported.
    pub fn blank(arn: &TaskArn) -> Self {
        Self {
            spec: convert::empty_task(arn.clone(), &wire::Task::default()),
            json: json!({"arn": arn.as_str()}).to_string(),
        }
    }
}

impl Eni {
    /// Parses one entry of an attachment message.
    pub fn parse(json: Value) -> Result<Self, String> {
        eni::convert(&read(json)?)
    }
}

impl EbsVolume {
    pub fn parse(json: Value) -> Result<Self, String> {
        volumes::ebs_attachment(&read(json)?)
    }
}

fn read<T: DeserializeOwned>(mut json: Value) -> Result<T, String> {
    drop_nulls(&mut json);
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

/// One task of a payload.
#[derive(Debug)]
pub struct Assignment {
    pub arn: TaskArn,
    pub wants_stop: bool,
    pub credentials: Vec<(Role, Credentials)>,
    pub definition: Result<Definition, DefinitionError>,
}

impl Assignment {
    /// Fails only if the ARN is unusable, because then there is no task to report the error on.
    pub fn parse(mut json: Value) -> Result<Self, InvalidArn> {
        drop_nulls(&mut json);
        let arn = Self::arn_in(&json)?;
        let wants_stop = json["desiredStatus"] == "STOPPED";

        let roles =
            [(Role::Application, "roleCredentials"), (Role::Execution, "executionRoleCredentials")];
        let taken = roles.map(|(role, field)| Some((role, json.as_object_mut()?.remove(field)?)));
        let parsed =
            taken.iter().flatten().map(|(role, json)| Ok((*role, Credentials::from_wire(json)?)));
        let (credentials, definition) = match parsed.collect::<Result<_, MalformedCredentials>>() {
            Ok(credentials) => (credentials, Definition::parse(&json)),
            Err(error) => (Vec::new(), Err(error.into())),
        };
        Ok(Self { arn, wants_stop, credentials, definition })
    }

    pub fn arn_in(json: &Value) -> Result<TaskArn, InvalidArn> {
        TaskArn::parse(json["arn"].as_str().unwrap_or_default())
    }

    /// A placeholder for an assignment that is not safe to parse.
    pub fn blank(arn: TaskArn) -> Self {
        let definition = Ok(Definition::blank(&arn));
        Self { arn, wants_stop: false, credentials: Vec::new(), definition }
    }
}

/// The maps and lists of strings that hold a user's text.
const STRING_COLLECTIONS: [&str; 6] =
    ["environment", "command", "entryPoint", "driverOpts", "labels", "options"];

/// Mimics the Go decoder that ECS targets: a `null` field is absent, and a `null` in a list or map of
/// strings is an empty string.
pub fn drop_nulls(json: &mut Value) {
    match json {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            for (name, value) in fields {
                if STRING_COLLECTIONS.contains(&name.as_str()) {
                    empty_nulls(value);
                }
                drop_nulls(value);
            }
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

fn empty_nulls(strings: &mut Value) {
    let entries: Vec<_> = match strings {
        Value::Object(entries) => entries.values_mut().collect(),
        Value::Array(entries) => entries.iter_mut().collect(),
        _ => return,
    };
    entries.into_iter().filter(|entry| entry.is_null()).for_each(|entry| *entry = "".into());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::task::RequiredCapability;

    #[test]
    fn a_null_among_strings_is_an_empty_one() {
        let app = json!({"name": "app", "environment": {"A": null}, "command": ["x", null], "links": null});
        let task = Assignment::parse(json!({"arn": "task/a", "containers": [app]})).unwrap();
        let app = &task.definition.unwrap().spec.containers[0];
        assert_eq!(app.environment["A"], "");
        assert_eq!(app.command, Some(vec!["x".into(), String::new()]));
    }

    #[test]
    fn an_attachment_that_upstream_ignores_requires_no_capability() {
        let attachments =
            ["ElasticNetworkInterface", "s3files"].map(|it| json!({"attachmentType": it}));
        let task = Definition::parse(&json!({"arn": "task/a", "attachments": attachments}));
        assert_eq!(
            task.unwrap().spec.required_capabilities,
            [RequiredCapability::Attachment("s3files".into())]
        );
    }
}
