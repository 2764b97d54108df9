//! Lists a tree's folders side by side.
//!
//! It races the one run that goes through all keys, since a great many small folders would take
//! longer, and the listing ends with whichever is done first.

use super::page::{Answer, MAX_IN_FLIGHT, PLAIN_PAGES, PageRequest, PageRun, Start};

/// A page that reaches into more folders shows them to be too small for a request each.
const FOLDERS_A_PAGE: u64 = 8;

pub(super) struct Folders {
    /// The last goes first, so it grows with the tree's depth and not with its size.
    waiting: Vec<PageRequest>,
    sent: u64,
    answered: u64,
}

impl Folders {
    pub fn new(root: &str) -> Self {
        Self { waiting: vec![PageRequest::first(root.to_owned(), true)], sent: 0, answered: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.sent == self.answered
    }

    /// `pages` is how many pages the keys so far would fill.
    pub fn next(&mut self, pages: u64) -> Option<PageRequest> {
        let is_earned = self.sent < MAX_IN_FLIGHT as u64 + pages * FOLDERS_A_PAGE;
        self.waiting.pop_if(|_| is_earned).inspect(|_| self.sent += 1)
    }

    /// `pages` of the folder came before this one.
    pub fn answered(&mut self, request: &PageRequest, pages: u64, answer: Answer<'_>) {
        self.answered += 1;
        let PageRequest { prefix, one_level, .. } = request;
        self.waiting.extend(answer.token.map(|token| {
            if !one_level && pages + 1 == PLAIN_PAGES && are_large(prefix, &answer.keys) {
                return PageRequest::first(prefix.clone(), true);
            }
            PageRequest {
                start: Start::Token(token),
                run: PageRun::Folder(pages + 1),
                ..request.clone()
            }
        }));
        let inside = answer.folders.into_iter().filter(|folder| folder.len() > prefix.len());
        self.waiting.extend(inside.map(|folder| PageRequest::first(folder, false)));
    }
}

/// Whether most of a page lies in a few folders under `prefix`.
pub(super) fn are_large(prefix: &str, page: &[&str]) -> bool {
    let below = page.iter().filter_map(|key| Some(key.strip_prefix(prefix)?.split_once('/')?.0));
    let mut folders: Vec<_> = below.collect();
    let are_most = folders.len() * 2 > page.len();
    folders.dedup();
    are_most && folders.len() as u64 <= FOLDERS_A_PAGE
}
