//! A ledger is refused, or replays as an epoch of the right samples.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut_fuzz::in_scratch(|folder| tailcut::internal::fuzz_ledger(bytes, folder))
});
