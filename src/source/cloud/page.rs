//! One page of a bucket's listing.

use serde::Deserialize;

use super::answer::{DATED, version_of};
use crate::source::{Object, location::Cloud};

pub(super) struct Page {
    /// Under their whole keys in the bucket.
    pub(super) objects: Vec<Object>,
    /// With their final `/`, where one level was asked for.
    pub(super) folders: Vec<String>,
    /// Asks for the next page.
    pub(super) token: Option<String>,
}

/// `None` unless `body` is a whole listing. A login page must not pass for an empty bucket, nor a
/// page without its token for the last.
pub(super) fn parse(cloud: Cloud, body: &[u8]) -> Option<Page> {
    let (objects, folders, token) = match (cloud, quick_xml::de::from_reader(body).ok()?) {
        (Cloud::S3 | Cloud::Google, Document::ListBucketResult(page)) => {
            let token = page.next_continuation_token.filter(|token| !token.is_empty());
            if page.is_truncated && token.is_none() {
                return None;
            }
            let object = |entry: Entry| {
                Object::new(entry.key, entry.size, version(&entry.e_tag, &entry.last_modified))
            };
            let folders = page.common_prefixes.into_iter().map(|folder| folder.name).collect();
            (page.contents.into_iter().map(object).collect(), folders, token)
        }
        (Cloud::Azure, Document::EnumerationResults(page)) => {
            let object = |Blob { mut name, properties: about }| {
                if about.resource_type == "directory" {
                    name.push('/');
                }
                Object::new(name, about.size, version(&about.etag, &about.modified))
            };
            let token = page.next_marker.filter(|token| !token.is_empty());
            let folders = page.blobs.blob_prefix.into_iter().map(|folder| folder.name).collect();
            (page.blobs.blob.into_iter().map(object).collect(), folders, token)
        }
        _ => return None,
    };
    Some(Page { objects, folders, token })
}

fn version(etag: &str, modified: &str) -> String {
    let version = version_of(etag);
    if version.is_empty() && !modified.is_empty() { format!("{DATED}{modified}") } else { version }
}

#[derive(Deserialize)]
enum Document {
    ListBucketResult(Entries),
    EnumerationResults(Container),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entries {
    #[serde(default)]
    contents: Vec<Entry>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    key: String,
    size: u64,
    #[serde(default)]
    e_tag: String,
    #[serde(default)]
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blobs {
    #[serde(default)]
    blob: Vec<Blob>,
    #[serde(default)]
    blob_prefix: Vec<Folder>,
}

#[derive(Deserialize)]
struct Folder {
    #[serde(rename = "Prefix", alias = "Name")]
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(default)]
    etag: String,
    #[serde(default, rename = "Last-Modified")]
    modified: String,
    /// Set where an account has real folders.
    #[serde(default)]
    resource_type: String,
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
            "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        ] {
            assert!(parse(Cloud::S3, body.as_bytes()).is_none(), "{body}");
        }
        assert!(parse(Cloud::S3, b"<ListBucketResult/>").is_some());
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
