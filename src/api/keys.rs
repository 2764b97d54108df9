//! The error for a key that a dataset lacks.

use super::Dataset;
use crate::{
    Error, ErrorKind, Format,
    format::folder::names::format_of,
    message::{error::one_line, query::without_signature, spelling::option, words::some_of},
};

/// So many keys are looked through for one that is like the one asked for.
const LOOKED_AT: u64 = 1 << 20;

impl Dataset {
    pub(crate) fn no_such_key(&self, key: &str) -> Error {
        let (name, shown) = (self.name(), one_line(&without_signature(key)));
        let why =
            format_args!("{name} has no sample with the key \"{shown}\"; {}", self.advice(key));
        Error::new(ErrorKind::NotFound, why)
    }

    fn advice(&self, key: &str) -> String {
        let quoted = |index| format!("\"{}\"", one_line(&self.key(index).unwrap_or_default()));
        let members: Vec<_> = self.fetcher().manifest.members_named(key).take(3).collect();
        if !members.is_empty() {
            let keys = some_of(members.into_iter().map(quoted), 2);
            return format!("several archives have that member, so name one: {keys}");
        }
        let stem = |key: &str| {
            let name = key.rsplit(['/', '\\', '#']).next().unwrap_or(key).trim();
            name.rsplit_once('.').map_or(name, |(stem, _)| stem).to_lowercase()
        };
        let wanted = stem(key);
        let alike = |index: u64| {
            let other = self.key(index).filter(|other| stem(other) == wanted)?;
            let shared = other
                .bytes()
                .rev()
                .zip(key.bytes().rev())
                .take_while(|(a, b)| a.eq_ignore_ascii_case(b));
            Some((shared.count(), std::cmp::Reverse(index)))
        };
        let is_an_archive = |key: String| format_of(&key) == Some(Format::Zip);
        let has_names = matches!(self.format(), Format::Files | Format::Zip);
        let looked_at = if has_names { self.len().min(LOOKED_AT) } else { 0 };
        match (0..looked_at).filter_map(alike).max() {
            Some((_, index)) => {
                format!("keys are paths below it, and the nearest is {}", quoted(index.0))
            }
            None if self.format() == Format::Files && self.key(0).is_some_and(is_an_archive) => {
                format!(
                    "to read the members of its archives, give {}",
                    option("format").choice("zip")
                )
            }
            None if self.format() == Format::Zip => format!(
                "its keys are members of its archives, like {}; for a file that lies beside those, fetch it, or open the folder with {}",
                quoted(0),
                option("format").choice("files")
            ),
            None => format!("\"tailcut ls\" shows its keys, which are like {}", quoted(0)),
        }
    }
}
