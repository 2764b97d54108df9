//! Which source each position of a stream draws from, by arithmetic on whole weights.
//!
//! The sources are the leaves of a Huffman tree, and each node deals its positions to its two
//! children by ordered pivotal sampling (Deville, 1998). That keeps a child within one position of
//! its share in every prefix, and so a leaf within [`MOST_OFF`]. It also gives every single position
//! the exact chance of each child and has no period, so no stride lines up with it.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::policy::random::{Random, mix};

/// A source is less than this far from its share of any prefix: the weights on the way up a Huffman
/// tree grow at least as Fibonacci's numbers do, and the errors shrink with them.
pub(crate) const MOST_OFF: u64 = 5;
/// The largest weight becomes this. Coarse enough that 0.7 to 0.3 and 7 to 3 come out the same.
const SCALE: f64 = 1e13;
/// The fractions of the roots of primes. Lanes shift their draws by multiples of these, which spreads
/// them evenly, so that the lanes of one step together keep close to the shares.
const SHIFTS: [u64; 16] = {
    let mut shifts = [2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53];
    let mut nth = 0;
    while nth < shifts.len() {
        shifts[nth] = (((shifts[nth] as u128) << 112).isqrt() << 8) as u64;
        nth += 1;
    }
    shifts
};

/// Weights that are finite, not negative and not all zero, as whole numbers. None becomes zero.
pub(crate) fn whole_weights(weights: &[f64]) -> Vec<u64> {
    let most = weights.iter().copied().fold(0.0, f64::max);
    let whole = |&weight: &f64| ((weight / most * SCALE).round() as u64).max((weight > 0.0).into());
    weights.iter().map(whole).collect()
}

#[derive(Debug)]
struct Split {
    /// The weight of the lighter child, and of both.
    light: u64,
    total: u64,
    key: u64,
    /// The lighter one first. Sources are numbered below the splits.
    children: [u32; 2],
    depth: u8,
}

impl Split {
    /// How many of the first `count` positions go to the lighter child.
    ///
    /// Position `n` is the interval from `n × light` to the next on a line that is cut into strata
    /// of `total`. Each stratum has one point, which picks the position that it lies in.
    fn light_among(&self, count: u64, lane: u64) -> u64 {
        let reach = u128::from(count) * u128::from(self.light);
        let stratum = (reach / u128::from(self.total)) as u64;
        let within = (reach as u64).wrapping_sub(stratum.wrapping_mul(self.total));
        stratum + u64::from(within > 0 && self.point(stratum, within % self.light, lane) < within)
    }

    /// `head` is how much of the position that straddles the stratum's start lies in it.
    fn point(&self, stratum: u64, head: u64, lane: u64) -> u64 {
        if self.picks_straddler(stratum, head, lane) { 0 } else { self.rest(stratum, head, lane) }
    }

    /// That takes a draw, and that the stratum before has not picked it. The look back is short,
    /// as each step is less likely than one in two.
    fn picks_straddler(&self, stratum: u64, head: u64, lane: u64) -> bool {
        if head == 0 {
            return false;
        }
        let free = self.total - (self.light - head);
        self.draw(stratum, 0, lane, free) < head && {
            let before = (head + self.total % self.light) % self.light;
            self.rest(stratum - 1, before, lane) < free
                || self.picks_straddler(stratum - 1, before, lane)
        }
    }

    fn rest(&self, stratum: u64, head: u64, lane: u64) -> u64 {
        head + self.draw(stratum, 1, lane, self.total - head)
    }

    fn draw(&self, stratum: u64, nth: u64, lane: u64, bound: u64) -> u64 {
        let shift = SHIFTS[(usize::from(self.depth) * 2 + nth as usize) % SHIFTS.len()];
        let bits = mix(mix(stratum * 2 + nth) ^ self.key).wrapping_add(lane.wrapping_mul(shift));
        ((u128::from(bits) * u128::from(bound)) >> 64) as u64
    }
}

/// One set of weights. Each lane has a pattern of its own.
#[derive(Debug)]
pub(crate) struct Blend {
    sources: usize,
    /// Children before their parents.
    splits: Vec<Split>,
    root: usize,
    /// Each node's split, or 0 for the root and for a source without weight.
    parents: Vec<u32>,
}

impl Blend {
    /// Some weight must be positive. Among equal weights, the lower `ranks` go first, so the pattern
    /// depends neither on how the sources are numbered nor on those without weight.
    pub fn new(weights: &[u64], ranks: &[usize], random: &mut Random) -> Self {
        let sources = weights.len();
        let leaves = (0..sources).filter(|&source| weights[source] > 0);
        let mut heap: BinaryHeap<_> =
            leaves.map(|source| Reverse((weights[source], ranks[source], source))).collect();
        let (mut splits, mut parents, mut root) = (Vec::new(), vec![0; sources], 0);
        while let Some(Reverse((light, _, first))) = heap.pop() {
            root = first;
            let Some(Reverse((heavy, _, second))) = heap.pop() else { break };
            let (node, total, children) = (parents.len(), light + heavy, [first, second]);
            children.iter().for_each(|&child| parents[child] = node as u32);
            parents.push(0);
            let children = children.map(|child| child as u32);
            splits.push(Split { light, total, key: random.bits(), children, depth: 0 });
            heap.push(Reverse((total, node, node)));
        }
        for nth in (0..splits.len().saturating_sub(1)).rev() {
            splits[nth].depth = splits[parents[sources + nth] as usize - sources].depth + 1;
        }
        Self { sources, splits, root, parents }
    }

    /// The source at a lane's `position`, and how often that has come before.
    pub fn at(&self, lane: u64, mut position: u64) -> (usize, u64) {
        let mut node = self.root;
        while let Some(split) = self.split(node) {
            let light = split.light_among(position, lane);
            let is_light = split.light_among(position + 1, lane) > light;
            node = split.children[usize::from(!is_light)] as usize;
            position = if is_light { light } else { position - light };
        }
        (node, position)
    }

    /// How many of a lane's first `positions` go to a source.
    pub fn count(&self, lane: u64, source: usize, positions: u64) -> u64 {
        let parent = self.parents[source] as usize;
        let Some(split) = self.split(parent) else {
            return if source == self.root { positions } else { 0 };
        };
        let both = self.count(lane, parent, positions);
        let light = split.light_among(both, lane);
        if split.children[0] as usize == source { light } else { both - light }
    }

    /// The same for every source.
    pub fn counts(&self, lane: u64, positions: u64) -> Vec<u64> {
        let mut counts = vec![0; self.parents.len()];
        counts[self.root] = positions;
        for (nth, split) in self.splits.iter().enumerate().rev() {
            let both = counts[self.sources + nth];
            let ([first, second], light) = (split.children, split.light_among(both, lane));
            (counts[first as usize], counts[second as usize]) = (light, both - light);
        }
        counts.truncate(self.sources);
        counts
    }

    fn split(&self, node: usize) -> Option<&Split> {
        self.splits.get(node.checked_sub(self.sources)?)
    }
}
