//! The settings with which a host opts into ecsd's own features.

mod prepull;
mod reserved;
pub mod self_healing;

use ecsd_lab::host::Builder;
use ecsd_lab::{Container, Host, Task, wait};
use serde_json::json;

use crate::commands::{assert_says, await_json};
use crate::support::*;
use crate::telemetry::prometheus::{ENABLE, await_series, series};

fn builder(settings: &[&str]) -> Builder {
    settings.iter().fold(Host::builder().setting(ENABLE), |builder, line| builder.setting(line))
}

/// Waits until `ecsd status` has the condition, with this text in its message.
#[track_caller]
fn await_condition(host: &Host, name: &str, part: &str) {
    await_json(host, "status", |status| {
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        conditions.any(|it| it["condition"] == name && text(&it["message"]).contains(part))
    });
}

#[track_caller]
fn await_no_condition(host: &Host, name: &str) {
    await_series(host, &format!(r#"ecsd_condition{{condition="{name}"}}"#), 0);
}

#[test]
fn json_file_logs_get_the_default_limit_unless_they_have_their_own() {
    let host = builder(&["ECSD_JSON_FILE_MAX_SIZE=100 KiB"]).start();
    let logging = |name, config| Container::idle(name).host_config("LogConfig", config);
    let task = Task::new("chatty")
        .container(Container::idle_after("app", "yes $(printf %0100d 0) | head -n 10000; echo end"))
        .container(logging("files", json!({"Type": "json-file", "Config": {"max-file": "5"}})))
        .container(logging("own", json!({"Type": "json-file", "Config": {"max-size": "1g"}})))
        .container(logging("none", json!({"Type": "none"})));
    host.ecs.run(&task);
    let options = |name| host.inspect(&task, name)["HostConfig"]["LogConfig"]["Config"].take();
    assert_eq!(options("files"), json!({"max-size": "102400", "max-file": "5"}));
    assert_eq!([options("own"), options("none")], [json!({"max-size": "1g"}), json!({})]);

    let log = host.inspect(&task, "app")["LogPath"].take();
    host.await_sh(&format!("grep -q end {}", text(&log)));
    let bytes: u32 = host.sh(&format!("cat {}* | wc -c", text(&log))).parse().unwrap();
    assert!((100_000..210_000).contains(&bytes), "{bytes}");
    assert_says(&host, "ecsd status", 0, &["json-file logs: rotate at 100.0KiB"]);
    assert_eq!(series(&host, "ecsd_json_file_max_bytes"), 102_400.0);
}

/// By the rules alone: nothing is sent to these addresses.
#[test]
fn the_block_of_instance_metadata_stays_for_as_long_as_a_bridge_task_could_use_it() {
    const RULES: &str = "\
-A FORWARD -d 169.254.169.254/32 ! -i ecs-bridge -j DROP
-A FORWARD -d fd00:ec2::254/128 ! -i ecs-bridge -j DROP";
    let host = builder(&["ECSD_BRIDGE_BLOCK_IMDS=true"]).start();
    let rules = || host.sh("{ iptables -t mangle -S; ip6tables -t mangle -S; } | sed /^-P/d");
    let task = Task::idle("web");
    host.ecs.run(&task);
    assert_eq!(rules(), RULES);
    assert_says(&host, "ecsd status", 0, &["IMDS: blocked for bridge tasks"]);
    assert_eq!(series(&host, "ecsd_bridge_imds_blocked"), 1.0);
    assert_says(&host, "ecsd hand-back --check", 1, &[&task.id()[..8], "ECSD_BRIDGE_BLOCK_IMDS"]);

    host.sh("iptables -t mangle -F; ip6tables -t mangle -F");
    wait::until("the rules to return", || rules() == RULES);
    host.sh("systemctl stop ecs ecs.socket");
    assert!(!host.sh("iptables -t nat -S").contains("169.254.170.2"));
    assert_eq!(rules(), RULES);

    host.write_config("ECS_CLUSTER=lab");
    host.restart_agent();
    wait::until("the rules to go", || rules().is_empty());
}
