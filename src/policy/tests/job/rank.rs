//! One rank of a job. It stands where a loader and its feed do, and decides nothing itself.

use std::{collections::VecDeque, time::Duration};

use super::{
    Job, Shuffle, World,
    audit::{Debts, Ledger, Lumps},
    row::Row,
};
use crate::policy::{
    order::{
        progress::{EpochProgress, Turn},
        rank::RankOrder,
        share::{Remainder, Share, Tail},
        shuffle::Permutation,
    },
    random::Random,
    schedule::{
        ahead::{self, ReadAhead},
        allowance::Allowance,
        ladder::{Next, OnLate, Schedule},
        spacing::{Displaced, Spacing},
        stand_in::{self, Candidate},
    },
    tests::{
        ms,
        store::{Client, Kind, Load, Reply, Request, SIZE},
    },
};

type Store<'a> = Box<dyn FnMut(Request) -> Reply + 'a>;

/// At the gate, a read's number is its serial number and then its item, for the store to see.
const ITEM_BITS: u32 = 32;

/// What a checkpoint keeps of a rank.
#[derive(Default)]
pub struct Saved {
    pub turn: u64,
    pub progress: EpochProgress,
    pub allowance: Allowance,
    pub displaced: Displaced,
    pub lumps: Lumps,
}

/// A sample that was asked for and not settled.
#[derive(Clone, Copy)]
struct Read {
    item: u64,
    /// `None` while it is for a coming epoch.
    position: Option<u64>,
    started: Option<Duration>,
    ended: Option<Duration>,
}

pub struct Rank<'a> {
    job: &'a Job,
    share: Share,
    client: Client<Store<'a>>,
    /// By their serial numbers, and this epoch's serial numbers by position.
    reads: Row<Read>,
    serials: Row<u64>,
    bytes: u64,
    /// The reads for coming epochs, and how many of them the read-ahead has yet to come to again.
    carried: VecDeque<(u64, u64)>,
    asked_before: usize,
    ahead: ReadAhead,

    epoch: u64,
    plan: RankOrder,
    /// The order of all ranks, where they take turns at it.
    whole: Option<Permutation>,
    schedule: Schedule,
    progress: EpochProgress,
    allowance: Allowance,
    /// Of the allowance.
    left: u64,
    displaced: Displaced,
    lumps: Lumps,
    /// A smaller job was left more late samples than its epoch can take at the pace.
    overloaded: bool,
    ledger: Ledger,
    debts: Debts,
}

impl<'a> Rank<'a> {
    pub fn new(job: &'a Job, share: Share, saved: Saved) -> Self {
        let Saved { allowance, displaced, lumps, .. } = saved;
        let mut random = Random::new("a job's store", &[job.seed, share.rank, allowance.planned]);
        let store: Store = Box::new(move |request| {
            job.faults.reply(job.seed, request.read % (1 << ITEM_BITS), request.at, &mut random)
        });
        let (plan, progress) = (job.plan(0, share, Remainder::default()), EpochProgress::default());
        Self {
            job,
            share,
            client: Load { hedge_budget: job.hedge_budget, ..Load::steady(1, 0) }.client(store),
            reads: Row::new(),
            serials: Row::new(),
            bytes: 0,
            carried: VecDeque::new(),
            asked_before: 0,
            ahead: ReadAhead::default(),
            epoch: 0,
            plan,
            whole: None,
            schedule: Schedule::new(
                0,
                &progress,
                job.window,
                job.on_late,
                Spacing::new(0, &progress, None, &displaced),
            ),
            displaced,
            lumps,
            overloaded: false,
            progress,
            allowance,
            left: 0,
            ledger: Ledger::default(),
            debts: Debts::default(),
        }
    }

    pub fn begin(
        &mut self,
        epoch: u64,
        rest: &Remainder,
        resumed: Option<EpochProgress>,
        now: Duration,
        world: &mut World,
    ) {
        let (job, share) = (self.job, self.share);
        self.hear(now, world);
        (self.epoch, self.plan) = (epoch, job.plan(epoch, share, rest.clone()));
        self.whole = (matches!(job.shuffle, Shuffle::Full) && rest.is_whole())
            .then(|| Permutation::of_epoch(job.items, job.seed, epoch));
        self.allowance.planned += if resumed.is_some() { 0 } else { self.plan.len() };
        self.left = self.allowance.left(job.max_replace as f64 / 1e6, self.declared().unwrap_or(0));
        self.progress = resumed.unwrap_or_default();
        let span =
            if let Shuffle::Blocks(_, mixing) = job.shuffle { Some(mixing.span) } else { None };
        let (len, owed) = (self.plan.len(), self.progress.late.len() as u64);
        let spacing = Spacing::new(len, &self.progress, span, &self.displaced);
        self.schedule = Schedule::new(len, &self.progress, job.window, job.on_late, spacing);
        self.overloaded = !rest.is_whole() && owed > (len - self.progress.served()) / 32 + 8;
        (self.ledger, self.serials) = (Ledger::new(self.progress.clone()), Row::new());
        let count = ahead::epochs(self.epoch_len(), self.allowance.planned, self.declared());
        let plan = |epoch| job.plan(epoch, share, Remainder::default());
        self.ahead = ReadAhead::new(epoch, count.min(job.epochs_ahead), plan);
        self.asked_before = self.carried.iter().filter(|(later, _)| *later > epoch).count();
        self.top_up(world);
    }

    pub fn stop(self) -> Saved {
        let Self { progress, allowance, displaced, lumps, .. } = self;
        Saved { turn: self.plan.share.rank, progress, allowance, displaced, lumps }
    }

    pub fn check_the_ledger(&self) {
        self.ledger.check(self.plan.len());
    }

    /// Asks for a batch at the time `now`. Returns its size, and when it is there.
    pub fn batch(&mut self, mut now: Duration, world: &mut World) -> (u64, Duration) {
        let (job, mut batch) = (self.job, Vec::new());
        while (batch.len() as u64) < job.batch {
            self.hear(now, world);
            let deadline = self.deadline();
            let timer = match self.schedule.next(now, self.left, |_| deadline) {
                Next::Done => break,
                Next::Serve(position) => {
                    batch.push(self.take(Turn { position, stand_in: None }, world));
                    continue;
                }
                Next::Replace(late) if self.replace(&late, &mut batch, world) => continue,
                Next::Soon(at) => at,
                Next::Replace(_) | Next::Blocked(_) => None,
            };
            // Setting late samples aside has made room, and a hit needs no time.
            if !self.top_up(world) {
                let wake = timer.into_iter().chain(self.client.next_wake()).min();
                now = wake.expect("a rank waits for nothing").max(now);
            }
        }
        self.top_up(world);
        (batch.len() as u64, now)
    }

    fn epoch_len(&self) -> u64 {
        self.plan.share.len(self.job.items, &Remainder::default())
    }

    fn declared(&self) -> Option<u64> {
        self.job.declared.then(|| self.job.epochs * self.epoch_len())
    }

    fn deadline(&self) -> Duration {
        self.job.deadline.unwrap_or_else(|| self.client.stats.deadline(Some(SIZE)))
    }

    /// Fills the window, and says whether this epoch had more to ask for.
    fn top_up(&mut self, world: &World) -> bool {
        let (job, mut any, mut item) = (self.job, false, 0);
        while let Some(position) = self.schedule.admit(|position| {
            item = self.plan.item(position);
            job.size_of(item)
        }) {
            let carried = self.carried.front().is_some_and(|(epoch, _)| *epoch == self.epoch);
            let carried = if carried { self.carried.pop_front() } else { None };
            let serial = carried.map_or_else(|| self.ask(item, world), |(_, serial)| serial);
            let read = self.reads.get(serial).unwrap();
            assert_eq!(read.item, item, "promise 1: another sample was read ahead");
            read.position = Some(position);
            let read = *read;
            self.serials.put(position, serial);
            self.tell(read);
            any = true;
        }
        while let Some((epoch, item)) =
            self.schedule.spare().and_then(|room| self.ahead.admit(room, |item| job.size_of(item)))
        {
            if self.asked_before > 0 {
                self.asked_before -= 1;
            } else {
                let serial = self.ask(item, world);
                self.carried.push_back((epoch, serial));
            }
        }
        // A window, and a list of late samples with the same bounds. One sample always fits each.
        let most_bytes = job.window.bytes.max(job.sample_bytes * 3 / 2).saturating_mul(2);
        let bounded = self.reads.count <= 2 * job.window.samples && self.bytes <= most_bytes;
        assert!(
            bounded,
            "promise 9: {} samples of {} bytes are held",
            self.reads.count, self.bytes
        );
        any
    }

    fn ask(&mut self, item: u64, world: &World) -> u64 {
        let (serial, hit) = (self.reads.end(), self.job.cached && self.holds(item, world));
        if !hit {
            self.client.want((serial << ITEM_BITS) + item, SIZE, self.client.now);
        }
        let ended = hit.then_some(Duration::ZERO);
        self.reads.put(serial, Read { item, position: None, started: None, ended });
        self.bytes += self.job.size_of(item);
        serial
    }

    fn holds(&self, item: u64, world: &World) -> bool {
        world.holders[item as usize] == Some(self.share.rank as u32)
    }

    /// Tells the schedule how far a read has got.
    fn tell(&mut self, Read { item, position, started, ended }: Read) {
        let (Some(position), deadline) = (position, self.deadline()) else { return };
        if let Some(at) = started {
            self.schedule.started(position, at);
        }
        if let Some(at) = ended {
            self.schedule.arrived(position, self.job.size_of(item), at, |_| deadline);
        }
    }

    /// Lets the reads go on until the time `now`.
    fn hear(&mut self, now: Duration, world: &mut World) {
        while self.client.next_wake().is_some_and(|at| at <= now) {
            self.client.wake_next();
            for nth in 0..self.client.log.requests.len() {
                let Request { at, read, kind, .. } = self.client.log.requests[nth];
                self.debts.request(kind, at, self.job.hedge_budget);
                world.outcome.reads += u64::from(kind == Kind::First);
                world.outcome.hedges += u64::from(kind == Kind::Hedge);
                world.outcome.retries += u64::from(kind == Kind::Retry);
                self.note(read, |read| {
                    read.started.is_none() && read.started.replace(at).is_none()
                });
            }
            self.client.log.requests.clear();
            let at = self.client.now;
            match self.client.log.endings.pop() {
                // A read that timed out is only late, and starts again.
                Some(ending) if ending.gave_up.is_some() => self.client.want(ending.read, SIZE, at),
                Some(ending) => {
                    let item = ending.read % (1 << ITEM_BITS);
                    world.holders[item as usize] = Some(self.share.rank as u32);
                    self.note(ending.read, |read| read.ended.replace(at).is_none());
                }
                None => {}
            }
        }
        self.client.now = now;
    }

    /// A read that was replaced goes on, but nobody waits for its news.
    fn note(&mut self, number: u64, is_news: impl FnOnce(&mut Read) -> bool) {
        let read =
            self.reads.get(number >> ITEM_BITS).and_then(|read| is_news(read).then_some(*read));
        read.into_iter().for_each(|read| self.tell(read));
    }

    /// Draws stand-ins for as many of `late` as the batch has room for, or for none.
    fn replace(&mut self, late: &[u64], batch: &mut Vec<u64>, world: &mut World) -> bool {
        let (job, mut drawn) = (self.job, Vec::new());
        let late_items: Vec<u64> = late.iter().map(|&position| self.plan.item(position)).collect();
        for &position in late.iter().take(job.batch as usize - batch.len()) {
            let judge = |item| match item {
                _ if !self.holds(item, world) => Candidate::Unfit,
                _ if [&*batch, &drawn, &late_items].iter().any(|of| of.contains(&item)) => {
                    Candidate::Unfit
                }
                _ if self.progress.stand_ins.contains(&item) => Candidate::Used,
                _ => Candidate::Fresh,
            };
            let seed = [job.seed, self.epoch, self.share.rank, position];
            let mut random = Random::new("a job's stand-in", &seed);
            let Some(item) = stand_in::draw(job.items, &mut random, judge) else { return false };
            let is_fair = judge(item) == Candidate::Fresh
                || judge(item) == Candidate::Used
                    && (0..job.items).all(|other| judge(other) != Candidate::Fresh);
            assert!(is_fair, "promise 5: sample {item} may not stand in");
            drawn.push(item);
        }
        for (&position, item) in late.iter().zip(drawn) {
            batch.push(self.take(Turn { position, stand_in: Some(item) }, world));
        }
        true
    }

    /// Serves a turn, and returns the item.
    fn take(&mut self, turn: Turn, world: &mut World) -> u64 {
        let (job, Turn { position, stand_in }) = (self.job, turn);
        self.schedule.settle(position);
        let serial = self.serials.take(position).expect("promise 3: it is settled twice");
        let read = self.reads.take(serial).unwrap();
        self.bytes -= job.size_of(read.item);
        // The automatic deadline moves, but is never under this.
        let (now, deadline) = (self.client.now, job.deadline.unwrap_or(ms(100)));
        let was_late =
            |read: &Read| read.started.is_some_and(|at| read.ended.unwrap_or(now) - at >= deadline);

        if let Some(whole) = &self.whole {
            let place = (position * self.share.world_size + self.share.rank) % job.items;
            assert_eq!(read.item, whole.at(place), "promise 2: not the shuffle's sample");
        }
        let early = position.saturating_sub(self.progress.served());
        assert!(early <= job.window.samples, "promise 3: served {early} places early");
        world.outcome.swapped += u64::from(position < self.progress.cursor && stand_in.is_none());
        let is_displaced = position < self.progress.cursor;
        self.displaced.advance(is_displaced);
        let lump = self.lumps.serve(is_displaced && !self.overloaded);
        assert!(lump <= 16, "promise 12: {lump} of 256 samples were out of their place");
        world.outcome.most_displaced = world.outcome.most_displaced.max(lump);
        for overtaken in self.ledger.record(&mut self.progress, turn) {
            let may_swap = job.on_late != OnLate::Wait && job.tail != Tail::Keep;
            let was_late = was_late(self.reads.get(*self.serials.get(overtaken).unwrap()).unwrap());
            assert!(may_swap && was_late, "promise 2: position {overtaken} was overtaken");
        }
        assert_eq!(read.ended.is_some(), stand_in.is_none(), "promise 1: it has not arrived");
        if stand_in.is_some() {
            let may_replace = job.on_late == OnLate::Replace && job.tail != Tail::Keep;
            assert!(may_replace && was_late(&read), "promise 6: it was not late");
            (self.allowance.replaced, self.left) =
                (self.allowance.replaced + 1, self.left.saturating_sub(1));
            world.outcome.replaced += 1;
            let planned = self.allowance.planned.max(self.declared().unwrap_or(0));
            let within = self.allowance.replaced * 1_000_000 <= planned * job.max_replace;
            assert!(within, "promise 4: {:?} is beyond the allowance", self.allowance);
        }
        world.tally.settle(read.item);
        world.outcome.samples += 1;
        stand_in.unwrap_or(read.item)
    }
}
