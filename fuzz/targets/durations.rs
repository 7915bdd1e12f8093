//! Durations in settings.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ecsd_fuzz::durations(bytes));
