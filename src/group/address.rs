//! A group's URL. No message here repeats any of it, since a mistyped one may have its password
//! anywhere.

use std::{path::PathBuf, time::Duration};

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::{Error, Result};

const PASSWORD_VARIABLE: &str = "TAILCUT_GROUP_PASSWORD";
const DEFAULT_PORT: u16 = 6379;
const MAX_NAMESPACE: usize = 64;
const MAX_TTL: Duration = Duration::from_secs(3650 * 86_400);

/// Has no `Debug`, because of the password.
#[cfg_attr(not(feature = "group"), allow(dead_code))]
#[derive(Default)]
pub(super) struct Address {
    /// For messages.
    pub name: String,
    pub host: String,
    pub port: u16,
    pub tls: bool,
    pub database: u16,
    pub user: Option<String>,
    pub password: Option<String>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub namespace: Option<String>,
    pub ttl: Option<Duration>,
}

impl Address {
    /// `password`, or else the variable's, counts if the URL has none.
    pub fn parse(text: &str, password: Option<String>) -> Result<Self> {
        const ESCAPE: &str = "percent-encode the password, or put it in TAILCUT_GROUP_PASSWORD";
        let url = Url::parse(text.trim()).map_err(|cause| {
            wrong(&format!("cannot be read ({cause}); write redis://HOST:PORT, and {ESCAPE}"))
        })?;
        let tls = match url.scheme() {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(wrong("must start with redis://, or with rediss:// for TLS")),
        };
        let query = url.query().unwrap_or_default();
        if url.fragment().is_some() || url.path().contains('@') || query.contains('@') {
            return Err(wrong(&format!("has a # or an @ out of place; {ESCAPE}")));
        }
        let host = url.host().ok_or_else(|| wrong("names no host; write redis://HOST:PORT"))?;
        let port = url.port().unwrap_or(DEFAULT_PORT);
        let database = match url.path().trim_matches('/') {
            "" => 0,
            path => path.parse().map_err(|_| wrong("may have only a database's number as path"))?,
        };
        let decode = |text: &str| match percent_decode_str(text).decode_utf8() {
            Ok(text) => Ok(Some(text.into_owned()).filter(|text| !text.is_empty())),
            Err(_) => Err(wrong("has a user or password that is not UTF-8; set another")),
        };
        let apart = password.or_else(|| std::env::var(PASSWORD_VARIABLE).ok());
        let apart = apart.map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
        let password = decode(url.password().unwrap_or_default())?;
        let password = password.or(apart.filter(|text| !text.is_empty()));
        let user = decode(url.username())?;
        // As redis-cli reads `redis://PASSWORD@HOST`.
        let (user, password) = if password.is_some() { (user, password) } else { (None, user) };
        let mut address = Self {
            name: format!("{}://{host}:{port}", url.scheme()),
            host: match host {
                Host::Ipv6(number) => number.to_string(),
                other => other.to_string(),
            },
            port,
            tls,
            database,
            user,
            password,
            ..Self::default()
        };
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            address.set(name, &percent_decode_str(value).decode_utf8_lossy())?;
        }
        if address.cert.is_some() != address.key.is_some() {
            return Err(wrong("has only one of cert and key; give both or neither"));
        }
        Ok(address)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match name {
            "ca" | "cert" | "key" if !self.tls => {
                return Err(wrong(&format!(
                    "has {name}, which is for TLS; start it with rediss://"
                )));
            }
            "ca" => self.ca = Some(value.into()),
            "cert" => self.cert = Some(value.into()),
            "key" => self.key = Some(value.into()),
            "namespace" => {
                let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
                if !(1..=MAX_NAMESPACE).contains(&value.len()) || !value.chars().all(plain) {
                    return Err(wrong(&format!(
                        "has a bad namespace; use 1 to {MAX_NAMESPACE} letters, digits, -, _ or ."
                    )));
                }
                self.namespace = Some(value.to_owned());
            }
            "ttl" => {
                let ttl = humantime::parse_duration(value).ok();
                self.ttl = ttl.filter(|ttl| (Duration::from_secs(1)..=MAX_TTL).contains(ttl));
                self.ttl.ok_or_else(|| wrong("has a bad ttl; give 1s to 3650d, such as 12h"))?;
            }
            _ => return Err(wrong("has an unknown setting; use ca, cert, key, namespace or ttl")),
        }
        Ok(())
    }
}

fn wrong(what: &str) -> Error {
    Error::invalid(format_args!("the group's URL {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(url: &str, apart: &str) -> (Option<String>, Option<String>) {
        let address = Address::parse(url, Some(apart.into())).unwrap();
        assert_eq!(address.name, "redis://[::1]:6379");
        (address.user, address.password)
    }

    #[test]
    fn a_password_comes_from_the_url_first() {
        let some = |text: &str| Some(text.to_owned());
        assert_eq!(login("redis://ann:p%2Fw@[::1]", "other"), (some("ann"), some("p/w")));
        assert_eq!(login("redis://ann@[::1]/", "other\r\n"), (some("ann"), some("other")));
        assert_eq!(login("redis://:pw@[::1]/2", ""), (None, some("pw")));
        assert_eq!(login("redis://pw@[::1]", ""), (None, some("pw")));
        assert_eq!(login(" redis://[::1]\n", ""), (None, None));
    }

    #[test]
    fn a_wrong_url_is_refused_and_not_repeated() {
        for url in [
            "",
            "hush:6379",
            "http://:hush@host",
            "redis://:hush/hush@host",
            "redis://ann:12/hush@host",
            "redis://ann:12?hush@host",
            "redis://ann:12#hush@host",
            "redis://ann:hush",
            "redis:///0",
            "redis://host/hush",
            "redis://host?password=hush",
            "redis://host?ca=hush",
            "rediss://host?cert=hush",
            "redis://host?namespace={hush}",
            "redis://host?ttl=0s",
        ] {
            let error = Address::parse(url, None).err().expect(url).to_string();
            assert!(error.starts_with("the group's URL") && !error.contains("hush"), "{error}");
        }
    }
}
