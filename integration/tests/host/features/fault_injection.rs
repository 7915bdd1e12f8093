//! Fault injection's blackholes and refusals. Latency and loss need the virtual machine's kernel.

use ecsd_lab::host::{BEYOND_V4, BEYOND_V6, Builder};
use ecsd_lab::sim::{GATEWAY_V4, GATEWAY_V6};
use ecsd_lab::{Container, Eni, Host, Role, Task, wait};
use serde_json::{Value, json};

use super::assertions::is_advertised;
use crate::awsvpc::{self, attach_and_run, source_seen_at};
use crate::support::*;
use crate::takeover::hand_back::there_and_back;

pub const BLACKHOLE: &str = "network-blackhole-port";

pub fn with_faults(task: Task) -> Task {
    task.set("enableFaultInjection", true)
}

/// The endpoints of a task's container `app`, called from the host.
pub struct Faults<'a> {
    host: &'a Host,
    url: String,
}

impl<'a> Faults<'a> {
    pub fn of(host: &'a Host, task: &Task) -> Self {
        let container = host.inspect(task, "app");
        Self {
            host,
            url: format!("{}/fault/v1", variable(&container, "ECS_AGENT_URI").expect("a URL")),
        }
    }

    fn post(&self, fault: &str, action: &str, body: &str) -> (u16, String) {
        self.host.write("/tmp/fault.json", body);
        let url = &self.url;
        let reply = self.host.sh(&format!(
            "curl -sS -w '%{{http_code}}' -d @/tmp/fault.json {url}/{fault}/{action}"
        ));
        let (body, status) = reply.split_at(reply.len() - 3);
        (status.parse().expect("a status"), body.into())
    }

    /// Waits out the rate limit.
    pub fn call(&self, fault: &str, action: &str, body: &Value) -> (u16, Value) {
        let (status, body) = wait::value("the rate limit to pass", || {
            Some(self.post(fault, action, &body.to_string())).filter(|(status, _)| *status != 429)
        });
        (status, serde_json::from_str(&body).unwrap_or_else(|_| body.into()))
    }

    #[track_caller]
    pub fn expect(&self, fault: &str, action: &str, body: &Value, status: &str) {
        assert_eq!(
            self.call(fault, action, body),
            (200, json!({"Status": status})),
            "{fault}/{action}"
        );
    }

    #[track_caller]
    pub fn expect_error(&self, fault: &str, action: &str, body: &Value, code: u16, words: &str) {
        let (status, reply) = self.call(fault, action, body);
        assert_eq!(status, code, "{fault}/{action}: {reply}");
        assert_contains(text(&reply["Error"]), words);
    }
}

pub fn blackhole(direction: &str, port: u16, exempt: &[&str]) -> Value {
    json!({"Port": port, "Protocol": "tcp", "TrafficType": direction, "SourcesToFilter": exempt})
}

/// A dropped connection neither succeeds nor is refused.
#[track_caller]
pub fn assert_dropped(host: &Host, task: &Task, address: &str, port: u16) {
    let script = format!("timeout 1 nc {address} {port} </dev/null || echo $?");
    assert_eq!(host.exec(task, "app", &script), "143", "{address}, port {port}");
}

fn on_host(family: &str) -> Task {
    with_faults(Task::new(family).network("host")).container(Container::idle("app"))
}

/// Changes to IPv4 rules fail while `/run/fail` exists.
fn with_failing_iptables() -> Builder {
    const SCRIPT: &str = "#!/bin/sh\n[ ! -e /run/fail ] || { echo out of order >&2; exit 1; }\nexec /usr/sbin/iptables-restore \"$@\"\n";
    Host::builder().file("/usr/local/sbin/iptables-restore", SCRIPT)
}

fn chains(host: &Host) -> String {
    host.sh("{ iptables -S; ip6tables -S; } | sed -n 's/^-N \\(.*gress-\\)/\\1/p' | xargs")
}

#[test]
fn a_blackhole_drops_one_port_of_one_task_and_outlasts_the_agent_and_a_hand_back() {
    let (host, subnet) = awsvpc::start(Host::builder());
    let (eni, other_eni, role) = (Eni::new(5).dual_stack(), Eni::new(6), Role::new("app"));
    let (task, other) = (with_faults(awsvpc::web(&eni)).role(&role), awsvpc::web(&other_eni));
    attach_and_run(&host, &subnet, &task, &eni);
    attach_and_run(&host, &subnet, &other, &other_eni);
    let is_enabled = |task| {
        host.fetch(task, "app", "$ECS_CONTAINER_METADATA_URI_V4/task")["FaultInjectionEnabled"]
            .take()
    };
    assert_eq!([is_enabled(&task), is_enabled(&other)], [true, false]);
    wait::value("IPv6 to work", || {
        subnet.advertise_router();
        host.try_exec(&task, "app", &format!("wget -qO- http://[{BEYOND_V6}]/")).ok()
    });

    let (faults, egress) =
        (Faults::of(&host, &task), blackhole("egress", 80, &[BEYOND_V4, BEYOND_V6]));
    let start =
        format!("wget -qO- --post-data '{egress}' $ECS_AGENT_URI/fault/v1/{BLACKHOLE}/start");
    assert_eq!(host.exec(&task, "app", &start), r#"{"Status":"running"}"#);
    host.kill_agent();
    there_and_back(&host, "");
    faults.expect(BLACKHOLE, "status", &egress, "running");
    faults.expect(BLACKHOLE, "start", &egress, "running");
    for address in [GATEWAY_V4, GATEWAY_V6] {
        assert_dropped(&host, &task, address, 80);
    }
    assert_eq!(
        [BEYOND_V4, BEYOND_V6].map(|it| source_seen_at(&host, &task, it)),
        [eni.ipv4(), &eni.ipv6()]
    );
    assert_eq!(source_seen_at(&host, &other, GATEWAY_V4), other_eni.ipv4());
    host.ecs.refresh_credentials(&task, &role);
    wait::until("the task's keys", || {
        host.get(&format!("{TASK_ENDPOINT}/v2/credentials/{}", role.id)).status == 200
    });
    assert_eq!(own_credentials(&host, &task), served(&role));
    faults.expect(BLACKHOLE, "stop", &egress, "stopped");
    assert_eq!(source_seen_at(&host, &task, GATEWAY_V4), eni.ipv4());
    assert_eq!(source_seen_at(&host, &task, GATEWAY_V6), eni.ipv6());

    // For ingress, an exempt address is the caller's.
    faults.expect(BLACKHOLE, "start", &blackhole("ingress", 80, &[GATEWAY_V4]), "running");
    assert_eq!(subnet.get(eni.ipv4(), 80), "app:80");
    assert_dropped(&host, &other, eni.ipv4(), 80);
    faults.expect(BLACKHOLE, "status", &egress, "not-running");
    faults.expect(BLACKHOLE, "stop", &egress, "stopped");
    assert_eq!(chains(&host), "");
}

#[test]
fn a_fault_on_the_hosts_network_is_removed_when_its_task_stops() {
    let host = Host::builder().start();
    let (first, second, third) = (on_host("first"), on_host("second"), on_host("third"));
    for (task, port) in [(&first, 81), (&second, 82), (&third, 82)] {
        host.ecs.run(task);
        Faults::of(&host, task).expect(
            BLACKHOLE,
            "start",
            &blackhole("ingress", port, &[]),
            "running",
        );
    }
    assert_dropped(&host, &second, "127.0.0.1", 81);
    host.kill_agent();
    for task in [&first, &second] {
        host.ecs.stop(task);
    }
    host.await_sh("! iptables -S ingress-tcp-81");
    assert_eq!(chains(&host), "ingress-tcp-82 ingress-tcp-82");
    assert_dropped(&host, &third, "127.0.0.1", 82);

    // This fault cuts off the agent itself, as it restarts.
    there_and_back(&host, "");
    Faults::of(&host, &third).expect(BLACKHOLE, "start", &blackhole("egress", 443, &[]), "running");
    host.sh("systemctl restart --no-block ecs");
    host.end_container(&third, "app", 0);
    host.ecs.await_stopped(&third);
    wait::until("every fault to be removed", || chains(&host).is_empty());
}

#[test]
fn a_fault_spares_the_agents_port_and_goes_with_its_task_despite_failures_and_later_tasks() {
    let host = with_failing_iptables()
        .file(
            "/usr/local/sbin/ip6tables-restore",
            "#!/bin/sh\n[ ! -e /run/no-ipv6 ] && exec /usr/sbin/ip6tables-restore \"$@\"\n",
        )
        .start();
    let (first, later) = (on_host("first"), on_host("later"));
    host.ecs.run(&first);
    host.sh("touch /run/no-ipv6");
    for direction in ["ingress", "egress"] {
        let fault = blackhole(direction, 51679, &[]);
        Faults::of(&host, &first).expect(BLACKHOLE, "start", &fault, "running");
        Faults::of(&host, &first).expect(BLACKHOLE, "status", &fault, "running");
    }

    // After a takeover, no owner is recorded.
    host.sh("rm /run/no-ipv6; systemctl stop ecs; rm /run/ecsd/host-network-faults");
    host.restart_agent();
    host.ecs.run(&later);
    host.sh("touch /run/fail");
    host.ecs.stop(&first);
    assert_eq!(chains(&host), "egress-tcp-51679 ingress-tcp-51679");
    host.sh("rm /run/fail");
    wait::until("both faults to be removed", || chains(&host).is_empty());
}

#[test]
fn a_request_that_cannot_be_met_gets_the_cause_and_leaves_nothing() {
    const NO_NETEM: &str =
        "#!/bin/sh\necho 'Error: Specified qdisc kind is unknown.' >&2; exit 1\n";
    let host = with_failing_iptables().file("/usr/local/sbin/tc", NO_NETEM).start();
    assert!(!is_advertised(&host, "ecs.capability.fault-injection"));
    let task = on_host("host");
    let (bridged, plain) = (with_faults(Task::idle("bridged")), Task::idle("plain"));
    for task in [&task, &bridged, &plain] {
        host.ecs.run(task);
    }
    let (faults, valid) = (Faults::of(&host, &task), blackhole("egress", 81, &[]));
    Faults::of(&host, &bridged).expect_error(
        BLACKHOLE,
        "start",
        &valid,
        400,
        "bridge mode is not supported",
    );
    Faults::of(&host, &plain).expect_error(BLACKHOLE, "start", &valid, 400, "is not enabled");
    let unknown = Faults { host: &host, url: format!("{TASK_ENDPOINT}/api/unknown/fault/v1") };
    unknown.expect_error(BLACKHOLE, "start", &valid, 404, "endpoint ID");
    assert_eq!(host.get(&format!("{}/{BLACKHOLE}/stop", faults.url)).status, 405);

    let latency = json!({"DelayMilliseconds": 1, "JitterMilliseconds": 0, "Sources": vec!["198.18.0.0/24"; 1000]});
    faults.expect_error("network-latency", "start", &latency, 500, "sch_netem");
    faults.expect_error(
        "network-packet-loss",
        "status",
        &Value::Null,
        500,
        "qdisc kind is unknown",
    );
    faults.expect_error(
        BLACKHOLE,
        "status",
        &blackhole("egress", 81, &["::1 -j ACCEPT"]),
        400,
        "SourcesToFilter",
    );
    wait::until("status 429", || faults.post(BLACKHOLE, "status", "").0 == 429);

    // The IPv6 rules are in place by the time that the IPv4 ones fail.
    host.sh("touch /run/fail");
    faults.expect_error(BLACKHOLE, "start", &valid, 500, "out of order");
    assert_eq!(chains(&host), "");
    host.sh("rm /run/fail");
    faults.expect(BLACKHOLE, "start", &valid, "running");
    assert_dropped(&host, &task, "127.0.0.1", 81);
}
