//! Which images tasks have used, and when. Losing this only leaves those images on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::base::{ROOT_ONLY, replace_file};
use crate::features::files::off_thread;

/// As it is stored. A field is never renamed or removed, and a new one needs a default.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Use {
    /// As task definitions wrote them.
    pub names: BTreeSet<String>,
    pub first: Timestamp,
    pub last: Timestamp,
}

/// By image id.
pub type Uses = BTreeMap<String, Use>;

pub struct Ledger {
    path: PathBuf,
    pub uses: Uses,
}

impl Ledger {
    pub fn open(data_dir: &Path) -> Self {
        let path = data_dir.join("images.json");
        let uses = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Self { path, uses: uses.unwrap_or_default() }
    }

    pub fn add(&mut self, id: String, name: &str, from: Timestamp, to: Timestamp) {
        let entry =
            self.uses.entry(id).or_insert(Use { names: BTreeSet::new(), first: from, last: to });
        entry.names.insert(name.to_owned());
        (entry.first, entry.last) = (entry.first.min(from), entry.last.max(to));
    }

    /// On a full disk this fails, and the next save makes up for it.
    pub async fn save(&self) {
        let json = serde_json::to_vec(&self.uses).unwrap_or_default();
        let write = off_thread(&self.path, move |path| replace_file(path, &json, ROOT_ONLY));
        if let Err(error) = write.await {
            tracing::warn!("Cannot write {}: {error}", self.path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_ledger_opens_and_a_use_only_widens_it() {
        let directory = tempfile::tempdir().unwrap();
        let stored = r#"{"sha256:a":{"names":["app:1"],"first":"1970-01-01T00:00:10Z","last":"1970-01-01T00:00:30Z"}}"#;
        fs::write(directory.path().join("images.json"), stored).unwrap();
        let (mut ledger, at) =
            (Ledger::open(directory.path()), |second| Timestamp::from_second(second).unwrap());
        ledger.add("sha256:a".into(), "app:2", at(5), at(20));
        let names = ["app:1".into(), "app:2".into()].into();
        assert_eq!(ledger.uses["sha256:a"], Use { names, first: at(5), last: at(30) });
    }
}
