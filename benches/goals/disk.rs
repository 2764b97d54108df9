//! Hits that are not in the page cache, against `fio`'s random reads of the same files.
//!
//! An epoch with no step reads 1 GiB that was dropped from the page cache. `fio` gets the better of
//! direct reads with 128 in flight, and 16 threads through the page cache.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use tempfile::TempDir;

use crate::{
    filled::{self, Made, SIZES},
    table::{Goal, Row, Unit},
    workload::each_seed,
};

const BYTES: usize = 1 << 30;

pub fn run(seeds: u64) -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, size) in SIZES {
        let (made, scratch) = (Made::new((BYTES / size) as u64, size), TempDir::new().unwrap());
        made.fill(scratch.path());
        rustix::fs::sync();
        let files = fs::read_dir(scratch.path().join("data")).unwrap().map(|f| f.unwrap().path());
        let segments: Vec<_> = files.filter(|f| f.metadata().unwrap().len() > 8 << 20).collect();
        let runs = each_seed(seeds, 1, |seed| {
            let ours = epoch(&made, scratch.path(), &segments, seed);
            let direct = fio(&segments, size, "--direct=1 --ioengine=libaio --iodepth=64", 2);
            (ours, direct, fio(&segments, size, "--ioengine=psync", 16))
        });
        let row = |measure: &str, unit, goal, figure: fn(&(f64, f64, f64)) -> f64| {
            Row::new(format!("{name}, {measure}"), unit, goal, &runs, figure)
        };
        rows.extend([
            row("over the better `fio`", Unit::Ratio, Goal::AtLeast(0.8), |r| r.0 / r.1.max(r.2)),
            row("samples a second", Unit::Count, Goal::None, |r| r.0),
            row("`fio`, direct", Unit::Count, Goal::None, |r| r.1).beside(
                "through the page cache",
                &runs,
                |r| r.2,
            ),
        ]);
    }
    rows
}

/// Samples a second in an epoch with no step.
fn epoch(made: &Made, folder: &Path, segments: &[PathBuf], seed: u64) -> f64 {
    let data = made.open(folder, false);
    // No sample may find its page brought in by a neighbour.
    let subset = (0..made.count).step_by((12_usize << 10).div_ceil(made.bytes.len()));
    let loader = data.loader().seed(seed).batch_size(made.batch()).subset(subset).epochs(1);
    let mut loader = loader.build().unwrap();
    segments.iter().for_each(|path| leave_the_page_cache(&File::open(path).unwrap()));
    let began = Instant::now();
    let served: usize = loader.epoch(0).map(|batch| batch.unwrap().len()).sum();
    let rate = served as f64 / began.elapsed().as_secs_f64();
    assert_eq!(loader.stats().hits, served as u64);
    drop(loader);
    filled::close(data);
    rate
}

#[cfg(target_os = "linux")]
fn leave_the_page_cache(file: &File) {
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

#[cfg(not(target_os = "linux"))]
fn leave_the_page_cache(_: &File) {
    panic!("emptying the page cache needs Linux");
}

/// Reads a second, over a quarter of the bytes, so that few come twice.
fn fio(segments: &[PathBuf], size: usize, mode: &str, jobs: usize) -> f64 {
    let names: Vec<_> = segments.iter().map(|path| path.to_str().unwrap()).collect();
    let common = "--name=random --readonly --rw=randread --file_service_type=random --thread \
                  --randrepeat=0 --group_reporting --output-format=json";
    let output = Command::new("fio")
        .args(common.split(' ').chain(mode.split(' ')))
        .args([format!("--bs={size}"), format!("--io_size={}", BYTES / 4 / jobs)])
        .args([format!("--numjobs={jobs}"), format!("--filename={}", names.join(":"))])
        .output()
        .expect("this case needs fio");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    report["jobs"][0]["read"]["iops"].as_f64().unwrap()
}
