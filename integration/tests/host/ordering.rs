//! `dependsOn`: the order in which a task's containers start and stop.

use ecsd_lab::sim::Status;
use ecsd_lab::{Container, Host, Task};

use crate::commands::await_json;
use crate::support::*;

#[test]
fn each_condition_holds_a_container_back_until_it_is_met() {
    let host = Host::builder().start();
    let task = Task::new("ordered")
        .container(Container::idle("on-healthy").after("checked", "HEALTHY"))
        .container(Container::idle("on-success").after("succeeds", "SUCCESS"))
        .container(Container::idle("on-complete").after("fails", "COMPLETE"))
        .container(Container::idle("on-start").after("checked", "START"))
        .container(Container::idle("on-create").after("on-success", "CREATE"))
        .container(Container::idle("checked").health_check("test -e /tmp/well"))
        .container(Container::idle("succeeds").optional())
        .container(Container::idle("fails").optional());
    let started = |name| docker_time(&host, &task, name, "StartedAt");
    let finished = |name| docker_time(&host, &task, name, "FinishedAt");
    host.ecs.send(&task);
    host.await_container(&task, "on-start");
    assert!(started("checked") < started("on-start"));

    host.end_container(&task, "fails", 1);
    host.await_container(&task, "on-complete");
    assert!(finished("fails") < started("on-complete"));

    host.end_container(&task, "succeeds", 0);
    host.await_container(&task, "on-success");
    host.await_container(&task, "on-create");
    assert!(finished("succeeds") < started("on-success"));
    assert!(time(&host.inspect(&task, "on-success")["Created"]) < started("on-create"));

    assert_eq!(host.ecs.view(&task).status, Status::Pending);
    let well_at = jiff::Timestamp::now();
    host.exec(&task, "checked", "touch /tmp/well");
    host.ecs.await_running(&task);
    assert!(well_at < started("on-healthy"));
}

#[test]
fn containers_stop_in_the_reverse_of_their_order() {
    // The ones that should stop first are the slowest, so stopping all at once gives the wrong order.
    let lingering = |name, seconds: f32| {
        Container::idle_after(name, &format!("trap 'sleep {seconds}; exit 0' TERM"))
    };
    let host = Host::builder().start();
    let task = Task::new("stack")
        .container(lingering("database", 0.0))
        .container(lingering("app", 0.5).after("database", "START"))
        .container(lingering("proxy", 1.5).after("app", "START"));
    let names = ["proxy", "app", "database"];
    host.ecs.run(&task);
    names.iter().for_each(|name| await_traps(&host, &task, name));
    host.ecs.stop(&task);
    let finished = names.map(|name| docker_time(&host, &task, name, "FinishedAt"));
    assert!(finished.is_sorted(), "{finished:?}");
}

fn with_failing_dependency() -> Task {
    Task::new("failing")
        .container(Container::new("migration", "exit 3").optional())
        .container(Container::new("app", "echo started").after("migration", "SUCCESS"))
}

fn with_late_dependency() -> Task {
    Task::new("late")
        .container(Container::idle("database").health_check("false").set("startTimeout", 2))
        .container(Container::new("app", "echo started").after("database", "HEALTHY"))
}

#[test]
fn a_dependency_that_fails_or_overruns_its_start_timeout_stops_the_task() {
    let host = Host::builder().start();
    let (failing, late) = (with_failing_dependency(), with_late_dependency());
    host.ecs.send_all(&[&failing, &late]);

    let stopped = host.ecs.await_stopped(&failing);
    assert_eq!((stopped["migration"].exit_code, stopped["app"].exit_code), (Some(3), Some(143)));
    host.ecs.await_stopped(&late);
    assert!(!is_running(&host, &late, "database"));
    for task in [&failing, &late] {
        assert_eq!(host.containers(task).len(), 1, "the waiting container of {task} was created");
    }
}

#[test]
fn a_container_that_never_started_names_the_dependency_at_fault() {
    let host = Host::builder().start();
    assert_contains(&host.ecs.run_to_end(&with_failing_dependency())["app"].reason, "migration");
    assert_contains(&host.ecs.run_to_end(&with_late_dependency())["app"].reason, "database");
}

#[test]
fn a_task_can_be_stopped_while_a_container_waits() {
    let host = Host::builder().start();
    let task = Task::new("stuck")
        .container(Container::idle("setup").optional())
        .container(Container::idle("app").after("setup", "SUCCESS"));
    host.ecs.send(&task);
    await_traps(&host, &task, "setup");
    // The setup exits 0 when it is told to stop, which must not count as the go-ahead.
    assert_eq!(host.ecs.stop(&task)["setup"].exit_code, Some(0));
    assert_eq!(host.containers(&task).len(), 1);
}

#[test]
fn a_wait_for_health_that_never_comes_is_shown_and_ends_with_what_the_check_said() {
    const OUTPUT: &str = "no route to the database";
    let host = Host::builder().start();
    let sick = Container::idle("database").health_check(&format!("echo {OUTPUT}; exit 1"));
    let task = Task::new("stuck")
        .container(sick.set("startTimeout", 20))
        .container(Container::idle("app").after("database", "HEALTHY"));
    host.ecs.send(&task);
    await_json(&host, &format!("explain {}", task.id()), |account| {
        account["waiting_for"][0] == "container database to become healthy, before app can start"
    });

    let stopped = host.ecs.await_stopped(&task);
    assert_eq!(stopped["app"].exit_code, Some(143));
    for part in ["container database to become healthy", OUTPUT] {
        assert_contains(&stopped["app"].reason, part);
    }
}
