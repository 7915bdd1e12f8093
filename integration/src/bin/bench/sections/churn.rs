//! Runs many short tasks while both websockets keep breaking, to find leaks.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ecsd_lab::{Simulator, wait};

use super::watch;
use crate::Options;
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit};

const CHECKPOINTS: usize = 8;
const AT_ONCE: usize = 50;
const LIFETIME: Duration = Duration::from_secs(1);
const BETWEEN_CUTS: Duration = Duration::from_secs(3);
const NORMAL_CLOSURE: u16 = 1000;

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let bench = BenchHost::with_stand_in(BenchHost::builder(options), Some(LIFETIME));
    let (ecs, stretch) = (&bench.host.ecs, options.churn as usize / CHECKPOINTS);
    let pids = bench.agent().pids();

    let (checkpoints, [acs_cuts, tcs_cuts]) = thread::scope(|scope| {
        let (running, ended) = mpsc::channel();
        let cutter = scope.spawn(move || keep_cutting(ecs, &ended));
        let checkpoints: [_; CHECKPOINTS] = std::array::from_fn(|index| {
            let checkpoint @ [memory, _, descriptors] = run_stretch(&bench, stretch);
            let done = (index + 1) * stretch;
            eprintln!("    after {done} tasks: {memory:.1} MiB, {descriptors} descriptors");
            checkpoint
        });
        drop(running);
        (checkpoints, cutter.join().expect("cut the websockets"))
    });
    bench.stand_in().assert_no_unknown_requests();
    let is_same_agent = bench.agent().pids().contains(&pids[0]);

    let total = stretch * CHECKPOINTS;
    report.note(format!(
        "Churn: {total} tasks of {LIFETIME:?}, up to {AT_ONCE} at once, on the stand-in Docker. ACS \
         was broken {acs_cuts} times and TCS {tcs_cuts} times. A figure has levelled off if its \
         median in the second half is close to that in the first."
    ));
    let figures = [
        ("Resident memory", Unit::Mib, 1.03),
        ("Anonymous memory", Unit::Mib, 1.05),
        ("Open descriptors", Unit::Count, 1.1),
    ];
    for (index, (figure, unit, level)) in figures.into_iter().enumerate() {
        let series = checkpoints.map(|checkpoint| checkpoint[index]);
        let half = |values: &[f64]| Samples::new(unit, values.iter().copied());
        let (first, second) = series.split_at(CHECKPOINTS / 2);
        report.add(
            Row::new(format!("{figure}, second half of {total} tasks over first"), half(second))
                .baseline(half(first))
                .target(Target::Ratio(level))
                .void_unless(is_same_agent, "the agent restarted")
                .void_unless(acs_cuts.min(tcs_cuts) >= CHECKPOINTS, "a websocket was seldom up"),
        );
        let series = series.map(|value| unit.show(value)).join(", ");
        report.note(format!("{figure} after every {stretch} tasks: {series}."));
    }
    bench
}

/// Returns the agent's memory use and descriptor count once the tasks are cleaned up.
fn run_stretch(bench: &BenchHost, count: usize) -> [f64; 3] {
    for tasks in bench.tasks(count).chunks(AT_ONCE) {
        bench.send(tasks);
        for task in tasks {
            let view = bench.host.ecs.await_stopped(task);
            assert_eq!(view["app"].exit_code, Some(0), "{task} did not run: {view:#?}");
        }
    }
    wait::until("the agent to remove every container", || bench.stand_in().containers() == 0);
    // The agent releases a stopped container at its next sampling round.
    thread::sleep(Duration::from_secs(5));
    bench.settle();
    let agent = bench.agent();
    let samples = watch(Duration::from_secs(1), || {
        [agent.resident_mib(), agent.anonymous_mib(), agent.descriptors()]
    });
    [0, 1, 2].map(|index| Samples::new(Unit::Count, samples.iter().map(|it| it[index])).median())
}

/// Returns how often ACS and TCS were disconnected, alternately without and with a close frame.
fn keep_cutting(ecs: &Simulator, ended: &Receiver<()>) -> [usize; 2] {
    let (mut acs_cuts, mut tcs_cuts, mut acs_seen) = (0, 0, 0);
    while ended.recv_timeout(BETWEEN_CUTS) == Err(RecvTimeoutError::Timeout) {
        if ecs.connections() > acs_seen {
            acs_seen = ecs.connections();
            match acs_cuts % 2 {
                0 => ecs.cut(),
                _ => ecs.close(NORMAL_CLOSURE),
            }
            acs_cuts += 1;
        }
        if ecs.is_tcs_connected() {
            match tcs_cuts % 2 {
                0 => ecs.cut_tcs(),
                _ => ecs.close_tcs(NORMAL_CLOSURE),
            }
            tcs_cuts += 1;
        }
    }
    [acs_cuts, tcs_cuts]
}
