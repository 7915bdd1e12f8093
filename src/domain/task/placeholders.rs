//! The placeholders that `x-ecsd.expand-env` expands, such as `{{ecsd.task-id}}`. All other text is left
//! as it is, so values that hold shell or Go templates need no escaping.

use strum::IntoEnumIterator;

use super::extensions::MAX_QUOTED_BYTES;
use super::{ContainerSpec, Port, Protocol};
use crate::domain::util::{closest, truncate};

const NAMESPACE: &str = "ecsd.";
const HOST_PORT: &str = "host-port.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumIter, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Fact {
    HostIp,
    PublicIp,
    InstanceId,
    Zone,
    Region,
    Cluster,
    TaskId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Segment<'a> {
    Text(&'a str),
    Fact(Fact),
    /// The host port for this container port, which is in the mapping with this index.
    HostPort(Port, usize),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PlaceholderError {
    #[error("{{{{{NAMESPACE}{name}}}}} is unknown; did you mean {{{{{NAMESPACE}{nearest}}}}}?")]
    Unknown { name: String, nearest: String },
    #[error("the container has no port mapping for {0}")]
    Unmapped(Port),
    #[error("a placeholder lacks its closing braces")]
    Unclosed,
}

impl ContainerSpec {
    /// Splits the value of one of the container's variables.
    pub fn segments<'a>(&self, mut text: &'a str) -> Result<Vec<Segment<'a>>, PlaceholderError> {
        let mut segments = Vec::new();
        while let Some((before, rest)) = split_at_placeholder(text) {
            let (name, after) = rest.split_once("}}").ok_or(PlaceholderError::Unclosed)?;
            segments.extend([Segment::Text(before), self.placeholder(name.trim_end())?]);
            text = after;
        }
        segments.push(Segment::Text(text));
        Ok(segments)
    }

    fn placeholder(&self, name: &str) -> Result<Segment<'static>, PlaceholderError> {
        if let Some(fact) = Fact::iter().find(|fact| fact.to_string() == name) {
            return Ok(Segment::Fact(fact));
        }
        let tcp = |text: &str| Some(Port { number: text.parse().ok()?, protocol: Protocol::Tcp });
        let Some(port) = name.strip_prefix(HOST_PORT).and_then(|it| Port::parse(it).or(tcp(it)))
        else {
            let name = truncate(name, MAX_QUOTED_BYTES).to_owned();
            let known = Fact::iter().map(|fact| fact.to_string()).chain([format!("{HOST_PORT}80")]);
            let nearest = closest(&name, known).expect("there are placeholders");
            return Err(PlaceholderError::Unknown { name, nearest });
        };
        let mapping = self.ports.iter().position(|mapping| {
            mapping.protocol() == port.protocol && mapping.container_ports().contains(&port.number)
        });
        Ok(Segment::HostPort(port, mapping.ok_or(PlaceholderError::Unmapped(port))?))
    }
}

/// The text before the first placeholder, and the text from its name on.
fn split_at_placeholder(text: &str) -> Option<(&str, &str)> {
    text.match_indices(NAMESPACE).find_map(|(at, _)| {
        Some((text[..at].trim_end().strip_suffix("{{")?, &text[at + NAMESPACE.len()..]))
    })
}

#[cfg(test)]
mod tests {
    use super::Segment::{HostPort, Text};
    use super::*;
    use crate::domain::task::PortMapping;

    fn segments(text: &str) -> Result<Vec<Segment<'_>>, String> {
        let ports = vec![PortMapping::Range(50..=59, Protocol::Udp)];
        let spec = ContainerSpec { ports, ..Default::default() };
        spec.segments(text).map_err(|error| error.to_string())
    }

    #[test]
    fn only_our_own_placeholders_are_taken() {
        let other = "{{.Name}} ${HOST} ecsd.zone {ecsd.zone} {{";
        assert_eq!(segments(other).unwrap(), [Text(other)]);
        let dns = HostPort(Port { number: 53, protocol: Protocol::Udp }, 0);
        assert_eq!(
            segments("{{{ ecsd.host-ip }}:{{ecsd.host-port.53/udp}}}").unwrap(),
            [Text("{"), Segment::Fact(Fact::HostIp), Text(":"), dns, Text("}")]
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, message) in [
            ("{{ecsd.task_id}}", "{{ecsd.task_id}} is unknown; did you mean {{ecsd.task-id}}?"),
            ("{{ecsd.host-port}}", "did you mean {{ecsd.host-port.80}}?"),
            ("{{ecsd.host-port.53}}", "no port mapping for 53/tcp"),
            ("{{ecsd.zone}", "closing braces"),
        ] {
            assert!(segments(text).unwrap_err().contains(message), "{:?}", segments(text));
        }
    }
}
