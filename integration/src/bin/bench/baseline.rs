//! Copies of an agent's containers, which the benchmark runs by plain calls to Docker.

use std::thread;

use ecsd_lab::{Host, Task};
use serde_json::{Map, Value};

use crate::docker::Docker;

/// Replaces the task id in a copy. A number is appended to it.
const BASELINE_ID: &str = "floor0of0the0benchmark00";

/// The request that creates an equivalent container, which no agent will treat as its own.
pub struct Template(Value);

impl Template {
    /// `container` is from `docker inspect`.
    pub fn of(mut container: Value, task: &Task) -> Template {
        let mut request = container["Config"].take();
        request["HostConfig"] = container["HostConfig"].take();
        request["Hostname"] = "".into();
        let labels = request["Labels"].as_object().into_iter().flatten();
        let labels: Map<_, _> =
            labels.map(|(name, value)| (format!("baseline.{name}"), value.clone())).collect();
        request["Labels"] = labels.into();
        let renamed = request.to_string().replace(task.id(), BASELINE_ID);
        Template(serde_json::from_str(&renamed).expect("it is still JSON"))
    }

    pub fn joining(mut self, network_of: &str) -> Template {
        self.0["HostConfig"]["NetworkMode"] = format!("container:{network_of}").into();
        self
    }

    /// Copies with the same number share a parent cgroup, as a task's containers do.
    pub fn create_and_start(&self, docker: &Docker, name: &str, number: usize) {
        let request = self.0.to_string().replace(BASELINE_ID, &format!("{BASELINE_ID}{number:08}"));
        docker.call("POST", &format!("/containers/create?name={name}"), &request);
        docker.call("POST", &format!("/containers/{name}/start"), "");
    }
}

pub fn remove_copies(host: &Host, names: &[String]) {
    let docker = Docker::of(host);
    side_by_side(names.len(), |number| {
        docker.call("DELETE", &format!("/containers/{}?force=true", names[number]), "")
    });
    // Docker leaves a container's parent cgroup behind, which would save the next run from creating it.
    host.sh(&format!(
        "systemctl stop '*{BASELINE_ID}*.slice'
        find /sys/fs/cgroup -depth -type d -path '*{BASELINE_ID}*' -delete"
    ));
}

pub fn side_by_side<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || work(number))).collect();
        threads.into_iter().map(|thread| thread.join().expect("Docker does as asked")).collect()
    })
}
