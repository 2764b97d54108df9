//! The replace rung.

use std::collections::{BTreeSet, HashSet, VecDeque};

use super::{Feed, OpenBatch, Taken};
use crate::{
    api::stand_ins::Pool,
    policy::{
        order::{progress::Turn, rank::Order},
        random::Random,
    },
    read::ReadEvent,
    sys::Lock,
};

impl Feed {
    /// Draws stand-ins for as many of `late` as the batch has room for, or for none.
    pub(super) fn replace(&mut self, late: &[u64], batch: &OpenBatch<'_>) -> bool {
        let setup = self.setup.clone();
        if let (Order::Given(order), None) = (&self.plan.order, &self.candidates) {
            self.candidates =
                Some(order.iter().copied().collect::<BTreeSet<_>>().into_iter().collect());
        }
        let pool = Pool {
            fetcher: setup.data.fetcher(),
            items: &setup.items,
            only: self.candidates.as_deref(),
            classes: setup.classes.as_ref(),
            memory: Some(&self.recent),
        };
        let in_batch = (batch.items)().into_iter().map(|item| setup.items.index(item));
        let mut barred: HashSet<u64> =
            in_batch.chain(late.iter().map(|&position| self.index(position))).collect();
        let mut drawn = VecDeque::new();
        for &position in late.iter().take(batch.room) {
            let planned = self.plan.item(position);
            let mut random = Random::new(
                "tailcut stand-in",
                &[setup.run.seed, self.epoch, setup.run.share.rank, position],
            );
            let found = pool.draw(
                planned,
                &mut random,
                |index| barred.contains(&index),
                |item| self.stand_ins.contains(&item),
            );
            let Some((item, bytes)) = found else { return false };
            barred.insert(setup.items.index(item));
            let turn = Turn { position, stand_in: Some(item) };
            drawn.push_back(Taken {
                turn,
                item,
                planned,
                group_hit: false,
                size: bytes.len() as u64,
                hit: false,
                bytes: Some(bytes),
            });
        }
        for taken in &drawn {
            self.allowance -= 1;
            self.stand_ins.insert(taken.item);
            self.schedule.settle(taken.turn.position);
            self.look_for_a_late_folder(taken.turn.position);
            if let Some(pending) =
                self.slots.remove(&taken.turn.position).and_then(|slot| slot.pending)
            {
                let verdict = setup.verdict.clone();
                pending.watch(move |event| match event {
                    ReadEvent::Ended(_, Err(error)) if error.is_transient() => {
                        tracing::warn!("a sample that was replaced has not come since: {error}");
                    }
                    ReadEvent::Ended(_, Err(error)) => *verdict.locked() = Some(error),
                    _ => {}
                });
                setup.data.finish_late_read(pending);
            }
        }
        (self.drawn, self.waiting_since) = (drawn, None);
        self.made_room();
        true
    }
}
