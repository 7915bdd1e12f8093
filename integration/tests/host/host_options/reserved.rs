//! The cap on all tasks together, which keeps reserved memory and CPU for the host.

use ecsd_lab::sim::REGISTER;

use super::*;

/// The memory limit in MiB and the CPU quota in microseconds of the tasks' parent cgroup.
fn limits(host: &Host) -> [Option<i64>; 2] {
    let numbers = host.sh("cd /sys/fs/cgroup
        if [ -e cgroup.controllers ]; then cat ecstasks.slice/{memory,cpu}.max
        elif [ -e memory/ecs ]; then cat memory/ecs/memory.limit_in_bytes cpu/ecs/cpu.cfs_quota_us
        else cat memory/ecstasks.slice/memory.limit_in_bytes
            cat cpu/ecstasks.slice/cpu.cfs_quota_us || echo max
        fi");
    let mut numbers = numbers.split_whitespace().map(|it| it.parse::<i64>().ok());
    let mut next = || numbers.next().flatten().filter(|it| (0..1 << 60).contains(it));
    [next().map(|bytes| bytes >> 20), next()]
}

#[test]
fn the_parent_cgroup_is_capped_at_what_is_registered_but_never_under_running_tasks() {
    assert_capped(builder(&[]));
}

#[test]
fn the_parent_slice_is_capped_too() {
    let config = r#"{"exec-opts": ["native.cgroupdriver=systemd"]}"#;
    assert_capped(builder(&[]).file("/etc/docker/daemon.json", config));
}

fn assert_capped(builder: Builder) {
    let host = builder.start();
    let holder = Container::idle_after("app", "head -c 60m /dev/zero >/dev/shm/a; touch /filled");
    let large = Task::new("large").container(holder.set("memory", 128));
    let small = Task::new("small").limits(0.25, 32).container(Container::idle("app"));
    host.ecs.run(&large);
    host.ecs.run(&small);
    host.exec(&large, "app", "until [ -e /filled ]; do sleep 0.1; done");
    assert_eq!(limits(&host), [None, None]);

    let cpu_units = resource(&host.ecs.await_received(REGISTER, 1), "CPU").as_i64().unwrap();
    let settings = format!(
        "ECS_CLUSTER=lab\n{ENABLE}\nECS_RESERVED_MEMORY={}\nECSD_RESERVED_CPU={}",
        total_memory_mib(&host) - 48,
        cpu_units - 512
    );
    host.write_config(&settings);
    let registration = host.register_again();
    assert_eq!(["MEMORY", "CPU"].map(|name| resource(&registration, name)), [48, 512]);
    await_condition(&host, "reserved-not-enforced", "of the 48 MiB");
    assert_eq!(limits(&host), [None, Some(50_000)]);

    assert_eq!(host.ecs.stop(&large)["app"].exit_code, Some(0));
    await_no_condition(&host, "reserved-not-enforced");
    assert_eq!(limits(&host), [Some(48), Some(50_000)]);
    assert_says(&host, "ecsd status", 0, &["Tasks capped at: 512 CPU units, 48 MiB"]);
    assert_eq!(series(&host, "ecsd_task_cap_memory_bytes"), f64::from(48 << 20));
    assert!(is_running(&host, &small, "app"));

    host.write_config(&format!("{settings}\nECSD_ENFORCE_RESERVED=false"));
    host.restart_agent();
    wait::until("the cap to be removed", || limits(&host) == [None, None]);

    host.write_config(&format!("ECSD_RESERVED_CPU={}", cpu_units + 1));
    assert_says(&host, "ecsd config check", 1, &["ECSD_RESERVED_CPU is", "lower it"]);
}
