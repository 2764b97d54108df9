//! AWS keys that `object_store` does not find by itself.
//!
//! Of the providers of `reqsign-aws-v4`, only the container's serves. Those for variables and
//! profiles take half a pair of keys, an unreadable file or an unknown profile for no credentials,
//! so that a job would go on as another identity. The one for `credential_process` gives it no
//! shell, logs its command line and quotes its standard error.

use std::{io, process::Command, sync::Arc};

use object_store::aws::AwsCredential;
use reqsign_aws_v4::ECSCredentialProvider;
use reqsign_core::ProvideCredential;
use serde::Deserialize;
use url::{Host, Url};

use super::{
    super::{transport::Transport, variables::Variables},
    Expiry, Found, Renewing,
    aws_profile::Profile,
    context::context,
    denied, fits_a_header,
    program::run,
};
use crate::{Error, Result, sys::pool::ThreadPool};

pub(in crate::source::cloud) const SOURCES: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, put keys or a \
    credential_process in ~/.aws (AWS_PROFILE), use a web identity, container or instance role, or \
    set AWS_SKIP_SIGNATURE=true for a public bucket";

/// Where ECS and EKS have their services, beside loopback.
const CONTAINER_HOSTS: [&str; 4] =
    ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]", "localhost"];

type FoundKeys = Found<AwsCredential>;

/// Where keys come from, in AWS's order of precedence.
pub(in crate::source::cloud) enum KeySource {
    Variables,
    Files,
    Process(String),
    /// Single sign-on or an assumed role, which only AWS's own program can follow.
    AwsProgram,
}

impl KeySource {
    pub(in crate::source::cloud) fn find(variables: &Variables, profile: &Profile) -> Option<Self> {
        let has = |settings: &[&str]| settings.iter().any(|name| profile.get(name).is_some());
        if variables.first(&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]).is_some() {
            Some(Self::Variables)
        } else if variables.get("AWS_WEB_IDENTITY_TOKEN_FILE").is_some()
            && variables.get("AWS_PROFILE").is_none()
        {
            None
        } else if has(&["role_arn", "sso_session", "sso_start_url", "login_session"]) {
            Some(Self::AwsProgram)
        } else if has(&["aws_access_key_id"]) {
            Some(Self::Files)
        } else {
            profile.get("credential_process").map(|command| Self::Process(command.to_owned()))
        }
    }
}

/// From the variables, the profile or its program.
pub(in crate::source::cloud) fn of_the_user(variables: &Variables) -> Arc<Renewing<AwsCredential>> {
    // A home folder on NFS, or a program, may hang.
    let (variables, pool) = (variables.clone(), Arc::new(ThreadPool::new(1)));
    Renewing::new(move || {
        let (variables, pool) = (variables.clone(), pool.clone());
        async move { pool.run(move |_| find(&variables)).await }
    })
}

/// From the container's service, if a variable names one.
pub(in crate::source::cloud) fn of_the_container(
    variables: &Variables,
    transport: &Transport,
) -> Result<Option<Arc<Renewing<AwsCredential>>>> {
    let relative = variables.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    let mut provider = match (relative, variables.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")) {
        (Some(path), _) => ECSCredentialProvider::new().with_relative_uri(path),
        (None, Some(url)) if is_safe_for_a_token(url) => ECSCredentialProvider::new(),
        (None, Some(_)) => {
            return Err(Error::invalid(
                "AWS_CONTAINER_CREDENTIALS_FULL_URI names neither an https:// URL, loopback nor the container's own service; set it again",
            ));
        }
        (None, None) => return Ok(None),
    };
    if let Some(file) = variables.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        provider = provider.with_auth_token_file(file);
    }
    let (context, transport) = (context(variables, transport), transport.clone());
    Ok(Some(Renewing::new(move || {
        let (provider, context, transport) = (provider.clone(), context.clone(), transport.clone());
        async move {
            let Ok(Some(keys)) = provider.provide_credential(&context).await else {
                return Err(denied(format_args!(
                    "the container's service gave no credentials{}; check the AWS_CONTAINER_ variables",
                    transport.credential_failure()
                )));
            };
            let parts = [&keys.access_key_id, &keys.secret_access_key].map(|it| Some(it.as_str()));
            let found =
                checked([parts[0], parts[1], keys.session_token.as_deref()], "the container")?;
            Ok(Found(
                found.0,
                keys.expires_in.map_or(Expiry::Never, |at| Expiry::At(at.as_system_time())),
            ))
        }
    })))
}

fn is_safe_for_a_token(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| match url.host() {
        _ if url.scheme() == "https" => true,
        Some(Host::Ipv4(address)) if address.is_loopback() => true,
        Some(Host::Ipv6(address)) if address.is_loopback() => true,
        _ => url.host_str().is_some_and(|host| CONTAINER_HOSTS.contains(&host)),
    })
}

fn find(variables: &Variables) -> Result<FoundKeys> {
    let profile = match KeySource::find(variables, &Profile::default()) {
        Some(_) => Profile::default(),
        None => Profile::read(variables)?,
    };
    let names = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    let name = &profile.name;
    match KeySource::find(variables, &profile) {
        None => Err(denied(format_args!("no credentials were found; {SOURCES}"))),
        Some(KeySource::Variables) => {
            checked(names.map(|name| variables.get(&name.to_uppercase())), "the environment")
        }
        Some(KeySource::Files) => {
            checked(names.map(|name| profile.get(name)), &format!("the AWS profile \"{name}\""))
        }
        Some(KeySource::Process(line)) => {
            let what = format!("the credential_process of the AWS profile \"{name}\"");
            let output = run(Command::new("/bin/sh").args(["-c", &line]), variables)
                .map_err(|cause| denied(format_args!("{what} failed: {cause}; run it by hand")))?;
            printed(&output, &what)
        }
        Some(KeySource::AwsProgram) => {
            let what = format!("\"aws configure export-credentials --profile {name}\"");
            let arguments = ["configure", "export-credentials", "--profile", name];
            let output = run(Command::new("aws").args(arguments), variables).map_err(|cause| {
                denied(match cause.kind() {
                    io::ErrorKind::NotFound => format!(
                        "the AWS profile \"{name}\" uses single sign-on or a role, which needs the \
                         \"aws\" program; install the AWS CLI, version 2, or export keys"
                    ),
                    _ => format!("{what} failed: {cause}; run it by hand, or \"aws sso login\""),
                })
            })?;
            printed(&output, &what)
        }
    }
}

fn checked([id, secret, token]: [Option<&str>; 3], place: &str) -> Result<FoundKeys> {
    let (Some(id), Some(secret)) = (id, secret) else {
        return Err(denied(format_args!(
            "{place} has only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; set both"
        )));
    };
    if !fits_a_header(id) || !token.is_none_or(fits_a_header) {
        return Err(denied(format_args!(
            "{place} has a key or token with a line break or a character outside ASCII; set it again"
        )));
    }
    let token = token.filter(|token| !token.is_empty()).map(str::to_owned);
    let credential = AwsCredential { key_id: id.into(), secret_key: secret.into(), token }.into();
    Ok(Found(credential, Expiry::Never))
}

fn printed(output: &[u8], program: &str) -> Result<FoundKeys> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Printed {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
        expiration: Option<String>,
    }
    let keys: Printed = serde_json::from_slice(output).map_err(|_| {
        denied(format_args!("{program} did not print credentials as JSON; run it by hand"))
    })?;
    // Keys whose time is not in UTC are renewed when the store refuses them.
    let expires = keys.expiration.and_then(|time| {
        humantime::parse_rfc3339_weak(time.strip_suffix("+00:00").unwrap_or(&time)).ok()
    });
    let parts =
        [Some(&*keys.access_key_id), Some(&*keys.secret_access_key), keys.session_token.as_deref()];
    Ok(Found(checked(parts, program)?.0, expires.map_or(Expiry::Never, Expiry::At)))
}
