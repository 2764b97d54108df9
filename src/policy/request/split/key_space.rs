//! Takes keys for numbers between 0 and 1, to guess where those lie that have not been listed yet.
//!
//! The digits of each place are the characters that have been seen there, so a common prefix takes
//! no room, and hexadecimal or Cyrillic names fill all there is.

use std::collections::BTreeSet;

/// Keys of a page that are learned from.
const SAMPLES: usize = 64;
/// Places that are learned after the first in which a page's keys differ.
const FINER_PLACES: usize = 4;
const MAX_PLACES: usize = 1024;
const MAX_DIGITS: usize = 256;

#[derive(Default)]
pub(super) struct KeySpace {
    /// The characters that each place has had.
    seen: Vec<BTreeSet<char>>,
    /// Those that it is expected to have, in order.
    digits: Vec<Vec<char>>,
}

impl KeySpace {
    pub fn learn(&mut self, page: &[&str]) {
        let (Some(first), Some(last)) = (page.first(), page.last()) else { return };
        let common = first.chars().zip(last.chars()).take_while(|(a, b)| a == b).count();
        let mut has_grown = false;
        for key in page.iter().step_by((page.len() / SAMPLES) | 1).chain([last]) {
            let places = (common + 1 + FINER_PLACES).min(MAX_PLACES);
            for (place, character) in key.chars().take(places).enumerate() {
                if place == self.seen.len() {
                    self.seen.push(BTreeSet::new());
                }
                let seen = &mut self.seen[place];
                has_grown |= seen.len() < MAX_DIGITS && seen.insert(character);
            }
        }
        if has_grown {
            self.expect();
        }
    }

    /// A place that varies is expected to take what others do, of the kinds that it has had.
    fn expect(&mut self) {
        let varying = self.seen.iter().filter(|seen| seen.len() > 1).flatten().copied();
        let all: BTreeSet<char> = varying.chain('0'..='9').collect();
        let digits = self.seen.iter().map(|seen| {
            let kinds: BTreeSet<_> = seen.iter().filter_map(|&it| kind(it)).collect();
            let is_alike =
                |it: char| seen.len() > 1 && kind(it).is_some_and(|it| kinds.contains(&it));
            let mut digits = seen.clone();
            digits.extend(all.iter().copied().filter(|&it| is_alike(it)));
            digits.into_iter().collect()
        });
        self.digits = digits.collect();
    }

    /// From one text to another, or to the end.
    pub fn distance(&self, from: &str, to: Option<&str>) -> f64 {
        let (mut sum, mut unit) = (if to.is_some() { 0.0 } else { 1.0 }, 1.0);
        let (mut from, mut to) = (from.chars(), to.unwrap_or_default().chars());
        for digits in &self.digits {
            let value = |it: Option<char>| digits.partition_point(|&digit| Some(digit) < it) as f64;
            unit /= digits.len() as f64;
            sum += (value(to.next()) - value(from.next())) * unit;
        }
        sum
    }

    /// A short text about `distance` after `from`. Being short, it tends to be where a folder starts.
    pub fn near(&self, from: &str, distance: f64) -> Option<String> {
        let mut text = String::new();
        for digits in &self.digits {
            let to = |digit: char| self.distance(from, Some(&format!("{text}{digit}")));
            let below = digits.partition_point(|&digit| to(digit) <= distance).saturating_sub(1);
            let miss = |digit: char| (to(digit) - distance).abs();
            let around = digits[below..].iter().copied().take(2);
            let best = around.min_by(|&a, &b| miss(a).total_cmp(&miss(b)))?;
            if miss(best) <= distance / 2.0 {
                return Some(format!("{text}{best}"));
            }
            text.push(digits[below]);
        }
        None
    }

    /// The first text after all that are expected.
    pub fn beyond(&self) -> Option<String> {
        let varying = self.digits.iter().position(|digits| digits.len() > 1)?;
        let after = (*self.digits[varying].last()?..=char::MAX).nth(1)?;
        Some(self.digits[..varying].iter().flatten().copied().chain([after]).collect())
    }
}

/// Digits, small letters, capitals, and all that is not ASCII.
fn kind(character: char) -> Option<usize> {
    let kinds = ['0'..='9', 'a'..='z', 'A'..='Z', '\u{80}'..=char::MAX];
    kinds.iter().position(|kind| kind.contains(&character))
}
