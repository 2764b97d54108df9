//! A folder on a plain HTTP(S) server.

use futures::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use http::{HeaderMap, HeaderValue, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Response;
use url::Url;

use super::{answer, refusal::cannot, transport::Transport, variables::Variables};
use crate::{
    Error, Result,
    source::{Content, Object, Request, Settings, Source},
};

const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const MOST_REDIRECTS: usize = 10;

pub(in crate::source) struct Web {
    name: String,
    /// With the user, password and query, which go with every request.
    root: Url,
    transport: Transport,
}

impl Web {
    pub(in crate::source) fn open(name: &str, root: &Url, settings: &Settings) -> Result<Self> {
        let transport = Transport::new(settings.threads, &Variables::new(settings))?;
        Ok(Self { name: name.to_owned(), root: root.clone(), transport })
    }

    /// Follows redirects here, since one may lead from the plain client to the one with TLS.
    async fn get(&self, request: &Request) -> Result<Response> {
        let mut url = self.root.clone();
        let key = utf8_percent_encode(&request.key, ESCAPED);
        url.set_path(&format!("{}/{key}", self.root.path().trim_end_matches('/')));
        let headers = headers(request);
        for _ in 0..=MOST_REDIRECTS {
            let answer = self.transport.get(url.clone(), headers.clone()).await?;
            let target = (answer.headers().get(header::LOCATION))
                .filter(|_| answer.status().is_redirection())
                .and_then(|target| url.join(target.to_str().ok()?).ok());
            let Some(mut target) = target else { return Ok(answer) };
            if target.scheme() != "https" && target.scheme() != url.scheme() {
                return Err(Error::invalid(
                    "the server redirects to an address without TLS; give that one if you trust it",
                ));
            }
            if target.origin() == self.root.origin() {
                let _ = target.set_username(self.root.username());
                let _ = target.set_password(self.root.password());
            }
            url = target;
        }
        Err(Error::invalid("the server redirects without end; check the URL"))
    }
}

fn headers(request: &Request) -> HeaderMap {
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
            "{} is on a web server, which has no listing; give a key list or a manifest",
            self.name
        ));
        stream::iter([Err(error)]).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        Box::pin(async move {
            let object = format!("{}/{}", self.name, request.key);
            if let Some(content) = answer::without_asking(&request, &object)? {
                return Ok(content);
            }
            let found =
                self.get(&request).await.map_err(|cause| cannot("read", &object, &cause))?;
            let remedy = "check the user and password, or the token, in the URL";
            answer::content(found, &request, &object, true, remedy).await
        })
    }
}
