//! How a web server is asked for the objects that were named by URLs.
//!
//! Such an object's key is its decoded path, with the part of its query that names it. The request
//! has the path and the query as they were written.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::rules;
use crate::{
    Error, Result,
    format::{
        short,
        stored::{
            manifest::{About, Entry, Manifest},
            manifest_builder::ManifestBuilder,
        },
    },
    message::query,
};

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Tables from a key to its path and query, for the keys that [`plain_path`] would get wrong.
#[derive(Clone, Default)]
pub(crate) struct Links {
    /// Without signatures. A manifest keeps these.
    pub spelled: Option<Manifest>,
    /// With them. These are only ever in memory.
    pub signed: Option<Manifest>,
}

impl Links {
    pub(super) fn target(&self, key: &str) -> Option<&str> {
        let mut tables = self.signed.iter().chain(&self.spelled);
        tables.find_map(|table| Some(table.entry(table.find_object(key)?)?.version))
    }
}

/// Where the object with this name is.
pub(super) fn plain_path(root: &Url, name: &str) -> String {
    format!("{}/{}", root.path().trim_end_matches('/'), utf8_percent_encode(name, ESCAPED))
}

/// An object's address.
pub(super) struct Link {
    /// Its path below the root, decoded unless that would make it no key.
    pub name: String,
    /// The same as it is sent.
    below: String,
    path: String,
    query: String,
}

impl Link {
    pub(super) fn of_name(root: &Url, name: &str) -> Self {
        let (below, path) =
            (utf8_percent_encode(name, ESCAPED).to_string(), plain_path(root, name));
        Self { name: name.to_owned(), below, path, query: String::new() }
    }

    /// `None` if `url` is not below `root`.
    pub(super) fn of_url(root: &Url, url: &Url) -> Option<Self> {
        let mut below = url.path().strip_prefix('/').filter(|_| url.origin() == root.origin())?;
        for folder in root.path().trim_end_matches('/').split('/').skip(1) {
            let (first, rest) = below.split_once('/')?;
            below = percent_decode_str(first).eq(percent_decode_str(folder)).then_some(rest)?;
        }
        // With no query, a URL that ends in `/` is a folder's, and stays refused.
        let escaped = (url.query().is_some() || !url.path().ends_with('/'))
            .then(|| if below.is_empty() { "%2F".to_owned() } else { below.replace('/', "%2F") });
        let decoded = percent_decode_str(below).decode_utf8().ok().map(String::from);
        let mut names = [decoded, Some(below.to_owned()), escaped].into_iter().flatten();
        Some(Self {
            name: names
                .find(|name| rules::flaw(name).is_none())
                .unwrap_or_else(|| below.to_owned()),
            below: below.to_owned(),
            path: url.path().to_owned(),
            query: url.query().unwrap_or_default().to_owned(),
        })
    }

    pub(super) fn key(&self, root: &Url) -> String {
        query::public(&self.name, &self.query, root.query().unwrap_or_default(), false)
    }
}

/// Gives each object of a list a key of its own.
pub(super) struct LinksBuilder<'a> {
    root: &'a Url,
    /// The digest of each key so far, and of the address that has it.
    taken: HashMap<u64, u64>,
    spelled: Option<ManifestBuilder>,
    signed: Option<ManifestBuilder>,
}

impl<'a> LinksBuilder<'a> {
    pub(super) fn new(root: &'a Url) -> Self {
        Self { root, taken: HashMap::new(), spelled: None, signed: None }
    }

    /// Returns the key. Where another address has the usual one, as `a+b` may have that of `a%2Bb`,
    /// it is the path as written, then that with digests of its tokens, and last that with a digest
    /// of the address.
    pub(super) fn add(&mut self, link: &Link) -> Result<String> {
        let digest = |text: &str| short(&blake3::hash(text.as_bytes()));
        let shared = self.root.query().unwrap_or_default();
        let address = digest(&query::public(&link.below, &link.query, shared, true));
        let written = if rules::flaw(&link.below).is_none() { &link.below } else { &link.name };
        let ways = [
            (&link.name, false, false),
            (written, false, false),
            (written, true, false),
            (written, true, true),
        ];
        for (path, tokens, numbered) in ways {
            let mut key = query::public(path, &link.query, shared, tokens);
            if numbered {
                key += &format!("{}url={address:016x}", if key.contains('?') { '&' } else { '?' });
            }
            match self.taken.get(&digest(&key)) {
                Some(&holder) if holder == address => return Ok(key),
                Some(_) => continue,
                None => self.taken.insert(digest(&key), address),
            };
            let spelled = query::public(&link.path, &link.query, "", tokens);
            let written = match link.query.as_str() {
                "" => link.path.clone(),
                query => format!("{}?{query}", link.path),
            };
            for (table, target, otherwise) in [
                (&mut self.signed, &written, &spelled),
                (&mut self.spelled, &spelled, &plain_path(self.root, &key)),
            ] {
                if target != otherwise {
                    table.get_or_insert_default().push(Entry {
                        key: &key,
                        size: None,
                        version: target,
                    })?;
                }
            }
            return Ok(key);
        }
        Err(Error::invalid(format_args!(
            "two URLs of the key list would both have the key \"{}\"; leave one out",
            query::public(&link.below, &link.query, shared, true)
        )))
    }

    pub(super) fn finish(self) -> Result<Links> {
        let table = |rows: Option<ManifestBuilder>| {
            rows.map(|rows| rows.finish(About::default())).transpose()
        };
        Ok(Links { spelled: table(self.spelled)?, signed: table(self.signed)? })
    }
}
