//! Images that the host pulls before any task needs them.

use std::time::Duration;

use super::reader::Reader;
use super::values::{Parsed, exact};
use super::{collections, duration};

#[derive(Debug, Clone, PartialEq)]
pub struct PrePull {
    pub images: Vec<String>,
    /// How long the first registration waits for them.
    pub timeout: Duration,
}

impl PrePull {
    pub(super) fn read(r: &mut Reader) -> Self {
        Self {
            images: r.get("ECSD_PREPULL_IMAGES", images).unwrap_or_default(),
            timeout: r.get_or("ECSD_PREPULL_TIMEOUT", "5m", duration::any),
        }
    }
}

/// Names are separated by commas or spaces, or are a JSON list.
fn images(text: &str) -> Parsed<Vec<String>> {
    let items = collections::list(text)?.value;
    let names = items.iter().flat_map(|item| item.split_whitespace()).map(image_name);
    exact(names.collect::<Result<_, _>>()?)
}

/// Docker checks the rest of the syntax. Other characters would change the URL of a request to it.
pub fn image_name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    if text.is_empty() || !text.chars().all(is_allowed) || text.contains("..") {
        return Err(format!("{text:?} is not the name of an image, such as nginx:1.27"));
    }
    Ok(text.to_owned())
}
