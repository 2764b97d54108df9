//! The making of one manifest file, by one process or by the ranks of a job.
//!
//! Each rank indexes its share of the shards, and writes their maps as a part beside the file. Rank 0
//! merges the parts, and the others wait for the file. A map names its shard's size and version, so an
//! old one does no harm.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, future::join_all, stream};
use tokio::sync::Notify;

use super::{
    file::ManifestFile,
    parts::{Followed, Peer, RankFiles},
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::manifest::Manifest,
    message::{spelling::option, words},
    policy::patience::Reminders,
    sys::{self, Lock, block_on, spawn},
};

/// Heartbeats within the time after which a rank is given up, and the longest between two.
const BEATS: (u32, Duration) = (6, Duration::from_secs(10));
/// The shortest and the longest pause between two looks at the others.
const PAUSE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(2));
/// Ranks whose files are read, or removed, at once.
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
    /// The file and rank 0's, as they were at the start.
    whole: Followed,
    leader: RankFiles,
    patience: Duration,
    began: Duration,
    /// Whether heartbeats are still due. It is held while one is written.
    beats: tokio::sync::Mutex<bool>,
    /// The other ranks whose files this one removes in the end.
    merged: Mutex<Vec<u64>>,
}

impl IndexJob {
    /// A rank that is silent for `patience` is given up. Call this on tailcut's runtime.
    pub(crate) async fn begin(
        file: ManifestFile,
        patience: Duration,
        (rank, ranks): (u64, u64),
    ) -> Result<Arc<Self>> {
        let mut whole = Followed::new(file);
        let mut job = Self {
            rank,
            ranks,
            earlier: whole.news().await.into_iter().collect(),
            has_listed: Notify::new(),
            leader: RankFiles::beside(&whole.file, 0, ranks),
            whole,
            patience,
            began: sys::now(),
            beats: (ranks > 1).into(),
            merged: Mutex::default(),
        };
        if ranks == 1 {
            return Ok(Arc::new(job));
        }
        // What an earlier job has left is no sign of this one's.
        tokio::join!(job.leader.part.has_changed(), job.leader.heartbeat.has_changed());
        job.earlier.extend(job.files(rank).part.news().await);
        job.beat().await?;
        let job = Arc::new(job);
        tokio::spawn(keep_beating(Arc::downgrade(&job), (job.patience / BEATS.0).min(BEATS.1)));
        Ok(job)
    }

    /// Writes the file, and removes the parts. Without a manifest, it leaves them for the next try.
    /// Call this on tailcut's runtime.
    pub(crate) async fn end(&self, manifest: Option<Manifest>) -> Result<()> {
        let written = match manifest {
            Some(manifest) => Some(self.write(manifest).await),
            None => None,
        };
        self.stop_beating().await;
        if self.ranks > 1 && matches!(written, Some(Ok(()))) {
            let ranks = [&self.merged.locked()[..], &[self.rank]].concat();
            stream::iter(ranks).for_each_concurrent(AT_ONCE, |it| self.files(it).remove()).await;
        }
        written.unwrap_or(Ok(()))
    }

    /// The file is rank 0's to write. Another rank waits until it holds this manifest, and writes it
    /// only if rank 0 is silent and there is none to replace.
    async fn write(&self, manifest: Manifest) -> Result<()> {
        let file = &self.whole.file;
        if self.rank == 0 {
            return file.write(manifest).await;
        }
        let leader = Peer::new(self.leader.clone(), self.patience, self.began);
        let (mut peers, mut seen) = (BTreeMap::from([(0, leader)]), Followed::new(file.clone()));
        let mut pause = Pause::new();
        loop {
            join_all(peers.values_mut().map(|leader| leader.look(false))).await;
            // After that, since rank 0 writes it before its heartbeat stops.
            match seen.news().await {
                Some(theirs) if theirs.contents() == manifest.contents() => return Ok(()),
                Some(_) if !seen.is_as(&self.whole) => return Err(self.disagreement()),
                _ if peers.values().all(Peer::is_lost) => break,
                _ => tokio::time::sleep(pause.next(&peers)).await,
            }
        }
        if file.start(1).await?.is_none_or(|start| start.is_empty()) {
            return file.write(manifest).await;
        }
        Err(Error::new(
            ErrorKind::Changed,
            format_args!(
                "{file} has other samples than rank {} found, and rank 0, which alone replaces it, has been silent for {}; run all ranks together on the same dataset and options, or give {}",
                self.rank,
                humantime::format_duration(self.patience),
                option("world_size").number(1)
            ),
        ))
    }

    /// Writes the maps of this rank's share. This blocks.
    pub(super) fn publish(self: &Arc<Self>, part: Manifest) -> Result<()> {
        let job = self.clone();
        block_on(spawn(async move {
            job.files(job.rank).part.file.overwrite(part).await?;
            // Rank 0 must not wait on for a rank that waits for it.
            if job.rank > 0 {
                job.stop_beating().await;
            }
            Ok(())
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
        let is_leader = self.rank == 0;
        let peer = |files| Peer::new(files, self.patience, self.began);
        let mut peers: BTreeMap<_, _> = match is_leader {
            true => shares.keys().map(|&rank| (rank, peer(self.files(rank)))).collect(),
            false => [(0, peer(self.leader.clone()))].into(),
        };
        self.merged.locked().extend(peers.keys().filter(|_| is_leader));
        let (mut whole, mut pause) = (self.whole.clone(), Pause::new());
        while !shares.is_empty() && !abandoned.load(Ordering::Relaxed) {
            let look = |(rank, mut peer): (u64, Peer)| {
                spawn(async move { Ok((rank, peer.look(is_leader).await, peer)) })
            };
            let mut looks = stream::iter(std::mem::take(&mut peers)).map(look).buffered(AT_ONCE);
            while let Some((rank, part, peer)) = block_on(looks.next()).transpose()? {
                part.into_iter()
                    .for_each(|it| take(it, shares.get_mut(&rank).into_iter().collect()));
                peers.insert(rank, peer);
            }
            // After those, since a rank writes it before its heartbeat stops.
            let news;
            (news, whole) = block_on(spawn(async move { Ok((whole.news().await, whole)) }))?;
            let is_written = news.map(|it| take(it, shares.values_mut().collect())).is_some();
            shares.retain(|_, objects| !objects.is_empty());
            peers.retain(|rank, _| !is_leader || shares.contains_key(rank));
            if shares.is_empty() {
                break;
            } else if is_written && !is_leader {
                return Err(self.disagreement());
            } else if peers.values().all(Peer::is_lost) {
                return self.go_on_without(&peers);
            }
            std::thread::sleep(pause.next(&peers));
        }
        Ok(())
    }

    fn go_on_without(&self, lost: &BTreeMap<u64, Peer>) -> Result<()> {
        let (file, patience) = (&self.whole.file, humantime::format_duration(self.patience));
        if self.rank > 0 && lost.values().any(Peer::was_seen) {
            return Err(Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "rank 0 has stopped, and {file} lacks this rank's shards; see what rank 0 said, and run the job again, which keeps what is indexed"
                ),
            ));
        }
        tracing::warn!(
            "some shards have not come from {}, silent for {patience}, so this rank indexes them; run every rank with the same options and {file} on storage that they share, or give {}",
            in_words(lost),
            option("world_size").number(1)
        );
        Ok(())
    }

    fn disagreement(&self) -> Error {
        Error::new(
            ErrorKind::Changed,
            format_args!(
                "another rank has written {} of other samples than rank {} found; give all ranks the same dataset and options, and run the job again if the dataset was changing",
                self.whole.file, self.rank
            ),
        )
    }

    fn files(&self, rank: u64) -> RankFiles {
        RankFiles::beside(&self.whole.file, rank, self.ranks)
    }

    async fn beat(&self) -> Result<()> {
        let beats = self.beats.lock().await;
        if *beats { self.files(self.rank).beat().await } else { Ok(()) }
    }

    async fn stop_beating(&self) {
        if std::mem::take(&mut *self.beats.lock().await) {
            self.files(self.rank).heartbeat.file.remove().await;
        }
    }
}

/// Between two looks at other ranks.
struct Pause {
    began: Duration,
    reminders: Reminders,
}

impl Pause {
    fn new() -> Self {
        Self { began: sys::now(), reminders: Reminders::default() }
    }

    /// Now and then it tells the user who is `awaited`.
    fn next(&mut self, awaited: &BTreeMap<u64, Peer>) -> Duration {
        let waited = sys::now() - self.began;
        if self.reminders.is_due(waited) {
            let ranks = in_words(awaited);
            tracing::warn!("still waiting for {ranks} to index, for {} s", waited.as_secs());
        }
        (waited / 8).clamp(PAUSE.0, PAUSE.1)
    }
}

async fn keep_beating(job: Weak<IndexJob>, every: Duration) {
    loop {
        tokio::time::sleep(every).await;
        let Some(job) = job.upgrade() else { return };
        // At worst another rank does this one's work too.
        let _ = job.beat().await;
    }
}

fn in_words(peers: &BTreeMap<u64, Peer>) -> String {
    let ranks: Vec<String> = peers.keys().map(u64::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", words::some_of(ranks.iter().map(String::as_str).collect::<Vec<_>>(), 8))
}
