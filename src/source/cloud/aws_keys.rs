//! AWS keys that `object_store` does not find by itself, read again when they run out.
//!
//! The providers of `reqsign-aws-v4` 4.0 do not serve. Those for variables and profiles take half a
//! pair of keys, an unreadable file or an unknown profile for no credentials, so that a job would go
//! on as another identity. The one for `credential_process` gives it no shell, logs its command line
//! and quotes its standard error. All leave running a program, its time limit and the renewal after
//! a refusal to their caller, and that is most of this file.

use std::{
    fmt,
    io::{self, Read},
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use object_store::{CredentialProvider, aws::AwsCredential};
use serde::Deserialize;

use super::{aws_profile::Profile, variables::Variables};
use crate::{
    Error, ErrorKind, Result,
    sys::{Lock, pool::ThreadPool},
};

pub(super) const SOURCES: &str = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, put keys or a \
    credential_process in ~/.aws (AWS_PROFILE), use a web identity, container or instance role, or \
    set AWS_SKIP_SIGNATURE=true for a public bucket";

/// Keys are renewed this long before they expire, to allow for clocks and slow requests.
const MARGIN: Duration = Duration::from_secs(120);
/// The least time between two runs of a program, or two tries after a failure.
const PAUSE: Duration = Duration::from_secs(1);
/// A program may keep answering with the same keys until they do expire.
const PAUSE_NEAR_EXPIRY: Duration = Duration::from_secs(10);
const PROGRAM_LIMIT: Duration = Duration::from_secs(15);

/// Where keys come from, in AWS's order of precedence.
pub(super) enum KeySource {
    Variables,
    Files,
    Process(String),
    /// Single sign-on or an assumed role, which only AWS's own program can follow.
    AwsProgram,
}

impl KeySource {
    pub(super) fn find(variables: &Variables, profile: &Profile) -> Option<Self> {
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

#[derive(Clone)]
struct FoundKeys {
    credential: Arc<AwsCredential>,
    expires: Option<SystemTime>,
    from_program: bool,
}

/// Shared, so that hundreds of refused reads make one search, and a cancelled one loses nothing.
type KeySearch = Shared<BoxFuture<'static, Result<FoundKeys>>>;

#[derive(derive_more::Debug)]
#[debug("Keys")]
pub(super) struct Keys {
    variables: Variables,
    /// A home folder on NFS, or a program, may hang.
    pool: Arc<ThreadPool>,
    latest: Mutex<Option<(Instant, KeySearch)>>,
}

impl Keys {
    pub(super) fn new(variables: Variables) -> Self {
        Self { variables, pool: ThreadPool::new(1).into(), latest: Mutex::default() }
    }

    pub(super) async fn current(&self) -> Result<Arc<AwsCredential>> {
        let search = self.search(|began, outcome| match outcome {
            Ok(found) => found.expires.is_some_and(|expires| {
                expires < SystemTime::now() + MARGIN && began.elapsed() > PAUSE_NEAR_EXPIRY
            }),
            Err(_) => began.elapsed() > PAUSE,
        });
        Ok(search.await?.credential)
    }

    /// Whether there are other keys than those refused to a request made at `sent`.
    pub(super) async fn renewed(&self, refused: &AwsCredential, sent: Instant) -> bool {
        let search = self.search(|began, outcome| {
            let ran_just_now = |found: &FoundKeys| found.from_program && began.elapsed() < PAUSE;
            let stale = |found: &FoundKeys| *found.credential == *refused && !ran_just_now(found);
            began <= sent && outcome.as_ref().is_ok_and(stale)
        });
        search.await.is_ok_and(|found| *found.credential != *refused)
    }

    /// The latest search, or a new one if that has ended and is `outdated`.
    fn search(&self, outdated: impl Fn(Instant, &Result<FoundKeys>) -> bool) -> KeySearch {
        let mut latest = self.latest.locked();
        if let Some((began, search)) = &*latest
            && !search.peek().is_some_and(|outcome| outdated(*began, outcome))
        {
            return search.clone();
        }
        let (pool, variables) = (self.pool.clone(), self.variables.clone());
        let search = async move { pool.run(move |_| find(&variables)).await }.boxed().shared();
        *latest = Some((Instant::now(), search.clone()));
        search
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let wrap = |error| object_store::Error::Generic { store: "S3", source: Box::new(error) };
        self.current().await.map_err(wrap)
    }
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
    // Signing panics on what cannot go into a header.
    if !id.chars().chain(token.unwrap_or_default().chars()).all(|c| matches!(c, ' '..='~')) {
        return Err(denied(format_args!(
            "{place} has a key or token with a line break or a character outside ASCII; set it again"
        )));
    }
    let token = token.filter(|token| !token.is_empty()).map(str::to_owned);
    let credential = AwsCredential { key_id: id.into(), secret_key: secret.into(), token }.into();
    Ok(FoundKeys { credential, expires: None, from_program: false })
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
    Ok(FoundKeys { expires, from_program: true, ..checked(parts, program)? })
}

/// The program's standard output. Its standard error is dropped, as it may hold secrets.
fn run(command: &mut Command, variables: &Variables) -> io::Result<Vec<u8>> {
    command.env_clear().envs(&variables.0);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let began = Instant::now();
    // Credentials are far smaller than a pipe's buffer, so they can be read after the exit.
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() > PROGRAM_LIMIT => {
                child.kill()?;
                child.wait()?;
                return Err(io::Error::other("it did not finish in time"));
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    };
    if !status.success() {
        return Err(io::Error::other(status.to_string()));
    }
    let mut output = Vec::new();
    if let Some(pipe) = child.stdout.take() {
        // Something that the program left running may hold the pipe open.
        rustix::fs::fcntl_setfl(&pipe, rustix::fs::OFlags::NONBLOCK)?;
        match pipe.take(1 << 20).read_to_end(&mut output) {
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
            _ => {}
        }
    }
    Ok(output)
}

fn denied(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::PermissionDenied, message)
}
