//! Fetching, checksumming and storing: each alone, as `warm` overlaps them with a task for each
//! read, and as three threads that hand over batches through atomic counters.
//!
//! The two designs are equally fast at a fixed number of reads in flight, so tailcut keeps the
//! tasks. With default settings the time depends on how soon that limit rises.

use std::{
    fs::File,
    hint::black_box,
    io::Write,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use tailcut::{Bytes, OnLate, Sample};

use crate::{
    support::{self, store::Store},
    table::{Goal, Row, Unit},
    workload::{self, BATCH, Rig, each_seed},
};

const SAMPLES: u64 = 6400;
const SIZE: usize = 110 << 10;
/// Batches between the first stage and the last.
const RING: usize = 16;

/// Seconds.
struct Times {
    fetch: f64,
    verify: f64,
    store: f64,
    tasks: f64,
    stages: f64,
}

impl Times {
    fn slowest(&self) -> f64 {
        self.fetch.max(self.verify).max(self.store)
    }
}

pub fn run(seeds: u64) -> Vec<Row> {
    let (store, mut rows) = (workload::store(SAMPLES, SIZE), Vec::new());
    // With 64 reads in flight the store is the limit, and otherwise the two cores are.
    for (name, reads) in [("64 reads in flight", Some(64)), ("default settings", None)] {
        let runs = each_seed(seeds, 1, |seed| measure(&store, seed, reads));
        let row = |measure: &str, unit, goal, figure: fn(&Times) -> f64| {
            Row::new(format!("{name}, {measure}"), unit, goal, &runs, figure)
        };
        rows.extend([
            row("`warm` over the slowest alone", Unit::Ratio, Goal::AtMost(1.1), |t| {
                t.tasks / t.slowest()
            })
            .beside("three stages", &runs, |t| t.stages / t.slowest()),
            row("fetching alone", Unit::Seconds, Goal::None, |t| t.fetch),
            row("storing alone", Unit::Seconds, Goal::None, |t| t.store).beside(
                "checksums alone",
                &runs,
                |t| t.verify,
            ),
        ]);
    }
    rows
}

fn measure(store: &Store, seed: u64, reads: Option<usize>) -> Times {
    let faults = workload::healthy;
    let limited =
        |cache: tailcut::CacheBuilder<_>| reads.into_iter().fold(cache, |c, n| c.concurrency(n));
    let diskless = || {
        let mut rig = Rig::new(store, seed, faults());
        rig.reopen(|cache| limited(cache).capacity(0));
        rig
    };
    let (bytes, file) =
        (Bytes::from(support::bytes_of("", SIZE)), || tempfile::tempfile().unwrap());
    Times {
        fetch: time(diskless(), |rig| batches(rig).for_each(drop)),
        verify: time((), |()| (0..SAMPLES).for_each(|_| verify(&bytes))),
        store: time(file(), |mut file| (0..SAMPLES).for_each(|_| file.write_all(&bytes).unwrap())),
        tasks: time(Rig::with(store, seed, faults(), limited), |rig| {
            assert!(rig.data.warm().unwrap().is_complete());
        }),
        stages: time((diskless(), file()), |(rig, file)| in_stages(rig, file)),
    }
}

/// Making and dropping `with` is not timed.
fn time<T>(with: T, work: impl FnOnce(&T)) -> f64 {
    let began = Instant::now();
    work(&with);
    began.elapsed().as_secs_f64()
}

fn batches(rig: &Rig) -> impl Iterator<Item = Vec<Sample>> {
    let mut loader = rig.loader().window(1024).on_late(OnLate::Swap).build().unwrap();
    loader.epoch(0).map(Result::unwrap).inspect(move |_| _ = &loader)
}

fn verify(bytes: &[u8]) {
    black_box(crc_fast::crc32_iscsi(black_box(bytes)));
}

fn in_stages(rig: &Rig, mut file: &File) {
    let ring: [Mutex<Vec<Sample>>; RING] = Default::default();
    let [fetched, verified, stored] = &[0; 3].map(AtomicUsize::new);
    let wait_for = |counter: &AtomicUsize, count: usize| {
        while counter.load(Ordering::Acquire) < count {
            thread::sleep(Duration::from_micros(200));
        }
    };
    let stage = |before, own: &AtomicUsize, work: &mut dyn FnMut(&mut Vec<Sample>)| {
        for nth in 0..SAMPLES as usize / BATCH {
            wait_for(before, nth + 1);
            work(&mut ring[nth % RING].lock().unwrap());
            own.store(nth + 1, Ordering::Release);
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| stage(fetched, verified, &mut |b| b.iter().for_each(|s| verify(s.data()))));
        scope.spawn(|| {
            stage(verified, stored, &mut |b| {
                b.drain(..).for_each(|s| file.write_all(s.data()).unwrap())
            })
        });
        for (nth, batch) in batches(rig).enumerate() {
            wait_for(stored, (nth + 1).saturating_sub(RING));
            *ring[nth % RING].lock().unwrap() = batch;
            fetched.store(nth + 1, Ordering::Release);
        }
    });
}
