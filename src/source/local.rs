//! Tells a URL from a local path, for every argument.

use std::{
    fmt,
    path::{Component, Path, PathBuf},
};

use url::Url;

use crate::{
    Error, Result,
    message::{query, redaction::names_a_container},
};

pub(super) const SCHEMES: [&str; 14] = [
    "s3", "s3a", "s3n", "gs", "gcs", "az", "abfs", "abfss", "wasb", "wasbs", "hf", "http", "https",
    "file",
];

/// Whether `text` is written as a URL, of any scheme.
pub fn is_url(text: &str) -> bool {
    split_scheme(text).is_some()
}

/// `path`, for an argument that must be on this machine. A `file://` URL gives its path. As in
/// Python, `~` is the home folder even where no shell has replaced it, unless there is a folder of
/// that name.
pub fn local_path(path: impl AsRef<Path>) -> Result<PathBuf> {
    let (path, text) = (path.as_ref(), path.as_ref().to_string_lossy());
    match split_scheme(&text) {
        None => {
            check_is_no_url(path)?;
            let below_home = path.strip_prefix("~").ok().filter(|_| !Path::new("~").exists());
            let in_home = below_home.and_then(|rest| Some(std::env::home_dir()?.join(rest)));
            Ok(in_home.unwrap_or_else(|| path.to_owned()))
        }
        Some((scheme, _)) if scheme == "file" => file_url(&text),
        Some(_) => Err(Error::invalid(format_args!(
            "{} is a URL, where only a local path will do; name a file or folder on this machine, and download or upload it yourself",
            shown(&text)
        ))),
    }
}

/// Path types fold `s3://bucket` to `s3:/bucket`, and may then put the working folder before it.
fn check_is_no_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let refuse = |scheme: &str| {
        let url = text.find(&format!("{scheme}:")).map_or(&*text, |at| &text[at..]);
        Err(wrong(
            url,
            format_args!(
                "write {scheme}:// with two slashes, and give a URL as text, since a path type folds them into one; for a local folder of that name, make it and write ./{scheme}:"
            ),
        ))
    };
    let mut way = PathBuf::new();
    for (nth, part) in path.components().enumerate() {
        way.push(part);
        let Component::Normal(name) = part else { continue };
        let name = name.to_string_lossy();
        let last = name.strip_suffix(':').and_then(|name| name.rsplit(':').next());
        if let Some(scheme) = last.filter(|it| is_scheme(it) && (nth == 0 || !way.exists())) {
            return refuse(scheme);
        }
    }
    match text.split_once(':') {
        Some((scheme, _)) if SCHEMES.contains(&scheme) && !path.exists() => refuse(scheme),
        _ => Ok(()),
    }
}

fn is_scheme(name: &str) -> bool {
    name.len() > 1
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

/// The scheme, in lower case, and what follows its slashes. It may be one of a chain, as in
/// `cache::s3://`.
pub(super) fn split_scheme(text: &str) -> Option<(String, &str)> {
    let (scheme, rest) = text.split_once("://")?;
    let plain = scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-. :".contains(c));
    plain.then(|| (scheme.to_ascii_lowercase(), rest))
}

/// `?` may be part of a bucket's key, so only `?name=value` counts as a query.
pub(super) fn split_query(text: &str) -> (&str, Option<&str>) {
    match text.split_once('?') {
        Some((path, query)) if query.contains('=') => (path, Some(query)),
        _ => (text, None),
    }
}

pub(super) fn file_url(text: &str) -> Result<PathBuf> {
    // A file has no query or fragment, so these are part of its name.
    let escaped = text.replace('?', "%3F").replace('#', "%23");
    let path = Url::parse(&escaped).ok().and_then(|url| url.to_file_path().ok());
    path.filter(|_| !text.ends_with("://"))
        .ok_or_else(|| wrong(text, "write file:///absolute/path, with three slashes"))
}

pub(super) fn wrong(text: &str, cause: impl fmt::Display) -> Error {
    Error::invalid(format_args!("{} is not a valid location: {cause}", shown(text)))
}

/// A URL that may not parse, less whatever could be a credential.
pub(super) fn shown(text: &str) -> String {
    let has_scheme = |(scheme, _): &(&str, &str)| !scheme.contains(['/', '?']);
    let Some((scheme, rest)) = text.split_once(':').filter(has_scheme) else {
        return query::without_signature(text);
    };
    let slashes = &rest[..rest.len() - rest.trim_start_matches('/').len()];
    let is_a_login = scheme != "hf" && !names_a_container(&rest[slashes.len()..]);
    let start = rest.rfind('@').filter(|_| is_a_login).map_or(slashes.len(), |at| at + 1);
    let end = rest.find('?').unwrap_or(rest.len());
    format!("{scheme}:{slashes}{}", rest.get(start..end).unwrap_or("..."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_no_local_path_however_a_path_type_has_folded_it() {
        for url in [
            "s3://bucket/run",
            "S3:/bucket/run",
            "s3:bucket",
            "hf:/owner/name",
            "./gs:/bucket",
            "/no/such/folder/https:/me:secret@host/run",
            "cache::s3://bucket",
            "cache::s3:/bucket",
        ] {
            let error = local_path(url).unwrap_err().to_string();
            assert!(error.contains("URL") && !error.contains("secret"), "{error}");
        }
        for path in ["run", "12:30/run", "run:1/a", "/a/lr=3:/b", "-"] {
            assert_eq!(local_path(path).unwrap(), Path::new(path));
        }
        assert_eq!(local_path("file:///a/s3:/b").unwrap(), Path::new("/a/s3:/b"));
    }
}
