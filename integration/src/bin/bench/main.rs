//! Measures an agent's speed, size and growth in disposable hosts. `scripts/bench` runs it.
//!
//! `--versus` measures another agent in the same run, with each section that is not particular to ecsd.

mod arrivals;
mod baseline;
mod bench_host;
mod docker;
mod report;
mod samples;
mod sections;
mod stand_in;
mod usage;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use std::{process, thread};

use clap::Parser;

use self::report::Report;
use self::sections::Section;

/// Measures the agent against its baselines. The targets assume the default counts and times.
#[derive(Parser, Clone)]
#[command(name = "scripts/bench")]
struct Options {
    /// By default, all but growth and churn
    sections: Vec<Section>,
    /// Also measure the agent that this command installs. It is given a test host's root directory
    #[arg(long, value_name = "COMMAND")]
    versus: Option<String>,
    /// That command, while the other agent is being measured.
    #[arg(skip)]
    installer: Option<String>,
    /// Keep the last section's hosts up, as it left them, until this program is ended
    #[arg(long)]
    keep: bool,
    /// Runs of each measurement [default: 9; 3 for burst, requests and boot; 1 for cpu]
    #[arg(long)]
    repeats: Option<NonZeroUsize>,
    /// Tasks in burst and cpu. Growth runs a tenth of this, this, and ten times this
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
    tasks: u16,
    /// Seconds over which idle CPU is measured. Each of Docker's shims collects garbage every 120
    #[arg(long, default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..))]
    window: u64,
    /// Seconds of each run of wrk
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    load: u64,
    /// Short tasks in churn
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(8..))]
    churn: u32,
    /// Tasks in stopped
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    stopped: u32,
}

impl Options {
    fn repeats_or(&self, default: usize) -> usize {
        self.repeats.map_or(default, NonZeroUsize::get)
    }

    fn window(&self) -> Duration {
        Duration::from_secs(self.window)
    }
}

fn main() {
    let options = Options::parse();
    let chosen = if options.sections.is_empty() { &Section::TABLE[..] } else { &options.sections };
    let mut report = Report::begin();
    let mut benches = Vec::new();
    for section in chosen {
        let other = options.versus.clone().filter(|_| section.suits_any_agent());
        for installer in other.map(Some).into_iter().chain([None]) {
            benches.clear();
            eprintln!(
                "==> {section:?}{}",
                if installer.is_some() { ", the other agent" } else { "" }
            );
            let began = Instant::now();
            report.is_for_other_agent = installer.is_some();
            benches = section.run(&Options { installer, ..options.clone() }, &mut report);
            eprintln!("    took {:.0?}", began.elapsed());
        }
    }
    println!("\n{report}");

    if options.keep {
        benches.iter().for_each(bench_host::BenchHost::print_shell_command);
        eprintln!("Ctrl-C or `kill {}` destroys the hosts.", process::id());
        loop {
            thread::park();
        }
    }
}
