//! Whether late samples have a folder or a shard in common, which points to a server.

/// Late samples are judged this many at a time, beside this many from all over the dataset.
pub(crate) const LATE_KEYS: usize = 16;
pub(crate) const OTHER_KEYS: u64 = 64;

/// The innermost folder or shard that holds three quarters of the `late` keys, and far less of `all`.
pub(crate) fn late_folder<'a>(late: &'a [String], all: &[String]) -> Option<&'a str> {
    let share = |keys: &[String], prefix: &str| {
        keys.iter().filter(|key| key.starts_with(prefix)).count() as f64 / keys.len() as f64
    };
    let prefixes =
        late.iter().flat_map(|key| key.match_indices(['/', '#']).map(|(at, _)| &key[..=at]));
    prefixes
        .filter(|prefix| share(late, prefix) >= (share(all, prefix) + 0.45).max(0.75))
        .max_by_key(|prefix| prefix.len())
        .map(|prefix| prefix.trim_end_matches('#'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(count: u64, key: impl Fn(u64) -> String) -> Vec<String> {
        (0..count).map(key).collect()
    }

    #[test]
    fn a_folder_or_shard_is_named_only_if_it_has_more_than_its_share_of_late_samples() {
        let all = keys(64, |n| format!("train/c{}/{n}.jpg", n % 8));
        let mostly = keys(16, |n| format!("train/c{}/{n}.jpg", if n < 3 { n } else { 5 }));
        assert_eq!(late_folder(&mostly, &all), Some("train/c5/"));
        assert_eq!(late_folder(&all[..16], &all), None);

        let rows = keys(64, |n| format!("{}.tar#{n}", n % 2));
        assert_eq!(late_folder(&keys(16, |n| format!("1.tar#{n}")), &rows), Some("1.tar"));
        let flat = keys(64, |n| format!("{n}.jpg"));
        assert_eq!(late_folder(&flat[..16], &flat), None);
    }
}
