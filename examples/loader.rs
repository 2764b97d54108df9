//! A small training loop that embeds tailcut, is interrupted in its first epoch, and resumes.
//!
//! `cargo run --example loader -- DATASET [CACHE_FOLDER]`

use std::{path::PathBuf, process::ExitCode};

use tailcut::{Cache, Dataset, LoaderBuilder, LoaderState, Result, Sample};

const EPOCHS: u64 = 2;
const BATCH: usize = 32;

#[tokio::main]
async fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let Some(dataset) = arguments.next() else {
        eprintln!("usage: loader DATASET [CACHE_FOLDER]");
        return ExitCode::from(2);
    };
    let folder = arguments.next().map_or_else(Cache::default_path, PathBuf::from);
    let run = async {
        let cache = Cache::builder(folder).open().await?;
        let data = cache.dataset(dataset).open().await?;
        println!("{} has {} samples", data.name(), data.len());
        let saved = until_interrupted(&data).await?;
        resume(&data, &saved).await?;
        cache.close().await;
        Result::<()>::Ok(())
    };
    match run.await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("loader: {error}");
            ExitCode::FAILURE
        }
    }
}

/// A run resumes with the options that it began with.
fn options(data: &Dataset) -> Result<LoaderBuilder> {
    let (rank, world_size) = tailcut::rank_from_env()?.unwrap_or((0, 1));
    Ok(data.loader().seed(7).shard(rank, world_size).batch_size(BATCH).epochs(EPOCHS))
}

/// Trains for half an epoch, and returns what to keep beside the model's checkpoint.
async fn until_interrupted(data: &Dataset) -> Result<String> {
    let mut loader = options(data)?.build()?;
    let mut batches = loader.epoch(0);
    while let Some(batch) = batches.next().await {
        step(&batch?);
        if loader.stats().samples * 2 >= loader.samples() {
            break;
        }
    }
    println!("epoch 0, until interrupted: {:?}", loader.stats());
    Ok(loader.state().to_json())
}

async fn resume(data: &Dataset, saved: &str) -> Result<()> {
    let state = LoaderState::from_json(saved)?;
    println!("resuming epoch {} after {} samples", state.epoch(), state.served());
    let epochs = state.epoch()..EPOCHS;
    let mut loader = options(data)?.resume(state).build()?;
    for epoch in epochs {
        let mut batches = loader.epoch(epoch);
        while let Some(batch) = batches.next().await {
            step(&batch?);
        }
        println!("epoch {epoch}: {:?}", loader.stats());
    }
    Ok(())
}

/// Decoding and the model go here. Take a label from the sample's own key or index, and it is
/// right for a stand-in too.
fn step(batch: &[Sample]) {
    for sample in batch {
        if let Some(late) = sample.instead_of() {
            println!("{} stood in for {late}", sample.key());
        }
        std::hint::black_box(sample.data());
    }
}
