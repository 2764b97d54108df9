//! A mirror as the user names it: where it is, and how it is reached.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
};

use super::{Location, Settings, local::SCHEMES};
use crate::{Error, Result};

const SETTINGS: [&str; 4] = ["profile", "endpoint", "region", "env"];
const TRUSTED: &str = "trusted";
const STORES: [&str; 4] = ["AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST"];
/// These describe the machine and not an account, so a mirror with its own account keeps them.
const MACHINE: [&str; 4] = ["AWS_CONFIG_", "AWS_SHARED_", "AWS_CA_BUNDLE", "AWS_EC2_METADATA_"];
const ENDPOINTS: [&str; 5] = [
    "AWS_ENDPOINT",
    "AZURE_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "GOOGLE_BASE_URL",
    "STORAGE_EMULATOR_HOST",
];
/// A mirror at another endpoint keeps these, unless it has its own account.
const NO_CREDENTIALS: [&str; 5] = [
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_REQUEST_CHECKSUM",
    "AWS_VIRTUAL_HOSTED",
    "AZURE_STORAGE_ACCOUNT_NAME",
];

/// A copy of a dataset's folder, or of a checkpoint store, in another place.
///
/// It is written as a path or URL, which settings may follow after commas:
///
/// | setting | meaning |
/// |---|---|
/// | `profile=NAME` | take the credentials, region and endpoint from this AWS profile alone |
/// | `env=PREFIX` | take them from variables such as `PREFIX_AWS_ACCESS_KEY_ID` alone |
/// | `endpoint=URL`, `region=NAME` | the mirror's own; another endpoint than the primary's gets none of its credentials |
/// | `trusted` | see [`trusted`](Self::trusted) |
///
/// ```
/// let mirror = tailcut::Mirror::new("s3://site/train,profile=site,endpoint=https://s3.site.example");
/// assert!(mirror.to_string().starts_with("s3://site/train"));
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("Mirror({:?})", self.to_string())]
#[must_use]
pub struct Mirror {
    /// `None` for a path that is not UTF-8.
    location: Option<String>,
    settings: BTreeMap<&'static str, String>,
    options: BTreeMap<String, String>,
    pub(crate) trusted: bool,
}

impl Mirror {
    /// Names a mirror. The text is checked when the mirror is put to use.
    pub fn new(text: impl AsRef<str>) -> Self {
        let (mut text, mut settings, mut trusted) = (text.as_ref(), BTreeMap::new(), false);
        // Anything else after a comma is part of the name.
        while let Some((rest, last)) = text.rsplit_once(',') {
            let setting = last.split_once('=').and_then(|(name, value)| {
                Some((SETTINGS.into_iter().find(|known| *known == name)?, value))
            });
            match setting {
                Some((name, value)) => _ = settings.entry(name).or_insert_with(|| value.to_owned()),
                None if last == TRUSTED => trusted = true,
                None => break,
            }
            text = rest;
        }
        Self { location: Some(text.to_owned()), settings, options: BTreeMap::new(), trusted }
    }

    /// Vouches that whatever the mirror holds under a key, at the right size, is the primary's
    /// object. Without this, only what `tailcut mirror` has copied and recorded is read.
    pub fn trusted(mut self, trusted: bool) -> Self {
        self.trusted |= trusted;
        self
    }

    /// Sets one of the stores' usual variables, such as `AWS_ACCESS_KEY_ID`, for this mirror alone.
    pub fn store_option(mut self, variable: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(variable.into().to_ascii_uppercase(), value.into());
        self
    }

    /// The mirrors in a variable. A line break ends one, as does a space or comma before a URL.
    #[doc(hidden)]
    pub fn list(text: &str) -> Vec<Self> {
        let starts_a_url =
            |rest: &str| rest.split_once("://").is_some_and(|(it, _)| SCHEMES.contains(&it));
        let mut texts = Vec::new();
        for line in text.lines() {
            let mut start = 0;
            for (at, _) in line.match_indices([' ', ',']) {
                if starts_a_url(&line[at + 1..]) {
                    texts.push(line[start..at].trim_end_matches([' ', ',']));
                    start = at + 1;
                }
            }
            texts.push(&line[start..]);
        }
        texts.into_iter().filter(|text| !text.trim().is_empty()).map(Self::new).collect()
    }

    /// Its folder, if it names this file.
    pub(crate) fn around(&mut self, file: &str) {
        let folder =
            self.location.as_ref().and_then(|text| text.strip_suffix(file)?.strip_suffix('/'));
        if let Some(folder) = folder.map(str::to_owned) {
            self.location = Some(folder);
        }
    }

    /// This may ask the file system.
    pub(crate) fn location(&self) -> Result<Location> {
        let wrong = |cause: &dyn fmt::Display| {
            Error::invalid(format_args!("a mirror is not named rightly: {cause}"))
        };
        if let Some((name, _)) = self.settings.iter().find(|(_, value)| value.trim().is_empty()) {
            return Err(wrong(&format_args!("its {name} is empty; give one, or leave it out")));
        }
        let text = self.location.as_deref();
        let text = text.ok_or_else(|| wrong(&"its path is not UTF-8; rename it or link to it"))?;
        Location::parse(text).map_err(|error| wrong(&error))
    }

    /// The primary's settings with the mirror's own on top.
    pub(crate) fn settings(&self, primary: &Settings) -> Settings {
        let mut options: BTreeMap<String, String> =
            primary.options.iter().map(|(k, v)| (k.to_ascii_uppercase(), v.clone())).collect();
        let variables: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .chain(options.clone())
            .collect();
        let starts = |name: &str, any: &[&str]| any.iter().any(|start| name.starts_with(start));
        let get = |name: &str| self.settings.get(name).map(String::as_str);
        let mut own = BTreeMap::new();
        if let Some(prefix) = get("env") {
            let prefix = format!("{}_", prefix.trim_end_matches('_').to_ascii_uppercase());
            for (name, value) in &variables {
                let name = name.to_ascii_uppercase().strip_prefix(&prefix).map(str::to_owned);
                own.extend(name.map(|name| (name, value.clone())));
            }
        }
        for (setting, variable) in [
            ("profile", "AWS_PROFILE"),
            ("region", "AWS_REGION"),
            ("endpoint", "AWS_ENDPOINT_URL"),
            ("endpoint", "GOOGLE_BASE_URL"),
            ("endpoint", "AZURE_STORAGE_ENDPOINT"),
        ] {
            own.extend(get(setting).map(|value| (variable.to_owned(), value.to_owned())));
        }
        own.extend(self.options.clone());
        own.retain(|_, value| !value.is_empty());

        // Credentials, or an endpoint, that were meant for the primary must not reach the mirror.
        let own_account = get("profile").or(get("env")).is_some();
        let own_keys = own.contains_key("AWS_ACCESS_KEY_ID");
        let endpoints = |of: &BTreeMap<String, String>| {
            let named = of.iter().filter(|(name, _)| starts(name, &ENDPOINTS));
            named.map(|(_, url)| url.trim().trim_end_matches('/').to_owned()).collect::<Vec<_>>()
        };
        let (its, primarys) = (endpoints(&own), endpoints(&variables));
        let is_elsewhere = its.iter().any(|url| !primarys.contains(url));
        for name in variables.keys() {
            let is_the_accounts = starts(name, &STORES) && !starts(name, &MACHINE);
            if is_the_accounts && (own_account || is_elsewhere && !starts(name, &NO_CREDENTIALS))
                || own_keys && name == "AWS_SESSION_TOKEN"
                || !its.is_empty() && name.starts_with("AWS_ENDPOINT")
            {
                options.insert(name.clone(), String::new());
            }
        }
        // Nor may those that a cloud's client finds by itself, in a home folder or on the instance.
        for cloud in ["AWS_", "AZURE_", "GOOGLE_"].into_iter().filter(|_| is_elsewhere) {
            let is_a_credential = |name: &String| {
                name.starts_with(cloud)
                    && [&MACHINE[..], &ENDPOINTS, &NO_CREDENTIALS]
                        .iter()
                        .all(|any| !starts(name, any))
            };
            let is_signed =
                cloud == "AZURE_" && self.location.as_ref().is_some_and(|url| url.contains("sig="));
            if !own.keys().any(is_a_credential) && !is_signed {
                options.insert(format!("{cloud}SKIP_SIGNATURE"), "true".to_owned());
            }
        }
        if is_elsewhere {
            options.insert("AWS_EC2_METADATA_DISABLED".to_owned(), "true".to_owned());
        }
        options.extend(own.into_iter().chain(self.options.clone()));
        Settings { options, ..primary.clone() }
    }
}

/// As [`Mirror::new`] reads it, without credentials.
impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.location.as_deref() {
            // Resolving a path would ask a file system that may hang.
            Some(path) if !path.contains(':') => f.write_str(path)?,
            _ => f.write_str(self.location().as_ref().map_or("?", Location::as_str))?,
        }
        for (name, value) in self.settings.iter().filter(|(_, value)| !value.contains(['@', '?'])) {
            write!(f, ",{name}={value}")?;
        }
        if self.trusted { write!(f, ",{TRUSTED}") } else { Ok(()) }
    }
}

impl From<&str> for Mirror {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for Mirror {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

/// A path has no settings, whatever its name holds.
impl From<&Path> for Mirror {
    fn from(path: &Path) -> Self {
        Self { location: path.to_str().map(str::to_owned), ..Self::new("") }
    }
}

impl From<PathBuf> for Mirror {
    fn from(path: PathBuf) -> Self {
        path.as_path().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(mirror: &str) -> BTreeMap<String, String> {
        let options = [
            ("aws_access_key_id", "primary"),
            ("AWS_ENDPOINT_URL_S3", "http://primary"),
            ("AWS_CA_BUNDLE", "/ca"),
            ("SITE_AWS_SECRET_ACCESS_KEY", "site"),
        ];
        let options = options.into_iter().map(|(k, v)| (k.to_owned(), v.to_owned())).collect();
        Mirror::new(mirror).settings(&Settings { threads: 1, options }).options
    }

    #[test]
    fn settings_follow_commas_and_other_commas_are_part_of_the_name() {
        let mirrors = Mirror::list("/a b,c=d,trusted\r\n\n/e,region=r, file:///f file:///g,env=X");
        let shown: Vec<String> = mirrors.iter().map(Mirror::to_string).collect();
        assert_eq!(shown, ["/a b,c=d,trusted", "/e,region=r", "/f", "/g,env=X"]);
        assert!(Mirror::new("/a,profile=").location().unwrap_err().to_string().contains("profile"));
    }

    #[test]
    fn a_mirror_with_its_own_account_takes_nothing_of_the_primarys() {
        for own in [options("/m,profile=site"), options("/m,env=site")] {
            let kept = ["AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL_S3", "AWS_CA_BUNDLE"];
            assert_eq!(kept.map(|name| own[name].as_str()), ["", "", "/ca"]);
        }
        assert_eq!(options("/m,env=site")["AWS_SECRET_ACCESS_KEY"], "site");
        let elsewhere = options("/m,endpoint=http://site");
        let names = ["AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];
        assert_eq!(names.map(|name| elsewhere[name].as_str()), ["", "", "http://site"]);
        assert_eq!(elsewhere["AWS_SKIP_SIGNATURE"], "true");
        assert!(!options("/m,endpoint=http://site,env=site").contains_key("AWS_SKIP_SIGNATURE"));
        assert_eq!(options("/m,endpoint=http://primary/")["AWS_ACCESS_KEY_ID"], "primary");
    }
}
