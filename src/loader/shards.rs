//! What a loader does differently when its samples lie in shards.

use bytesize::ByteSize;

use super::sources::Sources;
use crate::{
    message::spelling::option,
    policy::order::{blocks::ShardSizes, plan::SampleId},
};

/// A source's items by the shards that their first samples lie in.
pub(super) fn of(sources: &Sources, source: usize) -> ShardSizes {
    let first = |item: u64| sources.items.first(sources.items.range(source).start + item);
    let in_place = (!sources.is_whole(source)).then(|| {
        let mut items: Vec<u64> = (0..sources.len(source)).collect();
        items.sort_by_cached_key(|&item| first(item));
        items
    });
    let (mut sizes, mut before) = (Vec::new(), 0);
    for source in sources.all[source].datasets.clone() {
        let manifest = &sources.fetchers[source].manifest;
        for object in 0..manifest.objects() {
            let index = manifest.first_sample(object + 1);
            let is_below = |&item: &u64| first(item) < SampleId { source, index };
            let end = in_place.as_ref().map_or(index, |it| it.partition_point(is_below) as u64);
            if end > before {
                let is_in_ranges = manifest.shard(object).is_some_and(|(_, map)| !map.has_blocks());
                sizes.push((end - std::mem::replace(&mut before, end), is_in_ranges));
            }
        }
    }
    ShardSizes { sizes, items: in_place }
}

/// A random order over blocks that do not fit the cache fetches a whole block for each sample.
/// `nodes` divide the data between them.
pub(super) fn warn_of_refetching(sources: &Sources, nodes: u64, has_lanes: bool) {
    let in_blocks = sources.datasets.iter().filter(|data| data.fetcher().manifest.has_blocks());
    let mut in_blocks = in_blocks.peekable();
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
