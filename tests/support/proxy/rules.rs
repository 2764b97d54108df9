//! Faults for chosen requests, writes above all.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use super::super::wire::Head;

/// What becomes of a request that a [`Rule`] catches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It waits until the rule is lifted. If the client leaves first, the store never sees it.
    Hold,
    /// It waits until the rule is lifted, and reaches the store even if the client has left.
    Delay,
    /// It is answered with this status and code.
    Refuse(u16, &'static str),
    /// The store carries it out, and the answer waits until the rule is lifted.
    HoldAnswer,
    /// The store carries it out, and the connection is closed without the answer.
    LoseAnswer,
}

/// A request as it arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    /// The decoded key, then `?` and the query if there is one: `a/b?partNumber=1&uploadId=…`.
    pub path: String,
    /// In its body.
    pub bytes: usize,
}

impl Seen {
    pub(super) fn new(request: &Head, bytes: usize) -> Self {
        let (_, mut path) = request.bucket_and_key();
        if let Some((_, query)) = request.words[1].split_once('?') {
            path += &format!("?{query}");
        }
        Self { method: request.method().to_owned(), path, bytes }
    }

    pub fn is_write(&self) -> bool {
        !matches!(&*self.method, "GET" | "HEAD")
    }

    /// An empty `method` stands for every write, and `text` may lie anywhere in the path.
    pub fn is(&self, method: &str, text: &str) -> bool {
        (self.method == method || (method.is_empty() && self.is_write()))
            && self.path.contains(text)
    }
}

/// Catches the requests of which [`Seen::is`] holds. Clones share their count.
#[derive(Clone, Debug)]
pub struct Rule {
    method: &'static str,
    text: String,
    pub(super) action: Action,
    after: u64,
    times: u64,
    matched: Arc<AtomicU64>,
}

impl Rule {
    pub fn new(method: &'static str, text: impl Into<String>, action: Action) -> Self {
        Self {
            method,
            text: text.into(),
            action,
            after: 0,
            times: u64::MAX,
            matched: Arc::default(),
        }
    }

    /// Lets this many pass first.
    pub fn after(self, after: u64) -> Self {
        Self { after, ..self }
    }

    /// Catches no more than this many.
    pub fn times(self, times: u64) -> Self {
        Self { times, ..self }
    }

    /// How many it has caught so far.
    pub fn caught(&self) -> u64 {
        self.matched.load(Ordering::SeqCst).saturating_sub(self.after).min(self.times)
    }

    pub(super) fn catches(&self, request: &Seen) -> bool {
        request.is(self.method, &self.text)
            && (self.matched.fetch_add(1, Ordering::SeqCst).checked_sub(self.after))
                .is_some_and(|nth| nth < self.times)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.matched, &other.matched)
    }
}
