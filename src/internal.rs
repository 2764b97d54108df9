//! What the command, the Python package and the benchmarks need beyond the public API.
//! None of it is supported, and any of it may change in any release.

use std::{ffi::OsStr, path::Path};

use bytes::Bytes;

use crate::{
    Cache, Dataset, DatasetBuilder, Error, Format, LoaderBuilder, Result, blocking,
    format::{self, folder::Intent, stored::manifest::Manifest},
    index::{IndexJob, manifest_file},
    sys::spawn,
};
pub use crate::{
    api::{
        OpenFile,
        units::{parse_share, parse_size, parse_time},
    },
    checkpoint::{INTERRUPT, wait_for},
    format::{
        braces::expand_braces,
        folder::{LeftOut, Recognised},
        keys::{is_litter, parse_key_list},
        stored::digest::differ as digests_differ,
    },
    loader::{Drawing, Indices, for_rank},
    message::{
        error::{one_line, printable},
        query::without_signature,
        redaction::without_secrets,
        spelling::Caller,
        words::{count, number, percent, time},
    },
    policy::{order::nest::Nest, random::Random},
    read::Hit,
    report::is_ledger,
    source::{Children, Location, Settings, is_url, local_path},
    store::{Journal, Limits, Unfinished, Uploader},
    sys::{
        Lock, OWN_ALLOCATORS_TRIM, PerProcess,
        files::{read_start, write_atomically},
        free_large_buffers_at_once, process_id, runtime,
    },
    verify::verify_staging,
};

/// A dataset's manifest, as another process can take it over.
pub fn manifest_bytes(data: &Dataset) -> Bytes {
    data.fetcher().manifest.bytes().clone()
}

/// What a child process needs beside the manifest to be part of the same run. It may hold
/// signatures, and must not be stored.
pub fn run_bytes(data: &Dataset) -> Bytes {
    data.run()
}

/// For each index, its sample if that is cached, in memory and just its bytes, for a caller that has
/// buffers of its own to read them into.
pub fn plain_hits<'a>(data: &'a Dataset, indices: &[u64]) -> Vec<Option<Hit<'a>>> {
    match data.is_plain() {
        true => data.fetcher().hits(indices, crate::sys::page_cache::Reach::Memory),
        false => indices.iter().map(|_| None).collect(),
    }
}

/// A sample as a file.
pub async fn open_file(data: &Dataset, index: u64) -> Result<OpenFile> {
    data.open_file(index).await
}

/// The message for a key that `data` lacks, with the key that may have been meant.
pub fn no_such_key(data: &Dataset, key: &str) -> String {
    data.no_such_key(key).to_string()
}

/// Starts to build a loader, for its indices alone, of items that are made of these datasets' samples.
pub fn nested_loader(datasets: Vec<Dataset>, nest: Nest) -> Result<LoaderBuilder> {
    LoaderBuilder::nested(datasets, nest)
}

/// The NumPy type string of the tokens in a dataset's first token file.
pub fn token_type(data: &Dataset) -> Option<String> {
    let no_tokens = (data.format() == crate::Format::Tokens).then(|| data.sample(0, Bytes::new()));
    match no_tokens?.ok()?.value("data")? {
        crate::Value::Array { dtype, .. } => Some(dtype.clone()),
        _ => None,
    }
}

/// The path or URL that a dataset's keys are under.
pub fn root(data: &Dataset) -> String {
    data.fetcher().manifest.about().root.clone()
}

/// The top folders that the listing showed by a marker or a system file, and so may hold no sample.
pub fn marked_folders(data: &Dataset) -> Vec<String> {
    data.fetcher().manifest.about().marked_folders.clone()
}

/// Whether a key ends as a shard's does.
pub fn is_named_like_a_shard(key: &str) -> bool {
    format::folder::names::format_of(key).is_some_and(|it| !matches!(it, Format::Csv | Format::Zip))
}

/// Has `builder` take every split, and shards whose columns differ.
pub fn for_warming<D>(builder: DatasetBuilder<D>) -> DatasetBuilder<D> {
    builder.purpose(Intent::Warming)
}

/// Has `builder` take every file that is listed, hidden or unfinished as it may be.
pub fn with_every_file<D>(builder: DatasetBuilder<D>) -> DatasetBuilder<D> {
    builder.format(crate::Format::Files).purpose(Intent::Everything)
}

/// The bytes of a file without a name, which a parent process has written and handed over.
pub fn load_file(path: &std::path::Path) -> std::io::Result<Bytes> {
    crate::sys::snapshot::map_unnamed(&std::fs::File::open(path)?)
}

/// Has `builder` open the dataset that `data` is, without listing it or touching `data`'s threads.
pub fn same_samples(builder: DatasetBuilder, data: &Dataset) -> DatasetBuilder {
    builder.manifest(data.fetcher().manifest.clone(), Some(data.run()))
}

/// Has `builder` open the dataset of this manifest, in a run of its own or that of [`run_bytes`].
pub fn from_manifest(
    builder: DatasetBuilder,
    manifest: Bytes,
    run: Option<Bytes>,
) -> Result<DatasetBuilder> {
    Ok(builder.manifest(Manifest::parse(manifest)?, run))
}

/// Has `open` open `dataset` with the builder that it is given, and writes its manifest to `target`.
/// The ranks of a job share the work, by their `place`s in it. This blocks.
pub fn index<E: From<Error>>(
    cache: &blocking::Cache,
    (dataset, target): (&OsStr, &Path),
    place: (u64, u64),
    open: impl FnOnce(DatasetBuilder<blocking::Dataset>) -> Result<blocking::Dataset, E>,
) -> Result<blocking::Dataset, E> {
    let (context, target) = (cache.context().clone(), target.to_owned());
    let root = Path::new(dataset).is_dir().then(|| dataset.display().to_string());
    let begin = async move {
        let file = manifest_file(&context, &target).await?;
        // Indexing can take hours, so what would be refused after it is refused now too.
        file.check(&root.unwrap_or_default()).await?;
        IndexJob::begin(file, context.limits.timeout, place).await
    };
    let job = wait_for(spawn(begin))?;
    let opened = open(cache.dataset(dataset).job(job.clone()));
    let manifest = opened.as_ref().ok().map(|data| data.fetcher().manifest.clone());
    wait_for(spawn(async move { job.end(manifest).await }))?;
    opened
}

/// Sets the size of a folder that is open, as opening it again with that size would. This blocks.
pub fn set_capacity(cache: &Cache, capacity: u64) {
    cache.tier().iter().for_each(|tier| tier.set_capacity(capacity));
}

/// Closes what a forked child has inherited of `cache`, which it must then leak.
pub fn abandon(cache: &Cache) {
    cache.abandon();
}

/// Gives what is on its way to the group a few seconds to get there, and leaves `cache` open.
pub async fn finish_group_writes(cache: &Cache) {
    cache.finish_group_writes().await;
}
