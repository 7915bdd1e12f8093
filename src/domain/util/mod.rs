//! Small utilities that every layer uses.

mod backoff;
mod cached_body;
mod login;
#[cfg(any(test, feature = "fuzzing"))]
pub mod mutate;
mod secret;
pub mod version;

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::Value;

pub use backoff::{Backoff, jittered};
pub use cached_body::CachedBody;
pub use login::Login;
pub use secret::Secret;

/// An error and all of its causes on one line, outermost first.
pub fn error_chain(error: &dyn Error) -> String {
    let mut line = error.to_string();
    let mut next = error.source();
    while let Some(cause) = next {
        let text = cause.to_string();
        // Some libraries print their cause as well as returning it.
        if !line.contains(&text) {
            line = format!("{line}: {text}");
        }
        next = cause.source();
    }
    line
}

/// At most `limit` bytes of `text`, cut between characters.
pub fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// The candidate that `typed` is most likely a typo for.
pub fn closest<T: ToString>(typed: &str, candidates: impl IntoIterator<Item = T>) -> Option<T> {
    let typed = typed.to_lowercase();
    let edits = |candidate: &T| strsim::osa_distance(&typed, &candidate.to_string().to_lowercase());
    candidates.into_iter().min_by_key(edits)
}

/// Saturates at the latest time that can be represented.
pub fn deadline(start: Timestamp, length: Duration) -> Timestamp {
    start.checked_add(length).unwrap_or(Timestamp::MAX)
}

/// Such as `1.5GiB`.
pub fn format_bytes(bytes: f64) -> String {
    let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)]
        .map(|(unit, power)| (unit, bytes / 2f64.powi(power)));
    match units.into_iter().find(|&(_, amount)| amount >= 1.0) {
        Some((unit, amount)) => format!("{amount:.1}{unit}"),
        None => format!("{bytes:.0}B"),
    }
}

/// An address, or a range in CIDR notation.
pub fn parse_network(text: &str) -> Option<IpNet> {
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .ok()
        .map(|it: IpNet| it.trunc())
}

/// A JSON string without its quotes, or any other value as JSON.
pub fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// A field of a JSON object, found as Go's decoder finds it: in any case. `null` if there is none.
pub fn field_in_any_case<'a>(object: &'a Value, name: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("{0}")]
    struct Layer(&'static str, #[source] Option<Box<Layer>>);

    #[test]
    fn causes_are_joined_and_not_repeated() {
        let inner = Layer("send: refused", Some(Box::new(Layer("refused", None))));
        assert_eq!(
            error_chain(&Layer("register", Some(Box::new(inner)))),
            "register: send: refused"
        );
    }

    #[test]
    fn clipping_never_splits_a_character() {
        assert_eq!(truncate("añb", 2), "a");
        assert_eq!(truncate("añb", 9), "añb");
    }
}
