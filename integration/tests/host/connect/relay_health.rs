//! A relay that runs but does not work is replaced, and no task starts on it.

use std::time::Duration;

use ecsd_lab::host::REGISTRY;
use ecsd_lab::sim::Status;
use ecsd_lab::{Container, wait};
use serde_json::json;

use super::relay;
use super::service::{SIDECAR, Service, run_service};
use super::stand_ins::{self, LOGS, SOCKETS};
use crate::commands::await_json;
use crate::support::*;

/// How long a task waits for a healthy relay.
const RELAY_TIMEOUT: Duration = Duration::from_secs(60);
/// After this, and two more checks, an unhealthy relay has been replaced.
const MAX_UNHEALTHY_TIME: Duration = Duration::from_secs(15 + 2 * 3);

#[test]
fn a_task_starts_only_on_a_healthy_relay_and_otherwise_fails_by_its_name() {
    let host = stand_ins::host().start();
    let first = run_service(&host, "first");
    let relay_process = relay::await_serving(&host);
    await_json(&host, "status", |status| status["relay"] == json!({"restarts": 0, "fault": null}));

    // Its sockets work all along, so a sidecar that was started would turn healthy.
    relay::set_startup_fault(&host, Some("sicken"));
    stand_ins::send_command(&host, "relay", "sicken");
    relay::await_health(&host, "unhealthy");
    await_json(&host, "status", |status| status["relay"]["fault"].is_string());
    let (doomed, withdrawn) = (Service::bridge("doomed"), Service::bridge("withdrawn"));
    for service in [&doomed, &withdrawn] {
        service.publish(&host);
        host.ecs.send(&service.task());
    }

    // The wait holds up neither other tasks nor a stop.
    prove_agent_works(&host);
    host.ecs.stop(&withdrawn.task());
    assert_eq!(host.ecs.view(&doomed.task()).status, Status::Pending);

    relay::await_successor(&host, &relay_process);
    let view = wait::slow_value(RELAY_TIMEOUT, "the task to give up on the relay", || {
        Some(host.ecs.view(&doomed.task())).filter(|view| view.status != Status::Pending)
    });
    assert_eq!(view.status, Status::Stopped);
    assert_contains(&view.reason, "Service Connect relay");
    assert_eq!(view[SIDECAR].runtime_id, None, "the sidecar was created");
    let running =
        format!("docker ps -q -f label=com.amazonaws.ecs.task-arn={}", doomed.task().arn());
    assert_eq!(host.sh(&running), "");
    assert_eq!(host.ecs.view(&first.task()).status, Status::Running);

    // A task that is waiting goes ahead once there is a healthy relay.
    let patient = Service::bridge("patient");
    patient.publish(&host);
    host.ecs.await_reply("AckRequest", &host.ecs.send(&patient.task()));
    let sick = relay::await_serving(&host);
    relay::set_startup_fault(&host, None);
    // It may just have been replaced, and the new relay must not get the fault.
    host.sh(&format!("docker kill {} || true", sick.id));
    host.ecs.await_running(&patient.task());
    let healthy = relay::await_successor(&host, &sick);
    assert!(docker_time(&host, &patient.task(), SIDECAR, "StartedAt") > healthy.started);
    patient.assert_reaches(&host, &first);
}

#[test]
fn a_relay_that_has_lost_its_socket_is_replaced_under_the_same_directory() {
    let host = stand_ins::host().start();
    let old = run_service(&host, "old");
    let (relay_process, directory) =
        (relay::await_serving(&host), relay::directory_identity(&host));

    assert!(host.try_sh(&format!("rm -rf {SOCKETS}/relay")).is_err(), "the directory went");
    host.sh(&format!("test ! -e {SOCKETS}/relay/envoy_xds.sock"));
    // Docker has yet to notice, so the agent must see for itself that this relay is of no use.
    let new = run_service(&host, "new");
    let relay_process = relay::await_successor(&host, &relay_process);
    assert!(docker_time(&host, &new.task(), SIDECAR, "StartedAt") > relay_process.started);
    assert_eq!(relay::directory_identity(&host), directory);
    old.assert_reaches(&host, &new);
    new.assert_reaches(&host, &old);

    // Here the health check goes on passing, and there is no agent to help.
    host.sh("systemctl stop ecs");
    stand_ins::send_command(&host, "relay", "refuse-xds");
    relay::await_successor(&host, &relay_process);
    old.assert_reaches(&host, &new);
    relay::assert_only_one(&host);
}

#[test]
fn a_relay_that_serves_is_used_whatever_dockers_health_check_says() {
    let host = stand_ins::host().start();
    host.sh(&format!("mkdir -p {LOGS}/relay"));
    relay::set_startup_fault(&host, Some("check-slowly"));
    let first = run_service(&host, "first");
    let relay_process = relay::await_serving(&host);
    relay::await_health(&host, "unhealthy");

    stand_ins::send_command(&host, "relay", "withhold-status");
    run_service(&host, "second").assert_reaches(&host, &first);
    wait::throughout(MAX_UNHEALTHY_TIME, || {
        assert_eq!(relay::current_process(&host).as_ref(), Some(&relay_process))
    });

    // The kernel still accepts connections for a relay that is frozen.
    host.sh(&format!("kill -STOP {}", relay::inspect(&host).unwrap()["State"]["Pid"]));
    relay::await_successor(&host, &relay_process);
}

#[test]
fn a_task_waits_for_d_bus_to_start_the_relay_and_pulls_meanwhile() {
    let host = stand_ins::host().setting("ECS_PULL_DEPENDENT_CONTAINERS_UPFRONT=true").start();
    host.start_registry();
    let (mut service, image) = (Service::bridge("patient"), format!("{REGISTRY}/app"));
    host.publish_image(&image, "1");
    service.containers = vec![Container::web("app", &[80]).image(&image)];
    service.publish(&host);
    let bus = host.property("dbus", "MainPID");

    host.sh(&format!("kill -STOP {bus}"));
    host.ecs.send(&service.task());
    // With the systemd driver, the task's slice needs D-Bus too, and the host holds new tasks back.
    if host.sh("docker info -f '{{.CgroupDriver}}'") == "cgroupfs" {
        host.await_sh(&format!("docker image inspect {image}"));
    }
    wait::throughout(RELAY_TIMEOUT + Duration::from_secs(5), || {
        assert_eq!(host.ecs.view(&service.task()).status, Status::Pending);
    });
    host.sh(&format!("kill -CONT {bus}"));
    host.ecs.await_running(&service.task());
}
