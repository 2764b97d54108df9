//! One request that changes a bucket.
//!
//! `object_store` holds a body in memory, hashes it, and shows neither its progress nor the answer.
//! So it only drafts a request for the object, which settles the address, the credentials and the
//! encryption. The draft is then made into the request that is wanted, and signed again.

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, HeaderValue, Method, header};
use object_store::{
    GetOptions, PutOptions, PutPayload,
    client::{HttpRequest, HttpRequestBody},
    path::Path,
};
use reqwest::Response;
use url::Url;

use super::{account::Signature, bucket::Bucket};
use crate::{
    Error, ErrorKind, Result,
    source::{Progress, address::Cloud, sink::Body},
};

/// Only a request to a bucket of S3 Express has this header.
const EXPRESS: &str = "x-amz-s3session-token";

#[derive(Default)]
pub(super) struct Call {
    method: Method,
    query: Vec<(&'static str, String)>,
    headers: Vec<(&'static str, String)>,
    body: reqwest::Body,
    progress: Progress,
}

impl Call {
    pub(super) fn new(method: Method) -> Self {
        Self { method, ..Self::default() }
    }

    /// A PUT of these bytes.
    pub(super) fn put(body: &Body) -> Self {
        let mut call = Self::new(Method::PUT).header("content-length", body.len);
        call.progress = body.progress.clone();
        if body.len > 0 {
            call.body = reqwest::Body::wrap_stream((body.pieces)());
        }
        call.headers.extend(checksum(body).map(|sum| ("x-amz-checksum-crc32c", sum)));
        call
    }

    pub(super) fn query(mut self, name: &'static str, value: impl ToString) -> Self {
        self.query.push((name, value.to_string()));
        self
    }

    pub(super) fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub(super) fn xml(self, text: String) -> Self {
        let call =
            self.header("content-type", "application/xml").header("content-length", text.len());
        Self { body: text.into(), ..call }
    }
}

impl Bucket {
    /// The store's answer, whatever its status. The error is only a cause.
    pub(super) async fn call(&self, path: &Path, call: Call) -> Result<Response> {
        let signer = &self.account().signer;
        // Any write but a step of an upload under way settles how the object is encrypted.
        let creates_object = matches!(call.method, Method::PUT | Method::POST)
            && call.query.iter().all(|(name, _)| *name != "uploadId");
        // Only S3 has settings that a PUT carries and a GET does not.
        let (mut url, drafted) = if creates_object && self.address.cloud == Cloud::S3 {
            let options = |extensions| PutOptions { extensions, ..PutOptions::default() };
            self.sign(|capture| signer.put_opts(path, PutPayload::new(), options(capture))).await?
        } else {
            let options = |extensions| GetOptions { extensions, ..GetOptions::default() };
            self.sign(|capture| signer.get_opts(path, options(capture))).await?
        };
        let signed = drafted.contains_key(header::AUTHORIZATION) || url.query().is_some();
        url.set_query(None);
        if !call.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&call.query);
        }
        let mut request = self.request(&url, &drafted, &call).map_err(|_| unusable())?;
        if signed {
            self.sign_again(&mut request, &drafted).await?;
        }
        let request = request.map(|_| call.body).try_into().map_err(|_| unusable())?;
        self.account().transport.send(request, &call.progress).await
    }

    /// A drafted listing that also asks which objects are restored from an archive, or stand for folders.
    pub(super) async fn with_attributes(
        &self,
        mut url: Url,
        mut drafted: HeaderMap,
    ) -> Result<(Url, HeaderMap)> {
        match self.address.cloud {
            Cloud::S3 if !drafted.contains_key(EXPRESS) => {
                drafted.insert(
                    "x-amz-optional-object-attributes",
                    HeaderValue::from_static("RestoreStatus"),
                );
            }
            Cloud::Azure => drop(url.query_pairs_mut().append_pair("include", "metadata")),
            _ => return Ok((url, drafted)),
        }
        if drafted.remove(header::AUTHORIZATION).is_none() {
            return Ok((url, drafted));
        }
        let request = http::Request::get(url.as_str()).body(HttpRequestBody::empty());
        let mut request = request.map_err(|_| unusable())?;
        request.headers_mut().clone_from(&drafted);
        self.sign_again(&mut request, &drafted).await?;
        Ok((url, request.into_parts().0.headers))
    }

    async fn sign_again(&self, request: &mut HttpRequest, drafted: &HeaderMap) -> Result<()> {
        self.account().signature.sign(request, drafted.contains_key(EXPRESS)).await.map_err(|_| {
            let message = "the credentials could not be renewed; check their source";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    fn request(&self, url: &Url, drafted: &HeaderMap, call: &Call) -> http::Result<HttpRequest> {
        let bearer = matches!(self.account().signature, Signature::Bearer { .. });
        let carried = |name: &str| match name {
            "authorization" => bearer,
            "x-ms-version" | "x-amz-request-payer" | "x-goog-user-project" => true,
            _ => name.contains("-encryption") && call.method != Method::DELETE,
        };
        let mut request = http::Request::builder().method(&call.method).uri(url.as_str());
        for (name, value) in drafted.iter().filter(|(name, _)| carried(name.as_str())) {
            request = request.header(name, value);
        }
        for (name, value) in &call.headers {
            request = request.header(*name, value);
        }
        let mut request = request.body(HttpRequestBody::empty())?;
        if call.method == Method::POST || (bearer && call.method == Method::DELETE) {
            request.headers_mut().entry(header::CONTENT_LENGTH).or_insert(0.into());
        }
        Ok(request)
    }
}

pub(super) fn checksum(body: &Body) -> Option<String> {
    body.crc32c.map(|crc| STANDARD.encode(crc.to_be_bytes()))
}

fn unusable() -> Error {
    Error::invalid("no request can carry its name; use a shorter one")
}
