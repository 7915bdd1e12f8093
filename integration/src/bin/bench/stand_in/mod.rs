//! A stand-in for Docker, for more containers than a small machine can run.
//!
//! It serves the few calls that a plain task needs. It has no stats stream, so it suits only an
//! agent that reads cgroups.

mod api;
mod containers;
mod process;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ecsd_lab::{Host, wait};
use jiff::Timestamp;
use tokio::sync::oneshot;

use self::containers::Containers;
use self::process::Launcher;

pub const SOCKET: &str = "/run/stand-in.sock";

#[derive(Clone)]
struct Shared(Arc<Mutex<Containers>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Containers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct StandIn {
    shared: Shared,
    server: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl StandIn {
    pub fn start(host: &Host, lifetime: Option<Duration>) -> StandIn {
        let listener = UnixListener::bind(host.path(SOCKET)).expect("listen in the host");
        let shared = Shared(Arc::new(Containers::new(Launcher::new(host), lifetime).into()));
        let namespaces = ["pid", "net"].map(|name| {
            File::open(host.path(&format!("/proc/1/ns/{name}"))).expect("open a namespace")
        });
        let (stop, stopped) = oneshot::channel();
        let served = shared.clone();
        let server = thread::spawn(move || {
            // From here on, the processes that this thread starts run in the host.
            for namespace in namespaces {
                rustix::thread::move_into_link_name_space(namespace.as_fd(), None)
                    .expect("enter the host's namespace");
            }
            api::serve(served, listener, stopped);
        });
        StandIn { shared, server: Some((stop, server)) }
    }

    /// Past events are not kept, so send no task before this returns.
    pub fn await_listener(&self) {
        wait::until("the agent to ask for Docker's events", || {
            self.assert_no_unknown_requests();
            self.shared.lock().has_listener()
        });
    }

    /// For containers that start from now on.
    pub fn set_lifetime(&self, lifetime: Option<Duration>) {
        self.shared.lock().lifetime = lifetime;
    }

    /// The number of containers, running or not.
    pub fn containers(&self) -> usize {
        self.shared.lock().count()
    }

    /// Makes a container exit with code 0, and returns the time of its exit event.
    pub fn exit(&self, id: &str) -> Timestamp {
        self.shared.lock().exit(id).expect("the container is running")
    }

    pub fn assert_no_unknown_requests(&self) {
        let unknown = self.shared.lock().unknown_calls.clone();
        assert!(unknown.is_empty(), "the stand-in Docker does not serve {unknown:#?}");
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if let Some((stop, server)) = self.server.take() {
            drop(stop);
            // A panic in that thread has already been reported.
            let _ = server.join();
        }
    }
}
