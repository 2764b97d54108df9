//! An embedded sample cache that keeps training fed while shared storage stalls.
//!
//! Training is synchronous, so one slow read stops every accelerator in a job. tailcut keeps
//! samples on a local disk, reads ahead in shuffle order, sends slow reads again, serves the
//! samples behind a late one first, and as a last resort serves another sample in its place,
//! within a bound that you set.
//!
//! ```no_run
//! # fn train(_: Vec<tailcut::Sample>) {}
//! # async fn run(rank: u64, world_size: u64) -> tailcut::Result<()> {
//! let cache = tailcut::Cache::builder("/nvme/tailcut").capacity(500 << 30).open().await?;
//! let data = cache.dataset("s3://bucket/train").open().await?;
//!
//! let sample = data.get("n01440764/1.jpg").await?;
//!
//! let mut loader = data.loader().seed(7).shard(rank, world_size).batch_size(256).build()?;
//! let mut batches = loader.epoch(0);
//! while let Some(batch) = batches.next().await {
//!     train(batch?);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! [`blocking`] offers the same without a runtime, and [`Source`] puts a store of your own behind
//! the cache.
//!
//! | cargo feature | what it adds |
//! |---|---|
//! | `arrow` (default) | Arrow and Parquet shards |
//! | `cloud` (default) | S3, Google Cloud Storage, Azure and HTTP(S) |
//! | `group` (default) | [`CacheBuilder::group`]: a cache that a site's nodes share, on Valkey or Redis |
//! | `cli` (default) | the `tailcut` command |
//! | `prometheus` (default) | [`serve_metrics`] |
//! | `rocksdb` | [`Engine::RocksDb`] |

pub mod blocking;
mod cache;
mod checkpoint;
mod endpoint;
mod epoch;
mod error;
mod fetch;
mod format;
mod index;
#[doc(hidden)]
pub mod internal;
mod meters;
mod mirror;
mod models;
mod panics;
mod policy;
mod report;
#[cfg(test)]
mod seeds;
mod source;
mod sync;
mod tier;
#[cfg(all(test, feature = "group"))]
#[allow(dead_code)]
#[path = "../tests/support/valkey.rs"]
mod valkey;
mod warm;
mod words;

pub use bytes::Bytes;
pub use cache::{Cache, CacheBuilder, Dataset, DatasetBuilder, FetchOptions, Fetched, Sample};
pub use checkpoint::{
    Checkpoint, CheckpointState, Checkpoints, CheckpointsBuilder, Draft, DraftFile, LoadOptions,
    SaveOptions, Saved,
};
pub use endpoint::serve_metrics;
pub use epoch::{Batches, Loader, LoaderBuilder, Partition, Stats, rank_from_env};
pub use error::{Error, ErrorKind, Result};
pub use fetch::CopyStatus;
pub use format::{
    shard::Format,
    state::{LoaderState, Shuffle},
    value::{TimeUnit, Value},
};
pub use mirror::{MirrorBuilder, Mirrored};
pub use policy::{listing::Refresh, schedule::OnLate};
pub use report::Report;
pub use source::{Content, Mirror, Object, Request, Source};
pub use tier::{BundleStatus, DatasetStatus, Engine, Status, Verified};
pub use warm::Warmed;
