//! Numbers and names as people read them.

use std::time::Duration;

pub use tailcut::internal::{count, number, percent, time, without_secrets};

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

/// `; 3 deleted; 1 failed`, without the counts that are 0.
pub fn any_of(counts: &[(u64, &str)]) -> String {
    let counts = counts.iter().filter(|(count, _)| *count > 0);
    counts.map(|(count, what)| format!("; {} {what}", number(*count))).collect()
}
