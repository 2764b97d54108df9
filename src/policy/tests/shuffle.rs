//! Same shuffle: one permutation from the length, the seed and the epoch, strided by rank.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    assert_uniform, check,
    rank::{Conditions, Epoch, Fate, any_fate, any_window, conditions, positions, timely},
};
use crate::policy::{
    order::{
        plan::Plan,
        rank::{Order, RankOrder},
        share::{Remainder, Share, Tail},
        shuffle::Permutation,
    },
    schedule::OnLate,
};

use proptest::prelude::*;

fn start_of(len: u64, seed: u64, epoch: u64, count: u64) -> Vec<u64> {
    let permutation = Permutation::of_epoch(len, seed, epoch);
    (0..count).map(|place| permutation.at(place)).collect()
}

#[test]
fn the_shuffle_is_a_permutation() {
    // Around the end of the table, and around the lengths at which the network grows.
    let len = prop_oneof![0..3000_u64, 1020..1030_u64, 2044..2052_u64, 4092..4100_u64];
    check(120, (len, any::<u64>(), any::<u64>()), |(len, seed, epoch)| {
        let mut order = start_of(len, seed, epoch, len);
        order.sort_unstable();
        assert!(order.into_iter().eq(0..len));
    });
}

#[test]
fn a_shuffle_too_long_to_list_stays_in_range_and_repeats_nothing() {
    let len = (11..=64_u32, any::<u64>()).prop_map(|(bits, n)| (n | 1 << 63) >> (64 - bits));
    check(200, (len, any::<u64>()), |(len, seed)| {
        let permutation = Permutation::of_epoch(len, seed, 0);
        let places = (0..100).chain(len - 100..len);
        let items: BTreeSet<u64> = places.map(|place| permutation.at(place)).collect();
        assert!(items.len() == 200 && items.iter().all(|&item| item < len));
    });
}

/// Saved states and ledgers rest on these values. If this fails, undo the change.
#[test]
fn the_shuffle_is_the_same_in_every_release() {
    assert_eq!(start_of(10, 7, 0, 10), [5, 0, 9, 7, 4, 6, 3, 2, 8, 1]);
    assert_eq!(start_of(1024, 7, 1, 6), [423, 821, 328, 989, 31, 654]);
    assert_eq!(start_of(1025, 7, 1, 6), [463, 35, 300, 602, 818, 517]);
    assert_eq!(start_of(1_281_167, 7, 89, 6), [553290, 1119902, 570039, 98558, 451011, 104065]);
    assert_eq!(start_of(1 << 40, u64::MAX, 2, 3), [698585624623, 392323681301, 744073249359]);
}

#[test]
fn each_seed_and_each_epoch_has_an_order_of_its_own() {
    for len in [100, 100_000] {
        let pairs = (0..20).flat_map(|seed| (0..20).map(move |epoch| (seed, epoch)));
        let orders: BTreeSet<_> =
            pairs.map(|(seed, epoch)| start_of(len, seed, epoch, 8)).collect();
        assert_eq!(orders.len(), 400);
    }
}

#[test]
fn every_order_of_a_short_dataset_is_equally_likely() {
    for (len, orders) in [(2, 2), (3, 6), (4, 24), (5, 120)] {
        let mut counts = BTreeMap::new();
        for epoch in 0..6000 {
            *counts.entry(start_of(len, 7, epoch, len)).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), orders);
        assert_uniform(&counts.into_values().collect::<Vec<_>>());
    }
}

#[test]
fn a_place_of_a_long_shuffle_is_uniform_and_says_nothing_of_the_next() {
    // The shortest length without a table, where the network has the fewest bits to mix.
    let len = 1025;
    let (mut firsts, mut gaps) = (vec![0; len as usize], vec![0; len as usize]);
    for seed in 0..20_000 {
        let start = start_of(len, seed, 0, 2);
        firsts[start[0] as usize] += 1;
        gaps[((start[1] + len - start[0]) % len) as usize] += 1;
    }
    assert_uniform(&firsts);
    assert_uniform(&gaps[1..]);
}

#[test]
fn ranks_take_turns_at_one_order_whatever_their_number() {
    check(100, (1..1500_u64, 1..70_u64, any::<u64>()), |(items, world_size, seed)| {
        let whole = start_of(items, seed, 3, items);
        let order = Order::Shuffled(Permutation::of_epoch(items, seed, 3));
        for rank in 0..world_size {
            let share = Share { rank, world_size, tail: Tail::Pad };
            let plan = RankOrder { order: order.clone(), items, share, rest: Remainder::default() };
            let stride = whole.iter().cycle().skip(rank as usize).step_by(world_size as usize);
            let expected = stride.take(items.div_ceil(world_size) as usize).copied();
            assert!((0..plan.len()).map(|position| plan.item(position)).eq(expected));
        }
    });
}

#[test]
fn the_exact_order_is_served_while_nothing_is_late_whatever_is_cached() {
    check(300, (0..120_u64, any_window(), conditions(timely())), |(len, window, conditions)| {
        let served = Epoch { len, window, allowance: len }.serve_all(&conditions);
        assert!(positions(&served).into_iter().eq(0..len));
        assert!(served.iter().all(|served| served.turn.stand_in.is_none()));
    });
}

#[test]
fn waiting_keeps_the_exact_order_however_late_reads_are() {
    check(300, (0..120_u64, any_window(), conditions(any_fate())), |(len, window, conditions)| {
        let conditions = Conditions { on_late: OnLate::Wait, ..conditions };
        let served = Epoch { len, window, allowance: len }.serve_all(&conditions);
        let hangs = conditions.fates.iter().position(|fate| matches!(fate, Fate::Hang));
        let end =
            hangs.filter(|_| !conditions.is_sampler).map_or(len, |first| len.min(first as u64));
        assert!(positions(&served).into_iter().eq(0..end));
        assert!(served.iter().all(|served| served.turn.stand_in.is_none()));
    });
}

#[test]
fn a_shuffle_can_be_undone() {
    let len = prop_oneof![1..1100_u64, 1..u64::MAX];
    check(100, (len, any::<u64>(), any::<u64>()), |(len, seed, place)| {
        let permutation = Permutation::of_epoch(len, seed, 0);
        assert_eq!(permutation.place_of(permutation.at(place % len)), place % len);
    });
}

#[test]
fn a_sample_is_equally_likely_anywhere_in_a_long_shuffle_whatever_its_place_the_epoch_before() {
    // A tenth of the order for each of two epochs, at lengths just past and just short of a network's.
    for len in [4100, 16_380, 1_281_160] {
        let mut counts = [0; 100];
        for epoch in 0..20 {
            let [before, after] = [epoch, epoch + 1].map(|e| Permutation::of_epoch(len, 7, e));
            for item in (0..200).map(|nth| (nth * 17 + epoch) % len) {
                let [from, to] = [&before, &after].map(|order| order.place_of(item) * 10 / len);
                counts[(from * 10 + to) as usize] += 1;
            }
        }
        assert_uniform(&counts);
    }
}
