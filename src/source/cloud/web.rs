//! A folder on a plain HTTP(S) server.

use std::{num::NonZeroUsize, sync::Mutex, time::Duration};

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, header};
use lru::LruCache;
use reqwest::Response;
use url::Url;

use super::{
    answer,
    redirects::{Targets, follow, may_have_expired},
    refusal::{HttpRefusal, cannot},
    sign_in::Redirect,
    transport::Transport,
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    message::{query, spelling::option},
    source::{Content, Links, Object, Request, Settings, Source, links::plain_path},
    sys::Lock,
};

/// A name that no server has. Where it leads, every name does.
const DECOY: &str = "tailcut-no-such-file-5f0c9a1e";
const DECOY_TIMEOUT: Duration = Duration::from_secs(10);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub(in crate::source) struct Web {
    name: String,
    /// With the user, password and query, which go with every request.
    root: Url,
    links: Links,
    /// The kinds of places that were found to hold objects, so that each is tried only once.
    cleared: Mutex<LruCache<String, ()>>,
    /// `None` for a file that is where it was asked for.
    targets: Targets<Option<Url>>,
    transport: Transport,
}

impl Web {
    pub(in crate::source) fn open(
        name: &str,
        root: &Url,
        links: &Links,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            root: root.clone(),
            links: links.clone(),
            cleared: Mutex::new(LruCache::new(REMEMBERED)),
            targets: Targets::new(),
            transport: Transport::new(settings.threads, &Variables::new(settings))?,
        })
    }

    /// An object's URL for a message.
    fn shown(&self, key: &str) -> String {
        match self.name.split_once('?') {
            None => format!("{}/{key}", self.name),
            Some((folder, query)) => {
                format!("{folder}/{key}{}{query}", if key.contains('?') { '&' } else { '?' })
            }
        }
    }

    fn url(&self, key: &str) -> Url {
        let mut url = self.root.clone();
        match self.links.target(key).map(|target| (target, target.split_once('?'))) {
            None => url.set_path(&plain_path(&self.root, key)),
            Some((path, None)) => url.set_path(path),
            Some((_, Some((path, own)))) => {
                url.set_path(path);
                url.set_query(Some(&query::merged(own, self.root.query().unwrap_or_default())));
            }
        }
        url
    }

    /// The answer, and where it came from if that was not `url`.
    async fn get(&self, url: Url, request: &Request) -> Result<(Response, Option<Redirect>)> {
        let prepare = |url: &mut Url| {
            if url.origin() == self.root.origin() {
                let _ = url.set_username(self.root.username());
                let _ = url.set_password(self.root.password());
            }
            headers(request)
        };
        let (answer, is_redirected) = follow(&self.transport, url, prepare).await?;
        let redirect = is_redirected.then(|| Redirect::of(&answer));
        Ok((answer, redirect))
    }

    /// The same, checked. A range is asked of where the last one came from, for as long as that serves.
    async fn get_object(
        &self,
        url: &Url,
        request: &Request,
    ) -> Result<(Response, Option<Redirect>)> {
        let (mut stale, mut vacancy) = (None, None);
        // A server that has not redirected yet is not thought to, and its reads wait for no other.
        while request.range.is_some() && !self.targets.is_empty() {
            let target = match self.targets.look_up(url, stale.as_ref()).await {
                Ok(target) => target,
                Err(vacant) => {
                    vacancy = Some(vacant);
                    break;
                }
            };
            let Some(elsewhere) = Option::clone(&target) else { break };
            let asked = self.get(elsewhere, request).await;
            // One that now leads on may lead to a sign-in page.
            let leads_on = asked.as_ref().is_ok_and(|(_, redirect)| redirect.is_some());
            let answer = asked.map(|(answer, _)| answer);
            if !leads_on && !may_have_expired(&answer) {
                let answer = answer?;
                let redirect = Redirect::of(&answer);
                return Ok((answer, Some(redirect)));
            }
            if stale.replace(target).is_some() {
                break;
            }
        }
        let (answer, redirect) = self.get(url.clone(), request).await?;
        if answer.status().is_success() {
            if let Some(redirect) = &redirect {
                Box::pin(self.check_redirect(url, redirect)).await?;
            }
            let target = redirect.as_ref().map(|_| answer.url().clone());
            match vacancy {
                Some(vacancy) => drop(vacancy.fill(target)),
                None if target.is_some() && request.range.is_some() => {
                    self.targets.insert(url, target)
                }
                None => {}
            }
        }
        Ok((answer, redirect))
    }

    /// Fails unless what a redirect from `asked` has led to is the object.
    async fn check_redirect(&self, asked: &Url, redirect: &Redirect) -> Result<()> {
        let Some(feature) = redirect.judge(asked)? else { return Ok(()) };
        if self.cleared.locked().get(&redirect.kind()).is_some() {
            return Ok(());
        }
        let (mut decoy, request) = (asked.clone(), Request::first_byte(DECOY));
        let folder = asked.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        decoy.set_path(&format!("{folder}/{DECOY}"));
        let silent = |_| Err(Error::new(ErrorKind::Unavailable, "no answer; check the network"));
        let answer = tokio::time::timeout(DECOY_TIMEOUT, self.get(decoy, &request)).await;
        match answer.unwrap_or_else(silent) {
            Ok((answer, Some(other)))
                if answer.status().is_success() && feature(&other) == feature(redirect) =>
            {
                Err(redirect.refusal())
            }
            Err(error) if redirect.is_a_page() => Err(error),
            _ => {
                self.cleared.locked().put(redirect.kind(), ());
                Ok(())
            }
        }
    }
}

pub(super) fn headers(request: &Request) -> HeaderMap {
    // `answer::without_asking` has dealt with empty ranges.
    let range =
        request.range.as_ref().map(|range| format!("bytes={}-{}", range.start, range.end - 1));
    [
        (header::RANGE, range),
        (header::IF_MATCH, answer::condition(request)),
        (header::ACCEPT_ENCODING, Some("identity".to_owned())),
    ]
    .into_iter()
    .filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?)))
    .collect()
}

impl Source for Web {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let error = Error::invalid(format_args!(
            "{} is on a web server, which has no listing; give a key list ({}) or a manifest",
            self.name,
            option("keys")
        ));
        stream::iter([Err(error)]).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let (mut object, url) = (self.shown(&request.key), self.url(&request.key));
            // A query may hold what no path may.
            let mut path_alone = request.clone();
            if self.links.target(&request.key).is_some() {
                let query = request.key.match_indices('?').find(|&(at, _)| at > 0);
                path_alone.key.truncate(query.map_or(usize::MAX, |(at, _)| at));
            }
            if let Some(content) = answer::without_asking(&path_alone, &object)? {
                return Ok(content);
            }
            if url.query().is_some_and(query::has_withheld) {
                return Err(Error::new(
                    ErrorKind::PermissionDenied,
                    format_args!(
                        "cannot read {object}: a part of its URL may be a secret, and was not \
                         saved; open the dataset from its URLs again"
                    ),
                ));
            }
            let asked = self.get_object(&url, &request).await;
            let (found, redirect) = asked.map_err(|cause| cannot("read", &object, &cause))?;
            if let Some(redirect) = redirect {
                object = format!("{object} (redirected to {})", redirect.place());
            }
            let remedy = "check the user and password, or the token or signature, in the URL, \
                          which no manifest or pickle keeps";
            let refused = |refusal: &HttpRefusal| refusal.error("read", &object, remedy);
            answer::content(found, &request, &object, true, refused).await
        })
    }
}
