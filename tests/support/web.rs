//! A web server that answers only to targets as they were written, and remembers each.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use super::{
    service::ranged,
    wire::{Head, Reply, Server},
};

#[derive(Default)]
pub struct Site {
    /// By path and query.
    pub files: BTreeMap<String, Vec<u8>>,
    pub redirects: BTreeMap<String, String>,
    /// Every other target is redirected to this path, which has a page of this type. If it ends in
    /// `/`, the target is put after it.
    pub sign_in: Option<(&'static str, &'static str)>,
    /// `Last-Modified` and `Date`.
    pub dates: Option<[&'static str; 2]>,
    pub no_etags: bool,
    pub down: bool,
    /// Targets that are answered with this status.
    pub failing: BTreeMap<String, u16>,
    /// Each request's target, and how many bytes it was sent.
    pub asked: Vec<(String, usize)>,
}

pub struct Web {
    server: Server,
    site: Arc<Mutex<Site>>,
}

impl Web {
    pub fn start() -> Self {
        let site = Arc::new(Mutex::new(Site::default()));
        let shared = site.clone();
        let server = Server::start(move |mut connection| {
            let site = shared.clone();
            async move {
                loop {
                    let head = connection.head().await?;
                    let reply = {
                        let mut site = site.lock().unwrap();
                        let reply = site.answer(&head);
                        site.asked.push((head.words[1].clone(), reply.body.len()));
                        reply
                    };
                    reply.send(&head, &mut connection).await?;
                }
            }
        });
        Self { server, site }
    }

    pub fn site(&self) -> MutexGuard<'_, Site> {
        self.site.lock().unwrap()
    }

    pub fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.server.address)
    }

    /// Returns its URL.
    pub fn put(&self, target: &str, bytes: impl Into<Vec<u8>>) -> String {
        self.site().files.insert(target.to_owned(), bytes.into());
        self.url(target)
    }

    /// The requests and the bytes sent since the last call.
    pub fn traffic(&self) -> (usize, usize) {
        let asked = std::mem::take(&mut self.site().asked);
        (asked.len(), asked.iter().map(|(_, bytes)| bytes).sum())
    }
}

impl Site {
    fn answer(&self, head: &Head) -> Reply {
        let target = &head.words[1];
        let redirect = |to: &str| Reply::new(302, "").with("Location", to);
        match self.sign_in {
            _ if self.down => return Reply::new(502, ""),
            _ if self.failing.contains_key(target) => return Reply::new(self.failing[target], ""),
            Some((path, kind)) if target.starts_with(path) => {
                return Reply::new(200, "Who are you?").with("Content-Type", kind);
            }
            Some((path, _)) if path.ends_with('/') => {
                return redirect(&format!("{path}{}", &target[1..]));
            }
            Some((path, _)) => return redirect(&format!("{path}?state=SECRET&next={target}")),
            None => {}
        }
        if let Some(to) = self.redirects.get(target) {
            return redirect(to);
        }
        let Some(bytes) = self.files.get(target) else { return Reply::new(404, "") };
        let mut reply = ranged(head, bytes);
        if let Some([modified, now]) = self.dates {
            reply = reply.with("Last-Modified", modified).with("Date", now);
        }
        match self.no_etags {
            true => reply,
            false => reply.with("ETag", format!("\"{}\"", blake3::hash(bytes))),
        }
    }
}
