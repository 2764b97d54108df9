//! Shards: what is read, how often, and in what order it is served.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tailcut::{
    Bytes, Content, ErrorKind, Format, LoaderBuilder, Object, OnLate, Request, Result, Sample,
    Shuffle, Source,
    blocking::{Cache, Dataset, Loader},
};
use tempfile::TempDir;

use crate::stage::{DEADLINE, NEVER, cache_only, scratch, sorted};

const ROWS: u64 = 200;
const LINE: usize = 1000;

#[derive(Default)]
struct Contents {
    shards: BTreeMap<String, Bytes>,
    reads: Vec<(String, Range<u64>)>,
    held: Option<String>,
}

/// JSON Lines shards in memory, whose every line names its own index.
#[derive(Clone)]
pub struct Shards(Arc<Mutex<Contents>>, Arc<TempDir>);

fn line(index: u64) -> String {
    format!("{{\"index\":{index:>width$}}}", width = LINE - 11)
}

fn shard(nth: u64, gzip: bool) -> (String, Bytes) {
    let text: String = (nth * ROWS..(nth + 1) * ROWS).map(|index| line(index) + "\n").collect();
    if !gzip {
        return (format!("{nth:02}.jsonl"), text.into());
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    (format!("{nth:02}.jsonl.gz"), encoder.finish().unwrap().into())
}

impl Shards {
    pub fn new(count: u64, gzip: bool) -> Self {
        let mut shards: BTreeMap<_, _> = (0..count).map(|nth| shard(nth, gzip)).collect();
        shards.insert("README.md".into(), "about".into());
        Self(Arc::new(Mutex::new(Contents { shards, ..Contents::default() })), Arc::new(scratch()))
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap()
    }

    fn try_open(&self, capacity: u64) -> Result<Dataset> {
        Cache::builder(self.1.path())
            .capacity(capacity)
            .hedge_budget(0.0)
            .open()?
            .dataset_from(self.clone())
            .open()
    }

    /// Indexed, with nothing cached and no read counted.
    pub fn open_cold(&self, capacity: u64) -> Dataset {
        let data = self.try_open(capacity).unwrap();
        if capacity > 0 {
            futures::executor::block_on(data.cache().evict_all()).unwrap();
        }
        self.reads();
        data
    }

    /// The reads since this was last asked, and their bytes.
    pub fn reads(&self) -> (Vec<String>, u64) {
        let reads = std::mem::take(&mut self.contents().reads);
        (
            reads.iter().map(|(key, _)| key.clone()).collect(),
            reads.iter().map(|(_, range)| range.end - range.start).sum(),
        )
    }

    fn bytes(&self) -> u64 {
        self.contents().shards.values().map(|bytes| bytes.len() as u64).sum::<u64>() - 5
    }
}

impl Source for Shards {
    fn name(&self) -> &str {
        "shards"
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let object = |(key, bytes): (&String, &Bytes)| {
            Ok(Object::new(key, bytes.len() as u64, blake3::hash(bytes).to_string()))
        };
        futures::stream::iter(self.contents().shards.iter().map(object).collect::<Vec<_>>()).boxed()
    }

    fn read(&self, request: Request) -> BoxFuture<'_, Result<Content>> {
        async move {
            while self.contents().held.as_ref() == Some(&request.key) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            let mut contents = self.contents();
            let range = request.range.expect("shards are read by range");
            contents.reads.push((request.key.clone(), range.clone()));
            Ok(Content::new(
                contents.shards[&request.key].slice(range.start as usize..range.end as usize),
            ))
        }
        .boxed()
    }
}

pub fn serve(batches: impl Iterator<Item = Result<Vec<Sample>>>) -> Vec<u64> {
    let checked = |sample: Sample| {
        assert_eq!(*sample.data(), line(sample.index()));
        assert!(sample.key().ends_with(&format!("#{}", sample.index() % ROWS)));
        sample.index()
    };
    batches.flat_map(Result::unwrap).map(checked).collect()
}

fn blocks(data: &Dataset) -> LoaderBuilder<Loader> {
    data.loader()
        .shuffle(Shuffle::Blocks)
        .span(300)
        .window(1)
        .seed(5)
        .batch_size(10)
        .epochs(1)
        .deadline(NEVER)
}

#[test]
fn what_indexing_reads_through_is_not_fetched_again() {
    for gzip in [false, true] {
        let shards = Shards::new(5, gzip);
        let data = shards.try_open(16 << 20).unwrap();
        assert_eq!(
            (
                data.format(),
                data.objects(),
                data.recognised().left_out.iter().map(|it| it.count).sum::<u64>(),
                data.len()
            ),
            (Format::JsonLines, 5, 1, 1000)
        );
        assert_eq!(sorted(serve(data.loader().build().unwrap().epoch(0))), Vec::from_iter(0..1000));
        let excerpt = shard(0, gzip).1.len().min(64 << 10) as u64;
        assert_eq!(shards.reads().1, shards.bytes() + excerpt);
        assert_eq!(data.index_of(&data.key(417).unwrap()), Some(417));
    }
}

#[test]
fn only_shards_that_changed_or_failed_are_indexed_again() {
    let shards = Shards::new(5, true);
    shards.try_open(16 << 20).unwrap();
    let ((key, whole), (new_key, new)) = (shard(2, true), shard(5, true));
    shards.contents().shards.insert(key.clone(), whole.slice(..whole.len() / 2));
    shards.reads();
    let error = shards.try_open(16 << 20).unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().starts_with(&key), "{error}");
    assert_eq!(shards.reads().0, [&*key]);

    shards.contents().shards.extend([(key, whole), (new_key.clone(), new)]);
    assert_eq!(shards.try_open(16 << 20).unwrap().residency().unwrap().resident, 1200);
    assert_eq!(shards.reads().0, [new_key]);
}

#[test]
fn a_cold_sample_is_a_range_and_neighbours_share_one() {
    let shards = Shards::new(2, false);
    let data = shards.open_cold(16 << 20);
    assert_eq!(serve([data.get_many(&[7])].into_iter()), [7]);
    assert_eq!(shards.reads().1, LINE as u64 - 1);
    assert_eq!(
        serve([data.get_many(&[52, 50, 53, 150, 199, 200])].into_iter()),
        [52, 50, 53, 150, 199, 200]
    );
    assert_eq!(shards.reads().0.len(), 4);
    assert!(data.warm().unwrap().is_complete());
    assert!(shards.reads().0.len() <= 4);
}

#[test]
fn a_block_is_decoded_once_for_all_its_rows() {
    for capacity in [0, 16 << 20] {
        let shards = Shards::new(5, true);
        let data = shards.open_cold(capacity);
        let served = serve(data.loader().window(16).epochs(1).build().unwrap().epoch(0));
        assert_eq!(sorted(served), Vec::from_iter(0..1000));
        assert_eq!(shards.reads().0.len(), 5);
    }
}

#[test]
fn under_the_block_shuffle_ranks_read_their_own_shards_once() {
    for gzip in [false, true] {
        let shards = Shards::new(30, gzip);
        let (mut served, mut read) = (Vec::new(), 0);
        for rank in 0..3 {
            let data = shards.open_cold(600 << 10);
            served.extend(serve(blocks(&data).shard(rank, 3).build().unwrap().epoch(0)));
            let (keys, bytes) = shards.reads();
            assert!(
                keys.len() <= 20 && keys.iter().collect::<BTreeSet<_>>().len() == 10,
                "{keys:?}"
            );
            read += bytes;
        }
        assert!(read <= shards.bytes() * 11 / 10, "{read}");
        assert!(
            served.windows(2).filter(|pair| pair[0] + 1 == pair[1]).count() < 100,
            "spans are mixed"
        );
        assert_eq!(sorted(served), Vec::from_iter(0..6000));
    }
}

#[test]
fn a_late_range_is_swapped_whole_and_the_ledger_replays_it() {
    let shards = Shards::new(45, false);
    let (data, ledger) = (shards.open_cold(16 << 20), shards.1.path().join("ledger"));
    let calm = Shards::new(45, false).open_cold(0);
    let plan = serve(blocks(&calm).on_late(OnLate::Wait).build().unwrap().epoch(0));
    let late = plan[0] / ROWS;
    cache_only(&data, (0..data.len()).filter(|index| index / ROWS != late));
    shards.contents().held = Some(shard(late, false).0);
    let mut loader = blocks(&data).deadline(DEADLINE).ledger(&ledger).build().unwrap();
    let mut batches = loader.epoch(0);
    let mut served = serve(batches.by_ref().take(100));
    assert_eq!(
        served,
        plan.iter().copied().filter(|index| index / ROWS != late).take(1000).collect::<Vec<_>>()
    );
    let state = loader.state();
    shards.contents().held = None;
    served.extend(serve(batches));
    let is_late = |index: &&u64| *index / ROWS == late;
    assert!(served.windows(256).all(|stretch| stretch.iter().filter(is_late).count() <= 16));
    assert_eq!(serve(data.loader().replay(&ledger).build().unwrap().epoch(0)), served);
    assert_eq!(
        sorted(serve(blocks(&data).resume(state).build().unwrap().epoch(0))),
        sorted(served[1000..].to_vec())
    );
}

#[test]
fn under_the_block_shuffle_the_world_size_changes_only_between_epochs() {
    let data = Shards::new(4, false).open_cold(0);
    for (batches, accepted) in [(3, false), (80, true)] {
        let mut loader = blocks(&data).build().unwrap();
        serve(loader.epoch(0).take(batches));
        let resumed = blocks(&data).shard(1, 2).resume(loader.state()).build();
        assert_eq!(
            resumed.ok().map(|mut loader| [0, 1].map(|epoch| serve(loader.epoch(epoch)).len())),
            accepted.then_some([0, 400])
        );
    }
}

#[test]
fn a_subset_keeps_to_itself_under_the_block_shuffle() {
    let data = Shards::new(4, false).open_cold(0);
    let subset = Vec::from_iter((0..800).rev().step_by(3));
    assert_eq!(
        sorted(serve(blocks(&data).subset(subset.clone()).build().unwrap().epoch(0))),
        sorted(subset)
    );
}

#[test]
fn shards_are_picked_by_name_braces_glob_or_manifest() {
    let (folder, scratch) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    (0..12)
        .map(|nth| shard(nth, false))
        .for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    let cache = Cache::builder(scratch.path().join("cache")).open().unwrap();
    let dataset = |name: &str| cache.dataset(folder.path().join(name));
    let manifest = scratch.path().join("all");
    dataset("").open().unwrap().save_manifest(&manifest).unwrap();
    let picked = [
        dataset("03.jsonl"),
        dataset("{03..05}.jsonl"),
        dataset("0*.jsonl"),
        dataset("").include("{03..04}.*"),
        cache.dataset(&manifest).include("03*"),
    ];
    for (dataset, (count, first)) in
        picked.into_iter().zip([(1, 3), (3, 3), (10, 0), (2, 3), (1, 3)])
    {
        let data = dataset.open().unwrap();
        assert_eq!((data.len(), data.key(1).unwrap()), (count * ROWS, format!("0{first}.jsonl#1")));
        assert_eq!(*data.get_index(1).unwrap().data(), line(first * ROWS + 1));
    }
    assert!(dataset("{10..12}.jsonl").open().unwrap_err().to_string().contains("12.jsonl"));
    assert_eq!(cache.dataset(&manifest).format(Format::Files).open().unwrap().len(), 12);
}

#[test]
fn a_billion_token_sequences_need_no_list() {
    let folder = TempDir::new().unwrap();
    std::fs::File::create(folder.path().join("train.bin"))
        .unwrap()
        .set_len(16_000_000_000)
        .unwrap();
    let cache = Cache::builder(folder.path().join("cache")).capacity(64 << 20).open().unwrap();
    let data = cache.dataset(folder.path()).dtype("uint16").sequence_length(8).open().unwrap();
    assert_eq!(
        (data.len(), data.get("train.bin#999999999").unwrap().data().len()),
        (1_000_000_000, 16)
    );
    for shuffle in [Shuffle::Full, Shuffle::Blocks] {
        let mut loader = data.loader().shuffle(shuffle).window(64).batch_size(8).build().unwrap();
        assert_eq!(loader.epoch(0).next().unwrap().unwrap().len(), 8);
    }
}

#[test]
fn a_block_larger_than_memory_and_cache_is_read_once_by_the_block_shuffle() {
    let shards = Shards::new(0, true);
    let mut member = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let noise = |n: u64| blake3::hash(&n.to_le_bytes()).to_hex().repeat(32);
    member
        .write_all(format!("\"{}\"\n", (0..512).map(noise).collect::<String>()).as_bytes())
        .unwrap();
    shards
        .contents()
        .shards
        .insert("large.jsonl.gz".into(), member.finish().unwrap().repeat(330).into());
    let data = shards.open_cold(0);
    let mut loader = blocks(&data).span(8).window_bytes(1).build().unwrap();
    let mut batches = loader.epoch(0);
    let first = batches.next().unwrap().unwrap().len();
    // The decoder runs on until it has no room left.
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(first + batches.map(|batch| batch.unwrap().len()).sum::<usize>(), 330);
    assert_eq!(shards.reads().1, shards.bytes());
}

#[test]
fn shards_without_an_ending_that_braces_name_are_looked_into() {
    let (folder, scratch) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    for (name, nth) in [("part-0", 0), ("part-1", 1), ("part-2.jsonl", 2), ("part-3.jsonl", 3)] {
        std::fs::write(folder.path().join(name), shard(nth, false).1).unwrap();
    }
    std::fs::write(folder.path().join("empty.parquet"), "").unwrap();
    let cache = Cache::builder(scratch.path()).open().unwrap();
    let open = |pattern| cache.dataset(folder.path().join(pattern)).open();
    assert_eq!(
        ["part-{0..1}", "part-{1,2.jsonl,3.jsonl}"].map(|pattern| open(pattern).unwrap().len()),
        [400, 600]
    );
    assert!(open("*.parquet").unwrap_err().to_string().contains("empty.parquet"));
}

#[test]
fn a_full_shuffle_of_shards_that_fit_the_cache_reads_neighbours_together_in_the_exact_order() {
    let epoch = |tune: fn(LoaderBuilder<Loader>) -> LoaderBuilder<Loader>| {
        let shards = Shards::new(20, false);
        let loader = shards.open_cold(64 << 20).loader().seed(3).window(64).on_late(OnLate::Wait);
        let order = serve(tune(loader).epochs(1).build().unwrap().epoch(0));
        let (requests, bytes) = shards.reads();
        let samples = order.len() as f64;
        (order, requests.len() as f64 / samples, bytes as f64 / samples / LINE as f64)
    };
    let (order, requests, bytes) = epoch(|loader| loader);
    assert!(requests <= 0.1 && bytes < 1.2, "{requests} {bytes}");
    let (one_by_one, requests, _) = epoch(|loader| loader.lookahead(Duration::ZERO));
    assert!(order == one_by_one && requests > 0.9, "{requests}");
}

#[test]
fn the_first_batch_is_read_without_its_neighbours() {
    let shards = Shards::new(20, false);
    let loader = shards.open_cold(64 << 20).loader().batch_size(8).on_late(OnLate::Wait);
    let first = serve(loader.build().unwrap().epoch(0).take(1));
    let reads = shards.contents().reads.clone();
    for index in first {
        let (key, start) = (shard(index / ROWS, false).0, index % ROWS * LINE as u64);
        assert!(reads.contains(&(key, start..start + LINE as u64 - 1)), "{index}");
    }
}

#[test]
fn neighbours_that_this_node_will_not_read_or_cannot_keep_are_left_in_the_store() {
    type Tune = fn(LoaderBuilder<Loader>) -> LoaderBuilder<Loader>;
    let cases: [(u64, Tune); 4] = [
        (64 << 20, |loader| loader.shard(1, 4)),
        (64 << 20, |loader| loader.subset((0..20 * ROWS).step_by(10))),
        (64 << 20, |loader| loader.order((0..20 * ROWS).step_by(10))),
        (2 << 20, |loader| loader),
    ];
    for (nth, (capacity, tune)) in cases.into_iter().enumerate() {
        let shards = Shards::new(20, false);
        let loader = shards.open_cold(capacity).loader().window(64).on_late(OnLate::Wait);
        let served = serve(tune(loader).epochs(1).build().unwrap().epoch(0)).len();
        let share = shards.reads().1 as f64 / (served * LINE) as f64;
        assert!(share < 1.2, "case {nth} read {share} times its bytes");
    }
}

#[test]
fn a_consumer_with_steps_that_is_short_of_samples_gets_its_own_first() {
    let shards = Shards::new(100, false);
    let loader = shards.open_cold(256 << 20).loader().batch_size(4).window(8);
    let mut loader =
        loader.lookahead(Duration::from_nanos(1)).on_late(OnLate::Wait).build().unwrap();
    let mut batches = loader.epoch(0).inspect(|_| std::thread::sleep(Duration::from_millis(20)));
    // The lead runs freely until the pace is known, a second in.
    serve(batches.by_ref().take(60));
    let has_read_singly = (0..200).any(|_| {
        serve(batches.by_ref().take(5));
        let (requests, bytes) = shards.reads();
        !requests.is_empty() && bytes <= (requests.len() * LINE) as u64
    });
    assert!(has_read_singly);
}
