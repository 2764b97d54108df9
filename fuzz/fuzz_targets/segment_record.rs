//! Only the encoder's own bytes pass as a segment's header or as a record.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::segment_record(bytes));
