//! Which pages of a store's listing to ask for, so that many are on their way at once.
//!
//! A listing begins as one run of pages. If that goes on, others are started further along the keys,
//! or, where the store cannot start after a key, in its folders. Each key is given once, and that
//! rests on no guess about the keys nor on how the store sorts them.

mod folders;
mod key_space;
mod page;
mod ranges;

pub(crate) use self::page::{Answer, MAX_IN_FLIGHT, PageRequest, Start};
use self::{folders::Folders, page::PageRun, ranges::Ranges};

/// Smaller pages count as parts of one, since so few keys say nothing of where the others lie.
const SMALLEST_PAGE: usize = 4;

#[derive(Default)]
pub(crate) struct Split {
    ranges: Ranges,
    folders: Option<Folders>,
    /// What the latest page of a run showed, for when the store turns out to need a listing by folders.
    has_large_folders: bool,
    /// The digest of each key so far. Its order is never looked at.
    #[allow(clippy::disallowed_types)]
    seen: std::collections::HashSet<[u8; 16]>,
    /// The most keys that a page has had.
    page_size: usize,
    in_flight: usize,
}

impl Split {
    /// Lists the keys that start with `root`.
    pub fn new(root: &str) -> Self {
        Self { ranges: Ranges::new(root), ..Self::default() }
    }

    /// Whether every key has been given. Requests that are still on their way can be dropped.
    pub fn is_done(&self) -> bool {
        self.ranges.is_done() || self.folders.as_ref().is_some_and(Folders::is_done)
    }

    /// A request to send now. Ask again after each answer.
    pub fn next(&mut self) -> Option<PageRequest> {
        if self.in_flight == MAX_IN_FLIGHT || self.is_done() {
            return None;
        }
        if self.has_large_folders && self.ranges.cannot_split() {
            self.folders.get_or_insert_with(|| Folders::new(&self.ranges.root));
        }
        let pages = (self.seen.len() / self.page_size.max(SMALLEST_PAGE)) as u64;
        let request = self.ranges.next(pages).or_else(|| self.folders.as_mut()?.next(pages))?;
        self.in_flight += 1;
        Some(request)
    }

    /// Says of each key whether it is new.
    pub fn answered(&mut self, request: &PageRequest, answer: Answer<'_>) -> Vec<bool> {
        self.in_flight -= 1;
        if matches!(request.run, PageRun::Range(run) if !self.ranges.awaits(run)) {
            return vec![false; answer.keys.len()];
        }
        self.page_size = self.page_size.max(answer.keys.len());
        let digest = |key: &str| {
            let mut digest = [0; 16];
            digest.copy_from_slice(&blake3::hash(key.as_bytes()).as_bytes()[..16]);
            digest
        };
        let new: Vec<bool> = answer.keys.iter().map(|key| self.seen.insert(digest(key))).collect();
        match (request.run, &mut self.folders) {
            (PageRun::Folder(pages), Some(folders)) => folders.answered(request, pages, answer),
            (PageRun::Folder(_), None) => {}
            (PageRun::Range(run), _) => {
                self.has_large_folders = folders::are_large(&self.ranges.root, &answer.keys);
                self.ranges.answered(run, answer, &new);
            }
        }
        new
    }

    /// A request has failed for good. Says whether the listing can do without it.
    pub fn failed(&mut self, request: &PageRequest) -> bool {
        self.in_flight -= 1;
        matches!(request.run, PageRun::Range(run) if self.ranges.failed(run))
    }
}
