//! A host that runs out of memory. Only a virtual machine has memory of its own to run out of.

use ecsd_lab::{Container, Host, Role, Task};
use serde_json::json;

use crate::support::*;

const MOUNT_HELPER: &str = "#!/bin/sh\ncat /proc/self/oom_score_adj >/run/helpers-score\nexit 1\n";

#[test]
fn a_task_that_eats_the_hosts_memory_is_killed_and_the_agent_is_not() {
    let host = Host::builder().file("/usr/sbin/mount.efs", MOUNT_HELPER).start();
    let role = Role::new("app");
    let neighbour = Task::idle("neighbour").role(&role);
    host.ecs.run(&neighbour);
    let agent = host.unit("MainPID");
    assert_eq!(host.sh(&format!("cat /proc/{agent}/oom_score_adj")), "-900");
    assert_eq!(host.exec(&neighbour, "app", "cat /proc/1/oom_score_adj"), "0");

    let volume =
        json!({"name": "files", "type": "efs", "efsVolumeConfiguration": {"fileSystemId": "fs-1"}});
    let mounting = Task::new("mounting").volume(volume);
    host.ecs.run_to_end(&mounting.container(Container::idle("app").mount("files", "/files")));
    assert_eq!(host.sh("cat /run/helpers-score"), "0");

    // The kernel would refuse outright a buffer that is larger than all of its memory.
    let fill =
        format!("exec dd if=/dev/zero of=/dev/null count=1 bs={}M", total_memory_mib(&host) - 16);
    let hog =
        Container::new("app", &fill).set("memory", 0).host_config("MemoryReservation", 32 << 20);
    let view = host.ecs.run_to_end(&Task::new("hog").container(hog));
    assert_eq!(view["app"].exit_code, Some(137));
    assert_contains(&host.sh("dmesg"), "constraint=CONSTRAINT_NONE");

    host.ecs.heartbeat();
    assert_eq!(own_credentials(&host, &neighbour), served(&role));
    assert_eq!(host.unit("MainPID"), agent);
}

#[test]
fn with_reserved_memory_a_runaway_task_is_killed_before_the_host_runs_short() {
    const RESERVED_MIB: i64 = 1800;
    let host = Host::builder().setting(&format!("ECS_RESERVED_MEMORY={RESERVED_MIB}")).start();
    host.expose_kernel_log();
    let neighbour = Task::idle("neighbour");
    host.ecs.run(&neighbour);
    let cap = host.sh("cat /sys/fs/cgroup/ecstasks.slice/memory.max");
    assert_eq!(cap, ((total_memory_mib(&host) - RESERVED_MIB) << 20).to_string());

    let hog = Container::new("app", "exec tail /dev/zero").set("memory", 0);
    let hog = Task::new("hog").container(hog.host_config("MemoryReservation", 32 << 20));
    assert_eq!(host.ecs.run_to_end(&hog)["app"].exit_code, Some(137));
    host.await_sh(&format!(
        "ecsd explain {} | grep 'the limit that all tasks on the host share'",
        hog.id()
    ));
    let kill = host.sh(&format!("dmesg | grep oom-kill: | grep {}", hog.id()));
    assert_contains(&kill, "constraint=CONSTRAINT_MEMCG");
    assert!(is_running(&host, &neighbour, "app"));
}
