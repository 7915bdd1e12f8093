//! Faults on a host that has joined its cluster.

use ecsd_lab::Fault;
use ecsd_lab::sim::{ACS_CONNECT, DISCOVER, IMDS, REGISTER};
use jiff::SignedDuration;

use super::*;
use crate::connect::service::run_service;
use crate::connect::{relay, stand_ins};

/// Checks that the host is healthy before and after each scenario.
fn run_scenarios(host: &Host, scenarios: &[fn(&Host)]) {
    for scenario in scenarios {
        await_health(host);
        scenario(host);
    }
    await_health(host);
}

#[test]
fn config_and_imds_faults_fail_their_own_checks() {
    run_scenarios(&Host::builder().start(), &[config, imds]);
}

#[test]
fn endpoint_faults_fail_their_own_check() {
    run_scenarios(&Host::builder().start(), &[endpoint]);
}

#[test]
fn clock_and_role_faults_fail_their_own_checks() {
    run_scenarios(&Host::builder().start(), &[clock, role]);
}

#[test]
fn cluster_faults_fail_their_own_check() {
    run_scenarios(&Host::builder().start(), &[cluster]);
}

fn start_with_small_disk() -> Host {
    stand_ins::host()
        .file("/etc/fstab", "tmpfs /disk tmpfs size=200m,mode=755\n")
        .setting("ECS_DATADIR=/disk/ecs")
        .start()
}

#[test]
fn unit_and_docker_faults_fail_their_own_checks() {
    run_scenarios(&start_with_small_disk(), &[units, docker]);
}

#[test]
fn agent_faults_fail_their_own_check() {
    run_scenarios(&start_with_small_disk(), &[agent]);
}

#[test]
fn disk_and_firewall_faults_fail_their_own_checks() {
    run_scenarios(&start_with_small_disk(), &[disk, firewall]);
}

#[test]
fn dbus_and_relay_faults_fail_their_own_checks() {
    run_scenarios(&start_with_small_disk(), &[bus, relay]);
}

fn config(host: &Host) {
    host.write_config("ECS_CLUSTER=lab\nECS_LOGLEVL=debug");
    await_warning(host, "config", "ecs.config:2: ECS_LOGLEVL", "systemctl restart ecs");
    host.write_config("");
    await_warning(host, "config", "joins `default`", "ECS_CLUSTER=");

    host.write_config("ECS_CLUSTER=${name}");
    host.sh("systemctl restart ecs || true");
    assert_eq!(host.await_agent_failure(), 5);
    await_closed_ports(host);
    await_failure(host, "config", "/etc/ecs/ecs.config:1: ECS_CLUSTER", "systemctl restart ecs")
        .assert_skipped("config", &["agent", "firewall", "cluster"]);
    host.write_config("ECS_CLUSTER=lab");
    await_failure(host, "agent", "has failed", "systemctl restart ecs");
    host.restart_agent();
}

fn imds(host: &Host) {
    for fault in [Fault::HangUp, Fault::error(403, "Forbidden", "turned off")] {
        host.ecs.fail(IMDS, fault);
        await_failure(host, "imds", "http://127.0.0.1:8169", "--http-endpoint enabled")
            .assert_skipped("imds", &["endpoint", "clock", "role"]);
    }
    host.ecs.recover(IMDS);
}

fn endpoint(host: &Host) {
    let rule = "OUTPUT -p tcp --syn --dport 443 -j";
    // Like a security group, DROP sends no response at all.
    for (target, finding) in [("REJECT", "refused"), ("DROP", "no answer within 10s")] {
        host.sh(&format!("iptables -I {rule} {target}"));
        await_failure(host, "endpoint", finding, "VPC endpoint for ecs with")
            .assert_skipped("endpoint", &["clock", "role"]);
        host.sh(&format!("iptables -D {rule} {target}"));
    }

    host.ecs.present_untrusted_certificate(true);
    await_failure(host, "endpoint", "not trusted", "AWS_CA_BUNDLE");
    host.ecs.present_untrusted_certificate(false);

    host.ecs.fail("/acs/ping", Fault::HangUp);
    await_failure(host, "endpoint", "/acs", "VPC endpoint for ecs-agent");
    host.ecs.recover("/acs/ping");
    host.ecs.fail("/tcs/ping", Fault::HangUp);
    await_warning(host, "endpoint", "no metrics", "VPC endpoint for ecs-telemetry");
    host.ecs.recover("/tcs/ping");

    host.ecs.fail(DISCOVER, Fault::server_error());
    await_failure(host, "endpoint", "ServerException", "keeps trying");
    host.ecs.recover(DISCOVER);
}

fn clock(host: &Host) {
    host.ecs.set_clock_lead(SignedDuration::from_mins(2));
    await_warning(host, "clock", "behind ECS", "chronyc makestep");
    for (minutes, finding) in [(6, "behind ECS"), (-90, "ahead of ECS")] {
        host.ecs.set_clock_lead(SignedDuration::from_mins(minutes));
        await_failure(host, "clock", finding, "chronyc makestep")
            .assert_skipped("clock", &["role"]);
    }
    host.ecs.set_clock_lead(SignedDuration::ZERO);
}

fn role(host: &Host) {
    const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
    host.ecs.fail(ROLES, Fault::not_found());
    await_failure(host, "role", "has no role", "Attach an instance profile")
        .assert_skipped("role", &[]);
    host.ecs.recover(ROLES);

    host.ecs.fail(&format!("{ROLES}lab-instance"), Fault::not_found());
    await_failure(host, "role", "no credentials", "trust policy");
    host.ecs.recover(&format!("{ROLES}lab-instance"));

    host.ecs.fail(DISCOVER, Fault::Deny);
    await_failure(host, "role", "refuses the role lab-instance", "ecs:DiscoverPollEndpoint");
    host.ecs.fail(DISCOVER, Fault::error(400, "UnrecognizedClientException", "Invalid token."));
    await_failure(host, "role", "UnrecognizedClient", "Replace the keys");
    host.ecs.recover(DISCOVER);
}

fn cluster(host: &Host) {
    host.write_config("ECS_CLUSTER=typo");
    await_failure(host, "cluster", "in cluster lab, but the settings name typo", "restart ecs");
    host.ecs.delete_cluster("typo");
    host.sh("systemctl restart ecs");
    await_failure(host, "cluster", "ClusterNotFoundException", "correct ECS_CLUSTER");

    host.write_config("ECS_CLUSTER=lab\nECS_WARM_POOLS_CHECK=true");
    host.sh("systemctl restart ecs");
    await_failure(host, "cluster", "warm pool", "ECS_WARM_POOLS_CHECK");

    host.write_config("ECS_CLUSTER=lab");
    host.ecs.fail(REGISTER, Fault::Deny);
    host.sh("systemctl restart ecs");
    await_failure(host, "cluster", "AccessDenied", "ecs:RegisterContainerInstance");

    // If another check has found why the host is not connected, the cluster check does not fail too.
    host.ecs.set_clock_lead(SignedDuration::from_hours(1));
    await_failure(host, "clock", "behind", "chronyc").assert_skipped("clock", &["role", "cluster"]);
    host.ecs.set_clock_lead(SignedDuration::ZERO);

    host.ecs.fail(ACS_CONNECT, Fault::error(400, "InactiveInstanceException", "Deregistered."));
    host.ecs.recover(REGISTER);
    await_failure(host, "cluster", "InactiveInstanceException", "delete agent.db");
    host.ecs.recover(ACS_CONNECT);
    host.restart_agent();

    host.sh("ecsd drain --no-wait");
    await_warning(host, "cluster", "Draining", "journalctl -u ecs");
    host.sh("ecsd drain --undo");
}

fn units(host: &Host) {
    host.sh("systemctl disable ecs");
    await_warning(host, "units", "not enabled", "systemctl enable ecs");
    host.sh("systemctl enable ecs");

    // Debian orders cloud-final after multi-user.target, and that after every enabled service.
    set_drop_in(host, "ecs.service", Some("[Unit]\nAfter=cloud-final.service\n"));
    let cycle = "ecs.service after cloud-final.service after multi-user.target after ecs.service";
    await_failure(host, "units", cycle, "Remove one of these orderings");
    set_drop_in(host, "ecs.service", None);

    let upstreams = "[Service]\nExecStart=\nExecStart=/usr/libexec/amazon-ecs-init start\n";
    set_drop_in(host, "ecs.service", Some(upstreams));
    await_failure(host, "units", "runs /usr/libexec/amazon-ecs-init", "systemctl cat ecs");
    set_drop_in(host, "ecs.service", None);

    host.sh("systemctl mask --now ecs");
    await_closed_ports(host);
    await_failure(host, "units", "is masked", "systemctl unmask ecs")
        .assert_skipped("units", &["agent", "firewall", "cluster"]);
    host.sh("systemctl unmask ecs");
    host.restart_agent();
}

fn docker(host: &Host) {
    host.sh("systemctl stop docker");
    await_failure(host, "docker", "docker.service is inactive", "systemctl start docker");
    assert_contains(&run(host, "ecsd doctor --bundle /tmp").1, "Wrote /tmp/ecsd-support-");
    assert_eq!(host.property("docker.socket", "SubState"), "listening");
    assert_eq!(host.property("docker.service", "ActiveState"), "inactive", "Docker was woken");
    host.sh("systemctl start docker");

    host.sh("systemctl kill --kill-who=main --signal=STOP docker");
    await_failure(host, "docker", "no answer within 10s", "systemctl restart docker");
    host.sh("systemctl kill --kill-who=main --signal=CONT docker");
}

fn agent(host: &Host) {
    host.sh("systemctl stop ecs");
    await_closed_ports(host);
    let registrations = host.ecs.received(REGISTER).len();
    await_failure(host, "agent", "is not running", "systemctl start ecs")
        .assert_skipped("agent", &["firewall", "cluster"]);
    assert_eq!(host.unit("ActiveState"), "inactive");
    assert_eq!(host.sh("iptables-save | grep -c 5167 || true"), "0", "rules were made");
    assert_eq!(host.ecs.received(REGISTER).len(), registrations);

    host.sh("systemd-run --unit=lab-squatter busybox httpd -f -p 51678");
    await_failure(host, "agent", "is listening on port 51678", "docker rm -f ecs-agent");
    host.sh("systemctl stop lab-squatter");

    // Or the watchdog might be quicker than the doctor.
    set_drop_in(host, "ecs.service", Some("[Service]\nWatchdogSec=0\n"));
    host.restart_agent();
    host.sh("systemctl kill --kill-who=main --signal=STOP ecs");
    await_failure(host, "agent", "does not answer", "systemctl restart ecs");
    host.kill_agent();
    await_warning(host, "agent", "unclean exit", "journalctl -u ecs");
    set_drop_in(host, "ecs.service", None);
    host.restart_agent();
}

fn disk(host: &Host) {
    let config = host.sh("cat /etc/ecs/ecs.config");
    host.sh(
        "fallocate -l 150M /disk/ballast; echo ECSD_DISK_CLEANUP_PERCENT=70 >>/etc/ecs/ecs.config",
    );
    await_warning(host, "disk", "low on space", "docker system prune");
    host.write("/etc/ecs/ecs.config", &config);

    host.sh("fallocate -l 180M /disk/ballast");
    await_failure(host, "disk", "full, so tasks are refused: /disk/ecs", "grow the volume");
    host.sh("rm /disk/ballast");

    host.sh("systemctl stop ecs; mount -o remount,ro /disk; systemctl start ecs");
    await_failure(host, "disk", "/disk/ecs is read-only", "`-o rw`");
    host.sh("mount -o remount,rw /disk");
    host.await_sh("! systemctl show -p StatusText ecs | grep -i 'disk'");
    prove_agent_works(host);
}

fn firewall(host: &Host) {
    // The agent would otherwise have the rules back within seconds.
    host.sh("ln -s /bin/false /usr/local/bin/iptables-restore; iptables -t nat -F OUTPUT");
    await_failure(host, "firewall", "1 of the IPv4 rules", "iptables-restore");
    host.sh("rm /usr/local/bin/iptables-restore; mv /usr/sbin/ip6tables-save /root");
    await_failure(host, "firewall", "ip6tables-save", "Install the iptables package");
    let accept_ra = "/proc/sys/net/ipv6/conf/docker0/accept_ra";
    host.sh(&format!("echo 1 >{accept_ra}"));
    host.await_sh(&format!("grep -x 0 {accept_ra}"));
    host.sh("mv /root/ip6tables-save /usr/sbin");
}

fn bus(host: &Host) {
    host.sh("systemctl stop dbus.socket dbus.service");
    await_failure(host, "units", "to systemd failed", "systemctl start dbus")
        .assert_skipped("units", &["docker"]);
    host.sh("systemctl start dbus");
}

fn relay(host: &Host) {
    assert_contains(&Report::of(host).said("relay"), "not started");
    run_service(host, "web");
    await_report(host, "a healthy relay", |report| report.check("relay")["summary"] == "healthy");

    relay::set_startup_fault(host, Some("sicken"));
    stand_ins::send_command(host, "relay", "sicken");
    await_failure(host, "relay", "health check fails", "journalctl -u ecs-service-connect-relay");
    relay::set_startup_fault(host, None);
    host.sh(&format!("docker kill {} || true", relay::CONTAINER));
}
