//! Parses the values of `x-ecsd.` labels, in the same syntax as settings. Each error says what to write.

use std::time::Duration;

use super::{collections, duration, values};

pub fn duration(text: &str) -> Result<Duration, String> {
    Ok(duration::any(text)?.value)
}

pub fn boolean(text: &str) -> Result<bool, String> {
    Ok(values::boolean(text)?.value)
}

pub fn bytes(text: &str) -> Result<u64, String> {
    Ok(values::bytes(text)?.value)
}

pub fn list(text: &str) -> Result<Vec<String>, String> {
    Ok(collections::list(text)?.value)
}
