//! No bytes make the manifest's reader panic, and a key that it finds is the one asked for.
//!
//! `mkdir -p fuzz/corpus/manifest`
//! `cargo fuzz run -s none manifest fuzz/corpus/manifest fuzz/seeds/manifest`

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::internal::fuzz_manifest(bytes));
