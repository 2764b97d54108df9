//! The Hugging Face Hub as its documentation and its own client describe it, with one repository.
//!
//! Small files are redirected within the Hub, and large ones to a second server, by signed URLs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;

use super::service::{Head, Reply, Service, ranged};

pub const TOKEN: &str = "hf_madeUpToken";
const LARGE: usize = 1000;

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Repository {
    /// `datasets/` or nothing.
    section: &'static str,
    commits: BTreeMap<String, Files>,
    references: BTreeMap<String, String>,
    pub is_gated: bool,
    pub is_private: bool,
    pub page_size: usize,
    /// Its links name another host.
    pub is_behind_a_proxy: bool,
    /// Signatures of earlier ones are refused.
    pub generation: u32,
    /// Requests for files and of the API are refused until then.
    pub limited_until: Option<Instant>,
    pub refusals: u32,
}

pub struct Hub {
    pub front: Service,
    pub content: Service,
    repository: Arc<Mutex<Repository>>,
}

fn id(bytes: &[u8], digits: usize) -> String {
    blake3::hash(bytes).to_hex()[..digits].to_owned()
}

fn refusal(status: u16, code: &str) -> Reply {
    Reply::new(status, json!({ "error": code }).to_string()).with("X-Error-Code", code)
}

impl Hub {
    /// It has `owner/name` in this section.
    pub fn start(section: &'static str) -> Self {
        let repository =
            Arc::new(Mutex::new(Repository { section, page_size: 1000, ..Repository::default() }));
        let (ours, theirs) = (repository.clone(), repository.clone());
        let content = Service::start(move |request| theirs.lock().unwrap().content(request));
        let elsewhere = content.endpoint();
        let front = Service::start(move |request| ours.lock().unwrap().answer(request, &elsewhere));
        Self { front, content, repository }
    }

    pub fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }

    /// Changes these files of a branch, and returns the commit.
    pub fn push(&self, branch: &str, files: impl IntoIterator<Item = (String, Vec<u8>)>) -> String {
        let mut repository = self.repository();
        let before =
            repository.references.get(branch).map(|commit| repository.commits[commit].clone());
        let commit = id(&repository.commits.len().to_le_bytes(), 40);
        repository
            .commits
            .insert(commit.clone(), before.into_iter().flatten().chain(files).collect());
        repository.references.insert(branch.to_owned(), commit.clone());
        commit
    }

    /// These keep a client away from the user's own login too.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let hidden = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"]
            .map(|name| (name, String::new()));
        let own = [("HF_ENDPOINT", self.front.endpoint()), ("HF_TOKEN_PATH", "/dev/null".into())];
        hidden.into_iter().chain(own).map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

impl Repository {
    fn answer(&mut self, request: &Head, elsewhere: &str) -> Reply {
        if let Some(wait) =
            self.limited_until.and_then(|at| at.checked_duration_since(Instant::now()))
        {
            self.refusals += 1;
            let seconds = (wait + Duration::from_secs(1)).as_secs();
            return Reply::new(429, "").with("RateLimit", format!("\"resolvers\";r=0;t={seconds}"));
        }
        let path = request.words[1].split('?').next().unwrap();
        let kind = if self.section.is_empty() { "models/" } else { self.section };
        let starts = [
            format!("/api/{kind}owner/name/"),
            format!("/{}owner/name/", self.section),
            format!("/api/resolve-cache/{kind}owner/name/"),
        ];
        let is_known = request.header("authorization") == Some(&format!("Bearer {TOKEN}"));
        let rest = starts.iter().find_map(|start| path.strip_prefix(start));
        let Some(rest) = rest.filter(|_| is_known || !self.is_private) else {
            return refusal(if is_known { 404 } else { 401 }, "RepoNotFound");
        };
        let words: Vec<_> =
            rest.splitn(3, '/').map(|it| percent_decode_str(it).decode_utf8_lossy()).collect();
        let (call, key) = (&*words[0], words.get(2).map_or("", |key| key));
        let commit = self.references.get(&*words[1]).map_or(&*words[1], |commit| commit);
        let Some(files) = self.commits.get(commit) else { return refusal(404, "RevisionNotFound") };
        match (call, files.get(key)) {
            ("revision", _) => Reply::new(200, json!({ "sha": commit }).to_string()),
            ("tree", _) => self.tree(request, path, files, key),
            _ if self.is_gated && !is_known => refusal(401, "GatedRepo"),
            (_, None) => refusal(404, "EntryNotFound"),
            ("file", Some(bytes)) => {
                ranged(request, bytes).with("ETag", format!("\"{}\"", id(bytes, 40)))
            }
            (_, Some(bytes)) => {
                let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
                let (status, digits, target) = match bytes.len() < LARGE {
                    true => (307, 40, format!("{}file/{commit}/{key}", starts[2])),
                    false => {
                        let (generation, range) =
                            (self.generation, request.header("range").unwrap_or_default());
                        (
                            302,
                            64,
                            format!(
                                "{elsewhere}/{commit}/{key}?Signature={generation}&range={range}"
                            ),
                        )
                    }
                };
                Reply::new(status, "")
                    .with("Location", target)
                    .with("X-Linked-ETag", format!("\"{}\"", id(bytes, digits)))
            }
        }
    }

    fn tree(&self, request: &Head, path: &str, files: &Files, folder: &str) -> Reply {
        let below = |key: &&String| folder.is_empty() || key.starts_with(&format!("{folder}/"));
        let mut entries =
            vec![json!({ "type": "directory", "oid": id(b"", 40), "size": 0, "path": "a folder" })];
        for key in files.keys().filter(below) {
            let (bytes, size) = (&files[key], files[key].len());
            let mut entry =
                json!({ "type": "file", "oid": id(bytes, 40), "size": size, "path": key });
            if size >= LARGE {
                entry["lfs"] = json!({ "oid": id(bytes, 64), "size": size, "pointerSize": 133 });
            }
            entries.push(entry);
        }
        if entries.len() == 1 {
            return refusal(404, "EntryNotFound");
        }
        let from = request.query("cursor").map_or(0, |cursor| cursor.parse().unwrap());
        let to = entries.len().min(from + self.page_size);
        let reply = Reply::new(200, json!(entries[from..to]).to_string());
        let next = format!(
            "<http://{}{path}?recursive=true&cursor={to}>; rel=\"next\"",
            if self.is_behind_a_proxy { "127.0.0.1:1" } else { request.header("host").unwrap() }
        );
        if to < entries.len() { reply.with("Link", next) } else { reply }
    }

    /// A URL that was asked for with a range is signed for that range alone.
    fn content(&self, request: &Head) -> Reply {
        let range = request.query("range").filter(|range| !range.is_empty());
        if request.query("Signature") != Some(self.generation.to_string())
            || range.is_some_and(|range| Some(&*range) != request.header("range"))
        {
            return Reply::error(403, "AccessDenied", "Request has expired");
        }
        let (commit, key) = request.bucket_and_key();
        ranged(request, &self.commits[&commit][&key]).with("ETag", "\"of-another-server\"")
    }
}
