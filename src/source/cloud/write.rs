//! Writes to a bucket: whole objects, deletions and the listings that go with them.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use http::Method;
use object_store::path::Path;
use reqwest::Response;

use super::{
    answer::time,
    bucket::Bucket,
    call::Call,
    refusal::{HttpRefusal, cannot},
};
use crate::{
    Error, ErrorKind, Result,
    policy::request::{
        split::{PageRequest, Start},
        upload::PartRule,
    },
    source::{
        Body, Children, Existing, NewObject, Object, Progress, Sink, Time, UploadPart, Whole,
        address::Cloud, rules,
    },
    sys::Lock,
};

/// A listing that began within this time saves asking for the store's clock.
const FRESH: Duration = Duration::from_secs(1);

/// An object that is being written.
pub(super) struct ObjectWriter<'a> {
    pub(super) bucket: &'a Bucket,
    pub(super) object: String,
    path: Path,
    pub(super) verb: &'static str,
}

impl<'a> ObjectWriter<'a> {
    fn new(bucket: &'a Bucket, key: &str, verb: &'static str) -> Result<Self> {
        let object = bucket.shown(key);
        let path = bucket.path(key).map_err(|flaw| rules::bad_key(&object, flaw))?;
        Ok(Self { bucket, object, path, verb })
    }

    pub(super) fn cloud(&self) -> Cloud {
        self.bucket.address.cloud
    }

    /// The answer if it is a success, and else what the store said.
    pub(super) async fn ask(&self, call: Call) -> Result<Result<Response, HttpRefusal>> {
        let answer =
            self.bucket.call(&self.path, call).await.map_err(|cause| self.cannot(&cause))?;
        Ok(if answer.status().is_success() {
            Ok(answer)
        } else {
            Err(HttpRefusal::read(answer).await)
        })
    }

    pub(super) async fn demand(&self, call: Call) -> Result<Response> {
        self.ask(call).await?.map_err(|refusal| self.refused(&refusal))
    }

    /// The answer to a HEAD, if the object is there and may be seen.
    pub(super) async fn look(&self) -> Result<Option<Response>> {
        match self.ask(Call::new(Method::HEAD)).await?.map_err(|refusal| self.refused(&refusal)) {
            Err(error) if error.is_transient() => Err(error),
            answer => Ok(answer.ok()),
        }
    }

    pub(super) fn cannot(&self, cause: &Error) -> Error {
        cannot(self.verb, &self.object, cause)
    }

    pub(super) fn refused(&self, refusal: &HttpRefusal) -> Error {
        let (kind, cause) = match (refusal.status, refusal.code.as_str()) {
            (_, "NoSuchUpload" | "InvalidPart" | "InvalidBlockList") => {
                return rules::lost_upload(&self.object);
            }
            (_, "BadDigest" | "XAmzContentChecksumMismatch" | "IncompleteBody") => {
                (ErrorKind::Unavailable, "the bytes were damaged on the way; check the network")
            }
            (409, "" | "ConditionalRequestConflict" | "OperationAborted") => {
                (ErrorKind::Unavailable, "another write to it is under way; try again")
            }
            (412, _) => (ErrorKind::PermissionDenied, "it is leased or locked; release it"),
            (501, _) | (_, "NotImplemented") if self.bucket.account().checksums => (
                ErrorKind::InvalidInput,
                "the store does not implement the request; try \
                 AWS_REQUEST_CHECKSUM_CALCULATION=when_required",
            ),
            _ => {
                let remedy = self.bucket.remedy("write there");
                return self.bucket.refused(refusal, self.verb, &self.object, &remedy);
            }
        };
        self.cannot(&Error::new(kind, cause))
    }

    async fn put(&self, body: &Body, existing: Existing) -> Result<bool> {
        let call = || match self.cloud() {
            Cloud::Azure => Call::put(body).header("x-ms-blob-type", "BlockBlob"),
            Cloud::S3 | Cloud::Google => Call::put(body),
        };
        if existing != Existing::Replace {
            // Some stores ignore the condition.
            if existing == Existing::Keep && self.look().await?.is_some() {
                return Ok(false);
            }
            let conditional = match self.cloud() {
                Cloud::Google => call().header("x-goog-if-generation-match", 0),
                Cloud::S3 | Cloud::Azure => call().header("if-none-match", "*"),
            };
            let Err(refusal) = self.ask(conditional).await? else { return Ok(true) };
            match (refusal.status, refusal.code.as_str()) {
                (304 | 412, _) | (409, "BlobAlreadyExists") => return Ok(false),
                (501, _) | (_, "NotImplemented") => {}
                _ => return Err(self.refused(&refusal)),
            }
        }
        self.demand(call()).await.map(|_| true)
    }

    /// Sends a DELETE, for which an absent thing is no error.
    pub(super) async fn remove(&self, call: Call) -> Result<()> {
        match self.ask(call).await? {
            Err(refusal) if refusal.status != 404 => Err(self.refused(&refusal)),
            _ => Ok(()),
        }
    }
}

impl Bucket {
    /// What lies in `folder`: one level under bare names, or all under whole keys. Names that no
    /// request can reach are left out.
    async fn gather(&self, folder: &str, one_level: bool, progress: Progress) -> Result<Children> {
        let prefix = match folder {
            "" => self.address.prefix.clone(),
            _ => format!("{}/", ObjectWriter::new(self, folder, "list")?.path),
        };
        let root = if one_level { &prefix } else { &self.address.prefix };
        let below = |key: &str| {
            let key = key.strip_prefix(root)?;
            (rules::flaw(key).is_none() && Path::parse(key).is_ok()).then(|| key.to_owned())
        };
        let (mut found, mut request) =
            (Children::default(), PageRequest::first(prefix.clone(), one_level));
        loop {
            let page = self.page(&request, &progress).await?;
            found
                .folders
                .extend(page.folders.iter().filter_map(|key| below(key.strip_suffix('/')?)));
            for object in page.objects {
                found.objects.extend(below(&object.key).map(|key| Object { key, ..object }));
            }
            let Some(token) = page.token else { return Ok(found) };
            request.start = Start::Token(token);
        }
    }
}

#[async_trait]
impl Sink for Bucket {
    fn wants_checksums(&self) -> bool {
        self.account().checksums
    }

    fn parts(&self) -> PartRule {
        let is_r2 = |at: &String| at.contains(".r2.cloudflarestorage.com");
        if self.account().at.as_ref().is_some_and(is_r2) { PartRule::Equal } else { PartRule::Any }
    }

    async fn put(&self, object: NewObject<'_>, body: Body, existing: Existing) -> Result<bool> {
        let target = ObjectWriter::new(self, object.key, "write")?;
        self.with_renewal(|| target.put(&body, existing)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let target = ObjectWriter::new(self, key, "delete")?;
        self.with_renewal(|| target.remove(Call::new(Method::DELETE))).await
    }

    async fn tree(&self, folder: &str, progress: Progress) -> Result<Vec<Object>> {
        Ok(self.gather(folder, false, progress).await?.objects)
    }

    async fn children(&self, folder: &str, progress: Progress) -> Result<Children> {
        self.gather(folder, true, progress).await
    }

    async fn begin(&self, object: NewObject<'_>) -> Result<String> {
        let target = ObjectWriter::new(self, object.key, "write")?;
        self.with_renewal(|| target.begin()).await
    }

    async fn part(&self, part: UploadPart<'_>, body: Body) -> Result<String> {
        let target = ObjectWriter::new(self, part.key, "write")?;
        self.with_renewal(|| target.part(part, &body)).await
    }

    async fn finish(&self, whole: Whole<'_>, progress: Progress) -> Result<()> {
        let target = ObjectWriter::new(self, whole.key, "write")?;
        self.with_renewal(|| target.finish(whole, &progress)).await
    }

    async fn abort(&self, key: &str, upload: &str) -> Result<()> {
        let target = ObjectWriter::new(self, key, "discard the upload of")?;
        self.with_renewal(|| target.abort(upload)).await
    }

    /// A refusal has a date too.
    async fn time(&self, key: &str) -> Result<Option<Time>> {
        if let Some((_, time)) = self.last_time.locked().take().filter(|it| it.0.elapsed() < FRESH)
        {
            return Ok(time);
        }
        let (target, asked) = (ObjectWriter::new(self, key, "read")?, SystemTime::now());
        let answer = self.call(&target.path, Call::new(Method::HEAD)).await;
        Ok(time(&answer.map_err(|cause| target.cannot(&cause))?, asked))
    }
}
