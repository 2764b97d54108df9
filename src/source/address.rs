//! Where in which cloud a prefix is.

use super::{
    local::{split_query, wrong},
    rules,
};
use crate::Result;

/// It is shown as the scheme of its URLs.
#[derive(Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub(super) enum Cloud {
    #[display("s3")]
    S3,
    #[display("gs")]
    Google,
    #[display("az")]
    Azure,
}

#[derive(Clone)]
pub(super) struct BucketUrl {
    pub cloud: Cloud,
    pub url: String,
    pub bucket: String,
    /// Empty, or ending in `/`.
    pub prefix: String,
    /// Azure's token.
    pub sas: Option<String>,
}

impl BucketUrl {
    /// As in the stores' own tools, the path is taken as it is written, without percent-decoding.
    pub(super) fn parse(cloud: Cloud, text: &str, rest: &str) -> Result<Self> {
        let (rest, query) = split_query(rest);
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.contains([':', '@']) || (query.is_some() && cloud != Cloud::Azure) {
            let cause = "credentials and endpoints belong in the store's variables, not in the URL";
            return Err(wrong(text, cause));
        }
        let plain = |c: char| c.is_ascii_alphanumeric() || "-._$".contains(c);
        if bucket.is_empty()
            || bucket.len() > 255
            || bucket.starts_with('.')
            || !bucket.chars().all(plain)
        {
            let cause = format_args!("it names no valid bucket; write {cloud}://BUCKET/PREFIX");
            return Err(wrong(text, cause));
        }
        let prefix = prefix.trim_end_matches('/');
        if let Some(flaw) = rules::flaw(prefix).filter(|_| !prefix.is_empty()) {
            return Err(wrong(text, format_args!("its prefix is not a plain path: {flaw}")));
        }
        Ok(Self::new(cloud, bucket, prefix, query))
    }

    /// `prefix` has no `/` at either end.
    fn new(cloud: Cloud, bucket: &str, prefix: &str, sas: Option<&str>) -> Self {
        let url = format!("{cloud}://{bucket}/{prefix}").trim_end_matches('/').into();
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Self { cloud, url, bucket: bucket.into(), prefix, sas: sas.map(str::to_owned) }
    }

    /// The parent, and the last name. `None` for a whole bucket.
    pub(super) fn split_last(&self) -> Option<(Self, &str)> {
        let prefix = self.prefix.strip_suffix('/')?;
        let (parent, name) = prefix.rsplit_once('/').unwrap_or(("", prefix));
        Some((Self::new(self.cloud, &self.bucket, parent, self.sas.as_deref()), name))
    }
}
