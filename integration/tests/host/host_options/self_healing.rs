//! `ECSD_SELF_HEALING`.

use std::time::Duration;

use ecsd_lab::sim::{
    ACS_CONNECT, DESCRIBE_INSTANCE, IMDS, INSTANCE_ID, SET_INSTANCE_HEALTH, UPDATE_STATE,
};
use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::degraded_host::Fault;
use crate::degraded_host::disk::{freeze, move_to_own_disk};

const CONDITION: &str = "self-healing";
/// Several times as long as a fault would take to be seen and acted on.
const LONG_ENOUGH: Duration = Duration::from_secs(25);

pub const QUICKLY: &str = "ECSD_SELF_HEALING_AFTER=2s\nECSD_SELF_HEALING_JITTER=1s";

fn start(mode: &str) -> Host {
    let mode = format!("ECSD_SELF_HEALING={mode}");
    builder(&[&mode, QUICKLY, "ECSD_INSTANCE_STATUS_INTERVAL=5s"]).start()
}

fn schedule_maintenance(host: &Host, minutes_ahead: i64, state: &str) {
    let at = Timestamp::now() + SignedDuration::from_mins(minutes_ahead);
    let event = json!({
        "NotBefore": at.strftime("%-d %b %Y %T GMT").to_string(), "Code": "system-reboot",
        "Description": "scheduled reboot", "EventId": "instance-event-0d59937288b749b32", "State": state,
    });
    host.ecs.set_metadata("events/maintenance/scheduled", &json!([event]).to_string());
}

/// Every status that the agent has asked ECS for.
fn requested_statuses(host: &Host) -> Vec<String> {
    host.ecs.received(UPDATE_STATE).iter().map(|it| text(&it["status"]).into()).collect()
}

fn await_drain(host: &Host, reason: &str) {
    await_condition(host, CONDITION, &format!("has drained this instance: {reason}"));
    assert!(host.ecs.is_draining());
}

#[test]
fn a_hung_docker_drains_the_instance_and_its_recovery_undoes_that_also_across_a_restart() {
    let host = start("drain");
    let hung = Fault::stall(&host, "docker");
    await_drain(&host, "docker-unresponsive since");
    assert_eq!(series(&host, r#"ecsd_self_healing_actions_total{action="drain"}"#), 1.0);
    // The new agent cannot finish its start.
    host.sh("systemctl kill --kill-who=main --signal=KILL ecs");
    await_condition(&host, "docker-unreachable", "since the agent started");
    await_drain(&host, "docker-unresponsive since");

    drop(hung);
    await_no_condition(&host, CONDITION);
    assert_eq!(requested_statuses(&host), ["DRAINING", "ACTIVE"]);
    assert!(!host.ecs.is_draining() && host.ecs.received(SET_INSTANCE_HEALTH).is_empty());
}

#[test]
fn a_failed_disk_drains_the_instance_and_then_auto_scaling_is_told() {
    let host = start("replace");
    move_to_own_disk(&host, 100, &["/var/lib/ecs"]);
    host.restart_agent();
    host.ecs.run(&Task::idle("standalone"));
    host.ecs.fail(SET_INSTANCE_HEALTH, ecsd_lab::Fault::Deny);
    let frozen = freeze(&host);
    await_condition(&host, CONDITION, "unhealthy in Auto Scaling: AccessDenied");
    assert!(host.ecs.is_draining());

    host.ecs.recover(SET_INSTANCE_HEALTH);
    await_condition(
        &host,
        CONDITION,
        "has told Auto Scaling that this instance is unhealthy: state-disk",
    );
    let call = host.ecs.await_received(SET_INSTANCE_HEALTH, 2);
    assert_fields(&call, json!({"InstanceId": INSTANCE_ID, "HealthStatus": "Unhealthy"}));
    drop(frozen);
    host.await_sh("ecsd status");
    wait::throughout(LONG_ENOUGH, || assert!(host.ecs.is_draining()));
    set_instance_status(&host, "ACTIVE");
    await_no_condition(&host, CONDITION);
    assert_eq!(requested_statuses(&host), ["DRAINING"]);
}

#[test]
fn no_outage_of_ecs_a_registry_or_the_network_takes_the_instance_out_of_service() {
    let host = start("replace");
    let unpullable = Task::new("web").container(Container::idle("app").image("localhost:1/web:1"));
    host.ecs.run(&Task::idle("running"));
    host.ecs.run_to_end(&unpullable);
    let assert_is_idle = || {
        assert_eq!(series(&host, r#"ecsd_condition{condition="self-healing"}"#), 0.0);
        assert_eq!(series(&host, "ecsd_healthy"), 0.0);
    };
    // The API still works, so a drain would succeed.
    host.ecs.fail(ACS_CONNECT, ecsd_lab::Fault::server_error());
    host.ecs.fail(IMDS, ecsd_lab::Fault::server_error());
    host.ecs.cut();
    await_series(&host, r#"ecsd_condition{condition="acs-disconnected"}"#, 1);
    wait::throughout(LONG_ENOUGH / 2, assert_is_idle);

    let rule = "OUTPUT -p tcp -m multiport --dports 443,8169 -j DROP";
    let cut_off = Fault::new(&host, &format!("iptables -I {rule}"), &format!("iptables -D {rule}"));
    host.sh("systemctl restart ecs");
    wait::throughout(LONG_ENOUGH, assert_is_idle);
    [ACS_CONNECT, IMDS].into_iter().for_each(|request| host.ecs.recover(request));
    drop(cut_off);
    host.await_sh("ecsd status");
    assert!(
        requested_statuses(&host).is_empty() && host.ecs.received(SET_INSTANCE_HEALTH).is_empty()
    );
}

#[test]
fn the_instance_is_drained_ahead_of_maintenance_and_returns_after_the_reboot() {
    let mut host = start("replace");
    schedule_maintenance(&host, 90, "active");
    await_condition(&host, CONDITION, "will drain this instance at");
    assert!(!host.ecs.is_draining());
    schedule_maintenance(&host, 50, "active");
    await_drain(&host, "EC2 has scheduled system-reboot");

    host.await_sh("grep drained /var/lib/ecs/data/self-healing.json");
    host.power_cycle();
    await_drain(&host, "EC2 has scheduled system-reboot");
    schedule_maintenance(&host, 50, "completed");
    await_no_condition(&host, CONDITION);
    assert_eq!(requested_statuses(&host), ["DRAINING", "ACTIVE"]);
    assert!(host.ecs.received(SET_INSTANCE_HEALTH).is_empty());
}

#[test]
fn a_drain_that_is_or_may_be_somebody_elses_is_never_undone() {
    let host = start("drain");
    let await_stage = |stage: &str| host.await_sh(&format!("grep {stage} /run/ecsd/self-healing"));
    let assert_stays_drained = || {
        schedule_maintenance(&host, 50, "canceled");
        await_no_condition(&host, CONDITION);
        await_stage("watching");
        assert!(host.ecs.is_draining());
        set_instance_status(&host, "ACTIVE");
        await_no_condition(&host, "draining");
    };

    set_instance_status(&host, "DRAINING");
    schedule_maintenance(&host, 50, "active");
    await_condition(&host, CONDITION, "since somebody else has");
    assert_stays_drained();

    schedule_maintenance(&host, 50, "active");
    await_drain(&host, "EC2");
    host.sh("ecsd drain --no-wait");
    assert_stays_drained();

    schedule_maintenance(&host, 50, "active");
    await_drain(&host, "EC2");
    host.ecs.set_metadata("autoscaling/target-lifecycle-state", "Terminated");
    assert_stays_drained();
    host.ecs.set_metadata("autoscaling/target-lifecycle-state", "InService");

    host.ecs.fail(DESCRIBE_INSTANCE, ecsd_lab::Fault::Deny);
    schedule_maintenance(&host, 50, "active");
    await_condition(&host, CONDITION, "It will not undo that");
    schedule_maintenance(&host, 50, "canceled");
    await_no_condition(&host, CONDITION);
    assert_eq!(requested_statuses(&host), ["DRAINING"; 4]);
}

#[test]
fn a_drain_whose_reply_was_lost_with_the_agent_is_still_undone() {
    let host = start("drain");
    host.ecs.fail(UPDATE_STATE, ecsd_lab::Fault::Stall);
    schedule_maintenance(&host, 50, "active");
    host.ecs.await_received(UPDATE_STATE, 1);
    host.sh("systemctl stop ecs");
    host.ecs.recover(UPDATE_STATE);
    set_instance_status(&host, "DRAINING");
    host.restart_agent();
    await_drain(&host, "EC2");
    schedule_maintenance(&host, 50, "canceled");
    wait::until("the drain to be undone", || !host.ecs.is_draining());
}

#[test]
fn in_report_mode_nothing_is_changed() {
    let host = start("report");
    assert_says(&host, "ecsd status", 0, &["Self-healing: report"]);
    host.sh("systemctl stop docker docker.socket");
    await_condition(
        &host,
        CONDITION,
        "would have drained this instance, but only reports: docker-",
    );
    host.await_journal(&["Self-healing would have drained this instance"]);
    assert_eq!(series(&host, r#"ecsd_self_healing_actions_total{action="report"}"#), 1.0);
    host.sh("systemctl start docker");
    await_no_condition(&host, CONDITION);
    assert!(requested_statuses(&host).is_empty());
}
