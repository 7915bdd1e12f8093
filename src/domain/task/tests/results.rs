//! Reports to ECS match what really happened.

use super::*;

fn flag_oom(harness: &mut Harness, code: i32) {
    let (started_at, finished_at) = (harness.task.containers[0].started_at.unwrap(), harness.now);
    let phase = ContainerPhase::Exited { started_at, finished_at, code, out_of_memory: true };
    harness.change_container("app", |seen| seen.as_mut().unwrap().phase = phase);
}

#[test]
fn an_oom_kill_is_the_reason_only_for_the_exit_that_it_led_to() {
    // Seconds from the kill to the exit, the exit code, and whether a stop was asked for in between.
    for (seconds, code, is_stopped, is_for_memory) in [
        (0, 137, false, true),
        (2, 1, false, true),
        (2, 0, false, false),
        (3600, 1, false, false),
        (3600, 137, false, false),
        (2, 143, true, false),
        (2, 137, true, false),
    ] {
        let mut harness = Harness::new(json!([{"name": "app", "essential": true}]));
        let now = harness.now;
        harness.run().task.record_oom_event(0, now);
        harness.now += Duration::from_secs(seconds);
        if is_stopped {
            harness.task.stop(StopCode::StoppedByEcs, "a test");
            assert_eq!(
                harness.task.plan(|_, _| true, harness.policy, harness.now),
                [(0, Step::Stop)]
            );
            harness.task.withdraw(0);
        }
        flag_oom(&mut harness, code);
        let is_told = harness.reason_of("app").starts_with("OutOfMemoryError");
        assert_eq!(is_told, is_for_memory, "{seconds} s, code {code}, stopped: {is_stopped}");
    }
}

#[test]
fn a_start_timeout_is_judged_only_after_docker_has_been_asked() {
    // The order in the definition decides which container is looked at first.
    for (condition, is_app_first) in [("SUCCESS", true), ("COMPLETE", false), ("HEALTHY", true)] {
        let depends_on = json!([{"containerName": "init", "condition": condition}]);
        let mut containers = vec![
            json!({"name": "init", "startTimeout": 20}),
            json!({"name": "app", "essential": true, "dependsOn": depends_on}),
        ];
        if is_app_first {
            containers.reverse();
        }
        let mut harness = Harness::new(containers.into());
        let init = harness.run().task.spec.index_of("init").unwrap();
        // No event is sent for this.
        if condition == "HEALTHY" {
            let (status, since, output) = (HealthStatus::Healthy, harness.now, String::new());
            let health = Health { status, since, exit_code: 0, output };
            harness.docker[init].as_mut().unwrap().health = Some(health);
        } else {
            harness.end(init, 0);
        }
        assert_eq!(harness.wait(60).steps_taken("Start"), ["init", "app"], "{condition}");
    }
}

#[test]
fn a_digest_that_may_not_be_pulled_is_reported_only_once_it_is() {
    let refused = Outcome::Failed(Failure::new(FailureKind::Pull, "no layers"));
    for (pull, expected) in [(Outcome::Pulled, Some("sha256:new")), (refused, None)] {
        let mut harness = Harness::new(json!([{"name": "app", "essential": true}]));
        let resolved = Outcome::ResolvedWithFallback { digest: "sha256:new".into() };
        harness.script.extend([("Resolve app", resolved), ("Pull app", pull)]);
        assert_eq!(harness.run().report_lines(), ["RUNNING app=RUNNING"]);
        assert_eq!(harness.reports[0].containers[0].image_digest.as_deref(), expected);
    }
}

#[test]
fn an_invalid_task_gets_upstreams_reason() {
    let reason = |container: Value| {
        let spec = definition("t1", json!({"memory": 8, "containers": [container]})).spec;
        spec.validate().unwrap_err().stop_reason(&spec.arn)
    };
    let on = |name| json!([{"containerName": name, "condition": "START"}]);
    for target in ["app", "missing"] {
        let reason = reason(json!({"name": "app", "dependsOn": on(target)}));
        assert!(
            reason.starts_with("Task dependencies cannot be resolved, taskArn: arn:"),
            "{reason}"
        );
    }
    for container in [json!({"name": "app", "memory": 9}), json!({"name": "app", "links": ["db"]})]
    {
        let reason = reason(container);
        assert!(reason.starts_with("resource cannot be initialized for task arn:"), "{reason}");
    }
}

#[test]
fn of_two_exits_that_are_inspected_late_the_earlier_is_the_cause() {
    for names in [["app", "db"], ["db", "app"]] {
        let mut harness =
            Harness::new(names.map(|name| json!({"name": name, "essential": true})).into());
        harness.run();
        for (name, code) in [("db", 3), ("app", 0)] {
            harness.now += Duration::from_secs(1);
            harness.end(harness.task.spec.index_of(name).unwrap(), code);
        }
        harness.task.reinspect_all();
        for (index, step) in harness.task.plan(|_, _| true, harness.policy, harness.now) {
            let outcome = harness.perform(index, step);
            harness.task.apply(index, outcome, harness.policy, harness.now);
            harness.run();
        }
        assert_eq!(harness.task.stop_code, Some(StopCode::Crashed), "{names:?}");
        let cause = harness.task.stop_cause.unwrap();
        assert_eq!(cause, "the essential container db exited with code 3");
    }
}

#[test]
fn a_pause_container_that_cannot_start_is_a_network_failure() {
    let mut harness = Harness::of(json!({
        "networkMode": "awsvpc",
        "elasticNetworkInterfaces": [eni()],
        "containers": [{"name": "app", "essential": true}],
    }));
    let failure = Failure::new(FailureKind::Start, "no such file");
    harness.script.push(("Start ~internal~ecs~pause", Outcome::Failed(failure)));
    assert_eq!(harness.run().task.stop_code, Some(StopCode::NetworkFailed));
}
