//! One page of a bucket's listing.

use std::collections::BTreeSet;

use super::{
    answer::{DATED, version_of},
    xml::each_element,
};
use crate::source::{Object, address::Cloud};

#[derive(Default)]
pub(super) struct Page {
    /// Under their whole keys in the bucket.
    pub(super) objects: Vec<Object>,
    /// With their final `/`, where one level was asked for.
    pub(super) folders: Vec<String>,
    /// The keys that the store says are in an archive, and not restored.
    pub(super) archived: BTreeSet<String>,
    /// Asks for the next page.
    pub(super) token: Option<String>,
}

/// What has been read of an object so far.
#[derive(Default)]
struct PartialObject {
    key: Option<String>,
    size: Option<u64>,
    version: String,
    modified: String,
    is_folder: bool,
    is_archived: bool,
    is_restored: bool,
}

impl PartialObject {
    fn take_object(&mut self) -> Option<Object> {
        let (mut key, size) = (self.key.take()?, self.size.take()?);
        if self.is_folder && !key.ends_with('/') {
            key.push('/');
        }
        let mut version = std::mem::take(&mut self.version);
        if version.is_empty() && !self.modified.is_empty() {
            version = format!("{DATED}{}", self.modified);
        }
        self.modified.clear();
        (self.is_folder, self.is_archived, self.is_restored) = (false, false, false);
        Some(Object::new(key, size, version))
    }
}

/// `None` unless `body` is a whole listing. A login page must not pass for an empty bucket, nor a
/// page without its token for the last.
pub(super) fn parse(cloud: Cloud, body: &[u8]) -> Option<Page> {
    let (mut page, mut entry) = (Page::default(), PartialObject::default());
    let (mut is_truncated, mut has_list) = (false, cloud != Cloud::Azure);
    let (root, token) = match cloud {
        Cloud::S3 | Cloud::Google => ("ListBucketResult", "/NextContinuationToken"),
        Cloud::Azure => ("EnumerationResults", "/NextMarker"),
    };
    each_element(body, root, |path, text| {
        match path {
            "/Contents/Key" | "/Blobs/Blob/Name" => entry.key = Some(text.to_owned()),
            "/Contents/Size" | "/Blobs/Blob/Properties/Content-Length" => {
                entry.size = Some(text.trim().parse().ok()?)
            }
            "/Contents/ETag" | "/Blobs/Blob/Properties/Etag" => entry.version = version_of(text),
            "/Contents/LastModified" | "/Blobs/Blob/Properties/Last-Modified" => {
                text.clone_into(&mut entry.modified)
            }
            // Set where an account has real folders.
            "/Blobs/Blob/Properties/ResourceType" => entry.is_folder |= text == "directory",
            // Hadoop, AzCopy and blobfuse stand an empty blob in for a folder.
            _ if path.eq_ignore_ascii_case("/Blobs/Blob/Metadata/hdi_isfolder") => {
                entry.is_folder |= text.eq_ignore_ascii_case("true")
            }
            "/Contents/StorageClass" | "/Blobs/Blob/Properties/AccessTier" => {
                entry.is_archived = matches!(text, "GLACIER" | "DEEP_ARCHIVE" | "Archive")
            }
            "/Contents/RestoreStatus/RestoreExpiryDate" => entry.is_restored = true,
            "/Contents" | "/Blobs/Blob" => {
                let is_archived = entry.is_archived && !entry.is_restored;
                let object = entry.take_object()?;
                if is_archived && !object.key.ends_with('/') {
                    page.archived.insert(object.key.clone());
                }
                page.objects.push(object)
            }
            "/CommonPrefixes/Prefix" | "/Blobs/BlobPrefix/Name" => {
                page.folders.push(text.to_owned())
            }
            _ if path == token && !text.is_empty() => page.token = Some(text.to_owned()),
            "/IsTruncated" => is_truncated = !matches!(text.trim(), "false" | "0"),
            "/Blobs" => has_list = true,
            _ => {}
        }
        Some(())
    })?;
    (has_list && (page.token.is_some() || !is_truncated)).then_some(page)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_listing_is_a_page() {
        for body in [
            "",
            "<html><body>Sign in</body></html>",
            "<ListBucketResult><Contents><Key>a</Key><Size>1</Size></Contents>",
            "<ListBucketResult><Contents><Key>a</Key></Contents></ListBucketResult>",
            "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        ] {
            assert!(parse(Cloud::S3, body.as_bytes()).is_none(), "{body}");
        }
        assert!(parse(Cloud::S3, b"<ListBucketResult/>").is_some());
    }

    #[test]
    fn a_key_keeps_its_spaces_and_escapes() {
        let body = "<ListBucketResult xmlns=\"x\">\n <Contents>\n <Key> a&amp;&#xD;<![CDATA[<b>]]> </Key>\
            <Owner><ID>1</ID></Owner><ETag>&quot;e&#34;</ETag><Size>7</Size></Contents>\
            </ListBucketResult>";
        let page = parse(Cloud::S3, body.as_bytes()).unwrap();
        assert_eq!(page.objects, [Object::new(" a&\r<b> ", 7, "e")]);
    }

    #[test]
    fn an_azure_folder_is_a_marker() {
        let body = "\u{feff}<?xml version=\"1.0\"?><EnumerationResults ContainerName=\"c\"><Blobs>\
            <Blob><Name>cats</Name><Properties><Content-Length>0</Content-Length>\
            <ResourceType>directory</ResourceType></Properties></Blob></Blobs><NextMarker/>\
            </EnumerationResults>";
        let page = parse(Cloud::Azure, body.as_bytes()).unwrap();
        assert_eq!((page.objects, page.token), (vec![Object::new("cats/", 0, "")], None));
    }
}
