//! Where a dataset or a store is: a path or a URL.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use url::Url;

use super::{
    Settings, Sink, Source,
    address::{Address, Cloud},
    links::{Link, Links, LinksBuilder},
    local::{file_url, is_url, plain_path, shown, split_scheme, wrong},
    posix::Posix,
    rules,
};
use crate::{Error, Result, message::query};

const FORMS: &str = "give a path or a file://, s3://, gs://, az://, http:// or https:// URL";

/// A folder, prefix or object. It may hold credentials, which it never shows.
#[derive(Clone)]
pub struct Location {
    text: String,
    place: Place,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "cloud"), allow(dead_code))]
pub(super) enum Place {
    /// `written` is the path before links were resolved, as a key list may spell it.
    Path { written: PathBuf },
    /// `prefix` has no `/` at either end. `sas` is Azure's token.
    Bucket { cloud: Cloud, bucket: String, prefix: String, sas: Option<String> },
    /// With its user, password and query.
    Web(Url, Box<Links>),
}

impl Location {
    /// Reads a path or a `file://`, `s3://`, `gs://`, `az://` or `http(s)://` URL.
    pub fn parse(text: &str) -> Result<Self> {
        let Some((scheme, rest)) = split_scheme(text) else {
            return Self::bare_path(text);
        };
        let location = match scheme.as_str() {
            "file" => return Self::path(&file_url(text)?),
            "s3" => Self::bucket_url(Cloud::S3, text, rest)?,
            "gs" => Self::bucket_url(Cloud::Google, text, rest)?,
            "az" => Self::bucket_url(Cloud::Azure, text, rest)?,
            // The URL standard would take the first folder of `http:///a/b` for the host.
            "http" | "https" if rest.starts_with('/') => {
                return Err(wrong(text, format_args!("it has no host; {FORMS}")));
            }
            "http" | "https" => Self::web(
                Url::parse(text).map_err(|cause| wrong(text, format_args!("{cause}; {FORMS}")))?,
            ),
            _ => return Err(wrong(text, format_args!("{scheme}:// is unknown; {FORMS}"))),
        };
        if cfg!(feature = "cloud") { Ok(location) } else { Err(location.needs_cloud()) }
    }

    fn bare_path(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::invalid(format_args!("the location is empty; {FORMS}")));
        }
        Self::path(&plain_path(Path::new(text))?)
    }

    fn path(path: &Path) -> Result<Self> {
        let written: PathBuf = std::path::absolute(path)
            .map_err(|cause| Error::io(format_args!("cannot resolve {}", path.display()), &cause))?
            .components()
            .collect();
        // A link to a file keeps its own name, because the name's ending tells the format.
        let real = match (written.parent(), written.file_name()) {
            (Some(parent), Some(name)) if !written.is_dir() => {
                parent.canonicalize().map(|parent| parent.join(name))
            }
            _ => written.canonicalize(),
        };
        // A folder that is yet to be made has the name that it will have then.
        let once_made =
            |above: &Path| Some(above.canonicalize().ok()?.join(written.strip_prefix(above).ok()?));
        let real = real.ok().or_else(|| written.ancestors().skip(1).find_map(once_made));
        let real = real.unwrap_or_else(|| written.clone());
        let text = real.to_str().or(written.to_str()).ok_or_else(|| {
            Error::invalid(format_args!("{} is not UTF-8; rename it", written.display()))
        })?;
        Ok(Self { text: text.to_owned(), place: Place::Path { written } })
    }

    /// As in the stores' own tools, the path is taken as it is written, without percent-decoding.
    fn bucket_url(cloud: Cloud, text: &str, rest: &str) -> Result<Self> {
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
            let scheme = cloud.scheme();
            let cause = format_args!("it names no valid bucket; write {scheme}://BUCKET/PREFIX");
            return Err(wrong(text, cause));
        }
        let prefix = prefix.trim_end_matches('/');
        if let Some(flaw) = rules::flaw(prefix).filter(|_| !prefix.is_empty()) {
            return Err(wrong(text, format_args!("its prefix is not a plain path: {flaw}")));
        }
        Ok(Self::bucket(cloud, bucket, prefix, query.map(str::to_owned)))
    }

    fn bucket(cloud: Cloud, bucket: &str, prefix: &str, sas: Option<String>) -> Self {
        let text = format!("{}://{bucket}/{prefix}", cloud.scheme());
        Self {
            text: text.trim_end_matches('/').to_owned(),
            place: Place::Bucket { cloud, bucket: bucket.into(), prefix: prefix.into(), sas },
        }
    }

    fn web(mut url: Url) -> Self {
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(&path);
        url.set_fragment(None);
        let text = format!("{}{path}", url.origin().ascii_serialization());
        let text = query::public(&text, url.query().unwrap_or_default(), "", false);
        Self { text, place: Place::Web(url, Box::default()) }
    }

    /// The location without credentials, signature or final `/`. It parses back to the same place.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The same without what a web URL's query names.
    pub(crate) fn without_query(&self) -> &str {
        let web = matches!(self.place, Place::Web(..));
        self.text.split_once('?').filter(|_| web).map_or(&self.text, |(path, _)| path)
    }

    /// Whether this is the folder that a manifest calls `root`, which older ones did without a query.
    pub(crate) fn is_folder_of(&self, root: &Self) -> bool {
        self.text == root.text || self.without_query() == root.text
    }

    /// How the objects below it that were named by URLs are asked for.
    pub(crate) fn links(&self) -> Links {
        match &self.place {
            Place::Web(_, links) => Links::clone(links),
            _ => Links::default(),
        }
    }

    pub(crate) fn with_links(mut self, links: Links) -> Self {
        if let Place::Web(_, own) = &mut self.place {
            **own = links;
        }
        self
    }

    /// The absolute path, if this is on a file system.
    pub fn as_path(&self) -> Option<&Path> {
        matches!(self.place, Place::Path { .. }).then(|| Path::new(&self.text))
    }

    /// The parent, with the same credentials, and this location's key in it. `None` at a top.
    pub fn split_last(&self) -> Option<(Self, String)> {
        match &self.place {
            Place::Path { .. } => {
                let path = Path::new(&self.text);
                let (parent, name) = (path.parent()?, path.file_name()?.to_str()?);
                let place = Place::Path { written: parent.to_owned() };
                Some((Self { text: parent.to_str()?.to_owned(), place }, name.to_owned()))
            }
            Place::Bucket { cloud, bucket, prefix, sas } => {
                let (parent, name) = prefix.rsplit_once('/').unwrap_or(("", prefix));
                (!name.is_empty())
                    .then(|| (Self::bucket(*cloud, bucket, parent, sas.clone()), name.to_owned()))
            }
            Place::Web(url, _) => {
                let (path, _) = url.path().rsplit_once('/').filter(|(_, n)| !n.is_empty())?;
                let (mut parent, mut file) = (url.clone(), url.clone());
                parent.set_path(path);
                file.set_query(None);
                let mut links = LinksBuilder::new(&parent);
                let key = links.add(&Link::of_url(&parent, &file)?).ok()?;
                let links = links.finish().ok()?;
                Some((Self::web(parent).with_links(links), key))
            }
        }
    }

    /// The keys that the entries of a key list name, and this location as it must be to read them.
    pub(crate) fn resolve(self, mut lines: Vec<String>) -> Result<(Self, Vec<String>)> {
        let Place::Web(root, _) = &self.place else {
            lines.iter_mut().try_for_each(|line| self.key_of(line).map(|key| *line = key))?;
            return Ok((self, lines));
        };
        let mut links = LinksBuilder::new(root);
        for line in &mut lines {
            *line = links.add(&self.link(root, line)?)?;
        }
        let links = links.finish()?;
        Ok((self.with_links(links), lines))
    }

    /// The key that one entry of a key list names. The entry is a key, with or without `./`, or an
    /// absolute path or full URL below this location.
    pub fn key_of(&self, line: &str) -> Result<String> {
        if let Place::Web(root, _) = &self.place {
            return Ok(self.link(root, line)?.key(root));
        }
        let key = match is_absolute(line) {
            true => self.below(line).ok_or_else(|| self.not_above(line))?,
            false => line.trim_start_matches("./").to_owned(),
        };
        if let (path, Some(query)) = split_query(&key)
            && query::is_presigned(query)
        {
            return Err(Error::invalid(format_args!(
                "\"{path}\" has a signature, which {self} does not take; open the folder's \
                 https:// URL, or leave the signature out"
            )));
        }
        self.check_key(&key).map(|()| key)
    }

    /// On a web server, an entry with a query is a URL even if it is relative.
    fn link(&self, root: &Url, line: &str) -> Result<Link> {
        let relative = line.trim_start_matches("./");
        let of_url = |url: &str| Link::of_url(root, &Url::parse(url).ok()?);
        let link = match split_query(relative) {
            _ if is_absolute(line) => of_url(line),
            (_, Some(_)) => of_url(&format!("{}/{relative}", self.without_query())),
            (name, None) => Some(Link::of_name(root, name)),
        };
        let link = link.ok_or_else(|| self.not_above(line))?;
        self.check_key(&link.name).map(|()| link)
    }

    fn not_above(&self, line: &str) -> Error {
        Error::invalid(format_args!(
            "{} is not below {self}; remove it from the key list or open its folder",
            shown(line)
        ))
    }

    fn check_key(&self, key: &str) -> Result<()> {
        let Some(flaw) = rules::flaw(key) else { return Ok(()) };
        Err(Error::invalid(format_args!(
            "\"{key}\" is not a key of {self}: {flaw}; give a plain path below it"
        )))
    }

    fn below(&self, line: &str) -> Option<String> {
        match (&self.place, split_scheme(line)) {
            (Place::Path { written }, None) => self.below_path(written, Path::new(line)),
            (Place::Path { written }, Some((scheme, _))) if scheme == "file" => {
                self.below_path(written, &file_url(line).ok()?)
            }
            (Place::Bucket { cloud, .. }, Some((scheme, rest))) if scheme == cloud.scheme() => {
                let rest = if *cloud == Cloud::Azure { split_query(rest).0 } else { rest };
                let root = self.text.split_once("://")?.1;
                Some(rest.strip_prefix(root)?.strip_prefix('/')?.to_owned())
            }
            _ => None,
        }
    }

    fn below_path(&self, written: &Path, path: &Path) -> Option<String> {
        let root = Path::new(&self.text);
        // Asking the file system comes last: a list may have millions of lines.
        let base =
            [root, written].into_iter().find(|base| path.starts_with(base)).or_else(|| {
                path.ancestors()
                    .skip(1)
                    .find(|base| base.canonicalize().is_ok_and(|real| real == root))
            })?;
        Some(path.strip_prefix(base).ok()?.to_str()?.to_owned())
    }

    /// Makes the source that reads below this location. It does not touch the network.
    pub fn open(&self, settings: &Settings) -> Result<Arc<dyn Source>> {
        match &self.place {
            #[cfg(feature = "cloud")]
            Place::Web(url, links) => {
                Ok(Arc::new(super::cloud::Web::open(&self.text, url, links, settings)?))
            }
            _ => Ok(self.open_for_writing(settings)?),
        }
    }

    /// Makes the sink that writes below this location, which need not exist yet.
    pub(crate) fn open_for_writing(&self, settings: &Settings) -> Result<Arc<dyn Sink>> {
        match &self.place {
            Place::Path { .. } => Ok(Arc::new(Posix::new(&self.text, settings.threads))),
            #[cfg(feature = "cloud")]
            Place::Bucket { cloud, bucket, prefix, sas } => {
                let address = Address {
                    cloud: *cloud,
                    url: self.text.clone(),
                    bucket: bucket.clone(),
                    prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}/") },
                };
                Ok(Arc::new(super::cloud::Bucket::open(address, sas.as_deref(), settings)?))
            }
            #[cfg(feature = "cloud")]
            Place::Web(..) => Err(Error::invalid(format_args!(
                "{self} is on a web server, which can only be read; give a path or an s3://, gs:// \
                 or az:// URL"
            ))),
            #[cfg(not(feature = "cloud"))]
            _ => Err(self.needs_cloud()),
        }
    }

    fn needs_cloud(&self) -> Error {
        Error::invalid(format_args!(
            "{self} needs tailcut's \"cloud\" feature; build tailcut with that cargo feature"
        ))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Location").field(&self.text).finish()
    }
}

fn is_absolute(line: &str) -> bool {
    line.starts_with('/') || is_url(line)
}

/// `?` may be part of a bucket's key, so only `?name=value` counts as a query.
fn split_query(text: &str) -> (&str, Option<&str>) {
    match text.split_once('?') {
        Some((path, query)) if query.contains('=') => (path, Some(query)),
        _ => (text, None),
    }
}
