//! An embedded sample cache that keeps training fed while shared storage stalls.
//!
//! Training is synchronous, so one slow read stops every accelerator in a job. tailcut keeps
//! samples on a local disk, reads ahead in shuffle order, sends slow reads again, serves the
//! samples behind a late one first, and as a last resort serves another sample in its place,
//! within a bound that you set.
//!
//! ```
//! # fn train(batch: Vec<tailcut::Sample>) { assert_eq!(batch.len(), 1) }
//! # #[tokio::main] async fn main() -> tailcut::Result<()> {
//! # let scratch = tempfile::tempdir().unwrap();
//! # let (folder, location) = (scratch.path().join("cache"), scratch.path().join("train"));
//! # std::fs::create_dir_all(location.join("n01440764")).unwrap();
//! # std::fs::write(location.join("n01440764/1.jpg"), b"pixels").unwrap();
//! # let (rank, world_size) = (0, 1);
//! // `folder` is on a local disk, and `location` is a path or a URL such as "s3://bucket/train".
//! let cache = tailcut::Cache::builder(folder).capacity(500 << 30).open().await?;
//! let data = cache.dataset(location).open().await?;
//!
//! let sample = data.get("n01440764/1.jpg").await?;
//! assert_eq!(sample.data(), "pixels");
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
//! | to | start at |
//! |---|---|
//! | read exact samples, or warm the cache | [`Dataset`] |
//! | serve and resume epochs | [`LoaderBuilder`], [`LoaderState`] |
//! | serve a mixture by steps, on any number of ranks | [`Mix`], [`Loader::stream`] |
//! | keep values of your own | [`Cache::put`] |
//! | bring a model's files to the node | [`Cache::fetch`] |
//! | save and load checkpoints | [`Checkpoints`] |
//! | find a job's stragglers | [`Report`] |
//! | put a store of your own behind the cache | [`Source`] |
//! | do any of this without a runtime | [`blocking`] |
//!
//! What these pages show is supported, and what they hide may change in any release. Enums and
//! structs marked `#[non_exhaustive]` may grow. The wording of messages may change, so match on
//! [`Error::kind`]. Of other crates, only [`Bytes`], the trait `futures::Stream` and serde's traits
//! are part of the API.
//!
//! | cargo feature | what it adds |
//! |---|---|
//! | `arrow` (default) | Arrow and Parquet shards |
//! | `cloud` (default) | S3, Google Cloud Storage, Azure and HTTP(S) |
//! | `group` (default) | [`CacheBuilder::group`]: a cache that a site's nodes share, on Valkey or Redis |
//! | `cli` (default) | the `tailcut` command |
//! | `prometheus` (default) | [`serve_metrics`] |
//! | `rocksdb` | [`Engine::RocksDb`] |

mod api;
pub mod blocking;
#[cfg(all(test, feature = "group"))]
#[allow(dead_code)]
#[path = "../tests/support/certificates.rs"]
mod certificates;
mod checkpoint;
mod disk;
mod download;
mod fetch;
mod format;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod group;
mod index;
#[doc(hidden)]
pub mod internal;
mod loader;
mod message;
mod mirror;
mod policy;
mod prometheus;
mod read;
mod report;
mod source;
mod store;
mod sys;
#[cfg(all(test, feature = "group"))]
#[allow(dead_code)]
#[path = "../tests/support/valkey.rs"]
mod valkey;
mod verify;
mod warm;

pub use bytes::Bytes;

pub use api::{Cache, CacheBuilder, Dataset, DatasetBuilder, Sample};
pub use checkpoint::{
    Checkpoint, CheckpointState, Checkpoints, CheckpointsBuilder, Draft, DraftFile, LoadOptions,
    SaveOptions, Saved,
};
pub use disk::{BundleStatus, DatasetStatus, Engine, Evicted, Status, Verified};
pub use download::{FetchOptions, Fetched};
pub use format::{
    shard::Format,
    stored::state::{LoaderState, Shuffle},
    value::{TimeUnit, Value},
};
pub use loader::{
    Batches, Loader, LoaderBuilder, Mix, MixBuilder, OnError, Partition, SourceStats, Stats,
};
pub use message::error::{Error, ErrorKind, Result};
pub use mirror::{MirrorBuilder, Mirrored};
pub use policy::{listing::Refresh, schedule::OnLate};
pub use prometheus::serve_metrics;
pub use report::Report;
pub use source::{BoxFuture, BoxStream, Content, Mirror, Object, Request, Source};
pub use store::CopyStatus;
pub use sys::{launcher::rank_from_env, meters::refresh_metrics};
pub use warm::Warmed;
