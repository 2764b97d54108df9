//! Which item a rank serves at each position of an epoch while nothing is late.

use std::sync::Arc;

use super::{
    blocks::{BlockOrder, Mixing, ShardSizes},
    partition::{NodeAssignment, NodeOrder, Sharing},
    plan::{Companions, Plan},
    share::{Remainder, Share, Tail},
    shuffle::Permutation,
    stream::{ENDLESS, Stream, StreamOrder},
};

/// How each epoch's order is drawn.
#[derive(Debug, Clone)]
pub(crate) enum Shuffling {
    None,
    Full,
    Blocks(Arc<ShardSizes>, Mixing),
    Nodes(Sharing),
    /// Each epoch is the next stretch of this.
    Stream(Arc<Stream>),
}

/// The order of a whole epoch, before it is dealt to ranks.
#[derive(Debug, Clone)]
pub(crate) enum Order {
    Sequential,
    Shuffled(Permutation),
    Given(Arc<[u64]>),
    /// Ranks take stretches of this one, where they take turns at the others.
    Blocks(BlockOrder),
    Nodes(Box<NodeOrder>),
    Stream(StreamOrder),
}

#[derive(Debug, Clone)]
pub(crate) struct RankOrder {
    pub order: Order,
    /// The length of the order.
    pub items: u64,
    pub share: Share,
    pub rest: Remainder,
}

impl RankOrder {
    pub fn of_epoch(
        shuffling: &Shuffling,
        items: u64,
        [seed, epoch]: [u64; 2],
        mut share: Share,
        rest: Remainder,
    ) -> Self {
        let order = match shuffling {
            Shuffling::None => Order::Sequential,
            Shuffling::Full => Order::Shuffled(Permutation::of_epoch(items, seed, epoch)),
            Shuffling::Blocks(shards, mixing) => {
                Order::Blocks(BlockOrder::new(shards.clone(), *mixing, seed, epoch))
            }
            Shuffling::Stream(stream) => {
                Order::Stream(StreamOrder::new(stream.clone(), epoch.wrapping_mul(items) % ENDLESS))
            }
            Shuffling::Nodes(sharing) => {
                let (node, nodes) = sharing.node(share);
                let assignment =
                    NodeAssignment::new(items, rest.nodes.map_or(nodes, u64::from), sharing.run);
                share = sharing.turn(share);
                Order::Nodes(Box::new(NodeOrder::new(
                    assignment,
                    sharing.exchange_ppm,
                    seed,
                    epoch,
                    node,
                )))
            }
        };
        Self { order, items, share, rest }
    }

    pub fn is_a_stream(&self) -> bool {
        matches!(self.order, Order::Stream(_))
    }

    /// Where in its stream one of the rank's positions is, if the order is a stream's.
    pub fn in_stream(&self, position: u64) -> Option<u64> {
        let Order::Stream(order) = &self.order else { return None };
        Some(order.first + self.place(position))
    }

    fn place(&self, position: u64) -> u64 {
        let nth = position * self.share.world_size + self.share.rank;
        self.rest.place(nth % self.rest.len(self.items))
    }
}

impl Plan for RankOrder {
    fn len(&self) -> u64 {
        self.share.len(self.items, &self.rest)
    }

    fn item(&self, position: u64) -> u64 {
        let Share { rank, world_size, tail } = self.share;
        let nth = position * world_size + rank;
        let place = || self.place(position);
        match &self.order {
            Order::Sequential => place(),
            Order::Shuffled(permutation) => permutation.at(place()),
            Order::Given(items) => items[place() as usize],
            Order::Stream(stream) => stream.at(place()),
            Order::Nodes(nodes) => nodes.at(if self.rest.is_whole() { nth } else { place() }),
            Order::Blocks(blocks) => {
                let (each, over) = (self.items / world_size, self.items % world_size);
                let start =
                    rank * each + if tail == Tail::Pad && over > 0 { rank } else { rank.min(over) };
                blocks.item(start, self.len(), self.items, position)
            }
        }
    }

    /// The rank's positions in one span of a lane.
    fn companions(&self, position: u64) -> Companions {
        let Order::Stream(order) = &self.order else { return Companions::none(position) };
        let Some(lanes) = order.stream.lanes() else { return Companions::none(position) };
        let Share { rank, world_size, .. } = self.share;
        let at = order.first + self.rest.place(position * world_size + rank);
        let every = lanes.of_a_rank(world_size);
        let (span, apart) = (lanes.span_around(at), every * world_size);
        let before = ((at - span.start) / apart).min(position / every);
        let from_here =
            (span.end - at).div_ceil(apart).min((self.len() - position).div_ceil(every));
        Companions { first: position - before * every, every, count: before + from_here }
    }
}
