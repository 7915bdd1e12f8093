//! `x-ecsd.secret-files`, `x-ecsd.secret-refresh` and `x-ecsd.secret-signal`.

use ecsd_lab::sim::{GET_PARAMETERS, REGION};
use ecsd_lab::wait;
use serde_json::json;

use super::*;
use crate::features::leaks::{SECRET_MARKER, assert_no_leaks};
use crate::features::secrets::{environment, secret, with_execution_role};

const FILES: &str = "x-ecsd.secret-files";
const REFRESH: &str = "x-ecsd.secret-refresh";

fn set_password(host: &Host, version: u32) -> String {
    let value = format!("{SECRET_MARKER}-{version}");
    host.ecs.put_parameter(REGION, "/password", &value);
    value
}

fn with_password(container: Container) -> Container {
    container.add("secrets", secret("PASSWORD", "/password")).label(FILES, "PASSWORD")
}

fn password(host: &Host, task: &Task) -> String {
    host.exec(task, "app", "cat /run/secrets/PASSWORD")
}

/// The second of two more fetches proves that the agent has acted on the first.
fn await_refresh(host: &Host) {
    host.ecs.await_received(GET_PARAMETERS, host.ecs.received(GET_PARAMETERS).len() + 2);
}

#[test]
fn named_secrets_are_read_only_files_on_a_tmpfs_for_their_own_container_alone() {
    let host = builder().setting("ECS_LOGLEVEL=debug").start();
    host.sh("mkdir -m 755 /run/ecsd-secrets");
    let value = set_password(&host, 1);
    let key = format!("line one\n{SECRET_MARKER} \"$HOME\"\n\n");
    let key_arn = host.ecs.put_secret(REGION, "key", &key).arn;
    host.ecs.put_parameter(REGION, "/user", "admin");
    let app = with_password(Container::idle("app"))
        .add("secrets", secret("tls.key", &key_arn))
        .add("secrets", secret("USER_NAME", "/user"))
        .label(FILES, "PASSWORD, tls.key")
        .config("User", "1234:5678")
        .host_config("ReadonlyRootfs", true);
    let sidecar = Container::idle("sidecar").add("volumesFrom", json!({"sourceContainer": "app"}));
    let task = with_execution_role("web").container(app).container(sidecar);
    host.ecs.run(&task);

    assert_eq!(password(&host, &task), value);
    assert_eq!(host.exec(&task, "app", "cat /run/secrets/tls.key; echo end"), key + "end");
    assert_eq!(host.exec(&task, "app", "ls -A /run/secrets"), "PASSWORD\ntls.key");
    assert_contains(&host.exec(&task, "app", "grep /run/secrets /proc/mounts"), " tmpfs ro,");
    let variables = environment(&host, &task, "app");
    assert_eq!((variables.get("PASSWORD"), &*variables["USER_NAME"]), (None, "admin"));
    assert!(!host.inspect(&task, "app").to_string().contains(SECRET_MARKER));
    assert_eq!(host.exec(&task, "sidecar", "ls -A /run/secrets"), "");
    assert_eq!(host.sh("stat -c '%a %U' /run/ecsd-secrets"), "700 root");
    assert_no_leaks(&host, &[]);

    host.ecs.stop(&task);
    host.await_sh("[ -z \"$(ls -A /run/ecsd-secrets)\" ]");

    let binary = host.ecs.put_binary_secret(REGION, "store", "AAEC").arn;
    let app = Container::idle("app").add("secrets", secret("STORE", &binary)).label(FILES, "STORE");
    assert_refused(&host, &[(with_execution_role("binary").container(app), "it is binary")]);
}

#[test]
fn a_changed_secret_is_swapped_and_signalled_and_a_failed_fetch_keeps_the_old_one() {
    let host = builder().start();
    let first = set_password(&host, 1);
    // The loop prints a line if it ever finds the file missing, empty or cut short.
    let script = "trap 'echo reloaded $(cut -d- -f2 /run/secrets/PASSWORD)' HUP
        while true; do grep -q -e '-[0-9]$' /run/secrets/PASSWORD || echo torn; usleep 5000; done &";
    let app = with_password(Container::idle_after("app", script))
        .label(REFRESH, "1s")
        .label("x-ecsd.secret-signal", "SIGHUP");
    let task = with_execution_role("web").container(app);
    host.ecs.run(&task);
    await_refresh(&host);
    assert_eq!((password(&host, &task), host.output(&task, "app")), (first, String::new()));

    let second = set_password(&host, 2);
    wait::until("the reload", || host.output(&task, "app") == "reloaded 2");
    await_event(&host, &task, "has a new value for PASSWORD");

    host.ecs.fail(GET_PARAMETERS, Fault::Deny);
    let label = await_label_status(&host, &task, REFRESH, "keeps its old secrets");
    assert_eq!(label["warning"], true);
    assert_says(
        &host,
        &format!("ecsd explain {}", task.id()),
        0,
        &["secret-refresh=1s (keeps", "AccessDenied"],
    );
    assert_ne!(series(&host, r#"ecsd_secret_refreshes_total{outcome="failed"}"#), 0.0);
    let third = set_password(&host, 3);
    host.kill_agent();
    await_refresh(&host);
    assert_eq!(password(&host, &task), second);

    host.ecs.recover(GET_PARAMETERS);
    assert_eq!(await_label_status(&host, &task, REFRESH, "next at")["warning"], false);
    wait::until("the new value", || password(&host, &task) == third);
    await_refresh(&host);
    assert_eq!(host.output(&task, "app"), "reloaded 2\nreloaded 3");
    assert_no_leaks(&host, &[]);
}

#[test]
fn a_container_that_starts_again_after_a_reboot_has_its_files() {
    let mut host = builder().start();
    set_password(&host, 1);
    let policy = json!({"enabled": true, "restartAttemptPeriod": 0});
    let app = with_password(Container::idle("app")).set("restartPolicy", policy);
    let task = with_execution_role("web").container(app);
    host.ecs.run(&task);
    let second = set_password(&host, 2);
    host.power_cycle();
    host.await_sh("ecsd status");
    host.await_container(&task, "app");
    assert_eq!(password(&host, &task), second);
}
