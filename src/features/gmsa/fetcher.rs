//! The gRPC API of credentials-fetcher, the daemon that gets Kerberos tickets.

use std::path::PathBuf;
use std::time::Duration;

use backon::Retryable;
use http::uri::PathAndQuery;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use super::spec::DomainUser;
use crate::domain::util::{Backoff, error_chain};

const SERVICE: &str = "credentialsfetcher.CredentialsFetcherService";
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const ADD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the answer to an add is still awaited, in order to delete its lease.
const LATE_ADD_TIMEOUT: Duration = Duration::from_mins(30);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5), 2.0);
const RETRIES: usize = 2;

#[derive(Debug, thiserror::Error)]
#[error("{method} failed in credentials-fetcher at {}: {code:?}: {message}", socket.display())]
pub struct FetcherError {
    method: &'static str,
    socket: PathBuf,
    code: Code,
    message: String,
}

impl FetcherError {
    /// Otherwise the daemon has refused the request. tonic reports a broken connection as `Unknown` or
    /// `Cancelled`.
    pub fn is_outage(&self) -> bool {
        use Code::*;
        matches!(
            self.code,
            Unavailable | DeadlineExceeded | ResourceExhausted | Aborted | Unknown | Cancelled
        )
    }

    /// The daemon may quote the command that failed.
    fn without_password(self, user: Option<&DomainUser>) -> Self {
        let Some(user) = user else { return self };
        Self { message: self.message.replace(user.password.expose(), "<password>"), ..self }
    }
}

/// The request of both calls that add a lease. The domain-joined one has only the first field.
#[derive(Clone, prost::Message)]
#[prost(skip_debug)]
struct AddRequest {
    #[prost(string, repeated, tag = "1")]
    specs: Vec<String>,
    #[prost(string, tag = "2")]
    username: String,
    #[prost(string, tag = "3")]
    password: String,
    #[prost(string, tag = "4")]
    domain: String,
}

#[derive(Clone, prost::Message)]
#[prost(skip_debug)]
struct RenewRequest {
    #[prost(string, tag = "1")]
    username: String,
    #[prost(string, tag = "2")]
    password: String,
    #[prost(string, tag = "3")]
    domain: String,
}

#[derive(Clone, prost::Message)]
pub struct Lease {
    #[prost(string, tag = "1")]
    pub id: String,
    /// One for each account, named after it.
    #[prost(string, repeated, tag = "2")]
    pub directories: Vec<String>,
}

#[derive(Clone)]
pub struct CredentialsFetcher {
    pub socket: PathBuf,
}

impl CredentialsFetcher {
    /// Without a user, the daemon uses the host's own identity.
    pub async fn add_lease(
        &self,
        specs: Vec<String>,
        user: Option<&DomainUser>,
    ) -> Result<Lease, FetcherError> {
        let method =
            if user.is_some() { "AddNonDomainJoinedKerberosLease" } else { "AddKerberosLease" };
        let (username, password, domain) = user.map(fields_of).unwrap_or_default();
        let request = AddRequest { specs, username, password, domain };
        let (fetcher, (sender, answer)) = (self.clone(), oneshot::channel());
        // The daemon finishes an add that its client has given up, and only the answer names the lease.
        tokio::spawn(async move {
            let result = fetcher.call::<Lease>(method, request, LATE_ADD_TIMEOUT).await;
            if let Err(Ok(late)) = sender.send(result)
                && let Err(error) = fetcher.delete_lease(&late.id).await
            {
                tracing::warn!("Cannot release the Kerberos lease {}: {error}", late.id);
            }
        });
        match timeout(ADD_TIMEOUT, answer).await {
            Ok(result) => {
                result.expect("panics abort").map_err(|error| error.without_password(user))
            }
            Err(_) => Err(self.error(method, &no_answer(ADD_TIMEOUT))),
        }
    }

    /// Renews the tickets of every lease that was added with this user.
    pub async fn renew(&self, user: &DomainUser) -> Result<(), FetcherError> {
        let (username, password, domain) = fields_of(user);
        let request = RenewRequest { username, password, domain };
        let renewed = self.call("RenewNonDomainJoinedKerberosLease", request, CALL_TIMEOUT);
        renewed.await.map_err(|error| error.without_password(Some(user)))
    }

    pub async fn delete_lease(&self, id: &str) -> Result<(), FetcherError> {
        let request = Lease { id: id.into(), directories: Vec::new() };
        self.call("DeleteKerberosLease", request, CALL_TIMEOUT).await
    }

    async fn call<Reply: prost::Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl prost::Message + Clone + 'static,
        deadline: Duration,
    ) -> Result<Reply, FetcherError> {
        let attempt = || async {
            let call = timeout(deadline, self.call_once(method, request.clone())).await;
            call.unwrap_or_else(|_| Err(no_answer(deadline)))
        };
        let is_transient = |status: &Status| {
            use Code::*;
            matches!(
                status.code(),
                Unavailable | DeadlineExceeded | ResourceExhausted | Aborted | Internal
            )
        };
        let result = attempt.retry(BACKOFF.take(RETRIES)).when(is_transient).await;
        result.map_err(|status| self.error(method, &status))
    }

    fn error(&self, method: &'static str, status: &Status) -> FetcherError {
        let (code, message) = (status.code(), status.message().into());
        FetcherError { method, socket: self.socket.clone(), code, message }
    }

    /// Calls are rare, so each has a connection of its own.
    async fn call_once<Reply: prost::Message + Default + 'static>(
        &self,
        method: &str,
        request: impl prost::Message + 'static,
    ) -> Result<Reply, Status> {
        let unavailable = |error: tonic::transport::Error| Status::unavailable(error_chain(&error));
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display()));
        let mut client =
            Grpc::new(endpoint.map_err(unavailable)?.connect().await.map_err(unavailable)?);
        client.ready().await.map_err(unavailable)?;
        let path =
            PathAndQuery::try_from(format!("/{SERVICE}/{method}")).expect("the names are ASCII");
        Ok(client.unary(Request::new(request), path, ProstCodec::default()).await?.into_inner())
    }
}

fn no_answer(deadline: Duration) -> Status {
    Status::deadline_exceeded(format!("no answer within {deadline:?}"))
}

fn fields_of(user: &DomainUser) -> (String, String, String) {
    (user.name.clone(), user.password.expose().into(), user.domain.clone())
}
