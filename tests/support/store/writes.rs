//! What the mock store does with requests that change it.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;

use super::{
    super::wire::{Head, Reply},
    State, escaped, etag_of,
};

const SMALLEST_PART: usize = 5 << 20;
const MARKS: [&str; 2] = ["x-amz-meta-tailcut-upload", "x-goog-meta-tailcut-upload"];

pub(super) type Metadata = Vec<(&'static str, String)>;

#[derive(Default)]
pub(super) struct Uploads {
    /// By id.
    pub(super) open: BTreeMap<String, Upload>,
    /// Azure's blocks, by blob and id.
    pub(super) loose: BTreeMap<String, BTreeMap<String, Bytes>>,
    pub(super) committed: BTreeMap<String, BTreeMap<String, Bytes>>,
    pub(super) metadata: BTreeMap<String, Metadata>,
}

pub(super) struct Upload {
    pub(super) key: String,
    metadata: Metadata,
    checksums: bool,
    parts: BTreeMap<u32, Part>,
}

struct Part {
    bytes: Bytes,
    etag: String,
    checksum: Option<String>,
}

impl State {
    pub(super) fn write(&mut self, request: &Head, key: &str, body: Bytes) -> Reply {
        if self.switches.read_only {
            return Reply::error(403, "AccessDenied", "");
        }
        if request.header("transfer-encoding").is_some() {
            return Reply::error(411, "MissingContentLength", "");
        }
        if let Some(said) = request.header("x-amz-checksum-crc32c") {
            if self.switches.reject_checksums {
                return Reply::error(501, "NotImplemented", "");
            }
            let damaged = spend(&mut self.switches.damaged_bodies);
            if damaged || said != STANDARD.encode(crc_fast::crc32_iscsi(&body).to_be_bytes()) {
                return Reply::error(400, "BadDigest", "");
            }
        }
        if let Some(id) = request.query("uploadId") {
            return self.multipart(request, key, &id, body);
        }
        match (request.method(), request.query("comp").as_deref()) {
            ("POST", None) if request.query("uploads").is_some() => self.begin(request, key),
            ("PUT", None) => self.put(request, key, body),
            ("PUT", Some("block")) => {
                let id = request.query("blockid").unwrap_or_default();
                self.uploads.loose.entry(key.into()).or_default().insert(id, body);
                Reply::new(201, "")
            }
            ("PUT", Some("blocklist")) => self.commit_blocks(key, &body),
            ("DELETE", None) => match self.forget(key) {
                // Only S3 does not mind.
                false if request.header("x-amz-date").is_none() => {
                    Reply::error(404, "NoSuchKey", "")
                }
                _ => Reply::new(204, ""),
            },
            _ => Reply::error(405, "MethodNotAllowed", ""),
        }
    }

    /// Says whether the object was there.
    pub(super) fn forget(&mut self, key: &str) -> bool {
        self.uploads.metadata.remove(key);
        self.uploads.committed.remove(key);
        self.objects.remove(key).is_some()
    }

    pub(super) fn insert(&mut self, key: &str, bytes: Bytes) -> Reply {
        self.forget(key);
        let etag = etag_of(&bytes);
        let reply = Reply::new(200, "").with("ETag", self.quoted(&etag));
        self.objects.insert(key.into(), (bytes, etag));
        reply
    }

    fn put(&mut self, request: &Head, key: &str, body: Bytes) -> Reply {
        let azure = request.header("x-ms-version").is_some();
        if azure && request.header("x-ms-blob-type") != Some("BlockBlob") {
            return Reply::error(400, "MissingRequiredHeader", "");
        }
        let conditional = request.header("if-none-match") == Some("*")
            || request.header("x-goog-if-generation-match") == Some("0");
        if conditional && !self.switches.ignore_if_none_match {
            if self.switches.reject_if_none_match {
                return Reply::error(501, "NotImplemented", "");
            } else if spend(&mut self.switches.conflicts) {
                return Reply::error(409, "ConditionalRequestConflict", "");
            } else if self.objects.contains_key(key) && azure {
                return Reply::error(409, "BlobAlreadyExists", "");
            } else if self.objects.contains_key(key) {
                return Reply::error(412, "PreconditionFailed", "");
            }
        }
        self.insert(key, body)
    }

    fn begin(&mut self, request: &Head, key: &str) -> Reply {
        let id = format!("an+id/{}=", self.requests);
        let mark = |name: &&'static str| Some((*name, request.header(name)?.to_owned()));
        let upload = Upload {
            key: key.into(),
            metadata: MARKS.iter().filter_map(mark).collect(),
            checksums: request.header("x-amz-checksum-algorithm").is_some(),
            parts: BTreeMap::new(),
        };
        self.uploads.open.insert(id.clone(), upload);
        document("InitiateMultipartUploadResult", &format!("<UploadId>{id}</UploadId>"))
    }

    fn multipart(&mut self, request: &Head, key: &str, id: &str, body: Bytes) -> Reply {
        let Some(upload) = self.uploads.open.get_mut(id).filter(|upload| upload.key == key) else {
            return Reply::error(404, "NoSuchUpload", "");
        };
        let number = |name| request.query(name).and_then(|number| number.parse::<u32>().ok());
        match (request.method(), number("partNumber")) {
            ("PUT", Some(number @ 1..=10_000)) => {
                let checksum = request.header("x-amz-checksum-crc32c").map(str::to_owned);
                if checksum.is_some() != upload.checksums {
                    return Reply::error(400, "InvalidRequest", "");
                }
                // As in an encrypted bucket, the same bytes get another ETag each time.
                let etag = format!("\"{:032x}\"", self.requests);
                upload.parts.insert(number, Part { bytes: body, etag: etag.clone(), checksum });
                Reply::new(200, "").with("ETag", etag)
            }
            ("GET", None) => {
                let mut rest = upload.parts.range(number("part-number-marker").unwrap_or(0) + 1..);
                let mut page = String::new();
                for (number, part) in rest.by_ref().take(self.switches.page_size.unwrap_or(1000)) {
                    let etag = escaped(&part.etag);
                    page += &format!(
                        "<Part><PartNumber>{number}</PartNumber><ETag>{etag}</ETag></Part>"
                    );
                }
                let more = rest.next().is_some();
                document("ListPartsResult", &format!("<IsTruncated>{more}</IsTruncated>{page}"))
            }
            ("POST", None) if spend(&mut self.switches.failed_finishes) => {
                Reply::new(200, "  <Error><Code>InternalError</Code></Error>")
            }
            ("POST", None) => match upload.assemble(&String::from_utf8_lossy(&body)) {
                Ok(bytes) => {
                    let metadata = std::mem::take(&mut upload.metadata);
                    self.uploads.open.remove(id);
                    self.insert(key, bytes);
                    self.uploads.metadata.insert(key.into(), metadata);
                    document("CompleteMultipartUploadResult", "<ETag>whole</ETag>")
                }
                Err(code) => Reply::error(400, code, ""),
            },
            ("DELETE", None) => {
                self.uploads.open.remove(id);
                Reply::new(204, "")
            }
            _ => Reply::error(400, "InvalidArgument", ""),
        }
    }

    fn commit_blocks(&mut self, key: &str, list: &[u8]) -> Reply {
        let (list, Uploads { loose, committed, .. }) =
            (String::from_utf8_lossy(list), &self.uploads);
        let block = |id: &str| {
            let bytes = [loose, committed].iter().find_map(|blobs| blobs.get(key)?.get(id))?;
            Some((id.to_owned(), bytes.clone()))
        };
        let Some(blocks) = elements(&list, "Latest").map(block).collect::<Option<Vec<_>>>() else {
            return Reply::error(400, "InvalidBlockList", "");
        };
        let pieces: Vec<&[u8]> = blocks.iter().map(|(_, bytes)| &bytes[..]).collect();
        let reply = self.insert(key, pieces.concat().into());
        self.uploads.loose.remove(key);
        self.uploads.committed.insert(key.into(), blocks.into_iter().collect());
        reply
    }
}

impl Upload {
    fn assemble(&self, list: &str) -> Result<Bytes, &'static str> {
        let mut pieces: Vec<&[u8]> = Vec::new();
        for named in elements(list, "Part") {
            let field = |name| elements(named, name).next();
            let stored =
                field("PartNumber").and_then(|number| self.parts.get(&number.parse().ok()?));
            let part = stored
                .filter(|part| field("ETag") == Some(&part.etag))
                .filter(|part| field("ChecksumCRC32C") == part.checksum.as_deref())
                .ok_or("InvalidPart")?;
            if pieces.last().is_some_and(|before| before.len() < SMALLEST_PART) {
                return Err("EntityTooSmall");
            }
            pieces.push(&part.bytes);
        }
        if pieces.is_empty() { Err("MalformedXML") } else { Ok(pieces.concat().into()) }
    }
}

/// What each element of this name holds.
fn elements<'a>(xml: &'a str, name: &str) -> std::vec::IntoIter<&'a str> {
    let (open, close) = (format!("<{name}>"), format!("</{name}>"));
    let found = xml.split(&open).skip(1).filter_map(|rest| Some(rest.split_once(&close)?.0));
    found.collect::<Vec<_>>().into_iter()
}

fn document(root: &str, content: &str) -> Reply {
    Reply::new(
        200,
        format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{root}>{content}</{root}>"),
    )
}

/// Takes one from a count of faults to come, if any is left.
fn spend(left: &mut u32) -> bool {
    left.checked_sub(1).map(|less| *left = less).is_some()
}
