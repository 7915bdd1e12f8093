//! ECS calls made on behalf of tasks: their tags, and scale-in protection.

use std::collections::BTreeMap;

use aws_sdk_ecs::types::{Failure, ProtectedTask};
use jiff::Timestamp;

use super::Ecs;
use crate::domain::config::Cluster;
use crate::domain::task::TaskArn;
use crate::platform::aws::{AwsError, Signer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ProtectionChange {
    pub is_enabled: bool,
    pub minutes: Option<i32>,
}

pub enum Protection {
    Known { is_enabled: bool, until: Option<Timestamp> },
    Failed { reason: Option<String>, detail: Option<String> },
}

impl Ecs {
    pub async fn tags_of(&self, arn: &str) -> Result<BTreeMap<String, String>, AwsError> {
        let call = self.client.list_tags_for_resource().resource_arn(arn);
        let reply = self.checked_optional(call.send().await).await?;
        let tags = reply.tags.into_iter().flatten();
        Ok(tags.filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default()))).collect())
    }

    /// Reads the protection, or updates it if `change` is given.
    pub async fn protection(
        &self,
        signer: &Signer,
        cluster: &Cluster,
        task: &TaskArn,
        change: Option<ProtectionChange>,
    ) -> Result<Protection, AwsError> {
        let config =
            self.client.config().to_builder().credentials_provider(self.aws.credentials_of(signer));
        let client = aws_sdk_ecs::Client::from_conf(config.build());
        let Some(ProtectionChange { is_enabled, minutes }) = change else {
            let call = client.get_task_protection().cluster(cluster.as_str()).tasks(task.as_str());
            let reply = self.aws.checked("ECS", signer, call.send().await).await?;
            return protection(reply.protected_tasks(), reply.failures());
        };
        let call = client.update_task_protection().cluster(cluster.as_str()).tasks(task.as_str());
        let call = call.protection_enabled(is_enabled).set_expires_in_minutes(minutes);
        let reply = self.aws.checked("ECS", signer, call.send().await).await?;
        protection(reply.protected_tasks(), reply.failures())
    }
}

fn protection(tasks: &[ProtectedTask], failures: &[Failure]) -> Result<Protection, AwsError> {
    match (tasks, failures) {
        (_, [Failure { reason, detail, .. }]) => {
            Ok(Protection::Failed { reason: reason.clone(), detail: detail.clone() })
        }
        ([task], []) => Ok(Protection::Known {
            is_enabled: task.protection_enabled,
            until: (task.expiration_date)
                .and_then(|time| Timestamp::from_millisecond(time.to_millis().ok()?).ok()),
        }),
        _ => Err(AwsError::Incomplete("single answer for the task")),
    }
}
