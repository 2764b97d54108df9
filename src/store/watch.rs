//! How a read is getting on, for whoever waits for it.

use std::{sync::Mutex, time::Duration};

use crate::{
    Error,
    sys::{self, Lock},
};

#[derive(Debug, Clone, Default)]
pub(crate) struct Sighting {
    /// When it last got further.
    pub moved_at: Duration,
    /// What the store has answered since.
    pub last_error: Option<Error>,
    /// Another copy may serve if the store proves to be down.
    pub has_a_copy: bool,
}

impl Sighting {
    /// Why it is not getting further.
    pub fn cause(&self) -> String {
        let failed = |error| format!("the last error was: {error}");
        self.last_error.as_ref().map_or_else(|| "the store does not answer".to_owned(), failed)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watch(Mutex<Sighting>);

impl Watch {
    pub fn moved(&self) {
        let mut seen = self.0.locked();
        (seen.moved_at, seen.last_error) = (sys::now(), None);
    }

    pub fn failed(&self, error: &Error) {
        self.0.locked().last_error = Some(error.clone());
    }

    pub fn found_a_copy(&self) {
        self.0.locked().has_a_copy = true;
    }

    pub fn look(&self) -> Sighting {
        self.0.locked().clone()
    }
}
