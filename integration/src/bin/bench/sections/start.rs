//! The time from `systemctl start` to the agent's ACS request, compared with a unit that makes one request.

use ecsd_lab::sim::ACS_CONNECT;
use jiff::Timestamp;

use crate::Options;
use crate::arrivals::{Arrivals, milliseconds};
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit, interleave};

const TOKEN_PATH: &str = "/latest/api/token";

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(BenchHost::builder(options));
    let host = &bench.host;
    let imds = host.sh("sed -n 's/^AWS_EC2_METADATA_SERVICE_ENDPOINT=//p' /etc/ecs/ecs.config");
    // Once enabled, it stays loaded between starts, as the agent's unit does.
    host.write("/etc/systemd/system/baseline.service", &baseline_unit(&imds));
    host.sh("systemctl enable baseline");

    let stop = || host.sh("systemctl stop ecs; systemctl reset-failed ecs baseline");
    let start = |unit: &str| {
        bench.settle();
        let clock = host.sh(&format!("echo ${{EPOCHREALTIME/./}}; exec systemctl start {unit}"));
        Timestamp::from_microsecond(clock.parse().expect("a number")).expect("a time")
    };
    let time_to = |kind, began| milliseconds(began, Arrivals::since(&host.ecs, began).first(kind));
    let start_agent = || {
        let connections = host.ecs.connections();
        let began = start("ecs");
        host.ecs.await_connections(connections + 1);
        bench.settle();
        time_to(ACS_CONNECT, began)
    };
    let baseline = || {
        stop();
        time_to(TOKEN_PATH, start("baseline"))
    };
    let first_start = || {
        host.reset_agent();
        start_agent()
    };
    let restart = || {
        stop();
        start_agent()
    };
    let repeats = options.repeats_or(9);
    let [baseline, first_start, restart] = interleave(repeats, [&baseline, &first_start, &restart])
        .map(|times| Samples::new(Unit::Milliseconds, times));
    host.restart_agent();

    for (state, times) in [("no saved state", first_start), ("registered before", restart)] {
        let row = Row::new(format!("`systemctl start` to ACS connected, {state}"), times);
        report.add(row.baseline(baseline.clone()).target(Target::Ratio(3.0)));
    }
    report.note(format!(
        "Start: {repeats} runs, with Docker up, until the request for the websocket arrives. The \
         agent reaches ECS's API and the websocket over TLS, with a full handshake for each. The \
         baseline is a unit whose curl makes one request to IMDS, without TLS."
    ));
    bench
}

fn baseline_unit(imds: &str) -> String {
    format!(
        "[Service]
Type=oneshot
ExecStart=curl -sSf -o /dev/null -X PUT -H 'x-aws-ec2-metadata-token-ttl-seconds: 60' {imds}{TOKEN_PATH}

[Install]
WantedBy=multi-user.target
"
    )
}
