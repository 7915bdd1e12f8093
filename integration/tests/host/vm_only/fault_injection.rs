//! The delay and loss that a peer in the subnet measures under a latency or packet loss fault.

use std::net::UdpSocket;
use std::thread;
use std::time::{Duration, Instant};

use ecsd_lab::host::{BEYOND_V4, Network};
use ecsd_lab::sim::{GATEWAY_V4, GATEWAY_V6};
use ecsd_lab::{Container, Eni, Host, Subnet, Task, wait};
use serde_json::{Value, json};

use crate::awsvpc::{self, attach_and_run};
use crate::features::assertions::assert_capabilities;
use crate::features::fault_injection::{Faults, with_faults};
use crate::support::*;
use crate::takeover::hand_back::there_and_back;

const LATENCY: &str = "network-latency";
const LOSS: &str = "network-packet-loss";
const FLOWS: usize = 400;
const DELAY: Duration = Duration::from_millis(500);

/// Sends a datagram from each of many ports. Returns the time that each took, of those that arrived.
fn measure(from: &Network, subnet: &Subnet, address: &str) -> Vec<Duration> {
    let bind = |address| UdpSocket::bind((address, 0)).expect("bind a socket");
    let peer = subnet.network.enter(|| bind(address));
    peer.set_read_timeout(Some(3 * DELAY)).expect("set a timeout");
    let (to, began) = (peer.local_addr().expect("an address"), Instant::now());
    let any = if to.is_ipv4() { "0.0.0.0" } else { "::" };
    let senders = from.enter(|| Vec::from_iter((0..FLOWS).map(|_| bind(any))));
    let receiver = thread::spawn(move || {
        let (mut delays, mut sent_at) = (Vec::new(), [0; 8]);
        while delays.len() < FLOWS && peer.recv(&mut sent_at).is_ok() {
            delays.push(began.elapsed() - Duration::from_micros(u64::from_le_bytes(sent_at)));
        }
        delays
    });
    for sender in &senders {
        let now = u64::try_from(began.elapsed().as_micros()).expect("a short time");
        sender.send_to(&now.to_le_bytes(), to).expect("send a datagram");
        // Paced, so that no queue overflows.
        thread::sleep(Duration::from_millis(1));
    }
    receiver.join().expect("receive")
}

/// The percentages of the flows that were delayed, and that were lost.
fn impact(from: &Network, subnet: &Subnet, address: &str) -> (usize, usize) {
    let delays = measure(from, subnet, address);
    let mut late = Vec::from_iter(delays.iter().filter(|&&delay| delay >= DELAY));
    late.sort();
    let median = late.get(late.len() / 2);
    println!(
        "{address}: {} of {FLOWS} arrived, {} late, by a median of {median:?}",
        delays.len(),
        late.len()
    );
    assert!(median.is_none_or(|&&median| median < DELAY + DELAY / 10));
    (late.len() * 100 / FLOWS, (FLOWS - delays.len()) * 100 / FLOWS)
}

fn latency(more: Value) -> Value {
    let mut body = json!({"DelayMilliseconds": DELAY.as_millis(), "JitterMilliseconds": 0});
    body.as_object_mut().expect("an object").extend(more.as_object().expect("an object").clone());
    body
}

#[test]
fn an_awsvpc_tasks_packets_are_delayed_or_lost_as_it_asks() {
    let (host, subnet) = awsvpc::start(Host::builder());
    assert_capabilities(&host, &["fault-injection"]);
    let eni = Eni::new(5).dual_stack();
    let task = with_faults(awsvpc::web(&eni));
    attach_and_run(&host, &subnet, &task, &eni);
    let (faults, inside, none) =
        (Faults::of(&host, &task), host.network_of(&task, "app"), Value::Null);
    let impact = |address| impact(&inside, &subnet, address);
    wait::until("IPv6 to work", || impact(GATEWAY_V6) == (0, 0));

    let all_ipv4 = latency(json!({"Sources": ["0.0.0.0/0"], "SourcesToFilter": [BEYOND_V4]}));
    faults.expect(LATENCY, "start", &all_ipv4, "running");
    assert_eq!([GATEWAY_V4, BEYOND_V4, GATEWAY_V6].map(impact), [(100, 0), (0, 0), (0, 0)]);
    let ping = host.exec(
        &task,
        "app",
        &format!("ping -c 1 {GATEWAY_V4} | sed -n 's/.*time=\\([0-9]*\\).*/\\1/p'"),
    );
    assert!(ping.parse::<u128>().unwrap() >= DELAY.as_millis(), "{ping}");

    host.kill_agent();
    there_and_back(&host, "");
    let loss = json!({"LossPercent": 30, "Sources": [GATEWAY_V4]});
    faults.expect_error(LOSS, "start", &loss, 409, "already one network latency fault");
    faults.expect(LOSS, "stop", &none, "stopped");
    faults.expect(LATENCY, "status", &none, "running");
    let more = json!({"Sources": [GATEWAY_V6], "SourcesToFilter": [GATEWAY_V4]});
    faults.expect_error(LOSS, "add-sources", &more, 404, "no network packet loss fault");
    faults.expect(LATENCY, "add-sources", &more, "running");
    assert_eq!([GATEWAY_V4, GATEWAY_V6].map(impact), [(0, 0), (100, 0)]);
    faults.expect(LATENCY, "stop", &none, "stopped");
    assert_eq!(impact(GATEWAY_V6), (0, 0));

    // The bounds are over five standard deviations wide.
    faults.expect(LOSS, "start", &loss, "running");
    assert!(matches!(impact(GATEWAY_V4), (0, 18..=42)));
    faults.expect(LOSS, "stop", &none, "stopped");
    faults.expect(
        LATENCY,
        "start",
        &latency(json!({"Sources": [GATEWAY_V4], "FlowsPercent": 35})),
        "running",
    );
    assert!(matches!(impact(GATEWAY_V4), (22..=48, 0)));
}

#[test]
fn on_the_hosts_network_a_start_is_all_or_nothing_and_ends_with_its_task() {
    let host = Host::builder().start();
    let subnet = Subnet::new(&host);
    subnet.plug(&Eni::new(2));
    host.sh(&format!(
        "ip address add 198.18.0.2/24 dev ens2; ip link set ens2 up; ip route add default via {GATEWAY_V4} proto static
        ip link add second up type veth peer name far; ip link set far up; ip route add default dev second metric 9
        tc qdisc add dev second root handle 7: pfifo"
    ));
    let task = with_faults(Task::new("host").network("host")).container(Container::idle("app"));
    host.ecs.run(&task);
    let (faults, body) = (Faults::of(&host, &task), latency(json!({"Sources": [BEYOND_V4]})));
    let roots = || {
        host.sh(
            "tc qdisc show | awk '$3 != \"0:\" && $6 == \"root\" { print $2, $5 }' | sort | xargs",
        )
    };

    // The second link has an operator's own root, so the first link's tree must go again.
    faults.expect_error(LATENCY, "start", &body, 500, "tc failed");
    assert_eq!(roots(), "pfifo second");
    // This is what a failed start leaves under upstream.
    host.sh(
        "tc qdisc replace dev second root handle 1: prio priomap 2 2 2 2 2 2 2 2 2 2 2 2 2 2 2 2",
    );
    faults.expect(LATENCY, "status", &Value::Null, "not-running");
    faults.expect(LATENCY, "start", &body, "running");
    assert_eq!(roots(), "prio ens2 prio second");
    assert_eq!(impact(&host.network, &subnet, BEYOND_V4), (100, 0));

    host.kill_agent();
    host.ecs.stop(&task);
    wait::until("the fault to be removed", || roots().is_empty());
    assert_eq!(impact(&host.network, &subnet, BEYOND_V4), (0, 0));
    prove_agent_works(&host);
}
