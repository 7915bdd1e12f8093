//! The agent's parsers, compiled by themselves. Each has its `laws` beside it, in `src/`.

// The rest of the agent is not here to use them.
#![allow(dead_code, unused_imports)]

#[path = "../../src/control/acs/attach.rs"]
mod attach;
#[path = "../../src/base/mod.rs"]
mod base;
#[path = "../../src/config/mod.rs"]
mod config;
#[path = "../../src/control/acs/frames/mod.rs"]
mod frames;
#[path = "../../src/identity.rs"]
mod identity;
// `task` keeps its own copy private.
#[allow(clippy::duplicate_mod)]
#[path = "../../src/task/overlay/mod.rs"]
mod overlay;
#[path = "../../src/task/mod.rs"]
mod task;
#[path = "../../src/upstream/mod.rs"]
mod upstream;

use fastrand::Rng;
use serde_json::Value;

pub use self::config::laws::hold_for_a_file as config;
pub use self::frames::laws::hold as frames;
pub use self::overlay::laws::hold as overlay;

pub fn durations(bytes: &[u8]) {
    config::laws::hold_for_a_duration(&String::from_utf8_lossy(bytes));
}

/// Takes a file, or the records for one as JSON.
pub fn bbolt(bytes: &[u8]) {
    match serde_json::from_slice(bytes) {
        Ok(records) => upstream::laws::hold(&upstream::laws::file_of(&records)),
        Err(_) => upstream::laws::hold(bytes),
    }
}

/// Changed bytes are seldom JSON any more, so half of the changes are to a value instead.
pub fn mutate(buffer: &mut [u8], size: usize, room: usize, seed: u32) -> usize {
    rewrite(buffer, size, room, seed, |mut json, random| {
        base::mangle::mangle(&mut json, random);
        json.to_string().into()
    })
}

/// Now and then turns records into a file, since no mutation would find its checksum.
pub fn mutate_bbolt(buffer: &mut [u8], size: usize, room: usize, seed: u32) -> usize {
    match seed % 16 {
        0 => rewrite(buffer, size, room, seed, |json, _| upstream::laws::file_of(&json)),
        _ => mutate(buffer, size, room, seed),
    }
}

fn rewrite(
    buffer: &mut [u8],
    size: usize,
    room: usize,
    seed: u32,
    change: fn(Value, &mut Rng) -> Vec<u8>,
) -> usize {
    let mut random = Rng::with_seed(seed.into());
    let json = random.bool().then(|| serde_json::from_slice(&buffer[..size]).ok()).flatten();
    match json.map(|json| change(json, &mut random)).filter(|bytes| bytes.len() <= room) {
        Some(bytes) => {
            buffer[..bytes.len()].copy_from_slice(&bytes);
            bytes.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(buffer, size, room),
    }
}
