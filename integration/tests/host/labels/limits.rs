//! `x-ecsd.max-runtime` and `x-ecsd.disk-limit`.

use jiff::SignedDuration;
use serde_json::json;

use super::*;

const MAX_RUNTIME: &str = "x-ecsd.max-runtime";
const DISK_LIMIT: &str = "x-ecsd.disk-limit";

#[test]
fn a_task_stops_at_its_max_runtime_which_a_restart_or_a_lost_state_file_does_not_move() {
    let host = builder().start();
    let (limited, recovered) = (labelled(MAX_RUNTIME, "10s"), labelled(MAX_RUNTIME, "1h"));
    // The label outlives its container, and the limit ends a task that never becomes RUNNING.
    let hanging = Task::new("hanging")
        .container(Container::new("first", "true").optional().label(MAX_RUNTIME, "8s"))
        .container(Container::idle("init").optional().after("first", "SUCCESS"))
        .container(Container::idle("app").after("init", "SUCCESS"));
    host.ecs.send_all(&[&limited, &recovered, &hanging]);
    host.ecs.await_running(&recovered);
    let deadline = || await_label_status(&host, &recovered, MAX_RUNTIME, "the task stops at");
    let first_deadline = deadline();
    host.kill_agent();
    assert_eq!(deadline(), first_deadline);

    let reason =
        |limit| format!("MaxRuntimeError: the task has run for its {MAX_RUNTIME} of {limit}");
    assert_eq!(host.ecs.await_stopped(&limited).reason, reason("10s"));
    assert_eq!(host.ecs.await_stopped(&hanging).reason, reason("8s"));
    let at = |field| docker_time(&host, &limited, "app", field);
    assert!(at("FinishedAt").duration_since(at("StartedAt")) >= SignedDuration::from_secs(10));
    await_summary(&host, &limited, |summary| summary["stop_code"] == "max-runtime");

    host.sh("systemctl stop ecs; rm -r /run/ecsd/tasks; echo damaged >/var/lib/ecs/data/agent.db");
    host.restart_agent();
    await_event(&host, &recovered, "Recovered from its containers' labels");
    assert_eq!(deadline(), first_deadline);
}

#[test]
fn layers_own_volumes_and_logs_count_towards_the_disk_limit_and_nothing_else_does() {
    let host = builder().start();
    host.sh("mkdir /var/lib/docker/data; head -c 8M /dev/zero >/var/lib/docker/data/a");
    let bind = json!({"type": "none", "o": "bind", "device": "/var/lib/docker/data"});
    let fill = |path| format!("head -c 8388608 /dev/zero >{path}");
    let others = format!("{}; {}; truncate -s 1G /sparse", fill("/shared/a"), fill("/host/a"));
    let app = Container::idle_after("app", &format!("{others}; {}; touch /filled", fill("/a")))
        .mount("own", "/own")
        .mount("shared", "/shared")
        .mount("host", "/host")
        .mount("bound", "/bound")
        .config("Volumes", json!({"/anonymous": {}}))
        .set("memory", 128)
        .label(DISK_LIMIT, "30MiB");
    let task = Task::new("writer")
        .host_volume("own", None)
        .host_volume("host", Some("/srv"))
        .docker_volume("shared", json!({"scope": "shared", "autoprovision": true}))
        .docker_volume("bound", json!({"scope": "task", "driver": "local", "driverOpts": bind}))
        .container(app)
        .container(Container::idle("sidecar"));
    host.ecs.run(&task);
    host.exec(
        &task,
        "app",
        &format!("until [ -e /filled ]; do sleep 0.1; done; {}", fill("/own/a")),
    );
    await_label_status(&host, &task, DISK_LIMIT, "writable layers 8.0MiB, volumes 8.0MiB");
    let gauge = format!(r#"ecsd_task_disk_bytes{{task_id="{}"}}"#, task.id());
    assert_eq!(series(&host, &gauge) as u64 >> 20, 16);

    host.kill_agent();
    host.exec(&task, "app", &fill("/anonymous/a"));
    await_label_status(&host, &task, DISK_LIMIT, "volumes 16.0MiB");
    host.exec(&task, "sidecar", "yes $(printf %01000d 0) | head -c 6500000 >/proc/1/fd/1");
    let reason = host.ecs.await_stopped(&task).reason;
    assert_starts_with(
        &reason,
        "DiskLimitError: the task is over its x-ecsd.disk-limit of 30.0MiB, and uses 30.",
    );
    assert_contains(&reason, "volumes 16.0MiB, logs 6.");
    await_series(&host, r#"ecsd_task_stops_total{cause="disk-limit"}"#, 1);
    ecsd_lab::wait::until("the task's series to go", || {
        !host.get(crate::telemetry::prometheus::URL).body.contains(&gauge)
    });
}
