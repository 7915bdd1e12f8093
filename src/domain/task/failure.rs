//! Why a container failed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In upstream's form: `<ErrorName>: <text>`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure(pub String);

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum FailureKind {
    #[strum(serialize = "CannotPullImageManifestError")]
    Manifest,
    #[strum(serialize = "CannotPullContainerError")]
    Pull,
    #[strum(serialize = "CannotPullECRContainerError")]
    EcrLogin,
    #[strum(serialize = "CannotCreateContainerError")]
    Create,
    #[strum(serialize = "CannotStartContainerError")]
    Start,
    #[strum(serialize = "DockerTimeoutError")]
    Timeout,
    #[strum(serialize = "OutOfMemoryError")]
    OutOfMemory,
    #[strum(serialize = "StopTimeoutError")]
    StopTimeout,
    #[strum(serialize = "ContainerVanishedError")]
    Vanished,
    #[strum(serialize = "ContainerNetworkingError")]
    Network,
}

impl Failure {
    pub fn new(kind: FailureKind, text: impl fmt::Display) -> Self {
        Self(format!("{kind}: {text}"))
    }

    /// `None` for an error name of upstream's that this agent does not use.
    pub fn kind(&self) -> Option<FailureKind> {
        self.0.split_once(':')?.0.parse().ok()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
