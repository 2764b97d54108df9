//! Only the encoder's own bytes pass as a segment's header or as a record.
//!
//! `mkdir -p fuzz/corpus/segment_record`
//! `cargo fuzz run -s none segment_record fuzz/corpus/segment_record fuzz/seeds/segment_record`

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::internal::fuzz_record(bytes));
