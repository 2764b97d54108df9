//! S3's settings, from the variables and `~/.aws`.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc};

use ini::{Ini, ParseOption};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use super::{
    aws_keys::{KeySource, Keys},
    bucket::{Account, Address},
    call::Signature,
    transport::{Transport, no_retries},
    variables::{Variables, endpoint, label},
};
use crate::{Error, Result};

pub(super) const SOURCES: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, put keys or a \
    credential_process in ~/.aws (AWS_PROFILE), use a web identity, container or instance role, or \
    set AWS_SKIP_SIGNATURE=true for a public bucket";

pub(super) fn account(
    address: &Address,
    variables: &Variables,
    transport: &Transport,
) -> Result<Account> {
    let anonymous = variables.is_on("AWS_SKIP_SIGNATURE");
    let has_keys = anonymous || variables.get("AWS_ACCESS_KEY_ID").is_some();
    let named_endpoint =
        variables.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    let profile = match Profile::read(variables) {
        // A job that brings all it needs should not depend on the state of a home folder. Any other
        // might go to Amazon, with keys and data that the profile meant for another store.
        Err(_) if has_keys && named_endpoint.is_some() => Profile::default(),
        Err(error) if has_keys => {
            let way_out = "to do without the profile, set AWS_ENDPOINT_URL";
            return Err(Error::new(error.kind(), format_args!("{error}; {way_out}")));
        }
        profile => profile?,
    };
    let mut builder = AmazonS3Builder::new();
    for (key, value) in variables.known::<Key>("AWS_")? {
        // Keys go through `Keys`, which checks them.
        if !matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token) {
            builder = builder.with_config(key, value);
        }
    }
    let region = variables.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(profile.get("region"));
    let region = label(region.unwrap_or("us-east-1"), "AWS_REGION")?;
    builder = builder
        .with_region(region)
        .with_bucket_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());

    let at = named_endpoint
        .map(|text| endpoint(text, "AWS_ENDPOINT_URL"))
        .or_else(|| Some(endpoint(profile.get("endpoint_url")?, "the AWS profile's endpoint_url")))
        .transpose()?;
    if let Some(at) = &at {
        builder = builder.with_config(Key::S3Endpoint, at);
    }
    if let Some(text) =
        variables.first(&["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"])
    {
        builder = builder.with_metadata_endpoint(endpoint(text, "the metadata endpoint")?);
    }

    let own = KeySource::find(variables, &profile).is_some() || !has_role(variables);
    let keys = (own && !anonymous).then(|| Arc::new(Keys::new(variables.clone())));
    if let Some(keys) = &keys {
        builder = builder.with_credentials(keys.clone());
    }
    let signer = builder.build().map_err(|cause| variables.rejected(&address.url, cause))?;
    let signature =
        Signature::Aws { credentials: signer.credentials().clone(), region: region.into() };
    let checksums = (variables.get("AWS_REQUEST_CHECKSUM_CALCULATION"))
        .or(profile.get("request_checksum_calculation"))
        .is_none_or(|when| !when.eq_ignore_ascii_case("when_required"));
    Ok(Account { signer: Box::new(signer), at, keys, sources: SOURCES, signature, checksums })
}

/// Whether `object_store` has a service to ask for credentials, and may.
fn has_role(variables: &Variables) -> bool {
    let set = |names: &[&str]| names.iter().all(|name| variables.get(name).is_some());
    set(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"])
        || set(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"])
        || set(&["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
        || !variables.is_on("AWS_EC2_METADATA_DISABLED")
}

/// One profile's settings, from both files.
#[derive(Default)]
pub(super) struct Profile {
    pub(super) name: String,
    settings: BTreeMap<String, String>,
}

impl Profile {
    pub(super) fn read(variables: &Variables) -> Result<Self> {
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

    pub(super) fn get(&self, setting: &str) -> Option<&str> {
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
    let path = match (path.strip_prefix("~/"), variables.get("HOME")) {
        (Some(rest), Some(home)) => PathBuf::from(home).join(rest),
        (Some(_), None) => return Ok(Ini::new()),
        (None, _) => PathBuf::from(path),
    };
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
