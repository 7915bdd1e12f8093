//! What commands print: aligned tables, colour on a terminal, JSON.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

static WRITE_ERROR: OnceLock<io::Error> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Plain,
    Strong,
    Dim,
    Good,
    Warn,
    Bad,
}

/// A piece of text that is safe to print, whoever wrote it.
pub struct Cell {
    text: String,
    style: Style,
}

impl Style {
    /// Escapes control characters, since tasks control some of the text.
    pub fn cell(self, text: impl Display) -> Cell {
        let escape =
            |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
        Cell { text: text.to_string().chars().map(escape).collect(), style: self }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Style::Plain.cell(text.as_ref())
    }
}

impl Cell {
    fn width(&self) -> usize {
        self.text.chars().count()
    }

    fn styled(&self, has_colour: bool) -> String {
        let code = match self.style {
            _ if !has_colour => return self.text.clone(),
            Style::Plain => return self.text.clone(),
            Style::Strong => "1",
            Style::Dim => "2",
            Style::Good => "32",
            Style::Warn => "33",
            Style::Bad => "1;31",
        };
        format!("\x1b[{code}m{}\x1b[0m", self.text)
    }
}

#[derive(Default)]
pub struct Table(Vec<Vec<Cell>>);

impl Table {
    pub fn with_headings(headings: &[&str]) -> Self {
        Self(vec![headings.iter().map(|heading| Style::Strong.cell(heading)).collect()])
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.0.push(cells.into_iter().collect());
    }

    /// For a two-column table. The name is shown only beside the first value.
    pub fn field<C: Into<Cell>>(&mut self, name: &str, values: impl IntoIterator<Item = C>) {
        let mut label = format!("{name}:");
        for value in values {
            self.row([std::mem::take(&mut label).into(), value.into()]);
        }
    }

    pub fn print(&self) {
        let has_colour =
            is_on_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        print(self.render(has_colour).trim_end_matches('\n'));
    }

    pub fn render(&self, has_colour: bool) -> String {
        let width = |column| {
            self.0.iter().filter_map(|row| row.get(column).map(Cell::width)).max().unwrap_or(0)
        };
        let widths: Vec<_> =
            (0..self.0.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
        let line = |row: &Vec<Cell>| {
            let padded = row.iter().zip(&widths).map(|(cell, width)| {
                cell.styled(has_colour) + &" ".repeat(width - cell.width() + 2)
            });
            padded.collect::<String>().trim_end().to_owned() + "\n"
        };
        self.0.iter().map(line).collect()
    }
}

/// Whether the output goes to a terminal that understands escape sequences.
pub fn is_on_terminal() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Unlike `println!`, does not panic. The command goes on, and fails at its end.
pub fn print(line: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{line}") {
        record_write_error(error);
    }
}

/// A closed pipe, as with `head`, is not an error.
pub fn record_write_error(error: io::Error) {
    if error.kind() != io::ErrorKind::BrokenPipe {
        let _ = WRITE_ERROR.set(error);
    }
}

pub fn write_error() -> Option<&'static io::Error> {
    WRITE_ERROR.get()
}

pub fn print_json(value: &impl Serialize) {
    print(serde_json::to_string_pretty(value).expect("reports have only strings for keys"));
}

/// To two units, such as `340ms`, `1.2s` or `3h 5m`.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds @ 3600..86_400 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Such as `5m 3s ago` or `in 2h 0m`.
pub fn from_now(time: Timestamp) -> String {
    let ahead = time.duration_since(Timestamp::now());
    let span = span(ahead.unsigned_abs());
    if ahead.is_positive() { format!("in {span}") } else { format!("{span} ago") }
}

pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_with_and_without_colour_and_no_text_controls_the_terminal() {
        let mut table = Table::default();
        table.row([Style::Good.cell("né"), "b".into(), "".into()]);
        table.row(["\x1b[2J".into(), "a\nb".into(), "c".into()]);
        assert_eq!(table.render(false), "né         b\n\\u{1b}[2J  a\\nb  c\n");
        assert!(table.render(true).starts_with("\x1b[32mné\x1b[0m         b\n"));
    }

    #[test]
    fn a_span_has_two_units_at_most() {
        let spans = [0.34, 1.25, 61.0, 11_100.0, 90_000.0]
            .map(|seconds| span(Duration::from_secs_f64(seconds)));
        assert_eq!(spans, ["340ms", "1.2s", "1m 1s", "3h 5m", "1d 1h"]);
    }
}
