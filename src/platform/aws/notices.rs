//! What EC2 and Auto Scaling announce through the instance metadata.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::Deserialize;
use serde_json::Value;

use super::{Imds, ImdsError};
use crate::domain::self_healing::Maintenance;

const MAINTENANCE: &str = "meta-data/events/maintenance/scheduled";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ScheduledEvent {
    code: String,
    not_before: String,
    #[serde(default)]
    state: String,
}

impl Imds {
    /// What EC2 is about to do to this Spot instance, and when. Callers poll, so errors are ignored.
    pub async fn spot_interruption(&self) -> Option<String> {
        let notice = self.notice("meta-data/spot/instance-action").await?;
        let action = notice["action"].as_str()?;
        let time = notice["time"].as_str().unwrap_or("an unknown time");
        (["terminate", "stop", "hibernate"].contains(&action))
            .then(|| format!("EC2 will {action} it at {time}"))
    }

    pub async fn recommends_rebalance(&self) -> bool {
        self.notice("meta-data/events/recommendations/rebalance").await.is_some()
    }

    /// Such as `InService` or `Warmed:Stopped`. `None` outside an Auto Scaling group.
    pub async fn target_lifecycle_state(&self) -> Result<Option<String>, ImdsError> {
        let state = self.optional("meta-data/autoscaling/target-lifecycle-state").await?;
        Ok(state.map(|state| state.trim().to_owned()))
    }

    /// The first event that has been neither completed nor cancelled.
    pub async fn next_maintenance(&self) -> Result<Option<Maintenance>, ImdsError> {
        let Some(json) = self.optional(MAINTENANCE).await? else { return Ok(None) };
        let events = active_events(&json).ok_or_else(|| ImdsError::Unusable(MAINTENANCE.into()))?;
        Ok(events.into_iter().min_by_key(|event| event.at))
    }

    async fn notice(&self, path: &str) -> Option<Value> {
        serde_json::from_str(&self.optional(path).await.ok()??).ok()
    }
}

fn active_events(json: &str) -> Option<Vec<Maintenance>> {
    let mut events: Vec<ScheduledEvent> = serde_json::from_str(json).ok()?;
    events.retain(|event| !["completed", "canceled", "cancelled"].contains(&&*event.state));
    let parse = |text: &str| -> Option<Timestamp> {
        Offset::UTC.to_timestamp(DateTime::strptime("%d %b %Y %T GMT", text).ok()?).ok()
    };
    let each = events.into_iter();
    each.map(|event| Some(Maintenance { at: parse(&event.not_before)?, code: event.code }))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_active_events_count_and_a_day_may_have_one_digit() {
        let json = r#"[
            {"Code": "instance-stop", "NotBefore": "21 Jan 2019 09:00:43 GMT", "State": "canceled"},
            {"Code": "system-reboot", "NotBefore": "2 Feb 2019 19:00:00 GMT", "State": "active"}]"#;
        let at = "2019-02-02T19:00:00Z".parse().unwrap();
        assert_eq!(
            active_events(json),
            Some(vec![Maintenance { code: "system-reboot".into(), at }])
        );
        assert_eq!(active_events(&json.replace("Feb", "?")), None);
    }
}
