//! The one memory budget of a process.
//!
//! Each part that holds samples or file data has a [`Quota`]: a limit of its own, within what is
//! left of the total. A part that holds nothing is never refused, so no part waits for another.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::{Mutex, Notify};

use super::process::PerProcess;

/// What all parts together may hold.
const TOTAL: u64 = 2 << 30;

static BUDGET: PerProcess<MemoryBudget> = PerProcess::new();

#[derive(Debug)]
struct MemoryBudget {
    used: AtomicU64,
    /// The user sizes windows, so they are never refused. What they take beyond half of the total
    /// comes on top of it.
    windows: Arc<Quota>,
    /// Tasks that listen to `released`. Without any, a release takes no lock.
    waiting: AtomicUsize,
    released: Notify,
}

impl Default for MemoryBudget {
    fn default() -> Self {
        let (used, waiting, released) = Default::default();
        Self { used, windows: Quota::new(TOTAL / 2), waiting, released }
    }
}

/// One part's share of the budget.
#[derive(Debug)]
pub(crate) struct Quota {
    limit: u64,
    used: AtomicU64,
    /// Its bytes lie inside a window, which has paid for them.
    is_prepaid: bool,
    /// Those who wait are served in their order.
    line: Mutex<()>,
}

/// Bytes that are taken until this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    quota: Arc<Quota>,
    budget: &'static MemoryBudget,
    bytes: u64,
}

/// Sets a loader's window aside.
pub(crate) fn reserve_window(bytes: u64) -> Reservation {
    let windows = &BUDGET.get().windows;
    windows.force(bytes.min(windows.limit.saturating_sub(windows.used())))
}

impl Quota {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), is_prepaid: false, line: Mutex::new(()) })
    }

    /// For bytes that [`reserve_window`] has set aside.
    pub fn prepaid(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), is_prepaid: true, line: Mutex::new(()) })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    pub fn has_room(&self, bytes: u64) -> bool {
        let in_total = || self.is_prepaid || BUDGET.get().used.load(SeqCst) + bytes <= TOTAL;
        self.used() == 0 || self.used().saturating_add(bytes) <= self.limit && in_total()
    }

    /// Takes bytes whether or not there is room, as for those that have arrived already.
    pub fn force(self: &Arc<Self>, bytes: u64) -> Reservation {
        let budget = BUDGET.get();
        self.used.fetch_add(bytes, SeqCst);
        budget.used.fetch_add(if self.is_prepaid { 0 } else { bytes }, SeqCst);
        Reservation { quota: self.clone(), budget, bytes }
    }

    /// Threads that race for the last room may each get it.
    pub fn try_take(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        self.has_room(bytes).then(|| self.force(bytes.min(self.limit)))
    }

    pub async fn take(self: &Arc<Self>, bytes: u64) -> Reservation {
        let (_first, budget) = (self.line.lock().await, BUDGET.get());
        budget.waiting.fetch_add(1, SeqCst);
        let _waiting = Waiting(budget);
        loop {
            let released = budget.released.notified();
            if let Some(reservation) = self.try_take(bytes) {
                return reservation;
            }
            released.await;
        }
    }
}

struct Waiting(&'static MemoryBudget);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}

impl Reservation {
    /// Gives back what it has beyond `bytes`.
    pub fn shrink_to(&mut self, bytes: u64) {
        let (freed, budget) = (self.bytes.saturating_sub(bytes), self.budget);
        self.bytes -= freed;
        self.quota.used.fetch_sub(freed, SeqCst);
        budget.used.fetch_sub(if self.quota.is_prepaid { 0 } else { freed }, SeqCst);
        // A forked child may have inherited the lock while it was held.
        if freed > 0 && budget.waiting.load(SeqCst) > 0 && std::ptr::eq(budget, BUDGET.get()) {
            budget.released.notify_waiters();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use std::{env, pin::pin, process::Command};

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_part_keeps_to_its_limit_but_one_reservation_always_fits() {
        let quota = Quota::new(10);
        let (mut first, mut second) = (quota.try_take(u64::MAX).unwrap(), pin!(quota.take(4)));
        assert!(quota.try_take(1).is_none() && second.as_mut().now_or_never().is_none());
        first.shrink_to(6);
        assert_eq!(second.now_or_never().map(|_| quota.used()), Some(10));
        drop(first);
        assert_eq!(quota.used(), 0);
    }

    /// In a process of its own, since it uses up the budget.
    #[test]
    fn all_parts_share_one_total_of_which_windows_take_half_at_most() {
        const CHILD: &str = "TAILCUT_TEST_BUDGET";
        if env::var_os(CHILD).is_none() {
            let mut child = Command::new(env::current_exe().unwrap());
            let said = child.arg("all_parts_share_one_total").env(CHILD, "1").output().unwrap();
            return assert!(String::from_utf8_lossy(&said.stdout).contains("ok. 1 passed"));
        }
        let (one, other, idle) = (Quota::new(TOTAL), Quota::new(TOTAL), Quota::new(TOTAL));
        let windows = [reserve_window(TOTAL), reserve_window(TOTAL)];
        let _held = [one.try_take(TOTAL / 4).unwrap(), other.try_take(TOTAL / 4).unwrap()];
        assert!(!one.has_room(1) && !other.has_room(1) && idle.has_room(TOTAL));
        let mut more = pin!(one.take(TOTAL / 2));
        assert!(more.as_mut().now_or_never().is_none());
        drop(windows);
        assert!(more.now_or_never().is_some());
    }
}
