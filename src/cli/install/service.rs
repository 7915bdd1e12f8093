//! Takes over `ecs.service` from upstream or an earlier release, and stops it on removal.
//!
//! This uses `systemctl` and not the bus: it waits for jobs, and works in a chroot and before D-Bus
//! is up. Its arguments are those that systemd 219 knows.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::{InstallError, files, interim, overrides, print_progress, remove_if_present};
use crate::domain::config::{INTROSPECTION_PORT, TASK_PORT};
use crate::domain::go_agent::AGENT_CONTAINER;
use crate::domain::util::error_chain;
use crate::features::relay;
use crate::platform::linux::command::{CommandError, HostCommand};
use crate::platform::net::firewall;
use crate::platform::systemd::systemctl::show_one;
use crate::platform::systemd::{AGENT, DOCKER, GATE, REGISTERED, SHUTDOWN, SOCKET};
use crate::services::boot_gate;

const ENABLING_LINK: &str = "/etc/systemd/system/multi-user.target.wants/ecs.service";

/// systemd gives each step of a stop 90 s, and upstream's has three.
const SYSTEMCTL_TIMEOUT: Duration = Duration::from_mins(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Enable {
    Always,
    IfItWas,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Always,
    /// A host whose cluster is not configured yet must not join `default`.
    IfItWasRunning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Down,
    /// Down, with a queued start job, as upstream's unit is while user data runs.
    Queued,
    Up,
}

/// Call once the new files are on disk. systemd may still have the old units loaded.
pub async fn take_over(start: Start, enable: Enable) -> Result<(), InstallError> {
    let enable = enable == Enable::Always;
    if let Some(mask) = overrides::mask() {
        print_progress(format_args!("{} masks the agent, so it is left as it is", mask.display()));
        return reload().await;
    }
    if !systemd_is_running() {
        return keep_enabled(enable).await;
    }
    let before = state(AGENT).await?;
    let is_upgrade = state(SOCKET).await? == State::Up;
    // Without a unit, Docker's restart policy or a script starts upstream's container at boot.
    let is_run_by_hand = before == State::Down && upstreams_container_runs().await.unwrap_or(false);
    // An installer that was killed after it had stopped upstream has left its redirect.
    let was_running = before == State::Up
        || is_run_by_hand
        || firewall::interim::has_redirect().await.unwrap_or(false);
    let will_start = was_running || before == State::Queued || start == Start::Always;
    let switch = Switch { before, is_upgrade, is_run_by_hand, was_running, will_start, enable };
    if was_running && !is_upgrade {
        return interim::serve_tasks_during(switch_agents(switch), has_agent_stopped).await;
    }
    switch_agents(switch).await
}

struct Switch {
    before: State,
    is_upgrade: bool,
    is_run_by_hand: bool,
    was_running: bool,
    will_start: bool,
    enable: bool,
}

async fn has_agent_stopped() -> bool {
    !matches!(state(AGENT).await, Ok(State::Up | State::Queued))
}

async fn switch_agents(switch: Switch) -> Result<(), InstallError> {
    let Switch { before, is_upgrade, is_run_by_hand, was_running, will_start, enable } = switch;
    if will_start && !is_upgrade {
        stop_upstream(before).await?;
    }
    // Check before the reload: a queued start runs as soon as upstream's ordering is gone.
    let taken_port = if will_start && !is_upgrade { taken_port() } else { None };
    if before == State::Queued && taken_port.is_none() {
        // The queued start has not pulled in the gate, and from the reload on must be behind it.
        systemctl(&["start", "--no-block", GATE]).await?;
    } else if was_running {
        // The earlier agent's tasks must not wait for the boot gate to get their credentials back.
        boot_gate::record_tasks_allowed();
    }
    keep_enabled(enable || is_run_by_hand).await?;
    reload().await?;
    if let Some(port) = taken_port {
        return Err(InstallError::PortTaken(port));
    }
    if !will_start {
        print_progress(
            "The agent is not running. With ECS_CLUSTER in /etc/ecs/ecs.config, run `systemctl enable --now ecs`",
        );
        return Ok(());
    }
    // A start job that was queued for upstream's unit lacks ecs.socket, so it needs `restart`. Otherwise use `start`:
    // a restart propagates to the units that require ecs.service.
    let job = if is_upgrade || before == State::Queued { "restart" } else { "start" };
    // The job may stay queued until user data has ended.
    systemctl(&[job, "--no-block", AGENT]).await?;
    let verb = if is_upgrade { "Restarting" } else { "Starting" };
    print_progress(format_args!(
        "{verb} the agent. `ecsd wait` returns once the host is in its cluster"
    ));
    Ok(())
}

/// Stops and disables all of ecsd's units except the tasks' slice, since stopping that would stop the tasks.
pub async fn stop_and_disable() -> Result<(), InstallError> {
    if systemd_is_running() {
        // The agent comes first, or it would start the relay again. Stopping the socket removes the firewall
        // rules, which must happen before the binary is deleted.
        for unit in [AGENT, GATE, SOCKET, relay::UNIT, REGISTERED, SHUTDOWN] {
            if state(unit).await? != State::Down {
                systemctl(&["stop", unit]).await?;
            }
        }
        // An installer that was killed may have left its redirect rule.
        let _ = firewall::interim::remove_all().await;
        // This fails for a unit that is not loaded, which has then not failed.
        let _ = systemctl(&["reset-failed", AGENT]).await;
    }
    // `systemctl` refuses to disable a unit that is masked, or that an earlier attempt has removed.
    if overrides::mask().is_none() && files::has_agent_unit() {
        systemctl(&["disable", AGENT]).await?;
    }
    print_progress("The agent is stopped. Its tasks, /etc/ecs and /var/lib/ecs are left in place");
    Ok(())
}

pub async fn reload() -> Result<(), InstallError> {
    if systemd_is_running() {
        systemctl(&["daemon-reload"]).await?;
    }
    Ok(())
}

/// A queued start is left in the queue, so that units ordered after it go on waiting.
async fn stop_upstream(unit: State) -> Result<(), CommandError> {
    if unit == State::Up {
        // An ordinary stop would take down the units that require this one, for good.
        systemctl(&["stop", "--job-mode=ignore-dependencies", AGENT]).await?;
        print_progress("Stopped the agent that was running. Its tasks keep running");
    }
    // If upstream's package was removed first, systemd no longer has the command that stops its container.
    if let Err(error) = stop_upstreams_container().await {
        print_progress(format_args!(
            "The Go agent's container may still be running: {}",
            error_chain(&error)
        ));
    }
    Ok(())
}

fn docker() -> HostCommand {
    HostCommand::new("docker").deadline(Duration::from_mins(1))
}

async fn upstreams_container_runs() -> Result<bool, CommandError> {
    if state(DOCKER).await? != State::Up {
        return Ok(false);
    }
    let running = docker().args(["ps", "--format", "{{.Names}}"]).run().await?;
    Ok(running.lines().any(|name| name == AGENT_CONTAINER))
}

async fn stop_upstreams_container() -> Result<(), CommandError> {
    if upstreams_container_runs().await? {
        docker().args(["stop", AGENT_CONTAINER]).run().await?;
        print_progress(format_args!("Stopped the container {AGENT_CONTAINER}"));
    }
    Ok(())
}

fn taken_port() -> Option<u16> {
    let sockets = [(Ipv4Addr::UNSPECIFIED, INTROSPECTION_PORT), (Ipv4Addr::LOCALHOST, TASK_PORT)];
    sockets.into_iter().find(|socket| TcpListener::bind(socket).is_err()).map(|(_, port)| port)
}

/// Also recreates an enablement symlink whose unit has been moved aside.
async fn keep_enabled(enable: bool) -> Result<(), InstallError> {
    let link = Path::new(ENABLING_LINK);
    let dangles = link.is_symlink() && !link.exists();
    if dangles {
        remove_if_present(link)?;
    }
    if enable || dangles {
        systemctl(&["enable", AGENT]).await?;
    }
    Ok(())
}

async fn state(unit: &str) -> Result<State, CommandError> {
    let shown = show_one("ActiveState,Job", unit).await?;
    Ok(match (shown.is_down(), shown.has_job()) {
        (true, false) => State::Down,
        (true, true) => State::Queued,
        (false, _) => State::Up,
    })
}

/// False in the chroot of an image build, even one that shares its builder's `/run`.
fn systemd_is_running() -> bool {
    let identity = |path| std::fs::metadata(path).map(|root| (root.dev(), root.ino())).ok();
    let is_chroot = identity("/proc/1/root").is_some_and(|init| Some(init) != identity("/"));
    Path::new("/run/systemd/system").exists() && !is_chroot
}

async fn systemctl(arguments: &[&str]) -> Result<String, CommandError> {
    HostCommand::new("systemctl").args(arguments).deadline(SYSTEMCTL_TIMEOUT).run().await
}
