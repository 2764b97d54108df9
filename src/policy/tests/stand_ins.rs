//! Fair stand-ins: a seeded uniform draw among the fit, with the fresh before the used.

use std::collections::BTreeSet;

use super::{assert_uniform, check};
use crate::policy::{
    random::Random,
    schedule::stand_in::{Candidate, draw},
};

use proptest::{collection::vec, prelude::*};

fn random(seed: u64) -> Random {
    Random::new("a test's stand-in", &[seed])
}

/// Short lists and long ones, in which any kind may be rare or absent.
fn candidates() -> impl Strategy<Value = Vec<Candidate>> {
    let kind = prop_oneof![
        8 => Just(Candidate::Unfit),
        3 => Just(Candidate::Used),
        1 => Just(Candidate::Fresh)
    ];
    (vec(kind, 0..30), prop_oneof![Just(0), 0..3000_usize]).prop_map(|(mut kinds, unfit)| {
        kinds.splice(kinds.len() / 2..kinds.len() / 2, vec![Candidate::Unfit; unfit]);
        kinds
    })
}

#[test]
fn a_stand_in_is_fit_and_is_a_used_one_only_when_no_fresh_one_remains() {
    check(400, (candidates(), any::<u64>()), |(kinds, seed)| {
        let drawn = draw(kinds.len() as u64, &mut random(seed), |nth| kinds[nth as usize]);
        let best = [Candidate::Fresh, Candidate::Used].into_iter().find(|k| kinds.contains(k));
        assert_eq!(drawn.map(|nth| kinds[nth as usize]), best);
    });
}

#[test]
fn no_stand_in_is_used_twice_until_all_have_been_used() {
    let resident = prop::collection::btree_set(0..1500_u64, 1..20);
    check(60, (resident, any::<u64>()), |(resident, seed)| {
        let (mut used, mut random) = (BTreeSet::new(), random(seed));
        for _ in &resident {
            let drawn = draw(1500, &mut random, |nth| match nth {
                _ if used.contains(&nth) => Candidate::Used,
                _ if resident.contains(&nth) => Candidate::Fresh,
                _ => Candidate::Unfit,
            });
            used.insert(drawn.unwrap());
        }
        assert_eq!(used, resident);
    });
}

#[test]
fn stand_ins_are_uniform_however_the_resident_samples_lie() {
    // A run and some scattered ones: scanning on from a random start would favour the scattered.
    let resident =
        |count: u64| (0..12).chain([count / 3, count / 2, count - 1]).collect::<Vec<_>>();
    for (count, kind) in [(40, Candidate::Fresh), (40, Candidate::Used), (1100, Candidate::Fresh)] {
        let resident = resident(count);
        let mut counts = vec![0; resident.len()];
        for seed in 0..3000 {
            let judge = |nth| if resident.contains(&nth) { kind } else { Candidate::Unfit };
            let drawn = draw(count, &mut random(seed), judge).unwrap();
            counts[resident.binary_search(&drawn).unwrap()] += 1;
        }
        assert_uniform(&counts);
    }
}

#[test]
fn the_same_seed_draws_the_same_stand_in_and_others_draw_others() {
    let drawn = |seed| draw(1 << 40, &mut random(seed), |_| Candidate::Fresh);
    assert!((0..50).all(|seed| drawn(seed) == drawn(seed)));
    assert_eq!((0..50).filter_map(drawn).collect::<BTreeSet<_>>().len(), 50);
}

#[test]
fn a_draw_gives_up_on_a_huge_dataset_with_nothing_resident() {
    let mut looks = 0;
    let drawn = draw(1 << 40, &mut random(0), |_| {
        looks += 1;
        assert!(looks <= 1_000_000);
        Candidate::Unfit
    });
    assert_eq!(drawn, None);
}
