//! Preparing a task beside its first steps, and again after a restart of the agent.

use ecsd_lab::host::REGISTRY;
use ecsd_lab::sim::{GET_PARAMETERS, GET_SECRET, REGION};
use ecsd_lab::{Container, Eni, Fault, Host, Task, wait};
use serde_json::json;

use super::secrets::{behind_gate, secret, with_execution_role};
use crate::support::*;

#[test]
fn a_failure_costs_a_live_task_no_other_feature_and_no_container_starts_without() {
    let host = Host::builder().start();
    host.sh("docker volume create precious");
    host.ecs.put_parameter(REGION, "password", "a");
    let shared = json!({"scope": "shared", "autoprovision": false, "driver": "local"});
    let with_volume = Task::new("stateful").limits(0.5, 128).docker_volume("precious", shared);
    let with_volume = behind_gate(with_volume, Container::idle("app").mount("precious", "/data"))
        .container(Container::idle("main"));
    // Its container `app` needs no secret, and `last` never starts.
    let last = Container::idle("last").optional().add("secrets", secret("A", "password"));
    let with_secret = behind_gate(
        with_execution_role("secretive").limits(0.5, 128),
        Container::idle("app").optional(),
    )
    .container(last.after("app", "COMPLETE"))
    .container(Container::idle("main"));
    let tasks = [&with_volume, &with_secret];
    let limit_file = |task| {
        let cgroup = TaskCgroup::of(&host, task);
        format!(
            "{}/memory.{}",
            cgroup.memory_dir,
            if cgroup.is_v2 { "max" } else { "limit_in_bytes" }
        )
    };
    for task in tasks {
        host.ecs.send(task);
        host.await_container(task, "gate");
        host.await_container(task, "main");
    }

    // A reboot would take the limits away too.
    host.sh("systemctl stop ecs; docker volume rm precious");
    tasks.iter().for_each(|task| drop(host.sh(&format!("echo 1G >{}", limit_file(task)))));
    host.ecs.fail("password", Fault::Deny);
    host.restart_agent();
    for task in tasks {
        host.end_container(task, "gate", 0);
        wait::until("the task's limit to be set again", || {
            host.sh(&format!("cat {}", limit_file(task))) == (128 << 20).to_string()
        });
    }

    host.await_container(&with_secret, "app");
    let stopped = host.ecs.await_stopped(&with_volume);
    assert_contains(&stopped.reason, "the shared volume precious does not exist");
    assert_eq!(stopped["app"].runtime_id, None);
    assert_eq!(host.sh("docker volume ls -q"), "", "Docker has made an empty one");
}

#[test]
fn while_a_secret_is_fetched_everything_that_does_not_need_it_goes_ahead() {
    let (host, subnet) = crate::awsvpc::start(Host::builder());
    host.start_registry();
    let (eni, image) = (Eni::new(5), format!("{REGISTRY}/app:1"));
    host.publish_image(&image, "1");
    host.ecs.put_parameter(REGION, "password", "a");
    host.ecs.fail(GET_PARAMETERS, Fault::Stall);
    let task = with_execution_role("web")
        .eni(&eni)
        .container(Container::idle("sidecar"))
        .container(Container::idle("app").image(&image).add("secrets", secret("A", "password")));
    host.ecs.attach(&task, &eni);
    subnet.plug(&eni);
    host.ecs.send(&task);
    host.await_container(&task, "sidecar");
    host.await_sh(&format!("docker image inspect {image}"));
    assert_eq!(host.containers(&task).len(), 2, "the pause container and the sidecar");

    host.ecs.recover(GET_PARAMETERS);
    host.ecs.await_running(&task);
    assert_eq!(host.exec(&task, "app", "echo $A"), "a");
}

#[test]
fn a_container_waits_for_its_own_secrets_only_and_each_is_fetched_once() {
    let host = Host::builder().start();
    let [quick, slow] = ["quick", "slow"].map(|name| host.ecs.put_secret(REGION, name, name).arn);
    host.ecs.fail(&slow, Fault::Stall);
    let managed = |name, arn: &str| {
        let mut secret = secret(name, arn);
        secret["provider"] = "asm".into();
        secret
    };
    let with_quick = |name| Container::idle(name).add("secrets", managed("A", &quick));
    let task = with_execution_role("web")
        .container(with_quick("sidecar"))
        .container(with_quick("app").add("secrets", managed("B", &slow)));
    host.ecs.send(&task);
    host.await_container(&task, "sidecar");
    assert_eq!(host.exec(&task, "sidecar", "echo $A $B"), "quick");
    assert_eq!(host.containers(&task).len(), 1);

    host.ecs.recover(&slow);
    host.ecs.await_running(&task);
    assert_eq!(host.exec(&task, "app", "echo $A $B"), "quick slow");
    let calls = host.ecs.received(GET_SECRET);
    assert_eq!(calls.iter().filter(|call| call["SecretId"] == quick).count(), 1);
}

#[test]
fn a_secret_that_fails_after_another_container_has_started_stops_the_task_with_its_reason() {
    let host = Host::builder().start();
    host.ecs.fail(GET_PARAMETERS, Fault::Stall);
    let app = Container::idle("app").optional().add("secrets", secret("A", "absent"));
    let task = with_execution_role("web").container(Container::idle("sidecar")).container(app);
    host.ecs.send(&task);
    await_traps(&host, &task, "sidecar");
    host.ecs.recover(GET_PARAMETERS);
    let view = host.ecs.await_stopped(&task);
    assert_starts_with(&view.reason, "Fetching secret data from SSM Parameter Store");
    assert_eq!((view["sidecar"].exit_code, &view["app"].runtime_id), (Some(0), &None));
}

#[test]
fn a_region_that_is_not_one_stops_the_task_before_any_call() {
    let host = Host::builder().start();
    let arn = host.ecs.put_secret(REGION, "key", "value").arn;
    let in_region = |provider: &str| {
        let mut secret = secret("A", &arn);
        (secret["provider"], secret["region"]) = (provider.into(), "a.b".into());
        Container::idle("app").add("secrets", secret)
    };
    let ecr = json!({"type": "ecr", "ecrAuthData": {"region": "a.b", "registryId": "1"}});
    let from_ecr = Container::idle("app").image("absent:1").set("registryAuthentication", ecr);
    for app in [in_region("ssm"), in_region("asm"), from_ecr] {
        let view = host.ecs.run_to_end(&with_execution_role("web").container(app));
        let reasons = format!("{} {}", view.reason, view["app"].reason);
        assert_contains(&reasons, r#""a.b" is not a region"#);
    }
    assert!(host.ecs.received(GET_SECRET).is_empty());
}
