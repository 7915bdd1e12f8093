//! The memory that stopped tasks take until their cleanup, and credentials while an agent loads them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::watch;
use crate::Options;
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit};

const AT_ONCE: usize = 50;
const RESTARTS: usize = 5;
const LIFETIME: Duration = Duration::from_millis(100);

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let builder =
        BenchHost::default_builder(options).setting("ECS_IMAGE_PULL_BEHAVIOR=prefer-cached");
    let bench = BenchHost::with_stand_in(builder, Some(LIFETIME));
    let (host, count) = (&bench.host, options.stopped);
    for tasks in bench.tasks(count as usize).chunks(AT_ONCE) {
        bench.send(tasks);
        for task in tasks {
            assert_eq!(
                host.ecs.await_stopped(task)["app"].exit_code,
                Some(0),
                "{task} did not run"
            );
        }
    }
    let memory = |report: &mut Report, figure: String| {
        bench.settle();
        let agent = bench.agent();
        let samples = watch(Duration::from_secs(2), || agent.resident_mib());
        let anonymous = Samples::new(Unit::Mib, [agent.anonymous_mib()]);
        report
            .add(Row::new(&figure, Samples::new(Unit::Mib, samples)).target(Target::AtMost(30.0)));
        report.add(Row::new(format!("{figure}, anonymous only"), anonymous));
    };
    memory(report, format!("Resident memory, {count} stopped tasks"));

    bench.stand_in().set_lifetime(None);
    let live = bench.tasks(1);
    bench.run(&live);
    let id = live[0].json()["roleCredentials"]["credentialsId"].as_str().expect("it has a role");
    let url = format!("http://127.0.0.1:51679/v2/credentials/{id}");
    let is_done = AtomicBool::new(false);
    let answers = thread::scope(|scope| {
        let client = scope.spawn(|| {
            let mut answers = Vec::new();
            while !is_done.load(Ordering::Relaxed) {
                // AWS's SDKs give up on a request after a second or two.
                let began = Instant::now();
                let is_ok = host.try_sh(&format!("curl -fsS -m 1 {url}")).is_ok();
                answers.push((is_ok, began.elapsed()));
            }
            answers
        });
        (0..RESTARTS).for_each(|_| host.restart_agent());
        is_done.store(true, Ordering::Relaxed);
        client.join().expect("request credentials")
    });
    memory(report, "... after a restart".into());
    let failures = answers.iter().filter(|(is_ok, _)| !is_ok).count();
    let row = Row::new(
        "... failed credentials requests over it",
        Samples::new(Unit::Count, [failures as f64]),
    );
    report.add(row.target(Target::AtMost(0.0)));
    report.note(format!(
        "Stopped: tasks that ran for {LIFETIME:?} on the stand-in Docker, under the default cleanup \
         wait. Over {RESTARTS} restarts, one client made {} requests in a row, each with a limit of 1 s. \
         The slowest took {:.0?}.",
        answers.len(),
        answers.iter().map(|(_, took)| *took).max().unwrap_or_default(),
    ));
    bench
}
