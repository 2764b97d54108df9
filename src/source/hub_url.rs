//! Where on the Hugging Face Hub a folder or a file is.

use percent_encoding::percent_decode_str;

use super::{local::split_query, rules};
use crate::{Error, Result};

const FORMS: &str =
    "write hf://datasets/OWNER/NAME[@REVISION]/PATH, or hf://OWNER/NAME for a model";

#[derive(Clone, PartialEq, Eq)]
pub(super) struct HubUrl {
    /// `models`, `datasets` or `spaces`.
    pub kind: &'static str,
    /// `OWNER/NAME`.
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    /// Empty, or ending in `/`.
    pub prefix: String,
}

impl HubUrl {
    /// `rest` follows the scheme. Only the revision is percent-decoded, since it may hold `/`.
    pub(super) fn parse(rest: &str) -> Result<Self> {
        let (rest, query) = split_query(rest);
        // The text is not quoted, as a token may have been typed anywhere in it.
        let wrong = |cause: &str| {
            Error::invalid(format_args!("an hf:// URL is not a valid location: {cause}"))
        };
        if query.is_some() || rest.split('/').next().is_some_and(|first| first.contains([':', '@']))
        {
            return Err(wrong(&format!("{FORMS}, and give a token in HF_TOKEN")));
        }
        let of_kind = |kind| Some((kind, rest.strip_prefix(kind)?.strip_prefix('/')?));
        let (kind, rest) = ["datasets", "models", "spaces", "buckets"]
            .into_iter()
            .find_map(of_kind)
            .unwrap_or(("models", rest));
        let (owner, rest) = rest.split_once('/').unwrap_or((rest, ""));
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let is_plain = |word: &str| {
            (1..=96).contains(&word.len())
                && !word.starts_with('.')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        if kind == "buckets" || !is_plain(owner) || !is_plain(name) {
            return Err(wrong(&format!("it names no repository; {FORMS}")));
        }
        let (revision, path) = rest.strip_prefix('@').map_or(("main", rest), split_revision);
        let revision = match percent_decode_str(revision).decode_utf8().unwrap_or_default() {
            revision if revision == "~parquet" => "refs/convert/parquet".to_owned(),
            revision => revision.into_owned(),
        };
        if rules::flaw(&revision).is_some() || revision.contains(|c| c <= ' ' || c == '?') {
            return Err(wrong(&format!("its revision is no branch, tag or commit; {FORMS}")));
        }
        let path = path.strip_prefix('/').unwrap_or(path).trim_end_matches('/');
        if let Some(flaw) = rules::flaw(path).filter(|_| !path.is_empty()) {
            return Err(wrong(&format!("its path is not a plain one: {flaw}")));
        }
        let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };
        Ok(Self { kind, repository: format!("{owner}/{name}"), revision, prefix })
    }

    /// What stands before a repository's name in its URLs.
    pub(super) fn section(&self) -> String {
        if self.kind == "models" { String::new() } else { format!("{}/", self.kind) }
    }

    /// A URL that parses back to this.
    pub(super) fn text(&self) -> String {
        let revision = match self.revision.as_str() {
            "main" => String::new(),
            other => format!("@{}", other.replace('%', "%25").replace('/', "%2F")),
        };
        let text = format!("hf://{}{}{revision}/{}", self.section(), self.repository, self.prefix);
        text.trim_end_matches('/').to_owned()
    }

    /// The parent, and the last name. `None` for a whole repository.
    pub(super) fn split_last(&self) -> Option<(Self, &str)> {
        let path = self.prefix.strip_suffix('/')?;
        let (parent, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
        Some((Self { prefix: parent.to_owned(), ..self.clone() }, name))
    }

    /// The key that `other` names, if it lies below this.
    pub(super) fn key_in(&self, other: Self) -> Option<String> {
        let key = other.prefix.strip_prefix(&self.prefix)?.strip_suffix('/')?.to_owned();
        (Self { prefix: self.prefix.clone(), ..other } == *self).then_some(key)
    }
}

/// The Hub's own references, such as `refs/pr/3`, are written with their slashes.
fn split_revision(text: &str) -> (&str, &str) {
    let is_special = text.starts_with("refs/convert/") || text.starts_with("refs/pr/");
    let end = text.match_indices('/').nth(if is_special { 2 } else { 0 });
    text.split_at(end.map_or(text.len(), |(at, _)| at))
}
