//! Runs of pages that start at guessed places among the keys.
//!
//! Whichever run first brings a key sees to the key after it: in the same page, or by asking for the
//! next. So a run ends when its page ends in a known key, and no guess can leave a key out.

use std::{collections::BTreeMap, ops::Bound};

use super::{
    key_space::KeySpace,
    page::{Answer, MAX_IN_FLIGHT, PLAIN_PAGES, PageRequest, PageRun, Start},
};

/// A stretch of fewer pages is left to its run.
const WORTH_SPLITTING: f64 = 4.0;
const GUESSES_A_PAGE: u64 = 2;
/// Failed guesses, with none answered, that show the store to refuse them.
const REFUSALS: u64 = 2;

/// A run of pages, or a guess that is on its way.
#[derive(Default)]
struct Range {
    /// The last key that it brought, or where it was guessed.
    at: String,
    /// Two keys near by that are a page apart, which show how dense the keys are.
    page: (String, String),
    pages: u64,
    /// How many guesses may still be made ahead of it before its next page.
    guesses: u64,
    /// Its next request, unless that is on its way.
    next: Option<Start>,
}

#[derive(Default)]
pub(super) struct Ranges {
    pub root: String,
    /// By number. The first, which starts at the first key, is 0.
    runs: BTreeMap<u64, Range>,
    guesses: u64,
    /// Where guesses were made and runs began, and whether nothing new was there, once that is known.
    marks: BTreeMap<String, Option<bool>>,
    space: KeySpace,
    first_key: Option<String>,
    /// Whether the store starts a page where it is told to, once that is known.
    can_split: Option<bool>,
    refusals: u64,
}

impl Ranges {
    pub fn new(root: &str) -> Self {
        let first = Range { next: Some(Start::First), ..Range::default() };
        Self { root: root.to_owned(), runs: [(0, first)].into(), ..Self::default() }
    }

    pub fn is_done(&self) -> bool {
        self.runs.iter().all(|(&number, run)| is_guess(number, run))
    }

    /// Whether the store refuses or ignores where a page is to start. The first run is then the only
    /// one, and goes on to the end.
    pub fn cannot_split(&self) -> bool {
        self.can_split == Some(false)
    }

    pub fn awaits(&self, number: u64) -> bool {
        self.runs.contains_key(&number)
    }

    /// `pages` is how many pages the keys so far would fill.
    pub fn next(&mut self, pages: u64) -> Option<PageRequest> {
        let waiting =
            self.runs.iter_mut().find_map(|(&number, run)| Some((number, run.next.take()?)));
        let (number, start) = waiting.or_else(|| self.guess(pages))?;
        let prefix = self.root.clone();
        Some(PageRequest { prefix, one_level: false, start, run: PageRun::Range(number) })
    }

    /// `new` says of each key whether it came for the first time.
    pub fn answered(&mut self, number: u64, answer: Answer<'_>, new: &[bool]) {
        let Some(mut run) = self.runs.remove(&number) else { return };
        let Answer { keys, token, .. } = answer;
        let ends = keys.first().zip(keys.last());
        if is_guess(number, &run) {
            let is_ignored =
                ends.is_some_and(|(first, _)| self.first_key.as_deref() == Some(first));
            if is_ignored && self.can_split != Some(true) {
                return self.give_up();
            }
            self.can_split = Some(true);
            if let Some(vain) = self.marks.get_mut(&run.at) {
                *vain = Some(!new.contains(&true) && Some(&run.at) != self.space.beyond().as_ref());
            }
            let Some((&first, _)) = ends else { return };
            self.marks.entry(first.to_owned()).or_insert(Some(false));
        }
        if let Some((&first, &last)) = ends {
            self.first_key.get_or_insert_with(|| first.to_owned());
            if !self.cannot_split() {
                self.space.learn(&keys);
                // A run that this page has overtaken would only fetch the same keys again.
                let passed = &keys[..keys.len() - 1];
                self.runs.retain(|&other, run| {
                    is_guess(other, run) || passed.binary_search(&run.at.as_str()).is_err()
                });
                let is_anothers = new.last() == Some(&false) && (run.pages == 0 || run.at != last);
                if is_anothers && self.can_split == Some(true) {
                    return;
                }
            }
            let before = std::mem::replace(&mut run.at, last.to_owned());
            // From one page's end to the next, so that the gaps between folders count.
            match run.pages {
                0 if number == 0 => run.page = (first.to_owned(), last.to_owned()),
                0 => {}
                _ => run.page = (before, last.to_owned()),
            }
        }
        if let Some(token) = token {
            let (pages, next) = (run.pages + 1, Some(Start::Token(token)));
            self.runs.insert(number, Range { pages, guesses: GUESSES_A_PAGE, next, ..run });
        }
    }

    /// Says whether the listing can do without this run.
    pub fn failed(&mut self, number: u64) -> bool {
        let Some(run) = self.runs.remove(&number) else { return true };
        self.refusals += 1;
        if self.can_split.is_none() {
            // It may be the only place to guess, and one refusal shows nothing.
            self.marks.remove(&run.at);
            if self.refusals == REFUSALS {
                self.give_up();
            }
        }
        is_guess(number, &run)
    }

    fn give_up(&mut self) {
        self.can_split = Some(false);
        self.runs.retain(|&number, _| number == 0);
    }

    fn guess(&mut self, pages: u64) -> Option<(u64, Start)> {
        if self.cannot_split() || self.guesses >= most_guesses(pages) {
            return None;
        }
        let (at, near, guesses) = match self.beyond() {
            Some((at, last)) => (at, self.runs.get_mut(&last)?, 0),
            None => {
                let (at, number) = self.in_longest_stretch(pages)?;
                let run = self.runs.get_mut(&number)?;
                run.guesses -= 1;
                // One guess may build on another, but no third on that.
                let guesses = u64::from(run.pages > 0);
                (at, run, guesses)
            }
        };
        let guess =
            Range { at: at.clone(), page: near.page.clone(), pages: 0, guesses, next: None };
        self.guesses += 1;
        self.marks.insert(at.clone(), None);
        self.runs.insert(self.guesses, guess);
        Some((self.guesses, Start::After(at)))
    }

    /// A place past all keys like those so far, unless that has been tried, and the run before it.
    fn beyond(&self) -> Option<(String, u64)> {
        let (&number, last) = self.runs.iter().max_by_key(|(_, run)| &run.at)?;
        let at = self.space.beyond().filter(|at| last.at < *at && self.end_of(last).is_none())?;
        Some((at, number))
    }

    /// The middle of what seems the longest way that a run has left, and that run.
    fn in_longest_stretch(&self, listed: u64) -> Option<(String, u64)> {
        let runs = self.runs.iter().filter(|(_, run)| run.guesses > 0);
        let stretches = runs.filter_map(|(&number, run)| {
            let page = self.space.distance(&run.page.0, Some(&run.page.1));
            let end = self.end_of(run);
            let mut pages = self.space.distance(&run.at, end.map(|(end, _)| end)) / page;
            // The keys stop somewhere before its end, and halving may take long to find where. So
            // its last guess takes them to go on for twice as many as have been listed.
            if end.is_some_and(|(_, vain)| vain) && run.guesses == 1 {
                pages = pages.min(listed as f64 * 2.0);
            }
            (page > 0.0 && pages >= WORTH_SPLITTING).then_some((pages, page, number))
        });
        let mut stretches: Vec<_> = stretches.collect();
        stretches.sort_by(|a, b| b.0.total_cmp(&a.0));
        stretches.into_iter().find_map(|(pages, page, number)| {
            let run = self.runs.get(&number)?;
            let at = self.space.near(&run.at, pages * page / 2.0)?;
            let is_inside = at > run.at && self.end_of(run).is_none_or(|(end, _)| *at < *end);
            is_inside.then_some((at, number))
        })
    }

    /// The mark from which on the keys are another run's, and whether the nearest guess that has
    /// been answered was in vain.
    fn end_of(&self, run: &Range) -> Option<(&str, bool)> {
        let mut later = self.marks.range::<str, _>((Bound::Excluded(&*run.at), Bound::Unbounded));
        let (mark, _) = later.clone().next()?;
        Some((mark, later.find_map(|(_, &vain)| vain) == Some(true)))
    }
}

fn is_guess(number: u64, run: &Range) -> bool {
    number > 0 && run.pages == 0
}

/// Each guess costs about one request more than a plain listing makes, so they are earned.
fn most_guesses(pages: u64) -> u64 {
    let early = (pages + 1).saturating_sub(PLAIN_PAGES) * 3;
    early.min(MAX_IN_FLIGHT as u64 + pages)
}
