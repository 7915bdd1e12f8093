//! `x-ecsd.disk-limit`: stops a task whose writable layers, own volumes and logs have grown too large.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::{Capability, Feature, FeatureContext, FeatureError, TaskHandle};
use crate::domain::task::{EventKind, Label, StopCode, Task, VolumeSource};
use crate::domain::util::{error_chain, format_bytes};
use crate::health::FeatureMetrics;
use crate::platform::docker::{Docker, WritableLayer};
use crate::platform::linux::command::{Ended, HostCommand};
use crate::state::TaskRegistry;

const LABEL: Label = Label::DiskLimit;
const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// A task with millions of files is measured less often, so that measuring takes a small share of the time.
const INTERVAL_TO_DURATION_RATIO: u32 = 10;
const DU_TIMEOUT: Duration = Duration::from_mins(10);

/// In bytes.
struct DiskUse {
    layers: u64,
    volumes: u64,
    logs: u64,
}

impl DiskUse {
    fn total(&self) -> u64 {
        self.layers + self.volumes + self.logs
    }

    fn describe(&self) -> String {
        let [total, layers, volumes, logs] = [self.total(), self.layers, self.volumes, self.logs]
            .map(|bytes| format_bytes(bytes as f64));
        format!("{total}: writable layers {layers}, volumes {volumes}, logs {logs}")
    }
}

pub struct DiskLimit {
    docker: Docker,
    docker_root: PathBuf,
    registry: TaskRegistry,
    metrics: FeatureMetrics,
}

impl DiskLimit {
    pub fn new(host: &FeatureContext, docker_root: PathBuf) -> Self {
        Self {
            docker: host.docker.clone(),
            docker_root,
            registry: host.registry.clone(),
            metrics: host.metrics.clone(),
        }
    }

    async fn measure(&self, task: &Task) -> Result<DiskUse, FeatureError> {
        let own = task.spec.known_to_ecs().filter_map(|index| task.containers[index].docker_id());
        let (mut layers, mut logs, mut other_layer_bytes) = (Vec::new(), Vec::new(), 0);
        for id in Vec::from_iter(own) {
            match self.docker.writable_layer(id).await? {
                WritableLayer::Directory(path) => layers.push(path),
                WritableLayer::Bytes(bytes) => other_layer_bytes += bytes,
            }
            // Each log driver that writes to the disk, or caches there, uses this directory.
            logs.push(self.docker_root.join("containers").join(id));
        }
        let volumes =
            own_volumes(task).into_iter().map(|it| self.docker_root.join("volumes").join(it));
        let groups = [layers, volumes.collect(), logs];
        let [layers, volumes, logs] = used_bytes(&groups).await?;
        Ok(DiskUse { layers: layers + other_layer_bytes, volumes, logs })
    }
}

/// The names of the Docker volumes that are removed with the task, including those that images declare.
fn own_volumes(task: &Task) -> BTreeSet<&str> {
    // A volume with a device holds a directory or a file system that the task has not made.
    let foreign = task.spec.volumes.values().filter_map(|source| match source {
        VolumeSource::Scoped(volume) if !volume.options.contains_key("device") => None,
        other => other.docker_name(),
    });
    let foreign: Vec<_> = foreign.collect();
    let mounts = task.containers.iter().flat_map(|it| &it.observed).flat_map(|seen| &seen.mounts);
    mounts
        .filter_map(|mount| mount.volume.as_deref())
        .filter(|name| !foreign.contains(name))
        .collect()
}

/// The space that each group of directories takes. `du` counts blocks and hard links once, follows no
/// symlink, copes with any depth, and can be killed if the disk hangs.
async fn used_bytes<const N: usize>(groups: &[Vec<PathBuf>; N]) -> Result<[u64; N], FeatureError> {
    let du =
        HostCommand::new("du").args(["--summarize", "--one-file-system", "--block-size=1", "--"]);
    let du = du.args(groups.iter().flatten()).deadline(DU_TIMEOUT);
    // It exits 1 whenever a file is deleted under it.
    let Ended { output, errors, .. } = du.spawn().await?.end().await?;
    if output.is_empty() {
        return Err(format!("du failed: {}", errors.lines().next().unwrap_or_default()).into());
    }
    let bytes_in = |group: &Vec<PathBuf>| {
        let lines = output.lines().filter_map(|line| line.split_once('\t'));
        let lines = lines.filter(|(_, path)| group.iter().any(|it| it.as_os_str() == *path));
        lines.filter_map(|(bytes, _)| bytes.parse::<u64>().ok()).sum()
    };
    Ok(groups.each_ref().map(bytes_in))
}

fn series(task: &Task) -> [(&'static str, String); 1] {
    [("task_id", task.spec.arn.id().to_owned())]
}

#[async_trait]
impl Feature for DiskLimit {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::for_label(LABEL)]
    }

    async fn while_task_runs(&self, task: &Task, handle: &TaskHandle) {
        let Some((limit, index)) = task.spec.lowest_limit(|it| it.disk_limit_bytes) else { return };
        let mut has_failed = false;
        // More containers may have been created since this began.
        while let Some(task) = self.registry.task(&task.spec.arn) {
            let began = Instant::now();
            let result = self.measure(&task).await.map_err(|error| error_chain(&*error));
            match &result {
                Ok(used) if used.total() > limit => {
                    let (limit, used) = (format_bytes(limit as f64), used.describe());
                    let reason = format!(
                        "DiskLimitError: the task is over its {LABEL} of {limit}, and uses {used}"
                    );
                    return handle.fail(StopCode::DiskLimit, reason);
                }
                Ok(used) => {
                    let gauges = &self.metrics.task_disk_bytes;
                    gauges.get_or_create(&series(&task)).set(used.total() as i64);
                }
                Err(error) if !has_failed => {
                    let text = format!("cannot have its disk use measured: {error}");
                    handle.add_event(index, EventKind::Warning, text);
                }
                Err(_) => {}
            }
            has_failed = result.is_err();
            let status = result.map(|used| format!("the task uses {}", used.describe()));
            handle.set_label_status(index, LABEL, status);
            sleep(MIN_INTERVAL.max(began.elapsed() * INTERVAL_TO_DURATION_RATIO).min(DU_TIMEOUT))
                .await;
        }
    }

    async fn after_containers_stop(&self, task: &Task) -> Result<(), FeatureError> {
        self.metrics.task_disk_bytes.remove(&series(task));
        Ok(())
    }
}
