//! One rank's reads: the shipped limiter and attempts, through its node's link, to a faulty store.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use super::{Job, World, audit::Debts, reads::JobReads};
use crate::policy::{
    random::Random,
    request::merging::{Span, SpanKind},
    schedule::reads::{PartId, Update},
    tests::store::{Client, Kind, Load, Reply, Request},
};

/// A read's number is its serial number and then its first item, for the store to see.
const ITEM_BITS: u32 = 32;

pub type Inbox = RefCell<Vec<(PartId, Update<JobReads>)>>;

/// The link that a node's ranks share. It carries answers in the order of their requests.
#[derive(Default)]
pub struct Link {
    busy_until: Cell<Duration>,
}

impl Link {
    fn carry(&self, request: Request, bytes_a_second: u64, reply: Reply) -> Reply {
        let Reply::Whole(latency) = reply else { return reply };
        let time = Duration::from_secs_f64(request.size as f64 / bytes_a_second as f64);
        self.busy_until.set(self.busy_until.get().max(request.at) + time);
        Reply::Whole(latency.max(self.busy_until.get() - request.at))
    }
}

/// The read of one sample.
#[derive(Default)]
pub struct Read {
    number: u64,
    pub item: u64,
    size: u64,
    /// The size of the request, if it is for a range.
    shared: Option<u64>,
    pub started: Cell<Option<Duration>>,
    pub ended: Cell<Option<Duration>>,
    watcher: RefCell<Option<(PartId, Weak<Inbox>)>>,
}

impl Read {
    /// Reports it, and all that becomes of it.
    pub fn follow(self: &Rc<Self>, id: PartId, inbox: &Rc<Inbox>) {
        self.watcher.replace(Some((id, Rc::downgrade(inbox))));
        self.tell(Update::Missed(self.clone()));
        self.started.get().inspect(|&at| self.tell(Update::Started(at, self.shared)));
        self.ended.get().inspect(|&at| self.tell(Update::Arrived(at, self.size, Ok(()))));
    }

    fn tell(&self, report: Update<JobReads>) {
        if let Some((id, inbox)) = &*self.watcher.borrow() {
            inbox.upgrade().inspect(|inbox| inbox.borrow_mut().push((*id, report)));
        }
    }
}

pub struct Network {
    job: Rc<Job>,
    rank: u32,
    pub client: Client<Box<dyn FnMut(Request) -> Reply>>,
    serial: u64,
    /// By the number of their request, with its size.
    in_flight: BTreeMap<u64, (u64, Vec<Rc<Read>>)>,
    debts: Debts,
}

impl Network {
    pub fn new(job: &Rc<Job>, rank: u64, link: Rc<Link>, mut random: Random) -> Self {
        let shared = job.clone();
        let store = Box::new(move |request: Request| {
            let (job, first) = (&shared, request.read % (1 << ITEM_BITS));
            let count = job.shard_samples.map_or(1, |_| request.size / job.sample_bytes);
            let reply = job.faults.reply(job.seed, first..first + count, request.at, &mut random);
            job.link.map_or(reply, |(_, rate)| link.carry(request, rate, reply))
        });
        let load = Load { hedge_budget: job.hedge_budget, ..Load::steady(1, 0) };
        let (serial, in_flight, debts) = Default::default();
        Self {
            job: job.clone(),
            rank: rank as u32,
            client: load.client(store),
            serial,
            in_flight,
            debts,
        }
    }

    /// Starts a read for each item, with neighbours in a shard sharing a request.
    pub fn start(&mut self, wanted: &[(u64, Duration)]) -> Vec<Rc<Read>> {
        let mut order: Vec<usize> = (0..wanted.len()).collect();
        order.sort_by_key(|&place| wanted[place]);
        let mut requests: Vec<(Duration, Span, Vec<usize>)> = Vec::new();
        for place in order {
            let (span, needed_at) = (self.span(wanted[place].0), wanted[place].1);
            if !requests.last_mut().is_some_and(|last| last.1.merge(&span)) {
                requests.push((needed_at, span, Vec::new()));
            }
            let (soonest, _, places) = requests.last_mut().unwrap();
            *soonest = needed_at.min(*soonest);
            places.push(place);
        }
        requests.sort_by_key(|request| request.0);
        let mut reads = vec![None; wanted.len()];
        for (needed_at, span, places) in requests {
            self.serial += 1;
            let number = (self.serial << ITEM_BITS) + span.samples.start;
            let bytes = span.kind.stored_bytes().unwrap();
            let read = |place: usize| {
                let (item, shared) = (wanted[place].0, self.job.shard_samples.map(|_| bytes));
                let read =
                    Read { number, item, size: self.job.size_of(item), shared, ..Read::default() };
                reads[place].insert(Rc::new(read)).clone()
            };
            self.in_flight.insert(number, (bytes, places.into_iter().map(read).collect()));
            self.client.want(number, bytes, needed_at);
        }
        reads.into_iter().flatten().collect()
    }

    pub fn hurry(&mut self, read: &Read) {
        self.client.hurry(read.number);
    }

    /// Goes on to the client's next event.
    pub fn wake_next(&mut self, world: &mut World) {
        self.client.wake_next();
        for Request { at, read, kind, .. } in self.client.log.requests.drain(..) {
            self.debts.request(kind, at, self.job.hedge_budget);
            world.outcome.reads += u64::from(kind == Kind::First);
            world.outcome.hedges += u64::from(kind == Kind::Hedge);
            world.outcome.retries += u64::from(kind == Kind::Retry);
            for read in self.in_flight[&read].1.iter().filter(|it| it.started.get().is_none()) {
                read.started.set(Some(at));
                read.tell(Update::Started(at, read.shared));
            }
        }
        let (Some(ending), at) = (self.client.log.endings.pop(), self.client.now) else { return };
        ending.retry_answered.inspect(|_| self.debts.retry_answered());
        // A read that timed out is only late, and starts again.
        if ending.gave_up.is_some() {
            return self.client.want(ending.read, self.in_flight[&ending.read].0, at);
        }
        for read in self.in_flight.remove(&ending.read).unwrap().1 {
            world.holders[read.item as usize].set(Some(self.rank));
            read.ended.set(Some(at));
            read.tell(Update::Arrived(at, read.size, Ok(())));
        }
    }

    fn span(&self, item: u64) -> Span {
        let size = self.job.size_of(item);
        let (object, kind) = match self.job.shard_samples {
            None => (item, SpanKind::File(Some(size))),
            Some(each) => {
                (item / each, SpanKind::Bytes(item % each * size..(item % each + 1) * size))
            }
        };
        Span { object, samples: item..item + 1, kind, overlaps: false, is_gathered: false }
    }
}
