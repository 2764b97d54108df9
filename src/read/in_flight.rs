//! The reads that are in flight, and who waits for each.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::sync::Notify;

use super::pending::{PendingRead, State};
use crate::{
    store::Watch,
    sys::{Lock, Task},
};

#[derive(Default)]
pub(super) struct InFlight {
    pub reads: HashMap<u64, Weak<State>>,
    /// Tasks that bring more than was asked for, under each of their `blocks`, oldest first.
    pub open: HashMap<u64, Vec<Arc<Waiters>>>,
}

/// The pending reads on one task. Where both are locked, `InFlight` is locked first.
#[derive(Default)]
pub(super) struct Waiters {
    pub list: Mutex<WaitList>,
    pub hurry: Arc<Notify>,
    pub watch: Arc<Watch>,
}

#[derive(Default)]
pub(super) struct WaitList {
    pub waiting: BTreeMap<u64, Weak<State>>,
    /// Samples below this have gone by.
    pub next: u64,
    /// Where it ends, if that is sooner than it was listed for.
    pub end: Option<u64>,
    /// Once it has started: the time that is not held against it, and the size of its read.
    pub started: Option<(Duration, Option<u64>)>,
    /// It has left its task for a thread, and cannot be cancelled by being dropped.
    pub detached: bool,
    pub task: Weak<Task<()>>,
}

impl Waiters {
    /// `None` if the task has gone past `index`, or was cancelled.
    pub fn join(&self, index: u64, now: Duration) -> Option<PendingRead> {
        let mut list = self.list.locked();
        let task = list.task.upgrade();
        if !(list.next..list.end.unwrap_or(u64::MAX)).contains(&index)
            || (task.is_none() && !list.detached)
        {
            return None;
        }
        let pending = PendingRead::new(self.hurry.clone(), self.watch.clone());
        task.into_iter().for_each(|task| drop(pending.0.task.set(task)));
        if let Some((grace, shared)) = list.started {
            pending.start(now + grace, shared);
        }
        list.waiting.insert(index, Arc::downgrade(&pending.0));
        Some(pending)
    }
}
