//! Bounded space: what is evicted for what, and how large segments and tables are.

use proptest::{collection::vec, prelude::*, sample::select};

use super::check;
use crate::policy::eviction::{
    Demand::{self, Gone, Idle, InUse, Pinned, Unlisted},
    Disk, Holding,
    Purpose::{self, Late, Sample, Value, Window},
    Room, choose, is_wasted, make_way, segment_size, shrink, table_slots,
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Ten bytes each, numbered from 0, and the last is the oldest.
fn holdings(kinds: &[(Demand, Option<Purpose>)]) -> Vec<Holding<u64>> {
    let holding =
        |(id, &(demand, purpose))| Holding { id, bytes: 10, purpose, demand, born: 99 - id };
    (0..).zip(kinds).map(holding).collect()
}

/// All that would go for `purpose`, first to last.
fn order(holdings: &[Holding<u64>], purpose: Purpose, capacity: u64) -> Vec<u64> {
    let mut needs = (0..=holdings.len() as u64).rev();
    needs.find_map(|count| choose(holdings, count * 10, purpose, capacity)).unwrap()
}

#[test]
fn eviction_frees_enough_and_no_more_and_never_what_is_pinned() {
    let purpose = || select(&[Sample, Late, Window, Value][..]);
    let demand = select(&[Gone, Idle(1), Idle(2), Unlisted, InUse, Pinned][..]);
    let kinds = vec((demand, prop::option::of(purpose())), 0..12);
    check(300, (kinds, 0..100_u64, purpose(), 0..400_u64), |(kinds, needed, purpose, capacity)| {
        let holdings = holdings(&kinds);
        let spare = kinds.iter().filter(|kind| !matches!(kind.0, InUse | Pinned)).count() as u64;
        match choose(&holdings, needed, purpose, capacity) {
            Some(victims) => {
                assert_eq!(victims.len() as u64, needed.div_ceil(10));
                assert!(victims.iter().all(|&id| kinds[id as usize].0 != Pinned));
            }
            None => assert!(spare * 10 < needed),
        }
        assert_eq!(shrink(&holdings, needed).len(), kinds.len().min(needed.div_ceil(10) as usize));
    });
}

#[test]
fn what_is_least_wanted_goes_first_and_a_dataset_in_use_keeps_its_samples() {
    let all = holdings(&[
        (Gone, Some(Late)),
        (Idle(1), Some(Window)),
        (Idle(1), Some(Sample)),
        (Idle(1), Some(Sample)),
        (Idle(1), Some(Late)),
        (Idle(1), None),
        (Idle(2), Some(Window)),
        (Unlisted, Some(Window)),
        (InUse, Some(Window)),
        (InUse, Some(Sample)),
        (InUse, Some(Late)),
        (InUse, Some(Value)),
        (InUse, None),
        (Pinned, Some(Window)),
    ]);
    let unused = [0, 1, 3, 2, 4, 5, 6, 7];
    for (purpose, in_use) in
        [(Sample, &[][..]), (Window, &[8, 9]), (Late, &[8, 9, 10]), (Value, &[8, 9, 11])]
    {
        assert_eq!(order(&all, purpose, MIB), [&unused, in_use].concat(), "{purpose:?}");
    }
    assert_eq!(shrink(&all, 140), [&unused[..], &[13, 8, 11, 9, 10, 12]].concat());
}

#[test]
fn late_samples_values_and_the_window_take_only_their_part_from_samples() {
    for (purpose, least_capacity) in [(Late, 240), (Value, 240), (Window, 60)] {
        let held = (Pinned, Some(purpose));
        let all = holdings(&[(InUse, Some(Sample)), held, held]);
        assert_eq!(choose(&all, 10, purpose, least_capacity), Some(vec![0]));
        assert_eq!(choose(&all, 10, purpose, least_capacity - 1), None);
    }
}

#[test]
fn a_bundle_evicts_all_but_what_is_pinned_and_nothing_unless_that_is_enough() {
    let all = holdings(&[(InUse, Some(Sample)), (Gone, Some(Sample)), (Pinned, Some(Sample))]);
    let ahead = holdings(&[(Pinned, Some(Window)), (InUse, Some(Sample))]);
    assert_eq!(make_way(&ahead, 20, 0), (Room::Granted, vec![1, 0]));
    assert_eq!(make_way(&all, 20, 0), (Room::Granted, vec![1, 0]));
    assert_eq!(make_way(&all, 25, 5), (Room::Later, vec![]));
    assert_eq!(make_way(&all, 26, 5), (Room::Never, vec![]));
}

#[test]
fn a_segment_is_wasted_once_over_an_eighth_of_it_is_other_nodes() {
    assert_eq!([0, 10, 11, 80].map(|foreign| is_wasted(foreign, 80)), [false, false, true, true]);
}

#[test]
fn segments_double_up_to_a_small_part_of_the_cache() {
    for (previous, capacity, purpose, size) in [
        (0, 100 << 30, Sample, MIB),
        (3 * MIB, 100 << 30, Sample, 6 * MIB),
        (u64::MAX, 100 << 30, Sample, 400 * MIB),
        (u64::MAX, u64::MAX, Sample, 1 << 30),
        (u64::MAX, 64 * MIB, Sample, 512 * KIB),
        (u64::MAX, 4 * MIB, Sample, 128 * KIB),
        (u64::MAX, 64 * MIB, Window, 2 * MIB),
        (u64::MAX, 1 << 30, Window, 16 * MIB),
    ] {
        assert_eq!(segment_size(previous, capacity, purpose), size);
    }
}

#[test]
fn a_table_has_a_slot_for_each_sample_unless_the_cache_is_far_too_small() {
    assert_eq!(table_slots(1000, 0, 16, MIB), 1000);
    assert_eq!(table_slots(u64::MAX, 0, 16, MIB) * 16, MIB / 8);
    assert_eq!(table_slots(u64::MAX, 16 * KIB, 16, MIB), 64 * 64);
    assert_eq!(table_slots(1000, 0, 16, 0), 1);
}

#[test]
fn a_cache_with_no_size_stays_clear_of_a_kubelets_thresholds() {
    for total in [20 << 30, 100 << 30, 30 << 40] {
        let percent = total / 100;
        for (others, held) in (0..=100).flat_map(|others| [(others, 0), (others, 100 - others)]) {
            let disk = Disk { available: (100 - others - held) * percent, total };
            let capacity = disk.default_capacity(held * percent);
            let used = (others * percent + capacity + percent / 2) / percent;
            assert_eq!(used, others.max(80), "{others}% of {total}");
            assert_eq!(capacity == 0, others == 100);
            assert_eq!(disk.is_crowded(), others + held > 83);
        }
    }
}
