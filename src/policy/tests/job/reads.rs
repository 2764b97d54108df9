//! What a rank's driver asks for in one epoch, looked up in the simulated cache and then read.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    convert::Infallible,
    rc::Rc,
    time::Duration,
};

use super::{
    Job,
    lead::LeadArea,
    network::{Inbox, Network, Read},
};
use crate::policy::{
    order::plan::SampleId,
    schedule::{
        ahead::Carried,
        reads::{PartId, Reads, Update, Wanted},
    },
};

pub struct JobReads {
    pub job: Rc<Job>,
    pub rank: u32,
    pub holders: Rc<[Cell<Option<u32>>]>,
    pub network: Rc<RefCell<Network>>,
    pub inbox: Rc<Inbox>,
    /// Reads that earlier epochs started for this one, and those that it starts for later ones.
    pub carried: Carried<Rc<Read>>,
    pub later: Rc<RefCell<Carried<Rc<Read>>>>,
    pub epoch: u64,
    pub area: Rc<RefCell<LeadArea>>,
    /// The positions that were asked for and not settled, with their reads unless they were hits.
    pub asked: BTreeMap<u64, Option<Rc<Read>>>,
    /// The samples and bytes of those and of the carried reads.
    pub held: (u64, u64),
}

impl JobReads {
    pub fn holds(&self, item: u64) -> bool {
        self.holders[item as usize].get() == Some(self.rank)
    }

    fn is_hit(&self, sample: SampleId) -> bool {
        self.job.cached && self.holds(sample.index)
    }

    fn hold(&mut self, size: u64) {
        self.held = (self.held.0 + 1, self.held.1 + size);
    }

    fn read<For>(&mut self, wanted: &[Wanted<For>]) -> Vec<Rc<Read>> {
        wanted.iter().for_each(|it| self.hold(it.size));
        let wanted: Vec<_> = wanted.iter().map(|it| (it.sample.index, it.needed_at)).collect();
        self.network.borrow_mut().start(&wanted)
    }

    fn follow(&mut self, id: PartId, read: Option<Rc<Read>>) {
        read.iter().for_each(|read| read.follow(id, &self.inbox));
        assert!(
            self.asked.insert(id.position, read).is_none(),
            "promise 3: {id:?} is asked for twice"
        );
    }
}

impl Reads for JobReads {
    type Pending = Rc<Read>;
    type Content = ();
    type Error = Infallible;

    fn size(&self, sample: SampleId) -> u64 {
        self.job.size_of(sample.index)
    }

    fn deadline(&self, size: u64) -> Duration {
        let client = &self.network.borrow().client;
        self.job.deadline.unwrap_or_else(|| client.stats.deadline(Some(size), client.now))
    }

    fn start(&mut self, wanted: Vec<Wanted<PartId>>, _: bool, _: Duration) {
        let mut missing = Vec::new();
        for wanted in wanted {
            let led = self.area.borrow_mut().remove(&(self.epoch, wanted.sample.index));
            if let Some(read) = self.carried.take(wanted.sample) {
                self.follow(wanted.id, Some(read));
            } else if let Some(read) = led.clone().filter(|read| read.ended.get().is_none()) {
                self.hold(wanted.size);
                self.follow(wanted.id, Some(read));
            } else if led.is_some() || self.is_hit(wanted.sample) {
                self.hold(wanted.size);
                self.follow(wanted.id, None);
                let hit = Update::Arrived(Duration::ZERO, wanted.size, Ok(()));
                self.inbox.borrow_mut().push((wanted.id, hit));
            } else {
                missing.push(wanted);
            }
        }
        for (wanted, read) in missing.iter().zip(self.read(&missing)) {
            self.follow(wanted.id, Some(read));
        }
    }

    fn start_ahead(&mut self, mut wanted: Vec<Wanted<u64>>, _: Duration) {
        // As in a fetcher, a sample that is wanted twice is read once.
        let mut seen = std::collections::BTreeSet::new();
        wanted.retain(|it| {
            let is_led = self.area.borrow().contains_key(&(it.id, it.sample.index));
            let is_wanted =
                !is_led && !self.is_hit(it.sample) && self.later.borrow().wants(it.sample);
            is_wanted && seen.insert(it.sample)
        });
        for (wanted, read) in wanted.iter().zip(self.read(&wanted)) {
            self.later.borrow_mut().add(wanted.sample, wanted.id, read);
        }
    }

    fn retry(&mut self, _: PartId, _: SampleId) {
        unreachable!("the network reports no timeouts");
    }

    fn hurry(&mut self, read: &Rc<Read>) {
        self.network.borrow_mut().hurry(read);
    }

    fn mark_late(&mut self, _: SampleId, _: &Rc<Read>) {}
}
