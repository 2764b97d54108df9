//! Where in which cloud a prefix is.

use super::{
    local::{split_query, wrong},
    rules,
};
use crate::Result;

/// The domains of Azure's storage accounts. A URL may come from a manifest, and must not lead a
/// token to any other.
const AZURE_DOMAINS: [&str; 4] =
    ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net", "fabric.microsoft.com"];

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

impl Cloud {
    /// With the schemes of Hadoop, Spark and fsspec.
    pub(super) fn of(scheme: &str) -> Option<Self> {
        match scheme {
            "s3" | "s3a" | "s3n" => Some(Self::S3),
            "gs" | "gcs" => Some(Self::Google),
            "az" | "abfs" | "abfss" | "wasb" | "wasbs" => Some(Self::Azure),
            _ => None,
        }
    }
}

/// A storage account that a URL names.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct AzureAccount {
    pub name: String,
    pub domain: &'static str,
}

impl AzureAccount {
    fn of_host(host: &str) -> Option<Self> {
        let host = host.to_ascii_lowercase();
        let (name, rest) = host.split_once('.')?;
        let rest = rest.strip_prefix("dfs.").or(rest.strip_prefix("blob."))?;
        let domain = AZURE_DOMAINS.into_iter().find(|domain| *domain == rest)?;
        let is_plain =
            (1..64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric());
        is_plain.then(|| Self { name: name.to_owned(), domain })
    }
}

#[derive(Clone)]
pub(super) struct BucketUrl {
    pub cloud: Cloud,
    /// With the cloud's own scheme, and no account.
    pub url: String,
    pub bucket: String,
    /// Empty, or ending in `/`.
    pub prefix: String,
    pub account: Option<AzureAccount>,
    /// Azure's token.
    pub sas: Option<String>,
}

impl BucketUrl {
    /// As in the stores' own tools, the path is taken as it is written, without percent-decoding.
    pub(super) fn parse(cloud: Cloud, text: &str, rest: &str) -> Result<Self> {
        let (rest, query) = split_query(rest);
        let (authority, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let (bucket, account) = split_account(cloud, authority);
        if bucket.contains([':', '@']) || (query.is_some() && cloud != Cloud::Azure) {
            let cause = match cloud {
                Cloud::Azure => {
                    "write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PREFIX or az://CONTAINER/PREFIX; keys and other endpoints belong in the store's variables"
                }
                _ => "credentials and endpoints belong in the store's variables, not in the URL",
            };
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
        let (url, sas) = (String::new(), query.map(str::to_owned));
        Ok(Self { cloud, url, bucket: bucket.into(), prefix: String::new(), account, sas }
            .at(prefix))
    }

    /// `prefix` has no `/` at either end.
    fn at(self, prefix: &str) -> Self {
        let url = format!("{}://{}/{prefix}", self.cloud, self.bucket).trim_end_matches('/').into();
        let prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}/") };
        Self { url, prefix, ..self }
    }

    /// A URL that parses back to this, but for the token.
    pub(super) fn text(&self) -> String {
        let Some(AzureAccount { name, domain }) = &self.account else { return self.url.clone() };
        let text = format!("abfss://{}@{name}.dfs.{domain}/{}", self.bucket, self.prefix);
        text.trim_end_matches('/').to_owned()
    }

    /// The parent, and the last name. `None` for a whole bucket.
    pub(super) fn split_last(&self) -> Option<(Self, &str)> {
        let prefix = self.prefix.strip_suffix('/')?;
        let (parent, name) = prefix.rsplit_once('/').unwrap_or(("", prefix));
        Some((self.clone().at(parent), name))
    }

    /// The key that a URL names, if it lies below this. `rest` follows its scheme.
    pub(super) fn key_in<'a>(&self, scheme: &str, rest: &'a str) -> Option<&'a str> {
        let rest = if self.cloud == Cloud::Azure { split_query(rest).0 } else { rest };
        let (authority, path) = rest.split_once('/')?;
        let (bucket, account) = split_account(self.cloud, authority);
        let is_here = Cloud::of(scheme) == Some(self.cloud)
            && bucket == self.bucket
            && (account.is_none() || account == self.account);
        path.strip_prefix(&self.prefix).filter(|_| is_here)
    }
}

fn split_account(cloud: Cloud, authority: &str) -> (&str, Option<AzureAccount>) {
    let named = authority.split_once('@').filter(|_| cloud == Cloud::Azure);
    match named.and_then(|(container, host)| Some((container, AzureAccount::of_host(host)?))) {
        Some((container, account)) => (container, Some(account)),
        None => (authority, None),
    }
}
