//! Which of the staged parts is uploaded next.
//!
//! The newest goes first and has the link to itself, since it is the one that a restart needs. But
//! ranks that each took their own newest might never complete a checkpoint, so their parts go in the
//! order of saving until someone waits for them.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum PartState {
    Ready,
    Sending,
    /// It is tried again later.
    Resting,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct WaitingPart<'a> {
    pub name: &'a str,
    pub attempt: &'a str,
    pub rank: u64,
    pub order: u64,
    /// It has several writers, which may still be saving further ones.
    pub is_in_step: bool,
    pub overwrites: bool,
    /// The running program may replace it.
    pub is_own: bool,
    pub is_awaited: bool,
    pub has_failed: bool,
    pub state: PartState,
}

impl WaitingPart<'_> {
    fn is_newer_than(&self, other: &Self) -> bool {
        self.order > other.order && (self.name, self.attempt) != (other.name, other.attempt)
    }

    /// Whether an earlier save of its name must go first, since it would else be refused.
    pub fn is_behind_another(&self, all: &[Self]) -> bool {
        let may_pass =
            |other: &Self| self.overwrites && self.is_own && other.is_own && !self.is_in_step;
        all.iter().any(|other| {
            (other.name, other.rank) == (self.name, self.rank)
                && other.order < self.order
                && !may_pass(other)
        })
    }
}

/// The place in `all` of the part to start now.
pub(crate) fn next(all: &[WaitingPart<'_>]) -> Option<usize> {
    // A store that fails is not waited out once for each part.
    let is_failing = all.iter().any(|part| part.has_failed);
    let gives_way = |part: &WaitingPart<'_>| {
        !is_failing
            && !part.is_in_step
            && all
                .iter()
                .any(|other| other.state == PartState::Sending && other.is_newer_than(part))
    };
    let mut places: Vec<_> =
        (0..all.len()).filter(|&at| all[at].state == PartState::Ready).collect();
    places.sort_by_key(|&at| match all[at].is_in_step {
        true => (0, all[at].order),
        false => (1, u64::MAX - all[at].order),
    });
    places.into_iter().find(|&at| !all[at].is_behind_another(all) && !gives_way(&all[at]))
}

/// Whether a part that is being sent should stop for now, because it holds up a newer one that someone
/// waits for. The oldest under way never does, so that something always arrives.
pub(crate) fn should_stop(all: &[WaitingPart<'_>], at: usize, senders: usize) -> bool {
    let sending = || all.iter().filter(|part| part.state == PartState::Sending);
    sending().count() >= senders
        && sending().any(|other| all[at].is_newer_than(other))
        && next(all).is_some_and(|next| all[next].is_awaited && all[next].is_newer_than(&all[at]))
}

#[cfg(test)]
mod tests {
    use super::{PartState::*, *};

    const NAMES: [&str; 5] = ["1", "2", "3", "4", "5"];

    fn parts(states: [PartState; 5]) -> Vec<WaitingPart<'static>> {
        let part = |((name, state), order)| WaitingPart {
            name,
            attempt: name,
            rank: 0,
            order,
            is_in_step: false,
            overwrites: false,
            is_own: true,
            is_awaited: true,
            has_failed: false,
            state,
        };
        NAMES.into_iter().zip(states).zip(1..).map(part).collect()
    }

    #[test]
    fn the_newest_goes_first_and_alone_unless_the_store_fails() {
        assert_eq!(next(&parts([Ready; 5])), Some(4));
        assert_eq!(next(&parts([Ready, Ready, Ready, Ready, Resting])), Some(3));
        let mut all = parts([Ready, Ready, Ready, Ready, Sending]);
        assert_eq!(next(&all), None);
        all[0].has_failed = true;
        assert_eq!(next(&all), Some(3));
    }

    #[test]
    fn ranks_that_go_on_saving_keep_in_step() {
        let mut all = parts([Sending, Ready, Ready, Ready, Ready]);
        all.iter_mut().for_each(|part| part.is_in_step = true);
        assert_eq!(next(&all), Some(1));
    }

    #[test]
    fn saves_of_one_name_keep_their_order_unless_the_program_overwrites_its_own() {
        let mut all = parts([Ready; 5]);
        all.iter_mut().for_each(|part| (part.name, part.overwrites) = ("last", true));
        assert_eq!(next(&all), Some(4));
        all[1].is_own = false;
        assert_eq!(next(&all), Some(0));
    }

    #[test]
    fn only_the_later_of_two_under_way_stops_for_the_newest() {
        let mut all = parts([Sending, Sending, Ready, Ready, Ready]);
        assert_eq!([0, 1].map(|at| should_stop(&all, at, 2)), [false, true]);
        all[4].is_awaited = false;
        assert!(!should_stop(&all, 1, 2));
        assert!(!should_stop(&parts([Sending, Ready, Ready, Ready, Sending]), 4, 2));
    }
}
