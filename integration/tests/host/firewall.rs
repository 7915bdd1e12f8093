//! The rules that lead 169.254.170.2 to the agent, and shield its ports.

use ecsd_lab::{Host, Role, Task, wait};

use crate::support::*;

/// Upstream's rules and one against forged loopback senders, in the order in which `iptables -S` lists them.
const RULES: &str = "\
-A INPUT -i docker0 -p tcp -m tcp --dport 51678 -j ACCEPT
-A INPUT ! -i lo -p tcp -m tcp --dport 51678 -j DROP
-A INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A INPUT -s 127.0.0.0/8 ! -i lo -j DROP
-A PREROUTING -d 169.254.170.2/32 -p tcp -m tcp --dport 80 -j DNAT --to-destination 127.0.0.1:51679
-A OUTPUT -d 169.254.170.2/32 -p tcp -m tcp --dport 80 -j REDIRECT --to-ports 51679";

/// The rules of the chains that the agent uses, less Docker's.
fn rules(host: &Host) -> String {
    host.sh("{ iptables -S INPUT; iptables -t nat -S PREROUTING; iptables -t nat -S OUTPUT; } | sed '/^-P/d; /DOCKER/d'")
}

fn route_localnet(host: &Host) -> String {
    host.sh("sysctl -n net.ipv4.conf.all.route_localnet")
}

/// It is READY=1 that waits for the rules, and not the connection to ECS.
fn ready_host() -> Host {
    let host = Host::builder().start();
    host.await_sh("systemctl is-active ecs");
    host
}

#[test]
fn the_rules_are_made_once_however_often_the_agent_starts_and_go_when_it_stops() {
    let host = ready_host();
    assert_eq!(rules(&host), RULES);
    assert_eq!(route_localnet(&host), "1");
    host.restart_agent();
    host.kill_agent();
    assert_eq!(rules(&host), RULES);

    host.sh("systemctl stop ecs");
    wait::until("the rules to go", || rules(&host).is_empty());
    host.restart_agent();
    assert_eq!(rules(&host), RULES);
}

#[test]
fn port_51678_is_shielded_on_ipv6_too_and_a_stop_leaves_loopback_unexposed() {
    let host = ready_host();
    let ipv6_rules = || host.sh("ip6tables -S INPUT | sed /^-P/d");
    assert_eq!(ipv6_rules().lines().collect::<Vec<_>>(), RULES.lines().take(2).collect::<Vec<_>>());

    host.sh("systemctl stop ecs");
    wait::until("the IPv6 rules to go", || ipv6_rules().is_empty());
    wait::until("route_localnet to be reset", || route_localnet(&host) == "0");
}

#[test]
fn flushed_rules_come_back_in_their_order() {
    let host = Host::builder().start();
    let role = Role::new("app");
    let task = Task::idle("web").role(&role);
    host.ecs.run(&task);

    for damage in [
        "iptables -F INPUT; iptables -t nat -F PREROUTING; iptables -t nat -F OUTPUT",
        // Put back at the top, this rule would hide the one that lets containers in.
        "iptables -D INPUT ! -i lo -p tcp --dport 51678 -j DROP",
    ] {
        host.sh(damage);
        wait::until(&format!("the rules to return after `{damage}`"), || {
            let rules = rules(&host);
            let position = |rule| rules.lines().position(|line| line == rule);
            let positions: Option<Vec<_>> = RULES.lines().map(position).collect();
            positions.is_some_and(|at| at[0] < at[1])
                && rules.lines().count() == RULES.lines().count()
        });
        assert_eq!(own_credentials(&host, &task), served(&role));
    }
    assert_eq!(host.unit("NRestarts"), "0");
}
