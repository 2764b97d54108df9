//! The block shuffle keeps promises 2 and 3, and keeps ranks to their own shards.

use std::{collections::BTreeSet, sync::Arc};

use super::{assert_uniform, check};
use crate::policy::order::{
    blocks::{BlockOrder, Mixing, ShardSizes},
    plan::Plan,
    rank::{Order, RankOrder},
    share::{Remainder, Share, Tail},
};

use proptest::prelude::*;

fn order(sizes: &[(u64, bool)], mixing: Mixing, seed: u64, share: Share) -> Vec<u64> {
    let shards = Arc::new(ShardSizes { sizes: sizes.to_vec(), items: None });
    let order = Order::Blocks(BlockOrder::new(shards, mixing, seed, 0));
    let plan = RankOrder {
        order,
        items: sizes.iter().map(|size| size.0).sum(),
        share,
        rest: Remainder::default(),
    };
    (0..plan.len()).map(|position| plan.item(position)).collect()
}

const ALONE: Share = Share { rank: 0, world_size: 1, tail: Tail::Pad };

#[test]
fn the_ranks_together_serve_each_sample_of_each_shard_once_plus_the_padding() {
    let sizes = prop::collection::vec((1..60u64, any::<bool>()), 1..12);
    let tails = prop_oneof![Just(Tail::Pad), Just(Tail::Keep), (1..5u64).prop_map(Tail::Drop)];
    check(
        200,
        (sizes, 1..50u64, 1..20u64, 1..9u64, tails, any::<u64>()),
        |(sizes, span, piece, world_size, tail, seed)| {
            let items: u64 = sizes.iter().map(|size| size.0).sum();
            let rank = |rank| {
                order(&sizes, Mixing { span, piece }, seed, Share { rank, world_size, tail })
            };
            let served: Vec<u64> = (0..world_size).flat_map(rank).collect();
            let distinct: BTreeSet<u64> = served.iter().copied().collect();
            let (count, expected) = match tail {
                Tail::Pad => (items.next_multiple_of(world_size), items),
                Tail::Keep => (items, items),
                Tail::Drop(batch) => [items - items % (world_size * batch); 2].into(),
            };
            assert_eq!((served.len() as u64, distinct.len() as u64), (count, expected));
            assert!(distinct.last().is_none_or(|&last| last < items));
        },
    );
}

#[test]
fn a_rank_and_a_span_keep_to_few_shards() {
    check(50, (1..9u64, 1..100u64, any::<u64>()), |(world_size, span, seed)| {
        let served = order(
            &[(40, true); 24],
            Mixing { span, piece: 8 },
            seed,
            Share { rank: world_size - 1, world_size, ..ALONE },
        );
        let shards = |items: &[u64]| {
            items.iter().map(|item| item / 40).collect::<BTreeSet<_>>().len() as u64
        };
        assert!(shards(&served) <= 24u64.div_ceil(world_size) + 2);
        assert!(served.chunks(span as usize).all(|items| shards(items) <= span / 40 + 3));
    });
}

#[test]
fn every_sample_is_equally_likely_to_come_first() {
    let mut counts = [0; 24];
    for seed in 0..2400 {
        counts[order(&[(8, true); 3], Mixing { span: 4, piece: 2 }, seed, ALONE)[0] as usize] += 1;
    }
    assert_uniform(&counts);
}

#[test]
fn the_block_shuffle_is_the_same_in_every_release() {
    let served = order(&[(5, false), (6, true), (3, true)], Mixing { span: 4, piece: 2 }, 7, ALONE);
    assert_eq!(served, [6, 9, 10, 5, 0, 1, 7, 8, 3, 2, 4, 11, 12, 13]);
    let of_rank = |rank| {
        order(
            &[(5, false), (6, true)],
            Mixing { span: 4, piece: 2 },
            7,
            Share { rank, world_size: 5, ..ALONE },
        )
    };
    assert_eq!([0, 2, 4].map(of_rank), [[5, 6, 9], [0, 2, 1], [9, 10, 6]]);
    let mixings = [(None, 110 << 10), (None, 10), (Some(64), 1 << 20)]
        .map(|(span, bytes)| Mixing::new(span, bytes));
    assert_eq!(
        mixings.map(|mixing| (mixing.span, mixing.piece)),
        [(893, 111), (32_768, 32_768), (64, 8)]
    );
}

#[test]
fn a_subset_is_served_in_the_order_of_the_places_that_its_items_have_in_the_shards() {
    let (sizes, mixing) = ([(5, false), (6, true)], Mixing { span: 4, piece: 2 });
    let shards = ShardSizes { sizes: sizes.to_vec(), items: Some((0..11).rev().collect()) };
    let subset = BlockOrder::new(Arc::new(shards), mixing, 7, 0);
    let whole = order(&sizes, mixing, 7, ALONE).into_iter();
    assert!(whole.eq((0..11).map(|position| 10 - subset.item(0, 11, 11, position))));
}
