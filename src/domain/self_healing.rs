//! Decides when a host with a local fault drains itself, is replaced, or returns to service.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::config::{HealingMode, SelfHealing};
use super::util::deadline;

/// A fault that nobody has seen for this long, as while the agent was stopped, may have ended meanwhile.
const MAX_UNOBSERVED: Duration = Duration::from_mins(2);
/// For this long, a drain is taken to be the result of our own request whose reply was lost.
const MAX_UNCONFIRMED: Duration = Duration::from_mins(2);

/// An event that EC2 has scheduled for the instance.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Maintenance {
    /// Such as `system-reboot`.
    pub code: String,
    pub at: Timestamp,
}

/// The host, at one moment.
#[derive(Debug, Clone, Default)]
pub struct Inputs {
    /// The name of the failing local condition. An outage outside the host never counts.
    pub fault: Option<&'static str>,
    pub maintenance: Option<Maintenance>,
    /// False just after the agent's start, when a fault or an event may not have been seen yet.
    pub is_detection_complete: bool,
    pub is_healthy: bool,
    pub has_live_tasks: bool,
    /// Since our drain, someone else has made the instance ACTIVE, or drained it too.
    pub is_overridden: bool,
}

/// Stored, so a variant or a field is never renamed or removed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HealingStage {
    #[default]
    Watching,
    /// `can_undo` is false if the instance may have been draining already.
    Drained {
        at: Timestamp,
        reason: String,
        can_undo: bool,
    },
    SetUnhealthy {
        reason: String,
    },
    /// The instance's status is somebody else's decision, until the host has recovered.
    LeftAlone,
    Reported {
        reason: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    Report(String),
    Drain(String),
    SetUnhealthy(String),
    Undo,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Healing {
    pub stage: HealingStage,
    /// This host's share of the longest random delay, in thousandths.
    jitter_permille: u16,
    fault_since: Option<Timestamp>,
    fault_seen_at: Option<Timestamp>,
    /// Saved before the request is sent.
    pub drain_requested_at: Option<Timestamp>,
    recovered_since: Option<Timestamp>,
}

impl Healing {
    pub fn new(stage: HealingStage) -> Self {
        Self { stage, jitter_permille: fastrand::u16(..=1000), ..Self::default() }
    }

    /// The caller performs the action, and sets the next stage if that succeeds.
    pub fn next_action(
        &mut self,
        config: &SelfHealing,
        inputs: &Inputs,
        now: Timestamp,
    ) -> Option<Action> {
        if self.fault_seen_at.is_some_and(|at| deadline(at, MAX_UNOBSERVED) < now) {
            (self.fault_since, self.recovered_since) = (None, None);
        }
        if inputs.fault.is_some() || inputs.is_detection_complete {
            self.fault_seen_at = inputs.fault.map(|_| now);
            self.fault_since = inputs.fault.map(|_| self.fault_since.unwrap_or(now));
        }
        let due = self.drain_time(config, inputs).filter(|(at, _)| *at <= now).map(|(_, why)| why);
        let is_free_of_faults = inputs.is_detection_complete
            && inputs.is_healthy
            && inputs.fault.is_none()
            && due.is_none();
        self.recovered_since = is_free_of_faults.then(|| self.recovered_since.unwrap_or(now));
        let has_lasted = |since: Timestamp| deadline(since, config.after) <= now;
        let has_recovered = self.recovered_since.is_some_and(has_lasted);
        let is_report_only = config.mode == HealingMode::Report;

        match &self.stage {
            HealingStage::Reported { .. } if !is_report_only => self.stage = HealingStage::Watching,
            HealingStage::Watching if is_report_only => return due.map(Action::Report),
            HealingStage::Watching => return due.map(Action::Drain),
            HealingStage::Drained { .. } if inputs.is_overridden || is_report_only => {
                self.stage = HealingStage::LeftAlone
            }
            HealingStage::Drained { can_undo: true, .. } if has_recovered => {
                return Some(Action::Undo);
            }
            // Auto Scaling may remove the instance at any moment, so only an operator ends this.
            HealingStage::SetUnhealthy { .. } if !inputs.is_overridden => {}
            _ if has_recovered => self.stage = HealingStage::Watching,
            // Tasks cannot stop while Docker hangs, so the wait for them is limited.
            HealingStage::Drained { at, .. }
                if config.mode == HealingMode::Replace
                    && (!inputs.has_live_tasks || has_lasted(*at)) =>
            {
                let due = self.fault_deadline(config, inputs).filter(|(at, _)| *at <= now);
                return due.map(|(_, why)| Action::SetUnhealthy(why));
            }
            _ => {}
        }
        None
    }

    pub fn has_just_requested_drain(&self, now: Timestamp) -> bool {
        self.drain_requested_at.is_some_and(|at| now <= deadline(at, MAX_UNCONFIRMED))
    }

    /// When the instance is to be drained as things stand, and why.
    pub fn drain_time(&self, config: &SelfHealing, inputs: &Inputs) -> Option<(Timestamp, String)> {
        let maintenance = inputs.maintenance.as_ref().map(|Maintenance { code, at }| {
            let lead = config.maintenance_lead + self.jitter(config);
            let why = format!("EC2 has scheduled {code} for {at:.0}");
            (at.checked_sub(lead).unwrap_or(Timestamp::MIN), why)
        });
        self.fault_deadline(config, inputs).into_iter().chain(maintenance).min()
    }

    fn fault_deadline(&self, config: &SelfHealing, inputs: &Inputs) -> Option<(Timestamp, String)> {
        let (fault, since) = inputs.fault.zip(self.fault_since)?;
        Some((
            deadline(since, config.after + self.jitter(config)),
            format!("{fault} since {since:.0}"),
        ))
    }

    fn jitter(&self, config: &SelfHealing) -> Duration {
        config.jitter * self.jitter_permille.into() / 1000
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: SelfHealing = SelfHealing {
        mode: HealingMode::Drain,
        after: Duration::from_secs(100),
        jitter: Duration::from_secs(20),
        maintenance_lead: Duration::from_secs(1000),
    };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn healing(stage: HealingStage) -> Healing {
        Healing { stage, jitter_permille: 500, ..Healing::default() }
    }

    fn drained(can_undo: bool) -> Healing {
        healing(HealingStage::Drained { at: at(0), reason: String::new(), can_undo })
    }

    fn well() -> Inputs {
        Inputs {
            is_detection_complete: true,
            is_healthy: true,
            has_live_tasks: true,
            ..Inputs::default()
        }
    }

    fn faulty() -> Inputs {
        Inputs { fault: Some("gpu-failed"), is_healthy: false, ..well() }
    }

    /// The first action in these seconds, and its time.
    fn first_action(
        healing: &mut Healing,
        config: SelfHealing,
        inputs: &Inputs,
        mut seconds: std::ops::Range<i64>,
    ) -> Option<(i64, Action)> {
        seconds.find_map(|now| Some((now, healing.next_action(&config, inputs, at(now))?)))
    }

    #[test]
    fn a_fault_must_last_the_set_time_and_the_random_delay_without_a_break() {
        let healing = &mut healing(HealingStage::Watching);
        assert_eq!(first_action(healing, CONFIG, &faulty(), 0..109), None);
        assert_eq!(first_action(healing, CONFIG, &well(), 109..110), None);
        assert_eq!(first_action(healing, CONFIG, &faulty(), 110..150), None);
        // A restarted agent has not seen the fault yet.
        assert_eq!(first_action(healing, CONFIG, &Inputs::default(), 150..160), None);
        let reason = "gpu-failed since 1970-01-01T00:01:50Z".into();
        assert_eq!(
            first_action(healing, CONFIG, &faulty(), 160..999),
            Some((220, Action::Drain(reason)))
        );
    }

    #[test]
    fn a_fault_from_before_a_long_stop_of_the_agent_does_not_count() {
        let healing = &mut healing(HealingStage::Watching);
        assert_eq!(first_action(healing, CONFIG, &faulty(), 0..5), None);
        assert_eq!(first_action(healing, CONFIG, &faulty(), 600..999).unwrap().0, 710);
    }

    #[test]
    fn hosts_draw_different_delays() {
        let delays = (0..100).map(|_| Healing::new(HealingStage::Watching).jitter(&CONFIG));
        let delays = std::collections::BTreeSet::from_iter(delays);
        assert!(delays.len() > 50 && delays.last() <= Some(&CONFIG.jitter));
    }

    #[test]
    fn a_host_that_is_unhealthy_without_a_local_fault_is_neither_drained_nor_activated() {
        let cut_off = Inputs { is_healthy: false, ..well() };
        let config = SelfHealing { mode: HealingMode::Replace, ..CONFIG };
        for mut healing in [healing(HealingStage::Watching), drained(true)] {
            assert_eq!(first_action(&mut healing, config, &cut_off, 0..9999), None);
        }
    }

    #[test]
    fn only_a_drain_that_is_still_ours_is_undone() {
        let undo = |mut healing| first_action(&mut healing, CONFIG, &well(), 10..999);
        assert_eq!(undo(drained(true)), Some((110, Action::Undo)));
        assert_eq!(undo(drained(false)), None);

        let (mut healing, overridden) = (drained(true), Inputs { is_overridden: true, ..faulty() });
        assert_eq!(first_action(&mut healing, CONFIG, &overridden, 0..999), None);
        assert_eq!(undo(healing), None);
    }

    #[test]
    fn auto_scaling_is_told_of_a_fault_once_tasks_had_their_time_and_never_of_maintenance() {
        let config = SelfHealing { mode: HealingMode::Replace, ..CONFIG };
        let told_at = |inputs| {
            let mut healing = Healing { fault_since: Some(at(-110)), ..drained(true) };
            let action = first_action(&mut healing, config, &inputs, 0..999);
            action.map(|(now, action)| (now, matches!(action, Action::SetUnhealthy(_))))
        };
        assert_eq!(told_at(faulty()), Some((100, true)));
        assert_eq!(told_at(Inputs { has_live_tasks: false, ..faulty() }), Some((0, true)));
        let maintenance = Some(Maintenance { code: "system-reboot".into(), at: at(0) });
        assert_eq!(told_at(Inputs { maintenance, ..well() }), None);
    }

    #[test]
    fn the_random_delay_brings_a_drain_for_maintenance_forward() {
        let maintenance = Some(Maintenance { code: "instance-stop".into(), at: at(2000) });
        let config = SelfHealing { mode: HealingMode::Report, ..CONFIG };
        let inputs = Inputs { maintenance, ..well() };
        let action = first_action(&mut healing(HealingStage::Watching), config, &inputs, 0..2000);
        assert!(matches!(action, Some((990, Action::Report(_)))), "{action:?}");
    }
}
