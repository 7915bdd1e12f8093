//! The commands with which an operator inspects and controls the agent.

mod config;
mod drain;
mod explain;
mod logs;
mod status;
mod stop_causes;
mod top;
mod wait_for_agent;

use ecsd_lab::{Host, Task, wait};
use serde_json::Value;

pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// The exit code, and both outputs.
#[track_caller]
fn outcome(host: &Host, command: &str) -> (u8, String) {
    let output = host.sh(&format!("code=0; {command} 2>&1 || code=$?; echo $code"));
    let (output, code) = output.rsplit_once('\n').expect("some output");
    (code.parse().expect("an exit code"), output.into())
}

#[track_caller]
pub fn assert_says(host: &Host, command: &str, code: u8, parts: &[&str]) -> String {
    let (actual, output) = outcome(host, command);
    println!("$ {command}\n{output}\n");
    assert_eq!(actual, code, "{command}: {output}");
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(parts.iter().find(|part| !words.contains(**part)), None, "{command}: {output}");
    output
}

#[track_caller]
pub fn await_summary(host: &Host, task: &Task, condition: impl Fn(&Value) -> bool) -> Value {
    await_json(host, &format!("explain {}", task.id()), condition)
}

/// Waits until what `ecsd ARGUMENTS --json` prints meets the condition, whatever its exit code.
#[track_caller]
pub fn await_json(host: &Host, arguments: &str, condition: impl Fn(&Value) -> bool) -> Value {
    wait::value(&format!("the right answer from `ecsd {arguments}`"), || {
        let output = host.sh(&format!("ecsd {arguments} --json || true"));
        serde_json::from_str(&output).ok().filter(&condition)
    })
}
