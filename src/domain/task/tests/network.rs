use serde_json::{Value, json};

use super::*;

const PAUSE: &str = "~internal~ecs~pause";

fn awsvpc(containers: Value) -> Value {
    json!({"containers": containers, "elasticNetworkInterfaces": [eni()]})
}

fn connected(config: Value) -> Value {
    let health_check = json!({"Healthcheck": {"Test": ["CMD", "true"]}}).to_string();
    json!({
        "arn": arn("t1"),
        "containers": [
            {"name": "app", "image": "app:1", "essential": true, "portMappings": [{"containerPort": 80, "hostPort": 8080}]},
            {"name": "proxy", "essential": true, "healthCheckType": "docker", "dockerConfig": {"config": health_check}},
        ],
        "attachments": [{"attachmentType": "serviceconnectdetail", "attachmentProperties": [
            {"name": "ContainerName", "value": "proxy"},
            {"name": "ServiceConnectConfig", "value": config.to_string()},
        ]}],
    })
}

fn listeners() -> Value {
    json!({
        "ingressConfig": [{"listenerName": "in"}, {"listenerName": "fixed", "listenerPort": 9000, "hostPort": 9001}],
        "egressConfig": {"listenerName": "out", "vip": {"ipv4Cidr": "127.255.0.0/16"}},
    })
}

#[test]
fn the_pause_container_starts_first_stops_last_and_is_never_reported() {
    let mut harness = Harness::of(awsvpc(json!([{"name": "app", "essential": true}])));
    harness.run().task.stop(StopCode::StoppedByEcs, "test");
    harness.run();
    let steps = harness
        .steps
        .iter()
        .filter(|step| !step.starts_with("Resolve") && !step.starts_with("Pull"));
    assert_eq!(
        steps.map(|step| step.replace(PAUSE, "pause")).collect::<Vec<_>>(),
        [
            "Create pause",
            "Create app",
            "Start pause",
            "Provision pause",
            "Start app",
            "Stop app",
            "Stop pause"
        ]
    );
    assert_eq!(harness.report_lines(), ["RUNNING app=RUNNING", "STOPPED app=STOPPED(143)"]);
    assert_eq!(harness.task.stop_reason, None);
}

#[test]
fn only_a_container_that_needs_no_more_than_its_id_is_created_while_the_pause_container_starts() {
    let position = |harness: &Harness, step: &str| {
        harness.steps.iter().position(|it| it.replace(PAUSE, "pause") == step).expect(step)
    };
    let after_init = json!([{"containerName": "init", "condition": "START"}]);
    let mut task = awsvpc(json!([{"name": "init"}, {"name": "app", "dependsOn": after_init}]));
    let mut harness = Harness::of(task.clone());
    harness.run();
    assert!(position(&harness, "Pull init") < position(&harness, "Start pause"));
    assert!(position(&harness, "Create init") < position(&harness, "Provision pause"));
    assert!(position(&harness, "Start init") > position(&harness, "Provision pause"));
    assert!(position(&harness, "Pull app") > position(&harness, "Start init"));

    let efs = json!({"fileSystemId": "fs-0123abcd"});
    task["volumes"] = json!([{"name": "data", "type": "efs", "efsVolumeConfiguration": efs}]);
    let mut harness = Harness::of(task);
    harness.run();
    assert!(position(&harness, "Create init") > position(&harness, "Provision pause"));
}

#[test]
fn a_pause_container_failure_becomes_the_stop_reason_of_its_task() {
    let mut harness = Harness::of(awsvpc(json!([{"name": "app", "essential": true}])));
    let failure = Failure::new(FailureKind::Network, "no such link");
    harness.script.push(("Provision ~internal~ecs~pause", Outcome::Failed(failure)));
    assert_eq!(harness.run().report_lines(), ["STOPPED app=STOPPED"]);
    assert!(
        harness
            .task
            .stop_reason
            .as_ref()
            .unwrap()
            .starts_with("ContainerNetworkingError: no such link")
    );
    assert_eq!(harness.steps_taken("Start"), [PAUSE]);

    let mut harness = Harness::of(awsvpc(json!([{"name": "app", "essential": true}])));
    harness.run().exit(PAUSE, 137);
    assert_eq!(
        harness.reports.last().unwrap().reason.as_deref(),
        Some("The task's pause container has exited with code 137")
    );
}

#[test]
fn a_pause_container_alone_does_not_keep_a_task_running() {
    let mut harness = Harness::of(json!({"containers": [{"name": "job"}], "pidMode": "task"}));
    assert_eq!(harness.run().exit("job", 0).task.status, Status::Stopped);
    assert_eq!(harness.task.stop_reason, None);
}

#[test]
fn a_stop_does_not_wait_for_an_interface_that_may_never_come() {
    let mut harness = Harness::of(awsvpc(json!([{"name": "app"}])));
    while !harness.task.is_busy_with(1, Step::Provision) {
        harness.task.advance(harness.policy, harness.now);
        for (index, step) in harness.task.plan(|_, _| true, harness.policy, harness.now) {
            if step != Step::Provision {
                let outcome = harness.perform(index, step);
                harness.task.apply(index, outcome, harness.policy, harness.now);
            }
        }
    }
    harness.task.stop(StopCode::StoppedByEcs, "test");
    assert_eq!(harness.run().task.status, Status::Stopped);
}

#[test]
fn an_interface_has_its_primary_address_first_and_the_prefix_of_its_gateway() {
    let eni = Eni::parse(eni()).unwrap();
    let addresses: Vec<_> = eni.addresses().map(|address| address.to_string()).collect();
    assert_eq!(addresses, ["10.0.0.5/24", "10.0.0.6/24", "2001:db8::5/64"]);
    assert_eq!(eni.mac.to_string(), "0a:00:00:00:00:02");
}

#[test]
fn a_malformed_interface_is_refused_with_its_fault() {
    for (field, value, fault) in [
        ("ec2Id", json!(null), "ec2Id"),
        ("macAddress", json!("0a:00:00:00:00"), "MAC address"),
        ("macAddress", json!("00:00:00:00:00:00"), "MAC address"),
        ("subnetGatewayIpv4Address", json!("10.0.0.1"), "prefix length"),
        ("ipv4Addresses", json!([{"privateAddress": "10.0.0"}]), "IPv4 address"),
        ("ipv4Addresses", json!([]), "gateway"),
        ("privateDnsName", json!("a\n1.2.3.4 b"), "host name"),
        ("interfaceAssociationProtocol", json!("gre"), "protocol"),
        ("interfaceAssociationProtocol", json!("vlan"), "VLAN id"),
    ] {
        let mut eni = eni();
        eni[field] = value;
        let error = Eni::parse(eni).unwrap_err();
        assert!(error.contains(fault), "{field}: {error}");
    }
}

#[test]
fn in_bridge_mode_pause_containers_publish_and_the_proxy_goes_first() {
    let mut harness = Harness::of(connected(listeners()));
    assert_eq!(harness.task.spec.validate(), Ok(()));
    let published = |index| harness.task.spec.published_ports(index).len();
    assert_eq!([0, 1, 2, 3].map(published), [0, 0, 1, 2]);

    harness.run();
    assert_eq!(
        harness.steps_taken("Start"),
        ["~internal~ecs~pause-proxy", "~internal~ecs~pause-app", "proxy"]
    );
    harness
        .check_health("proxy", HealthStatus::Healthy, "")
        .task
        .stop(StopCode::StoppedByEcs, "test");
    assert_eq!(
        harness.run().steps_taken("Stop"),
        ["app", "proxy", "~internal~ecs~pause-app", "~internal~ecs~pause-proxy"]
    );
}

#[test]
fn a_task_read_again_or_from_its_label_has_the_same_ports_and_pause_containers() {
    let mut json = connected(listeners());
    json["elasticNetworkInterfaces"] = json!([eni()]);
    json["ipcMode"] = "task".into();
    let spec = Definition::parse(&json).unwrap().spec;
    let recovered = Definition::parse(&serde_json::from_str(&spec.outline).unwrap()).unwrap().spec;
    let shape = |spec: &TaskSpec| {
        let containers =
            spec.containers.iter().map(|on| (on.name.clone(), on.dependencies.clone()));
        (containers.collect::<Vec<_>>(), spec.eni.clone(), spec.service_connect.clone())
    };
    assert_eq!(shape(&recovered), shape(&spec));
    // Running proxies were told these ports, so no release may choose others.
    let ports: Vec<_> = spec.service_connect.unwrap().listeners().map(|on| on.port).collect();
    assert_eq!(ports, [47240, 9000, 47241]);
}

/// Stored tasks are expanded again by each release, and their progress is matched to the result. A release
/// that changed these lists would disown running containers.
#[test]
fn each_network_mode_expands_as_in_every_release() {
    let expand = |mut json: Value| {
        json["arn"] = json!(arn("t1"));
        let containers = Definition::parse(&json).unwrap().spec.containers;
        let lines = containers.iter().map(|container| {
            let network = container.network_of.map(|it| format!("in {}", containers[it].name));
            let dependencies = container.dependencies.iter();
            let after = dependencies.map(|on| format!("after {} {:?}", on.container, on.condition));
            let parts: Vec<_> =
                [container.name.clone()].into_iter().chain(network).chain(after).collect();
            parts.join(", ").replace(PAUSE, "pause")
        });
        lines.collect::<Vec<_>>()
    };
    let app = json!([{"name": "app", "image": "app:1"}]);
    for mode in ["bridge", "host", "none"] {
        assert_eq!(expand(json!({"containers": app, "networkMode": mode})), ["app"]);
    }
    assert_eq!(expand(awsvpc(app.clone())), ["app, in pause, after pause Provisioned", "pause"]);
    assert_eq!(
        expand(json!({"containers": app, "pidMode": "task"})),
        ["app, after pause~namespace Start", "pause~namespace"]
    );
    assert_eq!(
        expand(connected(listeners())),
        [
            "app, in pause-app, after proxy Healthy, after pause-app Provisioned",
            "proxy, in pause-proxy, after pause-proxy Provisioned, after pause-app Provisioned",
            "pause-app, after pause-proxy Start",
            "pause-proxy",
        ]
    );
    let mut connected_awsvpc = connected(listeners());
    connected_awsvpc["elasticNetworkInterfaces"] = json!([eni()]);
    assert_eq!(
        expand(connected_awsvpc),
        [
            "app, in pause, after proxy Healthy, after pause Provisioned",
            "proxy, in pause, after pause Provisioned",
            "pause",
        ]
    );
}

#[test]
fn a_malformed_service_connect_configuration_is_refused_with_its_fault() {
    let twice = json!([{"listenerName": "a", "listenerPort": 80}, {"listenerName": "b", "listenerPort": 80}]);
    for (config, fault) in [
        (json!({"ingressConfig": twice}), "port 80 is used twice"),
        (json!({"ingressConfig": [{"listenerPort": 70000}]}), "listenerPort"),
        (json!({"ingressConfig": [{}]}), "neither a name nor a port"),
        (json!({"egressConfig": {"listenerName": "out"}}), "virtual address"),
        (
            json!({"egressConfig": {"listenerName": "out", "vip": {"ipv4Cidr": "::/0"}}}),
            "IPv4 CIDR",
        ),
        (json!({"dnsConfig": [{"hostName": "db", "address": "db"}]}), "IP address"),
        (json!({"dnsConfig": [{"hostName": "a b", "address": "::1"}]}), "host name"),
    ] {
        let error = Definition::parse(&connected(config)).unwrap_err().to_string();
        assert!(error.contains("Service Connect") && error.contains(fault), "{error}");
    }
}

#[test]
fn the_names_in_a_service_connect_configuration_may_be_in_any_case() {
    let read = |config| Definition::parse(&connected(config)).unwrap().spec.service_connect;
    let config = json!({
        "ingressConfig": [{"listenerName": "In", "hostPort": 81}],
        "egressConfig": {"listenerName": "Out", "vip": {"ipv4Cidr": "127.255.0.0/16"}},
        "dnsConfig": [{"hostName": "Db", "address": "127.255.0.1"}],
    });
    let respelled = json!({
        "IngressConfig": [{"listenername": "In", "HostPort": 81}],
        "egressconfig": {"ListenerName": "Out", "VIP": {"ipv4CIDR": "127.255.0.0/16"}},
        "DNSConfig": [{"hostname": "Db", "Address": "127.255.0.1"}],
    });
    assert_eq!(read(respelled), read(config));
}
