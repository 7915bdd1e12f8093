//! The measurements. Each section boots hosts of its own, so none depends on another.

mod boot;
mod churn;
mod cpu;
mod growth;
mod idle;
mod launch;
mod production;
mod requests;
mod start;
mod stopped;

use std::thread;
use std::time::{Duration, Instant};

use crate::Options;
use crate::bench_host::BenchHost;
use crate::report::Report;

const NO_METRICS: &str = "not every task's metrics were sent";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Section {
    /// Memory with no tasks, and the size of the binary
    Idle,
    /// Memory and CPU with many idle tasks
    Cpu,
    /// From `systemctl start` to ACS
    Start,
    /// From the end of user data to ACS
    Boot,
    /// From a payload of one task to RUNNING, and from its stop to STOPPED
    Task,
    /// From a payload of an awsvpc task with ordered containers and secrets to RUNNING
    Production,
    /// The same with an image of 200 MiB that the host lacks
    Cold,
    /// From a payload of many tasks to RUNNING
    Burst,
    /// Credentials and metadata under load
    Requests,
    /// Memory with thousands of stopped tasks, and credentials over a restart
    Stopped,
    /// Memory, CPU and the cost of a change, as the number of tasks grows
    Growth,
    /// Memory and descriptors over many short tasks and broken connections
    Churn,
}

impl Section {
    pub const TABLE: [Section; 10] = [
        Self::Idle,
        Self::Cpu,
        Self::Start,
        Self::Boot,
        Self::Task,
        Self::Production,
        Self::Cold,
        Self::Burst,
        Self::Requests,
        Self::Stopped,
    ];

    /// The others use the stand-in for Docker, which serves only what ecsd needs.
    pub fn suits_any_agent(self) -> bool {
        !matches!(self, Self::Stopped | Self::Growth | Self::Churn)
    }

    /// Returns the section's hosts, still running.
    pub fn run(self, options: &Options, report: &mut Report) -> Vec<BenchHost> {
        match self {
            Self::Idle => vec![idle::run(options, report)],
            Self::Cpu => vec![cpu::run(options, report)],
            Self::Start => vec![start::run(options, report)],
            Self::Boot => vec![boot::run(options, report)],
            Self::Task => vec![launch::run(options, 1, options.repeats_or(9), report)],
            Self::Production => vec![production::run(options, production::Image::Cached, report)],
            Self::Cold => vec![production::run(options, production::Image::Absent, report)],
            Self::Burst => {
                vec![launch::run(options, options.tasks.into(), options.repeats_or(3), report)]
            }
            Self::Stopped => vec![stopped::run(options, report)],
            Self::Requests => vec![requests::run(options, report)],
            Self::Growth => growth::run(options, report).into(),
            Self::Churn => vec![churn::run(options, report)],
        }
    }
}

/// Takes evenly spaced samples over `period`.
fn watch<T>(period: Duration, sample: impl Fn() -> T) -> Vec<T> {
    const SAMPLES: u32 = 11;
    let began = Instant::now();
    let sample_on_time = |number| {
        thread::sleep((period * number / SAMPLES).saturating_sub(began.elapsed()));
        sample()
    };
    (1..=SAMPLES).map(sample_on_time).collect()
}

/// Returns each counter's increase per minute during `work`.
fn per_minute<const N: usize>(counters: impl Fn() -> [f64; N], work: impl FnOnce()) -> [f64; N] {
    let (before, began) = (counters(), Instant::now());
    work();
    let (after, minutes) = (counters(), began.elapsed().as_secs_f64() / 60.0);
    std::array::from_fn(|index| (after[index] - before[index]) / minutes)
}
