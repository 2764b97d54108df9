//! An object store in memory that answers as S3, GCS, Azure and a plain web server do.
//!
//! It has one bucket, [`BUCKET`], and checks no signatures.

mod writes;

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    ops::Bound,
    sync::{Arc, Mutex},
};

use bytes::Bytes;

use super::{
    BUCKET,
    wire::{Connection, Head, Reply, Server},
};

/// Ways in which stores differ.
#[derive(Clone, Debug, Default)]
pub struct Switches {
    /// Answers 200 with the whole object.
    pub ignore_range: bool,
    pub ignore_if_match: bool,
    pub weak_etags: bool,
    /// Any other AWS access key gets 403 `InvalidAccessKeyId`.
    pub access_key: Option<String>,
    /// Any other AWS session token gets 400 `ExpiredToken`.
    pub session_token: Option<String>,
    /// A request signed for any other AWS region is refused.
    pub region: Option<String>,
    /// A request that does not hold this text somewhere in its head gets 403.
    pub demand: Option<String>,
    /// Entries in a page of a listing; 1,000 if not set.
    pub page_size: Option<usize>,
    /// A listing starts at the first key, wherever it was asked to.
    pub ignore_start_after: bool,
    /// Every write gets 403.
    pub read_only: bool,
    /// A conditional create overwrites.
    pub ignore_if_none_match: bool,
    /// A conditional create gets 501.
    pub reject_if_none_match: bool,
    /// A body with a checksum gets 501.
    pub reject_checksums: bool,
    /// So many more conditional creates get 409.
    pub conflicts: u32,
    /// So many more bodies do not match their checksums.
    pub damaged_bodies: u32,
    /// So many more uploads in parts are finished with 200 and an error in the body.
    pub failed_finishes: u32,
}

pub struct Store {
    server: Server,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Bytes and ETag.
    objects: BTreeMap<String, (Bytes, String)>,
    uploads: writes::Uploads,
    switches: Switches,
    requests: u64,
}

impl Store {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        Self { server: Server::start(move |client| serve(client, shared.clone())), state }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// `http://127.0.0.1:PORT`. As a web server, it has its objects below `/bucket`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address())
    }

    pub fn variables(&self) -> BTreeMap<String, String> {
        super::variables(&self.endpoint())
    }

    pub fn put(&self, key: impl Into<String>, bytes: impl Into<Bytes>) {
        self.state.lock().unwrap().insert(&key.into(), bytes.into());
    }

    pub fn remove(&self, key: &str) {
        self.state.lock().unwrap().forget(key);
    }

    pub fn get(&self, key: &str) -> Option<Bytes> {
        self.state.lock().unwrap().objects.get(key).map(|(bytes, _)| bytes.clone())
    }

    /// Sorted.
    pub fn keys(&self) -> Vec<String> {
        self.state.lock().unwrap().objects.keys().cloned().collect()
    }

    /// The key of each upload in parts that was neither finished nor aborted.
    pub fn uploads(&self) -> Vec<String> {
        let uploads = &self.state.lock().unwrap().uploads;
        uploads
            .open
            .values()
            .map(|upload| &upload.key)
            .chain(uploads.loose.keys())
            .cloned()
            .collect()
    }

    /// Drops those uploads, as a lifecycle rule does.
    pub fn expire_uploads(&self) {
        let uploads = &mut self.state.lock().unwrap().uploads;
        uploads.open.clear();
        uploads.loose.clear();
    }

    pub fn change(&self, change: impl FnOnce(&mut Switches)) {
        change(&mut self.state.lock().unwrap().switches);
    }

    /// Of every kind, so far.
    pub fn requests(&self) -> u64 {
        self.state.lock().unwrap().requests
    }
}

async fn serve(mut client: Connection, state: Arc<Mutex<State>>) -> io::Result<()> {
    loop {
        let request = client.head().await?;
        let body = client.body(&request).await?;
        let reply = state.lock().unwrap().answer(&request, body);
        reply.send(&request, &mut client).await?;
    }
}

impl State {
    fn answer(&mut self, request: &Head, body: Bytes) -> Reply {
        self.requests += 1;
        let (bucket, key) = request.bucket_and_key();
        if let Some(refusal) = self.refusal(request) {
            refusal
        } else if bucket != BUCKET {
            Reply::error(404, "NoSuchBucket", "")
        } else if !matches!(request.method(), "GET" | "HEAD") || request.query("uploadId").is_some()
        {
            self.write(request, &key, body)
        } else if request.is_listing() {
            self.list(request)
        } else {
            self.get(request, &key)
        }
    }

    fn refusal(&self, request: &Head) -> Option<Reply> {
        // Real stores quote the request, secrets and all, so clients must not repeat the answer.
        let quoted = String::from_utf8_lossy(&request.raw);
        let lacks = |text: &str| !quoted.contains(text);
        let Switches { access_key, session_token, region, demand, .. } = &self.switches;
        if access_key.as_ref().is_some_and(|key| lacks(&format!("Credential={key}/"))) {
            Some(Reply::error(403, "InvalidAccessKeyId", &escaped(&quoted)))
        } else if session_token.is_some()
            && session_token.as_deref() != request.header("x-amz-security-token")
        {
            Some(Reply::error(400, "ExpiredToken", &escaped(&quoted)))
        } else if demand.as_deref().is_some_and(lacks) {
            Some(Reply::error(403, "AccessDenied", &escaped(&quoted)))
        } else {
            let region = region.as_ref().filter(|region| lacks(&format!("/{region}/s3/")))?;
            Some(Reply::error(301, "PermanentRedirect", "").with("x-amz-bucket-region", region))
        }
    }

    fn get(&self, request: &Head, key: &str) -> Reply {
        let Some((bytes, etag)) = self.objects.get(key) else {
            return Reply::error(404, "NoSuchKey", "");
        };
        let etag = self.quoted(etag);
        let condition = request.header("if-match").filter(|_| !self.switches.ignore_if_match);
        if condition.is_some_and(|wanted| wanted != etag || self.switches.weak_etags) {
            return Reply::error(412, "PreconditionFailed", "");
        }
        let size = bytes.len();
        let range = request.header("range").filter(|_| !self.switches.ignore_range);
        let mut reply = match range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-'))
        {
            None => Reply::new(200, bytes.clone()),
            Some(ends) => {
                let (start, end) = match (ends.0.parse::<usize>(), ends.1.parse::<usize>()) {
                    (Ok(first), Ok(last)) => (first, last.saturating_add(1).min(size)),
                    (Ok(first), Err(_)) => (first, size),
                    (Err(_), suffix) => (size.saturating_sub(suffix.unwrap_or(0)), size),
                };
                if start >= end {
                    return Reply::error(416, "InvalidRange", "");
                }
                Reply::new(206, bytes.slice(start..end))
                    .with("Content-Range", format!("bytes {start}-{}/{size}", end - 1))
            }
        };
        reply.headers.extend(self.uploads.metadata.get(key).into_iter().flatten().cloned());
        reply.with("ETag", etag).with("Last-Modified", MODIFIED)
    }

    fn list(&self, request: &Head) -> Reply {
        let azure = request.query("comp").is_some();
        let prefix = request.query("prefix").unwrap_or_default();
        let after = request.query(if azure { "marker" } else { "continuation-token" });
        let start = request.query(if azure { "startFrom" } else { "start-after" });
        let start = start.filter(|start| !self.switches.ignore_start_after && *start > prefix);
        let from = match (after.clone(), start) {
            (None, Some(start)) if azure => Bound::Included(start),
            (Some(key), _) | (None, Some(key)) => Bound::Excluded(key),
            (None, None) => Bound::Included(prefix.clone()),
        };
        let (one_level, mut previous) = (request.query("delimiter").is_some(), after);
        let mut rest = (self.objects.range((from, Bound::Unbounded)))
            .take_while(|(key, _)| key.starts_with(&prefix))
            .map(|(key, object)| match key[prefix.len()..].find('/').filter(|_| one_level) {
                Some(end) => (&key[..=prefix.len() + end], None),
                None => (&key[..], Some(object)),
            })
            .filter(|(key, _)| previous.replace((*key).to_owned()).as_deref() != Some(*key));
        let (mut entries, mut last) = (String::new(), String::new());
        for (key, object) in rest.by_ref().take(self.switches.page_size.unwrap_or(1000)) {
            last = escaped(key);
            let Some((bytes, etag)) = object else {
                entries += &match azure {
                    true => format!("<BlobPrefix><Name>{last}</Name></BlobPrefix>"),
                    false => format!("<CommonPrefixes><Prefix>{last}</Prefix></CommonPrefixes>"),
                };
                continue;
            };
            let size = bytes.len();
            entries += &if azure {
                format!(
                    "<Blob><Name>{last}</Name><Properties><Last-Modified>{MODIFIED}</Last-Modified>\
                     <Etag>{}</Etag><Content-Length>{size}</Content-Length></Properties></Blob>",
                    self.quoted(etag).replace('"', "")
                )
            } else {
                format!(
                    "<Contents><Key>{last}</Key><LastModified>2026-01-01T00:00:00.000Z\
                     </LastModified><ETag>{}</ETag><Size>{size}</Size></Contents>",
                    escaped(&self.quoted(etag))
                )
            };
        }
        let more = rest.next().is_some();
        let token = if more { last.as_str() } else { "" };
        let document = if azure {
            format!(
                "<EnumerationResults><Blobs>{entries}</Blobs><NextMarker>{token}</NextMarker>\
                 </EnumerationResults>"
            )
        } else {
            let token = format!("<NextContinuationToken>{token}</NextContinuationToken>");
            format!(
                "<ListBucketResult><IsTruncated>{more}</IsTruncated>{entries}{}</ListBucketResult>",
                if more { token.as_str() } else { "" }
            )
        };
        Reply::new(200, format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{document}"))
    }

    fn quoted(&self, etag: &str) -> String {
        format!("{}\"{etag}\"", if self.switches.weak_etags { "W/" } else { "" })
    }
}

const MODIFIED: &str = "Thu, 01 Jan 2026 00:00:00 GMT";

fn etag_of(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..32].to_owned()
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A server that answers every request with the same bytes, HTTP or not, and then hangs up.
pub struct Canned(Server);

impl Canned {
    pub fn start(answer: impl Into<Bytes>) -> Self {
        let answer = answer.into();
        Self(Server::start(move |mut client| {
            let answer = answer.clone();
            async move {
                client.head().await?;
                client.send(&answer, &[]).await
            }
        }))
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.0.address)
    }
}
