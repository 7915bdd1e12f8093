//! Secrets Manager.

use super::access::{Destination, check_region};
use super::{Aws, AwsError, Signer};
use crate::domain::util::Secret;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretVersion {
    pub id: String,
    pub stage: Option<String>,
    pub version_id: Option<String>,
}

impl Aws {
    /// `None` for a secret that is binary.
    pub async fn secret(
        &self,
        signer: &Signer,
        region: &str,
        version: &SecretVersion,
    ) -> Result<Option<Secret>, AwsError> {
        check_region(region)?;
        let to = Destination { region, endpoint: self.config.endpoints.secrets_manager.as_deref() };
        let call = aws_sdk_secretsmanager::Client::new(&self.sdk(to, signer))
            .get_secret_value()
            .secret_id(&version.id)
            .set_version_stage(version.stage.clone())
            .set_version_id(version.version_id.clone());
        let reply = self.checked("Secrets Manager", signer, call.send().await).await?;
        Ok(reply.secret_string.map(Secret::new))
    }
}
