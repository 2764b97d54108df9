//! The group cache, on a Valkey server of the benchmark's own. A node is a cache folder.
//!
//! A hit is compared with a bare `GET` of the same values through the same client, unchecked and
//! not kept, in turns of 100 reads. The epochs and the model of 512 MiB count every byte from the
//! store. The extra reads are hedges, sent when busy cores make the group look slow.

use std::{sync::Barrier, thread, time::Instant};

use futures::executor::block_on;
use tailcut::{
    CacheBuilder,
    blocking::{Cache, Dataset},
};
use tempfile::TempDir;

use crate::{
    support::{
        self, BUCKET,
        proxy::{Faults, Proxy},
        store::Store,
        valkey::Valkey,
    },
    table::{Goal, Row, Unit},
    workload::{self, BATCH, SAMPLES, SIZE, each_seed},
};

const HITS: u64 = 2000;
/// The ways of reading take turns after this many reads, so that they meet the same noise.
const TURN: usize = 100;
const NODES: u64 = 4;
const EPOCHS: u64 = 3;
const MODEL_BYTES: usize = 512 << 20;

#[derive(Clone, Copy)]
enum Setting {
    Apart,
    Grouped,
    /// Grouped too.
    Unhedged,
}

/// A group, and a store whose answers are counted.
struct Site {
    valkey: Valkey,
    proxy: Proxy,
    scratch: TempDir,
}

impl Site {
    fn new(store: &Store, seed: u64, faults: Faults) -> Self {
        let proxy = Proxy::start(store.address(), seed, faults);
        Self { valkey: Valkey::start(""), proxy, scratch: TempDir::new().unwrap() }
    }

    fn node(&self, nth: u64) -> CacheBuilder<Cache> {
        workload::cache_at(&self.scratch.path().join(nth.to_string()), &self.proxy.endpoint())
    }

    fn member(&self, nth: u64) -> CacheBuilder<Cache> {
        self.node(nth).group(self.valkey.url())
    }

    /// What the store sent while all nodes did `work` at once, over `bytes`.
    fn reads(&self, setting: Setting, bytes: usize, work: impl Fn(&Cache, u64) + Sync) -> f64 {
        let start = Barrier::new(NODES as usize);
        thread::scope(|scope| {
            for nth in 0..NODES {
                let (start, work) = (&start, &work);
                scope.spawn(move || {
                    let cache = match setting {
                        Setting::Apart => self.node(nth),
                        Setting::Grouped => self.member(nth),
                        Setting::Unhedged => self.member(nth).hedge_budget(0.0),
                    };
                    let cache = cache.open().unwrap();
                    start.wait();
                    work(&cache, nth);
                    cache.close();
                });
            }
        });
        self.proxy.counts().body_bytes as f64 / bytes as f64
    }
}

/// Reads the nth value, and returns its length.
type Way<'a> = &'a mut dyn FnMut(usize) -> usize;

/// Medians, in seconds.
struct Hits {
    bare: f64,
    bare_blocking: f64,
    no_disk: f64,
    with_disk: f64,
}

pub fn hit(seeds: u64) -> Vec<Row> {
    let mut rows = Vec::new();
    for size in [SIZE, 110 << 10] {
        let store = workload::store(HITS, size);
        let runs = each_seed(seeds, 1, |seed| time_hits(&store, seed, size));
        let row = |measure: &str, unit, goal, figure: fn(&Hits) -> f64| {
            Row::new(format!("{} KiB, {measure}", size >> 10), unit, goal, &runs, figure)
        };
        let goal = Goal::AtMost(1.3);
        rows.extend([
            row("a hit", Unit::Micros, Goal::None, |hits| hits.with_disk).beside(
                "bare GET",
                &runs,
                |hits| hits.bare,
            ),
            row("over a bare GET", Unit::Ratio, goal, |hits| hits.with_disk / hits.bare),
            row("the same with no disk", Unit::Ratio, goal, |hits| hits.no_disk / hits.bare),
            row("over a GET on a blocking socket", Unit::Ratio, Goal::None, |hits| {
                hits.with_disk / hits.bare_blocking
            }),
        ]);
    }
    rows
}

fn time_hits(store: &Store, seed: u64, size: usize) -> Hits {
    let site = Site::new(store, seed, Faults::default());
    let open = |cache: CacheBuilder<Cache>| {
        cache.open().unwrap().dataset(workload::root()).open().unwrap()
    };
    let first = open(site.member(0).capacity(0).hedge_budget(0.0));
    (0..HITS).for_each(|index| drop(first.get_index(index).unwrap()));
    block_on(first.cache().close());
    let (keys, filled) = (site.valkey.values(), site.proxy.gets());
    let (no_disk, with_disk) = (open(site.member(1).capacity(0)), open(site.member(2)));

    let client = redis::Client::open(site.valkey.url()).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let shared = client.get_multiplexed_async_connection_with_config(&config);
    let mut shared = runtime.block_on(shared).unwrap();
    let mut blocking = client.get_connection().unwrap();
    let get = |nth: usize| redis::Cmd::get(&keys[nth]);
    let length = |value| match value {
        Ok(redis::Value::BulkString(bytes)) => bytes.len(),
        other => panic!("the group answered {other:?}"),
    };
    let hit = |data: &Dataset, nth: usize| data.get_index(nth as u64).unwrap().size() as usize;
    let mut ways: [(Way<'_>, Vec<f64>); 4] = [
        (&mut |nth| length(block_on(get(nth).query_async(&mut shared))), Vec::new()),
        (&mut |nth| length(get(nth).query(&mut blocking)), Vec::new()),
        (&mut |nth| hit(&no_disk, nth), Vec::new()),
        (&mut |nth| hit(&with_disk, nth), Vec::new()),
    ];
    for first in (0..HITS as usize).step_by(TURN) {
        for (read, times) in &mut ways {
            for nth in first..first + TURN {
                let began = Instant::now();
                assert!(read(nth) >= size);
                times.push(began.elapsed().as_secs_f64());
            }
        }
    }
    assert!(site.proxy.gets() - filled < HITS / 100, "these were not group hits");
    block_on(with_disk.cache().close());
    let [bare, bare_blocking, no_disk, with_disk] = ways.map(|(_, mut times)| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    Hits { bare, bare_blocking, no_disk, with_disk }
}

pub fn epochs(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    compare("three epochs", seeds, |seed, setting| {
        let site = Site::new(&store, seed, workload::healthy());
        site.reads(setting, SAMPLES as usize * SIZE, |cache, rank| {
            let data = cache.dataset(workload::root()).open().unwrap();
            let loader = data.loader().seed(seed).shard(rank, NODES).batch_size(BATCH);
            let mut loader = loader.epochs(EPOCHS).build().unwrap();
            for epoch in 0..EPOCHS {
                for batch in loader.epoch(epoch) {
                    for sample in batch.unwrap() {
                        let key = workload::key(sample.index());
                        assert!(*sample.data() == support::bytes_of(&key, SIZE));
                    }
                    thread::sleep(workload::STEP);
                }
            }
        })
    })
}

pub fn model(seeds: u64) -> Vec<Row> {
    let (store, weights) = (Store::start(), support::bytes_of("weights", MODEL_BYTES));
    let sum = blake3::hash(&weights);
    store.put("model/weights", weights);
    compare("one model", seeds, |seed, setting| {
        Site::new(&store, seed, workload::healthy()).reads(setting, MODEL_BYTES, |cache, _| {
            let fetched = cache.fetch(format!("s3://{BUCKET}/model")).unwrap();
            let file = std::fs::File::open(fetched.path().join("weights")).unwrap();
            assert_eq!(blake3::Hasher::new().update_reader(file).unwrap().finalize(), sum);
        })
    })
}

fn compare(what: &str, seeds: u64, run: impl Fn(u64, Setting) -> f64 + Sync) -> Vec<Row> {
    let row = |measure: String, setting| {
        let runs = each_seed(seeds, 1, |seed| run(seed, setting));
        Row::new(measure, Unit::Ratio, Goal::AtMost(1.1), &runs, |&reads| reads)
    };
    let measure = format!("{NODES} nodes, {what}: bytes from the store over the data's");
    vec![
        row(measure, Setting::Grouped)
            .beside("no group", &[run(0, Setting::Apart)], |&reads| reads),
        row("the same, `--hedge-budget 0`".into(), Setting::Unhedged),
    ]
}
