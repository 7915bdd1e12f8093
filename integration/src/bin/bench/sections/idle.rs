//! The idle agent's memory, threads and wake-ups, and the size of its binary.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{per_minute, watch};
use crate::Options;
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit};

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(BenchHost::builder(options));
    let (agent, period) = (bench.agent(), options.window() / 6);
    let mut resident = Vec::new();
    let watch_memory = || resident = watch(period, || agent.resident_mib());
    let [wake_ups] = per_minute(|| [agent.wake_ups()], watch_memory);
    let memory = Samples::new(Unit::Mib, resident);
    report.add(Row::new("Resident memory, idle", memory).target(Target::AtMost(18.0)));

    let anonymous = Samples::new(Unit::Mib, [agent.anonymous_mib()]);
    report.add(Row::new("... of which anonymous, idle", anonymous).target(Target::AtMost(3.0)));

    report.add(Row::new("Threads, idle", Samples::new(Unit::Count, [agent.threads()])));
    report.add(Row::new("Wake-ups a minute, idle", Samples::new(Unit::Count, [wake_ups.round()])));

    let scratch = bench.host.path("/tmp/stripped");
    let size = agent.programs().iter().map(|program| stripped_mib(program, &scratch)).sum();
    let size = Samples::new(Unit::Mib, [size]);
    report.add(Row::new("Stripped binary", size).target(Target::AtMost(20.0)));
    report.note(format!(
        "Idle: over {period:.0?}. The agent is every process of `ecs.service`, and an `ecs-agent` \
         container and its shim if there is one. The host has {} and Docker {}.",
        bench.host.sh("systemctl --version | sed -n '1s/ (.*//p'"),
        bench.host.sh("docker version -f '{{.Server.Version}}'"),
    ));
    bench
}

fn stripped_mib(program: &Path, scratch: &Path) -> f64 {
    let status = Command::new("strip").arg("-o").args([scratch, program]).status();
    assert!(status.expect("run strip").success(), "cannot strip {}", program.display());
    fs::metadata(scratch).expect("measure the stripped binary").len() as f64 / f64::from(1 << 20)
}
