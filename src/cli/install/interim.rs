//! Keeps answering tasks' requests between the Go agent's stop and ecsd's start.

use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::{InstallError, print_progress};
use crate::cli::config::of_this_host;
use crate::daemon::InterimServer;
use crate::domain::util::error_chain;

/// An agent that is still waiting for Docker or IMDS by then serves the tasks from its saved state.
const AGENT_START_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// `switch` stops the Go agent, and starts ecsd without waiting for it.
pub async fn serve_tasks_during(
    switch: impl Future<Output = Result<(), InstallError>>,
    has_agent_stopped: impl AsyncFn() -> bool,
) -> Result<(), InstallError> {
    // Ctrl-C or a lost terminal must not end the process that the tasks are redirected to.
    let _ignored =
        [SignalKind::interrupt(), SignalKind::hangup(), SignalKind::terminate()].map(signal);
    let config = of_this_host().await;
    let server = InterimServer::start(config).await.unwrap_or_else(|error| {
        print_progress(format_args!(
            "Tasks will get no credentials or metadata during the switch: {}",
            error_chain(&error)
        ));
        None
    });
    let Some(server) = server else { return switch.await };

    print_progress("Serving the tasks' credentials and metadata during the switch");
    let result = server.serve_during(switch).await;
    let agent_is_serving = async {
        while server.is_in_use().await && !has_agent_stopped().await {
            sleep(POLL_INTERVAL).await;
        }
    };
    if result.is_ok() {
        let _ = timeout(AGENT_START_TIMEOUT, agent_is_serving).await;
    }
    result.and(server.stop().await.map_err(InstallError::Redirect))
}
