//! [`Cache`], [`Dataset`] and their options.

mod background;
mod cache;
mod cache_builder;
mod dataset;
mod dataset_builder;
mod evict;
mod keys;
mod open;
mod run;
mod sample;
pub(crate) mod stand_ins;
mod substitute;
pub(crate) mod units;

pub(crate) use self::open::FirstChunks;
pub use self::open::OpenFile;
pub use self::{
    cache::Cache, cache_builder::CacheBuilder, dataset::Dataset, dataset_builder::DatasetBuilder,
    sample::Sample,
};
