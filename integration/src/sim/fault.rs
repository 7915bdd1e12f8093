//! Fault injection.

use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// Answer with an error, in the form that the API, ACS or IMDS uses.
    Error { status: u16, kind: String, message: String },
    /// Answer with the service's throttling error.
    Throttle,
    /// Answer as the service does when the role lacks the permission.
    Deny,
    /// Hold the request until the fault is lifted, then serve it.
    Stall,
    /// Serve the request after this long.
    Delay(std::time::Duration),
    /// Close the connection without an answer.
    HangUp,
}

impl Fault {
    pub fn error(status: u16, kind: &str, message: &str) -> Fault {
        Fault::Error { status, kind: kind.into(), message: message.into() }
    }

    pub fn server_error() -> Fault {
        Fault::error(500, "ServerException", "Service unavailable.")
    }

    /// What IMDS says of a path that it does not have.
    pub fn not_found() -> Fault {
        Fault::error(404, "NotFound", "no such path")
    }
}

/// By request name: the fault, and how many more requests it applies to (`None` for all).
#[derive(Default)]
pub struct Faults(BTreeMap<String, (Fault, Option<usize>)>);

impl Faults {
    pub fn set(&mut self, request: &str, fault: Fault, times: Option<usize>) {
        self.0.insert(request.into(), (fault, times));
    }

    pub fn clear(&mut self, request: &str) {
        self.0.remove(request);
    }

    /// The fault, if any, for a request that has just come in.
    pub fn take(&mut self, request: &str) -> Option<Fault> {
        let (fault, remaining) = self.0.get_mut(request)?;
        if let Some(remaining) = remaining {
            *remaining = remaining.checked_sub(1)?;
        }
        Some(fault.clone())
    }

    pub fn is_stalling(&self, request: &str) -> bool {
        matches!(self.0.get(request), Some((Fault::Stall, _)))
    }
}
