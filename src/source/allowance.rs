//! Bounds the memory of reads whose sizes are known only once the store answers.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result, sys::Lock};

const UNIT: u64 = 1 << 10;

/// The bytes that such reads may hold together. One that is larger goes alone.
pub(crate) struct Budget {
    units: Arc<Semaphore>,
    all: u64,
}

impl Budget {
    pub fn new(bytes: u64) -> Self {
        let all = bytes / UNIT;
        Self { units: Arc::new(Semaphore::new(all as usize)), all }
    }

    pub fn allowance(&self) -> Arc<Allowance> {
        Arc::new(Allowance { units: self.units.clone(), all: self.all, state: Mutex::default() })
    }
}

/// One read's share, for all its attempts. It is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct Allowance {
    units: Arc<Semaphore>,
    all: u64,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Unasked,
    TurnedAway(u32),
    Granted {
        _permit: OwnedSemaphorePermit,
    },
}

impl Allowance {
    /// A source asks this before it takes memory. It never waits, since a wait would count as a
    /// store's silence.
    pub(super) fn admit(&self, bytes: u64) -> Result<()> {
        let (mut state, units) = (self.state.locked(), bytes.div_ceil(UNIT).min(self.all) as u32);
        if !matches!(*state, State::Granted { .. }) {
            let permit = self.units.clone().try_acquire_many_owned(units);
            *state = permit.map_or(State::TurnedAway(units), |_permit| State::Granted { _permit });
        }
        match *state {
            State::Granted { .. } => Ok(()),
            _ => Err(Error::invalid("there is no memory for the read yet")),
        }
    }

    pub fn was_turned_away(&self) -> bool {
        matches!(*self.state.locked(), State::TurnedAway(_))
    }

    /// Returns when a read that was turned away would be admitted.
    pub async fn wait(&self) {
        let State::TurnedAway(units) = *self.state.locked() else { return };
        if let Ok(_permit) = self.units.clone().acquire_many_owned(units).await {
            *self.state.locked() = State::Granted { _permit };
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_read_that_is_turned_away_is_admitted_once_there_is_room() {
        let budget = Budget::new(10 * UNIT);
        let (first, second) = (budget.allowance(), budget.allowance());
        assert!(first.admit(6 * UNIT).is_ok() && first.admit(6 * UNIT).is_ok());
        assert!(second.admit(u64::MAX).is_err() && second.was_turned_away());
        assert!(second.wait().now_or_never().is_none());
        drop(first);
        assert!(second.wait().now_or_never().is_some() && second.admit(u64::MAX).is_ok());
        assert!(budget.allowance().admit(1).is_err());
    }
}
