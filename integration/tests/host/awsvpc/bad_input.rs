//! A bad attachment or ENI fails with its cause, and the host keeps nothing of it.

use std::time::{Duration, Instant};

use ecsd_lab::sim::{ATTACH_TASK_ENI, ATTACH_TRUNK_ENI, PRIMARY_MAC, Status};
use ecsd_lab::wait;
use serde_json::json;

use super::*;

/// Each comes with a word that its error must contain.
fn malformed_enis() -> Vec<(Eni, &'static str)> {
    let eni = || Eni::new(5);
    let address = |address| json!([{"primary": true, "privateAddress": address}]);
    vec![
        (eni().without("macAddress"), "mac"),
        (eni().set("macAddress", "0a:00:zz"), "mac"),
        (eni().without("ipv4Addresses"), "address"),
        (eni().set("ipv4Addresses", address("198.18.0.300")), "198.18.0.300"),
        (eni().without("subnetGatewayIpv4Address"), "gateway"),
        (eni().set("subnetGatewayIpv4Address", "198.18.0.1"), "gateway"),
        (eni().set("subnetGatewayIpv4Address", "198.18.0.1/33"), "gateway"),
        (eni().ipv6_only().without("subnetGatewayIpv6Address"), "gateway"),
        (eni().set("interfaceAssociationProtocol", "tunnel"), "tunnel"),
        (eni().set("interfaceAssociationProtocol", "vlan"), "vlan"),
        (eni().branch_of(&Eni::new(6), 5000), "vlan"),
    ]
}

#[track_caller]
fn assert_unacknowledged(host: &Host, ids: &[String]) {
    for ack in host.ecs.received("AckRequest") {
        let position = ids.iter().position(|id| ack["messageId"] == *id);
        assert_eq!(position, None, "this bad message was acknowledged");
    }
}

/// The container may have been created while the pause container waited for its network.
#[track_caller]
fn assert_never_started(host: &Host, stopped: &TaskView) {
    assert_eq!(stopped["app"].exit_code, None);
    if let Some(id) = &stopped["app"].runtime_id {
        assert_eq!(host.sh(&format!("docker inspect -f '{{{{.State.Status}}}}' {id}")), "created");
    }
}

#[test]
fn a_malformed_attachment_message_gets_a_warning_and_no_answer() {
    let (host, subnet) = start(Host::builder());
    let (pid, eni) = (host.unit("MainPID"), Eni::new(5));
    subnet.plug(&eni);
    let task = web(&eni);
    let with = |field: &str, value: Value| {
        let mut message = json!({"taskArn": task.arn(), "elasticNetworkInterfaces": [eni.json()], "waitTimeoutMs": 600_000});
        message[field] = value;
        message
    };
    let mut messages = vec![
        (ATTACH_TASK_ENI, with("taskArn", Value::Null)),
        (ATTACH_TASK_ENI, with("messageId", json!(""))),
        (ATTACH_TASK_ENI, with("clusterArn", json!(""))),
        (ATTACH_TASK_ENI, with("containerInstanceArn", json!(""))),
        (ATTACH_TASK_ENI, with("waitTimeoutMs", json!(0))),
        (ATTACH_TASK_ENI, with("waitTimeoutMs", json!("soon"))),
        (ATTACH_TASK_ENI, with("elasticNetworkInterfaces", json!([]))),
        (ATTACH_TRUNK_ENI, with("waitTimeoutMs", json!(-1))),
        (ATTACH_TRUNK_ENI, with("elasticNetworkInterfaces", Value::Null)),
    ];
    // One bad interface spoils the whole message.
    let bad_enis = malformed_enis().into_iter().map(|(eni, _)| eni);
    for bad in bad_enis.chain(["ec2Id", "attachmentArn"].map(|field| Eni::new(6).without(field))) {
        let enis = json!([eni.json(), bad.json()]);
        messages.push((ATTACH_TASK_ENI, with("elasticNetworkInterfaces", enis)));
    }

    let warnings = || host.journal().iter().filter(|entry| entry["PRIORITY"] == "4").count();
    let mut ids = Vec::new();
    for (kind, message) in messages {
        let (before, what) = (warnings(), format!("a warning about {message}"));
        ids.push(host.ecs.send_message(kind, message));
        wait::until(&what, || warnings() > before);
    }
    prove_watcher_works(&host, &subnet);
    assert_unacknowledged(&host, &ids);
    assert_eq!(host.ecs.confirmations(&eni), 0);
    assert_eq!((host.unit("MainPID"), host.ecs.connections()), (pid, 1));
}

#[test]
fn a_task_with_a_malformed_eni_stops_with_the_fault_and_is_not_acknowledged() {
    let (host, subnet) = start(Host::builder());
    let eni = Eni::new(5);
    subnet.plug(&eni);
    let link = link_in_host(&host, &eni);
    let without_eni = Task::new("web").network("awsvpc").container(Container::idle("app"));
    let tasks = malformed_enis().into_iter().map(|(eni, fault)| (web(&eni), fault));

    let mut ids = Vec::new();
    for (task, fault) in tasks.chain([(without_eni, "interface")]) {
        ids.push(host.ecs.send(&task));
        assert_contains(&host.ecs.await_stopped(&task).reason.to_lowercase(), fault);
        assert!(host.containers(&task).is_empty());
    }
    assert_eq!(link_in_host(&host, &eni), link);
    host.ecs.run(&web(&eni));
    assert_unacknowledged(&host, &ids);
}

#[test]
fn an_eni_that_the_host_or_the_kernel_cannot_give_fails_only_its_task() {
    let (host, subnet) = start(Host::builder());
    let primary = Eni::new(5).set("macAddress", PRIMARY_MAC);
    subnet.plug(&primary);
    host.sh(&format!(
        "ip address add 198.18.0.10/24 dev {0}; ip link set {0} up",
        Subnet::link_name(&primary)
    ));
    let task = web(&primary);
    host.ecs.attach(&task, &primary);
    assert_contains(&host.ecs.run_to_end(&task).reason, PRIMARY_MAC);
    assert_eq!(host.get(&url("198.18.0.1")).body.trim(), "198.18.0.10");
    prove_watcher_works(&host, &subnet);
    assert_eq!(host.ecs.confirmations(&primary), 0);

    // The kernel refuses the default route, when the ENI is already in the task's namespace.
    let astray = Eni::new(6).set("subnetGatewayIpv4Address", "192.0.2.1/24");
    subnet.plug(&astray);
    let stopped = host.ecs.run_to_end(&web(&astray));
    assert_contains(&stopped.reason, "192.0.2.1");
    assert_never_started(&host, &stopped);
    assert_eq!(link_in_host(&host, &astray).expect("the ENI is back")["addr_info"], json!([]));
    assert_torn_down(&host);
}

#[test]
fn a_task_waits_a_minute_for_its_eni_unless_it_is_stopped() {
    const LIMIT: Duration = Duration::from_secs(60);
    let (host, subnet) = start(Host::builder());
    let enis = [5, 6, 7].map(Eni::new);
    let [never, late, cancelled] = enis.each_ref().map(web);
    let sent = Instant::now();
    host.ecs.await_reply("AckRequest", &host.ecs.send_all(&[&never, &late, &cancelled]));
    prove_agent_works(&host);

    assert_never_started(&host, &host.ecs.stop(&cancelled));
    subnet.plug(&enis[1]);
    host.ecs.await_running(&late);
    assert_eq!(subnet.get(enis[1].ipv4(), 80), "app:80");
    assert_eq!(host.ecs.view(&never).status, Status::Pending);
    host.ecs.stop(&late);

    let stopped = wait::slow_value(LIMIT, "the task to give up", || {
        Some(host.ecs.view(&never)).filter(|view| view.status == Status::Stopped)
    });
    assert!(sent.elapsed() >= LIMIT, "it gave up after {:?}", sent.elapsed());
    assert_starts_with(&stopped.reason, "ContainerNetworkingError");
    assert_contains(&stopped.reason, enis[0].mac());
    assert_never_started(&host, &stopped);
    assert_torn_down(&host);
}
