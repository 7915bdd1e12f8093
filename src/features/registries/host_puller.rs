//! Pulls an image for the host, without a task: with the logins in its settings, or with its role from ECR.

use std::time::Duration;

use tokio::time::timeout;

use super::host_logins;
use crate::domain::config::{Config, Logins};
use crate::domain::task::{EcrRegistry, ImageRef};
use crate::domain::util::Login;
use crate::platform::aws::{Aws, AwsError, Signer, domain_of};
use crate::platform::docker::{Docker, DockerError};

/// Those of ECR's dual-stack registries.
const DUAL_STACK_DOMAINS: [&str; 2] = ["on.aws", "on.amazonwebservices.com.cn"];

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error("cannot log in to ECR with the instance's role")]
    Login(#[from] AwsError),
    #[error(transparent)]
    Docker(#[from] DockerError),
}

#[derive(Clone)]
pub struct HostPuller {
    docker: Docker,
    aws: Aws,
    logins: Logins,
    timeout: Duration,
    inactivity_timeout: Duration,
}

impl HostPuller {
    pub fn new(config: &Config, docker: Docker, aws: Aws) -> Self {
        Self {
            docker,
            aws,
            logins: config.features.logins.clone(),
            timeout: config.tasks.pull_timeout,
            inactivity_timeout: config.tasks.pull_inactivity_timeout,
        }
    }

    /// Makes one attempt.
    pub async fn pull(&self, image: &str) -> Result<(), PullError> {
        let (login, reference) = (self.login(image).await?, ImageRef::parse(image));
        let pull =
            self.docker.pull(reference, reference.digest, login.as_ref(), self.inactivity_timeout);
        Ok(timeout(self.timeout, pull).await.unwrap_or(Err(DockerError::Timeout(self.timeout)))?)
    }

    pub async fn has(&self, image: &str) -> bool {
        matches!(self.docker.image(image).await, Ok(Some(_)))
    }

    async fn login(&self, image: &str) -> Result<Option<Login>, AwsError> {
        match ecr_registry(image).await {
            Some(registry) => Ok(Some(self.aws.ecr_login(&Signer::Instance, &registry).await?.0)),
            None => Ok(host_logins::best_match(&self.logins, image).cloned()),
        }
    }
}

/// The token is sent to the image's host, so that must be in AWS's own domain.
async fn ecr_registry(image: &str) -> Option<EcrRegistry> {
    let host = image.split_once('/')?.0.split(':').next()?;
    let (id, rest) = host.split_once('.')?;
    let services = ["dkr.ecr.", "dkr.ecr-fips.", "dkr-ecr.", "dkr-ecr-fips."];
    let place = services.into_iter().find_map(|service| rest.strip_prefix(service))?;
    let (region, domain) = place.split_once('.')?;
    let is_aws =
        DUAL_STACK_DOMAINS.contains(&domain) || domain_of(region, false).await.ok()? == place;
    let is_account = id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_digit());
    (is_aws && is_account).then(|| EcrRegistry {
        region: region.to_owned(),
        id: Some(id.to_owned()),
        endpoint: None,
        uses_execution_role: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_host_of_aws_gets_an_ecr_token() {
        for (image, region) in [
            ("111122223333.dkr.ecr.eu-north-1.amazonaws.com/app:1", Some("eu-north-1")),
            ("111122223333.dkr.ecr.cn-north-1.amazonaws.com.cn/a/b", Some("cn-north-1")),
            ("111122223333.dkr-ecr-fips.us-east-1.on.aws/app", Some("us-east-1")),
            ("111122223333.dkr.ecr.eu-north-1.amazonaws.com.example/app", None),
            ("111122223333.dkr.ecr.eu-north-1.example/amazonaws.com", None),
            ("public.ecr.aws/nginx/nginx", None),
            ("nginx", None),
        ] {
            assert_eq!(ecr_registry(image).await.map(|it| it.region).as_deref(), region, "{image}");
        }
    }
}
