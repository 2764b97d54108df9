//! No names or side files make the recognition of a folder panic, and it accounts for every file.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut::fuzz::folder(bytes);
});
