//! A listing that is split gives each key once, in few rounds and for few requests more.

use std::collections::{BTreeMap, BTreeSet};

use super::check;
use crate::policy::{
    random::Random,
    request::split::{Answer, MAX_IN_FLIGHT, PageRequest, Split, Start},
};

use proptest::prelude::*;

const ROOT: &str = "data/";

/// What a store makes of where a page is to start.
#[derive(Debug, Clone, Copy, PartialEq)]
enum StartAfter {
    Honoured,
    /// As Azure does, it includes that key.
    Inclusive,
    Ignored,
    Refused,
    /// One request in three fails.
    Flaky,
}

#[derive(Debug, Clone, Copy)]
struct Kind {
    page_size: usize,
    start_after: StartAfter,
    /// `/` sorts before all else, as where folders are real.
    is_tree: bool,
    /// Pages take varying times, and may be short or empty.
    is_uneven: bool,
}

const S3: Kind =
    Kind { page_size: 1000, start_after: StartAfter::Honoured, is_tree: false, is_uneven: false };

struct Store {
    kind: Kind,
    /// By what they are sorted by.
    keys: BTreeMap<String, String>,
    random: Random,
}

#[derive(Debug, Default)]
struct Outcome {
    keys: Vec<String>,
    requests: usize,
    /// In the times that a page takes.
    rounds: u64,
}

impl Store {
    fn new(kind: Kind, seed: u64, keys: impl IntoIterator<Item = String>) -> Self {
        let mut store = Self { kind, keys: BTreeMap::new(), random: Random::new("split", &[seed]) };
        keys.into_iter().for_each(|key| store.put(format!("{ROOT}{key}")));
        ["data", "data0/a", "a"].into_iter().for_each(|outside| store.put(outside.to_owned()));
        store
    }

    fn put(&mut self, key: String) {
        self.keys.insert(self.order(&key), key);
    }

    fn order(&self, key: &str) -> String {
        if self.kind.is_tree { key.replace('/', "\0") } else { key.to_owned() }
    }

    fn inside(&self) -> BTreeSet<String> {
        self.keys.values().filter(|key| key.starts_with(ROOT)).cloned().collect()
    }

    fn page(&mut self, request: &PageRequest) -> Option<Answer<'_>> {
        let PageRequest { prefix, one_level, start, .. } = request;
        let from = match (start, self.kind.start_after) {
            (Start::Token(token), _) => token.clone(),
            (Start::First, _) | (_, StartAfter::Ignored) => self.order(prefix),
            (_, StartAfter::Refused) => return None,
            (_, StartAfter::Flaky) if self.random.below(3) == 0 => return None,
            (Start::After(key), StartAfter::Inclusive) => self.order(key),
            (Start::After(key), _) => self.order(key) + "\0",
        };
        let is_short = self.kind.is_uneven && self.random.below(8) == 0;
        let full = self.kind.page_size;
        let size = if is_short { self.random.below(full as u64) as usize } else { full };
        let mut answer = Answer::default();
        for (order, key) in self.keys.range(from..).take_while(|(_, key)| key.starts_with(prefix)) {
            let end = key[prefix.len()..].find('/').filter(|_| *one_level);
            let folder = end.map(|end| &key[..=prefix.len() + end]);
            if folder.is_some() && folder == answer.folders.last().map(String::as_str) {
                continue;
            }
            if answer.keys.len() + answer.folders.len() == size {
                answer.token = Some(order.clone());
                break;
            }
            match folder {
                Some(folder) => answer.folders.push(folder.to_owned()),
                None => answer.keys.push(key),
            }
        }
        Some(answer)
    }

    /// `meanwhile` is called before each answer.
    fn list(&mut self, mut meanwhile: impl FnMut(&mut Self)) -> Outcome {
        let (mut split, mut outcome) = (Split::new(ROOT), Outcome::default());
        let mut in_flight = BTreeMap::new();
        while !split.is_done() {
            while let Some(request) = split.next() {
                let takes = if self.kind.is_uneven { 1 + self.random.below(5) } else { 1 };
                in_flight.insert((outcome.rounds + takes, outcome.requests), request);
                outcome.requests += 1;
            }
            assert!(in_flight.len() <= MAX_IN_FLIGHT);
            let ((now, _), request) = in_flight.pop_first().expect("it waits for nothing");
            outcome.rounds = now;
            meanwhile(self);
            let Some(answer) = self.page(&request) else {
                assert!(split.failed(&request));
                continue;
            };
            let keys = answer.keys.clone().into_iter().zip(split.answered(&request, answer));
            outcome.keys.extend(keys.filter(|(_, new)| *new).map(|(key, _)| key.to_owned()));
        }
        outcome.keys.sort();
        outcome
    }
}

/// The key of the object with this number, of so many.
type Storage = fn(u64, u64) -> String;

fn hash(n: u64) -> u64 {
    Random::new("key", &[n]).bits()
}

fn word(n: u64, letters: std::ops::RangeInclusive<char>) -> String {
    let (mut random, first) = (Random::new("word", &[n]), *letters.start() as u32);
    let count = u64::from(*letters.end() as u32 - first + 1);
    let length = 4 + random.below(8);
    (0..length).filter_map(|_| char::from_u32(first + random.below(count) as u32)).collect()
}

const IN_FOLDERS: [(&str, Storage); 7] = [
    ("numbered folders", |n, _| format!("class_{:03}/img_{:04}.jpg", n % 100, n / 100)),
    ("numbered throughout", |n, all| format!("{:02}/{n:06}.jpg", n * 100 / all)),
    ("numbered across", |n, _| format!("class{}/{n}.bin", n % 100)),
    ("synsets", |n, _| format!("n{0:08}/n{0:08}_{1}.JPEG", hash(n % 100) % 15_000_000, n / 7)),
    ("named folders", |n, _| format!("{}/{:016x}.png", word(n % 100, 'a'..='z'), hash(n))),
    ("ten folders", |n, _| format!("{}/{:05}.png", word(n % 10, 'a'..='z'), n / 10)),
    ("splits", |n, _| {
        let split = ["test", "train", "train", "train", "val"][n as usize % 5];
        format!("{split}2017/{:012}.jpg", n * 6 + hash(n) % 6)
    }),
];

const FLAT: [(&str, Storage); 8] = [
    ("times", |n, _| {
        let (day, second) = (n * 37 / 86_400 + 315, n * 37 % 86_400);
        let date = format!("{}-{:02}-{:02}", 2023 + day / 360, day % 360 / 30 + 1, day % 30 + 1);
        format!("{date}T{:02}-{:02}-{:02}.jpg", second / 3600, second / 60 % 60, second % 60)
    }),
    ("hashes", |n, _| format!("{:016x}.jpg", hash(n))),
    ("padded", |n, _| format!("a-long-name-that-all-of-them-have_{n:012}.jpg")),
    ("unpadded", |n, _| format!("{n}.jpg")),
    ("sparse", |n, _| format!("COCO_train2014_{:012}.jpg", n * 6 + hash(n) % 6)),
    ("Cyrillic", |n, _| format!("{}{n}", word(n, 'а'..='я'))),
    ("Chinese", |n, _| format!("图{}{n}", word(n, '一'..='龥'))),
    ("two kinds", |n, _| format!("{}.{}.jpg", ["cat", "dog"][n as usize % 2], n / 2)),
];

fn keys(layout: Storage, count: u64) -> impl Iterator<Item = String> {
    (0..count).map(move |n| layout(n, count))
}

fn any_kind() -> impl Strategy<Value = Kind> {
    use StartAfter::*;
    let start_after = prop::sample::select(vec![Honoured, Inclusive, Ignored, Refused, Flaky]);
    (1..20usize, start_after, any::<bool>(), any::<bool>()).prop_map(
        |(page_size, start_after, is_tree, is_uneven)| Kind {
            page_size,
            start_after,
            is_tree,
            is_uneven,
        },
    )
}

/// Keys of a usual layout, among others that are each other's prefixes or sort oddly.
fn any_keys() -> impl Strategy<Value = Vec<String>> {
    let layout = prop::sample::select([&IN_FOLDERS[..], &FLAT].concat());
    let odd =
        prop::sample::select(vec!['a', 'b', '/', '.', ' ', '0', '~', 'é', '\u{d7ff}', char::MAX]);
    let odd = prop::collection::vec(odd, 0..6).prop_map(String::from_iter);
    (layout, 0..400u64, prop::collection::vec(odd, 0..200))
        .prop_map(|((_, layout), count, odd)| keys(layout, count).chain(odd).collect())
}

#[test]
fn every_key_is_listed_exactly_once() {
    check(300, (any_kind(), any::<u64>(), any_keys()), |(kind, seed, keys)| {
        let mut store = Store::new(kind, seed, keys);
        assert_eq!(store.list(|_| {}).keys, Vec::from_iter(store.inside()));
    });
}

#[test]
fn a_key_that_stays_is_listed_once_while_others_come_and_go() {
    check(200, (any_kind(), any::<u64>(), any_keys()), |(kind, seed, keys)| {
        let mut store = Store::new(kind, seed, keys.clone());
        let mut stayed = store.inside();
        let listed = store.list(|store| {
            let Some(key) = keys.get(store.random.below(600) as usize) else { return };
            let key = format!("{ROOT}{key}");
            store.keys.remove(&store.order(&key));
            stayed.remove(&key);
            store.put(key + "+");
        });
        assert!(listed.keys.is_sorted_by(|a, b| a < b));
        assert!(stayed.iter().all(|key| listed.keys.binary_search(key).is_ok()));
    });
}

#[test]
fn a_hundred_pages_take_under_a_fifth_of_the_time_and_about_twice_the_requests() {
    for (name, layout) in IN_FOLDERS.into_iter().chain(FLAT) {
        let Outcome { keys, requests, rounds } =
            Store::new(S3, 0, keys(layout, 100_000)).list(|_| {});
        assert!(
            keys.len() == 100_000 && rounds <= 18 && requests < 240,
            "{name}: {rounds}, {requests}"
        );
    }
}

#[test]
fn a_store_that_cannot_start_after_a_key_is_listed_by_its_folders() {
    for start_after in [StartAfter::Ignored, StartAfter::Refused] {
        let kind = Kind { start_after, page_size: 100, ..S3 };
        let cost = |layout: Storage| Store::new(kind, 0, keys(layout, 10_000)).list(|_| {});
        // The last has too few folders for that.
        for &(name, layout) in IN_FOLDERS.split_last().unwrap().1 {
            let Outcome { requests, rounds, .. } = cost(layout);
            assert!(rounds <= 16 && requests < 150, "{name}: {rounds}, {requests}");
        }
        assert!(cost(FLAT[0].1).requests <= 103);
        // Large folders come first, and then thousands with one file each.
        let mixed = cost(|n, _| format!("{:05}/{n}", if n < 1000 { n / 100 } else { n }));
        assert!(mixed.rounds <= 100 && mixed.requests < 1000, "{}", mixed.requests);
    }
}

#[test]
fn a_small_folder_costs_no_request_more() {
    for count in [0, 1, 1000, 1001, 2000] {
        let listed = Store::new(S3, 0, keys(FLAT[0].1, count)).list(|_| {});
        assert_eq!(listed.requests as u64, count.div_ceil(1000).max(1));
    }
}

#[test]
fn later_folders_are_listed_while_a_page_hangs_in_whatever_order_the_answers_come() {
    use StartAfter::*;
    let start_after = prop::sample::select(vec![Honoured, Inclusive, Ignored, Refused]);
    check(500, (start_after, any::<u64>()), |(start_after, seed)| {
        let keys = (0..1000).map(|n| format!("class{}/{n:04}", n / 100));
        let mut store = Store::new(Kind { start_after, page_size: 20, ..S3 }, seed, keys);
        let mut hangs = Some(Start::Token(format!("{ROOT}class1/0100")));
        let (mut split, mut in_flight) = (Split::new(ROOT), Vec::new());
        loop {
            while let Some(request) = split.next() {
                if hangs.take_if(|start| *start == request.start).is_none() {
                    in_flight.push(request);
                }
            }
            assert!(!in_flight.is_empty(), "all waits for the page that hangs");
            let request =
                in_flight.swap_remove(store.random.below(in_flight.len() as u64) as usize);
            match store.page(&request) {
                Some(answer) if answer.keys.iter().any(|key| key.contains("class9/")) => break,
                Some(answer) => drop(split.answered(&request, answer)),
                None => assert!(split.failed(&request)),
            }
        }
    });
}
