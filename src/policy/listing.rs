//! When another process's listing will do.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Ranks of one job reach the dataset within about this time of each other.
const TOGETHER: Duration = Duration::from_secs(10);

/// Whether opening a dataset lists it again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refresh {
    /// Yes. The saved listing serves only while the store is down.
    #[default]
    Auto,
    /// Yes, or fail.
    Always,
    /// Only if there is no saved listing.
    Never,
}

/// A process's place in its job, as digests.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Of the launcher's names for the job, or else of the parent process.
    pub job: u64,
    /// `None` without a launcher.
    pub rank: Option<u64>,
}

/// A node's last attempt to list a dataset. Its times and an [`Opening`]'s are of one clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LastListing {
    pub by: Member,
    pub began: Duration,
    pub ended: Duration,
    /// The store was down, so the listing before it served.
    pub failed: bool,
}

/// A call that opens a dataset.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Opening {
    pub by: Member,
    pub refresh: Refresh,
    pub called: Duration,
    /// When its process started, if that is known and it has not opened this dataset before.
    pub started: Option<Duration>,
}

impl Opening {
    /// Whether the outcome of `attempt` stands for a listing of its own. No listing does that
    /// began before this process was started.
    pub fn shares(&self, attempt: &LastListing, now: Duration) -> bool {
        // The clock was set back, so its times prove nothing.
        if attempt.began > attempt.ended || attempt.ended > now {
            return false;
        }
        let was_under_way = attempt.ended > self.called;
        if attempt.failed {
            return was_under_way && self.refresh == Refresh::Auto;
        }
        // A process may itself change files between its start and this call, so an earlier listing
        // must be of the same start of the same job.
        let is_peer = match (self.by.rank, attempt.by.rank) {
            (Some(own), Some(other)) if own != other => {
                self.called.saturating_sub(attempt.ended) < TOGETHER
            }
            // As `multiprocessing` starts ranks: with one parent, and no variables.
            (own, other) => own == other && was_under_way,
        };
        let is_of_this_run = self.started.is_some_and(|started| started <= attempt.began);
        attempt.began > self.called || (is_of_this_run && self.by.job == attempt.by.job && is_peer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    const RANK_0: Member = Member { job: 1, rank: Some(0) };
    const LISTED: LastListing =
        LastListing { by: RANK_0, began: at(100), ended: at(130), failed: false };
    const RANK_1: Opening = Opening {
        by: Member { job: 1, rank: Some(1) },
        refresh: Refresh::Auto,
        called: at(135),
        started: Some(at(90)),
    };

    #[test]
    fn only_the_ranks_of_one_start_share_a_listing_that_began_before_they_asked() {
        let shares = |opening: Opening| opening.shares(&LISTED, at(200));
        assert!(shares(RANK_1));
        assert!(!shares(Opening { started: Some(at(101)), ..RANK_1 }), "a restart");
        assert!(!shares(Opening { started: None, ..RANK_1 }), "a second opening");
        assert!(!shares(Opening { by: Member { job: 2, rank: Some(1) }, ..RANK_1 }));
        assert!(!shares(Opening { by: RANK_0, ..RANK_1 }), "another program of that rank");
        assert!(!shares(Opening { called: at(150), ..RANK_1 }));
        assert!(!RANK_1.shares(&LISTED, at(120)), "the clock was set back");

        let stranger = Opening { by: Member { job: 2, rank: None }, started: None, ..RANK_1 };
        assert!(shares(Opening { called: at(99), ..stranger }));
        assert!(!shares(Opening { called: at(110), ..stranger }));
    }

    #[test]
    fn children_of_one_parent_share_only_a_listing_that_is_under_way() {
        let by = Member { job: 1, rank: None };
        let shares = |called| {
            Opening { by, called, ..RANK_1 }.shares(&LastListing { by, ..LISTED }, at(200))
        };
        assert_eq!([at(110), at(131)].map(shares), [true, false]);
    }

    #[test]
    fn an_outage_is_waited_out_once_by_all_who_wait_together() {
        let shares =
            |opening: Opening| opening.shares(&LastListing { failed: true, ..LISTED }, at(200));
        assert!(shares(Opening { called: at(110), ..RANK_1 }));
        assert!(!shares(Opening { called: at(99), refresh: Refresh::Always, ..RANK_1 }));
        assert!(!shares(RANK_1));
    }
}
