//! The invariants. Each is checked against the world's true state, never the agent's view of it.

use std::time::Duration;

use super::containers::{Container, Existence, Slot};
use super::feature::Resources;
use super::scenario::{CPU_UNITS, Poison, SimTask};
use super::world::{Coverage, World};
use crate::domain::task::{
    Condition, ContainerPhase, ContainerReport, ContainerSpec, Report, ReportedStatus,
};
use crate::health::CrashAction;

/// Longer than all the agent's own waits together.
const MAX_SIM_TIME: Duration = Duration::from_hours(3);
/// Longer than any call stays in flight.
const SETTLE_TIME: Duration = Duration::from_secs(20);
/// The agent waits this long for a save before it continues without it.
pub const SAVE_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the fault injection phase plus any stop after it.
const MAX_STOP_TIME: Duration = Duration::from_mins(8);
const MAX_CRASHES: u32 = 6;
/// For a container whose dependency failed.
const NEVER_RAN: i32 = 143;

macro_rules! require {
    ($world:expr, $holds:expr, $($violation:tt)+) => {{
        let holds = $holds;
        $world.require(holds, format_args!($($violation)+));
    }};
}

pub fn on_create(world: &mut World, slot: Slot) {
    let container = &world[slot];
    let may_be_replaced = container.has_wrong_image() || world.tasks[slot.task].has_lost_changes;
    let is_replacement =
        container.existence == Existence::Removed && container.starts == 0 && may_be_replaced;
    require!(
        world,
        container.existence == Existence::NotYet || is_replacement,
        "{slot} is created twice"
    );
    require!(
        world,
        may_be_created(world, slot),
        "{slot} is created before its dependencies are met"
    );
}

pub fn on_start(world: &mut World, slot: Slot) {
    let task = &world.tasks[slot.task];
    let (is_prepared, is_over) =
        (task.resources.cgroup, task.ecs.has_stopped() && !task.has_lost_changes);
    let reported = task.ecs.digests.get(&task.spec.containers[slot.index].name);
    let matches_report =
        task.has_lost_changes || reported.is_none_or(|digest| *digest == world[slot].image);
    require!(
        world,
        matches_report && !world[slot].has_wrong_image(),
        "{slot} runs the wrong image"
    );
    require!(world, is_prepared, "{slot} starts unprepared");
    require!(world, !is_over, "{slot} starts after its task was reported stopped");
    require!(world, world.disk.has(&world.tasks[slot.task].spec.arn), "{slot} starts unsaved");
    require!(world, !world[slot].has_unrecorded_run, "{slot} is started twice, once unrecorded");
    if world[slot].starts == 0 {
        require!(
            world,
            dependencies_are_met(world, slot),
            "{slot} starts before its dependencies are met"
        );
    } else {
        require!(world, is_due_a_restart(&world[slot]), "{slot} is started twice");
        world.count(Coverage::ContainerRestarted);
    }

    let port_user = world[slot].host_ports.iter().find_map(|&port| world.user_of(port));
    require!(world, port_user.is_none(), "{slot} starts on a port that is in use");
    let is_active = |&(index, task): &(usize, &SimTask)| {
        index == slot.task || task.containers.iter().any(Container::is_running)
    };
    let active = world.tasks.iter().enumerate().filter(is_active);
    let vcpus: f64 = active.filter_map(|(_, task)| task.spec.vcpus).sum();
    require!(world, vcpus * 1024.0 <= CPU_UNITS as f64, "{slot} starts on a host that is full");
}

pub fn on_stop(world: &mut World, slot: Slot) {
    let task = &world.tasks[slot.task];
    let name = &task.spec.containers[slot.index].name;
    let is_needed = task.spec.containers.iter().zip(&task.containers).any(|(spec, other)| {
        other.is_running() && spec.dependencies.iter().any(|on| on.container == *name)
    });
    let carries_a_mount = task.resources.mount && task.spec.holds_a_network(slot.index);
    let has_reason = task.may_stop || task.ecs.wants_stop;
    require!(world, has_reason, "{slot} is stopped for no reason");
    if !world[slot].has_failed && !is_abandoned(world, slot.task) {
        require!(world, !is_needed, "{slot} is stopped before one that depends on it");
        require!(world, !carries_a_mount, "{slot} loses its network before the unmount");
    }
}

pub fn on_remove(world: &mut World, slot: Slot) {
    require!(world, !world[slot].is_running(), "{slot} is removed while it runs");
    if world[slot].has_wrong_image() && world[slot].starts == 0 {
        return world.count(Coverage::WrongImageReplaced);
    }
    let may_go = world.tasks[slot.task].ecs.has_stopped() || is_abandoned(world, slot.task);
    require!(world, may_go, "{slot} is removed before the stop is reported to ECS");
    if !world.disk.has(&world.tasks[slot.task].spec.arn) {
        world.count(Coverage::OrphanRemoved);
    }
}

pub fn on_stop_hooks(world: &mut World, task: usize) {
    let SimTask { spec, containers, .. } = &world.tasks[task];
    let is_in_use = spec.known_to_ecs().any(|index| containers[index].is_running());
    require!(world, !is_in_use, "t{task} has its stop hooks called while it runs");
}

pub fn on_save(world: &mut World, task: usize) {
    // Reading the disk is slow, so check only before `prepare`, which is when a task gets its capacity.
    if !world.tasks[task].resources.cgroup {
        let fits = world.disk.vcpus_held() * 1024.0 <= CPU_UNITS as f64;
        require!(world, fits, "t{task} is saved with capacity that another task still holds");
    }
}

pub fn on_acknowledgement(world: &mut World, task: usize, asked_for_stop: bool) {
    let SimTask { spec, ecs, .. } = &world.tasks[task];
    let is_saved = if asked_for_stop {
        world.disk.has_stop_request(&spec.arn)
    } else {
        world.disk.has(&spec.arn)
    };
    let is_safe = is_saved || ecs.has_stopped();
    require!(world, is_safe, "a payload for t{task} is acknowledged before it is on disk");
}

pub fn on_container_report(world: &mut World, task: usize, report: &ContainerReport) {
    let SimTask { spec, ecs, .. } = &world.tasks[task];
    let slot = Slot { task, index: spec.index_of(&report.name).expect("one of its containers") };
    let (before, now) = (ecs.containers.get(&report.name).copied(), report.status);
    require!(world, before < Some(now), "{slot} goes from {before:?} to {now:?}");

    if let Some(digest) = &report.image_digest {
        let is_true = world[slot].starts == 0 || world[slot].image == *digest;
        require!(world, is_true, "{slot} is wrongly reported to run {digest}");
        world.tasks[task].ecs.digests.insert(report.name.clone(), digest.clone());
    }
    let (actual, reported) = (world[slot].exit_code(), report.exit_code);
    match now {
        ReportedStatus::Pending => {}
        ReportedStatus::Running => {
            require!(world, world[slot].starts > 0, "{slot} is reported running, but never ran");
        }
        ReportedStatus::Stopped if world[slot].starts == 0 => {
            require!(
                world,
                reported.is_none_or(|it| it == NEVER_RAN),
                "{slot} never ran, but is reported with exit code {reported:?}"
            );
        }
        // Its last exit may have gone unseen.
        ReportedStatus::Stopped if world[slot].existence == Existence::Vanished => {}
        ReportedStatus::Stopped => {
            require!(world, actual.is_some(), "{slot} is reported stopped, but runs");
            require!(world, reported == actual, "{slot} exited with {actual:?}, not {reported:?}");
            world.count(Coverage::ExitCodeReported);
        }
    }
}

pub fn on_task_report(world: &mut World, task: usize, report: &Report) {
    let (before, now) = (world.tasks[task].ecs.status, report.status);
    require!(world, before <= Some(now), "t{task} goes from {before:?} to {now:?}");
    if now != ReportedStatus::Stopped {
        return;
    }
    let SimTask { spec, containers, ecs, resources, may_stop, poison, .. } = &world.tasks[task];
    let is_running = containers.iter().any(Container::is_running);
    let is_reported = |index: usize| {
        ecs.containers.get(&spec.containers[index].name) == Some(&ReportedStatus::Stopped)
    };
    let is_fully_reported = spec.known_to_ecs().all(is_reported) || ecs.refuses_progress;
    let (has_reason, has_mount) = (*may_stop || ecs.wants_stop, resources.mount);
    let (was_never_read, is_poisoned) = (*poison == Some(Poison::Accept), poison.is_some());

    require!(world, !is_running, "t{task} is reported stopped, but runs");
    require!(world, has_reason, "t{task} has stopped for no reason");
    if is_abandoned(world, task) {
        world.count(Coverage::Abandoned);
    } else if !was_never_read {
        require!(world, is_fully_reported, "t{task} stops with a container unreported");
        require!(world, !has_mount, "t{task} is reported stopped, but has a mount");
    }
    if report.reason.as_deref() == Some(CrashAction::REASON) {
        require!(world, is_poisoned, "t{task} is held responsible for another's crashes");
        world.count(Coverage::FailedForCrashes);
    }
}

/// Neither a stop nor the report of an exit may wait for the disk.
pub fn before_the_disk_recovers(world: &mut World) {
    let (now, timestamp) = (world.now, world.timestamp());
    for task in 0..world.tasks.len() {
        let SimTask { spec, containers, ecs, .. } = &world.tasks[task];
        let has_long_exited = |(spec, container): (&ContainerSpec, &Container)| {
            let is_old = |at| at + MAX_STOP_TIME < timestamp;
            spec.essential
                && !is_due_a_restart(container)
                && matches!(container.phase, ContainerPhase::Exited { finished_at, .. } if is_old(finished_at))
        };
        let is_overdue = (ecs.wants_stop && ecs.stop_asked_at + MAX_STOP_TIME < now)
            || spec.containers.iter().zip(containers).any(has_long_exited);
        let is_done = ecs.has_stopped() || ecs.refuses_progress;
        require!(world, !is_overdue || is_done, "the stop of t{task} waits for the disk");
    }
    if let Some(process) = &world.agent.process {
        let is_impaired =
            process.conditions.subscribe().has(crate::health::Condition::StateNotSaved);
        let is_long_unsaved = world.disk.unsaved_since.is_some_and(|at| at + MAX_STOP_TIME < now);
        require!(world, is_impaired || !is_long_unsaved, "a host that cannot save is not impaired");
    }
}

pub fn on_abort(world: &mut World, suspect: &str) {
    let is_poisoned = |task: &SimTask| task.poison.is_some() && task.spec.arn.id() == suspect;
    require!(world, world.tasks.iter().any(is_poisoned), "a crash is attributed to {suspect:?}");
    let crash_counts = world.agent.crash_counts[suspect];
    require!(
        world,
        crash_counts <= MAX_CRASHES,
        "{suspect} has crashed the agent {crash_counts} times"
    );
}

/// Requires that eventually nothing is left behind.
pub fn expect_clean_end(world: &mut World) {
    check_clean_end(world, false);
}

fn check_clean_end(world: &mut World, was_clear: bool) {
    let left = leftover(world);
    if let Some(left) = left.as_ref().filter(|_| world.now > MAX_SIM_TIME) {
        world.require(false, format_args!("in the end, {left}"));
    }
    world.has_ended_cleanly = was_clear && left.is_none();
    world.after(SETTLE_TIME, move |world| check_clean_end(world, left.is_none()));
}

fn leftover(world: &World) -> Option<String> {
    for (task, SimTask { ecs, resources, containers, .. }) in world.tasks.iter().enumerate() {
        let has_credentials =
            |role| world.agent.credential_store.get(&format!("t{task}-{role}")).is_some();
        let faults = [
            (!ecs.has_stopped(), "is not reported stopped"),
            (containers.iter().any(|it| it.existence == Existence::Present), "has a container"),
            (*resources != Resources::default() && !is_abandoned(world, task), "is not released"),
            (["task", "execution"].into_iter().any(has_credentials), "has credentials"),
        ];
        if let Some((_, fault)) = faults.iter().find(|(applies, _)| *applies) {
            return Some(format!("t{task} {fault}"));
        }
    }
    let Some(process) = &world.agent.process else {
        return Some("the agent is down".into());
    };
    let faults = [
        (!world.disk.is_empty(), "the disk has records"),
        (world.disk.fault.is_some(), "the disk has not recovered"),
        (
            !process.conditions.subscribe().current().impairments().is_empty(),
            "the host is impaired",
        ),
        (process.registry.all_tasks().next().is_some(), "the registry has a task"),
        (*process.unreported_changes.borrow() != 0, "the outbox counts a report"),
        (
            process.available_resources.borrow().is_none_or(|it| it.cpu_units.free < CPU_UNITS),
            "capacity is still reserved",
        ),
    ];
    faults.iter().find(|(applies, _)| *applies).map(|(_, fault)| fault.to_string())
}

pub fn dependencies_are_met(world: &World, slot: Slot) -> bool {
    let dependencies = &world.tasks[slot.task].spec.containers[slot.index].dependencies;
    dependencies.iter().all(|on| is_met(world, slot.task, &on.container, on.condition))
}

/// A pause container only has to exist, unless a volume is mounted through its network.
fn may_be_created(world: &World, slot: Slot) -> bool {
    let spec = &world.tasks[slot.task].spec;
    spec.containers[slot.index].dependencies.iter().all(|on| {
        let other = spec.index_of(&on.container).expect("one of its containers");
        let needs_only_id =
            spec.containers[other].kind.is_internal() && !spec.has_mounts_by_the_agent();
        let condition = if needs_only_id { Condition::Create } else { on.condition };
        is_met(world, slot.task, &on.container, condition)
    })
}

fn is_met(world: &World, task: usize, container: &str, condition: Condition) -> bool {
    let SimTask { spec, containers, .. } = &world.tasks[task];
    let other = &containers[spec.index_of(container).expect("one of its containers")];
    match condition {
        Condition::Create => other.existence != Existence::NotYet,
        Condition::Start => other.starts > 0,
        Condition::Complete => other.exit_code().is_some(),
        Condition::Success => other.exit_code() == Some(0),
        Condition::Healthy => other.has_been_healthy,
        Condition::Provisioned => other.has_network,
    }
}

fn is_due_a_restart(container: &Container) -> bool {
    let ContainerPhase::Exited { started_at, finished_at, code, .. } = container.phase else {
        return false;
    };
    let ran_for = finished_at.duration_since(started_at);
    container.script.has_restart_policy && code != 0 && ran_for.as_secs() >= 1
}

pub fn is_abandoned(world: &World, task: usize) -> bool {
    world.agent.crash_counts.get(world.tasks[task].spec.arn.id()) == Some(&MAX_CRASHES)
}
