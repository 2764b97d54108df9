//! What the fuzz targets call, behind the cargo feature `fuzzing`. A harness that needs a module's
//! private parts is that module's `fuzz.rs`.

mod cache;
mod loader;
mod memory;
#[cfg(test)]
pub(crate) mod seeds;
mod stored;
mod text;

pub use self::{
    cache::cache_operations,
    loader::{ledger, loader_state},
    stored::{checkpoint_record, manifest, mirror_record, segment_record},
    text::typed_text,
};
pub use crate::{
    disk::fuzz::socket_message,
    format::{folder::fuzz::folder, shard::fuzz::shard},
};
