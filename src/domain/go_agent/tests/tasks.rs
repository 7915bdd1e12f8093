//! How each kind of record is imported.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use crate::domain::config::Config;
use crate::domain::task::tests::definition;
use crate::domain::task::*;

const PAUSE: &str = "~internal~ecs~pause";

#[track_caller]
fn import(fields: Value) -> Task {
    let GoAgentState { mut tasks, import_errors, .. } = Sample::new().task("t1", fields).state();
    assert_eq!(import_errors, [""; 0]);
    let (task, stored) = tasks.remove(0);
    assert!(!stored.contains(SECRET), "{stored}");
    task
}

fn reports(mut task: Task) -> Vec<Report> {
    task.reinspect_all();
    task.advance((&Config::default().tasks).into(), time(NOW))
}

fn stopped(name: &str, fields: Value) -> Value {
    with(with(running(name), json!({"KnownStatus": "STOPPED", "KnownExitCode": 3})), fields)
}

/// An awsvpc task with Service Connect, whose pause container runs.
fn connected() -> Value {
    let pause = json!({"IsInternal": "CNI_PAUSE", "KnownStatus": "RESOURCES_PROVISIONED"});
    let proxy = json!({
        "healthCheckType": "docker", "dockerConfig": {"config": r#"{"Healthcheck": {}}"#},
        "environment": {"APPNET_LISTENER_PORT_MAPPING": r#"{"out": 40001}"#},
    });
    json!({
        "KnownStatus": "NONE", "SentStatus": "NONE", "NetworkMode": "awsvpc",
        "LocalIPAddress": "169.254.172.9",
        "Containers": [pending("app"), with(pending("proxy"), proxy), with(running(PAUSE), pause)],
        "ENI": [{
            "ec2Id": "eni-1", "MacAddress": "0a:00:00:00:00:05", "PrivateDNSName": "host.internal",
            "IPV4Addresses": [{"Primary": true, "Address": "10.0.0.5"}],
            "IPV6Addresses": [{"Primary": true, "Address": "2001:db8::5"}],
            "SubnetGatewayIPV4Address": "10.0.0.1/24", "DomainNameServers": ["10.0.0.2"],
            "DomainNameSearchList": ["internal"], "InterfaceAssociationProtocol": "vlan",
            "InterfaceVlanProperties": {"VlanID": "4", "TrunkInterfaceMacAddress": "0a:00:00:00:00:02"},
        }],
        "ServiceConnectConfig": {
            "containerName": "proxy",
            "ingressConfig": [{"listenerName": "in", "listenerPort": 9000}],
            "egressConfig": {"listenerName": "out", "listenerPort": 40001, "vip": {"ipv4Cidr": "127.255.0.0/16"}},
        },
    })
}

#[test]
fn the_instance_and_a_running_task_are_kept_and_nothing_is_said_again() {
    let state = Sample::with_task().state();
    let Identity { cluster, instance_arn, zone, placement, .. } = state.identity.unwrap();
    assert_eq!((cluster.as_str(), &*instance_arn), ("blue", INSTANCE));
    assert_eq!((&*placement.region, zone.as_deref()), ("eu-west-1", Some("eu-west-1a")));
    assert_eq!(placement.ec2_instance_id.as_deref(), Some("i-1"));
    assert_eq!((state.manifest_timeline, state.last_activity), (Some(7), Some(time(EARLIER))));

    let (task, app) = (&state.tasks[0].0, &state.tasks[0].0.containers[0]);
    assert_eq!((task.stage(), task.admitted), (TaskStage::Running, true));
    assert_eq!((&*app.docker_name, app.docker_id()), ("ecs-web-7-app-abc", Some("id-app")));
    assert_eq!(app.endpoint_id.expose(), "endpoint-app");
    assert_eq!(reports(task.clone()), []);
}

#[test]
fn a_waiting_task_has_the_definition_that_ecs_sent() {
    let alike = json!({
        "environment": {"A": "1"}, "healthCheckType": "docker",
        "dockerConfig": {"config": r#"{"Healthcheck": {}}"#, "hostConfig": "{}", "version": "1.25"},
        "mountPoints": [{"sourceVolume": "etc", "containerPath": "/e", "readOnly": true}],
        "restartPolicy": {"enabled": true, "ignoredExitCodes": [0], "restartAttemptPeriod": 60},
        "environmentFiles": [{"type": "s3", "value": "arn"}],
        "registryAuthentication": {"type": "ecr", "ecrAuthData": {"region": "r", "useExecutionRole": true}},
        "managedAgents": [{"name": "ExecuteCommandAgent", "properties": {"sessionLimit": "5"}}],
        "overrides": {"command": ["other"]},
    });
    let theirs = json!({
        "ContainerArn": "c", "Cpu": 5, "Memory": 6, "Command": ["x"], "EntryPoint": ["y"],
        "StartTimeout": 7, "StopTimeout": 8, "LogsAuthStrategy": "ExecutionRole",
        "portMappings": [
            {"ContainerPort": 80, "ContainerPortRange": "", "HostPort": 81, "Protocol": "udp"},
            {"ContainerPort": 0, "ContainerPortRange": "90-91", "HostPort": 0, "Protocol": "tcp"},
        ],
    });
    let sent = json!({
        "name": "app", "essential": true,
        "containerArn": "c", "cpu": 5, "memory": 6, "command": ["x"], "entryPoint": ["y"],
        "startTimeout": 7, "stopTimeout": 8, "logsAuthStrategy": "ExecutionRole",
        "portMappings": [
            {"containerPort": 80, "hostPort": 81, "protocol": "udp"},
            {"containerPortRange": "90-91"},
        ],
    });
    let both = json!({
        "volumes": [{"name": "etc", "type": "host", "host": {"sourcePath": "/etc"}}],
        "associations": [{"type": "gpu", "name": "GPU-1", "containers": ["app"]}],
    });
    let theirs = json!({
        "Containers": [with(with(pending("app"), alike.clone()), theirs)],
        "Cpu": 0.5, "Memory": 64, "PidMode": "task", "ServiceName": "s", "LaunchType": "EC2",
        "KnownStatus": "NONE", "SentStatus": "NONE",
    });
    let sent = json!({
        "containers": [with(alike, sent)],
        "cpu": 0.5, "memory": 64, "pidMode": "task", "serviceName": "s", "launchType": "EC2",
    });
    let task = import(with(theirs, both.clone()));
    let expected = definition("t1", with(sent, both)).spec;
    assert_eq!(*task.spec, TaskSpec { outline: task.spec.outline.clone(), ..expected });
    assert_eq!(task.stage(), TaskStage::Waiting);
}

#[test]
fn secrets_that_were_fetched_for_a_container_not_yet_made_are_dropped() {
    let app = json!({
        "environment": {"PLAIN": "1", "PASSWORD": SECRET},
        "secrets": [{"name": "PASSWORD", "target": ""}, {"name": "key", "target": "LOG_DRIVER"}],
    });
    let router =
        json!({"firelensConfiguration": {"type": "fluentbit"}, "environment": {"key_1": SECRET}});
    let task =
        import(json!({"Containers": [with(pending("router"), router), with(pending("app"), app)]}));
    assert_eq!(task.spec.containers[1].environment, [("PLAIN".into(), "1".into())].into());
}

#[test]
fn the_id_that_containers_have_outranks_the_tasks() {
    let variables = json!({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2/credentials/first"});
    let app = with(running("app"), json!({"environment": variables}));
    let task = import(
        json!({"Containers": [app], "credentialsID": "later", "executionCredentialsID": "e"}),
    );
    assert_eq!(task.task_role, Some(CredentialsId::new("first")));
    assert_eq!(task.execution_role, Some(CredentialsId::new("e")));
}

#[test]
fn a_stop_is_reported_only_if_upstream_had_not() {
    let error = json!({"ApplyingError": {"name": "OutOfMemoryError", "error": "killed"}});
    let fields = json!({"KnownStatus": "STOPPED", "Containers": [stopped("app", error)]});
    let told = import(with(fields.clone(), json!({"SentStatus": "STOPPED"})));
    assert_eq!((told.stopped_at, reports(told)), (Some(time(EARLIER)), Vec::new()));

    let [report] = &reports(import(fields))[..] else { panic!("not one report") };
    let [app] = &report.containers[..] else { panic!("{report:?}") };
    assert_eq!((report.status, app.exit_code), (ReportedStatus::Stopped, Some(3)));
    assert_eq!(app.reason.as_deref(), Some("OutOfMemoryError: killed"));
}

#[test]
fn an_essential_exit_stops_the_task_but_an_old_error_or_exit_code_does_not() {
    let both = |other| import(json!({"Containers": [running("app"), other]}));
    assert_eq!(both(stopped("other", json!({}))).stage(), TaskStage::Stopping);
    assert_eq!(both(stopped("other", json!({"Essential": false}))).stage(), TaskStage::Running);

    let past = json!({
        "ApplyingError": {"name": "CannotPullContainerError", "error": "the cache was used"},
        "KnownExitCode": 1, "restartTracker": {"restartCount": 2},
    });
    let other = both(with(running("other"), past)).containers.remove(1);
    assert_eq!((other.failure, other.exit_code, other.restarts), (None, None, 2));
}

#[test]
fn the_network_and_the_listeners_ports_are_as_upstream_left_them() {
    let task = import(connected());
    assert_eq!(task.bridge_address, Some([169, 254, 172, 9].into()));
    assert_eq!(task.spec.index_of(PAUSE), Some(2));
    assert!(task.containers[2].is_provisioned && task.stage() == TaskStage::Starting);
    let eni = Eni {
        ec2_id: "eni-1".into(),
        mac: "0a:00:00:00:00:05".parse().unwrap(),
        ipv4: vec![[10, 0, 0, 5].into()],
        ipv6: vec!["2001:db8::5".parse().unwrap()],
        gateway: "10.0.0.1/24".parse().unwrap(),
        hostname: Some("host.internal".into()),
        name_servers: vec!["10.0.0.2".into()],
        search_domains: vec!["internal".into()],
        branch: Some(Branch { trunk: "0a:00:00:00:00:02".parse().unwrap(), vlan_id: 4 }),
    };
    assert_eq!(task.spec.eni, Some(eni));
    let listeners = task.spec.service_connect.as_ref().unwrap().listeners();
    let ports: Vec<_> = listeners.map(|it| (it.port, it.is_chosen_by_agent)).collect();
    assert_eq!(ports, [(9000, false), (40001, true)]);
}

#[test]
fn volumes_keep_their_names_and_efs_is_ours_to_mount_only_if_upstream_had_not_made_it() {
    let resource = |name: &str, status: &str, options: Value| {
        let docker = json!({"dockerVolumeName": format!("{name}-abc"), "driverOpts": options});
        json!({"name": name, "knownStatus": status, "dockerVolumeConfiguration": docker})
    };
    let efs = |name| json!({"name": name, "type": "efs", "efsVolumeConfiguration": {}});
    let plugins =
        json!({"device": "fs-1:/a:b", "o": "tls,tlsport=7,iam,awscredsuri=/x,accesspoint=p"});
    let ebs = json!({"volumeId": "vol-1", "volumeName": "disk", "sourceVolumeHostPath": "d"});
    let task = import(json!({
        "Containers": [running("app")],
        "volumes": [
            {"name": "scratch", "type": "host", "host": {"hostPath": "scratch-abc"}},
            efs("made"), efs("secure"), efs("plain"),
            {"name": "disk", "type": "amazonebs", "ebsVolumeConfiguration": ebs},
        ],
        "resources": {"dockerVolume": [
            resource("scratch", "CREATED", json!({})),
            resource("made", "CREATED", plugins.clone()),
            resource("secure", "NONE", plugins),
            resource("plain", "NONE", json!({"device": ":/c", "o": "addr=fs-2.efs.example,hard"})),
        ]},
    }));
    let volumes = &task.spec.volumes;
    let efs = |name: &str| match &volumes[name] {
        VolumeSource::Efs(volume) => volume.clone(),
        other => panic!("{other:?}"),
    };
    assert!(matches!(&volumes["scratch"], VolumeSource::Scoped(it) if it.name == "scratch-abc"));
    assert!(
        matches!(&volumes["disk"], VolumeSource::Ebs(it) if it.mount_point().unwrap() == "/mnt/ecs/ebs/d")
    );
    assert!(efs("made").is_inherited && efs("made").docker_name == "made-abc");
    assert_eq!((&*efs("plain").file_system, efs("plain").root.as_deref()), ("fs-2", Some("/c")));
    let secure = EfsVolume {
        service: crate::domain::task::FileService::Efs,
        docker_name: efs("secure").docker_name,
        is_inherited: false,
        file_system: "fs-1".into(),
        root: Some("/a:b".into()),
        uses_tls: true,
        tls_port: Some(7),
        uses_task_role: true,
        access_point: Some("p".into()),
    };
    assert_eq!(efs("secure"), secure);
}

#[test]
fn only_attachments_that_still_need_handling_are_kept() {
    const LATER: &str = "2031-01-01T00:00:00Z";
    let volume = json!({"AttachmentType": "amazonebs", "AttachmentProperties": {"volumeId": "v"}});
    let interface = json!({"attachmentType": "task-eni", "macAddress": "0a:00:00:00:00:05"});
    let mut sample = Sample::with_task();
    for (bucket, what, name, task, is_sent, expiry) in [
        ("eniattachments", &interface, "awaited", "t2", false, LATER),
        ("eniattachments", &interface, "confirmed", "t2", true, LATER),
        ("eniattachments", &interface, "expired", "t2", false, EARLIER),
        ("resattachments", &volume, "in-use", "t1", true, LATER),
        ("resattachments", &volume, "unclaimed", "t2", true, EARLIER),
    ] {
        let fields = json!({
            "attachmentArn": name, "taskArn": arn(task), "attachSent": is_sent, "expiresAt": expiry,
        });
        sample = sample.put(bucket, name, &with(what.clone(), fields));
    }
    let kept: Vec<_> = sample.state().attachments.into_iter().map(|it| it.arn).collect();
    assert_eq!(kept, ["awaited", "unclaimed"]);
}

#[test]
fn a_containers_own_record_wins_and_a_bad_one_costs_only_itself() {
    let fresh = json!({"DockerName": "fresh", "Container": stopped("app", json!({}))});
    let state = Sample::with_task()
        .put("containers", "t1-app", &fresh)
        .task("t2", json!({"Containers": [running("app")]}))
        .put_text("containers", "t2-app", "{")
        .task("t3", json!({"KnownStatus": SECRET}))
        .task("relay", json!({"IsInternal": true}))
        .put_text("images", "sha256:1", "7")
        .state();
    let apps = state.tasks.iter().map(|(task, _)| &task.containers[0]);
    let apps: Vec<_> = apps.map(|app| (app.status, app.docker_id())).collect();
    assert_eq!(apps, [(Status::Stopped, Some("id-app")), (Status::Running, Some("id-app"))]);
    let [container, task, image] = &state.import_errors[..] else {
        panic!("{:?}", state.import_errors)
    };
    assert!(container.contains("container t2-app") && image.contains("image sha256:1"));
    assert!(task.contains("task t3") && task.contains("KnownStatus") && !task.contains(SECRET));
}

/// The pointer to every value in a record.
fn places(json: &Value, at: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match json {
        Value::Object(fields) => fields.iter().map(|(name, it)| (name.clone(), it)).collect(),
        Value::Array(items) => items.iter().zip(0..).map(|(it, n)| (n.to_string(), it)).collect(),
        _ => Vec::new(),
    };
    let each = children.into_iter().map(|(name, child)| (format!("{at}/{name}"), child));
    each.flat_map(|(at, child)| [places(child, &at), vec![at]].concat()).collect()
}

proptest! {
    #[test]
    fn a_task_with_any_value_out_of_place_is_driven_or_lost_and_no_other_with_it(
        place in any::<Index>(),
        value in select(vec![
            json!(null), json!(-1), json!(true), json!(""), json!("STOPPED"), json!("app"), json!([]),
            json!([7]), json!({}),
        ]),
    ) {
        let mut fields = connected();
        let places = places(&fields, "");
        *fields.pointer_mut(place.get::<String>(&places)).unwrap() = value;
        let state = Sample::with_task().task("t2", fields).state();
        prop_assert_eq!(state.tasks[0].0.stage(), TaskStage::Running);
        prop_assert!(state.tasks.len() == 2 || !state.import_errors.is_empty());
        for (mut task, _) in state.tasks {
            let policy = (&Config::default().tasks).into();
            task.advance(policy, time(NOW));
            task.plan(|_, _| true, policy, time(NOW));
        }
    }
}
