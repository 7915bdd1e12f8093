//! Waiting for a wall-clock time, which unlike an `Instant` survives an agent restart.

use std::time::Duration;

use jiff::Timestamp;

/// The clock may be set, or the instance hibernated, during a long wait.
const RECHECK_INTERVAL: Duration = Duration::from_mins(1);

pub async fn sleep_until(time: Timestamp) {
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(RECHECK_INTERVAL)).await;
    }
}
