//! Filling the cache before a job.

use std::sync::Arc;

use futures::{StreamExt, stream::FuturesUnordered};

use crate::{
    Dataset, Error, ErrorKind, Result,
    fetch::Fetcher,
    policy::schedule::Window,
    sync::{spawn, unblock},
    tier::Stored,
};

const WINDOW: Window = Window { samples: 1024, bytes: 256 << 20 };
/// Samples looked up at a time.
const CHUNK: u64 = 4096;
/// After this many samples in a row found no room, or a store that does not work, so would the rest.
const GIVE_UP: u64 = 32;
const MAX_ERRORS: usize = 20;

/// How much of a dataset is in the cache.
#[derive(Debug, Clone, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Warmed {
    /// Samples in the dataset.
    pub samples: u64,
    /// Samples that are on the local disk now: kept, not merely fetched.
    pub resident: u64,
    /// Their bytes.
    pub resident_bytes: u64,
    /// The whole dataset's bytes, unless it came from a key list.
    pub bytes: Option<u64>,
    /// Samples that this call read from the store.
    pub fetched: u64,
    /// Samples that could not be read, or not be written.
    pub failed: u64,
    /// Whether samples were left out for lack of room.
    pub full: bool,
    /// The first twenty errors.
    #[serde(skip)]
    pub errors: Vec<Error>,
}

impl Warmed {
    /// Whether every sample is resident.
    pub fn is_complete(&self) -> bool {
        self.resident == self.samples
    }
}

impl Dataset {
    /// Reads every sample that is not resident into the cache, until it is full. A sample that
    /// fails does not stop the others: look at the result.
    pub async fn warm(&self) -> Result<Warmed> {
        self.warm_with(|_| {}).await
    }

    /// The same, telling `progress` how many samples have been dealt with.
    pub async fn warm_with(&self, progress: impl Fn(u64) + Send + 'static) -> Result<Warmed> {
        self.fetcher().view.as_ref().map_err(Error::clone)?;
        let capacity = self.cache().status().await.map_or(u64::MAX, |status| status.capacity);
        let fetcher = self.fetcher().clone();
        let done = spawn(fill(fetcher.clone(), capacity, progress)).await?;
        unblock(move || {
            fetcher.view.iter().for_each(|view| view.seal());
            count(&fetcher, done)
        })
        .await
    }

    /// Counts what is resident, and reads nothing from the store.
    pub async fn residency(&self) -> Result<Warmed> {
        let fetcher = self.fetcher().clone();
        unblock(move || count(&fetcher, Warmed::default())).await
    }
}

fn count(fetcher: &Fetcher, mut warmed: Warmed) -> Warmed {
    (warmed.samples, warmed.bytes) = (fetcher.manifest.len(), Some(0));
    for index in 0..warmed.samples {
        if let Some(size) = fetcher.resident(index) {
            warmed.resident += 1;
            warmed.resident_bytes += size;
        }
        warmed.bytes = warmed
            .bytes
            .and_then(|bytes| Some(bytes.saturating_add(fetcher.manifest.entry(index)?.size?)));
    }
    warmed
}

async fn fill(fetcher: Arc<Fetcher>, capacity: u64, progress: impl Fn(u64)) -> Result<Warmed> {
    let (len, mut warmed) = (fetcher.manifest.len(), Warmed::default());
    let (mut looked, mut done, mut bytes_in_flight, mut in_vain) = (0, 0, 0, 0);
    let mut missing: Vec<u64> = Vec::new();
    let mut flights = FuturesUnordered::new();
    while in_vain < GIVE_UP {
        progress(done);
        if missing.is_empty() && looked < len {
            let (chunk, looking) = (looked..len.min(looked + CHUNK), fetcher.clone());
            (looked, done) = (chunk.end, done + chunk.end - chunk.start);
            missing = unblock(move || {
                chunk.rev().filter(|&index| looking.resident(index).is_none()).collect()
            })
            .await?;
            done -= missing.len() as u64;
            continue;
        }
        let fits = |index: &mut u64| {
            WINDOW.holds(
                flights.len() as u64 + 1,
                fetcher.size(*index).saturating_add(bytes_in_flight),
            )
        };
        if let Some(index) = missing.pop_if(fits) {
            if fetcher.entry(index)?.size.is_some_and(|size| size > capacity) {
                (warmed.full, done) = (true, done + 1);
                continue;
            }
            let (size, (flight, _)) =
                (fetcher.size(index), fetcher.fly(index, fetcher.priorities(1))?);
            bytes_in_flight += size;
            flights.push(async move { (size, flight.stored().await) });
            continue;
        }
        let Some((size, outcome)) = flights.next().await else { break };
        (bytes_in_flight, done) = (bytes_in_flight - size, done + 1);
        warmed.fetched += u64::from(outcome.is_ok());
        match outcome {
            Ok(Stored::Kept) => in_vain = 0,
            Ok(Stored::NoRoom) => (warmed.full, in_vain) = (true, in_vain + 1),
            Ok(Stored::Failed(error)) | Err(error) => {
                in_vain += u64::from(!matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::Changed | ErrorKind::InvalidInput
                ));
                warmed.failed += 1;
                if warmed.errors.len() < MAX_ERRORS
                    && warmed.errors.iter().all(|known| known.to_string() != error.to_string())
                {
                    warmed.errors.push(error);
                }
            }
        }
    }
    drop(flights);
    // Writes that had begun would change the count after it was taken.
    fetcher.finish_writes().await;
    Ok(warmed)
}
