//! The agent reads the kernel and not Docker's stats, but the two must agree.
//!
//! Each of the agent's figures is held between one of Docker's from before it and one from after.

use std::collections::{BTreeMap, BTreeSet};

use ecsd_lab::sim::{METRICS, Status};
use ecsd_lab::{Container, Host, Task, vm, wait};
use serde_json::Value;

use super::*;

/// Holds 24 MiB, writes 8 MiB that stay in the page cache, and reads 4 MiB past that cache.
const LOAD: &str = "set -e
    dd if=/dev/zero bs=24M count=1 | { head -c 1 >/tmp/held; sleep 9999; } &
    dd if=/dev/zero of=/disk/data bs=1M count=8 conv=fsync
    dd if=/disk/data of=/dev/null bs=1M count=4 iflag=direct
    until [ -s /tmp/held ]; do sleep 0.1; done
    echo loaded";
const DISK: &str = "/var/lib/docker/lab-disk";
const DOWNLOAD_MIB: u32 = 3;
const SPINNER_CORES: f64 = 0.125;

struct Subject<'a> {
    host: &'a Host,
    id: String,
    url: String,
}

impl Subject<'_> {
    fn of<'a>(host: &'a Host, task: &Task) -> Subject<'a> {
        let url = format!("{}/stats", v4_url(host, task, "app"));
        Subject { host, id: host.container_id(task, "app"), url }
    }

    fn by_docker(&self) -> Value {
        let url = format!("http://docker/containers/{}/stats?stream=false&one-shot=true", self.id);
        let reply = self.host.sh(&format!("curl -fsS --unix-socket /run/docker.sock '{url}'"));
        serde_json::from_str(&reply).expect("JSON")
    }

    /// Docker's reading, a later one of the agent's, and then Docker's again.
    fn bracket(&self) -> [Value; 3] {
        let before = self.by_docker();
        let asked = Timestamp::now();
        let ours = wait::value("a fresh reading", || {
            Some(self.host.get(&self.url).json()).filter(|stats| time(&stats["read"]) > asked)
        });
        [before, ours, self.by_docker()]
    }
}

/// The numbers in some sections of a reading, by their paths.
fn figures(stats: &Value, sections: &[&str]) -> BTreeMap<String, u64> {
    fn collect(value: &Value, path: String, into: &mut BTreeMap<String, u64>) {
        match value {
            Value::Number(figure) => drop(into.insert(path, figure.as_u64().expect("a count"))),
            Value::Object(fields) => {
                fields
                    .iter()
                    .for_each(|(name, field)| collect(field, format!("{path}.{name}"), into));
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    // Devices come in no set order.
                    match item.get("op") {
                        Some(op) => {
                            let device = format!("{}:{}", item["major"], item["minor"]);
                            collect(&item["value"], format!("{path}.{device}.{}", text(op)), into);
                        }
                        None => collect(item, format!("{path}.{index}"), into),
                    }
                }
            }
            _ => {}
        }
    }
    let mut all = BTreeMap::new();
    sections.iter().for_each(|&name| collect(&stats[name], name.into(), &mut all));
    all
}

#[track_caller]
fn assert_between(readings: &[Value; 3], sections: &[&str]) {
    let [before, ours, after] = readings.each_ref().map(|stats| figures(stats, sections));
    let mut differences = Vec::new();
    for path in before.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
        let [before, ours, after] = [&before, &ours, &after].map(|figures| figures.get(path));
        if !(before..=after).contains(&ours) {
            differences.push(format!("{path} is {ours:?}; Docker has {before:?}, then {after:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}

fn disk_bytes(stats: &Value, op: &str) -> f64 {
    let devices =
        stats["blkio_stats"]["io_service_bytes_recursive"].as_array().into_iter().flatten();
    devices
        .filter(|it| text(&it["op"]).eq_ignore_ascii_case(op))
        .map(|it| number(&it["value"]))
        .sum()
}

/// What ECS counts as memory in use.
fn memory_mib(stats: &Value, is_v2: bool) -> f64 {
    let memory = &stats["memory_stats"];
    let cache = &memory["stats"][if is_v2 { "inactive_file" } else { "cache" }];
    ((number(&memory["usage"]) - number(cache)) / MIB).floor()
}

/// Docker's directory is on the machine's own disk, but the virtual machine has none to write to.
fn provide_disk(host: &Host) {
    host.sh(&format!("mkdir {DISK}"));
    if vm::is_inside() {
        host.sh(&format!(
            "[ -e /dev/loop-control ] || mknod /dev/loop-control c 10 237; mknod /dev/loop0 b 7 0
            truncate -s 32M /var/disk; busybox mke2fs -F /var/disk; mount -t ext4 -o loop /var/disk {DISK}"
        ));
    }
}

#[test]
fn under_a_known_load_the_figures_agree_with_dockers() {
    let host = Host::builder().start();
    provide_disk(&host);
    let app = asleep_after("app", &format!("{}\n{LOAD}", serve_mebibytes(DOWNLOAD_MIB)));
    let loaded = Task::new("loaded")
        .host_volume("disk", Some(DISK))
        .container(app.set("memory", 96).mount("disk", "/disk"));
    let spinning = Task::new("spinning")
        .limits(SPINNER_CORES, 64)
        .container(Container::new("app", "while :; do :; done"));
    host.ecs.run(&loaded);
    host.ecs.run(&spinning);
    wait::until("the load to end", || {
        let output = host.output(&loaded, "app");
        assert_eq!(host.ecs.view(&loaded).status, Status::Running, "{output}");
        output.lines().any(|line| line == "loaded")
    });
    download(&host, &loaded, "app");
    let (resting, spinner) = (Subject::of(&host, &loaded), Subject::of(&host, &spinning));
    let is_v2 = TaskCgroup::of(&host, &loaded).is_v2;

    // Unlike a counter, a gauge can be bracketed only while it stands still.
    let gauges = ["memory_stats", "pids_stats"];
    let readings = wait::value("the container to come to rest", || {
        Some(resting.bracket())
            .filter(|[before, _, after]| figures(before, &gauges) == figures(after, &gauges))
    });
    assert_between(
        &readings,
        &["cpu_stats", "memory_stats", "pids_stats", "blkio_stats", "networks"],
    );
    assert_between(&spinner.bracket(), &["cpu_stats"]);
    let [_, ours, before] = readings;
    assert!(memory_mib(&ours, is_v2) >= 24.0, "{ours:#}");
    assert!(number(&ours["networks"]["eth0"]["tx_bytes"]) > f64::from(DOWNLOAD_MIB) * MIB);
    // Version 1 counts a disk only under some I/O schedulers, or once it has been throttled.
    if is_v2 {
        assert!(disk_bytes(&ours, "read") >= 4.0 * MIB, "{ours:#}");
        assert!(disk_bytes(&ours, "write") >= 8.0 * MIB, "{ours:#}");
    }

    // All the samples of the second cycle are from after the first.
    let first = next_with(&host, METRICS, &spinning, "app");
    let spun_before = spinner.by_docker();
    let cycle = host.ecs.await_cycle_after(METRICS, first.time());
    let (spun_after, after) = (spinner.by_docker(), resting.by_docker());

    let metrics = entry(&cycle, &loaded, "app");
    let assert_set = |set: &Value, slack: f64, figure: &dyn Fn(&Value) -> f64| {
        let (one, other) = (figure(&before), figure(&after));
        let range = one.min(other) - slack..=one.max(other) + slack;
        let agrees = ["min", "max"].iter().all(|end| range.contains(&number(&set[end])));
        assert!(agrees, "{set} is outside Docker's {range:?}, in {metrics:#}");
    };
    // The kernel charges memory in batches, which may tip the rounding either way.
    assert_set(&metrics["memoryStatsSet"], 1.0, &|stats| memory_mib(stats, is_v2));
    for op in ["read", "write"] {
        let set = &metrics["storageStatsSet"][format!("{op}SizeBytes")];
        assert_set(set, 0.0, &|stats| disk_bytes(stats, op));
    }
    for way in ["rx", "tx"] {
        for counter in ["Bytes", "Packets", "Errors", "Dropped"] {
            let field = format!("{way}_{}", counter.to_lowercase());
            let set = &metrics["networkStatsSet"][format!("{way}{counter}")];
            assert_set(set, 0.0, &|stats| number(&stats["networks"]["eth0"][&field]));
        }
        let rate = number(&metrics["networkStatsSet"][format!("{way}BytesPerSecond")]["min"]);
        assert!(rate < 1000.0, "at rest there is next to no traffic: {metrics:#}");
    }
    assert_eq!(number(&metrics["cpuStatsSet"]["min"]), 0.0, "{metrics:#}");

    // A rate cannot be bracketed. The margin is well short of a factor of two, such as two cores give.
    let used = |stats: &Value| number(&stats["cpu_stats"]["cpu_usage"]["total_usage"]);
    let elapsed = time(&spun_after["read"]).duration_since(time(&spun_before["read"]));
    let cores = (used(&spun_after) - used(&spun_before)) / 1e9 / elapsed.as_secs_f64();
    let by_docker = 100.0 * cores / number(&spun_after["cpu_stats"]["online_cpus"]);
    let cpu = &entry(&cycle, &spinning, "app")["cpuStatsSet"];
    let mean = number(&cpu["sum"]) / number(&cpu["sampleCount"]);
    assert!((0.7..1.4).contains(&(mean / by_docker)), "Docker has {by_docker}% of the host: {cpu}");
}
