//! Turns an answer that is not a success into an error.

use std::{fmt::Display, time::Duration};

use reqwest::Response;

use super::{rate_limits::told_wait, transport::read_body};
use crate::{Error, ErrorKind, message::error::Hint, source::rules};

/// An error's code comes in its first few hundred bytes.
const EXPLANATION: usize = 4096;
const WAIT_FOR_EXPLANATION: Duration = Duration::from_secs(2);

/// What is kept of a refusal. The rest of its body may quote keys, tokens and signatures.
pub(super) struct HttpRefusal {
    pub(super) status: u16,
    /// The store's error code, which is empty if it gave none.
    pub(super) code: String,
    region: Option<String>,
    wait: Option<Duration>,
}

impl HttpRefusal {
    pub(super) async fn read(mut answer: Response) -> Self {
        let mut body = Vec::new();
        let reading = read_body(&mut answer, &mut body, EXPLANATION, drop);
        let _ = tokio::time::timeout(WAIT_FOR_EXPLANATION, reading).await;
        Self::of(answer.status().as_u16(), answer.headers(), &body)
    }

    pub(super) fn of(status: u16, headers: &http::HeaderMap, body: &[u8]) -> Self {
        let body = String::from_utf8_lossy(body);
        let word = |header: &str, element: &str| {
            let from_header = headers.get(header).and_then(|value| value.to_str().ok());
            let text = from_header.or_else(|| body.split_once(element)?.1.split('<').next())?;
            let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            (plain && (1..64).contains(&text.len())).then(|| text.to_owned())
        };
        Self {
            status,
            code: (word("x-ms-error-code", "<Code>").or(word("x-error-code", "<Code>")))
                .unwrap_or_default(),
            wait: told_wait(status, headers),
            region: word("x-amz-bucket-region", "<Region>"),
        }
    }

    fn is_about_the_region(&self) -> bool {
        matches!(self.status, 301 | 307 | 400)
            && match self.code.as_str() {
                "PermanentRedirect" | "IllegalLocationConstraintException" => true,
                "AuthorizationHeaderMalformed" | "TemporaryRedirect" | "" => self.region.is_some(),
                _ => false,
            }
    }

    /// The bucket's region, if the request was for another.
    pub(super) fn other_region(&self) -> Option<&str> {
        self.region.as_deref().filter(|_| self.is_about_the_region())
    }

    fn is_archived(&self) -> bool {
        matches!(self.code.as_str(), "InvalidObjectState" | "BlobArchived" | "BlobBeingRehydrated")
    }

    /// `verb` is "read", "list" or the like; `credentials` is the remedy for a lack of permission.
    pub(super) fn error(&self, verb: &str, object: impl Display, credentials: &str) -> Error {
        use ErrorKind::*;
        let (status, code) = (self.status, self.code.as_str());
        let limit =
            self.wait.map(|wait| format!("its rate limit asks for a wait of {} s", wait.as_secs()));
        let set_region = match &self.region {
            Some(region) => &format!("set AWS_REGION={region}"),
            None => "set AWS_REGION to the bucket's",
        };
        let (kind, cause, remedy) = match (status, code) {
            (412, _) => return rules::changed(object),
            (_, "ExpiredToken" | "TokenRefreshRequired" | "ExpiredAuthenticationToken") => {
                (PermissionDenied, "the credentials have expired", "renew them")
            }
            (_, "RequestTimeTooSkewed") => {
                (PermissionDenied, "this machine's clock is wrong", "set it")
            }
            _ if self.is_about_the_region() => {
                (InvalidInput, "the bucket is in another region", set_region)
            }
            _ if self.is_archived() => (PermissionDenied, "it is archived", "restore it first"),
            (_, "UserProjectMissing") => (
                PermissionDenied,
                "its readers pay for this bucket",
                "name the project to bill in GOOGLE_CLOUD_QUOTA_PROJECT",
            ),
            (401 | 403, _) | (_, "InvalidToken" | "InvalidTokenId" | "InvalidAccessKeyId") => {
                (PermissionDenied, "access was denied", credentials)
            }
            (404, "NoSuchBucket" | "ContainerNotFound") => {
                (NotFound, "the bucket does not exist", "check its name and the endpoint")
            }
            (404 | 410, _) if verb != "read" => {
                (NotFound, "no such bucket was found", "check its name and the endpoint")
            }
            (404 | 410, _) => {
                (NotFound, "it does not exist", "check the key, or index again if it was removed")
            }
            (429 | 503, _) | (_, "SlowDown") => {
                let cause = limit.as_deref().unwrap_or("the store asks for fewer requests");
                (Throttled, cause, "lower the concurrency")
            }
            (408 | 500.., _) | (_, "RequestTimeout") => {
                (Unavailable, "the store failed", "try again later")
            }
            _ => (InvalidInput, "the request was refused", "check the URL and the endpoint"),
        };
        let said = format!("HTTP {status} {code}");
        let said = said.trim_end();
        let error =
            Error::new(kind, format_args!("cannot {verb} {object}: {cause} ({said}); {remedy}"));
        match self.wait {
            Some(wait) => error.with(Hint::RetryAfter(wait)),
            None => error,
        }
    }
}

/// Puts a name to a cause that has none.
pub(super) fn cannot(verb: &str, object: impl Display, cause: &Error) -> Error {
    cause.reworded(format_args!("cannot {verb} {object}: {cause}"))
}

/// A success that breaks the protocol. `what` is what the server sent.
pub(super) fn invalid_response(verb: &str, object: impl Display, what: &str) -> Error {
    Error::corrupt(format_args!(
        "cannot {verb} {object}: the server sent {what}; check it and any proxy in front of it"
    ))
}
