//! OOM kills: which limit was hit, and whether a kill is why a container has exited.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::stop_cause::EXIT_SIGKILL;
use super::{Container, ContainerPhase, EventKind, Task};

/// A process that exits because its child was OOM-killed is assumed to do so within this time.
const OOM_EXIT_WINDOW: Duration = Duration::from_secs(10);

/// An OOM kill from the kernel log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OomKill {
    pub victim_cgroup: String,
    /// The cgroup that reached its limit. `None` if the host ran out of memory.
    pub full_cgroup: Option<String>,
    /// Older kernels do not log it.
    pub program: Option<String>,
}

/// The names are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryLimit {
    Container,
    Task,
    Host,
    /// Any limit that is not in the task definition.
    Other,
}

impl OomKill {
    pub fn was_in(&self, docker_id: &str) -> bool {
        !docker_id.is_empty() && self.victim_cgroup.contains(docker_id)
    }

    fn is_at_parent_of_tasks(&self) -> bool {
        let name = self.full_cgroup.as_ref().and_then(|path| path.rsplit('/').next());
        matches!(name, Some("ecs" | "ecstasks.slice"))
    }

    fn limit(&self, docker_id: &str, task_id: &str) -> MemoryLimit {
        let Some(full) = &self.full_cgroup else { return MemoryLimit::Host };
        match full.rsplit('/').next().unwrap_or_default() {
            name if name.contains(docker_id) => MemoryLimit::Container,
            name if name.contains(task_id) => MemoryLimit::Task,
            _ => MemoryLimit::Other,
        }
    }
}

impl Container {
    /// Docker's `OOMKilled` flag stays set after any child was killed, however long the container then ran,
    /// and is sometimes missing on cgroup v2. So the time of the kill is also used, if known.
    pub(super) fn exited_from_oom(&self) -> bool {
        let Some(ContainerPhase::Exited { finished_at, code, out_of_memory, .. }) = self.phase()
        else {
            return false;
        };
        let is_recent =
            |at: Timestamp| at.checked_add(OOM_EXIT_WINDOW).is_ok_and(|it| it >= finished_at);
        match (self.signalled_at().filter(|&asked| asked <= finished_at), self.oom_at) {
            _ if code == 0 => false,
            (Some(asked), oom_at) => {
                code == EXIT_SIGKILL && oom_at.is_some_and(|at| at >= asked && is_recent(at))
            }
            (None, Some(at)) => is_recent(at) && (out_of_memory || code == EXIT_SIGKILL),
            (None, None) => out_of_memory || (self.oom_limit.is_some() && code == EXIT_SIGKILL),
        }
    }
}

impl Task {
    /// Records Docker's `oom` event. On cgroup v1 it is also sent for the victim's sibling containers.
    pub fn record_oom_event(&mut self, index: usize, at: Timestamp) {
        self.containers[index].oom_at = Some(at);
    }

    /// Records the OOM kill count of the container's cgroup, which starts at 0 with each run.
    pub fn record_oom_kill_count(&mut self, index: usize, count: u64) {
        if count > 0 && self.containers[index].oom_kills.replace(count) != Some(count) {
            let text = format!("had a process OOM-killed at {}", self.oom_limit_of(index));
            self.add_event_for(index, EventKind::OutOfMemory, text);
        }
    }

    /// The index of the container whose process was killed, if it belongs to this task.
    fn oom_victim_index(&self, kill: &OomKill) -> Option<usize> {
        self.containers.iter().position(|it| it.docker_id().is_some_and(|id| kill.was_in(id)))
    }

    pub fn record_oom_kill(&mut self, kill: &OomKill, now: Timestamp) {
        let Some(index) = self.oom_victim_index(kill) else { return };
        let docker_id = self.containers[index].docker_id().unwrap_or_default();
        let limit = kill.limit(docker_id, self.spec.arn.id());
        self.containers[index].oom_limit = Some(limit);
        self.containers[index].is_oom_limit_shared = kill.is_at_parent_of_tasks();
        self.containers[index].oom_at = Some(now);
        let victim = kill
            .program
            .as_ref()
            .map_or("a process".into(), |name| format!("the process {name:?}"));
        let text = match limit {
            MemoryLimit::Host => format!("had {victim} OOM-killed: the host ran out of memory"),
            _ => format!("had {victim} OOM-killed at {}", self.describe_limit(limit, index)),
        };
        self.add_event_for(index, EventKind::OutOfMemory, text);
    }

    /// The limit that the kernel named, or else all that it could have been.
    pub(super) fn oom_limit_of(&self, index: usize) -> String {
        if let Some(limit) = self.containers[index].oom_limit {
            return self.describe_limit(limit, index);
        }
        let limits = [
            self.spec.containers[index].memory_mib.map(|_| MemoryLimit::Container),
            self.spec.memory_mib.map(|_| MemoryLimit::Task),
            Some(MemoryLimit::Host),
        ];
        let each = limits.into_iter().flatten().map(|limit| self.describe_limit(limit, index));
        Vec::from_iter(each).join(" or ")
    }

    fn describe_limit(&self, limit: MemoryLimit, index: usize) -> String {
        let (own, tasks) = (self.spec.containers[index].memory_mib, self.spec.memory_mib);
        match (limit, own, tasks) {
            (MemoryLimit::Container, Some(mib), _) => format!("the container's limit of {mib} MiB"),
            // A container without a limit of its own may have been given its task's.
            (MemoryLimit::Container | MemoryLimit::Task, _, Some(mib)) => {
                format!("the task's limit of {mib} MiB")
            }
            (MemoryLimit::Host, ..) => "the host's total memory".into(),
            _ if self.containers[index].is_oom_limit_shared => {
                "the limit that all tasks on the host share".into()
            }
            _ => "a limit that is not in the task definition".into(),
        }
    }
}
