//! No bytes make the `zip` reader panic, and indexing and decoding agree.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut::fuzz::shard(tailcut::Format::Zip, bytes);
});
