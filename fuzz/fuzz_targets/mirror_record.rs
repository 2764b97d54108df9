//! Only the encoder's own bytes pass as a mirror's record, and its rows are found.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::mirror_record(bytes));
