//! A ledger is refused, or makes a report and replays with the right bytes.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut_fuzz::in_scratch(|folder| tailcut::fuzz::ledger(bytes, folder))
});
