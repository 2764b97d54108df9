//! A rank's lead, on a simulated disk that has room for it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use super::{
    Job,
    network::{Network, Read},
};
use crate::policy::{
    order::{
        plan::SampleId,
        rank::RankOrder,
        share::{Remainder, Share},
    },
    schedule::{
        ahead::Carried,
        lead::{LeadReads, Place, Space},
        reads::Wanted,
    },
};

/// By epoch and item, what the lead has asked for and the window has yet to take.
pub type LeadArea = BTreeMap<(u64, u64), Rc<Read>>;

pub struct JobLead {
    pub job: Rc<Job>,
    pub share: Share,
    pub network: Rc<RefCell<Network>>,
    pub area: Rc<RefCell<LeadArea>>,
    /// The epoch under way, and what is left of it after a resume.
    pub current: (u64, Remainder),
    pub holders: Rc<[Cell<Option<u32>>]>,
    /// What the window has asked for of coming epochs.
    pub later: Rc<RefCell<Carried<Rc<Read>>>>,
}

impl LeadReads for JobLead {
    type Plan = RankOrder;
    type Pending = Rc<Read>;

    fn plan(&self, epoch: u64) -> RankOrder {
        let rest =
            if epoch == self.current.0 { self.current.1.clone() } else { Remainder::default() };
        self.job.plan(epoch, self.share, rest)
    }

    fn size(&self, sample: SampleId) -> u64 {
        self.job.size_of(sample.index)
    }

    fn space(&self) -> Option<Space> {
        (self.network.borrow().client.queued() == 0).then_some(Space::AMPLE)
    }

    fn start(&mut self, mut wanted: Vec<Wanted<Place>>) -> Vec<(Wanted<Place>, Rc<Read>)> {
        let is_held = |item: u64| self.holders[item as usize].get() == Some(self.share.rank as u32);
        let is_hit = |item| self.job.cached && is_held(item);
        wanted.retain(|it| {
            !is_hit(it.sample.index) && !self.later.borrow().has(it.sample, it.id.epoch)
        });
        let items: Vec<_> = wanted.iter().map(|it| (it.sample.index, it.needed_at)).collect();
        let reads = self.network.borrow_mut().start(&items);
        for (wanted, read) in wanted.iter().zip(&reads) {
            self.area.borrow_mut().insert((wanted.id.epoch, read.item), read.clone());
        }
        wanted.into_iter().zip(reads).collect()
    }
}
