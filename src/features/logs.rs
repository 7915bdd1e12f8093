//! Docker's own log drivers.

use async_trait::async_trait;

use super::{Capability, Feature, FeatureError};
use crate::domain::config::{Config, JsonFileLimit};
use crate::domain::task::{ContainerRequest, Task};
use crate::platform::aws;

/// Docker's own AWS library does not know the endpoints of these partitions.
const ISOLATED: [&str; 3] = ["us-iso", "eu-iso", "eusc-"];

pub struct Logs {
    drivers: Vec<&'static str>,
    offers_execution_role: bool,
    is_ipv6_only: bool,
    region: String,
    default_driver: String,
    json_file_limit: Option<JsonFileLimit>,
}

impl Logs {
    pub fn new(config: &Config, region: &str, default_driver: String) -> Self {
        let listed = config.instance.log_drivers.iter().copied();
        Self {
            // `awsfirelens` is not a Docker log driver; the FireLens feature advertises it.
            drivers: listed.filter(|&driver| driver != "awsfirelens").collect(),
            offers_execution_role: config.features.awslogs_execution_role,
            is_ipv6_only: config.aws.is_ipv6_only,
            region: region.to_owned(),
            default_driver,
            json_file_limit: config.features.json_file_limit,
        }
    }

    fn limit_json_file(&self, request: &mut ContainerRequest) {
        let Some(JsonFileLimit { bytes_per_file, files }) = self.json_file_limit else { return };
        let driver = request.log_driver();
        if driver.as_ref().unwrap_or(&self.default_driver) == "json-file"
            && request.log_option("max-size").is_none()
        {
            request.set_log_option("max-size", &bytes_per_file.to_string());
            if request.log_option("max-file").is_none() {
                request.set_log_option("max-file", &files.to_string());
            }
        }
    }

    /// `None` where Docker finds CloudWatch Logs by itself.
    async fn endpoint(&self, request: &ContainerRequest) -> Option<String> {
        if request.log_driver()? != "awslogs" || request.log_option("awslogs-endpoint").is_some() {
            return None;
        }
        let region = request.log_option("awslogs-region").unwrap_or_else(|| self.region.clone());
        let is_needed = self.is_ipv6_only || ISOLATED.iter().any(|start| region.starts_with(start));
        if !is_needed {
            return None;
        }
        Some(format!("https://logs.{}", aws::domain_of(&region, self.is_ipv6_only).await.ok()?))
    }
}

#[async_trait]
impl Feature for Logs {
    fn capabilities(&self) -> Vec<Capability> {
        (self.drivers.iter().map(|driver| Capability::legacy(format!("logging-driver.{driver}"))))
            .chain(self.offers_execution_role.then(|| Capability::new("execution-role-awslogs")))
            .collect()
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        // ECS documents a buffer of 10 MiB for non-blocking logs, where Docker's default is 1 MiB.
        if request.log_option("mode").as_deref() == Some("non-blocking")
            && request.log_option("max-buffer-size").is_none()
        {
            request.set_log_option("max-buffer-size", "10m");
        }
        self.limit_json_file(request);
        if let Some(endpoint) = self.endpoint(request).await {
            request.set_log_option("awslogs-endpoint", &endpoint);
        }
        if task.spec.containers[index].features.logs_with_execution_role {
            let role = task
                .execution_role
                .as_ref()
                .ok_or("its log driver needs the execution role, but the task has none")?;
            // dockerd itself fetches this, from the same address as a task would.
            request.set_log_option("awslogs-credentials-endpoint", &role.path());
        }
        Ok(())
    }
}
