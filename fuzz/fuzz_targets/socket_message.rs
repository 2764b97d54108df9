//! No bytes on the socket make a folder's owner, or a process that joined it, panic.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tailcut_fuzz::in_scratch(|folder| tailcut::fuzz::socket_message(bytes, folder))
});
