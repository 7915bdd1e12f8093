//! `ECSD_PREPULL_IMAGES` and `ecsd pull`.

use std::time::Duration;

use ecsd_lab::host::{PRIVATE_REGISTRY, REGISTRY};
use ecsd_lab::sim::{ACCOUNT, REGION, REGISTER};

use super::*;

const LIFECYCLE: &str = "autoscaling/target-lifecycle-state";

/// A host whose agent has never run.
fn host_without_agent() -> Host {
    let host = builder(&[]).bake("systemctl disable ecs").boot();
    host.make_image(ecsd_lab::sim::TEST_IMAGE, "local");
    host
}

fn start_agent(host: &Host, settings: &[&str]) {
    host.write_config(&format!("ECS_CLUSTER=lab\n{ENABLE}\n{}", settings.join("\n")));
    host.sh("systemctl start --no-block ecs");
}

fn has_image(host: &Host, name: &str) -> bool {
    host.try_sh(&format!("docker image inspect {name}")).is_ok()
}

fn edition(host: &Host, image: &str) -> String {
    host.sh(&format!("docker run --rm --pull never --network none {image} cat /edition"))
}

#[test]
fn images_are_pulled_with_the_hosts_logins_in_a_warm_pool_and_before_the_registration() {
    let host = host_without_agent();
    host.start_private_registry(&[("host", "secret"), ("AWS", "token")]);
    let ecr = format!("{ACCOUNT}.dkr.ecr.{REGION}.amazonaws.com");
    host.sh(&format!("echo 127.0.0.1 {ecr} >>/etc/hosts"));
    // Docker caches that file for some seconds.
    host.await_sh(&format!("[[ $(docker pull {ecr}:5001/absent 2>&1) != *lookup* ]]"));
    host.ecs.set_ecr_login(REGION, ACCOUNT, &ecr, "token", Duration::from_hours(12));
    host.ecs.expect_host_pulls(REGION, ACCOUNT);
    host.publish_image(&format!("{REGISTRY}/web:1"), "old");
    host.publish_image(&format!("{REGISTRY}/api:1"), "api");
    let (private, in_ecr) = (format!("{PRIVATE_REGISTRY}/web:1"), format!("{ecr}:5001/api:1"));

    host.ecs.set_metadata(LIFECYCLE, "Warmed:Running");
    let login = json!({PRIVATE_REGISTRY: {"username": "host", "password": "secret"}});
    start_agent(
        &host,
        &[
            "ECS_WARM_POOLS_CHECK=true",
            &format!("ECSD_PREPULL_IMAGES={private}, {in_ecr}"),
            &format!("ECS_ENGINE_AUTH_TYPE=docker\nECS_ENGINE_AUTH_DATA={login}"),
        ],
    );
    host.await_status(&["warm pool"]);
    assert_eq!([edition(&host, &private), edition(&host, &in_ecr)], ["old", "api"]);
    assert!(host.ecs.received(REGISTER).is_empty());

    host.publish_image(&format!("{REGISTRY}/web:1"), "new");
    host.ecs.set_metadata(LIFECYCLE, "InService");
    host.ecs.await_connections(1);
    assert_eq!(series(&host, r#"ecsd_prepulls_total{outcome="succeeded"}"#), 4.0);
    assert_eq!(edition(&host, &private), "new");
    assert_says(&host, "ecsd status", 0, &["Pre-pull", &private]);

    host.publish_image(&format!("{REGISTRY}/web:1"), "newest");
    host.sh(&format!("docker rmi {in_ecr}"));
    host.restart_agent();
    await_series(&host, r#"ecsd_prepulls_total{outcome="succeeded"}"#, 1);
    await_no_condition(&host, "prepull-incomplete");
    assert_eq!([edition(&host, &private), edition(&host, &in_ecr)], ["new", "api"]);
}

#[test]
fn neither_a_missing_image_nor_a_registry_that_hangs_keeps_the_host_out() {
    let host = host_without_agent();
    host.start_registry();
    let (late, missing) = (format!("{REGISTRY}/late:1"), format!("{REGISTRY}/missing:1"));
    host.publish_image(&late, "late");
    let stalled = crate::degraded_host::Fault::stall(&host, "lab-registry");
    start_agent(
        &host,
        &[&format!("ECSD_PREPULL_IMAGES={late},{missing}"), "ECSD_PREPULL_TIMEOUT=2s"],
    );
    host.ecs.await_connections(1);
    host.await_journal(&["Pre-pulling has taken over 2s"]);
    assert!(!has_image(&host, &late));

    drop(stalled);
    wait::until("the pull to finish", || has_image(&host, &late));
    await_condition(&host, "prepull-incomplete", &format!("Cannot pre-pull {missing}: "));
    host.sh("ecsd status");
    host.publish_image(&missing, "found");
    await_no_condition(&host, "prepull-incomplete");
}

#[test]
fn listed_and_requested_images_outlast_cleanup_and_a_pull_needs_no_agent() {
    let host = host_without_agent();
    host.start_registry();
    let [listed, requested, other] =
        ["listed", "requested", "other"].map(|name| format!("{REGISTRY}/{name}:1"));
    for image in [&listed, &requested, &other] {
        host.publish_image(image, image);
    }
    let parts: &[&str] =
        &[&format!("cannot pull {REGISTRY}/typo:1"), &format!("Pulled {requested}")];
    assert_says(&host, &format!("ecsd pull {REGISTRY}/typo:1 {requested}"), 1, parts);
    assert_says(&host, "ecsd pull 'a b'", 2, &["is not the name of an image"]);
    assert_says(&host, "ecsd pull", 2, &["set ECSD_PREPULL_IMAGES"]);

    start_agent(
        &host,
        &[
            &format!("ECSD_PREPULL_IMAGES={listed}"),
            "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION=1s",
            "ECS_IMAGE_CLEANUP_INTERVAL=1s",
            "ECS_IMAGE_MINIMUM_CLEANUP_AGE=1s",
        ],
    );
    host.ecs.await_connections(1);
    // Cleanup takes the least recently used image first.
    for image in [&listed, &requested, &other] {
        let task = Task::new("job").container(Container::new("app", "true").image(image));
        assert_eq!(host.ecs.run_to_end(&task)["app"].exit_code, Some(0));
        await_cleanup(&host, &task);
    }
    wait::until("the other image to be removed", || !has_image(&host, &other));
    assert!(has_image(&host, &listed) && has_image(&host, &requested));
    assert_says(&host, "ecsd pull", 0, &[&format!("Pulled {listed}")]);
}
