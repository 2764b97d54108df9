//! A manifest of ten million samples, opened by a fresh process with a cold cache.

use std::{path::Path, time::Instant};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use tailcut::{Content, Object, Request, Result, Source, blocking::Cache};
use tempfile::TempDir;

use crate::{
    probe,
    support::store::Canned,
    table::{Goal, Row, Unit},
    workload::{self, BATCH, each_seed},
};

const SAMPLES: u64 = 10_000_000;
/// Small, so that the window adds 4 MiB and need not be taken out of the figure.
const SIZE: usize = 1 << 10;
/// Several windows.
const BATCHES: usize = 600;
/// Every object has the same bytes, so a server that holds none of them can answer for all.
const ETAG: &str = "9b2cf535f27731c974343645a3985328";

/// A store that exists only as a rule, with keys shaped like ImageNet's.
pub struct Synthetic {
    pub name: String,
    pub samples: u64,
    pub size: usize,
}

impl Source for Synthetic {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> BoxStream<'_, Result<Object>> {
        let object = |n: u64| {
            let key = format!("n{0:08}/n{0:08}_{n:08}.JPEG", n / 1000);
            Ok(Object::new(key, self.size as u64, ETAG))
        };
        futures::stream::iter((0..self.samples).map(object)).boxed()
    }

    fn read(&self, _: Request) -> BoxFuture<'_, Result<Content>> {
        async { Ok(Content::new(vec![7; self.size]).with_version(ETAG)) }.boxed()
    }
}

pub fn run(seeds: u64) -> Vec<Row> {
    let scratch = TempDir::new().unwrap();
    let path = scratch.path().join("train.manifest");
    let path = path.to_str().unwrap();
    let made: [[f64; 3]; 1] = [probe::in_child(&["index", path])];

    let head = format!(
        "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {SIZE}\r\nETag: \"{ETAG}\"\r\n\
         Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n\r\n"
    );
    let server = Canned::start([head.as_bytes(), &[7; SIZE]].concat());
    let runs: Vec<[f64; 3]> = each_seed(seeds, 1, |seed| {
        probe::in_child(&["open", path, &server.endpoint(), &seed.to_string()])
    });
    let memory = Goal::AtMost(f64::from(100 << 20));
    vec![
        Row::new("opening 10 million samples", Unit::Seconds, Goal::AtMost(1.0), &runs, |r| r[0]),
        Row::new("private memory once open", Unit::MiB, memory, &runs, |r| r[1]),
        Row::new(
            "its peak under a loader, window and engine included",
            Unit::MiB,
            memory,
            &runs,
            |r| r[2],
        ),
        Row::new("the manifest's size", Unit::MiB, Goal::None, &made, |r| r[0]),
        Row::new("making it, with no store to wait for", Unit::Seconds, Goal::None, &made, |r| {
            r[1]
        }),
        Row::new("private memory while making it", Unit::MiB, Goal::None, &made, |r| r[2]),
    ]
}

/// A child's job: the manifest's size, the seconds to make it and the peak of memory.
pub fn index(arguments: &[&str]) -> Vec<f64> {
    let (path, began) = (Path::new(arguments[0]), Instant::now());
    let memory = probe::peak(probe::private_memory, || {
        let cache = Cache::builder(path.with_extension("unused")).capacity(0).open().unwrap();
        let source = Synthetic { name: workload::root(), samples: SAMPLES, size: SIZE };
        cache.dataset_from(source).open().unwrap().save_manifest(path).unwrap();
    });
    vec![path.metadata().unwrap().len() as f64, began.elapsed().as_secs_f64(), memory as f64]
}

/// A child's job: the seconds to open, memory then, and its peak while a loader runs.
pub fn open(arguments: &[&str]) -> Vec<f64> {
    let [path, endpoint, seed] = arguments.try_into().unwrap();
    let (scratch, began) = (TempDir::new().unwrap(), Instant::now());
    let cache = workload::cache_at(scratch.path(), endpoint).open().unwrap();
    let data = cache.dataset(path).open().unwrap();
    let (seconds, opened) = (began.elapsed().as_secs_f64(), probe::private_memory());
    assert_eq!(data.len(), SAMPLES);

    let loader = data.loader().seed(seed.parse().unwrap()).batch_size(BATCH).epochs(1);
    let loading = probe::peak(probe::private_memory, || {
        let batches = loader.build().unwrap().epoch(0).take(BATCHES);
        assert_eq!(batches.map(|batch| batch.unwrap().len()).sum::<usize>(), BATCHES * BATCH);
    });
    assert!(data.residency().unwrap().resident > 0, "the tier took no part");
    cache.close();
    vec![seconds, opened as f64, loading as f64]
}
