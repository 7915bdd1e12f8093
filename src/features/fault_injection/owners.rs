//! Which tasks have started each fault on the host's network, which all host-mode tasks share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use crate::domain::task::Task;
use crate::platform::linux::run_files::RunFile;

const FILE: RunFile = RunFile("host-network-faults");

pub struct Owners {
    /// A fault's name, and a task's id.
    pairs: Mutex<BTreeSet<(String, String)>>,
    loaded_at: Timestamp,
}

impl Owners {
    pub fn load() -> Self {
        Self { pairs: Mutex::new(FILE.read().unwrap_or_default()), loaded_at: Timestamp::now() }
    }

    pub fn add(&self, fault: &str, task: &Task) {
        self.change(|pairs| pairs.extend([(fault.into(), task.spec.arn.id().into())]));
    }

    pub fn forget_fault(&self, fault: &str) {
        self.change(|pairs| pairs.retain(|(name, _)| name != fault));
    }

    pub fn keep_only(&self, tasks: &[Arc<Task>]) {
        self.change(|pairs| pairs.retain(|(_, id)| tasks.iter().any(|it| it.spec.arn.id() == id)));
    }

    /// A fault with no record began before this agent did, under the Go agent or just before a crash. Any
    /// task that was running then may have started it.
    pub fn may_have_started(&self, fault: &str, task: &Task) -> bool {
        let pairs = self.pairs.lock().expect("panics abort");
        if pairs.iter().any(|(name, _)| name == fault) {
            return pairs.contains(&(fault.into(), task.spec.arn.id().into()));
        }
        task.containers
            .iter()
            .filter_map(|it| it.running_since())
            .any(|since| since < self.loaded_at)
    }

    fn change(&self, change: impl FnOnce(&mut BTreeSet<(String, String)>)) {
        let mut pairs = self.pairs.lock().expect("panics abort");
        change(&mut pairs);
        FILE.write(&*pairs);
    }
}
