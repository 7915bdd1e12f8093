//! Logging in to the Elastic Container Registry.

use std::time::SystemTime;

use super::access::{Destination, check_region};
use super::{Aws, AwsError, Signer};
use crate::domain::task::EcrRegistry;
use crate::domain::util::Login;

impl Aws {
    /// The login, and when it expires.
    pub async fn ecr_login(
        &self,
        signer: &Signer,
        registry: &EcrRegistry,
    ) -> Result<(Login, Option<SystemTime>), AwsError> {
        check_region(&registry.region)?;
        let from_ecs = registry.endpoint.as_ref().map(|endpoint| match endpoint.contains("://") {
            true => endpoint.clone(),
            false => format!("https://{endpoint}"),
        });
        let endpoint = from_ecs.as_deref().or(self.config.endpoints.ecr.as_deref());
        let sdk = self.sdk(Destination { region: &registry.region, endpoint }, signer);
        #[expect(deprecated, reason = "upstream names the registry, and policies may depend on it")]
        let call = aws_sdk_ecr::Client::new(&sdk)
            .get_authorization_token()
            .set_registry_ids(registry.id.clone().map(|id| vec![id]));
        let reply = self.checked("ECR", signer, call.send().await).await?;
        let granted = reply.authorization_data().first();
        let login = granted.and_then(|data| Login::from_base64(data.authorization_token()?));
        let expiry = granted.and_then(|data| SystemTime::try_from(*data.expires_at()?).ok());
        Ok((login.ok_or(AwsError::Incomplete("usable token"))?, expiry))
    }
}
