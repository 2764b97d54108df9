//! The staged parts that one `Checkpoints` has yet to deliver, and how each try ended.

use std::{collections::BTreeMap, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::{
    Error, Result,
    format::stored::checkpoint::Head,
    policy::backlog::{self, PartState, WaitingPart},
};

/// Parts that are sent at once, so that a stuck one does not stop those saved after it.
pub(super) const SENDERS: usize = 2;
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
    /// `None` if its record is damaged.
    head: Option<Head>,
    whose: Whose,
    /// It was there when a caller began to wait.
    is_awaited: bool,
    /// `None` while it is being tried.
    next_try: Option<Instant>,
    /// Of the last try, until a caller has had it.
    error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Whose {
    /// This process saved it.
    Own,
    /// Another did, and this one was asked to send it.
    Flushed,
    Leftover,
}

pub(super) enum SendOutcome {
    Done,
    /// Another process has its claim.
    Busy,
    /// It has made way for another.
    Stopped,
    /// It is tried again.
    Failed(Error),
    /// It stays staged until the user decides.
    Refused(Error),
}

impl QueueState {
    /// In the order of their ids.
    fn parts(&self) -> Vec<WaitingPart<'_>> {
        let now = Instant::now();
        let parts = self.waiting.iter().map(|(id, entry)| {
            let head = entry.head.as_ref();
            WaitingPart {
                name: head.map_or(id, |it| &it.name),
                attempt: head.map_or(id, |it| &it.attempt),
                rank: head.map_or(0, |it| it.rank),
                order: head.map_or(0, |it| it.order),
                is_in_step: head.is_some_and(|it| it.world_size > 1) && !entry.is_awaited,
                overwrites: head.is_some_and(|it| it.overwrite),
                is_own: entry.whose != Whose::Leftover,
                is_awaited: entry.is_awaited,
                has_failed: entry.error.is_some(),
                state: match entry.next_try {
                    None => PartState::Sending,
                    Some(at) if at <= now => PartState::Ready,
                    Some(_) => PartState::Resting,
                },
            }
        });
        parts.collect()
    }

    /// A part that waits for one that has failed cannot get through either.
    fn can_progress(&self) -> bool {
        let parts = self.parts();
        parts.iter().any(|part| !part.has_failed && !part.is_behind_another(&parts))
    }

    /// Starts a try at the part whose turn has come. Its head is given if this process saved it.
    fn take_due(&mut self) -> Option<(String, Option<Head>)> {
        let at = backlog::next(&self.parts())?;
        let (id, entry) = self.waiting.iter_mut().nth(at)?;
        entry.next_try = None;
        Some((id.clone(), entry.head.clone().filter(|_| entry.whose == Whose::Own)))
    }
}

impl UploadQueue {
    pub fn add(&self, id: String, head: Option<&Head>, whose: Whose) {
        let (head, is_awaited, next_try) =
            (head.cloned(), whose != Whose::Own, Some(Instant::now()));
        let entry = QueuedPart { head, whose, is_awaited, next_try, error: None };
        self.0.send_modify(|state| drop(state.waiting.insert(id, entry)));
    }

    /// Waits until a part that is being sent should make way for another.
    pub async fn should_stop(&self, id: &str) {
        let holds = |state: &QueueState| {
            let at = state.waiting.keys().position(|other| other == id);
            at.is_some_and(|at| backlog::should_stop(&state.parts(), at, SENDERS))
        };
        drop(self.0.subscribe().wait_for(holds).await);
    }

    pub fn count(&self) -> usize {
        self.0.borrow().waiting.len()
    }

    /// The part whose turn has come.
    pub async fn next(&self) -> (String, Option<Head>) {
        let mut changes = self.0.subscribe();
        loop {
            changes.mark_unchanged();
            let (mut taken, mut soonest) = (None, None);
            self.0.send_if_modified(|state| {
                let now = Instant::now();
                taken = state.take_due();
                soonest =
                    state.waiting.values().flat_map(|it| it.next_try).filter(|at| *at > now).min();
                taken.is_some()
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
                SendOutcome::Stopped => (Duration::ZERO, None),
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
                entry.is_awaited = true;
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
        ["1", "2"].into_iter().for_each(|id| queue.add(id.into(), None, Whose::Leftover));
        fail("1");
        assert!(queue.take_error().is_err());
        ["1", "2"].into_iter().for_each(fail);
        assert!(queue.take_error().is_ok());
        queue.end("1", SendOutcome::Done);
        fail("2");
        assert!(queue.take_error().is_err());
    }
}
