//! A folder in a repository on the Hugging Face Hub.
//!
//! A listing pins the revision to a commit, which each file's version carries. So every process
//! that has the manifest reads the same files, whatever is pushed meanwhile.

mod client;
mod listing;

use std::sync::Arc;

use futures::{StreamExt, future::BoxFuture, stream::BoxStream};
use http::Method;
use reqwest::Response;
use tokio::sync::OnceCell;
use url::Url;

use self::client::HubClient;
use super::{
    answer,
    redirects::{Targets, may_have_expired, target},
    refusal::{HttpRefusal, cannot},
    web::headers,
};
use crate::{
    Result,
    format::stored::version,
    source::{Content, Object, Progress, Request, Settings, Source, hub_url::HubUrl, rules},
};

pub(in crate::source) struct Hub {
    name: String,
    client: HubClient,
    commit: OnceCell<String>,
    files: Targets<Resolved>,
}

/// Where a file's bytes are.
struct Resolved {
    url: Url,
    /// Of its contents, if the Hub has said.
    id: Option<String>,
}

impl Hub {
    pub(in crate::source) fn open(address: HubUrl, settings: &Settings) -> Result<Self> {
        let client = HubClient::new(address, settings)?;
        Ok(Self { name: client.shown(""), client, commit: OnceCell::new(), files: Targets::new() })
    }

    async fn get(&self, request: &Request, object: &str) -> Result<Content> {
        let fail = |cause| cannot("read", object, &cause);
        let listed = request.version.as_deref().filter(|version| !version.is_empty());
        let commit = match listed {
            Some(listed) => version::commit(listed)
                .filter(|it| is_an_id(it))
                .ok_or_else(|| rules::changed(object))?,
            None => self.commit(&Progress::default()).await?,
        };
        let url = self.client.file(commit, &request.key);
        // The commit settles the version, and the servers behind the Hub have ETags of their own.
        let mut request = request.clone();
        request.version = None;
        let (found, id) = self.get_resolved(&url, &request).await.map_err(fail)?;
        let elsewhere = (Some(found.url()).filter(|_| !found.status().is_success()))
            .filter(|url| !self.client.is_at_the_hub(url))
            .and_then(|url| url.host_str().map(str::to_owned));
        let refused = |refusal: &HttpRefusal| match elsewhere.as_deref() {
            Some(host) => {
                let remedy = format!(
                    "the Hub keeps it at {host}, so check that no proxy or firewall blocks that"
                );
                refusal.error("read", object, &remedy)
            }
            None => self.client.refused(refusal, "read", object),
        };
        let content = answer::content(found, &request, object, false, refused).await?;
        let pinned = || version::in_commit(id.as_deref().unwrap_or(commit), commit);
        Ok(content.with_version(listed.map_or_else(pinned, str::to_owned)))
    }

    /// The answer from where the file is, or the Hub's refusal to tell, and the id of its contents.
    async fn get_resolved(
        &self,
        url: &Url,
        request: &Request,
    ) -> Result<(Response, Option<String>)> {
        let mut stale: Option<Arc<Resolved>> = None;
        loop {
            let (file, is_fresh) = match self.files.look_up(url, stale.as_ref()).await {
                Ok(file) => (file, stale.is_some()),
                Err(vacancy) => match self.resolve(url.clone()).await? {
                    Ok(file) => (vacancy.fill(file), true),
                    Err(refusal) => return Ok((refusal, None)),
                },
            };
            let answer = self.client.get(file.url.clone(), headers(request)).await;
            if is_fresh || !may_have_expired(&answer) {
                return Ok((answer?, file.id.clone()));
            }
            stale = Some(file);
        }
    }

    /// Asks without a range, since the URL would else be signed for that range alone.
    async fn resolve(&self, mut url: Url) -> Result<Result<Resolved, Response>> {
        let (mut id, mut count) = (None, 0);
        // A small file is served by the Hub itself, from there.
        while self.client.is_at_the_hub(&url) && !url.path().contains("/api/resolve-cache/") {
            let answer = self.client.ask(Method::HEAD, url.clone()).await?;
            let next = target(&answer, &url, count)?;
            let etag = answer::text(&answer, "etag").filter(|_| next.is_none());
            let etag = answer::text(&answer, "x-linked-etag").or(etag).map(answer::version_of);
            id = id.or(etag
                .map(|it| it.trim_start_matches("W/").to_owned())
                .filter(|it| is_an_id(it)));
            match next {
                Some(next) => (url, count) = (next, count + 1),
                None if answer.status().is_success() => break,
                None => return Ok(Err(answer)),
            }
        }
        Ok(Ok(Resolved { url, id }))
    }
}

/// Whether this is a SHA-1 or a SHA-256, as Git names commits and contents.
fn is_an_id(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl Source for Hub {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        self.list_with_progress(Progress::default())
    }

    fn list_with_progress(&self, progress: Progress) -> BoxStream<'_, Result<Object>> {
        self.objects(progress).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let object = self.client.shown(&request.key);
            match answer::without_asking(&request, &object)? {
                Some(content) => Ok(content),
                None => self.client.with_renewal(|| self.get(&request, &object)).await,
            }
        })
    }
}
