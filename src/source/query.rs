//! Which parameters of a URL's query name an object, and which only grant access to it.

use std::borrow::Cow;

use crate::format::short;

/// Starts the digest that stands for a value which must not be shown.
const WITHHELD: &str = "withheld-";

/// The signers of S3, Google Cloud Storage and their likes start every parameter so.
const SIGNERS: [&str; 3] = ["x-amz-", "x-goog-", "x-oss-"];
/// What travels with a signature: CloudFront's, Cloud CDN's, the older ones of S3 and Google Cloud
/// Storage, and then Azure's.
const BESIDE_A_SIGNATURE: &str = "expires exp policy key-pair-id hash-algorithm keyname urlprefix \
    awsaccesskeyid googleaccessid ossaccesskeyid \
    sv ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv skdutid saoid suoid sduoid scid";
const TOKENS: &str = "sig auth authorization jwt hmac hdnts hdnea pwd rlkey";
const TOKEN_ENDINGS: &str = "signature token secret password passwd credential credentials \
    apikey accesskey authkey secretkey subscriptionkey";

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Name,
    /// Of a store's or CDN's own scheme, which never selects an object.
    Signature,
    /// Named like a credential.
    Token,
    /// `key`, which is an API key on some servers and the object's key on others.
    Either,
}

fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

fn name_of(parameter: &str) -> String {
    parameter.split('=').next().unwrap_or_default().to_ascii_lowercase()
}

fn is_token(name: &str) -> bool {
    let name = name.replace(['_', '-'], "");
    is_among(&name, TOKENS) || TOKEN_ENDINGS.split(' ').any(|ending| name.ends_with(ending))
}

fn parameters(query: &str) -> impl Iterator<Item = &str> {
    query.split('&').filter(|parameter| !parameter.is_empty())
}

fn roles(query: &str) -> impl Iterator<Item = (&str, Role)> {
    let names = || parameters(query).map(name_of);
    let signed =
        names().any(|name| is_token(&name)) && names().any(|n| is_among(&n, BESIDE_A_SIGNATURE));
    parameters(query).map(move |parameter| {
        let name = name_of(parameter);
        let role = match name.as_str() {
            _ if SIGNERS.iter().any(|signer| name.starts_with(signer)) => Role::Signature,
            "sig" | "signature" if signed => Role::Signature,
            _ if signed && is_among(&name, BESIDE_A_SIGNATURE) => Role::Signature,
            _ if is_token(&name) => Role::Token,
            "key" => Role::Either,
            _ => Role::Name,
        };
        (parameter, role)
    })
}

fn withheld(parameter: &str) -> Cow<'_, str> {
    match parameter.split_once('=') {
        Some((name, value)) if !value.starts_with(WITHHELD) => {
            format!("{name}={WITHHELD}{:016x}", short(&blake3::hash(value.as_bytes()))).into()
        }
        _ => parameter.into(),
    }
}

/// `path`, with the parameters after a `?` if there are any.
fn joined<'a>(path: &str, parameters: impl Iterator<Item = Cow<'a, str>>) -> String {
    let marks = std::iter::once("?").chain(std::iter::repeat("&"));
    marks.zip(parameters).fold(path.to_owned(), |text, (mark, next)| text + mark + &next)
}

/// `path` with all of `query` that may be stored and shown, less the parameters that are in `root`.
/// With `tokens`, a digest stands for each token, so that it tells objects apart.
pub(super) fn public(path: &str, query: &str, root: &str, tokens: bool) -> String {
    let own = roles(query).filter(|(own, _)| parameters(root).all(|shared| shared != *own));
    let kept = own.filter_map(|(parameter, role)| match role {
        Role::Name => Some(parameter.into()),
        Role::Either => Some(withheld(parameter)),
        Role::Token => tokens.then(|| withheld(parameter)),
        Role::Signature => None,
    });
    joined(path, kept)
}

/// A key or a URL, fit for a message.
pub fn without_signature(text: &str) -> String {
    text.split_once('?').map_or_else(|| text.into(), |(path, query)| public(path, query, "", false))
}

/// Whether a store or a CDN has signed it.
pub(super) fn is_presigned(query: &str) -> bool {
    roles(query).any(|(_, role)| role == Role::Signature)
}

/// Whether a digest stands in it for a value that the server needs.
#[cfg(feature = "cloud")]
pub(super) fn has_withheld(query: &str) -> bool {
    roles(query).any(|(parameter, role)| role != Role::Name && withheld(parameter) == parameter)
        && query.contains(WITHHELD)
}

/// An object's own query, with those parameters of its folder's that it lacks. A signature covers
/// the whole query, so nothing is added to one.
#[cfg(feature = "cloud")]
pub(super) fn merged(own: &str, root: &str) -> String {
    if roles(own).any(|(_, role)| matches!(role, Role::Signature | Role::Token)) {
        return own.to_owned();
    }
    let is_new = |other: &&str| parameters(own).all(|own| name_of(own) != name_of(other));
    parameters(root).filter(is_new).fold(own.to_owned(), |query, next| query + "&" + next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_and_tokens_are_left_out_and_the_rest_stays() {
        for (query, kept) in [
            (
                "X-Amz-Algorithm=a&X-Amz-Security-Token=t&versionId=3&X-Amz-Signature=s",
                "?versionId=3",
            ),
            ("AWSAccessKeyId=k&Expires=1&Signature=s", ""),
            ("X-Goog-Credential=c&X-Goog-Signature=s&generation=7", "?generation=7"),
            ("sv=1&se=2&sr=b&sp=r&sig=s&snapshot=4", "?snapshot=4"),
            ("size=2&Policy=p&Signature=s&Key-Pair-Id=k", "?size=2"),
            ("access_token=t&API-Key=k&__token__=t&rev=v1", "?rev=v1"),
            ("sr=16000&policy=greedy&tokenizer=bpe", "?sr=16000&policy=greedy&tokenizer=bpe"),
        ] {
            assert_eq!(without_signature(&format!("a?{query}")), format!("a{kept}"));
        }
    }

    #[test]
    fn a_value_that_may_be_a_secret_or_a_name_is_hidden_but_counts() {
        let [one, two] = ["a?key=one", "a?key=two"].map(without_signature);
        assert!(one != two && !one.contains("one"), "{one}");
        assert_eq!(without_signature(&one), one);
    }
}
