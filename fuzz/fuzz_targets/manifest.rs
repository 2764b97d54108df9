//! No bytes make the manifest's reader panic, and a key that it finds is the one asked for.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::manifest(bytes));
