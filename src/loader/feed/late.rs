//! What becomes of the reads of late samples.

use std::sync::Arc;

use super::Feed;
use crate::{
    Result,
    loader::lookup::Inbox,
    message::error::one_line,
    policy::schedule::late_folder::{LATE_KEYS, OTHER_KEYS, late_folder},
    store::URGENT,
};

impl Feed {
    /// A read that timed out is only late, until the epoch has to wait for it.
    pub(super) fn retry_timed_out(&mut self, blocked: bool) -> Result<()> {
        for (position, at, error) in std::mem::take(&mut self.timed_out) {
            if !self.slots.contains_key(&position) {
                continue;
            }
            // One that timed out while the training was busy elsewhere may work by now.
            let waited_for = blocked && self.waiting_since.is_some_and(|since| since <= at);
            if waited_for && self.schedule.is_awaited(position) && !self.for_other_process {
                return Err(error);
            }
            let (pending, _) =
                self.setup.data.fetcher().start_read(self.index(position), URGENT)?;
            pending.mark_late();
            Inbox::follow(&Arc::downgrade(&self.inbox), position, pending);
        }
        Ok(())
    }

    pub(super) fn mark_late(&mut self) {
        for position in self.schedule.newly_late().collect::<Vec<_>>() {
            if let Some(pending) = self.slots.get(&position).and_then(|slot| slot.pending.as_ref())
            {
                pending.mark_late();
                self.look_for_a_late_folder(position);
            }
        }
    }

    /// Warns once an epoch.
    pub(super) fn look_for_a_late_folder(&mut self, position: u64) {
        let (Some(late), setup) = (&mut self.late_keys, &self.setup) else { return };
        late.push(setup.key(self.plan.item(position)));
        if late.len() < LATE_KEYS {
            return;
        }
        let late = std::mem::take(late);
        let all: Vec<String> =
            (0..OTHER_KEYS).map(|nth| setup.key(nth * setup.count / OTHER_KEYS)).collect();
        if let Some(folder) = late_folder(&late, &all) {
            tracing::warn!(
                "most late samples of {} are in {}, and the training may have to wait for them; check the server that holds it",
                setup.data.name(),
                one_line(folder)
            );
            self.late_keys = None;
        }
    }
}
