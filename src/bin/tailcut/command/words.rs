//! Numbers and names as people read them.

use std::time::Duration;

pub use tailcut::internal::{count, number, percent, time};

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// A time that was set, not measured, so it has no needless digits.
pub fn setting(time: Duration) -> String {
    match time.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{} s", time.as_secs_f64()),
    }
}

/// Takes the user, password and query out of each URL in what the user typed.
pub fn without_secrets(text: &str) -> String {
    let clean = |word: &str| {
        let Some((scheme, rest)) = word.split_once("://") else { return word.to_owned() };
        let inner = rest.trim_end_matches(['\'', '"', ';', ':']);
        let start = inner.rfind('@').map_or(0, |at| at + 1);
        let end = inner.find('?').unwrap_or(inner.len());
        format!("{scheme}://{}{}", inner.get(start..end).unwrap_or("..."), &rest[inner.len()..])
    };
    text.split(' ').map(clean).collect::<Vec<_>>().join(" ")
}
