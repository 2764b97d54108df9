//! A loader whose nodes each keep a share of the data.

use std::sync::Arc;

use super::sources::Sources;
use crate::{
    Error, Result, Shuffle,
    api::units::check_share,
    format::stored::state::Run,
    message::spelling::option,
    policy::order::{
        partition::{NodeAssignment, Sharing, Storage},
        plan::SampleId,
        share::Share,
    },
    read::{Fetcher, NodeShare},
    sys::launcher,
};

const EXCHANGE: f64 = 0.1;

/// Whether a job's nodes divide the data between them for good.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Partition {
    /// Any rank may get any sample, so in time every node reads all of the data.
    #[default]
    None,
    /// Each node keeps the same share across epochs and shuffles within it, but for a part that is
    /// exchanged each epoch. N nodes then need 1/N of the disk each.
    Node,
}

#[derive(Clone, Copy, Default)]
pub(super) struct NodeOptions {
    pub partition: Partition,
    pub exchange: Option<f64>,
    pub ranks_per_node: Option<u64>,
}

impl NodeOptions {
    /// `shuffle` is `None` where the user gives the order.
    pub fn sharing(
        self,
        fetcher: &Fetcher,
        shuffle: Option<Shuffle>,
        share: Share,
    ) -> Result<Option<Sharing>> {
        let by_node = || option("partition").choice("node");
        let conflict = match (self.partition, shuffle) {
            (Partition::None, _) if self.exchange.is_none() && self.ranks_per_node.is_none() => {
                return Ok(None);
            }
            (Partition::None, _) => Some(format!(
                "{} and {} belong to {}; choose that, or leave them out",
                option("exchange"),
                option("ranks_per_node"),
                by_node()
            )),
            (_, Some(Shuffle::Full)) => None,
            (_, Some(Shuffle::Blocks)) => Some(format!(
                "the block shuffle deals the shards anew each epoch, and {} keeps them in place; use the partition with a full shuffle if a node's share fits its disk, and else blocks alone",
                by_node()
            )),
            (_, Some(Shuffle::None)) => Some(format!(
                "without a shuffle each rank reads the same samples in every epoch already; leave out {}",
                by_node()
            )),
            (_, None) => Some(format!(
                "{} decides the order, so it cannot go with one of your own; leave out one of the two",
                by_node()
            )),
        };
        conflict.map_or(Ok(()), |conflict| Err(Error::invalid(conflict)))?;
        let exchange = check_share("exchange", self.exchange.unwrap_or(EXCHANGE))?;
        let each = match self.ranks_per_node {
            Some(given) => given,
            None => launcher::ranks_per_node(share.rank, share.world_size)?.unwrap_or(1),
        };
        let layout = match fetcher.manifest.mean_in_shards() {
            None => Storage::Files,
            Some(_) if fetcher.manifest.has_blocks() => Storage::Blocks,
            Some(mean) => Storage::Ranges(mean),
        };
        let sharing = Sharing::new(each, exchange, layout);
        match sharing.fits(share.world_size) {
            true => Ok(Some(sharing)),
            false => Err(Error::invalid(format_args!(
                "the world size {} is no multiple of {each} ranks per node; give every node the same number of ranks, or give {}",
                share.world_size,
                option("ranks_per_node").number(1)
            ))),
        }
    }
}

/// For each of a source's datasets, the share of `node` if `nodes` divide the items in runs of `run`.
pub(super) fn shares(
    sources: &Sources,
    source: usize,
    (node, nodes, run): (u64, u64, u64),
) -> Vec<Arc<NodeShare>> {
    let (items, datasets) = (sources.items.range(source), &sources.all[source].datasets);
    let assignment = NodeAssignment::new(items.end - items.start, nodes, run);
    if sources.is_whole(source) {
        return vec![NodeShare::new(assignment, node)];
    }
    let mut members = vec![Vec::new(); datasets.len()];
    for (nth, item) in (0..).zip(items) {
        for SampleId { source, index } in sources.items.samples(item) {
            members[source - datasets.start].push((index, assignment.of(nth) != node));
        }
    }
    members.into_iter().map(NodeShare::of_subset).collect()
}

/// Puts the share of the run's node in force for each dataset, if it has one.
pub(super) fn use_shares(sources: &Sources, run: &Run) -> Vec<Arc<NodeShare>> {
    let Some(sharing) = run.partition else { return Vec::new() };
    let (node, nodes) = sharing.node(run.share);
    let shares = shares(sources, 0, (node, nodes, sharing.run));
    for (data, share) in sources.datasets.iter().zip(&shares) {
        if nodes > 1 && sharing.exchange_ppm > 0 && data.fetcher().manifest.has_blocks() {
            tracing::warn!(
                "{} is decoded a block at a time, so each sample exchanged between nodes may cost the read of a whole block; give {}",
                data.name(),
                option("exchange").number(0)
            );
        }
        data.fetcher().shares.add(share);
    }
    shares
}
