//! Parses the body of a request into numbers and addresses. No text from it goes any further.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serde_json::Value;

use super::blackhole::Blackhole;
use super::shaping::{Impairment, Shaping, ShapingKind, Targets};
use crate::domain::util::{field_in_any_case, parse_network, truncate, unquoted};

const MAX_ADDED_SOURCES: usize = 16;
/// `tc` reads a time as 32 bits of microseconds.
const MAX_MILLISECONDS: u64 = u32::MAX as u64 / 1000;

/// The texts are upstream's, where it has one.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("required request body is missing")]
    NoBody,
    #[error("the request body is not JSON: {0}")]
    Json(#[from] serde_json::Error),
    #[error("required parameter {0} is missing")]
    Missing(&'static str),
    #[error("invalid value {value} for parameter {name}")]
    Invalid { name: &'static str, value: String },
    #[error("required either DelayMilliseconds or JitterMilliseconds to be non-zero")]
    NoDelay,
    #[error(
        "Sources and SourcesToFilter together must have 1 to {MAX_ADDED_SOURCES} entries, and have {0}"
    )]
    SourceCount(usize),
    #[error("{0} is present in both Sources and SourcesToFilter")]
    Overlap(IpNet),
}

pub struct Body(Value);

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Self, RequestError> {
        if bytes.trim_ascii().is_empty() {
            return Err(RequestError::NoBody);
        }
        Ok(Self(serde_json::from_slice(bytes)?))
    }

    /// With the addresses that it does not affect.
    pub fn blackhole(&self) -> Result<(Blackhole, Vec<IpNet>), RequestError> {
        let blackhole = Blackhole {
            port: self.required("Port", |value| value.as_u64()?.try_into().ok())?,
            protocol: self.required("Protocol", |value| value.as_str()?.parse().ok())?,
            direction: self.required("TrafficType", |value| value.as_str()?.parse().ok())?,
        };
        Ok((blackhole, self.networks("SourcesToFilter")?))
    }

    pub fn shaping(&self, kind: ShapingKind) -> Result<Shaping, RequestError> {
        let impairment = match kind {
            ShapingKind::Loss => {
                Impairment::Loss { percent: self.required("LossPercent", number(1..=100))? }
            }
            ShapingKind::Latency => {
                let time = |name| self.required(name, number(0..=MAX_MILLISECONDS));
                match (time("DelayMilliseconds")?, time("JitterMilliseconds")?) {
                    (0, 0) => return Err(RequestError::NoDelay),
                    (delay_ms, jitter_ms) => Impairment::Latency { delay_ms, jitter_ms },
                }
            }
        };
        let targets = self.targets()?;
        if targets.affected.is_empty() {
            return Err(RequestError::Missing("Sources"));
        }
        let flows_percent = self.optional("FlowsPercent", number(1..=100))?.unwrap_or(100);
        Ok(Shaping { impairment, targets, flows_percent })
    }

    pub fn added_targets(&self) -> Result<Targets, RequestError> {
        let targets = self.targets()?;
        let count = targets.affected.len() + targets.exempt.len();
        if !(1..=MAX_ADDED_SOURCES).contains(&count) {
            return Err(RequestError::SourceCount(count));
        }
        match targets.affected.iter().find(|it| targets.exempt.contains(it)) {
            Some(&network) => Err(RequestError::Overlap(network)),
            None => Ok(targets),
        }
    }

    fn targets(&self) -> Result<Targets, RequestError> {
        Ok(Targets {
            affected: self.networks("Sources")?,
            exempt: self.networks("SourcesToFilter")?,
        })
    }

    fn networks(&self, name: &'static str) -> Result<Vec<IpNet>, RequestError> {
        let entries = self.optional(name, Value::as_array)?.into_iter().flatten();
        entries
            .map(|it| it.as_str().and_then(parse_network).ok_or_else(|| invalid(name, it)))
            .collect()
    }

    fn optional<'a, T>(
        &'a self,
        name: &'static str,
        parse: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, RequestError> {
        match field_in_any_case(&self.0, name) {
            Value::Null => Ok(None),
            value => parse(value).map(Some).ok_or_else(|| invalid(name, value)),
        }
    }

    fn required<T>(
        &self,
        name: &'static str,
        parse: impl Fn(&Value) -> Option<T>,
    ) -> Result<T, RequestError> {
        self.optional(name, parse)?.ok_or(RequestError::Missing(name))
    }
}

fn number(range: RangeInclusive<u64>) -> impl Fn(&Value) -> Option<u64> {
    move |value| value.as_u64().filter(|number| range.contains(number))
}

fn invalid(name: &'static str, value: &Value) -> RequestError {
    RequestError::Invalid { name, value: truncate(&unquoted(value), 100).into() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(mut body: Value, name: &str, value: Value) -> Body {
        body[name] = value;
        Body(body)
    }

    #[test]
    fn keys_match_in_any_case_and_unknown_ones_pass() {
        let body = json!({"port": 0, "PROTOCOL": "udp", "trafficType": "egress", "sourcestofilter": ["10.1.2.3/8", "::1"], "More": 1});
        let (blackhole, exempt) = Body(body).blackhole().unwrap();
        assert_eq!(blackhole.to_string(), "egress-udp-0");
        assert_eq!(exempt, ["10.0.0.0/8", "::1/128"].map(|it| it.parse().unwrap()));
    }

    #[test]
    fn each_invalid_value_is_named() {
        let body = json!({
            "Port": 80, "Protocol": "tcp", "TrafficType": "egress", "LossPercent": 5,
            "DelayMilliseconds": 1, "JitterMilliseconds": 0, "Sources": ["10.0.0.1"],
        });
        let parse_all = |body: Body| {
            body.blackhole()?;
            body.shaping(ShapingKind::Latency)?;
            body.shaping(ShapingKind::Loss)?;
            body.added_targets().map(drop)
        };
        parse_all(Body(body.clone())).unwrap();
        for (name, value, message) in [
            ("Port", json!(null), "required parameter Port is missing"),
            ("Port", json!(65536), "invalid value 65536 for parameter Port"),
            ("Port", json!("80"), "invalid value 80 for parameter Port"),
            ("Protocol", json!("tcp -j ACCEPT"), "parameter Protocol"),
            ("TrafficType", json!("both"), "parameter TrafficType"),
            (
                "SourcesToFilter",
                json!(["example.com"]),
                "example.com for parameter SourcesToFilter",
            ),
            ("Sources", json!(["10.0.0.1\nqdisc del"]), "parameter Sources"),
            ("Sources", json!("10.0.0.1"), "parameter Sources"),
            ("Sources", json!([]), "required parameter Sources is missing"),
            ("JitterMilliseconds", json!(null), "JitterMilliseconds is missing"),
            ("DelayMilliseconds", json!(0), "to be non-zero"),
            ("DelayMilliseconds", json!(-1), "parameter DelayMilliseconds"),
            ("DelayMilliseconds", json!(1u64 << 40), "parameter DelayMilliseconds"),
            ("LossPercent", json!(101), "parameter LossPercent"),
            ("FlowsPercent", json!(0), "parameter FlowsPercent"),
            ("Sources", json!(vec!["::1"; 17]), "1 to 16 entries, and have 17"),
            ("SourcesToFilter", json!(["10.0.0.1/32"]), "in both Sources and SourcesToFilter"),
        ] {
            let error = parse_all(with(body.clone(), name, value)).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
