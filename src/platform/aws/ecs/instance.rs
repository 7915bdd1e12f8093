//! Reading and changing the container instance's status.

use aws_sdk_ecs::types::{ContainerInstance, ContainerInstanceStatus, Failure};
use jiff::Timestamp;

use super::{AwsError, Ecs};
use crate::domain::identity::{Attributes, Identity};

/// A container instance, as ECS describes it.
#[derive(Debug)]
pub struct Instance {
    pub arn: String,
    pub status: Option<String>,
    pub attributes: Attributes,
    /// Orders descriptions: when the request was sent or, for a status change, when it was answered.
    pub asked_at: Timestamp,
}

impl Instance {
    pub(super) fn of(
        instance: Option<ContainerInstance>,
        asked_at: Timestamp,
    ) -> Result<Self, AwsError> {
        let instance = instance.ok_or(AwsError::Incomplete("container instance"))?;
        let attributes = instance.attributes.into_iter().flatten();
        Ok(Self {
            arn: instance
                .container_instance_arn
                .ok_or(AwsError::Incomplete("container instance ARN"))?,
            status: instance.status,
            attributes: attributes.map(|it| (it.name, it.value.unwrap_or_default())).collect(),
            asked_at,
        })
    }

    fn first_of(
        instances: &[ContainerInstance],
        failures: &[Failure],
        asked_at: Timestamp,
    ) -> Result<Self, AwsError> {
        match failures.first() {
            Some(failure) => Err(AwsError::refusal(
                failure.reason().unwrap_or("Failure"),
                failure.detail().unwrap_or_default(),
            )),
            None => Self::of(instances.first().cloned(), asked_at),
        }
    }
}

impl Ecs {
    /// AWS's managed policy for container instances does not allow this.
    pub async fn describe_instance(&self, identity: &Identity) -> Result<Instance, AwsError> {
        let (call, asked_at) = (self.client.describe_container_instances(), Timestamp::now());
        let call =
            call.cluster(identity.cluster.as_str()).container_instances(&identity.instance_arn);
        let reply = self.checked_optional(call.send().await).await?;
        Instance::first_of(reply.container_instances(), reply.failures(), asked_at)
    }

    pub async fn drain(&self, identity: &Identity) -> Result<Instance, AwsError> {
        self.set_status(identity, ContainerInstanceStatus::Draining).await
    }

    pub async fn activate(&self, identity: &Identity) -> Result<Instance, AwsError> {
        self.set_status(identity, ContainerInstanceStatus::Active).await
    }

    async fn set_status(
        &self,
        identity: &Identity,
        status: ContainerInstanceStatus,
    ) -> Result<Instance, AwsError> {
        let call = self.client.update_container_instances_state().status(status);
        let call =
            call.cluster(identity.cluster.as_str()).container_instances(&identity.instance_arn);
        let reply = self.checked(call.send().await).await?;
        // Dated at the reply, so that it supersedes any description requested while the change was in flight.
        Instance::first_of(reply.container_instances(), reply.failures(), Timestamp::now())
    }
}
