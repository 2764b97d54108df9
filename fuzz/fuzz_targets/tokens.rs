//! No bytes make the `tokens` reader panic, and indexing and decoding agree.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut::fuzz::shard(tailcut::Format::Tokens, bytes);
});
