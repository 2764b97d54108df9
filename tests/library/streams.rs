//! Mixtures and streams: their reads, their place in the cache, and their records.

use std::time::Duration;

use tailcut::{
    ErrorKind, LoaderBuilder, OnError, OnLate, Report, Result, Sample, Shuffle,
    blocking::{Cache, Dataset, Loader, Mix},
};

use crate::{
    shards::Shards,
    stage::{DEADLINE, Stage, cache_only, eventually},
};

type Drawn = (String, u64);

fn drawn(batches: impl Iterator<Item = Result<Vec<Sample>>>) -> Vec<Drawn> {
    let name = |sample: Sample| (sample.source().unwrap_or_default().to_owned(), sample.index());
    batches.flat_map(Result::unwrap).map(name).collect()
}

/// A large source and a small one, on stores of their own and in one cache.
struct Pair {
    large: Stage,
    small: Stage,
}

impl Pair {
    fn new(large: u64, small: u64, size: usize) -> Self {
        Self { large: Stage::new(large, size), small: Stage::new(small, size).named("small") }
    }

    fn open(&self, capacity: u64) -> [Dataset; 2] {
        let cache = self.large.cache().capacity(capacity).timeout(Duration::from_secs(20));
        let cache: Cache = cache.open().unwrap();
        [&self.large, &self.small].map(|it| cache.dataset_from(it.clone()).open().unwrap())
    }

    fn loader(&self, capacity: u64) -> LoaderBuilder<Loader> {
        mixed(&self.open(capacity))
    }

    fn stage(&self, source: &str) -> &Stage {
        if source == "small" { &self.small } else { &self.large }
    }

    /// Read from other stores.
    fn plan(&self, batches: usize) -> Vec<Drawn> {
        let [large, small] = [&self.large, &self.small].map(|it| it.script().objects.len() as u64);
        drawn(Self::new(large, small, 1).loader(0).build().unwrap().stream(0).take(batches))
    }
}

fn mixed([large, small]: &[Dataset; 2]) -> LoaderBuilder<Loader> {
    let mix = Mix::builder().source("large", large).source("small", small);
    let mix = mix.weights([("large", 3.0), ("small", 1.0)]).build().unwrap();
    mix.loader().seed(3).batch_size(10).window(64)
}

#[test]
fn an_outage_of_every_store_is_not_felt_whether_the_cache_is_full_or_not() {
    // The small one has filled well before the outage. What it refuses then, the lead reads again.
    for capacity in [400 << 20, 8 << 20] {
        let pair = Pair::new(30_000, 20_000, 4096);
        let (plan, mut loader) = (pair.plan(420), pair.loader(capacity).build().unwrap());
        let mut batches = loader.stream(0);
        let mut served = drawn(batches.by_ref().take(300));
        eventually("the lead is built", || {
            plan[3000..3180].iter().all(|(source, index)| {
                let key = pair.stage(source).key(*index);
                pair.stage(source).script().answers.contains_key(&key)
            })
        });
        for mut script in [pair.large.script(), pair.small.script()] {
            script.held = script.objects.keys().cloned().collect();
        }
        served.extend(drawn(batches.by_ref().take(18)));
        [&pair.large, &pair.small].iter().for_each(|stage| stage.hold(&[]));
        served.extend(drawn(batches.by_ref().take(102)));
        assert_eq!(served, plan);
    }
}

#[test]
fn a_full_cache_comes_to_keep_the_small_source_that_repeats() {
    let pair = Pair::new(30_000, 500, 4096);
    let data = pair.open(8 << 20);
    assert!(data[0].warm().unwrap().full);
    let mut loader = mixed(&data).lookahead(Duration::ZERO).build().unwrap();
    let mut batches = loader.stream(0);
    eventually("the small source is cached", || {
        assert_eq!(drawn(batches.by_ref().take(50)).len(), 500);
        data[1].residency().unwrap().is_complete()
    });
    let before = pair.small.reads();
    assert_eq!(drawn(batches.take(400)).len(), 4000);
    assert_eq!(pair.small.reads(), before);
    assert!(data[0].residency().unwrap().resident > 500);
}

#[test]
fn a_resume_reads_nothing_that_it_skips() {
    let pair = Pair::new(5000, 5000, 10);
    let mut loader = pair.loader(50 << 20).lookahead(Duration::ZERO).build().unwrap();
    assert_eq!(drawn(loader.stream(1_000_000_000_000).take(1)).len(), 10);
    assert!(pair.large.reads() + pair.small.reads() <= 64 + 10);
    assert_eq!(loader.state().consumed(), Some(1_000_000_000_010));
}

#[test]
fn a_cache_that_is_full_of_the_past_is_warmed_for_the_next_positions() {
    let pair = Pair::new(30_000, 30_000, 4096);
    let data = pair.open(16 << 20);
    assert!(data[0].warm().unwrap().full);
    let loader = mixed(&data).build().unwrap();
    let warmed = loader.warm_stream(Some(5000), 400).unwrap();
    assert!(warmed.is_complete() && !warmed.full && warmed.samples == 400, "{warmed:?}");
    let too_many = loader.warm_stream(Some(9000), 1 << 30).unwrap();
    assert!(too_many.full && too_many.fetched < 8000, "{too_many:?}");
    assert!(loader.warm_stream(None, u64::MAX).is_err());
}

#[test]
fn with_lanes_every_world_size_has_the_same_steps_and_those_that_divide_them_read_ranges() {
    let shards = Shards::new(40, false);
    let serve = |capacity: u64, rank: u64, world_size: u64| {
        let loader =
            shards.open_cold(capacity).loader().shuffle(Shuffle::Blocks).lanes(4).span(200);
        let loader = loader.window(500).epochs(1).shard(rank, world_size).batch_size(50);
        (drawn(loader.build().unwrap().epoch(1)), shards.reads())
    };
    let (whole, _) = serve(0, 0, 1);
    let mut indices: Vec<u64> = whole.iter().map(|it| it.1).collect();
    indices.sort_unstable();
    assert!(indices.into_iter().eq(0..8000));
    for (capacity, world_size) in [(0, 1), (0, 2), (50 << 20, 4), (2 << 20, 1), (0, 5)] {
        let (own, (requests, bytes)) = serve(capacity, world_size - 1, world_size);
        let dealt = whole.iter().skip(world_size as usize - 1).step_by(world_size as usize);
        assert!(own.iter().eq(dealt));
        if world_size < 5 {
            assert!(requests.len() < own.len() / 20, "{} requests on {world_size}", requests.len());
            assert!(bytes < own.len() as u64 * 1300, "{bytes} bytes on {world_size}");
        }
    }
}

#[test]
fn with_lanes_the_world_size_may_change_in_mid_epoch() {
    let data = Shards::new(6, false).open_cold(50 << 20);
    let loader = data.loader().shuffle(Shuffle::Blocks).lanes(6).span(20).batch_size(10);
    let whole = drawn(loader.clone().build().unwrap().epoch(2));
    let mut first = loader.clone().shard(1, 2).build().unwrap();
    assert_eq!(drawn(first.epoch(2).take(3)).len(), 30);
    let rest = drawn(loader.clone().shard(2, 3).resume(first.state()).build().unwrap().epoch(2));
    assert!(rest.iter().eq(whole[62..].iter().step_by(3)));
    let refused = loader.lanes(12).resume(first.state()).build().unwrap_err();
    assert!(refused.to_string().contains("6 lanes"), "{refused}");
}

#[test]
fn a_bad_sample_gets_a_stand_in_of_its_source_that_the_ledger_names_and_replays() {
    let pair = Pair::new(300, 100, 10);
    let (plan, ledger) = (pair.plan(10), pair.large.folder.path().join("ledger.jsonl"));
    let fail = |(source, index): &Drawn, kind| {
        let key = pair.stage(source).key(*index);
        pair.stage(source).script().failures.insert(key, (kind, u32::MAX));
    };
    let bad = [0, plan.iter().position(|it| it.0 != plan[0].0).unwrap()];
    fail(&plan[bad[0]], ErrorKind::NotFound);
    fail(&plan[bad[1]], ErrorKind::Corrupt);
    let exact = pair.loader(50 << 20).max_replace(0.1);
    assert_eq!(
        exact.clone().build().unwrap().stream(0).next().unwrap().unwrap_err().kind(),
        ErrorKind::NotFound
    );

    let loader = exact.clone().on_error(OnError::Replace);
    let mut first = loader.clone().ledger(&ledger).build().unwrap();
    let served = drawn(first.stream(0).take(10));
    for (position, (served, planned)) in served.iter().zip(&plan).enumerate() {
        assert_eq!((&served.0, served.1 != planned.1), (&planned.0, bad.contains(&position)));
    }
    assert_eq!((first.stats().replaced, first.state().replaced()), (2, 2));
    assert_eq!(drawn(loader.clone().batch_size(1).build().unwrap().stream(0).take(100)), served);
    assert_eq!(std::fs::read_to_string(&ledger).unwrap().matches("\"error\":").count(), 2);
    let mut replay = exact.replay(&ledger).build().unwrap();
    assert_eq!(drawn(replay.stream(None).take(10)), served);
    assert_eq!(drawn(replay.stream(50).take(5)), served[50..]);
    assert_eq!(drawn(replay.stream(1 << 50).take(1)).len(), 10);

    let pair = Pair::new(300, 100, 10);
    let key = pair.stage(&plan[0].0).key(plan[0].1);
    pair.stage(&plan[0].0).script().failures.insert(key, (ErrorKind::PermissionDenied, u32::MAX));
    let mut forbidden = pair.loader(0).max_replace(0.1).on_error(OnError::Replace).build().unwrap();
    assert_eq!(
        forbidden.stream(0).next().unwrap().unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
}

#[test]
fn a_stream_earns_its_allowance_as_epochs_would() {
    let stage = Stage::new(100, 10);
    let data = stage.open();
    stage.script().objects.remove(&crate::stage::key(5, 100));
    let serve = |share| {
        let loader = data.loader().on_error(OnError::Replace).max_replace(share).batch_size(10);
        let mut loader = loader.build().unwrap();
        (loader.stream(0).take(50).filter(Result::is_ok).count(), loader.state().replaced())
    };
    assert_eq!(serve(0.01), (50, 5));
    assert_eq!(serve(0.009).1, 0);
}

#[test]
fn a_stream_may_swap_and_what_it_owes_is_served_after_a_resume_on_more_ranks() {
    let pair = Pair::new(300, 100, 10);
    let (plan, data) = (pair.plan(30), pair.open(50 << 20));
    let late = plan.iter().find(|it| it.0 == "large").unwrap();
    pair.large.hold(&[late.1]);
    cache_only(&data[0], (0..300).filter(|&index| index != late.1));
    cache_only(&data[1], 0..100);
    let loader = mixed(&data).on_late(OnLate::Swap).deadline(DEADLINE);
    let mut first = loader.clone().build().unwrap();
    let mut served = drawn(first.stream(0).take(4));
    assert!(!served.contains(late));
    pair.large.hold(&[]);
    for rank in 0..2 {
        let loader = loader.clone().on_late(OnLate::Wait).shard(rank, 2).resume(first.state());
        served.extend(drawn(loader.build().unwrap().stream(None).take(8)));
    }
    let mut planned = plan[..200].to_vec();
    [&mut served, &mut planned].iter_mut().for_each(|all| all.sort());
    assert_eq!(served, planned);
}

#[test]
fn the_report_shows_each_source_as_text() {
    let stage = Stage::new(40, 10);
    let mix = Mix::builder().source("<b>web", &stage.open()).build().unwrap();
    let ledger = stage.folder.path().join("ledger.jsonl");
    let mut loader = mix.loader().batch_size(10).ledger(&ledger).build().unwrap();
    assert_eq!(drawn(loader.stream(20).take(6)).len(), 60);
    let report = Report::read([ledger]).unwrap();
    let line = "<b>web: share 100.0% (weight 100.0%), 2.00 passes";
    assert!(report.to_string().contains(line), "{report}");
    assert!(report.to_html().contains("&lt;b&gt;web") && !report.to_html().contains("<b>web"));
}
