//! Finds the host's GPUs with `nvidia-smi`.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::domain::gpu::GpuDevice;
use crate::domain::util::error_chain;
use crate::health::{ConditionHandle, Outage};
use crate::platform::linux::command::{CommandError, Ended, HostCommand, error_output};
use crate::platform::linux::run_files::RunFile;

/// At boot, the driver may not have created its devices yet.
const DRIVER_TIMEOUT: Duration = Duration::from_mins(1);
/// These cache the results for this boot, since `nvidia-smi` takes seconds to wake a GPU.
const GPU_CACHE: RunFile = RunFile("gpus");
const DETAILS_CACHE: RunFile = RunFile("gpu-details");

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpus {
    pub ids: Vec<String>,
    pub driver_version: Option<String>,
}

/// What sharing a GPU depends on.
#[derive(Default, Serialize, Deserialize)]
pub struct GpuDetails {
    pub devices: Vec<GpuDevice>,
    pub has_vgpu: bool,
}

#[derive(Debug, thiserror::Error)]
enum QueryError {
    #[error(transparent)]
    HostCommand(#[from] CommandError),
    #[error("nvidia-smi lists no GPU: {0}")]
    NoGpu(String),
}

/// The fields of each GPU, by its id. One faulty GPU fails a query of all, so those that it leaves out are
/// asked for separately. The text says what went wrong, if anything did.
pub async fn query_each(
    ids: &[String],
    fields: &str,
    deadline: Duration,
) -> (BTreeMap<String, Vec<String>>, String) {
    let (mut rows, mut errors) = (BTreeMap::new(), String::new());
    for only in std::iter::once(None).chain(ids.iter().map(Some)) {
        if only.is_some_and(|id| rows.contains_key(id)) {
            continue;
        }
        let tool = HostCommand::new("nvidia-smi")
            .args([&format!("--query-gpu=uuid,{fields}"), "--format=csv,noheader,nounits"])
            .args(only.map(|id| format!("--id={id}")));
        match async { tool.deadline(deadline).spawn().await?.end().await }.await {
            Ok(ended) => {
                for (id, rest) in ended.output.lines().filter_map(|line| line.split_once(',')) {
                    rows.insert(
                        id.to_owned(),
                        rest.split(',').map(|it| it.trim().to_owned()).collect(),
                    );
                }
                if !ended.status.success() {
                    errors = error_output(&ended.output, &ended.errors);
                }
            }
            Err(error) => {
                errors = error_chain(&error);
                break;
            }
        }
    }
    rows.retain(|id, _| ids.contains(id));
    (rows, errors)
}

pub async fn details(ids: &[String]) -> GpuDetails {
    if ids.is_empty() {
        return GpuDetails::default();
    }
    if let Some(details) = DETAILS_CACHE.read() {
        return details;
    }
    // Drivers before 510 do not give the reserved memory.
    let ((rows, _), description) = tokio::join!(
        query_each(ids, "memory.total,memory.reserved", DRIVER_TIMEOUT),
        HostCommand::new("nvidia-smi").arg("--query").deadline(DRIVER_TIMEOUT).run()
    );
    let usable = |id| match &rows.get(id)?[..] {
        [total, reserved] => total.parse::<u64>().ok()?.checked_sub(reserved.parse().ok()?),
        _ => None,
    };
    let details = GpuDetails {
        devices: ids
            .iter()
            .map(|id| GpuDevice { id: id.clone(), memory_mib: usable(id) })
            .collect(),
        has_vgpu: description.as_deref().is_ok_and(describes_vgpu),
    };
    // `--query` succeeds only if every GPU answers, so a retry would not supply a missing figure.
    if description.is_ok() {
        DETAILS_CACHE.write(&details);
    }
    details
}

fn describes_vgpu(description: &str) -> bool {
    let mut fields = description.lines().filter_map(|line| line.split_once(':'));
    fields.any(|(name, value)| name.trim() == "Virtualization Mode" && value.trim() == "VGPU")
}

pub async fn discover(starting: &ConditionHandle) -> Gpus {
    if let Some(found) = GPU_CACHE.read() {
        return found;
    }
    let began = Instant::now();
    let attempt = || async {
        let devices = devices().await;
        let should_give_up = |error: &QueryError| {
            began.elapsed() >= DRIVER_TIMEOUT
                || matches!(error, QueryError::HostCommand(it) if it.is_not_installed())
        };
        match working_gpus(&devices).await {
            // Keep retrying: a host that registers without its GPUs never gets them later.
            Err(error) if !devices.is_empty() || !should_give_up(&error) => Err(error),
            settled => Ok(settled),
        }
    };
    let outage = Outage::local(starting, "the NVIDIA driver");
    match outage.retry(attempt).await {
        Ok(found) => {
            GPU_CACHE.write(&found);
            found
        }
        Err(error) => {
            tracing::warn!(
                "Continuing without GPUs, although ECS_ENABLE_GPU_SUPPORT is true: {}",
                error_chain(&error)
            );
            Gpus::default()
        }
    }
}

/// The suffixes of the `/dev/nvidia*` devices, such as `0` or `ctl`.
async fn devices() -> Vec<String> {
    let mut found = Vec::new();
    let Ok(mut entries) = tokio::fs::read_dir("/dev").await else { return found };
    while let Ok(Some(entry)) = entries.next_entry().await {
        found.extend(entry.file_name().to_string_lossy().strip_prefix("nvidia").map(str::to_owned));
    }
    found
}

/// One faulty GPU fails the whole query and may truncate its output, so each is then queried separately.
async fn working_gpus(devices: &[String]) -> Result<Gpus, QueryError> {
    let Ended { status, mut output, errors } = query(None).await?;
    let error_output = error_output(&output, &errors);
    if !status.success() {
        let count = devices.iter().filter(|name| name.parse::<u32>().is_ok()).count();
        for index in 0..count {
            if let Ok(one) = query(Some(index)).await {
                output = format!("{output}\n{}", one.output);
            }
        }
    }
    let found = parse(&output);
    if found.ids.is_empty() {
        return Err(QueryError::NoGpu(error_output));
    }
    if !status.success() {
        tracing::warn!("Continuing with the {} GPUs that work: {error_output}", found.ids.len());
    }
    Ok(found)
}

async fn query(index: Option<usize>) -> Result<Ended, CommandError> {
    let tool = HostCommand::new("nvidia-smi")
        .args(["--query-gpu=uuid,driver_version", "--format=csv,noheader"])
        .args(index.map(|index| format!("--id={index}")));
    tool.deadline(DRIVER_TIMEOUT).spawn().await?.end().await
}

fn parse(listing: &str) -> Gpus {
    let rows = listing.lines().filter_map(|line| line.split_once(','));
    let mut seen = HashSet::new();
    let (ids, versions): (Vec<_>, Vec<_>) = (rows
        .filter(|(id, _)| id.starts_with("GPU-") && seen.insert(*id)))
    .map(|(id, version)| (id.trim().to_owned(), version.trim().to_owned()))
    .unzip();
    Gpus { ids, driver_version: versions.into_iter().next() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_that_name_a_gpu_count() {
        let found =
            parse("WARNING: infoROM is corrupted, at gpu 0\nGPU-a, 550.90.07\nGPU-b, 550.90.07\n");
        assert_eq!(
            found,
            Gpus {
                ids: vec!["GPU-a".into(), "GPU-b".into()],
                driver_version: Some("550.90.07".into())
            }
        );
    }
}
