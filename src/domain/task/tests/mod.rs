//! Tasks run against a fake Docker that performs every step, and a manual clock.

mod admission;
mod definition;
mod lifecycle;
mod network;
mod results;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::domain::config::Config;

pub fn arn(id: &str) -> String {
    format!("arn:aws:ecs:us-west-2:111122223333:task/blue/{id}")
}

/// Containers get an image unless they have one.
pub fn definition(id: &str, mut fields: Value) -> Definition {
    for container in fields["containers"].as_array_mut().into_iter().flatten() {
        container.as_object_mut().unwrap().entry("image").or_insert("app:1".into());
    }
    fields.as_object_mut().unwrap().extend([
        ("arn".into(), arn(id).into()),
        ("family".into(), "web".into()),
        ("version".into(), "7".into()),
    ]);
    Definition::parse(&fields).unwrap()
}

pub fn eni() -> Value {
    json!({
        "ec2Id": "eni-1",
        "macAddress": "0A:00:00:00:00:02",
        "ipv4Addresses": [{"privateAddress": "10.0.0.6"}, {"privateAddress": "10.0.0.5", "primary": true}],
        "ipv6Addresses": [{"address": "2001:db8::5"}],
        "subnetGatewayIpv4Address": "10.0.0.1/24",
    })
}

pub struct Harness {
    pub task: Task,
    pub reports: Vec<Report>,
    policy: Policy,
    now: Timestamp,
    docker: Vec<Option<Observation>>,
    /// Every step but `Inspect`, as "Step container".
    steps: Vec<String>,
    /// Outcomes to give once, in place of the usual ones.
    script: Vec<(&'static str, Outcome)>,
}

impl Harness {
    pub fn new(containers: Value) -> Self {
        Self::of(json!({"containers": containers}))
    }

    pub fn of(fields: Value) -> Self {
        let mut task = Task::new(definition("t1", fields).spec);
        task.admitted = true;
        let (policy, now) =
            ((&Config::default().tasks).into(), "2030-01-01T00:00:00Z".parse().unwrap());
        Self {
            docker: vec![None; task.containers.len()],
            task,
            reports: Vec::new(),
            policy,
            now,
            steps: Vec::new(),
            script: Vec::new(),
        }
    }

    /// Runs steps until none is left.
    pub fn run(&mut self) -> &mut Self {
        for _ in 0..1000 {
            self.reports.extend(self.task.advance(self.policy, self.now));
            let steps = self.task.plan(|_, _| true, self.policy, self.now);
            if steps.is_empty() {
                return self;
            }
            for (index, step) in steps {
                let outcome = self.perform(index, step);
                self.task.apply(index, outcome, self.policy, self.now);
            }
        }
        panic!("the task never settles: {:?}", &self.steps[..20.min(self.steps.len())]);
    }

    fn perform(&mut self, index: usize, step: Step) -> Outcome {
        let name = format!("{step:?} {}", self.task.spec.containers[index].name);
        let scripted = self.script.iter().position(|(on, _)| *on == name);
        self.steps.extend((step != Step::Inspect).then_some(name));
        if let Some(position) = scripted {
            return self.script.remove(position).1;
        }
        match step {
            Step::Resolve => return Outcome::Resolved { digest: None, needs_pull: true },
            Step::Pull => return Outcome::Pulled,
            Step::Provision => return Outcome::Provisioned(None),
            Step::Create => {
                self.docker[index] =
                    Some(Observation { docker_id: format!("id{index}"), ..Observation::default() })
            }
            Step::Start => {
                self.docker[index].as_mut().unwrap().phase =
                    ContainerPhase::Running { since: self.now }
            }
            Step::Stop => self.end(index, 143),
            Step::Inspect => {}
        }
        Outcome::Observed(self.docker[index].clone().map(Box::new))
    }

    fn end(&mut self, index: usize, code: i32) {
        let seen = self.docker[index].as_mut().unwrap();
        seen.phase = ContainerPhase::Exited {
            started_at: seen.phase.started_at().unwrap(),
            finished_at: self.now,
            code,
            out_of_memory: false,
        };
        seen.bindings.clear();
    }

    /// Changes a container in the fake Docker, and sends the event.
    pub fn change_container(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Option<Observation>),
    ) -> &mut Self {
        change(&mut self.docker[self.task.spec.index_of(name).unwrap()]);
        self.task.reinspect(name);
        self.run()
    }

    pub fn exit(&mut self, name: &str, code: i32) -> &mut Self {
        self.end(self.task.spec.index_of(name).unwrap(), code);
        self.change_container(name, |_| {})
    }

    pub fn check_health(&mut self, name: &str, status: HealthStatus, output: &str) -> &mut Self {
        let health = Health { status, since: self.now, exit_code: 0, output: output.into() };
        self.change_container(name, |seen| seen.as_mut().unwrap().health = Some(health))
    }

    fn wait(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self.run()
    }

    /// The containers that a step was taken for, in order.
    fn steps_taken(&self, step: &str) -> Vec<&str> {
        self.steps.iter().filter_map(|done| done.strip_prefix(step)?.strip_prefix(' ')).collect()
    }

    /// Each report as "STATUS container=STATUS(code) ...".
    fn report_lines(&self) -> Vec<String> {
        let entry = |entry: &ContainerReport| {
            format!(
                " {}={}{}",
                entry.name,
                entry.status.name(),
                entry.exit_code.map_or(String::new(), |code| format!("({code})"))
            )
        };
        self.reports
            .iter()
            .map(|report| {
                report.status.name().to_owned()
                    + &report.containers.iter().map(entry).collect::<String>()
            })
            .collect()
    }

    fn reason_of(&self, name: &str) -> &str {
        let mut entries = self
            .reports
            .iter()
            .flat_map(|report| &report.containers)
            .filter(|entry| entry.name == name);
        entries.find_map(|entry| entry.reason.as_deref()).unwrap_or_default()
    }
}
