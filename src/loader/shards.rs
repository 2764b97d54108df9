//! What a loader does differently when its samples lie in shards.

use bytesize::ByteSize;

use crate::{
    Dataset,
    message::spelling::option,
    policy::order::{blocks::ShardSizes, plan::Items},
    read::Fetcher,
};

pub(super) fn of(fetcher: &Fetcher, items: &Items) -> ShardSizes {
    let manifest = &fetcher.manifest;
    let in_place = items.subset.as_ref().map(|subset| {
        let mut items: Vec<u64> = (0..subset.len() as u64).collect();
        items.sort_by_key(|&item| subset[item as usize]);
        items
    });
    let items_below = |index: u64| match &in_place {
        Some(in_place) => in_place.partition_point(|&item| items.index(item) < index) as u64,
        None => index,
    };
    let mut before = 0;
    let size = |object: u64| {
        let end = items_below(manifest.first_sample(object + 1)).max(before);
        (
            end - std::mem::replace(&mut before, end),
            manifest.shard(object).is_some_and(|(_, map)| !map.has_blocks()),
        )
    };
    ShardSizes {
        sizes: (0..manifest.objects()).map(size).filter(|&(len, _)| len > 0).collect(),
        items: in_place,
    }
}

/// A random order over blocks that do not fit the cache fetches a whole block for each sample.
/// `nodes` divide the data between them.
pub(super) fn warn_of_refetching(data: &Dataset, nodes: u64) {
    let Some(shards) =
        data.fetcher().manifest.about().shards.as_ref().filter(|shards| shards.blocks)
    else {
        return;
    };
    let capacity = data.cache().capacity();
    if shards.bytes / nodes > capacity {
        tracing::warn!(
            "{} decodes to about {} for each node and the cache holds {}, so a full shuffle fetches the same blocks again and again; use {}, or a larger cache",
            data.name(),
            ByteSize(shards.bytes / nodes),
            ByteSize(capacity),
            option("shuffle").choice("blocks")
        );
    }
}
