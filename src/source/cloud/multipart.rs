//! Uploads in parts: S3's protocol, which Google Cloud Storage shares, and Azure's blocks.
//!
//! An upload is named by a mark of ours and the store's own id. The mark becomes metadata of the
//! object, which is how an upload that the store has forgotten is known to have finished.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Method, header};
use quick_xml::escape::partial_escape;
use reqwest::Response;

use super::{
    call::{Call, checksum},
    refusal::{HttpRefusal, invalid_response},
    transport::read_body,
    write::ObjectWriter,
    xml::each_element,
};
use crate::{
    Error, ErrorKind, Result,
    source::{
        Progress,
        address::Cloud,
        rules,
        sink::{Body, UploadPart, Whole, new_mark, split_upload},
    },
};

/// Several times a page of a thousand parts.
const LARGEST_ANSWER: usize = 4 << 20;
/// Times that the parts' tags are asked for again. Late hedges may land one after another.
const CORRECTIONS: usize = 3;
/// Stands between a part's ETag and its checksum in a tag.
const AND: char = ' ';

impl ObjectWriter<'_> {
    pub(super) async fn begin(&self) -> Result<String> {
        let mark = new_mark();
        if self.cloud() == Cloud::Azure {
            return Ok(mark + "-");
        }
        let mut call =
            Call::new(Method::POST).query("uploads", "").header(self.mark_header(), &mark);
        if self.bucket.account().checksums {
            call = call.header("x-amz-checksum-algorithm", "CRC32C");
        }
        let body = self.text(self.demand(call).await?, &Progress::default()).await?;
        let mut id = String::new();
        let read = each_element(&body, "InitiateMultipartUploadResult", |path, text| {
            if path == "/UploadId" {
                id = text.to_owned();
            }
            Some(())
        });
        match read {
            Some(()) if is_plain(&id) => Ok(format!("{mark}-{id}")),
            _ => Err(self.nonsense("no upload's id")),
        }
    }

    pub(super) async fn part(&self, part: UploadPart<'_>, body: &Body) -> Result<String> {
        let (mark, id) = self.split(part.upload)?;
        if self.cloud() == Cloud::Azure {
            let block = block_id(mark, part.number as usize);
            self.demand(Call::put(body).query("comp", "block").query("blockid", block)).await?;
            return Ok(body.len.to_string());
        }
        let call = Call::put(body).query("partNumber", part.number + 1).query("uploadId", id);
        let answer = self.demand(call).await?;
        let etag = answer.headers().get(header::ETAG).and_then(|etag| etag.to_str().ok());
        let etag = etag.filter(|etag| is_plain(etag)).ok_or_else(|| self.nonsense("no ETag"))?;
        Ok(checksum(body).map_or_else(|| etag.to_owned(), |sum| format!("{etag}{AND}{sum}")))
    }

    pub(super) async fn finish(&self, whole: Whole<'_>, progress: &Progress) -> Result<()> {
        let (mark, id) = self.split(whole.upload)?;
        if self.cloud() == Cloud::Azure {
            // "Latest" also takes a block that is committed, so this can be sent twice.
            let blocks: String = (0..whole.tags.len())
                .map(|number| format!("<Latest>{}</Latest>", block_id(mark, number)))
                .collect();
            let list = format!(
                "<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>"
            );
            let call = Call::new(Method::PUT).query("comp", "blocklist").xml(list);
            return self.demand(call).await.map(drop);
        }
        let mut outcome = self.complete(id, whole.tags, progress).await?;
        for _ in 0..CORRECTIONS {
            if !outcome.as_ref().is_err_and(|refusal| refusal.code == "InvalidPart") {
                break;
            }
            let Some(tags) = self.current_tags(id, whole.tags, progress).await? else { break };
            outcome = self.complete(id, &tags, progress).await?;
        }
        let Err(refusal) = outcome else { return Ok(()) };
        let error = self.refused(&refusal);
        let is_ours = |object: Response| {
            object.headers().get(self.mark_header()).is_some_and(|found| found == mark)
        };
        if error.kind() == ErrorKind::NotFound && self.look().await?.is_some_and(is_ours) {
            return Ok(());
        }
        Err(error)
    }

    pub(super) async fn abort(&self, upload: &str) -> Result<()> {
        match self.split(upload) {
            // Azure has no such request. It drops a blob's loose blocks after a week.
            Ok((_, id)) if self.cloud() != Cloud::Azure => {
                self.remove(Call::new(Method::DELETE).query("uploadId", id)).await
            }
            _ => Ok(()),
        }
    }

    async fn complete(
        &self,
        id: &str,
        tags: &[String],
        progress: &Progress,
    ) -> Result<Result<(), HttpRefusal>> {
        let mut list = String::from("<CompleteMultipartUpload>");
        for (number, tag) in (1..).zip(tags) {
            let tag = partial_escape(tag.as_str());
            let (etag, sum) = tag.split_once(AND).unwrap_or((&tag, ""));
            list += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag>");
            if !sum.is_empty() {
                list += &format!("<ChecksumCRC32C>{sum}</ChecksumCRC32C>");
            }
            list += "</Part>";
        }
        list += "</CompleteMultipartUpload>";
        let call = Call::new(Method::POST).query("uploadId", id).xml(list);
        let answer = match self.ask(call).await? {
            Ok(answer) => answer,
            Err(refusal) => return Ok(Err(refusal)),
        };
        // S3 says 200 at once, sends spaces while it works, and only then says how it went.
        let body = self.text(answer, progress).await?;
        let failed = || HttpRefusal::of(500, &Default::default(), &body);
        Ok(each_element(&body, "CompleteMultipartUploadResult", |_, _| Some(())).ok_or_else(failed))
    }

    /// A hedge that lost may still replace its part. The bytes are the same, but in an encrypted
    /// bucket the ETag is not. `None` if the store will not say what it holds.
    async fn current_tags(
        &self,
        id: &str,
        tags: &[String],
        progress: &Progress,
    ) -> Result<Option<Vec<String>>> {
        let (mut tags, mut after) = (tags.to_vec(), 0);
        loop {
            let call =
                Call::new(Method::GET).query("part-number-marker", after).query("uploadId", id);
            let Ok(answer) = self.ask(call).await? else { return Ok(None) };
            let body = self.text(answer, progress).await?;
            let Some((parts, is_truncated)) = parse_parts(&body) else { return Ok(None) };
            let before = after;
            for (part_number, e_tag) in parts {
                if let Some(tag) = tags.get_mut(part_number.wrapping_sub(1)) {
                    tag.replace_range(..tag.find(AND).unwrap_or(tag.len()), &e_tag);
                    after = after.max(part_number);
                }
            }
            if !is_truncated || after == before {
                return Ok(Some(tags));
            }
        }
    }

    async fn text(&self, mut answer: Response, progress: &Progress) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        let read = read_body(&mut answer, &mut body, LARGEST_ANSWER, |len| progress.advance(len));
        read.await.map_err(|cause| self.cannot(&cause))?;
        if body.len() > LARGEST_ANSWER {
            return Err(self.nonsense("an answer without end"));
        }
        Ok(body)
    }

    /// Without an id, a request about an upload would be taken for one about the object.
    fn split<'u>(&self, upload: &'u str) -> Result<(&'u str, &'u str)> {
        split_upload(upload)
            .filter(|(_, id)| self.cloud() == Cloud::Azure || is_plain(id))
            .ok_or_else(|| rules::lost_upload(&self.object))
    }

    fn mark_header(&self) -> &'static str {
        match self.cloud() {
            Cloud::Google => "x-goog-meta-tailcut-upload",
            _ => "x-amz-meta-tailcut-upload",
        }
    }

    fn nonsense(&self, what: &str) -> Error {
        invalid_response(self.verb, &self.object, what)
    }
}

/// The number and ETag of each part on a page, and whether more pages follow.
fn parse_parts(body: &[u8]) -> Option<(Vec<(usize, String)>, bool)> {
    let (mut parts, mut number, mut etag, mut is_truncated) = (Vec::new(), None, None, false);
    each_element(body, "ListPartsResult", |path, text| {
        match path {
            "/Part/PartNumber" => number = text.trim().parse().ok(),
            "/Part/ETag" => etag = Some(text.to_owned()),
            "/Part" => parts.push((number.take()?, etag.take()?)),
            "/IsTruncated" => is_truncated = !matches!(text.trim(), "false" | "0"),
            _ => {}
        }
        Some(())
    })?;
    Some((parts, is_truncated))
}

/// Whether a word from the store is fit for a journal and a request.
fn is_plain(word: &str) -> bool {
    (1..2048).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_graphic())
}

/// All of a blob's ids must have the same length.
fn block_id(mark: &str, number: usize) -> String {
    STANDARD.encode(format!("{mark}{number:07}"))
}
