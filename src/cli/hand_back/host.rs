//! The steps of a hand-back that concern the host rather than the state file.

use std::fs;

use super::HandBackError;
use crate::domain::config::{Config, FeatureMode};
use crate::domain::go_agent::export::{Cgroups, ExecProcess, HostFacts};
use crate::domain::go_agent::{self, HANDED_BACK_RELAY};
use crate::domain::task::{Task, VolumeSource};
use crate::features::{efs_mount_point, exec_program_in, has_mount, relay, saved_kerberos_leases};
use crate::platform::docker::{Docker, DockerError};
use crate::platform::linux::command::{CommandError, HostCommand};
use crate::platform::linux::files::{ROOT_ONLY, replace_file};
use crate::platform::linux::run_files::RUN_DIRECTORY;
use crate::platform::net::firewall::interim;
use crate::platform::net::{AWSVPC_BRIDGE, NetError, Netlink, nftables};
use crate::platform::systemd::{AGENT, SOCKET, systemctl};

pub const UNMOUNT_SCRIPT_PATH: &str = "/run/ecs-efs-unmount.sh";
/// `$1` is Docker's directory for the volume, and `$2` the mount point.
const UNMOUNT_SCRIPT: &str = r#"while [ -e "$1" ]; do sleep 5; done
umount --lazy "$2"
[ ! -e "$2" ] || rmdir "$2"
"#;

pub async fn is_agent_running() -> Result<bool, CommandError> {
    is_up(AGENT).await
}

async fn is_up(unit: &str) -> Result<bool, CommandError> {
    Ok(!systemctl::show_one("ActiveState", unit).await?.is_down())
}

/// An ordinary stop would also take down the units that require the agent's.
pub async fn stop_agent() -> Result<(), CommandError> {
    stop(AGENT).await?;
    // A task's request would start the agent again.
    stop(SOCKET).await
}

pub async fn start_agent() -> Result<(), CommandError> {
    systemctl::run(&["start", "--no-block", AGENT]).await.map(drop)
}

async fn stop(unit: &str) -> Result<(), CommandError> {
    if is_up(unit).await? {
        let stop =
            HostCommand::new("systemctl").args(["stop", "--job-mode=ignore-dependencies", unit]);
        stop.deadline(std::time::Duration::from_mins(2)).run().await?;
    }
    Ok(())
}

pub async fn facts(
    docker: &Docker,
    config: &Config,
    tasks: &[Task],
) -> Result<HostFacts, DockerError> {
    let are_slices = docker.setup().await?.uses_systemd_cgroups;
    let cgroups = (config.cgroups.task_limits != FeatureMode::Off)
        .then(|| Cgroups { root: config.cgroups.root.clone(), are_slices });
    let kerberos_leases = saved_kerberos_leases(&config.host.data_dir).await;
    let mut facts = HostFacts { cgroups, kerberos_leases, ..HostFacts::default() };
    for (spec, container) in tasks.iter().flat_map(Task::each_container) {
        let Some(id) = container.running_since().and(container.docker_id()) else { continue };
        if spec.kind.is_internal()
            && let Some(sandbox) = docker.sandbox(id).await?
        {
            facts.pause_processes.insert(id.into(), sandbox.pid);
        }
        if let Some(program) = exec_program_in(container)
            && let Some((exec_id, pid)) = docker.running_exec(id, program).await?
        {
            facts
                .exec_agents
                .insert(id.into(), ExecProcess { program: program.into(), exec_id, pid });
        }
    }
    // Just after a takeover, the Go agent's own relay is still the one that serves.
    let mut running = docker.containers().await?.into_iter().filter(|it| it.is_running);
    let relay = running.find(|it| {
        it.name == relay::CONTAINER || go_agent::is_relay(&it.name, &it.name_in_task, &it.task_arn)
    });
    Ok(HostFacts { relay: relay.map(|it| it.id), ..facts })
}

/// The Go agent unmounts EFS only through its plugin, which does not know ecsd's mounts. So a transient unit
/// unmounts each one once the Go agent has removed its Docker volume. It needs nothing of ecsd's.
pub async fn unmount_efs_after_cleanup(
    docker: &Docker,
    tasks: &[Task],
) -> Result<(), HandBackError> {
    let volumes = docker.setup().await?.root.join("volumes");
    for task in tasks.iter().filter(|task| task.has_active_containers()) {
        for (index, source) in task.spec.volumes.values().enumerate() {
            let VolumeSource::Efs(efs) = source else { continue };
            let (directory, mount_point) = (volumes.join(&efs.docker_name), efs_mount_point(efs));
            let unit = format!("ecs-efs-unmount-{}-{index}.service", task.spec.arn.id());
            // The plugin's volumes have no such directory, and Docker's own NFS mounts no mount point here.
            if directory.exists()
                && has_mount(&mount_point).await.unwrap_or(true)
                && !is_up(&unit).await?
            {
                replace_file(UNMOUNT_SCRIPT_PATH.as_ref(), UNMOUNT_SCRIPT.as_bytes(), ROOT_ONLY)
                    .map_err(HandBackError::Script)?;
                let run = HostCommand::new("systemd-run").args(["--unit", &unit, "/bin/sh"]);
                run.arg(UNMOUNT_SCRIPT_PATH).arg(directory).arg(mount_point).run().await?;
            }
        }
    }
    Ok(())
}

/// Removes what would interfere with the Go agent. Running containers need none of it.
pub async fn release(docker: &Docker) -> Result<(), HandBackError> {
    // The relay's unit removes the container by its name as it stops.
    docker.rename(relay::CONTAINER, HANDED_BACK_RELAY).await?;
    stop(relay::UNIT).await?;
    // An installer that was killed may have left its redirect rule.
    let _ = interim::remove_all().await;
    // Not every kernel has such a table.
    let _ = nftables::delete_table(nftables::Family::Bridge).await;
    unpin_bridge_addresses().await?;
    // It holds the tasks' keys.
    let _ = fs::remove_dir_all(RUN_DIRECTORY);
    Ok(())
}

/// The Go agent would leave them in place when it gives an address to another task.
async fn unpin_bridge_addresses() -> Result<(), NetError> {
    let host = Netlink::in_host().await?;
    let Some(bridge) = host.link_named(AWSVPC_BRIDGE).await? else { return Ok(()) };
    for address in host.pinned_neighbours(&bridge).await? {
        host.unpin_neighbour(&bridge, address).await?;
    }
    Ok(())
}
