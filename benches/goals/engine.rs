//! What the catalogue's engine itself takes, with millions of tiny records. Nothing here is left
//! to chance, so it runs once.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Instant,
};

use tailcut::{Engine, blocking::Cache};
use tempfile::TempDir;

use crate::{
    manifest::Synthetic,
    probe,
    table::{Goal, Row, Unit},
};

const MILLIONS: usize = 3;
const ENGINES: &[(&str, Engine)] = &[
    ("sled", Engine::Sled),
    #[cfg(feature = "rocksdb")]
    ("RocksDB", Engine::RocksDb),
];

pub fn run(_seeds: u64) -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, _) in ENGINES {
        let scratch = TempDir::new().unwrap();
        let folder = scratch.path().to_str().unwrap();
        let growth: [f64; MILLIONS] = probe::in_child(&["fill", folder, name]);
        let [seconds, memory] = probe::in_child(&["reopen", folder]);
        let mut row = |measure: &str, unit, figure| {
            rows.push(Row::new(format!("{name}: {measure}"), unit, Goal::None, &[figure], |x| *x));
        };
        for (millions, bytes) in (1..).zip(growth) {
            row(&format!("private memory gained by {millions} million records"), Unit::MiB, bytes);
        }
        row("the catalogue on disk", Unit::MiB, catalogue(scratch.path()) as f64);
        row("opening that cache again", Unit::Seconds, seconds);
        row("private memory then", Unit::MiB, memory);
    }
    rows
}

/// Every folder but that of the segments, tables and manifests.
fn catalogue(folder: &Path) -> u64 {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir() && !path.ends_with("data")).map(|p| probe::disk_use(&p)).sum()
}

/// A child's job: the memory gained since the dataset was opened, after each million records.
pub fn fill(arguments: &[&str]) -> Vec<f64> {
    let [folder, engine] = arguments.try_into().unwrap();
    let (_, engine) = ENGINES.iter().find(|(name, _)| *name == engine).unwrap();
    let cache = Cache::builder(folder).engine(*engine).capacity(2 << 30).open().unwrap();
    let samples = MILLIONS as u64 * 1_000_000;
    let data = cache.dataset_from(Synthetic { name: "tiny".into(), samples, size: 16 });
    let data = data.open().unwrap();

    let before = probe::private_memory() as f64;
    let gained = move || probe::private_memory() as f64 - before;
    let growth = Arc::new(Mutex::new(Vec::new()));
    let noted = growth.clone();
    let warmed = data.warm_with(move |done| {
        let mut noted = noted.lock().unwrap();
        if done < samples && done as usize / 1_000_000 > noted.len() {
            noted.push(gained());
        }
    });
    assert!(warmed.unwrap().is_complete());
    // The last figure waits for the last segment to be sealed.
    let mut growth = growth.lock().unwrap().clone();
    growth.push(gained());
    cache.close();
    growth
}

/// A child's job: the seconds to open a full cache, and the memory of the whole process then.
pub fn reopen(arguments: &[&str]) -> Vec<f64> {
    let began = Instant::now();
    let cache = Cache::builder(arguments[0]).open().unwrap();
    assert!(cache.status().unwrap().bytes > 0);
    let figures = vec![began.elapsed().as_secs_f64(), probe::private_memory() as f64];
    cache.close();
    figures
}
