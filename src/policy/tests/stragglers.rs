//! Stragglers are found over the range that production shows, and nobody else is.

use std::ops::Range;

use crate::policy::{
    random::Random,
    stragglers::{Cause, Persistence, find},
    timeline::{Grid, Timeline, variation},
};

const STEP: f64 = 0.2;

#[derive(Debug, Clone)]
struct Job {
    ranks: usize,
    steps: u64,
    /// Steps in a column.
    width: u64,
    seed: u64,
    /// The standard deviation of the log of a step's compute.
    noise: f64,
    /// The share of any rank's steps that wait 5 to 10 steps' time.
    stalls: f64,
    all_reduce: bool,
    marked: bool,
    slow: Vec<Slow>,
}

#[derive(Debug, Clone)]
struct Slow {
    ranks: Range<usize>,
    steps: Range<u64>,
    by: f64,
    cause: Cause,
    /// The loss comes all at once, in every so many steps.
    every: u64,
}

fn job(ranks: usize, steps: u64, seed: u64) -> Job {
    let (noise, stalls, slow) = (0.05, 0.0, Vec::new());
    Job { ranks, steps, width: 1, seed, noise, stalls, all_reduce: true, marked: true, slow }
}

fn slow(rank: usize, steps: Range<u64>, by: f64, cause: Cause) -> Slow {
    Slow { ranks: rank..rank + 1, steps, by, cause, every: 1 }
}

impl Job {
    fn timeline(&self) -> Timeline {
        let mut random = Random::new("a job", &[self.seed, self.ranks as u64]);
        let mut uniform = move || (random.below(1 << 40) as f64 + 0.5) / (1u64 << 40) as f64;
        // No two accelerators are quite alike.
        let speeds: Vec<f64> = (0..self.ranks).map(|_| 0.97 + 0.06 * uniform()).collect();
        let mut grid = Grid::new(self.ranks, self.steps.div_ceil(self.width) as usize, self.width);
        for step in 0..self.steps {
            // Every rank waits through a brownout of the store.
            let brownout = if (10..15).contains(&step) { STEP } else { 0.0 };
            let mut times = Vec::new();
            for (rank, speed) in speeds.iter().enumerate() {
                let normal =
                    (-2.0 * uniform().ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos();
                let mut compute = STEP * speed * (self.noise * normal).exp();
                let mut wait = brownout + 0.002 * uniform();
                if uniform() < self.stalls {
                    wait += STEP * (5.0 + 5.0 * uniform());
                }
                for slow in &self.slow {
                    if slow.ranks.contains(&rank)
                        && slow.steps.contains(&step)
                        && step.is_multiple_of(slow.every)
                    {
                        let of =
                            if slow.cause == Cause::Storage { &mut wait } else { &mut compute };
                        *of += STEP * slow.by * slow.every as f64;
                    }
                }
                times.push((wait, compute));
            }
            let end = times.iter().map(|(wait, compute)| wait + compute).fold(0.0, f64::max);
            for (rank, (wait, compute)) in times.into_iter().enumerate() {
                let busy = 0.01 + if self.all_reduce { end - wait } else { compute };
                grid.add(rank, step, wait, busy, if self.marked { compute } else { 0.0 });
            }
        }
        Timeline::new(grid)
    }

    #[track_caller]
    fn accuses(&self, expected: &[(usize, Persistence, Cause)]) {
        let found = find(&self.timeline());
        let mut accused: Vec<_> = found.iter().map(|one| (one.row, one.kind, one.cause)).collect();
        accused.sort_by_key(|one| one.0);
        assert_eq!(accused, expected, "{self:?}\n{found:?}");
    }
}

#[test]
fn a_rank_that_is_50_to_400_percent_slower_is_found_with_its_kind_and_cause() {
    let mut seed = 0;
    for ranks in [2, 3, 8, 64] {
        for by in [0.5, 1.0, 2.0, 4.0] {
            for (kind, steps) in
                [(Persistence::Persistent, 0..160), (Persistence::Transient, 60..90)]
            {
                for (cause, marked) in
                    [(Cause::Storage, true), (Cause::Storage, false), (Cause::Compute, true)]
                {
                    seed += 1;
                    let rank = seed as usize % ranks;
                    let slow = vec![slow(rank, steps.clone(), by, cause)];
                    Job { slow, marked, ..job(ranks, 160, seed) }.accuses(&[(rank, kind, cause)]);
                }
            }
        }
    }
}

#[test]
fn several_are_told_apart_among_2048_ranks() {
    let (mut planted, mut expected) = (Vec::new(), Vec::new());
    for by in [0.5, 4.0] {
        for cause in [Cause::Storage, Cause::Compute] {
            for (kind, steps) in
                [(Persistence::Persistent, 0..120), (Persistence::Transient, 50..80)]
            {
                let rank = 7 + 290 * planted.len();
                planted.push(slow(rank, steps, by, cause));
                expected.push((rank, kind, cause));
            }
        }
    }
    Job { slow: planted, ..job(2048, 120, 1) }.accuses(&expected);
}

#[test]
fn nobody_is_accused_in_an_even_job_however_noisy() {
    for (ranks, seeds) in [(2, 12), (3, 6), (8, 4), (64, 1)] {
        for seed in 0..seeds {
            for (noise, stalls) in [(0.0, 0.0), (0.1, 0.0), (0.3, 0.0), (0.1, 0.05)] {
                for (all_reduce, marked) in [(true, true), (true, false), (false, false)] {
                    Job { noise, stalls, all_reduce, marked, ..job(ranks, 200, seed) }.accuses(&[]);
                }
            }
        }
    }
    for (steps, noise, stalls) in [(100, 0.3, 0.0), (100, 0.1, 0.01), (8, 0.2, 0.0)] {
        Job { noise, stalls, ..job(2048, steps, 0) }.accuses(&[]);
    }
}

#[test]
fn a_whole_node_is_found_though_it_is_half_the_job() {
    for (kind, steps) in [(Persistence::Persistent, 0..200), (Persistence::Transient, 100..150)] {
        let slow = vec![Slow { ranks: 8..16, ..slow(0, steps, 0.6, Cause::Storage) }];
        let expected: Vec<_> = (8..16).map(|rank| (rank, kind, Cause::Storage)).collect();
        Job { slow, ..job(16, 200, 2) }.accuses(&expected);
    }
}

#[test]
fn waits_that_come_in_bursts_or_as_one_stall_are_found() {
    for ranks in [2, 32] {
        let bursts = |steps| vec![Slow { every: 8, ..slow(1, steps, 1.0, Cause::Storage) }];
        Job { slow: bursts(0..200), ..job(ranks, 200, 3) }.accuses(&[(
            1,
            Persistence::Persistent,
            Cause::Storage,
        )]);
        for slow in [bursts(50..100), vec![slow(1, 70..71, 15.0, Cause::Storage)]] {
            Job { slow, ..job(ranks, 200, 3) }.accuses(&[(
                1,
                Persistence::Transient,
                Cause::Storage,
            )]);
        }
    }
}

#[test]
fn slow_compute_is_found_though_every_rank_waits_for_a_restless_store() {
    let slow = vec![slow(2, 0..200, 0.5, Cause::Compute)];
    Job { slow, stalls: 0.1, ..job(8, 200, 9) }.accuses(&[(
        2,
        Persistence::Persistent,
        Cause::Compute,
    )]);
}

#[test]
fn without_marks_slow_compute_is_of_unknown_cause_or_hidden_by_the_all_reduce() {
    let slow = vec![slow(2, 0..100, 1.0, Cause::Compute)];
    let unmarked = Job { slow, marked: false, ..job(8, 100, 4) };
    unmarked.accuses(&[]);
    Job { all_reduce: false, ..unmarked }.accuses(&[(2, Persistence::Persistent, Cause::Unknown)]);
}

#[test]
fn a_spell_is_found_and_placed_where_a_column_holds_many_steps() {
    let slow = vec![slow(3, 2000..2400, 0.5, Cause::Compute)];
    let found = find(&Job { slow, width: 50, noise: 0.2, ..job(8, 5000, 5) }.timeline());
    let [one] = &found[..] else { panic!("{found:?}") };
    assert_eq!((one.row, one.kind, one.columns.clone()), (3, Persistence::Transient, 40..48));
    assert!(
        (0.4..0.6).contains(&one.slower) && (32.0..48.0).contains(&one.lost_seconds),
        "{one:?}"
    );
}

#[test]
fn the_coefficient_of_variation_is_seen_through_an_all_reduce() {
    for (ranks, by, expected) in [(24, 0.5, 0.1), (8, 4.0, 0.88), (16, 26.0, 2.4)] {
        let slow = vec![slow(0, 0..40, by, Cause::Storage)];
        let timeline = Job { slow, noise: 0.0, marked: false, ..job(ranks, 40, 6) }.timeline();
        let own = |row| timeline.row(row).last().map_or(0.0, |step| step.own.time);
        let seen = variation(&(0..ranks).map(own).collect::<Vec<_>>()).unwrap();
        assert!((seen / expected - 1.0).abs() < 0.15, "{seen} for {expected}");
    }
}

#[test]
fn first_batches_accuse_a_rank_only_where_they_are_much_of_its_run() {
    for (start, expected) in [(2.5, 0), (5.0, 0), (20.0, 1)] {
        let mut timeline = job(4, 100, 8).timeline();
        timeline.grid.starts = vec![0.8, start, 1.0, 1.3];
        let found = find(&timeline);
        assert_eq!(found.len(), expected);
        assert!(found.iter().all(|one| (one.row, one.cause) == (1, Cause::Storage)));
    }
}

#[test]
fn one_rank_or_no_steps_accuse_nobody() {
    Job { slow: vec![slow(0, 20..40, 4.0, Cause::Storage)], ..job(1, 60, 7) }.accuses(&[]);
    job(4, 0, 7).accuses(&[]);
}
