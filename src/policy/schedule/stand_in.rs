//! Drawing the sample that stands in for a late one.

use crate::policy::{order::shuffle::Permutation, random::Random};

/// Candidates looked at in one draw. It finds a resident sample almost surely while one candidate
/// in 10,000 is resident, and gives up within a second when none is.
const MAX_LOOKS: u64 = 1 << 18;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Candidate {
    /// Not resident, already in the batch, or of another class.
    Unfit,
    /// Fit, but it has stood in before in this epoch.
    Used,
    Fresh,
}

/// The candidates below `count` that one draw looks at.
pub(crate) fn in_turn(count: u64, random: &mut Random) -> impl Iterator<Item = u64> + use<> {
    let order = Permutation::new(count, random);
    (0..count.min(MAX_LOOKS)).map(move |place| order.at(place))
}

/// Picks uniformly among the fresh candidates below `count`, or else among the used ones: in a
/// uniform permutation each is equally likely to come first.
pub(crate) fn draw(
    count: u64,
    random: &mut Random,
    mut judge: impl FnMut(u64) -> Candidate,
) -> Option<u64> {
    let mut used = None;
    for candidate in in_turn(count, random) {
        match judge(candidate) {
            Candidate::Fresh => return Some(candidate),
            Candidate::Used => used = used.or(Some(candidate)),
            Candidate::Unfit => {}
        }
    }
    used
}
