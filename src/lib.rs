//! An embedded sample cache that keeps training fed while shared storage stalls.

mod error;
mod source;

pub use error::{Error, ErrorKind, Result};
pub use source::{Content, Object, Request, Source};

/// What the command, the Python package, the fuzz targets and the benchmarks need beyond the
/// public API. None of it is supported.
#[doc(hidden)]
pub mod internal {
    pub use crate::error::one_line;
    pub use crate::source::{Location, Settings};
}
