use super::*;
use crate::domain::config::PullBehavior;

fn app_after(condition: &str, mut first: Value) -> Harness {
    first["name"] = "first".into();
    Harness::new(
        json!([first, {"name": "app", "essential": true, "dependsOn": [{"containerName": "first", "condition": condition}]}]),
    )
}

fn lone_app() -> Harness {
    Harness::new(json!([{"name": "app", "essential": true}]))
}

fn failed(kind: FailureKind) -> Outcome {
    Outcome::Failed(Failure::new(kind, "no"))
}

#[test]
fn container_changes_are_sent_with_the_next_change_of_the_task() {
    let mut harness = app_after("SUCCESS", json!({}));
    assert_eq!(harness.run().steps_taken("Pull"), ["first"]);
    harness.exit("first", 0).exit("app", 3);
    assert_eq!(
        harness.report_lines(),
        ["RUNNING first=RUNNING first=STOPPED(0) app=RUNNING", "STOPPED app=STOPPED(3)"]
    );
    assert_eq!(harness.reports[1].execution_stopped_at, Some(harness.now));
}

#[test]
fn a_held_change_goes_out_alone_after_ten_seconds() {
    let mut harness = app_after("COMPLETE", json!({}));
    harness.run();
    assert_eq!(
        harness.task.next_deadline(harness.now),
        Some(harness.now + Duration::from_secs(10))
    );
    assert!(harness.wait(9).report_lines().is_empty());
    assert_eq!(harness.wait(1).report_lines(), ["PENDING first=RUNNING"]);
    assert_eq!(harness.task.next_deadline(harness.now), None);
}

#[test]
fn a_resolved_digest_is_reported_early_unless_the_task_gave_it() {
    for (image, expected) in [
        ("app:1", &["PENDING app=PENDING", "RUNNING app=RUNNING"][..]),
        ("app@sha256:aa", &["RUNNING app=RUNNING"]),
    ] {
        let mut harness = Harness::new(json!([{"name": "app", "image": image}]));
        harness.script.push((
            "Resolve app",
            Outcome::Resolved { digest: Some("sha256:aa".into()), needs_pull: true },
        ));
        assert_eq!(harness.run().report_lines(), expected);
    }
}

#[test]
fn a_container_that_exits_before_it_is_seen_still_ran() {
    let mut harness = lone_app();
    let phase = ContainerPhase::Exited {
        started_at: harness.now,
        finished_at: harness.now,
        code: 137,
        out_of_memory: true,
    };
    harness.script.push((
        "Start app",
        Outcome::Observed(Some(Box::new(Observation { phase, ..Observation::default() }))),
    ));
    assert_eq!(harness.run().report_lines(), ["RUNNING app=RUNNING", "STOPPED app=STOPPED(137)"]);
    assert!(harness.reason_of("app").starts_with("OutOfMemoryError"));
    let kill = harness.task.summary(harness.now).containers.remove(0).out_of_memory.unwrap();
    assert_eq!((kill.limit, kill.description.as_str()), (None, "the host's total memory"));
}

#[test]
fn an_oom_kill_in_the_kernel_log_counts_when_docker_missed_it() {
    for (code, is_for_memory) in [(137, true), (1, false), (0, false)] {
        let mut harness = lone_app();
        let kill =
            OomKill { victim_cgroup: "/ecs/t1/id0".into(), full_cgroup: None, program: None };
        let now = harness.now;
        harness.run().task.record_oom_kill(&kill, now);
        assert_eq!(harness.task.containers[0].oom_limit, Some(MemoryLimit::Host));
        let reason = harness.exit("app", code).reason_of("app");
        assert_eq!(reason.starts_with("OutOfMemoryError"), is_for_memory, "{code}");
    }
}

#[test]
fn a_failed_dependency_stops_the_waiting_container_and_says_why() {
    let mut harness = app_after("SUCCESS", json!({}));
    assert_eq!(
        harness.run().exit("first", 2).report_lines(),
        ["STOPPED first=RUNNING first=STOPPED(2) app=STOPPED(143)"]
    );
    assert!(harness.reason_of("app").contains("first exited with code 2"));

    let mut harness = app_after("START", json!({}));
    harness.script.push(("Start first", failed(FailureKind::Start)));
    assert_eq!(harness.run().report_lines(), ["STOPPED first=STOPPED app=STOPPED(143)"]);
    assert!(harness.reason_of("app").contains("first, which never started"));
}

#[test]
fn without_a_start_timeout_the_wait_ends_only_if_the_target_stays_unhealthy() {
    let mut harness = app_after("HEALTHY", json!({}));
    harness.run().wait(24 * 3600).check_health("first", HealthStatus::Unhealthy, "no database\n");
    harness.wait(1799).check_health("first", HealthStatus::Unhealthy, "still none\n");
    assert_eq!(
        harness.task.waits(harness.now),
        ["container first to become healthy, before app can start"]
    );
    assert_eq!(harness.task.next_deadline(harness.now), Some(harness.now + Duration::from_secs(1)));
    assert_eq!(harness.wait(1).task.status, Status::Stopped);
    assert!(
        harness
            .reason_of("app")
            .ends_with("first to become healthy; its last health check said: still none")
    );
}

#[test]
fn the_start_timeout_is_that_of_the_container_waited_for() {
    let mut harness = app_after("HEALTHY", json!({"startTimeout": 30}));
    harness.run().check_health("first", HealthStatus::Unhealthy, "no database\n").wait(29);
    assert!(!harness.task.stopping);
    assert_eq!(harness.wait(1).task.status, Status::Stopped);
    assert!(
        harness
            .reason_of("app")
            .ends_with("first to become healthy; its last health check said: no database")
    );

    let mut harness = app_after("HEALTHY", json!({"startTimeout": 30}));
    harness.run().wait(29).check_health("first", HealthStatus::Healthy, "").wait(60);
    assert_eq!(harness.task.status, Status::Running);
}

#[test]
fn containers_stop_in_reverse_order() {
    let mut harness = Harness::new(
        json!([{"name": "a", "links": ["b"]}, {"name": "c"}, {"name": "b", "links": ["c:db"]}]),
    );
    harness.run().task.stop(StopCode::StoppedByEcs, "test");
    assert_eq!(harness.run().steps_taken("Start"), ["c", "b", "a"]);
    assert_eq!(harness.steps_taken("Stop"), ["a", "b", "c"]);
}

#[test]
fn only_an_essential_container_takes_the_task_with_it() {
    let mut harness = Harness::new(
        json!([{"name": "app", "essential": true}, {"name": "side"}, {"name": "logs"}]),
    );
    harness.run().exit("side", 1).exit("app", 0);
    assert_eq!(
        harness.report_lines()[1..],
        ["RUNNING side=STOPPED(1)", "STOPPED app=STOPPED(0) logs=STOPPED(143)"]
    );
}

#[test]
fn a_restart_policy_restarts_silently_within_its_limits() {
    let policy = json!({"enabled": true, "ignoredExitCodes": [7], "restartAttemptPeriod": 60});
    for (ran_for, code) in [(59, 1), (60, 7)] {
        let mut harness =
            Harness::new(json!([{"name": "app", "essential": true, "restartPolicy": policy}]));
        harness.run().wait(60).exit("app", 0);
        assert_eq!(
            (
                harness.task.containers[0].restarts,
                harness.report_lines().len(),
                harness.steps_taken("Create").len()
            ),
            (1, 1, 1)
        );
        assert_eq!(
            harness.wait(ran_for).exit("app", code).report_lines()[1],
            format!("STOPPED app=STOPPED({code})")
        );
    }
}

#[test]
fn a_failed_pull_counts_only_when_the_behaviour_or_a_missing_image_says_so() {
    let pull_fails = |behavior, image_is_cached: bool| {
        let mut harness = lone_app();
        harness.policy.pull_behavior = behavior;
        harness.script = vec![
            ("Resolve app", failed(FailureKind::Manifest)),
            ("Pull app", failed(FailureKind::Pull)),
        ];
        harness.script.extend((!image_is_cached).then(|| {
            ("Create app", Outcome::ImageMissing(Failure::new(FailureKind::Create, "no")))
        }));
        (harness.run().task.status, harness.reason_of("app").to_owned())
    };
    let stopped = (Status::Stopped, "CannotPullImageManifestError: no".to_owned());
    assert_eq!(pull_fails(PullBehavior::Default, true), (Status::Running, String::new()));
    assert_eq!(pull_fails(PullBehavior::Default, false), stopped);
    assert_eq!(pull_fails(PullBehavior::Always, true), stopped);
    assert_eq!(pull_fails(PullBehavior::Once, true), stopped);
}

#[test]
fn a_stop_abandons_a_pull_but_waits_for_a_create() {
    for (step, expected) in [(Step::Pull, Status::Stopped), (Step::Create, Status::Resolved)] {
        let mut harness = lone_app();
        while let [(_, next)] = harness.task.plan(|_, _| true, harness.policy, harness.now)[..]
            && next != step
        {
            let outcome = harness.perform(0, next);
            harness.task.apply(0, outcome, harness.policy, harness.now);
            harness.task.advance(harness.policy, harness.now);
        }
        harness.task.stop(StopCode::StoppedByEcs, "test");
        assert_eq!(harness.run().task.status, expected);
        assert_eq!(harness.task.is_busy_with(0, step), step == Step::Create);
    }
}

#[test]
fn a_vanished_container_is_stopped_and_a_revived_one_is_stopped_again() {
    let mut harness = lone_app();
    assert_eq!(
        harness.run().change_container("app", |seen| *seen = None).report_lines()[1],
        "STOPPED app=STOPPED"
    );
    assert!(harness.reason_of("app").starts_with("ContainerVanishedError"));

    let mut harness = lone_app();
    let since = harness.now;
    harness.run().exit("app", 0).change_container("app", |seen| {
        seen.as_mut().unwrap().phase = ContainerPhase::Running { since }
    });
    assert_eq!((harness.steps_taken("Stop"), harness.report_lines().len()), (vec!["app"], 2));
}

#[test]
fn a_range_is_one_binding_and_ports_outlive_the_container() {
    let ports =
        json!([{"containerPort": 80}, {"containerPortRange": "9000-9001", "protocol": "udp"}]);
    let mut harness =
        Harness::new(json!([{"name": "app", "essential": true, "portMappings": ports}]));
    let bind = |port, address: &str, host_port| Binding {
        port: Port::parse(port).unwrap(),
        host_address: address.into(),
        host_port,
    };
    let bindings = [
        bind("80/tcp", "0.0.0.0", 1),
        bind("80/tcp", "::", 1),
        bind("9000/udp", "0.0.0.0", 2),
        bind("9001/udp", "0.0.0.0", 3),
    ];
    harness
        .run()
        .change_container("app", |seen| seen.as_mut().unwrap().bindings = bindings.to_vec())
        .exit("app", 0);
    let entry = |index: usize, further_ports| NetworkBinding {
        first: bindings[index].clone(),
        further_ports,
    };
    assert_eq!(harness.reports[1].containers[0].bindings, [entry(0, None), entry(2, Some(1))]);
}

#[test]
fn a_task_with_a_mount_is_not_stopped_before_its_stop_hooks_finish() {
    let volumes = json!([{"name": "data", "type": "efs"}]);
    let mut harness = Harness::of(
        json!({"containers": [{"name": "app", "essential": true}], "volumes": volumes}),
    );
    assert!(!harness.run().task.needs_stop_hooks());
    assert!(harness.exit("app", 0).task.needs_stop_hooks());
    assert_eq!(harness.task.status, Status::Running);
    harness.task.finish_stop_hooks();
    assert_eq!(harness.run().report_lines().last().unwrap(), "STOPPED app=STOPPED(0)");
}
