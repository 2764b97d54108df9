//! What is known of a shard before it is read.

use super::{ShardBytes, mds_hashes::ShardHash};

/// What a shard's name or a file beside it says of it.
#[derive(Clone, Copy)]
pub(crate) enum Hint<'a> {
    Nothing,
    /// From MDS's `index.json`.
    Hash(&'a ShardHash),
    /// It is named as TSV is.
    Tabs,
    /// Tokens whose neighbours have no header, so that it need not be looked at.
    Bare,
    /// Its `.idx`.
    Megatron(&'a dyn ShardBytes),
    /// Its `.metadata`.
    Datatrove(&'a dyn ShardBytes),
}
