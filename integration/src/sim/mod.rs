//! A strict stand-in for IMDS, the ECS API, ACS, TCS and the other AWS services that an agent calls.
//!
//! It verifies every signature and holds every request to the [`contract`]. Each breach is a
//! *violation*: the request is refused, and the test fails at its next wait or at its end.
//! Like ECS, it keeps its own view of each task, and sends again what was not acknowledged.
//! A test can make it fail, stall or hang up: see [`Fault`].

mod acs;
mod api;
mod attachments;
pub mod contract;
mod control;
mod ebs;
mod eni;
mod fault;
mod imds;
mod keys;
mod log;
mod operator;
mod region;
mod restore;
mod roles;
mod server;
mod services;
mod shape;
mod sigv4;
mod task;
mod tcs;
#[cfg(test)]
mod tests;
mod tls;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, thread};

use serde_json::Value;
use tokio::sync::mpsc;

pub use self::ebs::EbsVolume;
pub use self::eni::{Eni, GATEWAY_V4, GATEWAY_V6};
pub use self::fault::Fault;
pub use self::keys::Keys;
pub use self::log::{Channel, Event};
pub(crate) use self::operator::EniCommand;
pub use self::operator::{ApiError, by_operator, task_definition_problems};
pub use self::region::arn_in;
pub use self::services::{
    CREATE_LOG_GROUP, CREATE_LOG_STREAM, DESCRIBE_TAGS, GET_BUCKET_LOCATION, GET_CALLER_IDENTITY,
    GET_ECR_TOKEN, GET_OBJECT, GET_PARAMETERS, GET_PROTECTION, GET_SECRET, HEAD_BUCKET, LIST_TAGS,
    LogEvent, PUT_LOG_EVENTS, SET_INSTANCE_HEALTH, SecretVersion, UPDATE_PROTECTION,
};
pub(crate) use self::sigv4::sha256_hex;
pub use self::task::{Container, Role, TEST_IMAGE, Task};
pub use self::tcs::Cycle;
pub use self::view::{ContainerView, Status, TaskView};
use crate::wait;

pub const ACCOUNT: &str = "111122223333";
/// Where the instance is, unless a test moves it.
pub const REGION: &str = "eu-north-1";
pub const ZONE: &str = "eu-north-1b";
pub const INSTANCE_ID: &str = "i-0a1b2c3d4e5f60718";
pub const VPC_ID: &str = "vpc-0lab";
pub const SUBNET_ID: &str = "subnet-0lab";
/// The only security group. It filters nothing.
pub const SECURITY_GROUP_ID: &str = "sg-0lab";
/// The MAC address of the instance's own ENI.
pub const PRIMARY_MAC: &str = "06:00:00:00:00:2a";
/// What discovery gives as `serviceConnectEndpoint`. Nothing listens there unless a test does.
pub const SERVICE_CONNECT_ENDPOINT: &str = "https://127.0.0.2";
/// The name in the simulator's certificate, besides 127.0.0.1.
pub const DNS_NAME: &str = "aws.lab.test";

// Names of requests, for faults and for the log. An API call goes by the name of its operation.
pub const REGISTER: &str = "RegisterContainerInstance";
pub const DEREGISTER: &str = "DeregisterContainerInstance";
pub const UPDATE_STATE: &str = "UpdateContainerInstancesState";
pub const DESCRIBE_INSTANCE: &str = "DescribeContainerInstances";
pub const DISCOVER: &str = "DiscoverPollEndpoint";
pub const SUBMIT_TASK: &str = "SubmitTaskStateChange";
pub const SUBMIT_ATTACHMENT: &str = "SubmitAttachmentStateChanges";
pub const ACS_CONNECT: &str = "AcsConnect";
pub const TCS_CONNECT: &str = "TcsConnect";
/// Matches any request to IMDS, for faults only. The log and other faults name a request by its path.
pub const IMDS: &str = "Imds";
pub const IMDS_VPC_ID: &str = "/latest/meta-data/network/interfaces/macs/06:00:00:00:00:2a/vpc-id";
pub const IMDS_SUBNET_ID: &str =
    "/latest/meta-data/network/interfaces/macs/06:00:00:00:00:2a/subnet-id";

// Types of ACS messages.
pub const ATTACH_TASK_ENI: &str = "AttachTaskNetworkInterfacesMessage";
pub const ATTACH_TRUNK_ENI: &str = "AttachInstanceNetworkInterfacesMessage";
pub const CONFIRM_ATTACHMENT: &str = "ConfirmAttachmentMessage";

// Types of TCS messages.
pub const METRICS: &str = "PublishMetricsRequest";
pub const HEALTH: &str = "PublishHealthRequest";
pub const INSTANCE_STATUS: &str = "PublishInstanceStatusRequest";

#[derive(Clone, Copy, PartialEq)]
pub enum Scheme {
    Http,
    Https,
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Scheme::Https { "https" } else { "http" })
    }
}

pub struct Listeners {
    pub imds: TcpListener,
    /// Every API, and both websockets.
    pub ecs: TcpListener,
    /// An HTTP proxy whose tunnels all end in the simulator itself.
    pub proxy: TcpListener,
}

/// Dropping the simulator stops it, and panics if it saw a violation.
pub struct Simulator {
    shared: Arc<Shared>,
    /// The server runs for as long as it may be given further listeners.
    listeners: mpsc::UnboundedSender<TcpListener>,
}

struct Shared {
    scheme: Scheme,
    certificates: tls::Certificates,
    aws_names: Vec<String>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    log: log::Log,
    faults: fault::Faults,
    imds: imds::Imds,
    acs: acs::Acs,
    tcs: tcs::Tcs,
    roles: roles::Roles,
    services: services::Services,
    operator: operator::Operator,
    /// Every cluster exists, except these.
    missing_clusters: BTreeSet<String>,
    /// In order of registration.
    instances: Vec<api::Instance>,
    /// By ARN.
    tasks: BTreeMap<String, view::Placement>,
    attachments: attachments::Attachments,
    is_impostor: bool,
    /// How far the `Date` header of a probe's response is ahead of the machine's clock.
    clock_lead: jiff::SignedDuration,
    /// The name of an attribute that registration does not echo.
    dropped_attribute: Option<String>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Simulator {
    pub fn start(listeners: Listeners, scheme: Scheme) -> Simulator {
        Simulator::start_as(Vec::new(), listeners, scheme)
    }

    /// Starts a simulator that also serves AWS hostnames, directly and through its proxy.
    pub fn start_as(aws_names: Vec<String>, listeners: Listeners, scheme: Scheme) -> Simulator {
        let state = State { missing_clusters: ["default".into()].into(), ..State::default() };
        let shared = Arc::new(Shared {
            scheme,
            certificates: tls::Certificates::generate(&aws_names),
            aws_names,
            state: state.into(),
        });
        let (sender, further) = mpsc::unbounded_channel();
        let server = shared.clone();
        thread::spawn(move || server::run(server, listeners, further));
        Simulator { shared, listeners: sender }
    }

    /// Serves the APIs on one more socket.
    pub fn listen_also(&self, listener: TcpListener) {
        self.listeners.send(listener).expect("the server runs");
    }

    /// The private certificate authority, in PEM.
    pub fn root_certificate(&self) -> &str {
        &self.shared.certificates.root
    }

    /// The ARN of the container instance that was registered last.
    #[track_caller]
    pub fn instance_arn(&self) -> String {
        self.shared.lock().instance().arn.clone()
    }

    /// The cluster of every container instance that was ever registered, in order.
    pub fn registered_clusters(&self) -> Vec<String> {
        self.shared.lock().instances.iter().map(|instance| instance.cluster.clone()).collect()
    }

    /// Like [`Simulator::registered_clusters`], without the instances that were deregistered.
    pub fn active_clusters(&self) -> Vec<String> {
        let state = self.shared.lock();
        let active = state.instances.iter().filter(|instance| instance.is_active);
        active.map(|instance| instance.cluster.clone()).collect()
    }

    /// Whether the container instance that was registered last has been set to DRAINING.
    #[track_caller]
    pub fn is_draining(&self) -> bool {
        self.shared.lock().instance().is_draining
    }

    pub fn log(&self) -> Vec<Event> {
        self.shared.lock().log.events.clone()
    }

    /// The bodies of the agent's requests or frames of one kind, refused ones included.
    pub fn received(&self, kind: &str) -> Vec<Value> {
        let state = self.shared.lock();
        state.log.received(kind).map(|event| event.body.clone()).collect()
    }

    /// Like [`Simulator::received`], with each request's signer and destination.
    pub fn calls(&self, kind: &str) -> Vec<Event> {
        self.shared.lock().log.received(kind).cloned().collect()
    }

    pub fn violations(&self) -> Vec<String> {
        self.shared.lock().log.violations.clone()
    }

    /// What ECS knows of a task from the reports that it has accepted.
    #[track_caller]
    pub fn view(&self, task: &Task) -> TaskView {
        self.shared.lock().tasks.get(task.arn()).expect("the task was sent").view.clone()
    }

    /// Waits until `count` requests of one kind have arrived in total, and returns the last of them.
    #[track_caller]
    pub fn await_received(&self, kind: &str, count: usize) -> Value {
        self.await_state(&format!("{kind} number {count}"), |state| {
            state.log.received(kind).nth(count - 1).map(|event| event.body.clone())
        })
    }

    /// Waits for the agent's frame of one kind in answer to a message.
    #[track_caller]
    pub fn await_reply(&self, kind: &str, message_id: &str) -> Value {
        self.await_state(&format!("{kind} for message {message_id}"), |state| {
            state
                .log
                .received(kind)
                .map(|event| &event.body)
                .find(|body| body["messageId"] == message_id)
                .cloned()
        })
    }

    /// The number of ACS connections accepted so far.
    pub fn connections(&self) -> usize {
        self.shared.lock().acs.connections
    }

    #[track_caller]
    pub fn await_connections(&self, count: usize) {
        self.await_state(&format!("ACS connection number {count}"), |state| {
            (state.acs.connections >= count).then_some(())
        });
    }

    /// Does something that ends the ACS connection, and waits for the next one.
    #[track_caller]
    pub fn await_reconnect_after<T>(&self, disturb: impl FnOnce() -> T) {
        let connections = self.connections();
        disturb();
        self.await_connections(connections + 1);
    }

    /// Waits for a task to be reported RUNNING, and fails at once if it has stopped.
    #[track_caller]
    pub fn await_running(&self, task: &Task) -> TaskView {
        let view = self.await_status(task, Status::Running);
        assert_eq!(view.status, Status::Running, "{task} should be running: {view:#?}");
        view
    }

    #[track_caller]
    pub fn await_stopped(&self, task: &Task) -> TaskView {
        self.await_status(task, Status::Stopped)
    }

    #[track_caller]
    fn await_status(&self, task: &Task, status: Status) -> TaskView {
        self.await_state(&format!("{task} to be reported {status:?}"), |state| {
            let view = &state.tasks.get(task.arn()).expect("the task was sent").view;
            (view.status >= status).then(|| view.clone())
        })
    }

    /// A violation ends the wait, since what was refused may be the very thing awaited.
    #[track_caller]
    fn await_state<T>(&self, what: &str, mut probe: impl FnMut(&State) -> Option<T>) -> T {
        wait::value(what, || {
            let state = self.shared.lock();
            let violations = &state.log.violations;
            assert!(
                violations.is_empty(),
                "while waiting for {what}, the simulator saw violations: {violations:#?}"
            );
            probe(&state)
        })
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        if wait::interrupted() {
            return;
        }
        let server_panicked = self.shared.state.is_poisoned();
        let violations = self.violations();
        if thread::panicking() || !violations.is_empty() {
            eprintln!("\n--- the simulator's log\n{}", self.shared.lock().log);
        }
        if !thread::panicking() {
            assert!(violations.is_empty(), "the simulator saw violations: {violations:#?}");
            assert!(!server_panicked, "the simulator itself panicked");
        }
    }
}

fn arn(resource: &str) -> String {
    arn_in(REGION, "ecs", resource)
}

fn random_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A string field, or the empty string if it is absent. For JSON whose shape has been checked.
fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The items of a list field, or none if it is absent.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
