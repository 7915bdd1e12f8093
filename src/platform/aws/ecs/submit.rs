use aws_sdk_ecs::primitives::DateTime;
use aws_sdk_ecs::types::{
    self, AttachmentStateChange, ContainerStateChange, ManagedAgentName, ManagedAgentStateChange,
};
use jiff::Timestamp;

use super::{AwsError, Ecs};
use crate::domain::config::Cluster;
use crate::domain::task::{
    AgentReport, Attached, Attachment, ContainerReport, NetworkBinding, Report, ReportedStatus,
};
use crate::domain::util::truncate;

/// ECS refuses a whole state change over one field that is too long. The limits are in bytes.
const MAX_REASON_BYTES: usize = 1024;
const MAX_ID_BYTES: usize = 255;

impl Ecs {
    /// If a STOPPED report is dropped, ECS counts the task as running forever. So if ECS rejects it as
    /// invalid, it is sent once more with only the exit codes.
    pub async fn submit(&self, cluster: &Cluster, report: &Report) -> Result<(), AwsError> {
        match self.submit_once(cluster, report).await {
            Err(error) if report.status == ReportedStatus::Stopped && error.is_invalid() => {
                self.submit_once(cluster, &exit_codes_of(report)).await?;
                tracing::warn!(
                    task_id = report.task.id(),
                    "Task {}: ECS accepted the STOPPED state change only after its details were removed: {error}",
                    report.task.short_id()
                );
                Ok(())
            }
            result => result,
        }
    }

    async fn submit_once(&self, cluster: &Cluster, report: &Report) -> Result<(), AwsError> {
        let time =
            |time: Option<Timestamp>| time.map(|time| DateTime::from_millis(time.as_millisecond()));
        let call = (self.client.submit_task_state_change())
            .cluster(cluster.as_str())
            .task(report.task.as_str())
            .status(report.status.name())
            .reason(truncate(report.reason.as_deref().unwrap_or_default(), MAX_REASON_BYTES))
            .set_containers(Some(report.containers.iter().map(container).collect()))
            .set_managed_agents(
                (!report.agents.is_empty()).then(|| report.agents.iter().map(agent).collect()),
            )
            .set_pull_started_at(time(report.pull_started_at))
            .set_pull_stopped_at(time(report.pull_stopped_at))
            .set_execution_stopped_at(time(report.execution_stopped_at));
        self.checked(call.send().await).await.map(drop)
    }

    /// Reports an attachment as ATTACHED. A task's ENI uses a different API call.
    pub async fn confirm(
        &self,
        cluster: &Cluster,
        attachment: &Attachment,
    ) -> Result<(), AwsError> {
        let change = AttachmentStateChange::builder()
            .attachment_arn(&attachment.arn)
            .status("ATTACHED")
            .build()
            .expect("both fields are set");
        match (&attachment.task, &attachment.what) {
            (Some(task), Attached::Interface(_)) => {
                let call = self.client.submit_task_state_change().cluster(cluster.as_str());
                self.checked(call.task(task.as_str()).attachments(change).send().await)
                    .await
                    .map(drop)
            }
            _ => {
                let call = self.client.submit_attachment_state_changes().cluster(cluster.as_str());
                self.checked(call.attachments(change).send().await).await.map(drop)
            }
        }
    }
}

fn exit_codes_of(report: &Report) -> Report {
    let stopped = report.containers.iter().filter(|it| it.status == ReportedStatus::Stopped);
    let bare = |container: &ContainerReport| ContainerReport {
        docker_id: None,
        image_digest: None,
        reason: None,
        bindings: Vec::new(),
        ..container.clone()
    };
    Report {
        task: report.task.clone(),
        status: report.status,
        reason: None,
        containers: stopped.map(bare).collect(),
        agents: Vec::new(),
        pull_started_at: None,
        pull_stopped_at: None,
        execution_stopped_at: None,
    }
}

fn container(report: &ContainerReport) -> ContainerStateChange {
    let clipped =
        |text: &Option<String>, limit| text.as_deref().map(|text| truncate(text, limit).to_owned());
    ContainerStateChange::builder()
        .container_name(&report.name)
        .status(report.status.name())
        .set_runtime_id(clipped(&report.docker_id, MAX_ID_BYTES))
        .set_image_digest(clipped(&report.image_digest, MAX_ID_BYTES))
        .set_exit_code(report.exit_code)
        .set_reason(clipped(&report.reason, MAX_REASON_BYTES))
        .set_network_bindings(
            (!report.bindings.is_empty()).then(|| report.bindings.iter().map(binding).collect()),
        )
        .build()
}

fn agent(AgentReport { container, status }: &AgentReport) -> ManagedAgentStateChange {
    ManagedAgentStateChange::builder()
        .container_name(container)
        .managed_agent_name(ManagedAgentName::ExecuteCommandAgent)
        .status(if status.is_running { "RUNNING" } else { "STOPPED" })
        .reason(truncate(&status.reason, MAX_REASON_BYTES))
        .build()
        .expect("every field is set")
}

fn binding(NetworkBinding { first, further_ports }: &NetworkBinding) -> types::NetworkBinding {
    let common = types::NetworkBinding::builder()
        .bind_ip(&first.host_address)
        .protocol(first.port.protocol.as_str().into());
    let range = |first: u16, further: u16| format!("{first}-{}", first.saturating_add(further));
    match *further_ports {
        Some(further) => common
            .container_port_range(range(first.port.number, further))
            .host_port_range(range(first.host_port, further)),
        None => common.container_port(first.port.number.into()).host_port(first.host_port.into()),
    }
    .build()
}
