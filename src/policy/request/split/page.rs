//! A listing's requests and their answers.

/// The most requests that are on their way at once.
pub(crate) const MAX_IN_FLIGHT: usize = 32;
/// Pages that are listed one after another before any other is asked for.
pub(super) const PLAIN_PAGES: u64 = 2;

/// A request for one page.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PageRequest {
    pub prefix: String,
    /// Whether the folders under the prefix are named, and not gone into.
    pub one_level: bool,
    pub start: Start,
    pub(super) run: PageRun,
}

impl PageRequest {
    pub fn first(prefix: String, one_level: bool) -> Self {
        Self { prefix, one_level, start: Start::First, run: PageRun::Folder(0) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Start {
    First,
    /// After this text. Such a request is a guess, which the listing can do without.
    After(String),
    /// Where the page that gave this token ended.
    Token(String),
}

/// The run of pages that a request belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PageRun {
    Range(u64),
    /// After this many pages.
    Folder(u64),
}

/// A store's answer, with whole keys in the store's order.
#[derive(Debug, Default)]
pub(crate) struct Answer<'a> {
    pub keys: Vec<&'a str>,
    pub folders: Vec<String>,
    /// Asks for the next page.
    pub token: Option<String>,
}
