//! Three hosts side by side, each with ten times the tasks of the last, on the stand-in Docker.

use std::thread;
use std::time::Duration;

use ecsd_lab::wait;
use jiff::Timestamp;

use super::{NO_METRICS, per_minute, watch};
use crate::Options;
use crate::arrivals::{self, Arrivals, milliseconds};
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit, interleave};
use crate::usage::Agent;

/// The largest ratio that still counts as the same cost.
const SAME: Target = Target::Ratio(1.25);
/// Shorter than the 1 s cleanup delay, because cleanup is another state change.
const SETTLE_TIME: Duration = Duration::from_millis(200);

pub fn run(options: &Options, report: &mut Report) -> [BenchHost; 3] {
    let middle = usize::from(options.tasks);
    let counts = [middle.div_ceil(10), middle, middle * 10];
    let benches = counts.map(|_| BenchHost::with_stand_in(BenchHost::builder(options), None));
    let tasks = [0, 1, 2].map(|size| benches[size].tasks(counts[size]));
    for (bench, tasks) in benches.iter().zip(&tasks) {
        tasks.chunks(25).for_each(|payload| drop(bench.run(payload)));
    }

    let (agents, window) = (benches.each_ref().map(BenchHost::agent), options.window());
    // An agent holds samples until it sends them, so its memory takes a while to fill.
    thread::sleep(window / 2);
    let (began, mut memory) = (Timestamp::now(), Vec::new());
    let cpu = per_minute(
        || agents.each_ref().map(Agent::cpu_milliseconds),
        || memory = watch(window, || agents.each_ref().map(Agent::resident_mib)),
    );
    let anonymous = agents.each_ref().map(|it| Samples::new(Unit::Mib, [it.anonymous_mib()]));
    let has_metrics = (benches.iter().zip(&tasks))
        .all(|(bench, tasks)| arrivals::has_metrics(&bench.host.ecs, tasks, began));
    let memory = [0, 1, 2].map(|size| Samples::new(Unit::Mib, memory.iter().map(|all| all[size])));
    let cpu = cpu.map(|time| Samples::new(Unit::Milliseconds, [time]));

    for (figure, samples) in [("Resident memory", &memory), ("The agent's CPU a minute", &cpu)] {
        report.add(Row::new(format!("{figure}, {} tasks", counts[0]), samples[0].clone()));
        for size in [1, 2] {
            let (fewer, more) = (counts[size - 1], counts[size]);
            report.add(
                Row::new(format!("... {more} tasks, over {fewer}"), samples[size].clone())
                    .baseline(samples[size - 1].clone())
                    .target(Target::Ratio(more as f64 / fewer as f64))
                    .void_unless(has_metrics, NO_METRICS),
            );
        }
    }
    let each_further_task = |size: usize| {
        let added = (counts[size] - counts[size - 1]).max(1) as f64;
        let step = |all: &[Samples; 3]| (all[size].median() - all[size - 1].median()) / added;
        let (kib, time) = (step(&anonymous) * 1024.0, step(&cpu));
        format!("{kib:.1} KiB of anonymous memory and {time:.2} ms a minute up to {}", counts[size])
    };
    report.note(format!(
        "Growth: over {window:?}, on a stand-in Docker whose containers are real processes in real \
         cgroups. Each further task costs {}, then {}.",
        each_further_task(1),
        each_further_task(2)
    ));

    let repeats = options.repeats_or(9);
    let changes = interleave(repeats, [&|| one_change(&benches[0]), &|| one_change(&benches[2])]);
    for (index, what, unit) in [(0, "written", Unit::Kib), (1, "time", Unit::Milliseconds)] {
        let [few, many] = changes
            .each_ref()
            .map(|costs| Samples::new(unit, costs.iter().map(|cost| cost[index])));
        let figure = format!("One change, {what}: {} tasks, over {}", counts[2], counts[0]);
        report.add(Row::new(figure, many).baseline(few).target(SAME));
    }
    report.note(format!(
        "One change: {repeats} runs in which one more task's container exits. The time is from \
         Docker's event to STOPPED submitted. The bytes are all that the agent writes, sockets \
         included, until {SETTLE_TIME:?} after that."
    ));
    benches.iter().for_each(|bench| bench.stand_in().assert_no_unknown_requests());
    benches
}

/// Returns the KiB written and the milliseconds taken.
fn one_change(bench: &BenchHost) -> [f64; 2] {
    let (agent, ecs, tasks) = (bench.agent(), &bench.host.ecs, bench.tasks(1));
    let others = bench.stand_in().containers();
    let ids = bench.run(&tasks);
    bench.settle();

    let before = agent.written_kib();
    let exited = bench.stand_in().exit(&ids[0]);
    ecs.await_stopped(&tasks[0]);
    thread::sleep(SETTLE_TIME);
    let written = agent.written_kib() - before;
    let reported = Arrivals::since(ecs, exited).report(&tasks[0], "STOPPED");

    wait::until("the agent to remove the container", || bench.stand_in().containers() == others);
    [written, milliseconds(exited, reported)]
}
