//! The commit that a revision names, and the files in it.

use std::collections::HashSet;

use futures::{Stream, TryStreamExt, stream};
use http::HeaderMap;
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use super::{
    super::{
        answer::text,
        page_retry::with_retries,
        refusal::{HttpRefusal, cannot, invalid_response},
        transport::read_body,
    },
    Hub, is_an_id,
};
use crate::{
    Result,
    format::stored::version,
    source::{Object, Progress},
};

/// Far more than a page of a thousand files.
const LARGEST_ANSWER: usize = 64 << 20;

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
    size: u64,
}

impl Hub {
    /// It is asked for once.
    pub(super) async fn commit(&self, progress: &Progress) -> Result<&str> {
        let revision = &self.client.address.revision;
        let find = || async {
            if is_an_id(revision) {
                return Ok(revision.clone());
            }
            let mut url = self.client.api("revision", revision, "");
            // Or the answer names every file.
            url.set_query(Some("expand=sha"));
            let (Revision { sha }, _) = self.call(&url, "open", progress).await?;
            is_an_id(&sha)
                .then_some(sha)
                .ok_or_else(|| invalid_response("open", &self.name, "no commit"))
        };
        Ok(self.commit.get_or_try_init(find).await?)
    }

    pub(super) fn objects(&self, progress: Progress) -> impl Stream<Item = Result<Object>> + Send {
        let start = (None, false, HashSet::new());
        let pages =
            stream::try_unfold(start, move |(next, is_done, mut seen): (Option<Url>, _, _)| {
                let progress = progress.clone();
                async move {
                    if is_done {
                        return Ok(None);
                    }
                    let commit = with_retries(&progress, |_| self.commit(&progress)).await?;
                    let url = next.unwrap_or_else(|| {
                        let folder = self.client.address.prefix.trim_end_matches('/');
                        let mut url = self.client.api("tree", commit, folder);
                        url.set_query(Some("recursive=true&expand=false"));
                        url
                    });
                    // A server that ignores the cursor would be listed for ever.
                    if !seen.insert(blake3::hash(url.as_str().as_bytes())) {
                        return Err(invalid_response("list", &self.name, "pages that go round"));
                    }
                    let page = with_retries(&progress, |_| self.call(&url, "list", &progress));
                    let (entries, next): (Vec<TreeEntry>, _) = page.await?;
                    // A proxy may leave the Hub's own host in the link.
                    let next = next.map(|next| match self.client.is_at_the_hub(&next) {
                        true => next,
                        false => {
                            let mut here = url;
                            here.set_query(next.query());
                            here
                        }
                    });
                    let objects: Vec<_> = entries
                        .into_iter()
                        .filter_map(|entry| self.object(entry, commit))
                        .map(Ok)
                        .collect();
                    let is_done = next.is_none();
                    Ok(Some((stream::iter(objects), (next, is_done, seen))))
                }
            });
        pages.try_flatten()
    }

    fn object(&self, entry: TreeEntry, commit: &str) -> Option<Object> {
        let key = entry
            .path
            .strip_prefix(&self.client.address.prefix)
            .filter(|_| entry.kind == "file")?;
        // A gated repository hides the ids of its large files from those who may not read them.
        let ids = entry.lfs.iter().map(|large| large.oid.as_str()).chain([entry.oid.as_str()]);
        let id = ids.into_iter().find(|id| is_an_id(id)).unwrap_or(commit);
        let size = entry.lfs.as_ref().map_or(entry.size, |large| large.size);
        Some(Object::new(key, size, version::in_commit(id, commit)))
    }

    /// One call of the API: its answer, and the URL of the next page.
    async fn call<T: DeserializeOwned>(
        &self,
        url: &Url,
        verb: &str,
        progress: &Progress,
    ) -> Result<(T, Option<Url>)> {
        let fail = |cause| cannot(verb, &self.name, &cause);
        let ask = || async {
            let answer = self.client.get(url.clone(), HeaderMap::new()).await.map_err(fail)?;
            match answer.status().is_success() {
                true => Ok(answer),
                false => {
                    Err(self.client.refused(&HttpRefusal::read(answer).await, verb, &self.name))
                }
            }
        };
        let (mut answer, mut body) = (self.client.with_renewal(ask).await?, Vec::new());
        let next = text(&answer, "link").and_then(next_page).map(|next| answer.url().join(next));
        read_body(&mut answer, &mut body, LARGEST_ANSWER, |len| progress.advance(len))
            .await
            .map_err(fail)?;
        let nonsense = || invalid_response(verb, &self.name, "an answer that is not the Hub's");
        Ok((
            serde_json::from_slice(&body).map_err(|_| nonsense())?,
            next.transpose().map_err(|_| nonsense())?,
        ))
    }
}

/// Of a header such as `<URL>; rel="next"`.
fn next_page(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.replace(['"', ' '], "").contains("rel=next")).map(|(url, _)| url)
}
