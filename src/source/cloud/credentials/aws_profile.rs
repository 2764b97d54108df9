//! An AWS profile, from the files in `~/.aws`.

use std::{collections::BTreeMap, io};

use ini::{Ini, ParseOption};

use super::super::variables::Variables;
use crate::{Error, Result};

/// One profile's settings, from both files.
#[derive(Default)]
pub(in crate::source::cloud) struct Profile {
    pub(in crate::source::cloud) name: String,
    settings: BTreeMap<String, String>,
}

impl Profile {
    pub(in crate::source::cloud) fn read(variables: &Variables) -> Result<Self> {
        let name = variables.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or("default");
        let config = load(variables, "AWS_CONFIG_FILE", "config")?;
        let credentials = load(variables, "AWS_SHARED_CREDENTIALS_FILE", "credentials")?;
        let mut settings = BTreeMap::new();
        let mut found = name == "default";
        let mut take = |file: &Ini, wanted: &[&str]| {
            for (title, section) in file {
                if title.is_some_and(|title| title.split_whitespace().eq(wanted.iter().copied())) {
                    found = true;
                    let pairs = section.iter().filter(|(_, value)| !value.is_empty());
                    settings.extend(pairs.map(|(k, v)| (k.to_ascii_lowercase(), v.to_owned())));
                }
            }
        };
        let words: Vec<_> = name.split_whitespace().collect();
        if name == "default" {
            take(&config, &words);
        }
        take(&config, &[&["profile"], &words[..]].concat());
        take(&credentials, &words);
        if !found {
            return Err(Error::invalid(format_args!(
                "the AWS profile \"{name}\" is in neither the config nor the credentials file; \
                 check AWS_PROFILE"
            )));
        }
        if let Some(url) = settings.get("services").and_then(|name| s3_endpoint(&config, name)) {
            settings.insert("endpoint_url".into(), url);
        }
        Ok(Self { name: name.to_owned(), settings })
    }

    pub(in crate::source::cloud) fn get(&self, setting: &str) -> Option<&str> {
        self.settings.get(setting).map(String::as_str)
    }
}

/// A `[services NAME]` section nests settings by indenting them, which INI reads as an empty
/// setting followed by its children.
fn s3_endpoint(config: &Ini, name: &str) -> Option<String> {
    let section = config.section(Some(format!("services {name}")))?;
    let children = section.iter().skip_while(|(key, _)| *key != "s3").skip(1);
    let mut children = children.take_while(|(_, value)| !value.is_empty());
    children.find(|(key, _)| *key == "endpoint_url").map(|(_, url)| url.to_owned())
}

fn load(variables: &Variables, variable: &str, name: &str) -> Result<Ini> {
    let path = variables.get(variable).map_or_else(|| format!("~/.aws/{name}"), str::to_owned);
    let Some(path) = variables.in_home(&path) else { return Ok(Ini::new()) };
    let text = match std::fs::read(&path) {
        Ok(bytes) => encoding_rs::UTF_8.decode(&bytes).0.into_owned(),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Ini::new()),
        Err(cause) => {
            return Err(Error::io(format_args!("cannot read {}", path.display()), &cause));
        }
    };
    // The parser takes only comments that start in the first column.
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let literal = ParseOption { enabled_quote: false, enabled_escape: false, ..Default::default() };
    // The parser's message may quote a secret.
    Ini::load_from_str_opt(&lines.join("\n"), literal).map_err(|cause| {
        Error::invalid(format_args!(
            "{} is not a valid AWS settings file; correct it near line {}",
            path.display(),
            cause.line
        ))
    })
}
