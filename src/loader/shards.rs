//! What a loader does differently when its samples lie in shards.

use bytesize::ByteSize;

use super::sources::{Source, Sources};
use crate::{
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
pub(super) fn warn_of_refetching(sources: &Sources, nodes: u64, has_lanes: bool) {
    let in_blocks = |source: &&Source| source.data.fetcher().manifest.has_blocks();
    let mut in_blocks = sources.all.iter().filter(in_blocks).map(|source| &source.data).peekable();
    let Some(capacity) = in_blocks.peek().map(|data| data.cache().capacity()) else { return };
    let bytes = in_blocks.filter_map(|data| data.total_size()).fold(0, u64::saturating_add) / nodes;
    if bytes <= capacity {
        return;
    }
    let (order, remedy) = match has_lanes {
        true => {
            ("lanes fetch", format!("fewer {} and a longer {}", option("lanes"), option("span")))
        }
        false => ("a full shuffle fetches", option("shuffle").choice("blocks")),
    };
    tracing::warn!(
        "{} decodes to about {} for each node and the cache holds {}, so {order} the same blocks again and again; use {remedy}, or a larger cache",
        sources.title(),
        ByteSize(bytes),
        ByteSize(capacity),
    );
}
