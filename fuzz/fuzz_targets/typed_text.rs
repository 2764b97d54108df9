//! What users type is refused or understood.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tailcut::fuzz::typed_text(bytes));
