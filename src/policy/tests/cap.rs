//! Ranks that all want more than a store's cap on requests allows. Each runs the shipped limiter
//! and attempts. The `simulation` benchmark runs this too.

use std::{cell::RefCell, cmp::Reverse, collections::BinaryHeap, time::Duration};

use super::{
    ms,
    store::{Load, Reply, Request},
};
use crate::policy::{
    random::Random,
    request::{attempts::Failure, concurrency::FirstBatch},
};

const SIZE: u64 = 110 << 10;

/// How a store counts requests against its cap.
#[derive(Debug, Clone, Copy)]
pub enum Counting {
    /// What is not used is saved up, for this long at most.
    Bucket(Duration),
    /// The count starts again each second.
    BySecond,
}

#[derive(Debug, Clone, Copy)]
pub struct CappedJob {
    pub ranks: u64,
    /// Requests a second.
    pub cap: u64,
    pub counting: Counting,
    pub seconds: u64,
}

#[derive(Debug, Default)]
pub struct Served {
    cap: u64,
    /// For each second, the requests that were answered and refused.
    by_second: Vec<[u64; 2]>,
    by_rank: Vec<u64>,
}

impl Served {
    /// The share of the cap that was used, and the share of requests that was refused.
    pub fn shares(&self, seconds: std::ops::Range<usize>) -> (f64, f64) {
        let [answered, refused] = [0, 1].map(|nth| {
            self.by_second[seconds.clone()].iter().map(|it| it[nth]).sum::<u64>() as f64
        });
        (answered / (self.cap as f64 * seconds.len() as f64), refused / (answered + refused))
    }

    /// What the slowest rank got, over the mean.
    pub fn fairness(&self) -> f64 {
        let least = self.by_rank.iter().min().unwrap() * self.by_rank.len() as u64;
        least as f64 / self.by_rank.iter().sum::<u64>() as f64
    }
}

/// S3's usual latency: lognormal, with a median of 27 ms and a σ of 0.62.
fn latency(random: &mut Random) -> Duration {
    let normal =
        (0..12).map(|_| random.below(1 << 20) as f64 / f64::from(1 << 20)).sum::<f64>() - 6.0;
    ms(27).mul_f64((0.62 * normal).exp())
}

impl CappedJob {
    /// All ranks start at once.
    pub fn run(self) -> Served {
        let (by_second, by_rank) =
            (vec![[0; 2]; self.seconds as usize], vec![0; self.ranks as usize]);
        let served = RefCell::new(Served { cap: self.cap, by_second, by_rank });
        let state = RefCell::new((Random::new("a capped store", &[]), f64::MAX, Duration::ZERO));
        let answer = |rank: usize, Request { at, .. }| {
            let ((random, saved, counted_at), served) =
                (&mut *state.borrow_mut(), &mut *served.borrow_mut());
            let (cap, second) = (self.cap as f64, &mut served.by_second[at.as_secs() as usize]);
            *saved = match self.counting {
                Counting::Bucket(most) => {
                    (*saved + (at - *counted_at).as_secs_f64() * cap).min(most.as_secs_f64() * cap)
                }
                Counting::BySecond => cap - second[0] as f64,
            };
            *counted_at = at;
            second[usize::from(*saved < 1.0)] += 1;
            if *saved < 1.0 {
                return Reply::Error(latency(random), Failure::Throttled);
            }
            *saved -= 1.0;
            served.by_rank[rank] += 1;
            Reply::Whole(latency(random))
        };
        let client = |rank| {
            let answer = &answer;
            let mut client = Load::steady(1, 0).client(move |request| answer(rank, request));
            client.start_with(FirstBatch {
                drawn_bytes: 0,
                bytes: 32 * SIZE,
                request_bytes: Some(SIZE),
                ranks: self.ranks,
            });
            client
        };
        let mut clients: Vec<_> = (0..self.ranks as usize).map(client).collect();
        let mut wakes: BinaryHeap<_> =
            (0..clients.len()).map(|rank| Reverse((ms(0), rank))).collect();
        let mut reads = 0;
        while let Some(Reverse((at, rank))) =
            wakes.pop().filter(|it| it.0.0.as_secs() < self.seconds)
        {
            let client = &mut clients[rank];
            client.wake_next();
            while client.queued() == 0 {
                reads += 1;
                client.want(reads, SIZE, at);
            }
            client.log = Default::default();
            wakes.push(Reverse((client.next_wake().unwrap(), rank)));
        }
        drop(clients);
        served.into_inner()
    }
}

#[test]
fn ranks_settle_under_a_cap_on_requests_however_many_they_are() {
    for counting in [Counting::Bucket(ms(1000)), Counting::Bucket(ms(100)), Counting::BySecond] {
        for (ranks, cap) in [(1, 320), (8, 1000), (2048, 5500)] {
            let served = CappedJob { ranks, cap, counting, seconds: 30 }.run();
            let (used, refused) = served.shares(20..30);
            assert!(used >= 0.9 && refused < 0.05, "{ranks} ranks, {counting:?}: {used} {refused}");
            assert!(served.fairness() > 0.25, "{ranks} ranks, {counting:?}: one is starved");
        }
    }
}
