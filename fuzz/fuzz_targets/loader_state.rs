//! Loader states are refused, or resume as an epoch of the right samples.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::loader_state(bytes));
