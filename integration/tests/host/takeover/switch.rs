//! The requests of tasks while `ecsd install` replaces a running upstream.

use ecsd_lab::sim::REGISTER;
use ecsd_lab::{Container, Fault, Host, Role, Task};
use serde_json::json;

use super::upstream::Upstream;
use crate::support::*;
use crate::traffic::Traffic;

const REPLIES: &str = "/srv/upstream";
/// Like `ecs-init`, it is slow to stop, and then removes its redirect and route and turns `route_localnet` off.
const UNIT: &str = "[Service]
ExecStartPre=/usr/local/bin/redirect -A 1 add
ExecStart=/bin/busybox httpd -f -p 127.0.0.1:51679 -h /srv/upstream
ExecStopPost=/usr/local/bin/redirect -D 0 delete
ExecStopPost=/bin/sh -c 'sleep 2; while [ -e /run/hold ]; do sleep 0.1; done'
";
const REDIRECT: &str = r#"#!/bin/sh -e
to='-p tcp -d 169.254.170.2 --dport 80'
iptables -w -t nat "$1" PREROUTING $to -j DNAT --to-destination 127.0.0.1:51679
iptables -w -t nat "$1" OUTPUT $to -j REDIRECT --to-ports 51679
echo "$2" >/proc/sys/net/ipv4/conf/all/route_localnet
ip route "$3" 169.254.170.2 dev lo
"#;
const POLL: &str = r#"while :; do
    wget -qO /dev/null "http://169.254.170.2$AWS_CONTAINER_CREDENTIALS_RELATIVE_URI" && echo ok || echo failed
    sleep 0.1
done >/tmp/results 2>&1 &"#;

/// A host on which upstream runs a task. ECS refuses registrations, so keys can come only from upstream.
fn under_upstream() -> (Host, Task, Role) {
    let host = Host::builder().setting("ECS_TASK_METADATA_RPS_LIMIT=1000,1000").start();
    let (mut upstream, role) = (Upstream::in_place_of_ecsd(&host), Role::new("app"));
    host.write(&format!("{REPLIES}/v2/credentials/{}", role.id), &served(&role).to_string());
    host.write("/usr/local/bin/redirect", REDIRECT);
    host.write("/etc/systemd/system/ecs.service", UNIT);
    host.await_sh("! systemctl is-active ecs.socket");
    host.sh("chmod +x /usr/local/bin/redirect; systemctl daemon-reload; systemctl start ecs");
    host.await_sh("ss -Hltn 'sport = 51679' | grep .");

    let task = Task::new("web").role(&role).container(Container::idle_after("app", POLL));
    let mut record = upstream.accept(&task).run("");
    let endpoint = text(&record.container("app")["V3EndpointID"]).to_owned();
    host.write(
        &format!("{REPLIES}/v4/{endpoint}/task"),
        &json!({"TaskARN": task.arn()}).to_string(),
    );
    upstream.save(record);
    upstream.write_state();
    host.ecs.fail(REGISTER, Fault::server_error());
    host.sh("cp /usr/bin/ecsd /root/ecsd");
    (host, task, role)
}

/// Signals the installer and its process group, as a terminal does, while upstream is stopping.
fn install_and_signal(host: &Host, signal: &str) {
    host.sh("touch /run/hold; systemd-run --unit lab-install /root/ecsd install");
    host.await_sh("[ $(systemctl is-active ecs) = deactivating ]");
    host.sh(&format!(
        "kill -s {signal} -- -{}; rm /run/hold",
        host.property("lab-install", "MainPID")
    ));
    host.await_sh("! systemctl is-active lab-install");
}

#[track_caller]
fn assert_no_redirect_is_left(host: &Host) {
    let search = "{ iptables-save; ip address; ip route; } | grep -e 170.254 -e 170.2/31 || true";
    assert_eq!(host.sh(search), "");
}

#[test]
fn ctrl_c_does_not_interrupt_the_switch() {
    let (host, task, role) = under_upstream();
    let traffic = Traffic::start(&host, &task, &role);
    install_and_signal(&host, "INT");
    traffic.assert_no_failed_requests("an interrupted switch");
    assert_no_redirect_is_left(&host);
}

#[test]
fn a_second_run_finishes_a_switch_that_was_killed() {
    let (host, task, role) = under_upstream();
    install_and_signal(&host, "KILL");
    host.await_sh("systemctl show -p ActiveState ecs | grep -e =inactive -e =failed");
    host.sh("/root/ecsd install --no-start");
    assert_eq!(own_credentials(&host, &task), served(&role));
    assert_no_redirect_is_left(&host);
}

#[test]
fn no_request_fails_during_the_switch_even_without_ecs() {
    let (host, task, role) = under_upstream();
    let traffic = Traffic::start(&host, &task, &role);
    let output = host.sh("/root/ecsd install");
    assert_contains(&output, "Serving the tasks' credentials and metadata during the switch");
    traffic.assert_no_failed_requests("the switch");
    assert_eq!(host.exec(&task, "app", "sort -u /tmp/results"), "ok");
    assert_eq!(own_credentials(&host, &task), served(&role));
    let metadata = host.fetch(&task, "app", "$ECS_CONTAINER_METADATA_URI_V4");
    assert_starts_with(text(&metadata["Networks"][0]["IPv4Addresses"][0]), "172.17.");
    assert_no_redirect_is_left(&host);
    assert_eq!(host.sh("ls /var/lib/ecs/data | grep -c -e upstream -e damaged || true"), "0");
}

#[test]
fn the_redirect_is_removed_even_if_iptables_save_omits_its_table() {
    let (host, task, role) = under_upstream();
    // What iptables-nft prints for a table with a rule that only `nft` can express.
    let script = "#!/bin/sh\n/usr/sbin/iptables-save -t filter\necho \"# Table \\`nat' is incompatible, use 'nft' tool.\"\n";
    host.write("/usr/local/sbin/iptables-save", script);
    host.sh("chmod +x /usr/local/sbin/iptables-save; /root/ecsd install");
    host.sh("rm /usr/local/sbin/iptables-save");
    assert_no_redirect_is_left(&host);
    assert_eq!(own_credentials(&host, &task), served(&role));
}
