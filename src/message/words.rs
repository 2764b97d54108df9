//! Numbers and lists as people read them.

/// `60,000`.
pub fn number(value: u64) -> String {
    let digits = value.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

/// `1 sample`, `60,000 samples`.
pub fn count(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(value), if value == 1 { "" } else { "s" })
}

/// `a, b, c and more`, with at most `most` named.
pub(crate) fn some_of<T: AsRef<str>>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = items.by_ref().take(most).map(|item| item.as_ref().to_owned()).collect();
    named.join(", ") + if items.next().is_some() { " and more" } else { "" }
}

/// `4.2 ms`, `250 ms`, `12.0 s`, `3 h 05 min`.
pub fn time(seconds: f64) -> String {
    match seconds * 1000.0 {
        millis @ ..9.95 => format!("{millis:.1} ms"),
        millis @ ..999.5 => format!("{millis:.0} ms"),
        ..3_600_000.0 => format!("{seconds:.1} s"),
        _ => format!("{} h {:02} min", seconds as u64 / 3600, seconds as u64 / 60 % 60),
    }
}

/// `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
