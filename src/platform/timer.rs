//! Periodic checks share their deadlines, so that one wake-up of the runtime serves all that are due.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// What all periods count from.
pub static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Sleeps until the next multiple of `period` since [`EPOCH`].
pub fn next_tick(period: Duration) -> Sleep {
    let periods = EPOCH.elapsed().div_duration_f64(period) as u32;
    sleep_until(*EPOCH + period * (periods + 1))
}
