//! Tells a redirect to the object, as to a CDN, from one to a page that asks for a login.

use http::header;
use reqwest::Response;
use url::Url;

use crate::{Error, ErrorKind, Result};

const PAGE_ENDINGS: [&str; 8] = ["html", "htm", "xhtml", "shtml", "php", "asp", "aspx", "jsp"];
const SIGN_IN_WORDS: [&str; 7] = ["login", "logon", "signin", "sso", "auth", "authorize", "oauth2"];

/// Where a redirect has led.
pub(super) struct Redirect {
    url: Url,
    media_type: String,
    has_etag: bool,
}

/// Something that all of a server's sign-in pages have in common.
type Feature = fn(&Redirect) -> String;

impl Redirect {
    pub(super) fn of(answer: &Response) -> Self {
        let given = answer.headers().get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let media_type = given.and_then(|given| given.split(';').next()).unwrap_or_default();
        Self {
            url: answer.url().clone(),
            media_type: media_type.trim().to_ascii_lowercase(),
            has_etag: answer.headers().contains_key(header::ETAG),
        }
    }

    /// Fails for a sign-in page, and gives `None` for the object. Otherwise it is a sign-in page if
    /// a name that no server has leads to a place with the same feature.
    pub(super) fn judge(&self, asked: &Url) -> Result<Option<Feature>> {
        let (name, renamed) = (last_name(asked), last_name(asked) != last_name(&self.url));
        let is_told = speaks_of_signing_in(&self.url) && !speaks_of_signing_in(asked);
        if self.is_a_page() {
            let ending = name.rsplit_once('.').map(|(_, ending)| ending.to_ascii_lowercase());
            let is_no_page = ending.is_some_and(|ending| {
                ending.starts_with(char::is_alphabetic) && !PAGE_ENDINGS.contains(&&*ending)
            });
            // A stored page may be called `example.com`.
            if is_told || (is_no_page && (renamed || !self.has_etag)) {
                return Err(self.refusal());
            }
        }
        let (family, _) = self.media_type.split_once('/').unwrap_or_default();
        let may_be_text = family == "text" || self.media_type.ends_with("json");
        Ok(match family {
            "image" | "audio" | "video" => None,
            _ if self.is_a_page() || is_told => Some(Self::kind),
            _ if renamed && (may_be_text || !self.has_etag) => Some(Self::place),
            _ => None,
        })
    }

    pub(super) fn is_a_page(&self) -> bool {
        matches!(&*self.media_type, "text/html" | "application/xhtml+xml")
    }

    pub(super) fn place(&self) -> String {
        place(&self.url)
    }

    pub(super) fn refusal(&self) -> Error {
        Error::new(
            ErrorKind::PermissionDenied,
            format_args!(
                "the server redirects to {}, which is a sign-in page or the like, and not the \
                 file; give a user and password, or a token, in the URL, or else the file's own URL",
                self.place()
            ),
        )
    }

    /// The server, top folder and media type, since a page's path may be made for the visit.
    pub(super) fn kind(&self) -> String {
        let top = self.url.path().split('/').nth(1).unwrap_or_default();
        let top = if self.url.path().matches('/').count() > 1 { top } else { "" };
        format!("{}/{top} {}", self.url.origin().ascii_serialization(), self.media_type)
    }
}

/// A URL without its query, which may be signed, and without a session that follows a `;`.
pub(super) fn place(url: &Url) -> String {
    let path = url.path().split(';').next().unwrap_or_default();
    format!("{}{path}", url.origin().ascii_serialization())
}

fn last_name(url: &Url) -> &str {
    url.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}

fn speaks_of_signing_in(url: &Url) -> bool {
    let path = url.path().to_ascii_lowercase().replace(['-', '_'], "");
    path.split(['/', '.', ';']).any(|word| SIGN_IN_WORDS.contains(&word))
}
