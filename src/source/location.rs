//! Where a dataset or a store is: a path or a URL.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use url::Url;

#[cfg(feature = "cloud")]
use super::cloud::{Bucket, Hub, Web};
use super::{
    Settings, Sink, Source,
    address::{BucketUrl, Cloud},
    hub_url::HubUrl,
    links::{Link, Links, LinksBuilder},
    local::{file_url, is_url, local_path, shown, split_query, split_scheme, wrong},
    posix::Posix,
    rules,
};
use crate::{Error, Result, message::query};

const FORMS: &str =
    "give a path or a file://, s3://, gs://, az://, abfss://, hf://, http:// or https:// URL";

/// A folder, prefix or object. It may hold credentials, which it never shows.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[debug("Location({text:?})")]
#[display("{text}")]
pub struct Location {
    text: String,
    place: Place,
}

#[derive(Clone)]
enum Place {
    /// `written` is the path before links were resolved, as a key list may spell it.
    Path {
        written: PathBuf,
    },
    /// A prefix or an object in an object store.
    Bucket(BucketUrl),
    Hub(HubUrl),
    /// With its user, password and query.
    Web(Url, Box<Links>),
}

impl Location {
    /// Reads a path or a `file://`, `s3://`, `gs://`, `az://`, `hf://` or `http(s)://` URL.
    pub fn parse(text: &str) -> Result<Self> {
        if text.is_empty() {
            return Err(Error::invalid(format_args!("the location is empty; {FORMS}")));
        }
        let Some((scheme, rest)) = split_scheme(text).filter(|(scheme, _)| scheme != "file") else {
            return Self::path(&local_path(text)?);
        };
        let location = match scheme.as_str() {
            "hf" => Self::hub(HubUrl::parse(rest)?),
            // The URL standard would take the first folder of `http:///a/b` for the host.
            "http" | "https" if rest.starts_with('/') => {
                return Err(wrong(text, format_args!("it has no host; {FORMS}")));
            }
            "http" | "https" => Self::web(
                Url::parse(text).map_err(|cause| wrong(text, format_args!("{cause}; {FORMS}")))?,
            ),
            _ => match Cloud::of(&scheme) {
                Some(cloud) => Self::bucket(BucketUrl::parse(cloud, text, rest)?),
                None => return Err(wrong(text, format_args!("{scheme}:// is unknown; {FORMS}"))),
            },
        };
        if cfg!(feature = "cloud") { Ok(location) } else { Err(location.needs_cloud()) }
    }

    fn path(path: &Path) -> Result<Self> {
        let written: PathBuf = std::path::absolute(path)
            .map_err(|cause| Error::io(format_args!("cannot resolve {}", path.display()), &cause))?
            .components()
            .collect();
        // A link to a file keeps its own name, because the name's ending tells the format. A folder
        // that is yet to be made has the name that it will have then.
        let real = written.ancestors().skip(usize::from(!written.is_dir())).find_map(|above| {
            let mut real = above.canonicalize().ok()?;
            real.extend(written.strip_prefix(above).ok()?);
            Some(real)
        });
        let real = real.unwrap_or_else(|| written.clone());
        let text = real.to_str().or(written.to_str()).ok_or_else(|| {
            Error::invalid(format_args!("{} is not UTF-8; rename it", written.display()))
        })?;
        Ok(Self { text: text.to_owned(), place: Place::Path { written } })
    }

    fn bucket(address: BucketUrl) -> Self {
        Self { text: address.text(), place: Place::Bucket(address) }
    }

    fn hub(address: HubUrl) -> Self {
        Self { text: address.text(), place: Place::Hub(address) }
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
            Place::Bucket(address) => {
                address.split_last().map(|(parent, name)| (Self::bucket(parent), name.to_owned()))
            }
            Place::Hub(address) => {
                address.split_last().map(|(parent, name)| (Self::hub(parent), name.to_owned()))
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
            (Place::Bucket(at), Some((scheme, rest))) => Some(at.key_in(&scheme, rest)?.to_owned()),
            (Place::Hub(at), Some((scheme, rest))) if scheme == "hf" => {
                at.key_in(HubUrl::parse(rest).ok()?)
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
            Place::Web(url, links) => Ok(Arc::new(Web::open(&self.text, url, links, settings)?)),
            #[cfg(feature = "cloud")]
            Place::Hub(address) => Ok(Arc::new(Hub::open(address.clone(), settings)?)),
            _ => Ok(self.open_for_writing(settings)?),
        }
    }

    /// Makes the sink that writes below this location, which need not exist yet.
    pub(crate) fn open_for_writing(&self, settings: &Settings) -> Result<Arc<dyn Sink>> {
        match &self.place {
            Place::Path { .. } => Ok(Arc::new(Posix::new(&self.text, settings.threads))),
            #[cfg(feature = "cloud")]
            Place::Bucket(address) => Ok(Arc::new(Bucket::open(address.clone(), settings)?)),
            #[cfg(feature = "cloud")]
            Place::Web(..) | Place::Hub(_) => Err(Error::invalid(format_args!(
                "{self} is on {}, which can only be read; give a path or an s3://, gs:// or az:// URL",
                if super::is_on_the_hub(&self.text) { "the Hub" } else { "a web server" }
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

fn is_absolute(line: &str) -> bool {
    line.starts_with('/') || is_url(line)
}

/// Parses what the user named. This may wait for a file system.
pub(crate) fn locate(text: &std::ffi::OsStr) -> Result<Location> {
    Location::parse(text.to_str().ok_or_else(|| {
        Error::invalid(format_args!(
            "the path {} is not UTF-8; rename it or link to it",
            text.display()
        ))
    })?)
}
