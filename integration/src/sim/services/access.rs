//! Who must sign each call, and for which region.
//!
//! There are no policies. A task's role may be used for just what that task's definition asks.

use http::request::Parts;
use jiff::Timestamp;
use serde_json::Value;

use super::{Call, GET_PROTECTION, HEAD_BUCKET, Service, UPDATE_PROTECTION, ecr, operation};
use crate::sim::roles::{EXECUTION_ROLE, TASK_ROLE};
use crate::sim::server::{Refusal, header};
use crate::sim::{Keys, State, contract, items, region, sigv4, text};

impl State {
    /// Checks a call's signature, input and role. Returns whether its keys have expired.
    pub(in crate::sim) fn admit(
        &self,
        call: &Call,
        head: &Parts,
        body: &[u8],
    ) -> Result<bool, Refusal> {
        // S3 tells anybody where a bucket is.
        if call.operation == HEAD_BUCKET && !head.headers.contains_key("authorization") {
            return Ok(false);
        }
        let have_expired = (self.authenticate(call, head, body))
            .map_err(|problem| Refusal::violation(403, "InvalidSignatureException", &problem))?;
        match operation(&call.operation) {
            Some((service, shape)) if service == call.service => shape.check(&call.input, "$")?,
            _ if call.service == Service::Ecs => contract::check(&call.operation, &call.input)?,
            _ => return Err(String::from("an agent has no reason to send this").into()),
        }
        (self.authorize(call))
            .map_err(|problem| Refusal::violation(403, "AccessDeniedException", &problem))?;
        Ok(have_expired)
    }

    fn authenticate(&self, call: &Call, head: &Parts, body: &[u8]) -> Result<bool, String> {
        let (instance_keys, have_expired) =
            self.imds.keyring.named_in(header(head, "authorization"));
        let (keys, have_expired) = match self.roles.get(&call.access_key) {
            Some(issued) => (&issued.keys, self.roles.expired.contains(&call.access_key)),
            None => (&instance_keys, have_expired),
        };
        self.verify(call, head, body, keys)?;
        Ok(have_expired)
    }

    /// Checks that a call was signed with these keys, for its service and the right region.
    pub(in crate::sim) fn verify(
        &self,
        call: &Call,
        head: &Parts,
        body: &[u8],
        keys: &Keys,
    ) -> Result<(), String> {
        let endpoint_region = region::in_host(&call.host);
        let region = match call.service {
            Service::Ecs | Service::Ec2 | Service::AutoScaling => &self.imds.region,
            _ => endpoint_region.unwrap_or(&call.region),
        };
        if endpoint_region.is_some_and(|its| its != region) {
            return Err(format!("{} is not in the instance's region", call.host));
        }
        sigv4::verify(head, body, keys, region, call.service.signing_name(), Timestamp::now())
    }

    fn authorize(&self, call: &Call) -> Result<(), String> {
        let is_instance = self.roles.get(&call.access_key).is_none();
        let all_tasks = || self.tasks.values().map(|task| &task.definition);
        let executes = || self.holders(call, EXECUTION_ROLE);
        let asks = |task: &Value| call.items().iter().all(|item| names(task, item, &call.region));

        let (is_right, role) = match (call.service, call.operation.as_str()) {
            (Service::Ecs, GET_PROTECTION | UPDATE_PROTECTION) => (
                self.holders(call, TASK_ROLE).any(|task| task["arn"] == call.input["tasks"][0]),
                "the task role of that task",
            ),
            (Service::Sts, _) => return Ok(()),
            (Service::Ecs | Service::Ec2 | Service::AutoScaling, _) => {
                (is_instance, "the instance role")
            }
            (Service::Ssm | Service::SecretsManager | Service::S3, _) => (
                executes()
                    .any(|task| asks(task) || self.domainless_specs(task).any(|it| asks(&it))),
                "the execution role of a task that names these items in this region",
            ),
            (Service::Ecr, _) => (
                executes().any(|task| pulls(task, call, true))
                    || is_instance && all_tasks().any(|task| pulls(task, call, false))
                    || is_instance
                        && self
                            .services
                            .host_registries
                            .contains(&(call.region.clone(), ecr::registry_id(call).into())),
                "the role that a task asks for with this registry in this region",
            ),
            // Docker signs with the role that the agent gave it. A log router has the task role.
            (Service::Logs, _) => (
                executes().any(|task| asks(task) && logs_by_execution_role(task).any(|it| it))
                    || self.holders(call, TASK_ROLE).any(|task| asks(task) && has_router(task))
                    || is_instance
                        && all_tasks()
                            .any(|task| asks(task) && logs_by_execution_role(task).any(|it| !it)),
                "the role that a task asks for with this log group",
            ),
        };
        let problem = || format!("{} is not a key of {role}", call.access_key);
        is_right.then_some(()).ok_or_else(problem)
    }

    /// The task's domainless gMSA credential specs that are in S3. Each names a secret.
    fn domainless_specs(&self, task: &Value) -> impl Iterator<Item = Value> {
        let specs = items(&task["containers"]).iter().flat_map(|it| items(&it["credentialSpecs"]));
        specs.filter_map(|spec| {
            let arn = text(spec).strip_prefix("credentialspecdomainless:")?;
            serde_json::from_slice(self.services.s3.object(arn)?).ok()
        })
    }

    /// The definitions of the tasks that have the call's keys as this type of role.
    fn holders(&self, call: &Call, role_type: &str) -> impl Iterator<Item = &Value> {
        (self.roles.get(&call.access_key).into_iter())
            .flat_map(|issued| &issued.holders)
            .filter(move |(_, its_type)| its_type == role_type)
            .filter_map(|(arn, _)| Some(&self.tasks.get(arn)?.definition))
    }
}

/// Fields with random ids, which could hold an item's name by chance.
const RANDOM_ID_FIELDS: [&str; 5] =
    ["arn", "containerArn", "attachmentArn", "roleCredentials", "executionRoleCredentials"];

/// Whether any text in a definition holds the item, other than next to the name of another region.
fn names(definition: &Value, item: &str, region: &str) -> bool {
    match definition {
        Value::String(text) => text.contains(item),
        Value::Array(list) => list.iter().any(|value| names(value, item, region)),
        Value::Object(fields) => {
            ["", region].contains(&text(&definition["region"]))
                && fields.iter().any(|(field, value)| {
                    !RANDOM_ID_FIELDS.contains(&field.as_str()) && names(value, item, region)
                })
        }
        _ => false,
    }
}

fn pulls(task: &Value, call: &Call, by_execution_role: bool) -> bool {
    items(&task["containers"]).iter().any(|container| {
        let data = &container["registryAuthentication"]["ecrAuthData"];
        data["region"] == call.region
            && data["registryId"] == ecr::registry_id(call)
            && (data["useExecutionRole"] == true) == by_execution_role
    })
}

/// Each container of the task is checked.
fn logs_by_execution_role(task: &Value) -> impl Iterator<Item = bool> {
    items(&task["containers"]).iter().map(|it| it["logsAuthStrategy"] == "ExecutionRole")
}

fn has_router(task: &Value) -> bool {
    items(&task["containers"]).iter().any(|it| it["firelensConfiguration"].is_object())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_random_id_names_no_item() {
        let mut task =
            json!({"arn": "task/lab/db01", "containers": [{"containerArn": "container/lab/db02"}]});
        assert!(!names(&task, "/db", "here"));
        task["containers"][0]["secrets"] = json!([{"valueFrom": "/db"}]);
        assert!(names(&task, "/db", "here"));
    }
}
