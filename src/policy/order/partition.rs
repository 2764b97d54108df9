//! The partitioned shuffle: every item has a home node, and each node shuffles what it serves.
//!
//! In every epoch but the first, each node lends a fresh part of its items to the others and serves
//! as many of theirs. Homes never move. A cache that keeps what came first and evicts whole
//! segments could not follow a share that drifts, but it can let foreign samples pass through. The
//! first epoch has none, so that it fills the cache with the whole share.

use serde::{Deserialize, Serialize};

use super::{share::Share, shuffle::Permutation};
use crate::policy::random::{Random, mix};

const MILLION: u64 = 1_000_000;
/// Neighbours in a shard share a home up to this size, so that they can share a read.
const RUN_BYTES: u64 = 4 << 20;
/// Runs are cut shorter where a share would come from fewer places than this.
const RUNS_A_NODE: u64 = 32;

/// The partitioned shuffle's own settings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sharing {
    pub ranks_per_node: u64,
    /// The part of a share that is lent, in millionths.
    pub exchange_ppm: u64,
    /// The most neighbours that share a home.
    pub run: u64,
}

/// How the samples lie in the store.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Storage {
    Files,
    /// In shards that can be read anywhere, with this mean size.
    Ranges(u64),
    /// In blocks that are decoded whole.
    Blocks,
}

impl Sharing {
    pub fn new(ranks_per_node: u64, exchange: f64, layout: Storage) -> Self {
        let run = match layout {
            Storage::Files => 1,
            Storage::Ranges(mean) => (RUN_BYTES / mean.max(1)).max(1),
            Storage::Blocks => u32::MAX.into(),
        };
        Self { ranks_per_node, exchange_ppm: (exchange * MILLION as f64).round() as u64, run }
    }

    /// Whether a job of `world_size` ranks can have these settings. The other methods need that.
    pub fn fits(&self, world_size: u64) -> bool {
        world_size.checked_rem(self.ranks_per_node) == Some(0) && self.exchange_ppm <= MILLION
    }

    /// The node of a rank, and the number of nodes.
    pub fn node(&self, share: Share) -> (u64, u64) {
        (share.rank / self.ranks_per_node, share.world_size / self.ranks_per_node)
    }

    /// A rank's turn at the order, in which the nodes take turns.
    pub fn turn(&self, share: Share) -> Share {
        let (node, nodes) = self.node(share);
        Share { rank: share.rank % self.ranks_per_node * nodes + node, ..share }
    }
}

/// Which node each item belongs to: runs of items in a shuffled order, cut into equal stretches.
/// The seed has no part in it, so that a cache serves the next experiment too.
#[derive(Debug, Clone)]
pub(crate) struct NodeAssignment {
    items: u64,
    nodes: u64,
    run: u64,
    runs: Permutation,
}

impl NodeAssignment {
    pub fn new(items: u64, nodes: u64, run: u64) -> Self {
        let run = run.min(items / nodes / RUNS_A_NODE).max(1);
        let runs = Permutation::computed(items / run, &mut Random::new("tailcut homes", &[items]));
        Self { items, nodes, run, runs }
    }

    /// The node of an item.
    pub fn of(&self, item: u64) -> u64 {
        let place = self.moved(item, |run| self.runs.place_of(run));
        let (each, over) = (self.items / self.nodes, self.items % self.nodes);
        match place.checked_sub(over * (each + 1)) {
            None => place / (each + 1),
            Some(beyond) => over + beyond / each,
        }
    }

    fn len(&self, node: u64) -> u64 {
        self.items / self.nodes + u64::from(node < self.items % self.nodes)
    }

    fn item(&self, node: u64, nth: u64) -> u64 {
        let start = node * (self.items / self.nodes) + node.min(self.items % self.nodes);
        self.moved(start + nth, |run| self.runs.at(run))
    }

    /// What is left over after the last whole run stays where it is.
    fn moved(&self, at: u64, to: impl Fn(u64) -> u64) -> u64 {
        match at / self.run {
            run if run < self.items / self.run => to(run) * self.run + at % self.run,
            _ => at,
        }
    }
}

/// One epoch's order. Place `p` of it is node `p % nodes`'s.
#[derive(Debug, Clone)]
pub(crate) struct NodeOrder {
    assignment: NodeAssignment,
    /// How many items each node lends.
    lent: u64,
    /// Decides who borrows from whom.
    key: u64,
    seed: [u64; 2],
    /// The node that most places will be asked of, and its shuffles.
    own: (u64, [Permutation; 2]),
}

impl NodeOrder {
    pub fn new(
        assignment: NodeAssignment,
        exchange_ppm: u64,
        seed: u64,
        epoch: u64,
        own: u64,
    ) -> Self {
        let exchange = if epoch == 0 || assignment.nodes == 1 { 0 } else { exchange_ppm };
        let millionths = u128::from(assignment.items / assignment.nodes) * u128::from(exchange);
        let seed = [seed, epoch];
        Self {
            lent: millionths.div_ceil(MILLION.into()) as u64,
            key: Random::new("tailcut exchange", &seed).bits(),
            own: (own, [serving(&assignment, seed, own), lending(&assignment, seed, own)]),
            assignment,
            seed,
        }
    }

    /// The item at `place`. Beyond the end each node starts again, so that padding is no miss.
    pub fn at(&self, place: u64) -> u64 {
        let Self { assignment, lent, key, seed, own: (own, [own_serving, own_lending]) } = self;
        let node = place % assignment.nodes;
        let Some(nth) = (place / assignment.nodes).checked_rem(assignment.len(node)) else {
            return self.at(place % assignment.items);
        };
        let slot = if node == *own {
            own_serving.at(nth)
        } else {
            serving(assignment, *seed, node).at(nth)
        };
        // For each of the first slots, every node borrows from the one a random distance on.
        let home = match slot < *lent {
            true => (node + 1 + mix(key ^ slot) % (assignment.nodes - 1)) % assignment.nodes,
            false => node,
        };
        let nth = if home == *own {
            own_lending.at(slot)
        } else {
            lending(assignment, *seed, home).at(slot)
        };
        assignment.item(home, nth)
    }
}

/// The order in which a node serves its slots.
fn serving(assignment: &NodeAssignment, [seed, epoch]: [u64; 2], node: u64) -> Permutation {
    let len = assignment.len(node);
    Permutation::new(len, &mut Random::new("tailcut serving", &[len, seed, epoch, node]))
}

/// Which of a node's items has which slot.
fn lending(assignment: &NodeAssignment, [seed, epoch]: [u64; 2], node: u64) -> Permutation {
    let len = assignment.len(node);
    Permutation::computed(len, &mut Random::new("tailcut lending", &[len, seed, epoch, node]))
}
