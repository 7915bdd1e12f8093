//! The instance's health in its Auto Scaling group.

use super::query::Service;
use super::{Aws, AwsError};

impl Aws {
    /// The group then terminates the instance, and launches another.
    pub async fn set_instance_unhealthy(&self, instance_id: &str) -> Result<(), AwsError> {
        let endpoint = self.config.endpoints.auto_scaling.as_deref();
        let service = Service { title: "Auto Scaling", name: "autoscaling", endpoint };
        let form = [
            ("Action", "SetInstanceHealth"),
            ("Version", "2011-01-01"),
            ("InstanceId", instance_id),
            ("HealthStatus", "Unhealthy"),
        ];
        self.query(service, &form).await.map(drop)
    }
}
