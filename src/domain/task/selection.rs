//! Which tasks a command is about.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{PortSummary, Task, TaskStage, TaskSummary};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Selection {
    NotStopped,
    All,
    /// The tasks that have the best [`MatchKind`] for this text.
    Matching(String),
}

/// The ways to name a task, best first. A short word or number is often also the start of some id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum MatchKind {
    Id,
    Family,
    HostPort,
    IdPrefix,
    DockerIdPrefix,
}

impl Selection {
    /// The summaries of those tasks that may be selected.
    pub fn candidates(
        &self,
        tasks: impl IntoIterator<Item = Arc<Task>>,
        now: Timestamp,
    ) -> Vec<TaskSummary> {
        let summaries = tasks.into_iter().map(|task| task.summary(now));
        summaries.filter(|summary| self.may_include(summary)).collect()
    }

    pub fn may_include(&self, summary: &TaskSummary) -> bool {
        match self {
            Self::NotStopped => summary.stage != TaskStage::Stopped,
            Self::All => true,
            Self::Matching(query) => summary.match_kind(query).is_some(),
        }
    }

    /// The final selection, in order of arrival. For a port, the task that holds it comes last.
    pub fn choose(&self, mut candidates: Vec<TaskSummary>) -> Vec<TaskSummary> {
        candidates.sort_by_key(|summary| summary.accepted_at);
        if let Self::Matching(query) = self {
            let best = candidates.iter().filter_map(|summary| summary.match_kind(query)).min();
            candidates.retain(|summary| summary.match_kind(query) == best);
            if best == Some(MatchKind::HostPort) {
                let holds_it = |stage| !matches!(stage, TaskStage::Stopped | TaskStage::Waiting);
                candidates.sort_by_key(|summary| holds_it(summary.stage));
            }
        }
        candidates
    }
}

impl TaskSummary {
    /// `query` is an ARN, an id or the start of one, a family with an optional revision, a host port such as
    /// `8080` or `53/udp`, or the start of a container's Docker id.
    pub fn match_kind(&self, query: &str) -> Option<MatchKind> {
        let id = query.rsplit('/').next().unwrap_or_default();
        let containers = || self.containers.iter();
        let kinds = [
            (MatchKind::Id, self.id == id),
            (MatchKind::Family, self.is_of_family(query)),
            (
                MatchKind::HostPort,
                containers().flat_map(|it| &it.ports).any(|it| it.is_named(query)),
            ),
            (MatchKind::IdPrefix, self.id.starts_with(id)),
            (
                MatchKind::DockerIdPrefix,
                containers().flat_map(|it| &it.docker_id).any(|id| id.starts_with(query)),
            ),
        ];
        kinds.into_iter().find_map(|(kind, matches)| matches.then_some(kind))
    }

    /// `name` is `FAMILY` or `FAMILY:REVISION`.
    pub fn is_of_family(&self, name: &str) -> bool {
        name == self.family || name.split_once(':') == Some((&self.family, &self.revision))
    }
}

impl PortSummary {
    fn is_named(&self, query: &str) -> bool {
        let (number, protocol) = query.split_once('/').unwrap_or((query, &self.protocol));
        let offset =
            || number.trim_start_matches(':').parse::<u16>().ok()?.checked_sub(self.host_port?);
        protocol.eq_ignore_ascii_case(&self.protocol) && offset().is_some_and(|it| it < self.count)
    }
}
