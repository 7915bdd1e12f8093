//! A host that runs the user's own tasks, and stays up until it is interrupted.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use ecsd_lab::host::NameLock;
use ecsd_lab::sim::SUBNET_ID;
use ecsd_lab::{Host, wait};
use serde_json::{Value, json};

use crate::definitions::Definition;
use crate::images::{self, Image};
use crate::{BOOTING, invocation, show, step};

const CLUSTER: &str = "lab";
/// A task may wait for minutes on a dependency. After this long, the demo hands over to the user anyway.
const TASK_START_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

pub fn up(name: &str, files: &[PathBuf], images: &[String]) -> Result<(), String> {
    let (definitions, images) = read_input(files, images)?;
    let mut name_lock = NameLock::claim(name).ok_or(format!(
        "a host is already up; enter it with `{}`, or give this one another --name",
        invocation("shell", name)
    ))?;

    step(BOOTING);
    let host = Host::builder().aws_cli().start();
    host.join_subnet();
    // For `labels.json`.
    host.ecs.put_parameter(ecsd_lab::sim::REGION, "/demo/password", "first");
    host.await_sh("ecsd status");
    name_lock.assign_to(&host);
    if !images.is_empty() {
        step("Loading your images");
    }
    for image in images {
        show(&image.load(&host)?);
    }
    images::check_all_are_in(&host, &definitions)?;

    step("Registering the task definitions, and running one task of each");
    for definition in &definitions {
        run(&host, definition)?;
    }
    let mut watch = Watch::default();
    let deadline = Instant::now() + TASK_START_TIMEOUT;
    watch.follow(&host, |watch| {
        watch.tasks.values().all(Seen::is_settled) || Instant::now() > deadline
    })?;
    watch.tasks.values().for_each(|seen| show(&seen.line));
    show_next_steps(name);
    watch.prints_changes = true;
    watch.follow(&host, |_| false)
}

/// The error has a line for each fault of each file and image.
fn read_input<'a>(
    files: &[PathBuf],
    images: &'a [String],
) -> Result<(Vec<Definition>, Vec<Image<'a>>), String> {
    let mut problems = Vec::new();
    let read = |path: &PathBuf| Definition::read(path).map_err(|more| problems.extend(more)).ok();
    let mut definitions: Vec<_> = files.iter().filter_map(read).collect();
    definitions.extend(files.is_empty().then(Definition::sample));
    let find = |name: &'a String| Image::find(name).map_err(|problem| problems.push(problem)).ok();
    let images = images.iter().filter_map(find).collect();
    if problems.is_empty() { Ok((definitions, images)) } else { Err(problems.join("\n")) }
}

fn run(host: &Host, definition: &Definition) -> Result<(), String> {
    // In a real account, the log groups would already exist.
    for options in definition.containers().iter().map(|it| &it["logConfiguration"]["options"]) {
        if let (Some(region), Some(group)) =
            (options["awslogs-region"].as_str(), options["awslogs-group"].as_str())
        {
            host.ecs.create_log_group(region, group);
        }
    }
    let registered = call(host, "RegisterTaskDefinition", &definition.0)?;
    let name = last_part(&registered["taskDefinition"]["taskDefinitionArn"]);
    let mut request = json!({"cluster": CLUSTER, "taskDefinition": name});
    if definition.0["networkMode"] == "awsvpc" {
        request["networkConfiguration"] = json!({"awsvpcConfiguration": {"subnets": [SUBNET_ID]}});
    }
    for failure in items(&call(host, "RunTask", &request)?["failures"]) {
        show(&format!(
            "{name} cannot be placed: {}: {}",
            text(&failure["reason"]),
            text(&failure["detail"])
        ));
    }
    Ok(())
}

fn show_next_steps(name: &str) {
    step("The host is up until you press Ctrl-C. In another terminal, try:");
    show(&format!("$ {}", invocation("shell", name)));
    for command in [
        "ecsd tasks --all",
        "ecsd explain FAMILY",
        "ecsd logs FAMILY",
        "aws ecs list-tasks --cluster lab",
        "journalctl -fu ecs",
    ] {
        show(&format!("root@lab:~# {command}"));
    }
    step("Tasks, as they start and stop");
}

/// Follows every task, whoever started it.
#[derive(Default)]
struct Watch {
    /// By ARN.
    tasks: BTreeMap<String, Seen>,
    /// Whether to print a line when a task is running or has stopped.
    prints_changes: bool,
    violations: usize,
}

struct Seen {
    status: String,
    line: String,
}

impl Seen {
    fn is_settled(&self) -> bool {
        ["RUNNING", "STOPPED"].contains(&self.status.as_str())
    }
}

impl Watch {
    fn follow(&mut self, host: &Host, is_done: impl Fn(&Watch) -> bool) -> Result<(), String> {
        loop {
            if wait::interrupted() {
                return Err("interrupted".into());
            }
            self.poll(host)?;
            if is_done(self) {
                return Ok(());
            }
            if !host.handle().is_running() {
                return Err("the host was shut down, and is now gone".into());
            }
            thread::sleep(PAUSE);
        }
    }

    fn poll(&mut self, host: &Host) -> Result<(), String> {
        for arn in task_arns(host)? {
            if self.tasks.get(&arn).is_some_and(|seen| seen.status == "STOPPED") {
                continue;
            }
            let reply = call(host, "DescribeTasks", &json!({"cluster": CLUSTER, "tasks": [arn]}))?;
            let task = &reply["tasks"][0];
            let seen = Seen { status: text(&task["lastStatus"]).into(), line: describe(task) };
            let has_changed =
                self.tasks.get(&arn).is_none_or(|before| before.status != seen.status);
            if self.prints_changes && has_changed && seen.is_settled() {
                show(&seen.line);
            }
            self.tasks.insert(arn, seen);
        }
        for violation in &host.ecs.violations()[self.violations..] {
            show(&format!("The simulator refused a call: {violation}"));
            self.violations += 1;
        }
        Ok(())
    }
}

fn task_arns(host: &Host) -> Result<Vec<String>, String> {
    let mut arns = Vec::new();
    for status in ["RUNNING", "STOPPED"] {
        let mut request = json!({"cluster": CLUSTER, "desiredStatus": status});
        loop {
            let mut page = call(host, "ListTasks", &request)?;
            arns.extend(items(&page["taskArns"]).iter().map(|arn| text(arn).to_owned()));
            let Some(token) = page.get_mut("nextToken") else { break };
            request["nextToken"] = token.take();
        }
    }
    Ok(arns)
}

fn describe(task: &Value) -> String {
    let status = text(&task["lastStatus"]);
    let (definition, id) = (last_part(&task["taskDefinitionArn"]), last_part(&task["taskArn"]));
    let mut line = format!("{definition} {id:.12} is {status}");
    if status == "STOPPED" {
        line += &format!(": {}", text(&task["stoppedReason"]));
    }
    for container in items(&task["containers"]) {
        let facts: Vec<_> = match status {
            "RUNNING" => {
                let address = container["networkInterfaces"][0]["privateIpv4Address"].as_str();
                let bindings = items(&container["networkBindings"]).iter().map(binding);
                address.map(|address| format!("at {address}")).into_iter().chain(bindings).collect()
            }
            _ => (container.get("exitCode").map(|code| format!("exit code {code}")).into_iter())
                .chain(container["reason"].as_str().map(String::from))
                .collect(),
        };
        if !facts.is_empty() {
            line += &format!("; {}: {}", text(&container["name"]), facts.join(", "));
        }
    }
    line.replace('\n', " ")
}

fn binding(binding: &Value) -> String {
    let [inner, outer] = ["containerPort", "hostPort"].map(|side| match binding.get(side) {
        Some(port) => port.to_string(),
        None => text(&binding[format!("{side}Range")]).into(),
    });
    format!("{inner}/{} at localhost:{outer}", text(&binding["protocol"]))
}

fn call(host: &Host, operation: &str, input: &Value) -> Result<Value, String> {
    host.ecs.operate(operation, input).map_err(|error| format!("{operation}: {error}"))
}

fn last_part(arn: &Value) -> &str {
    text(arn).rsplit('/').next().unwrap_or_default()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
