//! The time from the end of user data to the agent's ACS request, at a host's first boot.

use ecsd_lab::sim::ACS_CONNECT;
use jiff::Timestamp;

use crate::Options;
use crate::arrivals::{Arrivals, milliseconds};
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit};

/// It ends when the benchmark says so, by which time the rest of the boot is over.
const USER_DATA: &str = "#!/bin/bash
systemctl enable --now --no-block ecs
mkfifo /run/end-user-data
read -r </run/end-user-data
";

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let repeats = options.repeats_or(3);
    let (mut times, mut last) = (Vec::new(), None);
    for _ in 0..repeats {
        last.take();
        let bench = last.insert(BenchHost::boot(BenchHost::builder(options).user_data(USER_DATA)));
        let host = &bench.host;
        host.await_sh("test -p /run/end-user-data");
        bench.settle();
        let clock = host.sh("echo ${EPOCHREALTIME/./}; echo >/run/end-user-data");
        let ended = Timestamp::from_microsecond(clock.parse().expect("a number")).expect("a time");
        host.ecs.await_connections(1);
        times.push(milliseconds(ended, Arrivals::since(&host.ecs, ended).first(ACS_CONNECT)));
    }
    let row =
        Row::new("End of user data to ACS connected", Samples::new(Unit::Milliseconds, times));
    report.add(row.target(Target::AtMostOfOther(0.2)));
    report.note(format!(
        "Boot: {repeats} first boots with cloud-init, whose user data starts the agent without waiting \
         for it. The time includes the rest of cloud-init's last stage."
    ));
    last.expect("there is a run")
}
