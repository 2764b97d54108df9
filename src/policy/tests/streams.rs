//! Promise 18: a stream is a function, which keeps its shares and repeats nothing early.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use proptest::prelude::*;

use super::{assert_uniform, check};
use crate::policy::order::{
    blend::{MOST_OFF, whole_weights},
    blocks::{Mixing, ShardSizes},
    lanes::Lanes,
    plan::Plan,
    rank::{Order, RankOrder},
    share::{Remainder, Share, Tail},
    shuffle::Permutation,
    stages::Weights,
    stream::{ENDLESS, PassOrder, Stream, StreamOrder, StreamSource},
};

const SHARD: u64 = 100;
const FAR: u64 = 1_000_000_000_000;

#[derive(Debug, Clone)]
struct Mixture {
    lens: Vec<u64>,
    stages: Vec<(u64, Vec<f64>)>,
    order: PassOrder,
    seed: u64,
}

impl Mixture {
    fn new(lens: &[u64], weights: &[f64], order: PassOrder) -> Self {
        Self { lens: lens.to_vec(), stages: vec![(0, weights.to_vec())], order, seed: 7 }
    }

    fn order(&self) -> StreamOrder {
        StreamOrder::new(Arc::new(self.stream().unwrap()), 0)
    }

    fn stream(&self) -> Option<Stream> {
        let source = |(rank, &len): (usize, &u64)| {
            let sizes = (0..len.div_ceil(SHARD)).map(|nth| (SHARD.min(len - nth * SHARD), true));
            let shards = || Arc::new(ShardSizes { sizes: sizes.collect(), items: None });
            let shards = matches!(self.order, PassOrder::Blocks(_)).then(shards);
            StreamSource { len, rank, shards: shards.map(|it| (it, Mixing { span: 1, piece: 25 })) }
        };
        let weights =
            |(from, each): &(u64, Vec<f64>)| Weights { from: *from, each: whole_weights(each) };
        let stages: Vec<_> = self.stages.iter().map(weights).collect();
        let sources = self.lens.iter().enumerate().map(source).collect();
        Stream::new(sources, (&stages, true), self.order, self.seed)
    }

    fn rank(&self, start: u64, rank: u64, world_size: u64) -> RankOrder {
        let (share, order) =
            (Share { rank, world_size, tail: Tail::Pad }, Order::Stream(self.order()));
        RankOrder {
            order,
            items: ENDLESS,
            share,
            rest: Remainder { from: start, ..Remainder::default() },
        }
    }

    /// Each position's source, and its sample in that.
    fn at(&self, positions: Range<u64>) -> Vec<(usize, u64)> {
        let order = self.order();
        let locate = |mut item: u64| {
            let is_beyond = |&&len: &&u64| item.checked_sub(len).map(|rest| item = rest).is_some();
            (self.lens.iter().take_while(is_beyond).count(), item)
        };
        positions.map(|position| locate(order.at(position))).collect()
    }

    /// How often a source should come in these positions.
    fn due(&self, source: usize, positions: Range<u64>) -> f64 {
        let ends = self.stages.iter().skip(1).map(|stage| stage.0).chain([u64::MAX]);
        let in_stage = |((from, weights), end): (&(u64, Vec<f64>), u64)| {
            let count = end.min(positions.end).saturating_sub(positions.start.max(*from));
            count as f64 * weights[source] / weights.iter().sum::<f64>()
        };
        self.stages.iter().zip(ends).map(in_stage).sum()
    }
}

fn blocks(count: u64, span: u64) -> PassOrder {
    PassOrder::Blocks(Lanes { count, span })
}

fn weights(sources: usize) -> impl Strategy<Value = Vec<f64>> {
    let weight = prop_oneof![(0..5u8).prop_map(f64::from), 0.0..1.0, 0.0..0.01];
    prop::collection::vec(weight, sources)
        .prop_filter("all zero", |all| all.iter().sum::<f64>() > 0.0)
}

fn mixtures(
    order: impl Strategy<Value = PassOrder>,
    most_stages: usize,
) -> impl Strategy<Value = Mixture> {
    let lens = prop::collection::vec(prop_oneof![1..40u64, 200..2500u64], 1..7);
    let staged = lens.prop_flat_map(move |lens| {
        (prop::collection::vec((1..3000u64, weights(lens.len())), 1..=most_stages), Just(lens))
    });
    (staged, order, any::<u64>()).prop_map(|((mut stages, lens), order, seed)| {
        let mut end = 0;
        stages.iter_mut().for_each(|(from, _)| (*from, end) = (end, end + *from));
        Mixture { lens, stages, order, seed }
    })
}

fn any_order() -> impl Strategy<Value = PassOrder> {
    let laned = (1..9u64, 1..70u64).prop_map(|(count, span)| blocks(count, span));
    prop_oneof![1 => Just(PassOrder::Sequential), 2 => Just(PassOrder::Full), 4 => laned]
}

fn count(drawn: &[(usize, u64)], source: usize) -> f64 {
    drawn.iter().filter(|it| it.0 == source).count() as f64
}

#[test]
fn a_streams_steps_are_the_same_on_every_world_size_and_from_every_start() {
    let starts = prop_oneof![0..5000u64, FAR..2 * FAR];
    check(60, (mixtures(any_order(), 4), starts), |(mixture, start)| {
        let order = mixture.order();
        let whole: Vec<u64> = (start..start + 240).map(|position| order.at(position)).collect();
        for (world_size, skipped) in [(1, 0), (2, 24), (3, 1), (8, 96), (12, 120)] {
            let ranks: Vec<_> =
                (0..world_size).map(|it| mixture.rank(start + skipped, it, world_size)).collect();
            let dealt =
                (0..120).map(|nth| ranks[(nth % world_size) as usize].item(nth / world_size));
            assert_eq!(Vec::from_iter(dealt), whole[skipped as usize..][..120]);
        }
    });
}

#[test]
fn in_any_run_of_positions_each_source_is_within_a_few_samples_of_its_share() {
    let starts = prop_oneof![Just(0), 0..5000u64, FAR..2 * FAR];
    check(150, (mixtures(Just(PassOrder::Full), 1), starts), |(mixture, start)| {
        let drawn = mixture.at(start..start + 1500);
        for source in 0..mixture.lens.len() {
            let off = drawn.iter().zip(1..).scan(0.0, |count, (it, nth)| {
                *count += f64::from(it.0 == source);
                Some(*count - mixture.due(source, start..start + nth))
            });
            let (least, most) =
                off.fold((0.0, 0.0), |(a, b): (f64, f64), it| (a.min(it), b.max(it)));
            assert!(most - least < MOST_OFF as f64, "source {source}: {least} to {most}");
        }
    });
}

#[test]
fn each_step_keeps_the_shares_across_stages_and_lanes() {
    let laned = prop::sample::select(vec![1, 6, 16, 64]).prop_map(|count| blocks(count, 16));
    check(60, (mixtures(laned, 3), 1..9u64), |(mixture, rows)| {
        let (drawn, size) = (mixture.at(0..4096), 64 * rows);
        for (step, first) in drawn.chunks_exact(size as usize).zip((0..).step_by(size as usize)) {
            for source in 0..mixture.lens.len() {
                let off = count(step, source) - mixture.due(source, first..first + size);
                assert!(off.abs() < 12.0, "source {source} is {off} off from {first} on");
            }
        }
    });
}

#[test]
fn each_rank_keeps_the_shares_at_every_world_size() {
    let even: [&[f64]; 5] = [&[1., 1.], &[3., 1.], &[0.7, 0.3], &[1., 1., 1.], &[4., 2., 1., 1.]];
    let mixed =
        prop_oneof![prop::sample::select(even.to_vec()).prop_map(<[f64]>::to_vec), weights(5)];
    let orders = prop_oneof![Just(PassOrder::Full), Just(blocks(8, 16))];
    let sizes = prop_oneof![2..13u64, (4..12u32).prop_map(|bits| 1 << bits), Just(10), Just(1000)];
    check(
        120,
        (mixed, orders, sizes, any::<[u64; 2]>()),
        |(weights, order, size, [seed, rank])| {
            let mixture =
                Mixture { seed, ..Mixture::new(&vec![2000; weights.len()], &weights, order) };
            let plan = mixture.rank(0, rank % size, size);
            let drawn: Vec<_> =
                (0..2000).map(|nth| ((plan.item(nth) / 2000) as usize, 0)).collect();
            for source in 0..weights.len() {
                let due = mixture.due(source, 0..2000);
                let off = count(&drawn, source) - due;
                assert!(off.abs() < 4.5 * due.sqrt() + 2.0, "source {source} is {off} off {due}");
            }
        },
    );
}

#[test]
fn over_the_seeds_every_position_has_each_source_by_its_weight() {
    let mut counts = [0; 7];
    for seed in 0..2000 {
        let mixture = Mixture { seed, ..Mixture::new(&[5, 5], &[5.0, 2.0], PassOrder::Sequential) };
        for (count, (source, _)) in counts.iter_mut().zip(mixture.at(7..14)) {
            *count += source as u64;
        }
    }
    assert_uniform(&counts);
}

#[track_caller]
fn assert_nothing_repeats_early(mixture: &Mixture, positions: u64) {
    let drawn = mixture.at(0..positions);
    for (source, &len) in mixture.lens.iter().enumerate() {
        let own: Vec<u64> = drawn.iter().filter(|it| it.0 == source).map(|it| it.1).collect();
        for pass in own.chunks(len as usize) {
            let distinct: BTreeSet<_> = pass.iter().filter(|&&sample| sample < len).collect();
            assert_eq!(distinct.len(), pass.len(), "source {source}");
        }
    }
}

#[test]
fn nothing_repeats_before_all_of_its_source_was_seen() {
    check(80, mixtures(any_order(), 5), |mixture| assert_nothing_repeats_early(&mixture, 9000));
}

#[test]
fn nothing_repeats_early_with_as_many_stages_as_the_lanes_can_keep_together_through() {
    let stage = |nth: u64| (nth * 13, vec![1.0 + (nth % 3) as f64, 2.0]);
    let mixture = |stages: u64| Mixture {
        stages: (0..stages).map(stage).collect(),
        ..Mixture::new(&[1100, 1300], &[], blocks(8, 16))
    };
    let too_many = (1..).map(|hundreds| hundreds * 100).find(|&it| mixture(it).stream().is_none());
    assert!(too_many > Some(100));
    assert_nothing_repeats_early(&mixture(too_many.unwrap() - 100), 30_000);
}

#[test]
fn a_later_stage_changes_nothing_before_it() {
    check(80, (mixtures(any_order(), 3), 1..3000u64), |(mixture, later)| {
        let (mut longer, from) = (mixture.clone(), mixture.stages.last().unwrap().0 + later);
        longer.lens.push(77);
        longer.stages.iter_mut().for_each(|(_, weights)| weights.push(0.0));
        longer.stages.push((from, vec![1.0; longer.lens.len()]));
        assert_eq!(mixture.at(0..from), longer.at(0..from));
    });
}

#[test]
fn a_source_goes_through_a_datasets_epochs_and_one_of_the_same_length_through_others() {
    let drawn = Mixture::new(&[1500, 1500], &[1.0, 1.0], PassOrder::Full).at(0..6000);
    let own = |source| drawn.iter().filter(move |it| it.0 == source).map(|it| it.1);
    let epochs = (0..3000).map(|nth| Permutation::of_epoch(1500, 7, nth / 1500).at(nth % 1500));
    assert!(own(0).eq(epochs));
    assert!(own(0).zip(own(1)).filter(|(first, second)| first == second).count() < 20);
}

#[test]
fn weights_count_by_their_ratios_alone() {
    let scaled = [[0.7, 0.3], [7.0, 3.0], [70.0, 30.0], [7e300, 3e300], [7e-300, 3e-300]];
    assert!(scaled.iter().all(|weights| whole_weights(weights) == whole_weights(&scaled[0])));
    assert_eq!(whole_weights(&[f64::MAX, 0.0, f64::MIN_POSITIVE])[1..], [0, 1]);
}

#[test]
fn each_lane_reads_a_few_shards_at_once_and_the_lanes_turn_at_different_steps() {
    let drawn = Mixture::new(&[40_000], &[1.0], blocks(4, 40)).at(0..4000);
    let lanes = Lanes { count: 4, span: 40 };
    let spans: BTreeSet<_> = (200..3800).map(|at| lanes.span_around(at).start).collect();
    for &first in &spans {
        let rows: Vec<u64> = (0..40).map(|nth| drawn[(first + 4 * nth) as usize].1).collect();
        let (sorted, shards) = (BTreeSet::from_iter(&rows), rows.iter().map(|row| row / SHARD));
        let runs = sorted.iter().filter(|row| !sorted.contains(&(**row + 1))).count();
        assert!((4..=8).contains(&runs) && BTreeSet::from_iter(shards).len() >= 4, "{rows:?}");
        assert!(rows.windows(5).filter(|rows| rows[4] == rows[0] + 1).count() < 10, "{rows:?}");
    }
    assert_eq!(BTreeSet::from_iter(spans.iter().map(|first| first / 4)).len(), spans.len());
}

#[test]
fn a_ranks_companions_are_its_positions_in_one_span_of_one_lane() {
    check(100, (1..13u64, 1..20u64, 1..17u64, 0..500u64), |(count, span, size, start)| {
        let (lanes, rank) = (Lanes { count, span }, start % size);
        let mut plan =
            Mixture::new(&[50], &[1.0], PassOrder::Blocks(lanes)).rank(start, rank, size);
        plan.items = start + 700;
        let span_of = |nth: u64| lanes.span_around(start + nth * size + rank);
        for nth in (0..plan.len()).step_by(7) {
            let alike = (0..plan.len()).filter(|&other| span_of(other) == span_of(nth));
            assert!(plan.companions(nth).positions().eq(alike));
        }
    });
}

#[test]
fn a_stream_is_the_same_in_every_release() {
    let mixture = |order| Mixture {
        stages: vec![(0, vec![0.7, 0.25, 0.05, 0.0]), (5000, vec![1.0, 0.0, 2.0, 1.0])],
        ..Mixture::new(&[100_000, 3000, 12, 3000], &[], order)
    };
    let digest = |order| {
        let drawn = [0..9000, FAR..FAR + 9000].map(|positions| mixture(order).at(positions));
        blake3::hash(format!("{drawn:?}").as_bytes()).to_hex()[..16].to_owned()
    };
    assert_eq!(mixture(PassOrder::Full).at(0..4), [(0, 61386), (1, 2424), (0, 952), (0, 39292)]);
    assert_eq!(
        [PassOrder::Sequential, PassOrder::Full, blocks(8, 50)].map(digest),
        ["767558a2f54d75fc", "a25ae38accb046d9", "65edb8f57b5929ce"]
    );
    let defaults = [(64, 8194), (64, 100), (1, 8194), (4096, 8194), (64, 3 << 20)];
    assert_eq!(
        defaults.map(|(count, bytes)| Lanes::new(count, None, bytes).span),
        [511, 2048, 12_285, 127, 1]
    );
    assert_eq!(Mixing::of_lanes(8194).piece, 511);
}
