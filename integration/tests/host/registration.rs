//! Joining a cluster, and staying the same instance in it.

use ecsd_lab::sim::{ACS_CONNECT, DISCOVER, REGISTER};
use ecsd_lab::{Fault, Host, wait};
use serde_json::json;

use crate::support::*;

#[test]
fn a_host_registers_its_resources_and_attributes_and_keeps_its_arn() {
    let host = Host::builder()
        .setting(r#"ECS_INSTANCE_ATTRIBUTES={"tier":"edge"}"#)
        .setting(r#"ECS_CONTAINER_INSTANCE_TAGS={"team":"core"}"#)
        .setting("ECS_RESERVED_MEMORY=256")
        .start();
    let first = host.ecs.await_received(REGISTER, 1);
    assert_fields(&first, json!({"cluster": "lab", "containerInstanceArn": null}));
    assert_eq!(first["tags"], json!([{"key": "team", "value": "core"}]));
    assert_eq!(*resource(&first, "CPU"), host.sh("nproc").parse::<i64>().unwrap() * 1024);
    assert_eq!(*resource(&first, "MEMORY"), total_memory_mib(&host) - 256);
    assert_eq!(*resource(&first, "PORTS"), json!(["22", "2375", "2376", "51678", "51679"]));
    assert_eq!(*resource(&first, "PORTS_UDP"), json!([]));
    for (name, value) in [
        ("tier", "edge"),
        ("ecs.os-type", "linux"),
        ("ecs.os-family", "LINUX"),
        ("ecs.os-type-detailed", "debian_12"),
    ] {
        assert_eq!(item(&first["attributes"], "name", name)["value"], value);
    }

    host.restart_agent();
    let second = host.ecs.await_received(REGISTER, 2);
    assert_eq!(second["containerInstanceArn"], host.ecs.instance_arn());
    assert_ne!(second["clientToken"], first["clientToken"]);
    assert!(!attribute_names(&second).contains(&"tier"));
    assert_eq!(host.ecs.registered_clusters(), ["lab"]);
}

#[test]
fn a_copied_disk_registers_as_a_new_instance() {
    let host = Host::builder().start();
    let original = host.ecs.instance_arn();
    host.sh("systemctl stop ecs");
    host.ecs.set_instance_id("i-0ffffffffffffffff");
    host.restart_agent();
    assert_ne!(host.ecs.instance_arn(), original);
    assert!(host.ecs.received("DeregisterContainerInstance").is_empty());
}

#[test]
fn only_the_default_cluster_is_created_when_missing() {
    let host = Host::builder().config("").start();
    assert_eq!(host.ecs.received("CreateCluster"), [json!({"clusterName": "default"})]);
    assert_eq!(host.ecs.registered_clusters(), ["default"]);

    host.reset_agent();
    host.ecs.delete_cluster("typo");
    host.write_config("ECS_CLUSTER=typo");
    let attempts = host.ecs.received(REGISTER).len();
    host.sh("systemctl start --no-block ecs");
    // An agent may try again or give up. Either shows that it has dealt with the refusal.
    wait::until("the agent to get past the refusal", || {
        host.ecs.received(REGISTER).len() >= attempts + 2 || host.unit("ActiveState") == "failed"
    });
    assert_eq!(host.ecs.received(REGISTER)[attempts]["cluster"], "typo");
    assert_eq!(host.ecs.received("CreateCluster").len(), 1);
    assert_eq!(host.ecs.registered_clusters(), ["default"]);
}

#[test]
fn transient_errors_are_retried_in_one_process_with_one_token() {
    let host = Host::builder()
        .before_boot(|ecs| {
            // This uses up the three tries that an SDK makes by itself.
            ecs.fail_times(REGISTER, 3, Fault::error(400, "ThrottlingException", "Rate exceeded"));
            ecs.fail_times(DISCOVER, 3, Fault::server_error());
            ecs.fail_times(ACS_CONNECT, 1, Fault::HangUp);
        })
        .start();
    let attempts = host.ecs.received(REGISTER);
    assert_eq!(attempts.len(), 4);
    assert!(attempts.iter().all(|attempt| attempt["clientToken"] == attempts[0]["clientToken"]));
    assert_eq!(host.unit("NRestarts"), "0");
}

#[test]
fn errors_that_no_retry_can_fix_are_exit_5() {
    let host = Host::builder()
        .before_boot(|ecs| {
            ecs.fail(REGISTER, Fault::error(400, "InvalidParameterException", "Bad tag value."))
        })
        .boot();
    let assert_gives_up = |cause: &str| {
        assert_eq!(host.await_agent_failure(), 5);
        host.await_journal(&[cause]);
    };
    let start = || host.sh("systemctl reset-failed ecs; systemctl start ecs || true");
    assert_gives_up("Bad tag value.");

    host.ecs.fail(REGISTER, Fault::error(400, "ClientException", "The identity is not valid."));
    start();
    assert_gives_up("The identity is not valid.");

    host.ecs.recover(REGISTER);
    host.ecs.drop_attribute(Some("ecs.os-family"));
    start();
    assert_gives_up("ecs.os-family");

    // Each of the two refusals is repeated once, without the attributes for labels.
    assert_eq!(host.ecs.received(REGISTER).len(), 5);
    assert_eq!(host.ecs.connections(), 0);
}

#[test]
fn what_works_is_advertised() {
    let host = Host::builder().start();
    let registration = host.ecs.await_received(REGISTER, 1);
    let names = attribute_names(&registration);
    let old = ["privileged-container", "task-iam-role", "task-iam-role-network-host"]
        .map(String::from)
        .into_iter();
    let versions = [17, 18, 19, 20, 21, 22, 23, 24, 25, 28, 29, 30, 32]
        .map(|minor| format!("docker-remote-api.1.{minor}"));
    let drivers = ["json-file", "syslog", "awslogs", "fluentd", "none"]
        .map(|name| format!("logging-driver.{name}"));
    let new = [
        "container-health-check",
        "container-ordering",
        "container-restart-policy",
        "docker-plugin.local",
        "full-sync",
        "network.container-port-range",
        "pid-ipc-namespace-sharing",
        "task-cpu-mem-limit",
        "task-eni",
        "task-eni.ipv6",
        "increased-task-cpu-limit",
    ];
    let missing: Vec<_> = (old
        .chain(versions)
        .chain(drivers)
        .map(|name| format!("com.amazonaws.ecs.capability.{name}")))
    .chain(new.map(|name| format!("ecs.capability.{name}")))
    .filter(|name| !names.contains(&name.as_str()))
    .collect();
    assert!(missing.is_empty(), "not advertised: {missing:#?}");
}

#[test]
fn what_is_not_implemented_is_not_advertised() {
    let host = Host::builder().start();
    let registration = host.ecs.await_received(REGISTER, 1);
    let unimplemented = ["task-eia"];
    // These need files or programs that this host lacks.
    let unavailable =
        ["efsAuth", "execute-command", "gmsa", "gpu", "nvidia", "s3-files", "service-connect"];
    let mut advertised = attribute_names(&registration);
    advertised
        .retain(|name| unimplemented.iter().chain(&unavailable).any(|part| name.contains(part)));
    assert!(advertised.is_empty(), "advertised: {advertised:#?}");
}

#[test]
fn keys_that_root_configured_for_other_tools_do_not_displace_the_instance_role() {
    let keys = "[default]\naws_access_key_id = STALE\naws_secret_access_key = stale\n";
    // The simulator refuses any signature but the instance role's.
    let host = Host::builder().file("/root/.aws/credentials", keys).start();
    assert_eq!(host.ecs.registered_clusters(), ["lab"]);
}
