//! Replaces the state file with the Go agent's.

#![expect(clippy::disallowed_methods, reason = "only a command calls this")]

use std::fs;
use std::path::Path;

use super::{Contents, Store, StoreError, file, identity_copy, import, load, run_copy};
use crate::platform::linux::files::{ROOT_ONLY, replace_file};

const ADDRESS_LEASES: &str = "eni-ipam.db";

pub enum Saved {
    Nothing,
    Ours(Box<Contents>),
    TheGoAgents,
}

/// Changes nothing, and works while the agent is running.
pub fn read(directory: &Path) -> Result<Saved, StoreError> {
    match file::open_to_read(directory) {
        Ok(Some(mut connection)) => {
            let mut contents = load::all(&mut connection, directory)?;
            run_copy::add_unsaved(&mut contents, directory);
            contents.unpack(|_| true);
            Ok(Saved::Ours(contents.into()))
        }
        Ok(None) => Ok(Saved::Nothing),
        Err(StoreError::NotOurs(_)) if import::peek_at_go_agent_state(directory).is_some() => {
            Ok(Saved::TheGoAgents)
        }
        Err(error) => Err(error),
    }
}

/// One rename decides which agent the state belongs to. ecsd can open either file.
pub async fn replace(directory: &Path, state: &[u8], leases: &[u8]) -> Result<(), StoreError> {
    // This leaves a file that is complete without its WAL.
    Store::open(directory)?.0.close().await;
    write_durably(&directory.join(ADDRESS_LEASES), leases)?;
    write_durably(&file::path(directory), state)?;
    file::sync(directory)
}

/// Removes the files that belonged with ecsd's state file.
pub fn remove_leftovers(directory: &Path) -> Result<(), StoreError> {
    for name in [file::WAL, file::WAL_INDEX] {
        file::remove(&directory.join(name))?;
    }
    identity_copy::remove_with_commit_counter(directory)
}

fn write_durably(path: &Path, content: &[u8]) -> Result<(), StoreError> {
    replace_file(path, content, ROOT_ONLY)
        // A partly written file holds secrets, and takes space that ecsd's state may need.
        .inspect_err(|_| drop(fs::remove_file(path.with_added_extension("new"))))
        .map_err(StoreError::io(path))
}
