//! The built-in sources: one suite that each must pass, and what is particular to each.

mod support;

#[path = "sources/conformance.rs"]
mod conformance;
#[cfg(feature = "cloud")]
#[path = "sources/credentials.rs"]
mod credentials;
#[cfg(feature = "cloud")]
#[path = "sources/endpoints.rs"]
mod endpoints;
#[cfg(feature = "cloud")]
#[path = "sources/faults.rs"]
mod faults;
#[path = "sources/folders.rs"]
mod folders;
#[cfg(feature = "cloud")]
#[path = "sources/identities.rs"]
mod identities;
#[cfg(feature = "cloud")]
#[path = "sources/listings.rs"]
mod listings;
#[path = "sources/locations.rs"]
mod locations;
#[cfg(feature = "cloud")]
#[path = "sources/write_faults.rs"]
mod write_faults;
#[path = "sources/write_folders.rs"]
mod write_folders;
#[path = "sources/writes.rs"]
mod writes;
#[path = "sources/writing.rs"]
mod writing;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use futures::TryStreamExt;
use tailcut::{
    Object, Request, Result, Source,
    internal::{Location, Settings},
};

fn try_open(url: &str, options: BTreeMap<String, String>) -> Result<Arc<dyn Source>> {
    Location::parse(url)?.open(&Settings { options, ..Settings::default() })
}

fn open(url: &str, options: BTreeMap<String, String>) -> Arc<dyn Source> {
    try_open(url, options).unwrap()
}

/// Sorted by key.
async fn list(source: &dyn Source) -> Result<Vec<Object>> {
    let mut objects: Vec<_> = source.list().try_collect().await?;
    objects.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(objects)
}

/// The keys that would become samples, sorted.
async fn samples(source: &dyn Source) -> Vec<String> {
    let keys = list(source).await.unwrap().into_iter().map(|object| object.key);
    keys.filter(|key| !key.ends_with('/')).collect()
}

fn part(key: &str, range: Range<u64>) -> Request {
    let mut request = Request::new(key);
    request.range = Some(range);
    request
}

fn in_version(key: &str, version: &str) -> Request {
    let mut request = Request::new(key);
    request.version = Some(version.to_owned());
    request
}

/// Asserts that a result is an error of this kind whose message holds each of these words.
macro_rules! assert_fails {
    ($result:expr, $kind:ident $(, $words:expr)*) => {{
        let error = $result.map(drop).expect_err("it should have failed");
        assert_eq!(error.kind(), tailcut::ErrorKind::$kind, "{error}");
        $(assert!(error.to_string().contains($words), "{:?} is not in: {error}", $words);)*
        error.to_string()
    }};
}
use assert_fails;
