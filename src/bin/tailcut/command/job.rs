//! The options that place a process in a job, which `epoch`, `warm` and `index` share.

use tailcut::{LoaderBuilder, Partition, blocking::Loader};

use super::{
    failure::{Failure, Outcome},
    options::{Given, PARTITION, one_of},
};

#[derive(clap::Args)]
pub struct Ranks {
    /// This process's rank, from 0 [default: from torchrun, MPI or Slurm]
    #[arg(long, value_name = "R")]
    rank: Option<u64>,
    /// The number of ranks [default: from torchrun, MPI or Slurm]
    #[arg(long, value_name = "W")]
    world_size: Option<u64>,
}

impl Ranks {
    pub fn shard(&self) -> Outcome<Option<(u64, u64)>> {
        if let (Some(rank), Some(world_size)) = (self.rank, self.world_size) {
            return Ok(Some((rank, world_size)));
        }
        match (self.rank, self.world_size, tailcut::rank_from_env()?) {
            (rank, world_size, Some(found)) => {
                Ok(Some((rank.unwrap_or(found.0), world_size.unwrap_or(found.1))))
            }
            (None, None, None) => Ok(None),
            (None, Some(1), None) => Ok(Some((0, 1))),
            _ => Err(Failure::usage("--rank and --world-size go together; give both")),
        }
    }

    /// Any process can make a manifest alone, so one whose launcher is in doubt does.
    pub fn for_indexing(&self) -> Outcome<(u64, u64)> {
        let place = match (self.rank, self.world_size) {
            (None, Some(1)) => None,
            (None, None) => self.shard().ok().flatten(),
            _ => self.shard()?,
        };
        match place.unwrap_or((0, 1)) {
            (rank, ranks) if rank >= ranks => Err(Failure::usage(format!(
                "rank {rank} is not among {ranks} ranks, which count from 0; check --rank and --world-size"
            ))),
            place => Ok(place),
        }
    }
}

#[derive(clap::Args)]
pub struct Job {
    /// The seed of the shuffle, the same on every rank; a node's share does not depend on it
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    pub ranks: Ranks,
    /// node: each node keeps the same share of the data across epochs; or none
    #[arg(long, value_name = "BY", value_parser = |text: &str| one_of(text, PARTITION))]
    partition: Option<Partition>,
    /// The part of its share that a node swaps with the others each epoch [default: 10%]
    #[arg(long, value_name = "SHARE")]
    exchange: Option<f64>,
    /// The ranks on each node [default: from torchrun, MPI or Slurm, or else 1]
    #[arg(long, value_name = "N")]
    ranks_per_node: Option<u64>,
}

impl Job {
    /// Whether `warm` is asked for one node's share. A launcher's variables alone do not ask that.
    pub fn names_a_share(&self) -> bool {
        let placed = [self.ranks.rank, self.ranks.world_size, self.ranks_per_node]
            .iter()
            .any(Option::is_some);
        self.partition.map_or(placed, |partition| partition == Partition::Node)
    }

    pub fn apply(&self, builder: LoaderBuilder<Loader>) -> Outcome<LoaderBuilder<Loader>> {
        Ok(builder
            .seed(self.seed)
            .given(self.ranks.shard()?, |builder, (rank, world_size)| {
                builder.shard(rank, world_size)
            })
            .given(self.partition, LoaderBuilder::partition)
            .given(self.exchange, LoaderBuilder::exchange)
            .given(self.ranks_per_node, LoaderBuilder::ranks_per_node))
    }
}
