//! How the doctor behaves: its output, its callers, and that it changes nothing.

use ecsd_lab::Fault;
use ecsd_lab::sim::{ACS_CONNECT, Channel, DISCOVER, Keys, REGION};

use super::*;

fn start_host() -> Host {
    let host = Host::builder().proxy().start();
    host.ecs.await_tcs();
    await_health(&host);
    host
}

#[test]
fn the_doctor_only_reads_and_prints_an_aligned_table() {
    let host = start_host();
    it_only_reads_and_uses_the_agents_network_path(&host);
    the_table_is_aligned_and_coloured_only_on_a_terminal(&host);
}

#[test]
fn an_unprivileged_user_is_told_which_checks_need_root() {
    let host = start_host();
    another_user_learns_what_needs_root(&host);
}

#[test]
fn the_doctor_uses_the_agents_environment_and_not_the_callers() {
    let host = start_host();
    the_units_variables_count_and_the_callers_do_not(&host);
}

#[test]
fn the_doctor_waits_for_a_connecting_agent_and_skips_imds_off_ec2() {
    let host = start_host();
    an_agent_that_is_about_to_connect_is_given_the_time(&host);
    a_host_off_ec2_is_not_asked_for_metadata(&host);
}

fn it_only_reads_and_uses_the_agents_network_path(host: &Host) {
    let before = host.ecs.log().len();
    await_health(host);
    let log = host.ecs.log().split_off(before);
    // The agent itself asks for its status meanwhile.
    let calls = log.iter().filter(|event| {
        event.channel == Channel::Api && event.kind != ecsd_lab::sim::DESCRIBE_INSTANCE
    });
    assert_eq!(
        calls.map(|call| (&*call.kind, call.proxied)).collect::<Vec<_>>(),
        [(DISCOVER, true)]
    );
    let probes = log.iter().filter(|event| event.kind.ends_with("/ping"));
    assert_eq!(probes.map(|probe| probe.proxied).collect::<Vec<_>>(), [true; 3]);
}

fn the_table_is_aligned_and_coloured_only_on_a_terminal(host: &Host) {
    host.sh("systemctl disable ecs");
    let (code, table) = run(host, "ecsd doctor");
    println!("{table}");
    assert_eq!(code, 0);
    let column = |part: &str| table.lines().find_map(|line| line.find(part)).expect(part);
    for part in
        ["ecs.service is not enabled", "Fix: Run `systemctl enable ecs`", "in cluster lab as"]
    {
        assert_eq!(column(part), column("cluster lab, from"), "{part}");
    }
    assert!(!table.contains('\x1b'));
    assert_contains(&host.sh("TERM=xterm script -qec 'ecsd doctor' /dev/null"), "\x1b[");
    // `true` has gone by the time that the loop ends, so nobody reads the pipe.
    let until_unread = "(trap '' PIPE; while echo 2>/dev/null; do :; done)";
    for command in ["doctor", "wait"] {
        assert_eq!(host.sh(&format!("{{ ({until_unread}; ecsd {command}) | true; }} 2>&1")), "");
    }
    host.sh("systemctl enable ecs");
}

fn another_user_learns_what_needs_root(host: &Host) {
    let report = Report::by(host, AS_NOBODY);
    assert_eq!(report.with_verdict("not-permitted"), ["docker", "firewall", "relay"]);
    assert_eq!((report.exit_code, report.with_verdict("ok").len()), (4, 10));
    assert_contains(&report.said("cluster"), "in cluster lab as");

    // Without the settings, not even the address of IMDS is known.
    host.sh("chmod 600 /etc/ecs/ecs.config");
    let report = Report::by(host, AS_NOBODY);
    assert_contains(&report.said("config"), "only root may read /etc/ecs/ecs.config");
    report.assert_skipped("config", &["imds", "endpoint", "clock", "role", "docker", "disk"]);
    assert_eq!(report.exit_code, 4);
    host.sh("chmod 644 /etc/ecs/ecs.config; systemctl stop ecs");

    let report = Report::by(host, AS_NOBODY);
    assert_eq!((report.exit_code, report.with_verdict("failed")), (1, vec!["agent"]));
    host.restart_agent();
}

fn the_units_variables_count_and_the_callers_do_not(host: &Host) {
    await_health(host);
    // As under cron, the search path lacks iptables.
    let report = Report::by(host, "env PATH=/usr/bin:/bin DOCKER_HOST=unix:///run/none");
    assert_eq!(report.exit_code, 0, "{:#}", report.json);

    host.write("/etc/default/site", "DOCKER_HOST=unix:///run/none\n");
    for line in ["Environment=DOCKER_HOST=unix:///run/none", "EnvironmentFile=/etc/default/site"] {
        set_drop_in(host, "ecs.service", Some(&format!("[Service]\n{line}\n")));
        await_failure(host, "docker", "/run/none", "DOCKER_HOST");
        let (_, shown) = run(host, "ecsd config show");
        assert_contains(&shown, "unix:///run/none");
        assert_contains(&shown, "have changed since the agent started");
    }
    host.sh("chmod 600 /etc/default/site");
    for command in ["doctor", "config show"] {
        let (_, said) = run(host, &format!("{AS_NOBODY} ecsd {command}"));
        assert_contains(&said, "only root may read /etc/default/site");
    }

    // Only the agent knows the variables that a wrapper sets.
    let wrapped = "ExecStart=\nExecStart=/usr/bin/env DOCKER_HOST=unix:///run/wrapped ecsd run";
    set_drop_in(host, "ecs.service", Some(&format!("[Service]\n{wrapped}\n")));
    host.sh("systemctl restart ecs");
    await_failure(host, "docker", "/run/wrapped", "DOCKER_HOST");
    assert_contains(&host.sh("ecsd config show"), "unix:///run/wrapped");
    set_drop_in(host, "ecs.service", None);
}

fn an_agent_that_is_about_to_connect_is_given_the_time(host: &Host) {
    host.ecs.fail(ACS_CONNECT, Fault::Stall);
    host.sh("systemctl restart ecs");
    let probes = || host.ecs.log().iter().filter(|event| event.kind.ends_with("/ping")).count();
    let before = probes();
    host.sh("systemd-run --unit=doctor sh -c 'ecsd doctor >/tmp/report; echo $? >/tmp/code'");
    // These are the doctor's last requests to AWS, so by now it has queried the agent too.
    wait::until("the doctor's probes", || probes() == before + 3);
    host.ecs.recover(ACS_CONNECT);
    host.await_sh("test -s /tmp/code");
    assert_eq!(host.sh("cat /tmp/code"), "0", "{}", host.sh("cat /tmp/report"));
}

fn a_host_off_ec2_is_not_asked_for_metadata(host: &Host) {
    host.ecs.forbid_imds(true);
    host.write_config(&format!("ECS_CLUSTER=lab\nECS_EXTERNAL=true\nAWS_DEFAULT_REGION={REGION}"));
    await_failure(host, "role", "no credentials", "/root/.aws/credentials");
    let Keys { id, secret, token } = Keys::first();
    host.write(
        "/root/.aws/credentials",
        &format!(
            "[default]\naws_access_key_id={id}\naws_secret_access_key={secret}\naws_session_token={token}\n"
        ),
    );
    // The agent soon notices that its settings have changed, which is then the only warning.
    let report = await_report(host, "a warning of the changed settings alone", |report| {
        report.with_verdict("ok").len() == 12 && report.with_verdict("warning") == ["cluster"]
    });
    assert_contains(&report.said("cluster"), "The settings have changed");
    assert_eq!((report.exit_code, &report.json["healthy"]), (0, &true.into()));
}
