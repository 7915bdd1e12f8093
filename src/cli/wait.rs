use std::net::Ipv4Addr;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Exit;
use super::output::print;
use super::unanswered::UnitStatus;
use crate::config::INTROSPECTION_PORT;
use crate::systemd::{AGENT, Manager};

const POLL: Duration = Duration::from_millis(200);

pub async fn run(timeout: Option<Duration>) -> Exit {
    let systemd = Manager::default();
    let patience = timeout.unwrap_or(Duration::MAX);
    let (exit, what) = match tokio::time::timeout(patience, registration(&systemd)).await {
        Ok(Some(arn)) => {
            print(arn);
            return Exit::Success;
        }
        Ok(None) => (Exit::Terminal, "the agent has failed"),
        Err(_) => (Exit::Failure, "the host has not registered in time"),
    };
    let status = match UnitStatus::ask().await {
        Some(UnitStatus { status_line: Some(line), .. }) => line,
        Some(UnitStatus { state, .. }) if state == "inactive" => format!("{AGENT} is not running"),
        _ => format!("see `systemctl status {AGENT}`"),
    };
    eprintln!("ecsd: {what}: {status}");
    exit
}

/// The container instance's ARN, or `None` if the agent has given up.
async fn registration(systemd: &Manager) -> Option<String> {
    loop {
        if let Some(arn) = ask().await {
            return Some(arn);
        }
        if systemd.active_state(AGENT).await.is_ok_and(|state| state == "failed") {
            return None;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Asks as a script would. That is also how the boot gate learns that user data is waiting.
async fn ask() -> Option<String> {
    let mut agent = TcpStream::connect((Ipv4Addr::LOCALHOST, INTROSPECTION_PORT)).await.ok()?;
    agent.write_all(b"GET /v1/metadata HTTP/1.0\r\n\r\n").await.ok()?;
    let mut reply = String::new();
    agent.read_to_string(&mut reply).await.ok()?;
    let metadata: Value = serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()?;
    metadata["ContainerInstanceArn"].as_str().map(str::to_owned)
}
