//! `x-ecsd.stop-delay` and `x-ecsd.pre-stop`.

use std::time::Duration;

use ecsd_lab::sim::Status;
use ecsd_lab::wait;
use jiff::{SignedDuration, Timestamp};

use super::*;

const STOP_DELAY: &str = "x-ecsd.stop-delay";
const PRE_STOP: &str = "x-ecsd.pre-stop";
/// How long a client goes on using a stopped task's address.
const STALE_FOR: Duration = Duration::from_secs(5);

fn run_until_signals_are_handled(host: &Host, task: &Task, containers: &[&str]) {
    host.ecs.run(task);
    containers.iter().for_each(|name| await_traps(host, task, name));
}

/// Stops a web server under a client with a stale address. Returns how many of its requests failed.
fn failures_during_stop(host: &Host, server: Container) -> usize {
    let task = Task::new("web").container(server.port(80, 0));
    let url = format!("http://127.0.0.1:{}/", host.ecs.run(&task)["app"].bindings[0]["hostPort"]);
    host.await_sh(&format!("curl -f {url}"));
    let (mut requests, mut failures) = (0, 0);
    host.ecs.send_stop(&task);
    wait::throughout(STALE_FOR, || {
        requests += 1;
        failures += usize::from(!host.try_get(&url).is_ok_and(|reply| reply.status == 200));
    });
    println!("{failures} of {requests} requests failed");
    assert_eq!(host.ecs.await_stopped(&task)["app"].exit_code, Some(0));
    failures
}

#[test]
fn a_client_with_a_stale_address_sees_errors_without_a_stop_delay_and_none_with_it() {
    let host = builder().start();
    let server = Container::web("app", &[80]);
    assert_ne!(failures_during_stop(&host, server.clone()), 0);
    assert_eq!(failures_during_stop(&host, server.label(STOP_DELAY, "10s")), 0);
    assert_eq!(series(&host, r#"ecsd_stop_delays_total{outcome="elapsed"}"#), 1.0);
}

#[test]
fn a_stop_delay_covers_unlabelled_containers_and_keeps_its_deadline_across_a_restart() {
    let host = builder().start();
    let task = Task::new("web")
        .container(Container::idle("app").label(STOP_DELAY, "12s"))
        .container(Container::idle("backend"))
        .container(Container::idle("worker").label(STOP_DELAY, "0"));
    run_until_signals_are_handled(&host, &task, &["app", "backend", "worker"]);
    let asked_at = Timestamp::now();
    host.ecs.send_stop(&task);
    let wait_for_app = |summary: &Value| summary["waiting_for"][0].to_string();
    let await_delay = || {
        wait_for_app(&await_summary(&host, &task, |it| {
            wait_for_app(it).contains("stop-delay ends at")
        }))
    };
    let delay = await_delay();
    wait::until("the worker to stop", || !is_running(&host, &task, "worker"));
    host.kill_agent();
    assert_eq!(await_delay(), delay);

    host.ecs.await_stopped(&task);
    let ran_on = |name| docker_time(&host, &task, name, "FinishedAt").duration_since(asked_at);
    let delay = SignedDuration::from_secs(12);
    assert!(ran_on("app") >= delay && ran_on("backend") >= delay && ran_on("worker") < delay);
}

#[test]
fn an_exit_a_spot_interruption_and_a_shutdown_cut_a_delay_short_and_other_stops_have_none() {
    let mut host = builder().setting("ECS_CONTAINER_STOP_TIMEOUT=3s").start();
    let delayed = |host: &Host| {
        let task = labelled(STOP_DELAY, "1h").container(Container::idle("backend"));
        run_until_signals_are_handled(host, &task, &["app", "backend"]);
        host.ecs.send_stop(&task);
        await_event(host, &task, "backend keeps running");
        task
    };
    let crashing =
        labelled(STOP_DELAY, "1h").container(Container::new("backend", "sleep 1; exit 3"));
    assert_eq!(host.ecs.run_to_end(&crashing)["backend"].exit_code, Some(3));

    // No signal was sent, so this is no expired stop timeout.
    let exiting = delayed(&host);
    wait::throughout(Duration::from_secs(3), || assert!(is_running(&host, &exiting, "app")));
    host.end_container(&exiting, "app", 137);
    assert_eq!(host.ecs.await_stopped(&exiting)["app"].reason, "");
    await_event(&host, &exiting, "backend had its stop delay cut short: container app has exited");

    let interrupted = delayed(&host);
    host.ecs.set_metadata(
        "spot/instance-action",
        r#"{"action": "stop", "time": "2090-01-01T00:02:00Z"}"#,
    );
    host.ecs.await_stopped(&interrupted);
    await_event(&host, &interrupted, "EC2 is interrupting this Spot instance");
    await_series(&host, r#"ecsd_stop_delays_total{outcome="cut-short"}"#, 4);
    host.ecs.fail("/latest/meta-data/spot/instance-action", Fault::not_found());

    let last = delayed(&host);
    host.await_sh("systemctl is-active ecs-shutdown");
    assert_eq!(host.ecs.view(&last).status, Status::Running);
    host.power_off();
    let view = host.ecs.view(&last);
    assert_eq!((view.status, view["app"].exit_code), (Status::Stopped, Some(0)));
}

#[test]
fn a_pre_stop_command_runs_once_after_the_delay_and_before_the_signal_also_across_a_restart() {
    let host = builder().start();
    let command = "echo began as $(id -u) with $NOTE >/proc/1/fd/1
        until [ -e /tmp/go ]; do sleep 0.1; done; echo ended >/proc/1/fd/1";
    let app = Container::idle_after("app", "trap 'echo signalled; exit 0' TERM")
        .variable("NOTE", "its variables")
        .set("stopTimeout", 120)
        .label(STOP_DELAY, "2s")
        .label(PRE_STOP, command);
    let task = Task::new("web").container(app);
    run_until_signals_are_handled(&host, &task, &["app"]);
    let asked_at = Timestamp::now();
    host.ecs.send_stop(&task);
    wait::until("the command to begin", || host.output(&task, "app").contains("began"));
    host.kill_agent();
    await_summary(&host, &task, |it| it["waiting_for"].to_string().contains("pre-stop has until"));
    host.exec(&task, "app", "touch /tmp/go");
    host.ecs.await_stopped(&task);

    assert_eq!(host.output(&task, "app"), "began as 0 with its variables\nended\nsignalled");
    let began = time(&await_event(&host, &task, "runs its pre-stop command")["at"]);
    assert!(began.duration_since(asked_at) >= SignedDuration::from_secs(2));
    await_event(&host, &task, "had a pre-stop command that succeeded");
}

#[test]
fn a_pre_stop_command_that_fails_or_hangs_is_recorded_and_the_container_stops_normally() {
    let host = builder().start();
    let with = |command, stop_timeout: u32| {
        let app = Container::idle("app").label(PRE_STOP, command).set("stopTimeout", stop_timeout);
        Task::new("web").container(app.config("User", "1000"))
    };
    // A stop that took the hour of its timeout would fail the wait for it.
    let cases = [
        (with("exit $(($(id -u) / 200))", 3600), "exited with code 5"),
        (
            with(r#"["sh", "-c", "exit $#", "sh", "one argument; true"]"#, 3600),
            "exited with code 1",
        ),
        (with(r#"["/no/such/program"]"#, 3600), "failed: "),
        (with("sleep 1000", 4), "did not finish within 4s"),
        (with("kill 1; sleep 1000", 3600), "ended with the container"),
    ];
    cases.iter().for_each(|(task, _)| run_until_signals_are_handled(&host, task, &["app"]));
    cases.iter().for_each(|(task, _)| drop(host.ecs.send_stop(task)));
    for (task, outcome) in &cases {
        let view = host.ecs.await_stopped(task);
        assert_eq!((view["app"].exit_code, &*view["app"].reason), (Some(0), ""), "{outcome}");
        await_event(&host, task, &format!("had a pre-stop command that {outcome}"));
    }
    for (outcome, count) in [("succeeded", 1), ("failed", 3), ("timed-out", 1)] {
        await_series(
            &host,
            &format!(r#"ecsd_pre_stop_commands_total{{outcome="{outcome}"}}"#),
            count,
        );
    }
}
