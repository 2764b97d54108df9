//! Hits in the page cache against two key-value stores, and on two threads and two processes.
//!
//! Random batches are read from 512 MiB for 0.7 s, and each value is copied out. RocksDB is
//! compacted and uncompressed, and gets the better of `pread` and mapped reads.

use std::{
    hint::black_box,
    path::Path,
    thread,
    time::{Duration, Instant, SystemTime},
};

use tailcut::{blocking::Dataset, internal::Random};
use tempfile::TempDir;

use crate::{
    filled::{self, Made, SIZES},
    probe,
    table::{Goal, Row, Unit},
    workload::each_seed,
};

/// Far more than the processor's caches hold.
const BYTES: usize = 512 << 20;
const TIMED: Duration = Duration::from_millis(700);
/// For a child process to open the cache and touch every sample.
const CHILD_START: Duration = Duration::from_secs(4);

/// Reads a batch, with its bytes copied out.
type Read<'a> = &'a (dyn Fn(&[u64]) + Sync);

/// Samples a second. Pairs are without `--mmap`, and with it.
struct Rates {
    ours: [f64; 2],
    two_threads: [f64; 2],
    /// One process alone, and two together.
    processes: [f64; 2],
    lmdb: f64,
    rocksdb: f64,
}

pub fn run(seeds: u64) -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, size) in SIZES {
        let runs = measure(&Made::new((BYTES / size) as u64, size), seeds);
        let ratio = |measure: &str, goal, figure: fn(&Rates) -> f64| {
            Row::new(format!("{name}, {measure}"), Unit::Ratio, Goal::AtLeast(goal), &runs, figure)
        };
        let rate = |measure: &str, figure: fn(&Rates) -> f64| {
            Row::new(format!("{name}, {measure}"), Unit::Count, Goal::None, &runs, figure)
        };
        rows.extend([
            rate("samples a second", |r| r.ours[0]).beside("RocksDB", &runs, |r| r.rocksdb),
            rate("the same, `--mmap`", |r| r.ours[1]).beside("LMDB", &runs, |r| r.lmdb),
            ratio("over RocksDB", 1.5, |r| r.ours[0] / r.rocksdb),
            ratio("over LMDB", 0.9, |r| r.ours[0] / r.lmdb),
            ratio("`--mmap` over LMDB", 1.0, |r| r.ours[1] / r.lmdb),
            ratio("two threads over one", 1.7, |r| r.two_threads[0] / r.ours[0]),
            ratio("the same, `--mmap`", 1.7, |r| r.two_threads[1] / r.ours[1]),
            ratio("two processes over one", 1.7, |r| r.processes[1] / r.processes[0]),
        ]);
    }
    rows
}

fn measure(made: &Made, seeds: u64) -> Vec<Rates> {
    let scratch = TempDir::new().unwrap();
    let folder = scratch.path().join("cache");
    made.fill(&folder);
    let datasets = [false, true].map(|mmap| made.open(&folder, mmap));
    let (ours, lmdb) = (datasets.each_ref().map(reader), lmdb(made, scratch.path()));
    let rocksdb = rocksdb(made, scratch.path());
    rustix::fs::sync();
    let rate = |seed, read: Read| {
        touch(made, read);
        time(made, seed, read)
    };
    let runs = each_seed(seeds, 1, |seed| {
        let soon = || (SystemTime::UNIX_EPOCH.elapsed().unwrap() + CHILD_START).as_millis();
        let child = |seed: u64, start: u128| {
            let numbers = [made.count, made.bytes.len() as u64, seed, start as u64];
            let [count, size, seed, start] = numbers.map(|number| number.to_string());
            probe::in_child::<1>(&["hits", folder.to_str().unwrap(), &count, &size, &seed, &start])
                [0]
        };
        let (alone, start) = (child(seed, soon()), soon());
        Rates {
            processes: [alone, on_two(seed, |seed| child(seed, start))],
            ours: ours.each_ref().map(|read| rate(seed, read)),
            two_threads: ours.each_ref().map(|read| on_two(seed, |seed| time(made, seed, read))),
            lmdb: rate(seed, &lmdb),
            rocksdb: rocksdb.iter().map(|read| rate(seed, read)).fold(f64::NAN, f64::max),
        }
    });
    drop(ours);
    datasets.into_iter().for_each(filled::close);
    runs
}

/// A child's job: its rate from a moment that its sibling is told too.
pub fn in_a_child(arguments: &[&str]) -> Vec<f64> {
    let [count, size, seed, start] = [1, 2, 3, 4].map(|at| arguments[at].parse::<u64>().unwrap());
    let made = Made::new(count, size as usize);
    let data = made.open(Path::new(arguments[0]), false);
    touch(&made, &reader(&data));
    let start = SystemTime::UNIX_EPOCH + Duration::from_millis(start);
    thread::sleep(start.duration_since(SystemTime::now()).expect("the machine is too busy"));
    vec![time(&made, seed, &reader(&data))]
}

fn on_two(seed: u64, rate: impl Fn(u64) -> f64 + Sync) -> f64 {
    thread::scope(|scope| {
        let other = scope.spawn(|| rate(!seed));
        rate(seed) + other.join().unwrap()
    })
}

fn touch(made: &Made, read: Read) {
    (0..made.count).collect::<Vec<_>>().chunks(made.batch()).for_each(read);
}

fn time(made: &Made, seed: u64, read: Read) -> f64 {
    let (mut random, mut batch) = (Random::new("hits", &[seed]), vec![0; made.batch()]);
    let (began, mut samples) = (Instant::now(), 0);
    while began.elapsed() < TIMED {
        batch.fill_with(|| random.below(made.count));
        read(&batch);
        samples += batch.len();
    }
    samples as f64 / began.elapsed().as_secs_f64()
}

fn reader(data: &Dataset) -> impl Fn(&[u64]) + Sync {
    |batch| drop(black_box(data.get_many(batch).unwrap()))
}

fn lmdb(made: &Made, scratch: &Path) -> impl Fn(&[u64]) + Sync + use<> {
    use heed::{CommitOrAbort, EnvOpenOptions, PutFlags, types::Bytes};
    // SAFETY: the folder is new, and nothing else opens these files.
    let env = unsafe { EnvOpenOptions::new().map_size(4 * BYTES).open(scratch) }.unwrap();
    let created = env.create_databases_and_commit(env.write_txn().unwrap(), |opener, writing| {
        opener.create_database::<Bytes, Bytes>(writing, None).map(CommitOrAbort::<_, ()>::Commit)
    });
    let (db, mut writing) = (created.unwrap().unwrap_commit(), env.write_txn().unwrap());
    for index in 0..made.count {
        db.put_with_flags(&mut writing, PutFlags::APPEND, &index.to_be_bytes(), &made.bytes)
            .unwrap();
    }
    writing.commit().unwrap();
    move |batch| {
        let reading = env.read_txn().unwrap();
        let get = |index: &u64| db.get(&reading, &index.to_be_bytes()).unwrap().unwrap().to_vec();
        black_box(batch.iter().map(get).collect::<Vec<_>>());
    }
}

/// Compacted and uncompressed, with checksums on: once read with `pread`, and once mapped.
#[cfg(feature = "rocksdb")]
fn rocksdb(made: &Made, scratch: &Path) -> Vec<impl Fn(&[u64]) + Sync + use<>> {
    use rocksdb::{BlockBasedOptions, DB, DBCompressionType, Options, WriteOptions};
    let (path, mut options) = (scratch.join("rocksdb"), Options::default());
    let mut table = BlockBasedOptions::default();
    // The page cache holds everything, and each value gets a block of its own.
    table.disable_cache();
    table.set_block_size(1024);
    options.set_block_based_table_factory(&table);
    options.create_if_missing(true);
    options.set_compression_type(DBCompressionType::None);
    let (db, mut unlogged) = (DB::open(&options, &path).unwrap(), WriteOptions::default());
    unlogged.disable_wal(true);
    (0..made.count).for_each(|i| db.put_opt(i.to_be_bytes(), &made.bytes, &unlogged).unwrap());
    db.flush().unwrap();
    db.compact_range::<&[u8], &[u8]>(None, None);
    drop(db);
    let open = |mapped| {
        options.set_allow_mmap_reads(mapped);
        let db = DB::open_for_read_only(&options, &path, false).unwrap();
        move |batch: &[u64]| {
            let get = |index: &u64| db.get_pinned(index.to_be_bytes()).unwrap().unwrap().to_vec();
            black_box(batch.iter().map(get).collect::<Vec<_>>());
        }
    };
    [false, true].map(open).into()
}

#[cfg(not(feature = "rocksdb"))]
fn rocksdb(_: &Made, _: &Path) -> Vec<fn(&[u64])> {
    eprintln!("RocksDB's figures need --features rocksdb");
    Vec::new()
}
