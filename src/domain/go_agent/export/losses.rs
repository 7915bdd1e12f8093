//! What would not survive a hand-back.

use std::collections::BTreeSet;

use crate::domain::config::{Cluster, Sources};
use crate::domain::task::{
    Attachment, FileService, Label, RequiredCapability, Status, Task, TaskArn, VolumeSource,
};
use crate::domain::util::version::COMPATIBLE_WITH;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Loss {
    #[error(
        "the Go agent would read the cluster as {read:?} rather than {actual:?}, and would exit; \
        put the line ECS_CLUSTER={actual} at the end of /etc/ecs/ecs.config"
    )]
    Cluster { read: String, actual: String },
    #[error(
        "the state is in {0}, where the Go agent would not find it; move it to /var/lib/ecs/data, and unset ECS_DATADIR"
    )]
    DataDirectory(String),
    #[error("task {} has not finished starting, and would be stopped", .0.short_id())]
    Starting(TaskArn),
    #[error("{0} is being attached, and would not be confirmed to ECS")]
    Attaching(String),
    #[error("task {} has the EBS volume {volume}, which the Go agent may not unmount when the task stops", task.short_id())]
    Ebs { task: TaskArn, volume: String },
    #[error("task {} would lose the {service} volume {volume} when its IAM credentials expire, since only ecsd serves them to that mount", task.short_id())]
    EfsRole { task: TaskArn, service: FileService, volume: String },
    #[error("task {} shares a GPU through MPS, which the Go agent {COMPATIBLE_WITH} cannot account for", .0.short_id())]
    Mps(TaskArn),
    #[error("task {} would lose {}, which the Go agent ignores", task.short_id(), labels.join(", "))]
    Labels { task: TaskArn, labels: Vec<&'static str> },
    #[error("task {} would reach the instance metadata after the next reload of the firewall, since only ecsd has ECSD_BRIDGE_BLOCK_IMDS", .0.short_id())]
    ImdsBlock(TaskArn),
}

impl Loss {
    /// Whether it goes away by itself.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Starting(_) | Self::Attaching(_))
    }
}

pub fn losses(tasks: &[Task], attachments: &[Attachment]) -> Vec<Loss> {
    let mut losses = Vec::new();
    for task in tasks.iter().filter(|task| task.is_live()) {
        let arn = || task.spec.arn.clone();
        if task.status < Status::Running && !task.stopping {
            losses.push(Loss::Starting(arn()));
        }
        for (name, source) in &task.spec.volumes {
            match source {
                VolumeSource::Ebs(_) => {
                    losses.push(Loss::Ebs { task: arn(), volume: name.clone() })
                }
                VolumeSource::Efs(efs) if efs.uses_task_role && !efs.is_inherited => {
                    losses.push(Loss::EfsRole {
                        task: arn(),
                        service: efs.service,
                        volume: name.clone(),
                    })
                }
                _ => {}
            }
        }
        if task.spec.required_capabilities.contains(&RequiredCapability::Mps) {
            losses.push(Loss::Mps(arn()));
        }
        let labels = labels_in_effect(task);
        losses.extend((!labels.is_empty()).then(|| Loss::Labels { task: arn(), labels }));
    }
    // An EBS volume stays listed after its task has arrived.
    let has_task =
        |it: &Attachment| tasks.iter().any(|task| Some(&task.spec.arn) == it.task.as_ref());
    let pending = attachments.iter().filter(|it| !has_task(it));
    losses.extend(pending.map(|it| Loss::Attaching(it.what.to_string())));
    losses
}

/// Variables are expanded once, when a container is created, so a hand-back does not affect them.
fn labels_in_effect(task: &Task) -> Vec<&'static str> {
    let all = task.spec.containers.iter().flat_map(|spec| spec.extensions().labels.keys());
    let lasting: BTreeSet<_> = all.filter(|&&label| label != Label::ExpandEnv).collect();
    lasting.into_iter().map(|label| label.name()).collect()
}

/// The bridge tasks that would lose `ECSD_BRIDGE_BLOCK_IMDS`.
pub fn imds_block_losses(tasks: &[Task]) -> impl Iterator<Item = Loss> {
    let is_on_bridge = |task: &&Task| {
        let seen = task.containers.iter().flat_map(|container| &container.observed);
        seen.flat_map(|seen| &seen.networks).any(|on| on.mode == "bridge")
    };
    let live = tasks.iter().filter(|task| task.is_live());
    live.filter(is_on_bridge).map(|task| Loss::ImdsBlock(task.spec.arn.clone()))
}

/// The cluster as the Go agent would read it, which it compares with its saved one letter by letter.
///
/// `ecs-init` repairs no typo, removes no quote, and passes on no variable of the unit. `files` are the
/// contents of the two `ecs.config` files, the operator's last.
pub fn cluster_setting(files: &[Vec<u8>], sources: &Sources) -> Cluster {
    let text: Vec<_> = files.iter().map(|file| String::from_utf8_lossy(file)).collect();
    let mut lines = text.iter().flat_map(|text| text.lines()).rev();
    let in_files = lines.find_map(|line| line.trim().strip_prefix("ECS_CLUSTER=")).map(str::trim);
    let named = in_files.filter(|it| !it.is_empty()).or(sources.cluster_in_json());
    Cluster::new(named.unwrap_or("default"))
}
