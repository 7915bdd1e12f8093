//! The boot gate: behave as if ordered after user data, and give way only as far as needed when
//! user data is blocked on the agent. `docs/boot.md` has the rules.

pub mod cloud_init;
mod gate;
mod naming;
mod scene;

use std::path::Path;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior};

use self::gate::{Gate, Sight};
use self::naming::Naming;
use self::scene::{Caller, Scene};
use crate::config::{Config, Sources};
use crate::hub::{Hub, Knock, Topic};
use crate::logs::id;
use crate::notes::BootNote;
use crate::processes;
use crate::systemd::{AGENT, DOCKER, Job, Jobs, Manager};

pub use cloud_init::{UserDataNeverRan, check_data_source};
pub use gate::Released;

const LOOK_EVERY: Duration = Duration::from_millis(200);
/// A restart of the bus or of systemd, which user data may well cause, is over sooner than this.
const BUS_GRACE: Duration = Duration::from_secs(5);
const NOTE: BootNote = BootNote("gate");

pub const DEADLOCK: &str = "Deadlock: user data waits for the agent, which needs Docker, \
    which is ordered after cloud-final; remove that ordering";

pub struct Gatekeeper {
    hub: Hub,
    systemd: Manager,
    gate: Gate,
    released: watch::Sender<Released>,
    bus_away_since: Option<Instant>,
    first_naming: Option<Naming>,
}

impl Gatekeeper {
    pub fn new(hub: Hub, systemd: Manager) -> (Self, watch::Receiver<Released>) {
        let earlier = NOTE.read().unwrap_or_default();
        let (released, receiver) = watch::channel(earlier);
        let gate = Gate::new(earlier, processes::uptime());
        (
            Self { hub, systemd, gate, released, bus_away_since: None, first_naming: naming() },
            receiver,
        )
    }

    /// Returns when everything is released. Requests that come later find nobody to knock at.
    pub async fn run(mut self, mut knocks: mpsc::Receiver<Knock>) {
        let mut pulse = self.hub.pulses.enrol("the boot gate");
        let mut ticks = tokio::time::interval(LOOK_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.gate.released.everything {
            tokio::select! {
                biased;
                _ = ticks.tick() => pulse.during(self.look()).await,
                Some(knock) = knocks.recv() => pulse.during(self.answer(knock)).await,
                () = pulse.beat() => {}
            }
            self.publish();
        }
    }

    async fn look(&mut self) {
        let Some(scene) = self.scene().await else { return };
        let should_wait = Config::read(&Sources::of_this_host()).0.boot.wait_for_user_data;
        let sight = Sight {
            is_pending: should_wait && cloud_init::is_pending(&scene.jobs),
            is_queued_behind_us: scene.cloud_init_is_queued_behind_us(),
            systemctl: scene.systemctl_that_may_wait_for_us(),
            is_registered: self.hub.board.is_registered(),
            is_yet_to_begin: scene.user_data_is_yet_to_begin(),
        };
        self.gate.observe(&sight, processes::uptime());
    }

    async fn answer(&mut self, Knock { client, server, hold }: Knock) {
        let Some(process) = processes::connected(client, server) else { return };
        // A lone request must not be lost to a hiccup of the bus.
        let scene = loop {
            match self.scene().await {
                Some(scene) => break scene,
                None => tokio::time::sleep(LOOK_EVERY).await,
            }
        };
        let caller = scene.judge(&process);
        tracing::debug!(
            "A request on port {} from process {} of {:?}: {caller:?}",
            server.port(),
            process.pid,
            process.unit
        );
        if matches!(caller, Caller::Blocked { .. })
            && scene.docker_is_queued_behind_cloud_init()
            && self.hub.status.set(Topic::Deadlock, DEADLOCK)
        {
            tracing::error!(message_id = id::DEADLOCK, "{DEADLOCK}");
        }
        let was_written =
            naming().is_some_and(|naming| naming.was_written(self.first_naming.as_ref()));
        if self.gate.knock(caller, was_written, processes::uptime()) {
            hold.send(()).unwrap_or_default();
        }
    }

    /// `None` while the bus may only be having a hiccup: what is released cannot be taken back.
    async fn scene(&mut self) -> Option<Scene> {
        let jobs = match self.systemd.jobs().await {
            Ok(jobs) => {
                self.bus_away_since = None;
                jobs
            }
            Err(_)
                if self.bus_away_since.get_or_insert_with(Instant::now).elapsed() < BUS_GRACE =>
            {
                return None;
            }
            Err(_) => jobs_by_files(),
        };
        let is_pending = cloud_init::is_pending(&jobs);
        let processes = if is_pending {
            processes::of_units(|unit| cloud_init::runs_user_data(unit, &jobs))
        } else {
            Vec::new()
        };
        Some(Scene { jobs, processes })
    }

    fn publish(&mut self) {
        let (before, now) = (*self.released.borrow(), self.gate.released);
        let waiting = match now {
            Released { tasks: true, .. } => None,
            Released { registration: true, .. } => Some("Tasks wait for user data to finish"),
            Released { .. } => Some("Waiting for user data to finish"),
        };
        match waiting {
            Some(text) if self.hub.status.set(Topic::Boot, text) => {
                tracing::info!(message_id = id::USER_DATA, "{text}")
            }
            Some(_) => {}
            None => self.hub.status.clear(Topic::Boot),
        }
        if now.everything || self.hub.board.is_registered() {
            self.hub.status.clear(Topic::Deadlock);
        }
        if now != before {
            if now.registration && !before.registration && !now.everything {
                tracing::info!("User data is waiting for the agent, so the host registers now");
            }
            NOTE.write(&now);
            self.released.send_replace(now);
        }
    }
}

/// Without the bus, the order of jobs is unknown. Assuming that cloud-init is behind the agent
/// costs only an early `READY=1`, and assuming otherwise could stall the boot.
fn jobs_by_files() -> Jobs {
    if !cloud_init::seems_pending(Path::new("/")) {
        return Jobs::default();
    }
    let has_begun = !processes::of_units(|unit| unit == cloud_init::FINAL).is_empty();
    let last_stage = if has_begun { Job::Running } else { Job::Queued(vec![AGENT.into()]) };
    Jobs([(cloud_init::FINAL.into(), last_stage), (AGENT.into(), Job::Running)].into())
}

fn naming() -> Option<Naming> {
    Naming::find(&Sources::of_this_host(), processes::init_began_at())
}

/// Units that come after the agent expect Docker too, as they had it under upstream.
pub async fn until_docker_has_started(systemd: &Manager) {
    let started = async {
        while systemd.jobs().await.is_ok_and(|jobs| {
            jobs.has(DOCKER) && !jobs.waits_for(DOCKER, AGENT) && !cloud_init::is_pending(&jobs)
        }) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    // Half, because the wait for user data may have come first, and the unit's timeout covers both.
    tokio::time::timeout(gate::LONGEST_UNREADY / 2, started).await.unwrap_or_default();
}
