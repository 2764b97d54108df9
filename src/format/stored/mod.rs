//! The formats that tailcut itself stores. Each has a version, and `docs/storage.md` draws it.

pub(crate) mod bundle;
pub(crate) mod checkpoint;
pub(crate) mod codec;
pub(crate) mod digest;
pub(crate) mod ledger;
pub(crate) mod manifest;
pub(crate) mod manifest_builder;
pub(crate) mod mirror_record;
pub(crate) mod segment;
pub(crate) mod shard_map;
pub(crate) mod state;
pub(crate) mod table;
pub(crate) mod timings;
pub(crate) mod torn;
pub(crate) mod value_codec;
pub(crate) mod version;
