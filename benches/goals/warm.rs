//! Everything is resident, from an earlier opening of the cache, and in the page cache.

use std::{hint::black_box, io::Write, os::unix::fs::FileExt, time::Instant};

use tailcut::internal::Random;

use crate::{
    support::{self, store::Store},
    table::{Goal, Row, Unit},
    workload::{self, Rig, SAMPLES, each_seed},
};

const SIZE: usize = 3 << 10;
const READS: u32 = 200_000;

/// Times are seconds a read, on one thread.
struct Warm {
    hit: f64,
    mapped_hit: f64,
    in_an_epoch: f64,
    pread: f64,
    store_reads: u64,
}

pub fn run(seeds: u64) -> Vec<Row> {
    let store = workload::store(SAMPLES, SIZE);
    let runs = each_seed(seeds, 1, |seed| measure(&store, seed));
    let time = |measure, goal, figure: fn(&Warm) -> f64| {
        Row::new(measure, Unit::Micros, goal, &runs, figure).beside(
            "a bare `pread`",
            &runs,
            |run| run.pread,
        )
    };
    vec![
        Row::new("reads of the store", Unit::Count, Goal::NeverOver(0.0), &runs, |run| {
            run.store_reads as f64
        }),
        time("a hit of 3 KiB", Goal::AtMost(5e-6), |run| run.hit),
        time("a hit of 3 KiB, `--mmap`", Goal::AtMost(5e-6), |run| run.mapped_hit),
        time("a sample of an epoch with no step", Goal::None, |run| run.in_an_epoch),
    ]
}

fn measure(store: &Store, seed: u64) -> Warm {
    let mut rig = Rig::new(store, seed, workload::healthy());
    assert!(rig.data.warm().unwrap().is_complete());
    let hit = |rig: &Rig| time(seed, |index| drop(black_box(rig.data.get_index(index).unwrap())));

    rig.reopen(|cache| cache);
    rig.proxy.reset();
    let unmapped = hit(&rig);
    let epochs = u64::from(READS) / SAMPLES;
    let (mut loader, began) = (rig.loader().epochs(epochs).build().unwrap(), Instant::now());
    let served: usize =
        (0..epochs).flat_map(|epoch| loader.epoch(epoch)).map(|batch| batch.unwrap().len()).sum();
    let in_an_epoch = began.elapsed().as_secs_f64() / served as f64;
    drop(loader);

    rig.reopen(|cache| cache.mmap(true));
    let mapped_hit = hit(&rig);

    let (mut file, mut buffer) = (tempfile::tempfile().unwrap(), [0; SIZE]);
    for index in 0..SAMPLES {
        file.write_all(&support::bytes_of(&workload::key(index), SIZE)).unwrap();
    }
    let pread = time(seed, |index| {
        file.read_exact_at(black_box(&mut buffer), index * SIZE as u64).unwrap();
    });
    Warm { hit: unmapped, mapped_hit, in_an_epoch, pread, store_reads: rig.proxy.gets() }
}

/// The mean over random samples, after each has been touched once.
fn time(seed: u64, mut read: impl FnMut(u64)) -> f64 {
    (0..SAMPLES).for_each(&mut read);
    let (mut random, began) = (Random::new("warm reads", &[seed]), Instant::now());
    (0..READS).for_each(|_| read(random.below(SAMPLES)));
    (began.elapsed() / READS).as_secs_f64()
}
