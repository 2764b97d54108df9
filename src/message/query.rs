//! Which parameters of a URL's query name an object, and which only grant access to it.

use std::borrow::Cow;

/// Starts the digest that stands for a value which must not be shown.
const WITHHELD: &str = "withheld-";

/// The parameters that show a way of signing, and the others that belong to it. Many have names that
/// could as well select an object, so they count only beside the former.
const SCHEMES: [(&str, &str); 6] = [
    // CloudFront, Cloud CDN, and the older ones of S3, Google Cloud Storage and their likes.
    (
        "signature",
        "expires policy key-pair-id hash-algorithm keyname urlprefix accesskeyid awsaccesskeyid \
        googleaccessid ossaccesskeyid",
    ),
    // Azure.
    (
        "sig",
        "sv ss srt sp se st spr sip sr si sdd ses skoid sktid skt ske sks skv skdutid saoid suoid \
        sduoid scid",
    ),
    // Tencent, Swift, nginx and Discord.
    ("q-signature", "q-sign-algorithm q-ak q-sign-time q-key-time q-header-list q-url-param-list"),
    ("temp_url_sig", "temp_url_expires temp_url_prefix temp_url_ip_range"),
    ("md5", "expires"),
    ("hm", "ex is"),
];
/// What follows `X-Amz-`, `X-Goog-` and the like in a signature.
const SIGNED_PARTS: &str = "algorithm credential date expires signedheaders signature \
    signature-version security-token s3session-token region-set additional-headers content-sha256 policy";
const TOKENS: &str = "sig auth authorization jwt hmac hdnts hdnea pwd rlkey";
const TOKEN_ENDINGS: &str = "signature token secret password passwd credential credentials \
    apikey accesskey authkey secretkey subscriptionkey";
/// With a long value, these may be a signature.
const DOUBTFUL: &str = "sign signed verify auth_code";
const LONG_VALUE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Name,
    /// Of a store's or CDN's own scheme, which never selects an object.
    Signature,
    /// Named like a credential.
    Token,
    /// Such as `key`, which is an API key on some servers and the object's key on others.
    Either,
}

fn is_among(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

fn name_of(parameter: &str) -> String {
    parameter.split('=').next().unwrap_or_default().to_ascii_lowercase()
}

fn is_token(name: &str) -> bool {
    let joined = name.replace(['_', '-'], "");
    is_among(&joined, TOKENS)
        || name.rsplit(['_', '-']).next() == Some("sig")
        || TOKEN_ENDINGS.split(' ').any(|ending| joined.ends_with(ending))
}

fn parameters(query: &str) -> impl Iterator<Item = &str> {
    query.split('&').filter(|parameter| !parameter.is_empty())
}

/// Whether `name` belongs to a way of signing that the query's `names` show.
fn is_of_a_signature(name: &str, names: &[String]) -> bool {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let of_a_signer = name.strip_prefix("x-").and_then(|rest| rest.split_once('-'));
    of_a_signer.is_some_and(|(signer, part)| {
        is_among(part, SIGNED_PARTS) && has(&format!("x-{signer}-signature"))
    }) || SCHEMES.iter().any(|&(mark, others)| {
        (name == mark || is_among(name, others)) && has(mark) && others.split(' ').any(has)
    })
}

fn roles(query: &str) -> impl Iterator<Item = (&str, Meaning)> {
    let names: Vec<_> = parameters(query).map(name_of).collect();
    let has_a_token = names.iter().any(|name| is_token(name));
    parameters(query).map(move |parameter| {
        let (name, value) = (name_of(parameter), parameter.split_once('=').unwrap_or_default().1);
        let is_a_time = value.len() >= 10 && value.bytes().all(|byte| byte.is_ascii_digit());
        let role = match name.as_str() {
            name if is_of_a_signature(name, &names) => Meaning::Signature,
            "exp" | "expires" | "expiry" if has_a_token && is_a_time => Meaning::Signature,
            name if is_token(name) => Meaning::Token,
            "key" => Meaning::Either,
            name if is_among(name, DOUBTFUL) && value.len() >= LONG_VALUE => Meaning::Either,
            _ => Meaning::Name,
        };
        (parameter, role)
    })
}

fn withheld(parameter: &str) -> Cow<'_, str> {
    match parameter.split_once('=') {
        Some((name, value)) if !value.starts_with(WITHHELD) => {
            let start = blake3::hash(value.as_bytes()).as_bytes().first_chunk().copied();
            format!("{name}={WITHHELD}{:016x}", start.map_or(0, u64::from_le_bytes)).into()
        }
        _ => parameter.into(),
    }
}

/// `path` with all of `query` that may be stored and shown, less the parameters that are in `root`.
/// With `tokens`, a digest stands for each token, so that it tells objects apart.
pub(crate) fn public(path: &str, query: &str, root: &str, tokens: bool) -> String {
    let own = roles(query).filter(|(own, _)| parameters(root).all(|shared| shared != *own));
    let kept = own.filter_map(|(parameter, role)| match role {
        Meaning::Name => Some(parameter.into()),
        Meaning::Either => Some(withheld(parameter)),
        Meaning::Token => tokens.then(|| withheld(parameter)),
        Meaning::Signature => None,
    });
    let marks = std::iter::once("?").chain(std::iter::repeat("&"));
    marks.zip(kept).fold(path.to_owned(), |text, (mark, next)| text + mark + &next)
}

/// A key or a URL, fit for a message.
pub fn without_signature(text: &str) -> String {
    text.split_once('?').map_or_else(|| text.into(), |(path, query)| public(path, query, "", false))
}

/// Whether a store or a CDN has signed it.
pub(crate) fn is_presigned(query: &str) -> bool {
    roles(query).any(|(_, role)| role == Meaning::Signature)
}

/// Whether a digest stands in it for a value that the server needs.
#[cfg(feature = "cloud")]
pub(crate) fn has_withheld(query: &str) -> bool {
    roles(query).any(|(parameter, role)| role != Meaning::Name && withheld(parameter) == parameter)
        && query.contains(WITHHELD)
}

/// An object's own query, with those parameters of its folder's that it lacks. A signature covers
/// the whole query, so nothing is added to one.
#[cfg(feature = "cloud")]
pub(crate) fn merged(own: &str, root: &str) -> String {
    if roles(own).any(|(_, role)| matches!(role, Meaning::Signature | Meaning::Token)) {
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
            ("sr=16000&st=0&exp=2&policy=a&token=t", "?sr=16000&st=0&exp=2&policy=a"),
            ("exp=1800000000&token=t", ""),
            ("x-oss-process=w_1&x-oss-date=d&x-oss-signature=s", "?x-oss-process=w_1"),
            ("X-Tos-Date=d&X-Tos-Signature=s", ""),
            ("q-sign-time=1&q-ak=k&q-signature=s", ""),
            ("temp_url_sig=s&temp_url_expires=1&inline", "?inline"),
            ("md5=s&expires=1", ""),
            ("md5=abc&sign=stop", "?md5=abc&sign=stop"),
        ] {
            assert_eq!(without_signature(&format!("a?{query}")), format!("a{kept}"));
        }
    }

    #[test]
    fn a_value_that_may_be_a_secret_or_a_name_is_hidden_but_counts() {
        let [one, two] = ["a?key=one", "a?key=two"].map(without_signature);
        assert!(one != two && !one.contains("one"), "{one}");
        assert_eq!(without_signature(&one), one);
        assert!(!without_signature("a?verify=1800000000-SECRET").contains("SECRET"));
    }
}
