//! A part on the local disk. Its slot's record file says how far it has come: there is none while
//! it is written, `staged.jsonl` until it is in the store, and `sent.jsonl` afterwards.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use super::{
    area::{Area, StagingSlot, retire, unreadable, unwritable},
    claim::SlotClaim,
    order::SaveStart,
    unstaged,
};
use crate::{
    Error, Result,
    download::has_blake3,
    format::stored::{
        bundle::{CHECKPOINT, CLAIM, DISCARDED, FILES, JOURNAL, SENT, STAGED, UNFINISHED},
        checkpoint::{self, FileSum, LARGEST_RECORD, Record},
    },
    sys::files::{private, sync},
};

/// A copy that another node made in a shared staging folder may be in use there until this age.
const ANOTHERS_COPY: Duration = Duration::from_secs(86_400);

/// Where a part is to go. It holds no credentials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct UploadTarget {
    pub url: String,
    /// The same with its endpoint.
    pub store: String,
    #[serde(flatten)]
    pub began: SaveStart,
}

pub(super) struct StagedPart {
    pub slot: StagingSlot,
    pub target: UploadTarget,
    pub record: Record,
    /// It is in the store, and this is only a copy.
    pub sent: bool,
    /// False if its disk had no room for its record, so that it lasts only as long as this process.
    pub is_durable: bool,
    /// When the record was written, which was after every file.
    written: SystemTime,
}

impl StagedPart {
    /// Makes a draft count. Its files are synced already.
    pub fn stage(slot: StagingSlot, target: UploadTarget, record: Record) -> Result<Self> {
        let folder = slot.path().to_owned();
        let write = || {
            let path = folder.join(UNFINISHED);
            let mut file = private().create_new(true).open(&path)?;
            file.write_all(&[checkpoint::seal(&target).as_bytes(), &record.encode()].concat())?;
            file.sync_all()?;
            // The folder of the files must be on the disk before the record that names them.
            sync(&folder)?;
            fs::rename(path, folder.join(STAGED))?;
            sync(&folder)?;
            file.metadata()?.modified()
        };
        let (is_durable, written) = match write().map_err(|error| unwritable(&folder, &error)) {
            Ok(written) => (true, written),
            Err(error) if error.is_disk_full() => (false, SystemTime::now()),
            Err(error) => {
                discard(slot);
                return Err(error);
            }
        };
        Ok(Self { slot, target, record, sent: false, is_durable, written })
    }

    /// `None` if the slot holds only a draft.
    pub fn read(slot: StagingSlot) -> Result<Option<Self>> {
        // In this order, since the one is renamed to the other.
        for name in [STAGED, SENT] {
            let path = slot.path().join(name);
            let failed = |error| unreadable(&path, &error);
            let file = match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.map_err(failed)?,
            };
            let (written, mut bytes) = (stamp(&file).map_err(failed)?.1, Vec::new());
            file.take(LARGEST_RECORD).read_to_end(&mut bytes).map_err(failed)?;
            let (target, record) = checkpoint::split_line(&bytes);
            let parsed = checkpoint::unseal(target).and_then(|to| Ok((to, Record::parse(record)?)));
            return match parsed {
                Ok((target, record)) => Ok(Some(Self {
                    slot,
                    target,
                    record,
                    sent: name == SENT,
                    is_durable: true,
                    written,
                })),
                // That was only a copy.
                Err(_) if name == SENT => Ok(None),
                Err(error) => Err(Error::corrupt(format_args!(
                    "the staged checkpoint in {} cannot be used: {error}; take what you need from that folder, and delete it",
                    slot.path().display()
                ))),
            };
        }
        Ok(None)
    }

    pub fn file(&self, path: &str) -> PathBuf {
        self.slot.path().join(FILES).join(path)
    }

    /// Whether nothing has written to the file since it was summed.
    pub fn is_untouched(&self, file: &FileSum) -> bool {
        let found = File::open(self.file(&file.path)).and_then(|file| stamp(&file));
        found.is_ok_and(|(size, modified)| size == file.size && modified <= self.written)
    }

    /// Whether the file is what was saved. This reads it.
    pub fn is_sound(&self, file: &FileSum) -> bool {
        has_blake3(&self.file(&file.path), file.size, file.blake3.0)
    }

    /// Whether an upload of it has begun before.
    pub fn was_tried(&self) -> bool {
        self.slot.path().join(JOURNAL).exists()
    }

    /// From now on it is only a copy. If a power cut undoes this, the store is asked once more.
    pub fn mark_sent(&self) -> Result<()> {
        if !self.is_durable {
            return Ok(());
        }
        let folder = self.slot.path();
        fs::rename(folder.join(STAGED), folder.join(SENT))
            .map_err(|error| unwritable(folder, &error))?;
        self.slot.release()
    }
}

/// A file's length, and when it was last written.
pub(super) fn stamp(file: &File) -> io::Result<(u64, SystemTime)> {
    let found = file.metadata()?;
    Ok((found.len(), found.modified()?))
}

/// Deletes a slot that must not be uploaded, even if a reader keeps its files for now.
pub(super) fn discard(slot: StagingSlot) {
    retire(slot.path(), STAGED);
    slot.remove();
}

/// Reads the slots whose ids start with `prefix`, oldest first and one at a time. Drafts are left out.
pub(super) fn parts(
    area: &Area,
    prefix: &str,
) -> Result<impl Iterator<Item = (String, Result<StagedPart>)>> {
    Ok(area.ids(prefix)?.into_iter().filter_map(|id| {
        let part = area.open(&id).and_then(|slot| slot.map_or(Ok(None), StagedPart::read));
        Some((id, part.transpose()?))
    }))
}

/// Clears away what killed processes left, of any store: drafts, and copies still marked staged.
/// Says whether someone is uploading, and so will make room.
pub(super) fn sweep(area: &Area) -> bool {
    let mut uploading = false;
    for id in area.ids(CHECKPOINT).unwrap_or_default() {
        let Ok(Some(slot)) = area.open(&id) else { continue };
        let has = |name| slot.path().join(name).try_exists().unwrap_or(true);
        // Then it holds only what a user had put into a slot that is gone.
        if matches!(slot, StagingSlot::Folder(..))
            && has(FILES)
            && ![CLAIM, STAGED, SENT, DISCARDED].into_iter().any(has)
        {
            continue;
        }
        // The claim comes first, so that the files do not change while they are looked at.
        match SlotClaim::take(&slot) {
            Ok(None) => uploading |= has(STAGED),
            Ok(Some(_)) if has(STAGED) => {}
            Ok(Some(_)) if has(SENT) => drop(slot.release()),
            Ok(Some(claim)) if has(DISCARDED) || claim.outlives_the_writer(&slot, has(FILES)) => {
                unstaged::give_up(slot)
            }
            _ => {}
        }
    }
    uploading
}

/// Deletes the copies of parts that are in their stores, for room.
pub(super) fn drop_copies(area: &Area) {
    copies(area).for_each(drop_copy);
}

/// The same for one checkpoint of one store.
pub(super) fn drop_copies_of(area: &Area, prefix: &str, name: &str) {
    let is_one = |it: &StagedPart| it.slot.id().starts_with(prefix) && it.record.head.name == name;
    copies(area).filter(is_one).for_each(drop_copy);
}

/// Deletes all but each rank's newest copy of this store's. In a staging folder, which nothing else
/// evicts from, other stores' go too, but for those of the `others` that were saved to last.
pub(super) fn drop_old_copies(area: &Area, prefix: &str, others: usize) {
    let (mut ranks, mut stores) = (BTreeSet::new(), BTreeSet::new());
    for staged in copies(area) {
        let store: String = staged.slot.id().chars().take(prefix.len()).collect();
        if store != prefix && stores.len() < others {
            stores.insert(store.clone());
        }
        let is_left_to_eviction = matches!(area, Area::Cache(_)) && store != prefix;
        let stays = is_left_to_eviction
            || ((store == prefix || stores.contains(&store))
                && staged.slot.is_of_this_node()
                && ranks.insert((store, staged.record.head.rank)));
        if !stays {
            drop_copy(staged);
        }
    }
}

/// Newest first.
fn copies(area: &Area) -> impl Iterator<Item = StagedPart> {
    let mut ids = area.ids(CHECKPOINT).unwrap_or_default();
    ids.sort_by(|a, b| b.rsplit('-').nth(1).cmp(&a.rsplit('-').nth(1)));
    ids.into_iter().filter_map(|id| {
        let slot = area.open(&id).ok()?.filter(|slot| slot.path().join(SENT).exists())?;
        StagedPart::read(slot).ok()?
    })
}

fn drop_copy(staged: StagedPart) {
    if staged.slot.is_of_this_node() || staged.slot.age(SENT) > ANOTHERS_COPY {
        staged.slot.remove();
    }
}
