//! Task protection: a container asks the agent, which asks ECS under the task's own role.

use ecsd_lab::host::Reply;
use ecsd_lab::sim::{GET_PROTECTION, UPDATE_PROTECTION};
use ecsd_lab::{Fault, Host, Role, Task, wait};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::*;

const STATE: &str = "task-protection/v1/state";
const ENABLE: &str = r#"{"ProtectionEnabled": true}"#;

fn start_with_service_task() -> (Host, Task, Role) {
    let host = Host::builder().start();
    let role = Role::new("worker");
    let task = service_task("worker").role(&role).execution_role(&Role::new("execution"));
    host.ecs.run(&task);
    (host, task, role)
}

#[test]
fn a_task_protects_itself_under_its_own_role() {
    let (host, task, _) = start_with_service_task();
    protection_is_set_read_and_removed(&host, &task);
    a_malformed_request_does_not_reach_ecs(&host, &task);
}

#[test]
fn errors_throttling_and_timeouts_from_ecs_are_handled() {
    let (host, task, _) = start_with_service_task();
    errors_from_ecs_are_passed_on(&host, &task);
    a_throttled_call_is_retried_and_a_stalled_one_given_up(&host, &task);
}

#[test]
fn protection_needs_a_task_role_and_a_service() {
    let host = Host::builder().start();
    only_a_known_task_with_a_task_role_may_ask(&host);
    a_task_outside_a_service_is_told_so(&host);
}

#[test]
fn protection_calls_use_rotated_credentials() {
    let (host, task, role) = start_with_service_task();
    assert_eq!(put(&host, &task, ENABLE).status, 200);
    new_keys_are_used_also_after_a_restart(&host, &task, &role);
}

fn protection_is_set_read_and_removed(host: &Host, task: &Task) {
    let unprotected = json!({"protection": {"TaskArn": task.arn(), "ProtectionEnabled": false, "ExpirationDate": null}});
    assert_eq!(get(host, task).json(), unprotected);

    // Clients in the field spell the keys either way, as upstream's decoder lets them.
    for (body, minutes) in [
        (r#"{"ProtectionEnabled": true, "ExpiresInMinutes": 30}"#, 30),
        (r#"{"protectionEnabled": true, "expiresInMinutes": 2880}"#, 2880),
        (r#"{"ProtectionEnabled": true, "ExpiresInMinutes": null}"#, 120),
    ] {
        let earliest = Timestamp::now() + SignedDuration::from_mins(minutes);
        let reply = put(host, task, body);
        let latest = Timestamp::now() + SignedDuration::from_mins(minutes);
        assert_eq!(
            (reply.status, reply.content_type.as_str()),
            (200, "application/json"),
            "{body}"
        );
        let end = host.ecs.protected_until(task).expect("the task is protected");
        assert!((earliest..=latest).contains(&end), "{body}: {end}");

        let protection = &reply.json()["protection"];
        assert_fields(protection, json!({"TaskArn": task.arn(), "ProtectionEnabled": true}));
        let error = time(&protection["ExpirationDate"]).duration_since(end).abs();
        assert!(error <= SignedDuration::from_secs(1), "{protection} should end at {end}");
    }
    let url = format!("$ECS_AGENT_URI/{STATE}");
    assert_eq!(host.fetch(task, "app", &url)["protection"]["ProtectionEnabled"], true);

    assert_eq!(put(host, task, r#"{"ProtectionEnabled": false}"#).json(), unprotected);
    assert_eq!(host.ecs.protected_until(task), None);
}

fn a_malformed_request_does_not_reach_ecs(host: &Host, task: &Task) {
    let calls = host.ecs.received(UPDATE_PROTECTION).len();
    for body in [
        "",
        "enable",
        "{}",
        "[true, 5]",
        r#"{"ExpiresInMinutes": 5}"#,
        r#"{"ProtectionEnabled": "true"}"#,
        r#"{"ProtectionEnabled": true, "ExpiresInMinutes": 1.5}"#,
        r#"{"ProtectionEnabled": true, "Tasks": ["another"]}"#,
    ] {
        let reply = put(host, task, body);
        assert_eq!(reply.status, 400, "{body}: {reply:?}");
        assert_eq!(reply.json()["error"]["Code"], "InvalidParameterException", "{body}");
    }
    assert_eq!(host.ecs.received(UPDATE_PROTECTION).len(), calls);
}

fn errors_from_ecs_are_passed_on(host: &Host, task: &Task) {
    let assert_passed_on = |reply: Reply, status: u16, code: &str, message: &str| {
        let call = host.ecs.calls(UPDATE_PROTECTION).pop().expect("a call");
        let error = json!({"Arn": task.arn(), "Code": code, "Message": message});
        assert_eq!(reply.json(), json!({"requestID": call.request_id, "error": error}));
        assert_eq!(reply.status, status);
    };
    let too_long = put(host, task, r#"{"ProtectionEnabled": true, "ExpiresInMinutes": 2881}"#);
    let limits = "expiresInMinutes must be between 1 and 2880.";
    assert_passed_on(too_long, 400, "InvalidParameterException", limits);

    host.ecs.fail(UPDATE_PROTECTION, Fault::error(403, "AccessDeniedException", "Not this role."));
    assert_passed_on(put(host, task, ENABLE), 403, "AccessDeniedException", "Not this role.");
    host.ecs.recover(UPDATE_PROTECTION);
}

fn a_throttled_call_is_retried_and_a_stalled_one_given_up(host: &Host, task: &Task) {
    host.ecs.fail_times(UPDATE_PROTECTION, 1, Fault::Throttle);
    assert_eq!(put(host, task, ENABLE).status, 200);

    host.ecs.fail(GET_PROTECTION, Fault::Stall);
    let reply = request_once(host, task, "");
    assert_eq!(reply.status, 504);
    assert_fields(&reply.json()["error"], json!({"Arn": task.arn(), "Code": "RequestCanceled"}));
    host.ecs.recover(GET_PROTECTION);
}

/// The simulator would take a call under the execution role, or the instance's, as a violation.
fn only_a_known_task_with_a_task_role_may_ask(host: &Host) {
    let task = service_task("roleless").execution_role(&Role::new("execution"));
    host.ecs.run(&task);
    for reply in [get(host, &task), put(host, &task, ENABLE)] {
        assert_eq!(reply.status, 403);
        let expected = json!({"Arn": task.arn(), "Code": "AccessDeniedException"});
        assert_fields(&reply.json()["error"], expected);
    }

    let reply = host.get(&format!("{TASK_ENDPOINT}/api/nobody/{STATE}"));
    assert_eq!(reply.status, 404);
    let expected = json!({"Arn": null, "Code": "ResourceNotFoundException"});
    assert_fields(&reply.json()["error"], expected);
}

fn a_task_outside_a_service_is_told_so(host: &Host) {
    let task = Task::idle("standalone").role(&Role::new("standalone"));
    host.ecs.run(&task);
    let failure = json!({"Arn": task.arn(), "Detail": null, "Reason": "TASK_NOT_VALID"});
    for reply in [get(host, &task), put(host, &task, ENABLE)] {
        assert_eq!((reply.status, reply.json()), (200, json!({"failure": failure})));
    }
}

fn new_keys_are_used_also_after_a_restart(host: &Host, task: &Task, role: &Role) {
    let new = role.rotated();
    let await_new_keys = || {
        wait::until("the new keys to be served", || credentials_by_id(host, role) == served(&new));
    };
    let protection = || -> Value { get(host, task).json()["protection"].take() };
    host.ecs.refresh_credentials(task, &new);
    await_new_keys();
    host.ecs.expire_keys(role);
    assert_eq!(protection()["ProtectionEnabled"], true);

    host.restart_agent();
    await_new_keys();
    assert_eq!(protection()["ProtectionEnabled"], true);
}

fn service_task(family: &str) -> Task {
    Task::idle(family).set("serviceName", "queue")
}

fn get(host: &Host, task: &Task) -> Reply {
    request(host, task, "")
}

fn put(host: &Host, task: &Task, body: &str) -> Reply {
    request(host, task, &format!("-X PUT -H 'Content-Type: application/json' -d '{body}'"))
}

/// The agent gives ECS 4 s, which a busy machine may overrun.
fn request(host: &Host, task: &Task, options: &str) -> Reply {
    wait::value("an answer from ECS in time", || {
        Some(request_once(host, task, options)).filter(|reply| reply.status != 504)
    })
}

/// Asks from the container's network, at the address in its variable. Its own wget cannot PUT.
fn request_once(host: &Host, task: &Task, options: &str) -> Reply {
    let container = host.inspect(task, "app");
    let output = host.sh(&format!(
        "nsenter -t {} -n curl -sS -m 60 -w '\\n%{{http_code}} %{{content_type}}' {options} {}/{STATE}",
        container["State"]["Pid"],
        variable(&container, "ECS_AGENT_URI").expect("the agent's address"),
    ));
    let (body, trailer) = output.rsplit_once('\n').unwrap_or(("", &output));
    let (status, content_type) = trailer.split_once(' ').unwrap_or((trailer, ""));
    let status = status.parse().expect("a status");
    Reply { status, content_type: content_type.into(), body: body.into() }
}
