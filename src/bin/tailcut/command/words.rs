//! Numbers and names as people read them.

use std::time::Duration;

/// `60,000`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let mut text = String::new();
    for (at, digit) in digits.char_indices() {
        if at > 0 && (digits.len() - at).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// `1 sample`, `60,000 samples`.
pub fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub fn time(seconds: f64) -> String {
    match seconds * 1000.0 {
        millis @ ..9.95 => format!("{millis:.1} ms"),
        millis @ ..999.5 => format!("{millis:.0} ms"),
        _ => format!("{seconds:.1} s"),
    }
}

/// A time that was set, not measured, so it has no needless digits.
pub fn setting(time: Duration) -> String {
    match time.as_millis() {
        millis @ ..1000 => format!("{millis} ms"),
        _ => format!("{} s", time.as_secs_f64()),
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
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
