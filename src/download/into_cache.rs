//! A download into the cache folder, once a node.

use std::{
    collections::BTreeSet,
    fs, io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bytesize::ByteSize;
use tokio::sync::Notify;

use super::{
    Contents, Download, DownloadError, WantedFile,
    claim::{Beat, DownloadClaim},
    contents::VERSION,
    folders_of, make_read_only, part, put_in_place, sum, unwritable,
};
use crate::{
    Error, ErrorKind, Status,
    disk::{Bundle, Room},
    format::stored::{bundle::SummedFile, codec},
    policy::claim::ClaimWait,
    sys::{self, Heartbeat, may_block, unblock},
};

const BEAT: Duration = Duration::from_millis(200);
/// A holder whose heartbeat stands still for this long, or for the timeout if less, is stopped.
const STOPPED: Duration = Duration::from_secs(10);
/// Seconds for which a silent owner is asked again. It may be deleting a large bundle.
const OWNER_TRIES: u32 = 8;
/// What a file or a folder may take beyond its bytes.
const ROUNDING: u64 = 8192;

enum Finding {
    Whole,
    Ours(DownloadClaim),
    Theirs(Beat),
}

/// For each file, its sum once the bundle has it, and whether it has its name there too.
type Gathered = Vec<Option<(String, bool)>>;

impl Download {
    /// A bundle that holds the files.
    pub(super) async fn fill(self: &Arc<Self>) -> Result<Arc<Bundle>, DownloadError> {
        let (download, tier) = (self.clone(), self.cache.tier()?);
        let open = move || tier.bundle_to_fill(&download.id(), &download.name);
        let bundle = Arc::new(unblock(open).await??);
        let patience = STOPPED.min(self.cache.limits().timeout.max(BEAT * 5));
        let (mut wait, mut heard) = (ClaimWait::new(patience, sys::now()), None);
        loop {
            let stopped = heard.filter(|_| wait.is_over(sys::now()));
            let (download, looking) = (self.clone(), bundle.clone());
            let look = unblock(move || download.look(&looking, stopped)).await?;
            match look.map_err(|error| unwritable(bundle.path(), &error))? {
                Finding::Whole => {
                    self.report(self.bytes);
                    return Ok(bundle);
                }
                Finding::Theirs(heartbeat) => {
                    if heard.replace(heartbeat) != Some(heartbeat) {
                        self.report(heartbeat.done);
                    }
                    wait.hear(heartbeat, sys::now());
                    tokio::time::sleep(wait.pause(sys::now())).await;
                }
                Finding::Ours(claim) => {
                    let claim = Arc::new(claim);
                    let result = self.use_claim(&claim, heard.take().is_some()).await;
                    // A write that was under way still holds the claim, and with it a pin.
                    while Arc::strong_count(&claim) > 1 {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                    }
                    match result {
                        Ok(()) => return Ok(bundle),
                        Err(_) if may_block(|| claim.is_lost()) => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
    }

    /// The same files from the same store have the same id in every process.
    fn id(&self) -> String {
        let files: Vec<_> = self.files.iter().map(WantedFile::identity).collect();
        let hash = blake3::hash(&codec::encode(&(&self.origin, files)));
        Contents::prefix(&self.name) + &hash.to_hex()[..32]
    }

    fn look(&self, bundle: &Arc<Bundle>, stopped: Option<Beat>) -> io::Result<Finding> {
        let is_whole = || {
            let folder = Contents::folder(bundle);
            let whole = Contents::read(bundle).is_some_and(|c| c.is_whole(&folder, &self.files));
            whole.then(|| Contents::note_use(bundle)).is_some()
        };
        // The record is written before the bundle is released, and a kill may come in between.
        if !bundle.is_partial() && is_whole() {
            return Ok(Finding::Whole);
        }
        Ok(match DownloadClaim::take(bundle)? {
            Ok(_) if !bundle.is_partial() && is_whole() => Finding::Whole,
            Ok(claim) => Finding::Ours(claim),
            Err(heartbeat) if stopped == Some(heartbeat) => {
                DownloadClaim::pass_over(bundle, heartbeat).map(|()| Finding::Theirs(heartbeat))?
            }
            Err(heartbeat) => Finding::Theirs(heartbeat),
        })
    }

    async fn use_claim(
        self: &Arc<Self>,
        claim: &Arc<DownloadClaim>,
        has_waited: bool,
    ) -> Result<(), DownloadError> {
        match may_block(|| claim.recorded_timeout()) {
            Some(silence) if has_waited => {
                return Err(DownloadError::Store(Error::new(ErrorKind::Timeout, silence)));
            }
            Some(_) => may_block(|| claim.record_timeout(None)),
            None => {}
        }
        let is_lost = Arc::new(Notify::new());
        let (download, held, on_loss, mut beats) =
            (self.clone(), claim.clone(), is_lost.clone(), 0);
        let _heartbeat = Heartbeat::start(BEAT, move || {
            beats += 1;
            held.beat(beats, download.counts.done.load(Ordering::Relaxed));
            if held.is_lost() {
                on_loss.notify_one();
            }
        });
        let result = tokio::select! {
            result = self.work(claim) => result,
            () = is_lost.notified() => Err(lost()),
        };
        if let Err(DownloadError::Store(error)) = &result
            && error.kind() == ErrorKind::Timeout
            && !may_block(|| claim.is_lost())
        {
            may_block(|| claim.record_timeout(Some(&error.to_string())));
        }
        result
    }

    async fn work(self: &Arc<Self>, claim: &Arc<DownloadClaim>) -> Result<(), DownloadError> {
        let (download, held) = (self.clone(), claim.clone());
        let mut gathered = unblock(move || download.gather(&held)).await?;
        self.make_room(&claim.bundle).await?;
        let missing = (0..self.files.len()).filter(|&nth| gathered[nth].is_none()).collect();
        let mut sums = self.move_files(missing, claim.clone()).await?.into_iter();
        let gaps = gathered.iter_mut().filter(|found| found.is_none());
        gaps.for_each(|gap| *gap = sums.next().map(|sum| (sum, false)));
        let (download, held) = (self.clone(), claim.clone());
        unblock(move || download.finish(&held, gathered)).await?
    }

    /// Finds what the cache folder has already: in this bundle, in other copies of the same name,
    /// or where the caller says. Links take no room, so this comes before anything is evicted.
    fn gather(&self, claim: &DownloadClaim) -> Gathered {
        let tier = &claim.bundle.tier;
        let (own, folder) = (Contents::read(&claim.bundle), Contents::folder(&claim.bundle));
        let mut others = Contents::of_all(tier, &self.name);
        others.retain(|(other, contents)| {
            other.path() != claim.bundle.path() && contents.origin.store == self.origin.store
        });
        let find = |(nth, file): (usize, &WantedFile)| {
            if let Some(sum) = own.as_ref().and_then(|own| own.sound_sum(&folder, file)) {
                return Some((sum, true));
            }
            let part = part(claim.as_ref(), nth);
            if !claim.is_lost() {
                claim.bundle.remove_file(&file.path);
            }
            let elsewhere = others.iter().find_map(|(other, contents)| {
                let folder = Contents::folder(other);
                let sum = contents.sound_sum(&folder, file)?;
                fs::hard_link(folder.join(&file.path), &part).ok().map(|()| sum)
            });
            let sum = elsewhere.or_else(|| {
                // A file outside the cache folder is somebody's to change, so that one is copied.
                let local = file.local.as_ref().filter(|local| local.starts_with(tier.path()))?;
                let sum = sum::of_copy(file, local).filter(|_| !local.is_symlink())?;
                fs::hard_link(local, &part).ok().map(|()| sum)
            });
            sum.map(|sum| (sum, false))
        };
        self.files.iter().enumerate().map(find).collect()
    }

    async fn make_room(&self, bundle: &Arc<Bundle>) -> Result<(), Error> {
        let folders: BTreeSet<_> = self.files.iter().flat_map(|f| folders_of(&f.path)).collect();
        let texts = self.files.iter().map(|f| f.key.len() + f.path.len() + f.version.len());
        let bytes = self.bytes
            + ROUNDING * (self.files.len() + folders.len() + 2) as u64
            + 2 * texts.sum::<usize>() as u64;
        let tier = bundle.tier.clone();
        for tries in 0.. {
            let asking = bundle.clone();
            match unblock(move || asking.reserve(bytes)).await? {
                Ok(Room::Granted) => return Ok(()),
                Ok(Room::Later | Room::Never) => break,
                Err(error) if tries == OWNER_TRIES || tier.is_closed() => return Err(error),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        }
        let Status { path, capacity, .. } = unblock(move || tier.status()).await??;
        let beside = " or on its disk, beside what is in use or staged there";
        let beside = if bytes < capacity { beside } else { "" };
        let (name, path) = (&self.name, path.display());
        let (size, capacity) = (ByteSize(self.bytes), ByteSize(capacity));
        let why = format!("{name} ({size}) does not fit in the cache {path} ({capacity}){beside}");
        Err(Error::new(ErrorKind::Io, why))
    }

    fn finish(&self, claim: &DownloadClaim, gathered: Gathered) -> Result<(), DownloadError> {
        if claim.is_lost() {
            return Err(lost());
        }
        let (bundle, folder) = (&*claim.bundle, Contents::folder(&claim.bundle));
        let failed = |error: io::Error| unwritable(&folder, &error);
        fs::create_dir_all(&folder).map_err(failed)?;
        let mut entries = Vec::new();
        for (nth, (file, found)) in self.files.iter().zip(gathered).enumerate() {
            let (sum, in_place) = found.ok_or_else(lost)?;
            if !in_place {
                let part = part(claim.as_ref(), nth);
                make_read_only(&part).map_err(failed)?;
                put_in_place(&part, &folder, &file.path)?;
            }
            entries.push(SummedFile { file: file.clone(), sum });
        }
        let contents = Contents { version: VERSION, origin: self.origin.clone(), entries };
        contents.write(bundle, &part(claim.as_ref(), self.files.len())).map_err(failed)?;
        Contents::note_use(bundle);
        claim.clear();
        bundle.release()?;
        if self.origin.include.is_some() {
            let copies = Contents::of_all(&bundle.tier, &self.name).into_iter();
            let older =
                copies.filter(|(b, c)| b.path() != bundle.path() && c.origin == self.origin);
            older.for_each(|(older, _)| older.evict_if_unused());
        }
        Ok(())
    }
}

fn lost() -> DownloadError {
    DownloadError::Disk(Error::new(ErrorKind::Io, "another process took the download over"))
}
