//! One rank of a job: the shipped driver, under a loader or under a sampler and its `DataLoader`.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use super::{
    Job, World,
    audit::{Ledger, Lumps},
    lead::JobLead,
    network::{Link, Network, Read},
    reads::JobReads,
};
use crate::policy::{
    order::{
        plan::Plan,
        progress::{EpochProgress, Turn},
        rank::{RankOrder, Shuffling},
        share::{Remainder, Share, Tail},
        shuffle::Permutation,
    },
    random::Random,
    request::concurrency::FirstBatch,
    schedule::{
        OnLate, Window,
        ahead::{self, Carried, ReadAhead},
        allowance::Allowance,
        driver::{Action, Consumer, Draw, Driver, Options, Settled},
        lead::{self, Bounds, Course, Fate, Lead, Place},
        spacing::Displaced,
        stand_in::{self, Candidate},
    },
    tests::ms,
};

/// What a checkpoint keeps of a rank.
#[derive(Default)]
pub struct Saved {
    pub turn: u64,
    pub progress: EpochProgress,
    pub allowance: Allowance,
    pub displaced: Displaced,
    pub lumps: Lumps,
}

/// A sample that the driver has settled, and the training has yet to get.
struct Drawn {
    turn: Turn,
    planned: u64,
    /// What a worker waits for.
    read: Option<Rc<Read>>,
}

pub struct Rank {
    job: Rc<Job>,
    share: Share,
    pub network: Rc<RefCell<Network>>,
    /// `None` before the first epoch.
    driver: Option<Driver<RankOrder, JobReads>>,
    lead: Lead<JobLead>,
    led: Option<JobLead>,
    /// Samples that the training has been given since the rank started.
    trained: u64,
    /// The order of all ranks, where they take turns at it.
    whole: Option<Permutation>,
    /// Oldest first. The last may be unfinished.
    drawn: VecDeque<Drawn>,
    /// As far as the driver has got, which under a sampler is ahead of the training.
    drawn_progress: EpochProgress,
    saved: Saved,
    /// A smaller job was left more late samples than its epoch can take at the pace.
    overloaded: bool,
    ledger: Ledger,
}

impl Rank {
    pub fn new(job: &Rc<Job>, share: Share, link: Rc<Link>, saved: Saved) -> Self {
        let random = Random::new("a job's store", &[job.seed, share.rank, saved.allowance.planned]);
        let network = Rc::new(RefCell::new(Network::new(job, share.rank, link, random)));
        let (driver, whole, drawn, drawn_progress, overloaded, ledger) = Default::default();
        let request_bytes = job.mixing().is_none().then_some(job.sample_bytes);
        let bytes = job.mixing().map_or(job.batch, |mixing| mixing.span) * job.sample_bytes;
        let first = FirstBatch { drawn_bytes: 0, bytes, request_bytes, ranks: share.world_size };
        network.borrow_mut().client.start_with(first);
        let (window, step) = (job.window.holding(job.step()), job.step());
        Self {
            job: job.clone(),
            share,
            lead: Lead::new(
                Bounds {
                    with_companions: false,
                    lookahead: job.lookahead,
                    window,
                    step,
                    is_span: matches!(job.shuffling, Shuffling::Blocks(..)),
                },
                Course::default(),
            ),
            led: None,
            trained: 0,
            network,
            driver,
            whole,
            drawn,
            drawn_progress,
            saved,
            overloaded,
            ledger,
        }
    }

    /// Begins an epoch, or goes on with the saved one if it `resumes`.
    pub fn begin(
        &mut self,
        epoch: u64,
        rest: &Remainder,
        resumes: bool,
        now: Duration,
        world: &World,
    ) {
        let (job, share, declared) = (&self.job, self.share, self.declared());
        let (plan, Saved { turn, progress, allowance, displaced, .. }) =
            (job.plan(epoch, share, rest.clone()), &mut self.saved);
        if !resumes {
            (allowance.planned, *progress) =
                (allowance.planned + plan.len(), EpochProgress::default());
        }
        self.whole = (matches!(job.shuffling, Shuffling::Full) && rest.is_whole())
            .then(|| Permutation::of_epoch(job.items, job.seed, epoch));
        let owed = progress.late.len() as u64;
        self.overloaded = !rest.is_whole() && owed > (plan.len() - progress.served()) / 32 + 8;
        (self.ledger, self.drawn_progress) = (Ledger::new(progress.clone()), progress.clone());
        *turn = plan.share.rank;

        let (mut carried, held, pace) = match self.driver.take() {
            Some(Driver { reads, options, .. }) => {
                (reads.later.replace(Carried::new(0)), reads.held, options.pace)
            }
            None => (Carried::new(epoch), (0, 0), Default::default()),
        };
        let (later, len) = (Rc::new(RefCell::new(carried.begin(epoch))), job.epoch_len(share));
        let coming = if job.declared { job.epochs - epoch - 1 } else { u64::MAX };
        let course = Course { end: Place { epoch, position: plan.len() }, coming, coming_len: len };
        self.lead.course = course;
        let area = self.led.take().map(|led| led.area).unwrap_or_default();
        self.led = Some(JobLead {
            job: job.clone(),
            share,
            network: self.network.clone(),
            area: area.clone(),
            current: (epoch, rest.clone()),
            holders: world.holders.clone(),
            later: later.clone(),
        });
        let reads = JobReads {
            job: job.clone(),
            rank: share.rank as u32,
            holders: world.holders.clone(),
            network: self.network.clone(),
            inbox: Rc::default(),
            later,
            epoch,
            area,
            carried,
            asked: Default::default(),
            held,
        };
        let options = Options {
            with_companions: false,
            awaits_errors: false,
            consumer: job.sampler_depth.map_or(Consumer::Batches, |_| Consumer::Sampler),
            window: job.window.holding(job.step()),
            step: job.step(),
            batch: job.batch,
            on_late: job.on_late,
            allowance: allowance.left(job.max_replace as f64 / 1e6, declared.unwrap_or(0)),
            from: progress.clone(),
            displaced: displaced.clone(),
            span: job.mixing().map(|mixing| mixing.span),
            seed: [job.seed, epoch, share.rank],
            pace,
        };
        let count = ahead::epochs(job.epoch_len(share), allowance.planned, declared);
        let coming = (epoch + 1..).take(count.min(job.epochs_ahead) as usize);
        let coming = coming.map(|epoch| (epoch, job.plan(epoch, share, Remainder::default())));
        self.network.borrow_mut().client.now = now;
        self.driver = Some(Driver::new(plan, ReadAhead::new(coming), options, reads, now));
    }

    pub fn stop(self) -> Saved {
        self.saved
    }

    pub fn check_the_ledger(&mut self) {
        let len = self.driver().plan.len();
        self.ledger.check(len);
    }

    /// The size of the next batch if it is there at the time `now`, and else when to ask again.
    ///
    /// A `DataLoader` draws the indices of a later batch before it hands one over.
    pub fn poll_batch(
        &mut self,
        now: Duration,
        world: &mut World,
    ) -> Result<u64, Option<Duration>> {
        let (batch, depth) =
            (self.job.batch as usize, self.job.sampler_depth.unwrap_or(0) as usize);
        self.network.borrow_mut().client.now = now;
        while self.drawn.len() < batch * (depth + 1) {
            let driver = self.driver();
            let reports = driver.reads.inbox.take();
            reports.into_iter().for_each(|(id, report)| driver.report(id, report));
            match driver.next(now) {
                Some(Action::Done) => break,
                Some(Action::Serve(item)) => self.draw(item, None, now),
                Some(Action::Replace(late)) => self.replace(&late, now),
                // Setting late samples aside has made room, and a hit needs no time.
                None if !driver.reads.inbox.borrow().is_empty() => {}
                None => return Err(driver.wake_at),
            }
            self.check_the_memory();
        }
        let size = self.drawn.len().min(batch);
        let reads = self.drawn.iter().take(size).filter_map(|drawn| drawn.read.as_ref());
        if let Some(read) = reads.into_iter().find(|read| read.ended.get().is_none()) {
            self.network.borrow_mut().hurry(read);
            return Err(None);
        }
        (0..size).for_each(|_| self.train_on_one(world));
        self.trained += size as u64;
        self.extend_the_lead(now);
        Ok(size as u64)
    }

    fn extend_the_lead(&mut self, now: Duration) {
        let (job, driver, led) =
            (&self.job, self.driver.as_mut().unwrap(), self.led.as_mut().unwrap());
        if job.lookahead.is_zero() {
            return;
        }
        self.network.borrow_mut().client.now = now;
        let reports = driver.reads.inbox.take();
        reports.into_iter().for_each(|(id, report)| driver.report(id, report));
        let at = driver.consumption(self.trained);
        self.lead.collect(at, |_, read| read.ended.get().map_or(Fate::UnderWay, |_| Fate::Settled));
        while self.lead.advance(at, led, now) {}
        let edge = Place { epoch: led.current.0, position: at.admitted };
        let batch = Window { samples: job.batch, bytes: job.batch * job.sample_bytes };
        let window = driver.options.window;
        let is_ahead = self.lead.frontier() > edge;
        driver.fill_to(if is_ahead {
            lead::window_behind(window, batch, job.step())
        } else {
            window
        });
    }

    fn driver(&mut self) -> &mut Driver<RankOrder, JobReads> {
        self.driver.as_mut().unwrap()
    }

    fn declared(&self) -> Option<u64> {
        self.job.declared.then(|| self.job.epochs * self.job.epoch_len(self.share))
    }

    /// A window, and a list of late samples with the same bounds. One sample always fits each.
    fn check_the_memory(&mut self) {
        let largest = self.job.sample_bytes * 3 / 2;
        let Driver { options: Options { window, .. }, reads: JobReads { held, .. }, .. } =
            self.driver();
        let bounded =
            held.0 <= 2 * window.samples && held.1 <= window.bytes.max(largest).saturating_mul(2);
        assert!(bounded, "promise 9: {} samples of {} bytes are held", held.0, held.1);
    }

    fn replace(&mut self, late: &[u64], now: Duration) {
        let (job, driver) = (self.job.clone(), self.driver.as_mut().unwrap());
        let open = self.drawn.len() % job.batch as usize;
        let in_batch = self.drawn.iter().rev().take(open);
        let in_batch: Vec<u64> =
            in_batch.map(|it| it.turn.stand_in.unwrap_or(it.planned)).collect();
        let mut unfit: Vec<u64> = late.iter().map(|&position| driver.plan.item(position)).collect();
        unfit.extend(&in_batch);
        let (holders, rank) = (driver.reads.holders.clone(), Some(driver.reads.rank));
        let stood_in = &self.drawn_progress.stand_ins;
        let draw = |Draw { mut random, barred, used, .. }: Draw<'_>| {
            let judge = |item| match item {
                _ if holders[item as usize].get() != rank || barred(item) => Candidate::Unfit,
                _ if used.contains(&item) => Candidate::Used,
                _ => Candidate::Fresh,
            };
            let item = stand_in::draw(job.items, &mut random, judge)?;
            let is_fit = |item| holders[item as usize].get() == rank && !unfit.contains(&item);
            let is_fresh = |item| is_fit(item) && !stood_in.contains(&item);
            let is_fair = is_fresh(item) || is_fit(item) && !(0..job.items).any(is_fresh);
            assert!(is_fair, "promise 5: sample {item} may not stand in");
            unfit.push(item);
            Some((item, ()))
        };
        for (late, item, ()) in
            driver.replace(late, (job.batch as usize - open, in_batch), now, draw)
        {
            self.draw(late, Some(item), now);
        }
    }

    /// Checks what depends on the moment at which an item is settled.
    fn draw(&mut self, settled: Settled<JobReads>, stand_in: Option<u64>, now: Duration) {
        let (job, Settled { position, item, parts }) = (&self.job, settled);
        let JobReads { asked, held, .. } = &mut self.driver.as_mut().unwrap().reads;
        let read = asked.remove(&position).expect("promise 3: it is settled twice");
        *held = (held.0 - 1, held.1 - job.size_of(item));
        assert!(read.iter().all(|read| read.item == item), "promise 1: another sample was read");
        // The automatic deadline moves, but is never under this.
        let deadline = job.deadline.unwrap_or(ms(100));
        let was_late = |read: &Option<Rc<Read>>| {
            let took =
                |read: &Rc<Read>| Some(read.ended.get().unwrap_or(now) - read.started.get()?);
            read.as_ref().and_then(took) >= Some(deadline)
        };
        if let Some(whole) = &self.whole {
            let place = (position * self.share.world_size + self.share.rank) % job.items;
            assert_eq!(item, whole.at(place), "promise 2: not the shuffle's sample");
        }
        let early = position.saturating_sub(self.drawn_progress.served());
        assert!(
            early <= job.window.holding(job.step()).samples,
            "promise 3: served {early} places early"
        );
        let turn = Turn { position, stand_in };
        for overtaken in self.drawn_progress.advance(turn) {
            let may_swap = job.on_late != OnLate::Wait && job.tail != Tail::Keep;
            assert!(
                may_swap && was_late(&asked[&overtaken]),
                "promise 2: position {overtaken} was overtaken"
            );
        }
        let has_arrived = parts[0].result.is_some();
        let left_to_a_worker = job.sampler_depth.is_some() && stand_in.is_none();
        assert!(
            has_arrived == stand_in.is_none() || left_to_a_worker,
            "promise 1: it has not arrived"
        );
        if stand_in.is_some() {
            let may_replace = job.on_late == OnLate::Replace && job.tail != Tail::Keep;
            assert!(may_replace && was_late(&read), "promise 6: it was not late");
        }
        self.drawn.push_back(Drawn {
            turn,
            planned: item,
            read: read.filter(|_| stand_in.is_none()),
        });
    }

    /// Checks what the training sees.
    fn train_on_one(&mut self, world: &mut World) {
        let (Drawn { turn, planned, .. }, declared) =
            (self.drawn.pop_front().unwrap(), self.declared());
        let Saved { progress, allowance, displaced, lumps, .. } = &mut self.saved;
        let is_displaced = turn.position < progress.cursor;
        world.outcome.swapped += u64::from(is_displaced && turn.stand_in.is_none());
        displaced.advance(is_displaced);
        let lump = lumps.serve(is_displaced && !self.overloaded);
        assert!(lump <= 16, "promise 12: {lump} of 256 samples were out of their place");
        world.outcome.most_displaced = world.outcome.most_displaced.max(lump);
        self.ledger.record(progress, turn);
        if turn.stand_in.is_some() {
            allowance.replaced += 1;
            world.outcome.replaced += 1;
            let planned = allowance.planned.max(declared.unwrap_or(0));
            let within = allowance.replaced * 1_000_000 <= planned * self.job.max_replace;
            assert!(within, "promise 4: {allowance:?} is beyond the allowance");
        }
        world.tally.settle(planned);
        world.outcome.samples += 1;
    }
}
