use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Tcp, Self::Udp]
            .into_iter()
            .find(|protocol| protocol.as_str().eq_ignore_ascii_case(text))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    pub number: u16,
    pub protocol: Protocol,
}

impl Port {
    /// From Docker's form, such as `80/tcp`.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, protocol) = text.split_once('/')?;
        Some(Self { number: number.parse().ok()?, protocol: Protocol::parse(protocol)? })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol.as_str())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum PortMapping {
    Fixed {
        port: Port,
        host_port: u16,
    },
    Dynamic(Port),
    /// Published on as many consecutive host ports of the agent's choice.
    Range(RangeInclusive<u16>, Protocol),
}

impl PortMapping {
    pub fn protocol(&self) -> Protocol {
        match self {
            Self::Fixed { port, .. } | Self::Dynamic(port) => port.protocol,
            Self::Range(_, protocol) => *protocol,
        }
    }

    pub fn container_ports(&self) -> RangeInclusive<u16> {
        match self {
            Self::Fixed { port, .. } | Self::Dynamic(port) => port.number..=port.number,
            Self::Range(range, _) => range.clone(),
        }
    }

    pub fn host_ports_from(&self, first: u16) -> impl Iterator<Item = Port> {
        let numbers = (first..=u16::MAX).take(self.container_ports().len());
        numbers.map(|number| Port { number, protocol: self.protocol() })
    }

    pub fn fixed_host_port(&self) -> Option<Port> {
        match *self {
            Self::Fixed { port, host_port } => Some(Port { number: host_port, ..port }),
            Self::Dynamic(_) | Self::Range(..) => None,
        }
    }
}

/// A port that Docker has published.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding {
    pub port: Port,
    pub host_address: String,
    pub host_port: u16,
}
