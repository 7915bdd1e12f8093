//! When a host with a local fault takes itself out of service.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::duration::{self, at_least, not_zero};
use super::reader::Reader;
use super::values::{self, Parsed, read_as};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum HealingMode {
    /// Only say when the instance would be drained.
    Report,
    Drain,
    /// Drain, and then tell Auto Scaling that the instance is unhealthy.
    Replace,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SelfHealing {
    pub mode: HealingMode,
    /// How long a fault, and later the recovery from it, must last.
    pub after: Duration,
    /// The longest random delay.
    pub jitter: Duration,
    /// How long before EC2's scheduled maintenance to drain. Zero turns that off.
    pub maintenance_lead: Duration,
}

impl SelfHealing {
    pub(super) fn read(r: &mut Reader) -> Option<Self> {
        let mode = r.get_or("ECSD_SELF_HEALING", "off", mode);
        let second = Duration::from_secs(1);
        let after = r.get_or("ECSD_SELF_HEALING_AFTER", "5m", not_zero(at_least(second)));
        let jitter = r.get_or("ECSD_SELF_HEALING_JITTER", "2m", duration::any);
        let maintenance_lead = r.get_or("ECSD_SELF_HEALING_MAINTENANCE_LEAD", "1h", duration::any);
        Some(Self { mode: mode?, after, jitter, maintenance_lead })
    }
}

fn mode(text: &str) -> Parsed<Option<HealingMode>> {
    const MODES: &[(&str, Option<HealingMode>)] = &[
        ("off", None),
        ("report", Some(HealingMode::Report)),
        ("drain", Some(HealingMode::Drain)),
        ("replace", Some(HealingMode::Replace)),
    ];
    values::one_of(MODES)(text).or_else(|advice| match values::boolean(text) {
        Ok(flag) if flag.value => read_as(Some(HealingMode::Drain), "drain"),
        Ok(_) => read_as(None, "off"),
        Err(_) if text.to_lowercase().starts_with("report") => {
            read_as(Some(HealingMode::Report), "report")
        }
        Err(_) => Err(advice),
    })
}
