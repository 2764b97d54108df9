//! The process's variables with the caller's overrides on top.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf};

use url::Url;

use crate::{Error, Result, source::Settings};

/// Variables that only make sense together. Overriding one hides the process's others, or a key
/// would be sent with another key's token, or to an endpoint that the caller meant to replace.
const GROUPS: [&[&str]; 7] = [
    &["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"],
    &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"],
    &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"],
    &["AWS_REGION", "AWS_DEFAULT_REGION"],
    &["GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"],
    &AZURE_ENDPOINTS,
    &AZURE_SECRETS,
];
pub(super) const AZURE_ENDPOINTS: [&str; 3] =
    ["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "AZURE_STORAGE_USE_EMULATOR"];
pub(super) const AZURE_SECRETS: [&str; 8] = [
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_ACCESS_KEY",
    "AZURE_STORAGE_MASTER_KEY",
    "AZURE_STORAGE_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_TOKEN",
    "AZURE_STORAGE_CONNECTION_STRING",
];

#[derive(Clone)]
pub(super) struct Variables(pub(super) BTreeMap<String, String>);

impl Variables {
    pub(super) fn new(settings: &Settings) -> Self {
        let mut all: BTreeMap<String, String> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        let overrides: BTreeMap<_, _> = (settings.options.iter())
            .map(|(name, value)| (name.to_ascii_uppercase(), value.clone()))
            .collect();
        for group in GROUPS {
            if group.iter().any(|name| overrides.get(*name).is_some_and(|value| !value.is_empty()))
            {
                all.retain(|name, _| !group.contains(&name.as_str()));
            }
        }
        all.extend(overrides);
        all.retain(|_, value| !value.trim().is_empty());
        Self(all)
    }

    /// Trimmed, as a secret read from a file often ends in a newline.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim())
    }

    pub(super) fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    /// `path` with the home folder for its `~`, unless there is none.
    pub(super) fn in_home(&self, path: &str) -> Option<PathBuf> {
        match path.strip_prefix("~/") {
            Some(rest) => Some(PathBuf::from(self.get("HOME")?).join(rest)),
            None => Some(path.into()),
        }
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        let on = ["1", "true", "on", "yes", "y"];
        self.get(name).is_some_and(|value| on.iter().any(|on| value.eq_ignore_ascii_case(on)))
    }

    /// Those that start with `prefix` and that `object_store` knows as a `Key`.
    pub(super) fn known<Key: std::str::FromStr>(&self, prefix: &str) -> Result<Vec<(Key, &str)>> {
        let mut known = Vec::new();
        for (name, value) in self.0.iter().filter(|(name, _)| name.starts_with(prefix)) {
            let Ok(key) = name.to_ascii_lowercase().parse() else { continue };
            let value = value.trim();
            // `object_store` panics on a value that cannot go into a header or a URL.
            if name != "GOOGLE_SERVICE_ACCOUNT_KEY" && value.contains(char::is_control) {
                return Err(Error::invalid(format_args!(
                    "{name} holds a line break or a control character; set it again"
                )));
            }
            known.push((key, value));
        }
        Ok(known)
    }

    /// Refuses a secret that was pasted where its file's name belongs, which messages would quote.
    pub(super) fn check_file_names(&self, prefix: &str) -> Result<()> {
        let is_wrong = |(name, value): &(&String, &String)| {
            name.starts_with(prefix) && names_a_file(name) && !is_a_file_name(value.trim())
        };
        let Some((name, _)) = self.0.iter().find(is_wrong) else { return Ok(()) };
        Err(Error::invalid(format_args!(
            "{name} must name a file, and seems to hold a key itself; write that to a file, and set {name} to its path"
        )))
    }

    /// A complaint of `object_store` about the settings, which may quote them.
    pub(super) fn rejected(&self, url: &str, cause: impl Display) -> Error {
        let mut cause = cause.to_string();
        for (name, value) in &self.0 {
            let value = value.trim();
            let secret = ["KEY", "SECRET", "TOKEN"].iter().any(|word| name.contains(word))
                || names_a_file(name) && !std::path::Path::new(value).exists();
            if value.len() > 3 && (secret || value.starts_with('{')) {
                cause = cause.replace(value, &format!("${name}"));
            }
        }
        Error::invalid(format_args!("cannot open {url}: {cause}; check the store's variables"))
    }
}

fn names_a_file(variable: &str) -> bool {
    ["_FILE", "_PATH", "_CREDENTIALS", "_SERVICE_ACCOUNT", "_CA_BUNDLE"]
        .iter()
        .any(|ending| variable.ends_with(ending))
}

/// Keys and tokens are JSON, several lines, or longer than a file's name can be.
fn is_a_file_name(text: &str) -> bool {
    let is_plain = text.len() < 256 && !text.contains(['{', '\n']);
    is_plain || std::path::Path::new(text).exists()
}

/// Checks an endpoint and spells it one way, since it is part of the store's name.
pub(super) fn endpoint(text: &str, setting: &str) -> Result<String> {
    let url = Url::parse(text).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none()
            && url.as_str().parse::<http::Uri>().is_ok()
    });
    url.map(|url| url.as_str().trim_end_matches('/').to_owned()).ok_or_else(|| {
        Error::invalid(format_args!(
            "{setting} is not a plain URL; write it as https://HOST[:PORT] or http://HOST[:PORT], \
             with no credentials"
        ))
    })
}

/// Checks a region or an account, which becomes part of a host name.
pub(super) fn label<'a>(text: &'a str, setting: &str) -> Result<&'a str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    if text.len() < 64 && text.chars().all(plain) {
        return Ok(text);
    }
    Err(Error::invalid(format_args!("{setting} must be a short name of letters, digits and \"-\"")))
}
