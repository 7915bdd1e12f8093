//! Task cgroups where Docker leaves cgroups to systemd, as on Amazon Linux 2023.

use ecsd_lab::{Container, Host, Task, wait};

use crate::support::*;

#[test]
fn a_task_gets_a_slice_with_its_limits_until_it_is_cleaned_up() {
    let host = Host::builder()
        .file("/etc/docker/daemon.json", r#"{"exec-opts": ["native.cgroupdriver=systemd"]}"#)
        .setting("ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION=2s")
        .start();
    let task =
        Task::new("limited").limits(0.125, 64).container(Container::idle("app").set("memory", 0));
    host.ecs.run(&task);

    let slice = format!("ecstasks-{}.slice", task.id());
    let container = host.inspect(&task, "app");
    assert_eq!(container["HostConfig"]["CgroupParent"], slice);
    assert_contains(&host.sh(&format!("cat /proc/{}/cgroup", container["State"]["Pid"])), &slice);

    let dir = |controller| format!("/sys/fs/cgroup/{controller}/ecstasks.slice/{slice}");
    let files = match TaskCgroup::of(&host, &task).is_v2 {
        true => format!("{}/{{cpu.max,memory.max}}", dir(".")),
        false => format!(
            "{}/cpu.cfs_{{quota,period}}_us {}/memory.limit_in_bytes",
            dir("cpu"),
            dir("memory")
        ),
    };
    // A reload makes systemd write the limits again, from what it believes them to be.
    for step in ["true", "systemctl daemon-reload"] {
        assert_eq!(
            host.sh(&format!("{step}; cat {files} | xargs")),
            format!("13000 100000 {}", 64 << 20)
        );
    }

    host.ecs.stop(&task);
    wait::until("the slice to stop", || host.property(&slice, "ActiveState") == "inactive");
    wait::until("the task to be forgotten", || introspect(&host, &task)["Arn"] == "");
    assert_eq!(host.sh(&format!("find /sys/fs/cgroup -name {slice}")), "");
}
