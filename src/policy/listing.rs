//! When a saved listing will do.

use std::time::Duration;

/// A listing that took longer than this is not repeated unasked.
const SLOW: Duration = Duration::from_secs(10);
/// Ranks of one job reach the dataset within about this time of each other.
const TOGETHER: Duration = Duration::from_secs(10);

/// Whether opening a dataset lists it again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refresh {
    /// Yes, unless the last listing took over ten seconds or the store cannot be reached.
    #[default]
    Auto,
    /// Yes, or fail.
    Always,
    /// Only if there is no saved listing.
    Never,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Saved {
    pub age: Duration,
    pub took: Duration,
    /// Whether another process has the dataset open.
    pub shared: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// As good as a new one, or what the user asked for.
    Reuse,
    /// Reuse it, and say how old it is.
    ReuseOld,
    List,
}

/// `waited` is how long this process has been opening the dataset.
pub(crate) fn judge(refresh: Refresh, saved: Saved, waited: Duration) -> Verdict {
    match refresh {
        Refresh::Never => Verdict::Reuse,
        _ if saved.age < waited => Verdict::Reuse,
        Refresh::Auto if saved.shared && saved.age < TOGETHER => Verdict::Reuse,
        Refresh::Auto if is_slow(saved.took) => Verdict::ReuseOld,
        _ => Verdict::List,
    }
}

pub(crate) fn is_slow(took: Duration) -> bool {
    took > SLOW
}
