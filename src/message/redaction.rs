//! Takes credentials out of text that is about to be shown.
//!
//! A URL may be typed in place of any argument, so every error and warning passes through here.

use super::query::without_signature;

/// What may follow a URL in a sentence.
const PUNCTUATION: [char; 8] = ['\'', '"', ';', ':', ',', '.', ')', '\n'];

/// `text` without the user, password and signature of each URL in it. A URL may have lost a slash,
/// as it does in a path.
pub fn without_secrets(text: &str) -> String {
    if !text.contains(":/") {
        return text.to_owned();
    }
    text.split(' ').map(clean).collect::<Vec<_>>().join(" ")
}

fn clean(word: &str) -> String {
    let (mut shown, mut rest) = (String::new(), word.trim_end_matches(PUNCTUATION));
    let (end, Some(first)) = (&word[rest.len()..], rest.find(":/")) else { return word.to_owned() };
    // One word may hold several, as a list with commas does.
    while let Some(colon) = rest.find(":/") {
        let url = rest[colon + 1..].trim_start_matches('/');
        shown += &rest[..rest.len() - url.len()];
        rest = without_login(url);
    }
    shown += rest;
    format!("{}{}{end}", &shown[..first], without_signature(&shown[first..]))
}

/// `rest` follows a URL's slashes.
fn without_login(rest: &str) -> &str {
    if names_a_container(rest) {
        return rest;
    }
    let authority = rest.split(['/', '?']).next().unwrap_or(rest);
    // A secret key may hold `/`, and then shows as a port that is no number.
    let is_no_port = |port: &str| {
        port.split(',').next().is_some_and(|port| port.parse::<u16>().is_err())
            && !port.ends_with(']')
    };
    let host = authority.rsplit('@').next().unwrap_or(authority).trim_end_matches(':');
    let may_hold_slashes = host.rsplit_once(':').is_some_and(|(_, port)| is_no_port(port));
    let login = if may_hold_slashes { rest } else { authority };
    login.rfind('@').map_or(rest, |at| &rest[at + 1..])
}

/// Whether what follows a URL's slashes starts as `CONTAINER@ACCOUNT.dfs.…` does, which is no login.
pub(crate) fn names_a_container(rest: &str) -> bool {
    let authority = rest.split('/').next().unwrap_or(rest);
    authority.split_once('@').is_some_and(|(container, host)| {
        container.chars().all(|c| c.is_ascii_alphanumeric() || "-$".contains(c))
            && [".dfs.core.", ".blob.core.", ".dfs.fabric."].iter().any(|it| host.contains(it))
            && !host.contains('@')
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_and_signatures_go_wherever_the_url_stands() {
        for (text, shown) in [
            ("cannot read \"https://me:pw@host/a\": gone", "cannot read \"https://host/a\": gone"),
            ("/work/https:/me:p@w@host/a?sig=pw&v=1;", "/work/https:/host/a?v=1;"),
            ("s3://KEY:p/w+@bucket/a", "s3://bucket/a"),
            ("redis://:pw@host:6379,redis://pw@other", "redis://host:6379,redis://other"),
        ] {
            assert_eq!(without_secrets(text), shown);
        }
        for plain in
            ["s3://bucket/a@2x.png at http://[::1]:90/b@c", "me:you@here", "http://h/?id=1"]
        {
            assert_eq!(without_secrets(plain), plain);
        }
    }
}
