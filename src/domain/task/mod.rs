//! Tasks: their definitions, their state, and the next step for each.
//!
//! Nothing here does I/O or reads a clock. The engine records outcomes in a [`Task`] ([`Task::apply`]),
//! updates its statuses ([`Task::advance`]) and gets the next steps ([`Task::plan`]).

mod admission;
mod attachment;
mod compact;
mod container;
mod container_features;
mod credentials;
mod definition;
mod eni;
mod extensions;
mod failure;
mod ids;
mod image;
mod lifecycle;
mod memory;
mod observation;
mod ordering;
pub mod overlay;
mod placeholders;
mod ports;
mod recovery;
mod report;
mod request;
mod selection;
mod service_connect;
mod spec;
mod state;
mod stop_cause;
mod stop_delay;
mod summary;
#[cfg(test)]
pub mod tests;
mod timeline;
mod validate;
mod volume;

pub use admission::{Admission, AdmissionResult, AvailableResources, Capacity, ResourceAmount};
pub use attachment::{Attached, Attachment};
pub use compact::PackedTask;
pub use container::{AgentStatus, Container, HeldSignal, LabelStatus};
pub use container_features::{
    ContainerFeatures, EcrRegistry, ExecAgent, GpuShare, KerberosLeases, LogRouter, Registry,
    SecretRef, SecretStore, is_credential_spec, mps_requirements,
};
pub use credentials::{Credentials, Role};
pub use definition::{
    Assignment, Definition, DefinitionError, PAUSE_IMAGE, PROXY_IMAGE, drop_nulls,
};
pub use eni::{Branch, Eni, Mac};
pub use extensions::{Extensions, Label, LabelError};
pub use failure::{Failure, FailureKind};
pub use ids::{CredentialsId, EndpointId, InvalidArn, TaskArn, short_id};
pub use image::{ImageRef, ImageUse};
pub use lifecycle::{FeatureUpdate, Outcome, Policy, Step, StepProgress};
pub use memory::{MemoryLimit, OomKill};
pub use observation::{
    ContainerNetwork, ContainerPhase, Health, HealthStatus, HostEvent, Mount, Observation,
};
pub use placeholders::{Fact, PlaceholderError, Segment};
pub use ports::{Binding, Port, PortMapping, Protocol};
pub use recovery::{RecoveredContainer, recover};
pub use report::{AgentReport, ContainerReport, NetworkBinding, Report, ReportedStatus};
pub use request::{ContainerRequest, RequestContext, labels};
pub use selection::{MatchKind, Selection};
pub use service_connect::{Egress, Ingress, Listener, ServiceConnect};
#[cfg(test)]
pub use spec::Condition;
pub use spec::{
    ContainerKind, ContainerSpec, LogDestination, ProxyConfiguration, RequiredCapability, TaskSpec,
};
pub use state::{Status, Task, TaskStage};
pub use stop_cause::StopCode;
pub use summary::{
    ContainerSummary, HealthCheck, LabelSummary, PortSummary, TaskSummary, TimelineEntry,
};
pub use timeline::{Event, EventKind};
pub use volume::{
    DockerVolume, EbsVolume, EfsVolume, FileService, S3_FILES, VolumeSource, is_plain_name,
};
