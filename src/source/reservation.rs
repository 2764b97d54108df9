//! Bounds the memory of reads whose sizes are known only once the store answers.

use std::sync::{Arc, Mutex};

use crate::{
    Error, Result,
    sys::{Lock, Quota, Reservation},
};

/// One read's share of a quota, for all its attempts. It is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct ReadReservation {
    quota: Arc<Quota>,
    /// Or the bytes for which it was turned away.
    granted: Mutex<Option<Result<Reservation, u64>>>,
}

impl ReadReservation {
    pub fn of(quota: &Arc<Quota>) -> Arc<Self> {
        Arc::new(Self { quota: quota.clone(), granted: Mutex::default() })
    }

    /// A source asks this before it takes memory. It never waits, since a wait would count as a
    /// store's silence.
    pub(super) fn admit(&self, bytes: u64) -> Result<()> {
        let mut granted = self.granted.locked();
        if !matches!(*granted, Some(Ok(_))) {
            *granted = Some(self.quota.try_take(bytes).ok_or(bytes));
        }
        match *granted {
            Some(Ok(_)) => Ok(()),
            _ => Err(Error::invalid("there is no memory for the read yet")),
        }
    }

    pub fn was_turned_away(&self) -> bool {
        matches!(*self.granted.locked(), Some(Err(_)))
    }

    /// Returns when a read that was turned away would be admitted.
    pub async fn wait(&self) {
        let Some(Err(bytes)) = *self.granted.locked() else { return };
        let reservation = self.quota.take(bytes).await;
        *self.granted.locked() = Some(Ok(reservation));
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_read_that_is_turned_away_is_admitted_once_there_is_room() {
        let quota = Quota::new(10);
        let (first, second) = (ReadReservation::of(&quota), ReadReservation::of(&quota));
        assert!(first.admit(6).is_ok() && first.admit(6).is_ok());
        assert!(second.admit(u64::MAX).is_err() && second.was_turned_away());
        assert!(second.wait().now_or_never().is_none());
        drop(first);
        assert!(second.wait().now_or_never().is_some() && second.admit(u64::MAX).is_ok());
        assert!(ReadReservation::of(&quota).admit(1).is_err());
    }
}
