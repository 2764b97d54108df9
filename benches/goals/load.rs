//! A store that is short of something: bandwidth, requests, or ten seconds of being there.

use std::{
    process::{Command, Stdio},
    sync::Barrier,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use serde_json::Value;
use tailcut::OnLate;
use tempfile::TempDir;

use crate::{
    support::{
        BUCKET, bytes_of,
        proxy::{Faults, Proxy, millis},
    },
    table::{Goal, Row, Unit},
    workload::{self, BATCH, Rig, SIZE, STEP, each_seed},
};

const SAMPLES: u64 = 16_000;
/// Samples a second.
const NEEDED: u64 = BATCH as u64 * 1000 / STEP.as_millis() as u64;

pub fn run(seeds: u64) -> Vec<Row> {
    [thin_link, cap, short_outage, upload, early_stop].iter().flat_map(|case| case(seeds)).collect()
}

fn command(proxy: &Proxy, scratch: &TempDir, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tailcut"));
    command.args(line.split(' ')).arg("--json").current_dir(scratch).stdout(Stdio::piped());
    command.envs(proxy.variables()).env("TAILCUT_CACHE_DIR", "cache");
    command
}

fn result(child: std::process::Child) -> Value {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success());
    serde_json::from_slice(&output.stdout).unwrap()
}

/// 0.1% of requests take 15 to 20 s, and four ranks wait for each other for two minutes of steps.
pub fn long_stalls(seeds: u64) -> Vec<Row> {
    let (store, step) = (workload::store(12 * SAMPLES, SIZE), 2 * STEP);
    let in_step = |ranks: [Box<dyn FnMut() + Send>; 4]| {
        let barrier = Barrier::new(ranks.len());
        let train = |mut next_batch: Box<dyn FnMut() + Send>| {
            let mut first = None;
            for _ in 0..1200 {
                next_batch();
                barrier.wait();
                first.get_or_insert_with(Instant::now);
                sleep(step);
            }
            (1200 * step).div_duration_f64(first.unwrap().elapsed())
        };
        thread::scope(|scope| {
            ranks.map(|it| scope.spawn(|| train(it))).map(|it| it.join().unwrap())
        })[0]
    };
    let runs = each_seed(seeds, 1, |seed| {
        let (stall_share, stall) = (0.001, millis(15_000..20_000));
        let faults = Faults { stall_share, stall, ..workload::usual(step / 4) };
        let (proxy, scratch) =
            (Proxy::start(store.address(), seed, faults), TempDir::new().unwrap());
        let ranks = [0, 1, 2, 3].map(|rank| {
            // With different ceilings each has a limiter of its own, as a process would.
            let cache =
                workload::cache_at(scratch.path(), &proxy.endpoint()).concurrency(512 - rank);
            cache.open().unwrap().dataset(workload::root()).open().unwrap()
        });
        in_step(std::array::from_fn(|rank| {
            let loader = ranks[rank].loader().seed(seed).shard(rank as u64, 4).batch_size(BATCH);
            let mut loader = loader.on_late(OnLate::Wait).build().unwrap();
            let mut batches = loader.epoch(0);
            Box::new(move || drop((batches.next().unwrap().unwrap(), &loader))) as _
        }))
    });
    let memory = [in_step([(); 4].map(|()| Box::new(|| ()) as _))];
    let goal = Goal::AtLeast(memory[0] - 0.01);
    let row = Row::new("long stalls, utilisation", Unit::Ratio, goal, &runs, |&it| it);
    vec![row.beside("data in memory", &memory, |&it| it)]
}

/// Four ranks, with batches of 8 samples of 1 MB, share 20 MB/s.
fn thin_link(seeds: u64) -> Vec<Row> {
    let (count, size) = (400, 1_000_000);
    let store = workload::store(count, size);
    let runs = each_seed(seeds, 1, |seed| {
        let faults = Faults { link: Some(20_000_000), ..workload::usual(STEP) };
        let (proxy, scratch) =
            (Proxy::start(store.address(), seed, faults), TempDir::new().unwrap());
        let line =
            format!("epoch {} --batch-size 8 --seed {seed} --world-size 4", workload::root());
        let start = |rank| command(&proxy, &scratch, &format!("{line} --rank {rank}")).spawn();
        let ranks = [0, 1, 2, 3].map(|rank| start(rank).unwrap()).map(result);
        let of = |name| ranks.each_ref().map(|it| it["epochs"][0][name].as_f64().unwrap());
        [
            of("first_batch_seconds").into_iter().fold(0.0, f64::max),
            of("swapped").iter().sum::<f64>() / count as f64,
            proxy.counts().body_bytes as f64 / (count as f64 * size as f64),
        ]
    });
    vec![
        Row::new("thin link, first batch", Unit::Seconds, Goal::AtMost(4.0), &runs, |it| it[0]),
        Row::new("thin link, swapped", Unit::Percent, Goal::AtMost(0.03), &runs, |it| it[1]),
        Row::new("thin link, bytes over the data's", Unit::Ratio, Goal::AtMost(1.1), &runs, |it| {
            it[2]
        }),
    ]
}

/// The store allows half of the requests that the job would make.
fn cap(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES / 2, SIZE);
    let runs = each_seed(seeds, 3, |seed| {
        let rig = Rig::new(&store, seed, Faults { cap: Some(NEEDED / 2), ..workload::usual(STEP) });
        let (epoch, counts) = (rig.train(rig.loader()), rig.proxy.counts());
        [2.0 * epoch.utilisation, counts.over_cap as f64 / counts.gets as f64]
    });
    vec![
        Row::new("cap, used", Unit::Percent, Goal::AtLeast(0.9), &runs, |it| it[0]),
        Row::new("cap, refused", Unit::Percent, Goal::AtMost(0.05), &runs, |it| it[1]),
    ]
}

/// The store answers 500 from 9 s to 19 s into an epoch of 25 s.
fn short_outage(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    // The longest wait, and how long after the store's return the last one of over a step ended.
    let ride = |seed, has_lead: bool| {
        let faults = Faults { link: None, ..workload::usual(STEP) };
        let rig = Rig::new(&store, seed, faults);
        let loader = rig.loader().on_late(OnLate::Wait);
        let loader = if has_lead { loader } else { loader.lookahead(Duration::ZERO) };
        let (began, mut longest, mut last) = (Instant::now(), Duration::ZERO, Duration::ZERO);
        thread::scope(|scope| {
            scope.spawn(|| {
                for (seconds, is_down) in [(9, true), (10, false)] {
                    sleep(Duration::from_secs(seconds));
                    rig.proxy.change(|faults| faults.refuse_bodies = is_down);
                }
            });
            let mut asked = None;
            for batch in loader.build().unwrap().epoch(0) {
                batch.unwrap();
                let wait = asked.map_or(Duration::ZERO, |at: Instant| at.elapsed());
                (longest, last) =
                    (longest.max(wait), if wait > STEP { began.elapsed() } else { last });
                sleep(STEP);
                asked = Some(Instant::now());
            }
        });
        [longest, last.saturating_sub(Duration::from_secs(19))].map(|time| time.as_secs_f64())
    };
    let [with, without] = [true, false].map(|lead| each_seed(seeds, 3, |seed| ride(seed, lead)));
    vec![
        Row::new("10 s outage, longest wait", Unit::Millis, Goal::AtMost(0.05), &with, |it| it[0])
            .beside("`--lookahead 0`", &without, |it| it[0]),
        Row::new(
            "`--lookahead 0`, from its end to full speed",
            Unit::Seconds,
            Goal::AtMost(2.0),
            &without,
            |it| it[1],
        ),
    ]
}

/// A checkpoint of 256 MiB goes over the job's link, 5 s into an epoch. The job's own reads
/// need half of that link, with a lead or without.
fn upload(seeds: u64) -> Vec<Row> {
    let store = workload::store(5 * SAMPLES, SIZE);
    let time = |seed: u64, job: Option<&str>| {
        let proxy = Proxy::start(store.address(), seed, workload::usual(STEP));
        let scratch = TempDir::new().unwrap();
        std::fs::write(scratch.path().join("weights"), bytes_of("weights", 256 << 20)).unwrap();
        let line = |job| format!("epoch {} --step 50ms --seed {seed}{job}", workload::root());
        let epoch = job.map(|job| command(&proxy, &scratch, &line(job)).spawn().unwrap());
        sleep(Duration::from_secs(if job.is_some() { 5 } else { 0 }));
        let name = scratch.path().file_name().unwrap().to_str().unwrap().replace('.', "");
        let (line, began) =
            (format!("checkpoint put s3://{BUCKET}/{name} last weights"), Instant::now());
        result(command(&proxy, &scratch, &line).spawn().unwrap());
        let time = began.elapsed().as_secs_f64();
        epoch.into_iter().for_each(|mut epoch| drop((epoch.kill(), epoch.wait())));
        store.keys().iter().filter(|key| key.starts_with(&name)).for_each(|key| store.remove(key));
        time
    };
    let jobs = [Some(""), Some(" --lookahead 0"), None];
    let runs = each_seed(seeds, 3, |seed| jobs.map(|job| time(seed, job)));
    vec![
        Row::new(
            "upload, over its time with no lead",
            Unit::Ratio,
            Goal::AtMost(1.1),
            &runs,
            |it| it[0] / it[1],
        ),
        Row::new("upload, over its time with no job", Unit::Ratio, Goal::None, &runs, |it| {
            it[0] / it[2]
        }),
    ]
}

/// The run has ten steps, and its loader is kept for five seconds more.
fn early_stop(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let runs = each_seed(seeds, 3, |seed| {
        let rig = Rig::new(&store, seed, workload::usual(STEP));
        let mut batches = rig.loader().build().unwrap().epoch(0);
        batches.by_ref().take(10).for_each(|_| sleep(STEP));
        sleep(Duration::from_secs(5));
        rig.proxy.gets() as f64
    });
    let most = Goal::NeverOver((4096 + 4 * 10 * BATCH) as f64);
    vec![Row::new("requests of a run of ten steps", Unit::Count, most, &runs, |&it| it)]
}
