//! Requests to the Hub: its URLs, the login, and what its refusals mean.

use std::{io, sync::Arc, time::Instant};

use http::{HeaderMap, HeaderValue, Method, header};
use reqwest::Response;
use url::Url;

use super::super::{
    credentials::{Expiry, Found, Renewable, Renewing},
    redirects::follow,
    refusal::HttpRefusal,
    transport::Transport,
    variables::{Variables, endpoint},
};
use crate::{
    Error, ErrorKind, Result,
    source::{Settings, hub_url::HubUrl, links::plain_path},
    sys::unblock,
};

const USUAL_ENDPOINT: &str = "https://huggingface.co";
const LOG_IN: &str = "set HF_TOKEN, or run \"hf auth login\"";

pub(super) struct HubClient {
    pub address: HubUrl,
    endpoint: Url,
    transport: Transport,
    /// The value of `Authorization`, if the user has a token.
    login: Arc<Renewing<Option<HeaderValue>>>,
    is_offline: bool,
}

impl HubClient {
    pub fn new(address: HubUrl, settings: &Settings) -> Result<Self> {
        let variables = Variables::new(settings);
        variables.check_file_names("HF_TOKEN")?;
        let endpoint =
            endpoint(variables.get("HF_ENDPOINT").unwrap_or(USUAL_ENDPOINT), "HF_ENDPOINT")?;
        Ok(Self {
            address,
            endpoint: Url::parse(&endpoint).map_err(Error::invalid)?,
            transport: Transport::new(settings.threads, &variables)?,
            is_offline: variables.is_on("HF_HUB_OFFLINE"),
            login: Renewing::new(move || {
                let variables = variables.clone();
                async move {
                    Ok(Found(unblock(move || login(&variables)).await??.into(), Expiry::Never))
                }
            }),
        })
    }

    /// The URL of a file, or with `""` of the folder, and the endpoint unless it is the usual one.
    pub fn shown(&self, key: &str) -> String {
        let url = format!("{}/{key}", self.address.text());
        match self.endpoint.as_str().trim_end_matches('/') {
            USUAL_ENDPOINT => url.trim_end_matches('/').to_owned(),
            other => format!("{} at {other}", url.trim_end_matches('/')),
        }
    }

    /// Of the API. `call` is `revision` or `tree`, and `folder` may be empty.
    pub fn api(&self, call: &str, revision: &str, folder: &str) -> Url {
        let HubUrl { kind, repository, .. } = &self.address;
        let mut url = self.below(&format!("api/{kind}/{repository}/{call}"));
        if let Ok(mut path) = url.path_segments_mut() {
            path.push(revision);
        }
        if !folder.is_empty() {
            url.set_path(&plain_path(&url, folder));
        }
        url
    }

    pub fn file(&self, commit: &str, key: &str) -> Url {
        let (section, HubUrl { repository, prefix, .. }) = (self.address.section(), &self.address);
        self.below(&format!("{section}{repository}/resolve/{commit}/{prefix}{key}"))
    }

    fn below(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(&plain_path(&self.endpoint, path));
        url
    }

    /// The token goes nowhere else.
    pub fn is_at_the_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// One request to the Hub itself.
    pub async fn ask(&self, method: Method, url: Url) -> Result<Response> {
        let identity = (header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let headers = self.authorization().await?.into_iter().chain([identity]).collect();
        self.transport.ask(method, url, headers).await
    }

    /// A GET, with its redirects.
    pub async fn get(&self, url: Url, headers: HeaderMap) -> Result<Response> {
        let authorization = self.authorization().await?;
        let prepare = |url: &mut Url| {
            let mut headers = headers.clone();
            headers.extend(authorization.clone().filter(|_| self.is_at_the_hub(url)));
            headers
        };
        Ok(follow(&self.transport, url, prepare).await?.0)
    }

    async fn authorization(&self) -> Result<Option<(header::HeaderName, HeaderValue)>> {
        if self.is_offline {
            return Err(Error::new(ErrorKind::Unavailable, "HF_HUB_OFFLINE is set; unset it"));
        }
        Ok(Option::clone(&*self.login.current().await?).map(|it| (header::AUTHORIZATION, it)))
    }

    /// Makes `attempt`, and once more if it was refused and the saved login has changed.
    pub async fn with_renewal<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let (used, sent) = (self.login.current().await?, Instant::now());
        match attempt().await {
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied
                    && self.login.renew(sent).await.is_ok()
                    && self.login.current().await? != used =>
            {
                attempt().await
            }
            result => result,
        }
    }

    pub fn refused(&self, refusal: &HttpRefusal, verb: &str, object: &str) -> Error {
        use ErrorKind::*;
        let HubUrl { repository, revision, kind: section, .. } = &self.address;
        let (kind, cause) = match (refusal.status, refusal.code.as_str()) {
            (_, "GatedRepo") => (
                PermissionDenied,
                format!(
                    "the repository is gated; accept its terms at {}, and {LOG_IN}",
                    self.below(&format!("{}{repository}", self.address.section()))
                ),
            ),
            (_, "RevisionNotFound") => (
                NotFound,
                format!("{repository} has no branch, tag or commit {revision}; check the revision"),
            ),
            (_, "EntryNotFound") => (NotFound, "it does not exist; check the path".to_owned()),
            // Without a token, the Hub does not tell a private repository from none.
            (status @ (401 | 404), code) if code == "RepoNotFound" || status == 401 => (
                if status == 401 { PermissionDenied } else { NotFound },
                format!(
                    "the Hub shows no {repository} among its {section}, as it does not exist, is private, or the token is not valid; check the name{}, and {LOG_IN}",
                    if *section == "models" {
                        ", write hf://datasets/ before a dataset's"
                    } else {
                        ""
                    }
                ),
            ),
            (404, _) => (NotFound, "it does not exist; check the path and HF_ENDPOINT".to_owned()),
            (429, _) => {
                let error = refusal.error(verb, object, "");
                return error.reworded(format_args!("{error}, or for a higher limit {LOG_IN}"));
            }
            _ => {
                return refusal.error(
                    verb,
                    object,
                    &format!("{LOG_IN}, with a token that may read it"),
                );
            }
        };
        Error::new(kind, format_args!("cannot {verb} {object}: {cause}"))
    }
}

/// The token of the variables, or else the one that `hf auth login` has saved. This blocks.
fn login(variables: &Variables) -> Result<Option<HeaderValue>> {
    let token = match variables.first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        Some(token) => token.to_owned(),
        None if variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") => return Ok(None),
        None => saved_token(variables)?,
    };
    if token.is_empty() {
        return Ok(None);
    }
    let value =
        Some(&token).filter(|it| it.is_ascii()).and_then(|it| format!("Bearer {it}").parse().ok());
    let mut value: HeaderValue = value.ok_or_else(|| {
        Error::invalid(format_args!(
            "the Hub's token holds a character that none has; {LOG_IN} again"
        ))
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}

fn saved_token(variables: &Variables) -> Result<String> {
    let caches = variables.get("XDG_CACHE_HOME").unwrap_or("~/.cache");
    let home = variables.get("HF_HOME").map_or_else(|| format!("{caches}/huggingface"), Into::into);
    let path = variables.get("HF_TOKEN_PATH").map_or_else(|| format!("{home}/token"), Into::into);
    let Some(path) = variables.in_home(&path) else { return Ok(String::new()) };
    match std::fs::read(&path) {
        Ok(bytes) => Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().to_owned()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        Err(cause) => {
            Err(Error::io(format_args!("cannot read the Hub's login, {}", path.display()), &cause))
        }
    }
}
