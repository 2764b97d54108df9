//! The cache that a site's nodes share, on Valkey or Redis.
//!
//! It holds an object's bytes as the store has them, in the same records as a segment does. Nothing
//! here fails a read: whatever goes wrong is a miss. This file keeps the process's one connection.

mod address;
#[cfg(feature = "group")]
mod announced;
mod command;
mod search;
#[cfg_attr(not(feature = "group"), path = "absent.rs")]
mod server;
mod write_queue;
mod writes;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::sync::Notify;

pub(crate) use self::search::Search;
use self::{
    address::Address,
    command::{Command, Failure, Reply},
    server::{Connection, Server},
    write_queue::Writes,
};
use crate::{
    Result,
    message::error::one_line,
    policy::request::group::{Health, HedgeDelays, timeout},
    sys::{self, Lock},
};

const SILENT: &str = "it does not answer in time; check its load and the network";

enum Phase {
    Down,
    Connecting,
    Up(Arc<Connection>),
}

struct GroupState {
    phase: Phase,
    /// Reads wait for the next connection unless the last one failed.
    trusted: bool,
    health: Health,
}

pub(crate) struct Group {
    server: Server,
    address: Address,
    state: Mutex<GroupState>,
    connected: Notify,
    /// Bytes that are being sent or are expected. Any new request queues behind them.
    backlog: AtomicU64,
    writes: Writes,
    warned: Warned,
}

#[derive(Default)]
struct Warned {
    unusable: AtomicBool,
    full: AtomicBool,
    paths: AtomicBool,
}

/// A share of the backlog.
struct Load<'a>(&'a AtomicU64, u64);

impl Group {
    /// Connects only when first asked for something, so that workers with nothing but hits never do.
    pub fn open(url: &str, password: Option<String>, hedge_budget: f64) -> Result<Arc<Self>> {
        let (address, health) = (Address::parse(url, password)?, Health::new(hedge_budget));
        Ok(Arc::new(Self {
            server: Server::new(&address)?,
            address,
            state: Mutex::new(GroupState { phase: Phase::Down, trusted: true, health }),
            connected: Notify::new(),
            backlog: AtomicU64::new(0),
            writes: Writes::new(),
            warned: Warned::default(),
        }))
    }

    /// Whether objects of this store that have no version may be shared. One path can be different
    /// data on different nodes, and then only a version would tell.
    pub fn shares_unversioned(&self, store: &str) -> bool {
        let ambiguous = store.starts_with('/') || store.starts_with("file:");
        if ambiguous && self.address.namespace.is_none() {
            self.warn(&self.warned.paths, || {
                format!(
                    "is not used for the key list in {store}, since that path may hold other files \
                     on other nodes; if it does not, add ?namespace=NAME to the group's URL"
                )
            });
            return false;
        }
        true
    }

    /// Counts a read, and says whether it is worth asking the group now. After a pause it is tried
    /// again in the background, and no read waits for that. Call this on tailcut's runtime.
    pub fn begin_read(self: &Arc<Self>) -> bool {
        let mut state = self.state.locked();
        state.health.read_began();
        match state.phase {
            Phase::Up(_) => true,
            Phase::Connecting => state.trusted,
            Phase::Down if state.health.all_use.is_paused(sys::now()) => false,
            Phase::Down => {
                state.phase = Phase::Connecting;
                tokio::spawn(self.clone().connect());
                state.trusted
            }
        }
    }

    /// How long a request for `bytes` has before the store is asked too, unless hedging is off.
    pub fn hedge_delays(&self, bytes: u64, deadline: Duration) -> Option<HedgeDelays> {
        let backlog = self.backlog.load(Ordering::Relaxed) + bytes;
        self.state.locked().health.hedge_delays(bytes, backlog, deadline)
    }

    /// Spends from the budget.
    pub fn may_hedge_early(&self) -> bool {
        self.state.locked().health.may_hedge_early()
    }

    /// The store answered first, this long after the group was asked.
    pub fn lost(&self, after: Duration) {
        let mut state = self.state.locked();
        if state.health.stumbled(sys::now(), after) {
            self.pause(&mut state, SILENT);
        }
    }

    async fn connect(self: Arc<Self>) {
        let connected = tokio::time::timeout(timeout(0), self.server.connect()).await;
        let mut state = self.state.locked();
        match connected.unwrap_or_else(|_| Err(Failure::new(SILENT))) {
            Ok(connection) => {
                state.phase = Phase::Up(Arc::new(connection));
                // It may be to a server that has been restarted.
                *self.writes.first.locked() = None;
            }
            Err(failure) => {
                state.phase = Phase::Down;
                self.pause(&mut state, &failure.why);
            }
        }
        self.connected.notify_waiters();
    }

    async fn connection(&self) -> Option<Arc<Connection>> {
        loop {
            let connected = self.connected.notified();
            match &*self.state.locked() {
                GroupState { phase: Phase::Up(connection), .. } => return Some(connection.clone()),
                GroupState { phase: Phase::Connecting, trusted: true, .. } => {}
                _ => return None,
            }
            connected.await;
        }
    }

    /// The replies to `commands`, which move about `bytes`, or `None` if the group cannot be read.
    async fn run(&self, commands: &[Command], bytes: u64) -> Option<Vec<Reply>> {
        let connection = self.connection().await?;
        let backlog = self.backlog.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let (_load, sent) = (Load(&self.backlog, bytes), sys::now());
        let answer = tokio::time::timeout(timeout(backlog), self.server.run(&connection, commands));
        let replies = match answer.await.unwrap_or_else(|_| Err(Failure::new(SILENT))) {
            Ok(replies) => replies,
            Err(failure) => {
                self.failed(&connection, &failure);
                return None;
            }
        };
        let refusal = |writes: bool| {
            commands.iter().zip(&replies).find_map(|(command, reply)| match reply {
                Reply::Refused(failure) if command.verb.writes() == writes => Some(failure),
                _ => None,
            })
        };
        if let Some(failure) = refusal(false) {
            self.failed(&connection, failure);
            return None;
        }
        let (now, mut state) = (sys::now(), self.state.locked());
        if let Some(Failure { why, .. }) = refusal(true) {
            state.health.writes.trip(now, now);
            self.warn(&self.warned.full, || {
                format!("takes nothing more: {why}; going on with what it has, and trying again")
            });
        }
        // Nothing races a write, so its answer says nothing of whether the group is in time.
        if commands.last().is_some_and(|last| !last.verb.writes()) {
            state.health.answered(now - sent, backlog);
        }
        Some(replies)
    }

    fn may_write(&self) -> bool {
        !self.state.locked().health.writes.is_paused(sys::now())
    }

    fn failed(&self, connection: &Arc<Connection>, failure: &Failure) {
        let (now, mut state) = (sys::now(), self.state.locked());
        if !matches!(&state.phase, Phase::Up(current) if Arc::ptr_eq(current, connection)) {
            return;
        }
        if connection.is_cluster() && !state.health.stumbled(now, Duration::MAX) {
            // Its other nodes may be well, and its client reconnects by itself.
            self.warn_unusable(&failure.why);
        } else if !connection.is_cluster() && failure.dropped && !state.health.dropped(now) {
            (state.phase, state.trusted) = (Phase::Down, true);
        } else {
            self.pause(&mut state, &failure.why);
        }
    }

    fn pause(&self, state: &mut GroupState, why: &str) {
        crate::sys::meters::GROUP_RESTS.add(1);
        let now = sys::now();
        state.health.all_use.trip(now, now);
        state.trusted = false;
        if let Phase::Up(_) = state.phase {
            state.phase = Phase::Down;
        }
        self.connected.notify_waiters();
        self.warn_unusable(why);
    }

    fn warn_unusable(&self, why: &str) {
        self.warn(&self.warned.unusable, || {
            format!("cannot be used: {why}; reading from the store, and trying it again")
        });
    }

    fn warn(&self, once: &AtomicBool, what: impl FnOnce() -> String) {
        if !once.swap(true, Ordering::Relaxed) {
            tracing::warn!("the group {} {}", self.address.name, one_line(&what()));
        }
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
