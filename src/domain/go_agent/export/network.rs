//! The parts of the Go agent's records that describe awsvpc and Service Connect.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::HostFacts;
use crate::domain::task::{Eni, ProxyConfiguration, ServiceConnect, Task, TaskSpec};

const SOCKETS: &str = "/var/run/ecs/service_connect";
const STATS_REQUEST: &str =
    "http://localhost/stats/prometheus?usedonly&filter=metrics_extension&delta";
const DRAIN_REQUEST: &str = "http://localhost/drain_listeners?inboundonly";

pub fn add_to(record: &mut Value, task: &Task, host: &HostFacts) {
    record["NetworkMode"] = mode(&task.spec).into();
    if let Some(eni) = &task.spec.eni {
        let pause = task.spec.network_pause();
        let process =
            pause.and_then(|it| host.pause_processes.get(task.containers[it].docker_id()?));
        let address = task.bridge_address.filter(|_| task.is_live());
        record["ENI"] = json!([interface(eni)]);
        record["LocalIPAddress"] = json!(address);
        record["DefaultIfname"] = "eth0".into();
        record["NetworkNamespace"] = json!(process.map(|pid| format!("/host/proc/{pid}/ns/net")));
    }
    if let Some(proxy) = &task.spec.proxy {
        record["AppMesh"] = app_mesh(proxy);
    }
    if let Some(config) = &task.spec.service_connect {
        record["ServiceConnectConfig"] = service_connect(task, config);
    }
}

/// With this record, the Go agent removes the rules before it gives the ENI back.
fn app_mesh(proxy: &ProxyConfiguration) -> Value {
    let field = |(name, value): (&String, &String)| {
        let value = match name.as_str() {
            "AppPorts" | "EgressIgnoredIPs" | "EgressIgnoredPorts" => proxy.values(name).collect(),
            "IgnoredUID" | "IgnoredGID" | "ProxyIngressPort" | "ProxyEgressPort" => {
                json!(value.trim())
            }
            _ => return None,
        };
        Some((name.clone(), value))
    };
    proxy.properties.iter().filter_map(field).collect()
}

fn mode(spec: &TaskSpec) -> &str {
    match spec.eni {
        Some(_) => "awsvpc",
        None => spec
            .docker_network_mode()
            .filter(|mode| matches!(*mode, "host" | "none"))
            .unwrap_or("bridge"),
    }
}

fn interface(eni: &Eni) -> Value {
    let ipv4 =
        eni.ipv4.iter().enumerate().map(|(at, it)| json!({"Primary": at == 0, "Address": it}));
    let ipv6 =
        eni.ipv6.iter().enumerate().map(|(at, it)| json!({"Primary": at == 0, "Address": it}));
    let gateway = match eni.is_ipv6_only() {
        true => "SubnetGatewayIPV6Address",
        false => "SubnetGatewayIPV4Address",
    };
    json!({
        "ec2Id": eni.ec2_id, "MacAddress": eni.mac.to_string(), gateway: eni.gateway.to_string(),
        "IPV4Addresses": Value::from_iter(ipv4), "IPV6Addresses": Value::from_iter(ipv6),
        "PrivateDNSName": eni.hostname,
        "DomainNameServers": eni.name_servers, "DomainNameSearchList": eni.search_domains,
        "InterfaceAssociationProtocol": if eni.branch.is_some() { "vlan" } else { "default" },
        "InterfaceVlanProperties": eni.branch.map(|it| {
            json!({"VlanID": it.vlan_id.to_string(), "TrunkInterfaceMacAddress": it.trunk.to_string()})
        }),
    })
}

/// ecsd does not keep the ARN of an attachment that it has confirmed. The Go agent uses it only as a key.
pub fn eni_attachment(task: &Task, now: Timestamp) -> Option<Value> {
    let eni = task.spec.eni.as_ref().filter(|eni| eni.branch.is_none())?;
    let arn = task.spec.arn.as_str();
    Some(json!({
        "taskArn": arn, "attachmentArn": arn.replacen(":task/", ":attachment/", 1),
        "attachmentType": "task-eni", "macAddress": eni.mac.to_string(),
        "status": 1, "attachSent": true, "expiresAt": now,
    }))
}

fn service_connect(task: &Task, config: &ServiceConnect) -> Value {
    let ingress = config.ingress.iter().map(|it| {
        json!({
            "listenerName": it.listener.name, "listenerPort": it.listener.port,
            "interceptPort": it.intercept_port, "hostPort": it.host_port,
        })
    });
    let egress = config.egress.as_ref().map(|it| {
        let network = |is_ipv4| {
            let mut networks = it.virtual_networks.iter();
            networks.find(|it| it.addr().is_ipv4() == is_ipv4).map(ToString::to_string)
        };
        json!({
            "listenerName": it.listener.name, "listenerPort": it.listener.port,
            "vip": {"ipv4Cidr": network(true), "ipv6Cidr": network(false)},
        })
    });
    let hosts =
        config.hosts.iter().map(|(name, address)| json!({"hostName": name, "address": address}));
    let seen = task.network_observation(config.proxy).filter(|_| task.spec.eni.is_none());
    let on_bridge = seen.and_then(|seen| seen.networks.first());
    json!({
        "containerName": task.spec.containers[config.proxy].name,
        "ingressConfig": Value::from_iter(ingress), "egressConfig": egress,
        "dnsConfig": Value::from_iter(hosts),
        "runtimeConfig": {
            "adminSocketPath": format!("{SOCKETS}/{}/appnet_admin.sock", task.spec.arn.id()),
            "statsRequest": STATS_REQUEST, "drainRequest": DRAIN_REQUEST,
        },
        "networkConfig": {
            "scPauseIPv4Addr": on_bridge.map(|on| &on.ipv4),
            "scPauseIPv6Addr": on_bridge.and_then(|on| on.ipv6),
        },
    })
}

/// As JSON text, if the container is a Service Connect proxy.
pub fn chosen_listener_ports(spec: &TaskSpec, index: usize) -> Option<String> {
    let config = spec.service_connect.as_ref().filter(|config| config.proxy == index)?;
    Some(config.chosen_ports_json())
}
