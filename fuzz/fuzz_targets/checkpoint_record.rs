//! Whatever parses as a checkpoint's record is written and read back the same.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::checkpoint_record(bytes));
