//! A task's timeline: readable events for the journal and `ecsd explain`.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::{Task, TimelineEntry};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    /// Logged below the journal's default level.
    Detail,
    Progress,
    Warning,
    OutOfMemory,
    Restart,
    Running,
    Stopped,
}

impl EventKind {
    pub fn warning_if(is_warning: bool) -> Self {
        if is_warning { Self::Warning } else { Self::Progress }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Event {
    pub kind: EventKind,
    pub container: Option<String>,
    pub text: String,
    /// The duration of the step that ended with this event.
    pub took: Option<Duration>,
    pub exit_code: Option<i32>,
}

impl Event {
    pub fn at(self, at: Timestamp) -> TimelineEntry {
        let took_ms = self.took.and_then(|took| took.as_millis().try_into().ok());
        TimelineEntry { at, container: self.container, event: self.text, took_ms }
    }
}

impl Task {
    pub fn add_event(&mut self, text: impl Into<String>) {
        self.add_event_of_kind(EventKind::Progress, text);
    }

    pub fn add_event_of_kind(&mut self, kind: EventKind, text: impl Into<String>) -> &mut Event {
        self.scratch.events.push(Event {
            kind,
            container: None,
            text: text.into(),
            took: None,
            exit_code: None,
        });
        self.scratch.events.last_mut().expect("it was just added")
    }

    pub(super) fn add_event_for(
        &mut self,
        index: usize,
        kind: EventKind,
        text: impl fmt::Display,
    ) -> &mut Event {
        let name = self.spec.containers[index].name.clone();
        let event = self.add_event_of_kind(kind, format!("Container {name} {text}"));
        event.container = Some(name);
        event
    }

    /// Adds an event for the result of a container's latest step, with that step's duration.
    pub(super) fn add_step_event(
        &mut self,
        index: usize,
        kind: EventKind,
        text: impl fmt::Display,
    ) -> &mut Event {
        let took = self.containers[index].scratch.step_took.take();
        let event = self.add_event_for(index, kind, text);
        event.took = took;
        event
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.scratch.events)
    }
}
