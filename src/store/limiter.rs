//! The one limiter that a process has for each endpoint, which all its clients and uploaders share.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::sync::Notify;

use super::watch::Watch;
use crate::{
    policy::request::limiter::{Feedback, Lane, Limiter, RequestId, URGENT},
    source::names::split_name,
    sys::{self, Lock, PerProcess, mounts::mount_point},
};

/// By endpoint and ceiling: caches that were given different ceilings cannot keep one count.
type Limiters = Mutex<HashMap<(String, usize), Weak<SharedLimiter>>>;

static LIMITERS: PerProcess<Limiters> = PerProcess::new();

pub(crate) struct SharedLimiter {
    limiter: Mutex<Limiter<Arc<Notify>>>,
    /// Whether a task will look again when the next paced read may go.
    has_timer: AtomicBool,
}

impl SharedLimiter {
    /// One that belongs to no endpoint.
    pub fn new(ceiling: usize) -> Arc<Self> {
        Arc::new(Self {
            limiter: Mutex::new(Limiter::new(ceiling.max(1))),
            has_timer: false.into(),
        })
    }

    /// For the store of this name.
    pub fn of(store: &str, ceiling: usize) -> Arc<Self> {
        let Some(endpoint) = endpoint(store) else { return Self::new(ceiling) };
        let mut limiters = LIMITERS.get().locked();
        limiters.retain(|_, limiter| limiter.strong_count() > 0);
        let known = limiters.entry((endpoint, ceiling)).or_default();
        let limiter = known.upgrade().unwrap_or_else(|| Self::new(ceiling));
        *known = Arc::downgrade(&limiter);
        limiter
    }

    /// Queues a request.
    pub fn permit(self: &Arc<Self>, lane: Lane, needed_at: Duration, bytes: u64) -> Permit {
        let granted = Arc::new(Notify::new());
        let id = self.update(|limiter| limiter.enqueue(lane, needed_at, bytes, granted.clone()));
        Permit { limiter: self.clone(), id, granted, needed_at, watch: None }
    }

    /// Looks at the limiter or changes it, and starts the requests that may go after that.
    pub fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Limiter<Arc<Notify>>) -> T) -> T {
        let (mut limiter, now) = (self.limiter.locked(), sys::now());
        let result = change(&mut limiter);
        self.grant(&mut limiter, now);
        result
    }

    fn grant(self: &Arc<Self>, limiter: &mut Limiter<Arc<Notify>>, now: Duration) {
        while let Some(granted) = limiter.grant(now) {
            granted.notify_one();
        }
        if let Some(at) = limiter.wake_at(now)
            && let Ok(runtime) = sys::runtime()
            && !self.has_timer.swap(true, Ordering::Relaxed)
        {
            let shared = self.clone();
            // The store may be back sooner than the pace foresaw.
            let at = at.min(now + Duration::from_millis(100));
            runtime.spawn(async move {
                sys::sleep_until(at).await;
                shared.update(|_| shared.has_timer.store(false, Ordering::Relaxed));
            });
        }
    }
}

/// A request's place in the queue, and then its place in flight, until it is dropped.
pub(crate) struct Permit {
    limiter: Arc<SharedLimiter>,
    pub id: RequestId,
    granted: Arc<Notify>,
    pub needed_at: Duration,
    /// For a read of samples, whose consumer says itself why it waits.
    pub watch: Option<Arc<Watch>>,
}

impl Permit {
    /// Whether a caller is waiting for its read.
    pub fn is_urgent(&self) -> bool {
        self.needed_at == URGENT
    }

    /// Waits for its turn. Call this until it has returned once.
    pub async fn granted(&self) {
        self.granted.notified().await;
    }

    /// The same, but it goes to the front if `hurry` is notified meanwhile.
    pub async fn granted_or_hurried(&mut self, hurry: &Notify) {
        tokio::select! {
            biased;
            () = self.granted() => return,
            () = hurry.notified() => self.needed_at = URGENT,
        }
        self.limiter.update(|limiter| limiter.hurry(&mut self.id));
        self.granted().await;
    }

    /// Returns the earliest time for its next attempt.
    pub fn report(&self, feedback: Feedback) -> Duration {
        self.limiter.update(|limiter| limiter.report(self.id, feedback, sys::now()))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.limiter.update(|limiter| limiter.release(self.id));
    }
}

/// The mount, the server or the bucket that answers for a store.
fn endpoint(store: &str) -> Option<String> {
    match split_name(store) {
        (path, _) if path.starts_with('/') => mount_point(path).or_else(|| Some(path.to_owned())),
        (url, "") => {
            url.contains("://").then(|| url.split('/').take(3).collect::<Vec<_>>().join("/"))
        }
        (url, server) => url.contains("://").then(|| server.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stores_at_one_endpoint_share_a_limiter() {
        let shared = |a, b| Arc::ptr_eq(&SharedLimiter::of(a, 7), &SharedLimiter::of(b, 7));
        assert!(shared("s3://a/train", "s3://a/test") && !shared("s3://a/train", "s3://b/train"));
        assert!(shared("s3://a at http://minio", "s3://b/x at http://minio"));
        assert!(!shared("s3://a at http://minio", "s3://a at http://ceph"));
        assert!(
            shared("https://web/a", "https://web/b") && !shared("https://web", "https://web:1")
        );
        assert!(shared("/absent/a", "/absent/a") && !shared("own", "own"));
    }
}
