//! Any sequence of cache operations, damage included, agrees with plain maps.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut_fuzz::in_scratch(|folder| tailcut::fuzz::cache_operations(bytes, folder))
});
