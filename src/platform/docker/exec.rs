//! `docker exec`.

use std::time::Duration;

use bollard::exec::StartExecOptions;
use bollard::models::ExecConfig;
use serde::Deserialize;

use super::client::convert_reply;
use super::error::{if_present, with_timeout};
use super::{Docker, DockerError, SHORT_TIMEOUT};

/// Long enough for a program that cannot run in its container to have exited.
const EXEC_POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Exec {
    running: bool,
    exit_code: Option<i64>,
    pid: Option<i32>,
    process_config: Option<Program>,
}

#[derive(Deserialize)]
struct Program {
    entrypoint: String,
}

#[derive(Deserialize)]
struct Execs {
    #[serde(rename = "ExecIDs")]
    ids: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExecState {
    Created,
    Running,
    Exited(i64),
}

impl Docker {
    /// Starts a program in a container, and returns its process id on the host.
    pub async fn exec_as_root(&self, container: &str, program: &str) -> Result<i32, DockerError> {
        let id = self.create_exec(container, Some("0"), vec![program.into()]).await?;
        self.start_exec(&id).await?;
        with_timeout(SHORT_TIMEOUT, self.until_started(&id)).await
    }

    /// Returns the exec's id. Without a `user`, the command runs as the container's.
    pub async fn create_exec(
        &self,
        container: &str,
        user: Option<&str>,
        command: Vec<String>,
    ) -> Result<String, DockerError> {
        let config =
            ExecConfig { user: user.map(str::to_owned), cmd: Some(command), ..Default::default() };
        self.call(
            SHORT_TIMEOUT,
            |api| async move { Ok(api.create_exec(container, config).await?.id) },
        )
        .await
    }

    /// Docker starts an exec only once. Its output is discarded, so it does not depend on the agent.
    pub async fn start_exec(&self, id: &str) -> Result<(), DockerError> {
        let options = Some(StartExecOptions { detach: true, ..Default::default() });
        self.call(
            SHORT_TIMEOUT,
            |api| async move { Ok(api.start_exec(id, options).await.map(drop)?) },
        )
        .await
    }

    pub async fn exec_state(&self, id: &str) -> Result<ExecState, DockerError> {
        Ok(match self.inspect_exec(id).await? {
            Exec { running: true, .. } => ExecState::Running,
            Exec { exit_code: Some(code), .. } => ExecState::Exited(code),
            Exec { .. } => ExecState::Created,
        })
    }

    /// The id and the process of the exec that runs `program`, if there is one.
    pub async fn running_exec(
        &self,
        container: &str,
        program: &str,
    ) -> Result<Option<(String, i32)>, DockerError> {
        let inspect = self.call(SHORT_TIMEOUT, |api| async move {
            convert_reply::<Execs>(api.inspect_container(container, None).await)
        });
        for id in if_present(inspect.await)?.and_then(|it| it.ids).unwrap_or_default() {
            // A health check's exec may have gone since.
            if let Some(Exec { running: true, pid: Some(pid), process_config: Some(it), .. }) =
                if_present(self.inspect_exec(&id).await)?
                && it.entrypoint == program
            {
                return Ok(Some((id, pid)));
            }
        }
        Ok(None)
    }

    async fn inspect_exec(&self, id: &str) -> Result<Exec, DockerError> {
        self.call(SHORT_TIMEOUT, |api| async move { convert_reply(api.inspect_exec(id).await) })
            .await
    }

    async fn until_started(&self, id: &str) -> Result<i32, DockerError> {
        loop {
            tokio::time::sleep(EXEC_POLL_INTERVAL).await;
            // Docker reports it as running before it has a process.
            match self.inspect_exec(id).await? {
                Exec { running: true, pid: Some(pid @ 1..), .. } => return Ok(pid),
                Exec { running: false, exit_code: Some(code), .. } => {
                    return Err(DockerError::MidStream(format!("it exited with code {code}")));
                }
                _ => {}
            }
        }
    }
}
