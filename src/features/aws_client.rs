//! Calls to AWS on a task's behalf.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::domain::task::{Role, TaskArn};
use crate::domain::util::Backoff;
use crate::platform::aws::{Aws, AwsError, S3Object, Signer};
use crate::state::CredentialStore;

/// A deployment of many tasks at once is throttled for some seconds.
const RETRY_TIMEOUT: Duration = Duration::from_mins(1);
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5), 2.0);
/// ECS sends credentials again as soon as a restarted agent has connected.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the task has no execution role")]
    NoRole,
    #[error("ECS has not sent the execution role's credentials for {CREDENTIALS_TIMEOUT:?}")]
    NoCredentials,
    #[error("it is not the ARN of an S3 object")]
    NotInS3,
    #[error(transparent)]
    Aws(#[from] AwsError),
}

impl CallError {
    pub fn lacks_credentials(&self) -> bool {
        matches!(self, Self::NoRole | Self::NoCredentials)
    }
}

#[derive(Clone)]
pub struct TaskAwsClient {
    pub aws: Aws,
    pub credential_store: CredentialStore,
}

impl TaskAwsClient {
    /// Calls AWS with retries, using the task's execution role or, without a task, the instance role.
    pub async fn call<T, F: Future<Output = Result<T, AwsError>>>(
        &self,
        task: Option<&TaskArn>,
        attempt: impl Fn(Signer) -> F,
    ) -> Result<T, CallError> {
        let (mut backoff, mut began) = (BACKOFF, None);
        loop {
            // Looked up for each attempt, since the previous one may have used expired credentials.
            let signer = match task {
                Some(task) => self.execution_role(task).await?,
                None => Signer::Instance,
            };
            let began = *began.get_or_insert_with(Instant::now);
            match attempt(signer).await {
                Err(error) if error.is_transient() && began.elapsed() < RETRY_TIMEOUT => {
                    sleep(backoff.next_delay()).await;
                }
                settled => return Ok(settled?),
            }
        }
    }

    pub async fn download(&self, task: &TaskArn, arn: &str) -> Result<Vec<u8>, CallError> {
        let object = &S3Object::parse(arn).ok_or(CallError::NotInS3)?;
        self.call(Some(task), |signer| async move { self.aws.download(&signer, object).await })
            .await
    }

    async fn execution_role(&self, task: &TaskArn) -> Result<Signer, CallError> {
        let (began, mut has_logged) = (Instant::now(), false);
        while began.elapsed() < CREDENTIALS_TIMEOUT {
            let grant =
                self.credential_store.of_task(task, Role::Execution).ok_or(CallError::NoRole)?;
            if let Some(credentials) = &grant.credentials {
                return Ok(Signer::Role(credentials.clone()));
            }
            if !std::mem::replace(&mut has_logged, true) {
                tracing::info!(
                    task_id = task.id(),
                    "Task {}: Waiting for ECS to send its execution role's credentials",
                    task.short_id()
                );
            }
            sleep(Duration::from_millis(250)).await;
        }
        Err(CallError::NoCredentials)
    }
}
