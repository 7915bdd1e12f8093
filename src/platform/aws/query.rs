//! The Query protocol of EC2 and Auto Scaling: a form in, and XML out. The agent makes one call to each,
//! which does not justify their large SDK crates.

use aws_sigv4::http_request::{SignableBody, SignableRequest};
use aws_smithy_runtime_api::box_error::BoxError;
use bytes::Bytes;
use http::header::USER_AGENT;
use http::{Request, Response, Uri};
use tokio::time::timeout;

use super::access::{CALL_TIMEOUT, domain_of, signature};
use super::{Aws, AwsError, Signer, xml};
use crate::domain::util::version;

const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Clone, Copy)]
pub(super) struct Service<'a> {
    /// For messages.
    pub title: &'static str,
    /// In host names and signatures.
    pub name: &'static str,
    /// Overrides the region's endpoint.
    pub endpoint: Option<&'a str>,
}

impl Aws {
    /// Calls the service in the instance's region with the instance's role, and returns the reply's body.
    pub(super) async fn query(
        &self,
        service: Service<'_>,
        fields: &[(&str, &str)],
    ) -> Result<Bytes, AwsError> {
        let url = self.url_of(service).await?;
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let reply = timeout(CALL_TIMEOUT, self.post_form(service.name, &url, form)).await;
        let reply = reply.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let reply = reply.map_err(|error| AwsError::Unreachable(service.title, error))?;
        if reply.status().is_success() {
            return Ok(reply.into_body());
        }
        let (status, (code, message)) =
            (reply.status().as_u16(), xml::code_and_message(reply.body()));
        // An error from a proxy or a load balancer has no code.
        let code = if code.is_empty() { format!("HTTP {status}") } else { code };
        let error = AwsError::Refused { status, code, message, request_id: None };
        Err(self.invalidate_if_rejected(&Signer::Instance, error).await)
    }

    async fn url_of(
        &self,
        Service { name, endpoint, .. }: Service<'_>,
    ) -> Result<String, AwsError> {
        if let Some(endpoint) = endpoint {
            return Ok(format!("{}/", endpoint.trim_end_matches('/')));
        }
        let is_dual_stack = self.config.use_dual_stack;
        // In GovCloud, the plain endpoint is the one that meets FIPS.
        let is_fips_anyway = self.region.starts_with("us-gov-") && !is_dual_stack;
        let fips = if self.config.use_fips && !is_fips_anyway { "-fips" } else { "" };
        Ok(format!("https://{name}{fips}.{}/", domain_of(&self.region, is_dual_stack).await?))
    }

    async fn post_form(
        &self,
        service: &str,
        url: &str,
        form: String,
    ) -> Result<Response<Bytes>, BoxError> {
        let uri: Uri = url.parse()?;
        let host = uri.authority().ok_or("the endpoint has no host")?.as_str();
        let headers = [("content-type", FORM), ("host", host)];
        let signable = SignableRequest::new(
            "POST",
            url,
            headers.into_iter(),
            SignableBody::Bytes(form.as_bytes()),
        )?;
        let signed = signature(self.credentials.get().await?, &self.region, service, signable)?;

        let request = Request::post(&uri).header(USER_AGENT, version::banner());
        let request =
            headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        let mut request = request.body(form.into())?;
        signed.apply_to_request_http1x(&mut request);
        Ok(self.http.send(request).await?)
    }
}
