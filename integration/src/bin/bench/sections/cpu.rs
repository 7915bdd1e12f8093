//! The CPU cost of idle tasks: the agent and Docker together, compared with Docker alone.

use std::thread;
use std::time::{Duration, Instant};

use ecsd_lab::Host;
use jiff::Timestamp;

use super::{NO_METRICS, per_minute, watch};
use crate::Options;
use crate::arrivals;
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit};
use crate::usage::Cgroup;

const TASK_METRICS: &str = "ECSD_PROMETHEUS_TASK_METRICS";
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);

/// Milliseconds a minute: of the agent, of Docker, and of the system's services.
type Cpu = [f64; 3];

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(BenchHost::builder(options));
    let (host, window, repeats) = (&bench.host, options.window(), options.repeats_or(1));
    let tasks = bench.tasks(options.tasks.into());
    bench.run(&tasks);
    let calm_down = || thread::sleep(Duration::from_secs(5).min(window));

    let (mut with_agent, mut scraped, mut without) = (Vec::new(), Vec::new(), Vec::new());
    let (mut resident, mut anonymous, mut has_metrics) = (Vec::new(), Vec::new(), true);
    for _ in 0..repeats {
        calm_down();
        let (agent, began) = (bench.agent(), Timestamp::now());
        let watch_memory = || resident.extend(watch(window, || agent.resident_mib()));
        with_agent.push(measure(host, || agent.cpu_milliseconds(), watch_memory));
        anonymous.push(agent.anonymous_mib());
        has_metrics &= arrivals::has_metrics(&host.ecs, &tasks, began);

        if options.installer.is_none() {
            host.sh(&format!("echo {TASK_METRICS}=true >>/etc/ecs/ecs.config"));
            host.restart_agent();
            calm_down();
            let agent = bench.agent();
            scraped.push(measure(host, || agent.cpu_milliseconds(), || scrape(host, window)));
        }

        host.sh(&format!("systemctl stop ecs; sed -i /{TASK_METRICS}/d /etc/ecs/ecs.config"));
        calm_down();
        without.push(measure(host, || 0.0, || thread::sleep(window)));
        let running = host.sh("docker ps --quiet").lines().count();
        assert_eq!(running, tasks.len(), "the containers did not outlive the agent");
        host.restart_agent();
    }

    let count = tasks.len();
    let mut add = |row: Row| report.add(row.void_unless(has_metrics, NO_METRICS));
    for (figure, samples, most) in
        [("Resident memory", resident, 22.0), ("... of which anonymous", anonymous, 7.0)]
    {
        let row = Row::new(format!("{figure}, {count} tasks"), Samples::new(Unit::Mib, samples));
        add(row.target(Target::AtMost(most)));
    }
    let part = |runs: &[Cpu], pick: fn(&Cpu) -> f64| {
        Samples::new(Unit::Milliseconds, runs.iter().map(pick))
    };
    let row = |figure: &str, runs, pick| {
        Row::new(figure, part(runs, pick)).baseline(part(&without, pick))
    };
    let with_docker: fn(&Cpu) -> f64 = |[agent, docker, _]| agent + docker;
    let figure = format!("CPU a minute, {count} idle tasks, agent plus Docker");
    add(row(&figure, &with_agent, with_docker).target(Target::Ratio(1.3)));
    add(Row::new("... of which the agent", part(&with_agent, |[agent, ..]| *agent)));
    add(row("... besides that, systemd, D-Bus and the journal", &with_agent, |[.., system]| {
        *system
    }));
    if !scraped.is_empty() {
        let figure = format!("... with task metrics scraped every {SCRAPE_INTERVAL:?}");
        add(row(&figure, &scraped, with_docker).target(Target::Ratio(1.5)));
    }
    report.note(format!(
        "CPU: {repeats} x {window:?} each way, from cgroups. The baseline is dockerd, containerd and \
         the shims, with the same containers and the agent stopped. Scraping needs `{TASK_METRICS}=true`."
    ));
    bench
}

fn measure(host: &Host, agent: impl Fn() -> f64, work: impl FnOnce()) -> Cpu {
    // The shims are in containerd's cgroup.
    let docker = ["docker", "containerd"].map(|name| Cgroup::of_service(host, name));
    // An agent can also cause load in these services.
    let system = [
        Cgroup::named(host, "init.scope"),
        Cgroup::of_service(host, "dbus"),
        Cgroup::of_service(host, "systemd-journald"),
    ];
    let total = |cgroups: &[Cgroup]| cgroups.iter().map(Cgroup::cpu_milliseconds).sum();
    per_minute(|| [agent(), total(&docker), total(&system)], work)
}

fn scrape(host: &Host, period: Duration) {
    let began = Instant::now();
    while let Some(left) = period.checked_sub(began.elapsed()) {
        let page = host.get("http://localhost:51680/metrics").body;
        assert!(page.contains("ecsd_container_cpu_seconds_total"), "no task metrics:\n{page}");
        thread::sleep(left.min(SCRAPE_INTERVAL));
    }
}
