//! The `x-ecsd.` labels, with which a task opts into ecsd's own features.

mod limits;
mod secret_files;
mod stopping;
mod variables;

use ecsd_lab::host::Builder;
use ecsd_lab::sim::REGISTER;
use ecsd_lab::{Container, Fault, Host, Task};
use serde_json::Value;

use crate::commands::{assert_says, await_summary};
use crate::features::assertions::{assert_capabilities, assert_refused};
use crate::support::*;
use crate::telemetry::prometheus::{ENABLE, await_series, series};

fn builder() -> Builder {
    Host::builder().setting(ENABLE)
}

fn labelled(name: &str, value: &str) -> Task {
    Task::new("labelled").container(Container::idle("app").label(name, value))
}

/// Waits for an entry of the task's timeline that has this text.
#[track_caller]
fn await_event(host: &Host, task: &Task, part: &str) -> Value {
    let find = |summary: &Value| {
        list(&summary["timeline"]).iter().find(|it| text(&it["event"]).contains(part)).cloned()
    };
    find(&await_summary(host, task, |summary| find(summary).is_some())).expect("it was found")
}

/// Waits until a label of the first container has a status with this text, and returns its summary.
#[track_caller]
fn await_label_status(host: &Host, task: &Task, label: &str, part: &str) -> Value {
    let find = |summary: &Value| item(&summary["containers"][0]["labels"], "name", label).clone();
    let has_status = |it: &Value| find(it)["status"].as_str().is_some_and(|it| it.contains(part));
    find(&await_summary(host, task, has_status))
}

#[test]
fn each_label_is_advertised_and_a_mistake_stops_the_task_with_advice() {
    let host = builder().start();
    assert_capabilities(
        &host,
        &[
            "x-ecsd.stop-delay",
            "x-ecsd.pre-stop",
            "x-ecsd.max-runtime",
            "x-ecsd.secret-files",
            "x-ecsd.secret-refresh",
            "x-ecsd.secret-signal",
            "x-ecsd.expand-env",
            "x-ecsd.disk-limit",
        ],
    );
    let unknown_placeholder =
        Container::idle("app").label("x-ecsd.expand-env", "true").variable("A", "{{ecsd.hostip}}");
    assert_refused(
        &host,
        &[
            (
                labelled("x-ecsd.stop_delay", "5s"),
                "app has the unknown label \"x-ecsd.stop_delay\"; did you mean x-ecsd.stop-delay?",
            ),
            (
                labelled("x-ecsd.max-runtime", "2"),
                "x-ecsd.max-runtime=\"2\": write a number and a unit",
            ),
            (labelled("x-ecsd.pre-stop", "['a', 'b']"), "or a JSON array"),
            (labelled("x-ecsd.secret-files", "KEY"), "it has no secret \"KEY\""),
            (
                Task::new("typo").container(unknown_placeholder),
                "variable A: {{ecsd.hostip}} is unknown; did you mean {{ecsd.host-ip}}?",
            ),
        ],
    );
}

#[test]
fn a_host_joins_even_if_ecs_refuses_or_drops_the_labels_attributes() {
    let too_many = Fault::error(400, "InvalidParameterException", "Too many attributes.");
    let host = builder().before_boot(|ecs| ecs.fail_times(REGISTER, 1, too_many)).start();
    let [first, second] = [1, 2].map(|number| host.ecs.await_received(REGISTER, number));
    let mut others = attribute_names(&first);
    others.retain(|name| !name.contains("x-ecsd."));
    assert_eq!(attribute_names(&second), others);
    host.await_journal(&["Too many attributes", "without the attributes for x-ecsd labels"]);

    host.ecs.drop_attribute(Some("ecs.capability.x-ecsd.pre-stop"));
    host.restart_agent();
    assert_capabilities(&host, &["x-ecsd.pre-stop"]);
}

#[test]
fn a_hand_back_names_the_tasks_that_would_lose_a_label() {
    let host = builder().start();
    let app =
        Container::idle("app").label("x-ecsd.stop-delay", "1s").label("x-ecsd.max-runtime", "1h");
    let (task, expanded) = (Task::new("web").container(app), labelled("x-ecsd.expand-env", "true"));
    host.ecs.run(&task);
    host.ecs.run(&expanded);
    assert_eq!(series(&host, r#"ecsd_labelled_containers{label="x-ecsd.expand-env"}"#), 1.0);
    let lost = "would lose x-ecsd.stop-delay, x-ecsd.max-runtime";
    let output = assert_says(&host, "ecsd hand-back --check", 1, &[&task.id()[..8], lost]);
    assert_eq!(output.lines().count(), 1);
    host.ecs.stop(&task);
    assert_says(&host, "ecsd hand-back --check", 0, &["Nothing would be lost"]);
}
