//! The staged parts that one `Checkpoints` has yet to deliver, and how each try ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use crate::{Error, Result, format::stored::checkpoint::Head};

/// How often a part that another process is sending is looked at.
const POLL: Duration = Duration::from_millis(100);
/// Between tries. Each try has retried for a whole timeout itself, or was refused outright.
const PAUSE: Duration = Duration::from_secs(10);

/// It holds only names, one for each slot on the disk, so staging space bounds it.
#[derive(Default)]
pub(super) struct UploadQueue(watch::Sender<QueueState>);

#[derive(Default)]
struct QueueState {
    waiting: BTreeMap<String, QueuedPart>,
    /// The first error for which there is no next try, until a caller has had it.
    refusal: Option<Error>,
    /// A caller has had an error since the last part got through.
    outage_is_known: bool,
}

struct QueuedPart {
    /// Its name and rank, unless its record is damaged. Saves that share them go in their order.
    line: Option<(String, u64)>,
    /// Its head, if this process saved it.
    saved: Option<Head>,
    /// `None` while it is being tried.
    next_try: Option<Instant>,
    /// Of the last try, until a caller has had it.
    error: Option<Error>,
}

pub(super) enum SendOutcome {
    Done,
    /// Another process has its claim.
    Busy,
    /// It is tried again.
    Failed(Error),
    /// It stays staged until the user decides.
    Refused(Error),
}

impl QueueState {
    /// Oldest first, without those that wait for an earlier save of their name. Had a later one
    /// committed first, the earlier would be refused.
    fn first_in_line(&self) -> impl Iterator<Item = (&String, &QueuedPart)> {
        let mut lines = BTreeSet::new();
        self.waiting
            .iter()
            .filter(move |(_, it)| it.line.as_ref().is_none_or(|at| lines.insert(at)))
    }

    /// A part that waits for one that has failed cannot get through either.
    fn can_progress(&self) -> bool {
        self.first_in_line().any(|(_, entry)| entry.error.is_none())
    }

    /// Starts a try at the oldest part whose time has come.
    fn take_due(&mut self) -> Option<(String, Option<Head>)> {
        let is_due = |entry: &QueuedPart| entry.next_try.is_some_and(|at| at <= Instant::now());
        let id = self.first_in_line().find(|(_, entry)| is_due(entry))?.0.clone();
        let entry = self.waiting.get_mut(&id)?;
        entry.next_try = None;
        Some((id, entry.saved.clone()))
    }
}

impl UploadQueue {
    pub fn add(&self, id: String, head: Option<&Head>, is_own: bool) {
        let (line, saved) =
            (head.map(|it| (it.name.clone(), it.rank)), head.filter(|_| is_own).cloned());
        let entry = QueuedPart { line, saved, next_try: Some(Instant::now()), error: None };
        self.0.send_modify(|state| drop(state.waiting.insert(id, entry)));
    }

    pub fn count(&self) -> usize {
        self.0.borrow().waiting.len()
    }

    /// The oldest part whose time has come.
    pub async fn next(&self) -> (String, Option<Head>) {
        let mut changes = self.0.subscribe();
        loop {
            changes.mark_unchanged();
            let (mut taken, mut soonest) = (None, None);
            self.0.send_if_modified(|state| {
                taken = state.take_due();
                soonest = state.first_in_line().flat_map(|(_, entry)| entry.next_try).min();
                false
            });
            if let Some(taken) = taken {
                return taken;
            }
            match soonest {
                Some(soonest) => drop(tokio::time::timeout_at(soonest, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }

    pub fn end(&self, id: &str, outcome: SendOutcome) {
        self.0.send_modify(|state| {
            let Some(mut entry) = state.waiting.remove(id) else { return };
            let (pause, error) = match outcome {
                SendOutcome::Done => return state.outage_is_known = false,
                SendOutcome::Refused(error) if state.refusal.is_some() => {
                    return tracing::warn!("{error}");
                }
                SendOutcome::Refused(error) => return state.refusal = Some(error),
                SendOutcome::Busy => (POLL, None),
                SendOutcome::Failed(error) => (PAUSE, Some(error)),
            };
            (entry.next_try, entry.error) = (Some(Instant::now() + pause), error);
            state.waiting.insert(id.to_owned(), entry);
        });
    }

    /// An error that no caller has had yet. An outage is one error however many tries it fails,
    /// or no save could begin until the store is back.
    pub fn take_error(&self) -> Result<()> {
        let mut first = None;
        // Whoever is waiting has been told of these already.
        self.0.send_if_modified(|state| {
            first = state.refusal.take();
            for error in state.waiting.values_mut().filter_map(|entry| entry.error.take()) {
                if !std::mem::replace(&mut state.outage_is_known, true) {
                    first.get_or_insert(error);
                }
            }
            false
        });
        first.map_or(Ok(()), Err)
    }

    /// Whether some part may yet get through without help.
    pub fn can_progress(&self) -> bool {
        self.0.borrow().can_progress()
    }

    /// Tries every part again now, and waits until each is delivered or has failed.
    pub async fn drain(&self) -> Result<()> {
        self.0.send_modify(|state| {
            for entry in state.waiting.values_mut() {
                (entry.error, entry.next_try) = (None, entry.next_try.map(|_| Instant::now()));
            }
        });
        let (mut changes, mut failure) = (self.0.subscribe(), None);
        let ended = changes.wait_for(|state| {
            failure = state.waiting.values().find_map(|entry| entry.error.clone());
            !state.can_progress()
        });
        drop(ended.await);
        self.take_error().and(failure.map_or(Ok(()), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn an_outage_fails_one_save_however_long_it_lasts() {
        let queue = UploadQueue::default();
        let fail =
            |id| queue.end(id, SendOutcome::Failed(Error::new(ErrorKind::Unavailable, "down")));
        ["1", "2"].into_iter().for_each(|id| queue.add(id.into(), None, false));
        fail("1");
        assert!(queue.take_error().is_err());
        ["1", "2"].into_iter().for_each(fail);
        assert!(queue.take_error().is_ok());
        queue.end("1", SendOutcome::Done);
        fail("2");
        assert!(queue.take_error().is_err());
    }
}
