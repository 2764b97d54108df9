//! One sample: from the disk, then the group, then the store.

mod accepted;
mod coalesce;
mod decode;
mod fetcher;
mod hits;
mod in_flight;
mod lead;
mod lead_reads;
mod local;
mod lookup;
mod memory_cache;
mod missing;
mod node_share;
mod origins;
mod pending;
mod precedence;
mod prefetcher;
pub(crate) mod ranges;
mod revalidate;
mod shard_reader;
mod task;
pub(crate) mod through_group;
mod waiting;

pub use self::hits::Hit;
pub(crate) use self::{
    fetcher::{Fetcher, UNSIZED_BYTES},
    lead::{LeadStatus, LeadThread},
    lead_reads::Sizing,
    local::LocalView,
    lookup::{CarriedReads, Found, Lookups},
    memory_cache::MemoryCache,
    node_share::NodeShare,
    origins::{LeadFetches, Origin},
    pending::{PendingRead, ReadEvent},
    precedence::Precedence,
    prefetcher::Prefetcher,
    shard_reader::ShardReader,
    task::Asker,
    waiting::Waiting,
};
