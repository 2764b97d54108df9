//! What a store is opened with.

use std::collections::BTreeMap;

/// Settings for [`Location::open`](super::Location::open).
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
pub struct Settings {
    /// The most threads that read a file system, and the most idle connections kept to a server.
    pub threads: usize,
    /// Overrides for the usual variables, such as `AWS_ENDPOINT_URL`, in any case. An empty value
    /// hides the variable.
    // Any value may be a secret.
    #[debug("{:?}", options.keys())]
    pub options: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        // A store that has turned twenty times slower needs about this many reads in flight.
        Self { threads: 512, options: BTreeMap::new() }
    }
}
