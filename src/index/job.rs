//! The making of one manifest file, by one process or by the ranks of a job.
//!
//! Each rank indexes its share of the shards, and writes their maps as a part beside the file. Until
//! then it rewrites that part with nothing in it, as a sign of life. Rank 0 merges the parts, and the
//! others wait for the file. A map names its shard's size and version, so an old one does no harm.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::Notify;

use super::{Context, file::ManifestFile, process};
use crate::{
    Error, ErrorKind, Result,
    format::stored::{
        manifest::{About, HEADER, Manifest},
        manifest_builder::ManifestBuilder,
    },
    message::{spelling::option, words},
    policy::{claim::ClaimWait, patience::Reminders},
    sys::{self, Lock, block_on, spawn},
};

/// Signs of life within the time after which a rank is given up, and the longest between two.
const BEATS: (u32, Duration) = (6, Duration::from_secs(10));
/// The shortest and the longest pause between two looks at the others.
const PAUSE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(2));
/// Parts that are read at once.
const AT_ONCE: usize = 16;

/// The objects that are yet to be mapped, by the rank that they were dealt to.
pub(super) type Shares = BTreeMap<u64, Vec<u64>>;

/// A manifest file in the making.
pub(crate) struct IndexJob {
    pub(super) rank: u64,
    pub(super) ranks: u64,
    /// What the file, and this rank's part, held at the start.
    pub(super) earlier: Vec<Manifest>,
    /// Notified when this rank begins on its share, so that the node's others may list too.
    pub(super) has_listed: Notify,
    file: ManifestFile,
    header_at_first: Option<Bytes>,
    patience: Duration,
    began: Duration,
    /// Whether signs of life are still due. It is held while the part is written.
    beats: tokio::sync::Mutex<bool>,
    /// The contents of what another rank has written to the file.
    written: Mutex<Option<u64>>,
    /// The ranks whose parts this one removes in the end.
    merged: Mutex<Vec<u64>>,
}

/// Another rank's file, as this one follows it.
struct Followed {
    file: ManifestFile,
    header: Option<Bytes>,
    wait: ClaimWait<Bytes>,
}

impl Followed {
    /// The manifest, if it is new.
    async fn look(&mut self) -> Option<Manifest> {
        let header =
            self.file.start(HEADER).await.ok()?.filter(|it| Some(it) != self.header.as_ref())?;
        let manifest = self.file.read().await?;
        self.wait.hear(header.clone(), sys::now());
        self.header = Some(header);
        Some(manifest)
    }
}

impl IndexJob {
    /// Refuses a `target` that no manifest can be written to. Call this on tailcut's runtime.
    pub(crate) async fn begin(
        context: &Context,
        (target, local_root): (&Path, Option<&str>),
        (rank, ranks): (u64, u64),
    ) -> Result<Arc<Self>> {
        let file = ManifestFile::at(context, target, local_root).await?;
        let mut job = Self {
            rank,
            ranks,
            header_at_first: file.start(HEADER).await?,
            earlier: file.read().await.into_iter().collect(),
            has_listed: Notify::new(),
            file,
            patience: context.limits.timeout,
            began: sys::now(),
            beats: true.into(),
            written: Mutex::default(),
            merged: Mutex::new(vec![rank]),
        };
        if ranks == 1 {
            return Ok(Arc::new(job));
        }
        job.earlier.extend(job.part(rank).read().await);
        job.beat().await?;
        let job = Arc::new(job);
        tokio::spawn(keep_beating(Arc::downgrade(&job), (job.patience / BEATS.0).min(BEATS.1)));
        Ok(job)
    }

    /// Writes the file, unless another rank has, and removes the parts. Without a manifest, it leaves
    /// those that save the next try some work. Call this on tailcut's runtime.
    pub(crate) async fn end(&self, manifest: Option<Manifest>) -> Result<()> {
        let is_made = manifest.is_some();
        let written = match manifest.filter(|it| *self.written.locked() != Some(it.contents())) {
            Some(manifest) => self.file.write(manifest).await,
            None => Ok(()),
        };
        let is_empty = std::mem::take(&mut *self.beats.lock().await);
        let spent = match is_made && written.is_ok() {
            true => self.merged.locked().clone(),
            false => is_empty.then_some(self.rank).into_iter().collect(),
        };
        let remove = |rank| async move { self.part(rank).remove().await };
        if self.ranks > 1 {
            stream::iter(spent).for_each_concurrent(AT_ONCE, remove).await;
        }
        written
    }

    /// Hands rank 0 the maps of this rank's share. This blocks.
    pub(super) fn publish(self: &Arc<Self>, part: Manifest) -> Result<()> {
        let job = self.clone();
        block_on(spawn(async move {
            let mut beats = job.beats.lock().await;
            *beats = false;
            job.part(job.rank).write(part).await
        }))
    }

    /// Waits for the others' maps, of which `take` enters what it can and leaves the rest. What is
    /// left of the `shares` after that is for this rank to index. This blocks.
    pub(super) fn collect(
        &self,
        shares: &mut Shares,
        take: impl Fn(Manifest, Vec<&mut Vec<u64>>),
        abandoned: &AtomicBool,
    ) -> Result<()> {
        let follow = |file, header| Followed {
            file,
            header,
            wait: ClaimWait::new(self.patience, self.began),
        };
        let awaited = if self.rank == 0 { shares.keys().copied().collect() } else { vec![0] };
        self.merged.locked().extend(awaited.iter().filter(|_| self.rank == 0));
        // The file itself is under `None`, since any rank that has all the maps writes it.
        let parts = awaited.into_iter().map(|rank| (Some(rank), follow(self.part(rank), None)));
        let whole = (None, follow(self.file.clone(), self.header_at_first.clone()));
        let mut followed: BTreeMap<_, _> = parts.chain([whole]).collect();
        let (began, mut reminders) = (sys::now(), Reminders::default());
        while !shares.is_empty() && !abandoned.load(Ordering::Relaxed) {
            let mut lost = Vec::new();
            // The file comes last: a rank writes it before it stops giving signs of life.
            let file = followed.remove_entry(&None);
            for round in [std::mem::take(&mut followed), file.into_iter().collect()] {
                let look = |(rank, mut it): (Option<u64>, Followed)| {
                    spawn(async move { Ok((rank, it.look().await, it)) })
                };
                let mut looks = stream::iter(round).map(look).buffer_unordered(AT_ONCE);
                while let Some((rank, news, it)) = block_on(looks.next()).transpose()? {
                    match (news, rank) {
                        (Some(part), Some(rank)) => {
                            take(part, shares.get_mut(&rank).into_iter().collect())
                        }
                        (Some(whole), None) => {
                            *self.written.locked() = Some(whole.contents());
                            take(whole, shares.values_mut().collect());
                        }
                        (None, Some(rank)) if it.wait.is_over(sys::now()) => {
                            lost.push((rank, it.header.is_some()))
                        }
                        (None, _) => {}
                    }
                    followed.insert(rank, it);
                }
            }
            shares.retain(|_, objects| !objects.is_empty());
            if self.rank == 0 {
                followed.retain(|rank, _| rank.is_none_or(|rank| shares.contains_key(&rank)));
            }
            lost.retain(|&(rank, _)| followed.contains_key(&Some(rank)));
            if shares.is_empty() {
                break;
            } else if lost.len() + 1 == followed.len() {
                return self.go_on_without(&lost);
            }
            let waited = sys::now() - began;
            if reminders.is_due(waited) {
                let ranks = in_words(followed.keys().flatten().copied());
                tracing::warn!("still waiting for {ranks} to index, for {} s", waited.as_secs());
            }
            std::thread::sleep((waited / 8).clamp(PAUSE.0, PAUSE.1));
        }
        Ok(())
    }

    /// `lost` has the ranks that are silent, each with whether its part was ever seen.
    fn go_on_without(&self, lost: &[(u64, bool)]) -> Result<()> {
        let ranks = in_words(lost.iter().map(|&(rank, _)| rank));
        let (file, patience) = (&self.file, humantime::format_duration(self.patience));
        if self.rank > 0 && lost.iter().any(|&(_, was_seen)| was_seen) {
            return Err(Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "{ranks} has stopped without writing {file}; see its error, and run the job again, which keeps what is indexed"
                ),
            ));
        }
        tracing::warn!(
            "nothing has come from {ranks} for {patience}, so this rank indexes the remaining shards; run every rank, with {file} on storage that they share, or give {}",
            option("world_size").number(1)
        );
        Ok(())
    }

    fn part(&self, rank: u64) -> ManifestFile {
        self.file.beside(&format!("{rank}-of-{}", self.ranks))
    }

    async fn beat(&self) -> Result<()> {
        let beats = self.beats.lock().await;
        if *beats {
            let about =
                About { listing_millis: process::now().as_millis() as u64, ..About::default() };
            self.part(self.rank).write(ManifestBuilder::default().finish(about)?).await?;
        }
        Ok(())
    }
}

async fn keep_beating(job: Weak<IndexJob>, every: Duration) {
    loop {
        tokio::time::sleep(every).await;
        let Some(job) = job.upgrade() else { return };
        // The others only take over what this rank does too.
        let _ = job.beat().await;
    }
}

fn in_words(ranks: impl Iterator<Item = u64>) -> String {
    let ranks: Vec<String> = ranks.map(|rank| rank.to_string()).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", words::some_of(ranks.iter().map(String::as_str).collect::<Vec<_>>(), 8))
}
