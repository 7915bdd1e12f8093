//! The time from a payload to its last RUNNING or STOPPED report, compared with Docker's own calls.

use std::sync::Barrier;

use jiff::Timestamp;

use crate::Options;
use crate::arrivals::{Arrivals, milliseconds};
use crate::baseline::{Template, remove_copies, side_by_side};
use crate::bench_host::BenchHost;
use crate::docker::Docker;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit, interleave};

/// In milliseconds.
struct Times {
    start: f64,
    stop: f64,
}

pub fn run(options: &Options, count: usize, repeats: usize, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(BenchHost::builder(options));

    // The first container is slower, as nothing is cached. It is only the template for the baseline.
    let first = bench.tasks(1);
    bench.run(&first);
    let template = Template::of(bench.host.inspect(&first[0], "app"), &first[0]);
    bench.remove(&first);

    let [agent, baseline] =
        interleave(repeats, [&|| by_agent(&bench, count), &|| by_docker(&bench, &template, count)]);
    let row = |figure, pick: fn(&Times) -> f64| {
        let samples = |runs: &[Times]| Samples::new(Unit::Milliseconds, runs.iter().map(pick));
        Row::new(figure, samples(&agent)).baseline(samples(&baseline)).target(Target::Ratio(1.1))
    };
    let tasks = if count == 1 { "one task".into() } else { format!("{count} tasks") };
    report.add(row(format!("Payload of {tasks} to RUNNING submitted"), |times| times.start));
    if count == 1 {
        report.add(row("Stop to STOPPED submitted".into(), |times| times.stop));
    }
    report.note(format!(
        "Payload of {tasks}: {repeats} runs, in bridge mode, with the image on the host and \
         `ECS_IMAGE_PULL_BEHAVIOR=prefer-cached`. The baseline creates, starts and stops as many copies \
         of the agent's container through Docker's API, all at once."
    ));
    bench
}

fn by_agent(bench: &BenchHost, count: usize) -> Times {
    let tasks = bench.tasks(count);
    let time_to = |status, act: &dyn Fn()| {
        bench.settle();
        let began = Timestamp::now();
        act();
        let arrivals = Arrivals::since(&bench.host.ecs, began);
        let last = tasks.iter().map(|task| arrivals.report(task, status)).max();
        milliseconds(arrivals.first("PayloadMessage"), last.expect("there is a task"))
    };
    Times {
        start: time_to("RUNNING", &|| drop(bench.run(&tasks))),
        stop: time_to("STOPPED", &|| bench.remove(&tasks)),
    }
}

fn by_docker(bench: &BenchHost, template: &Template, count: usize) -> Times {
    let docker = &Docker::of(&bench.host);
    let names = Vec::from_iter((0..count).map(|number| format!("baseline-{number}")));
    let time_of = |act: &(dyn Fn(usize) + Sync)| {
        let everyone = Barrier::new(count);
        bench.settle();
        let spans = side_by_side(count, |number| {
            everyone.wait();
            let began = Timestamp::now();
            act(number);
            [began, Timestamp::now()]
        });
        let mut moments = spans.concat();
        moments.sort();
        milliseconds(moments[0], moments[moments.len() - 1])
    };
    let start = time_of(&|number| template.create_and_start(docker, &names[number], number));
    let stop = time_of(&|number| {
        drop(docker.call("POST", &format!("/containers/{}/stop", names[number]), ""))
    });
    remove_copies(&bench.host, &names);
    Times { start, stop }
}
