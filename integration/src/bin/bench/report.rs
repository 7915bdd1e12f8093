//! The table, in Markdown, with the method and the hardware below it.

use std::{fmt, fs, thread};

use crate::samples::Samples;
use crate::usage::field;

const HEADINGS: [&str; 7] =
    ["Figure", "Measured", "Baseline", "Ratio", "Other agent", "Target", "Holds"];

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    /// The median's limit, as a multiple of the other agent's.
    AtMostOfOther(f64),
    AtLeastOfOther(f64),
    /// The maximum median, as a multiple of the baseline's.
    Ratio(f64),
}

#[must_use]
pub struct Row {
    figure: String,
    measured: Samples,
    baseline: Option<Samples>,
    target: Option<Target>,
    void_reason: Option<&'static str>,
}

impl Row {
    pub fn new(figure: impl Into<String>, measured: Samples) -> Row {
        Row { figure: figure.into(), measured, baseline: None, target: None, void_reason: None }
    }

    pub fn baseline(self, baseline: Samples) -> Row {
        Row { baseline: Some(baseline), ..self }
    }

    pub fn target(self, target: Target) -> Row {
        Row { target: Some(target), ..self }
    }

    /// A figure that was not measured under the target's conditions gets no verdict.
    pub fn void_unless(self, condition: bool, void_reason: &'static str) -> Row {
        Row { void_reason: self.void_reason.or((!condition).then_some(void_reason)), ..self }
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.measured.median() / self.baseline.as_ref()?.median())
    }

    fn as_other_agent(&self) -> String {
        let ratio = self.ratio().map(|ratio| format!(", {ratio:.2}x")).unwrap_or_default();
        let void = self.void_reason.map(|reason| format!(", VOID: {reason}")).unwrap_or_default();
        format!("{}{ratio}{void}", self.measured)
    }

    fn cells(&self, other: Option<&Row>) -> [String; 7] {
        let (median, unit, ratio) = (self.measured.median(), self.measured.unit, self.ratio());
        let share = other.map(|other| median / other.measured.median());
        let judged = self.target.and_then(|target| {
            Some(match target {
                Target::AtMost(most) => (format!("at most {}", unit.show(most)), median <= most),
                Target::Ratio(most) => {
                    (format!("at most {most}x"), ratio.expect("a ratio needs a baseline") <= most)
                }
                Target::AtMostOfOther(most) => {
                    (format!("at most {most}x the other's; is {:.2}x", share?), share? <= most)
                }
                Target::AtLeastOfOther(least) => {
                    (format!("at least {least}x the other's; is {:.2}x", share?), share? >= least)
                }
            })
        });
        let verdict = match (self.void_reason, &judged) {
            (Some(void_reason), _) => format!("VOID: {void_reason}"),
            (None, Some((_, true))) => "yes".into(),
            (None, Some((_, false))) => "NO".into(),
            (None, None) => String::new(),
        };
        [
            self.figure.clone(),
            self.measured.to_string(),
            self.baseline.as_ref().map(Samples::to_string).unwrap_or_default(),
            ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default(),
            other.map(Row::as_other_agent).unwrap_or_default(),
            judged.map(|(target, _)| target).unwrap_or_default(),
            verdict,
        ]
    }
}

pub struct Report {
    /// The other agent is measured first. Its rows fill a column of ecsd's rows of the same name.
    pub is_for_other_agent: bool,
    other_rows: Vec<Row>,
    rows: Vec<[String; 7]>,
    notes: Vec<String>,
    machine: String,
}

impl Report {
    pub fn begin() -> Report {
        Report {
            is_for_other_agent: false,
            other_rows: Vec::new(),
            rows: Vec::new(),
            notes: Vec::new(),
            machine: describe_machine(),
        }
    }

    /// Also prints the row immediately, so that a later failure does not lose it.
    pub fn add(&mut self, row: Row) {
        let cells = row.cells(self.other_rows.iter().rfind(|other| other.figure == row.figure));
        eprintln!("    {}", cells.join(" | "));
        if self.is_for_other_agent { self.other_rows.push(row) } else { self.rows.push(cells) }
    }

    pub fn note(&mut self, text: String) {
        self.notes.extend((!self.is_for_other_agent).then_some(text));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let headings = HEADINGS.map(String::from);
        let widths: [usize; 7] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].len()).fold(headings[column].len(), usize::max)
        });
        let rule = widths.map(|width| "-".repeat(width));
        for row in [&headings, &rule].into_iter().chain(&self.rows) {
            row.iter().zip(widths).try_for_each(|(cell, width)| write!(f, "| {cell:width$} "))?;
            writeln!(f, "|")?;
        }
        writeln!(f, "\nMedians, with the range in brackets. A ratio is of two medians.\n")?;
        self.notes.iter().try_for_each(|note| writeln!(f, "- {note}"))?;
        if cfg!(debug_assertions) {
            writeln!(f, "- This is a debug build of the simulator, which adds to the times.")?;
        }
        write!(f, "\n{}", self.machine)
    }
}

fn describe_machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let cpus = read("/proc/cpuinfo");
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let is_v2 = fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap_or_default();
    format!(
        "Hardware: {} CPUs ({}), {:.0} GiB, Linux {}, cgroup v{}. Load average at the start: {}.",
        thread::available_parallelism().expect("count the CPUs"),
        model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()),
        field(&read("/proc/meminfo"), "MemTotal:").expect("a memory size") / f64::from(1 << 20),
        read("/proc/sys/kernel/osrelease").trim(),
        if is_v2 { 2 } else { 1 },
        read("/proc/loadavg").split(' ').next().unwrap_or_default(),
    )
}
