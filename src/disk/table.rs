//! An open table. It is mapped only under a guard or if the user asks, so that a damaged disk cannot
//! crash us.

use std::{
    fs::File,
    hint::black_box,
    io,
    os::unix::fs::FileExt,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use memmap2::{MmapOptions, MmapRaw};

use super::folder::{Folder, Name};
use crate::{
    format::stored::table::{
        HEADER, Header, MARK, RecordLocation, SLOT, TableSlot, decode_check, encode_check,
    },
    sys::{
        Claim,
        files::private,
        guarded_map::{Guard, GuardedMap},
        page_cache::{Peek, Reach},
    },
};

/// A larger table's samples are too many to be mapped themselves.
const GUARDED_UP_TO: u64 = 64 << 20;

pub(super) struct Table {
    file: Arc<File>,
    pub id: u64,
    samples: u64,
    /// The slots that a sample takes: two where its checks are noted.
    width: u64,
    /// How many samples it has room for.
    room: u64,
    map: Option<MmapRaw>,
    guarded: OnceLock<Option<GuardedMap>>,
    peek: Peek,
}

pub(super) fn header(file: &File) -> Option<Header> {
    let mut bytes = [0; HEADER];
    file.read_exact_at(&mut bytes, 0).ok()?;
    let len = file.metadata().ok()?.len();
    Header::decode(&bytes).filter(|header| header.slots == (len - HEADER as u64) / SLOT as u64)
}

impl Table {
    /// Opens it for reading alone, if the folder allows no more.
    pub fn open(folder: &Folder, name: Name, samples: u64, width: u64, mmap: bool) -> Option<Self> {
        let path = folder.file(name);
        let file = private().open(&path).or_else(|_| File::open(&path)).ok()?;
        let header = header(&file).filter(|header| header.slots >= width)?;
        let map = || {
            let len = HEADER + usize::try_from(header.slots).ok()? * SLOT;
            MmapOptions::new().len(len).map_raw_read_only(&file).ok()
        };
        let (map, room) = (mmap.then(map).flatten(), header.slots / width);
        Some(Self {
            peek: Peek::of(&file),
            file: Arc::new(file),
            id: header.id,
            samples,
            width,
            room,
            map,
            guarded: OnceLock::new(),
        })
    }

    pub fn get(&self, index: u64) -> Option<TableSlot> {
        self.get_within(index, Reach::Disk)
    }

    pub fn get_within(&self, index: u64, reach: Reach) -> Option<TableSlot> {
        self.occupant(index, reach).filter(|slot| slot.lap == self.lap(index))
    }

    /// The sample's slot, if a mapping shows one. What reads as empty there may be a page that was lost
    /// once. A slot that is being written may be torn, and then leads to no intact record.
    pub fn get_mapped(&self, index: u64, guard: Guard) -> Option<TableSlot> {
        let len = HEADER as u64 + self.room * self.width * SLOT as u64;
        let is_worth_it = self.peek != Peek::Never && len <= GUARDED_UP_TO;
        let map = || is_worth_it.then(|| GuardedMap::new(&self.file, len)).flatten();
        let (map, at) = (self.guarded.get_or_init(map).as_ref()?, self.offset(index) as usize);
        let bytes: [u8; SLOT] = *map.get(at..at + SLOT, guard)?.first_chunk()?;
        TableSlot::decode(&black_box(bytes)).filter(|slot| slot.lap == self.lap(index))
    }

    /// Has the processor start to load the sample's slot, if that is mapped.
    pub fn prefetch(&self, index: u64) {
        if let Some(Some(map)) = self.guarded.get() {
            map.start().at(self.offset(index) as usize).prefetch(SLOT);
        }
    }

    /// Whether a sample's slot is empty, if that can be told without the disk.
    pub fn is_known_empty(&self, index: u64) -> bool {
        let mut bytes = [0; SLOT];
        self.peek.read(Reach::Memory, &self.file, self.offset(index), &mut bytes, &mut [])
            && TableSlot::decode(&bytes).is_none_or(|slot| slot.lap != self.lap(index))
    }

    /// Whether it has fewer slots than samples.
    pub fn is_shared(&self) -> bool {
        self.room < self.samples
    }

    /// Another sample that has the slot of `index`.
    pub fn rival(&self, index: u64) -> Option<TableSlot> {
        self.is_shared()
            .then(|| self.occupant(index, Reach::Disk))?
            .filter(|slot| slot.lap != self.lap(index))
    }

    /// When the sample's record at `place` was last checked. The table must note checks.
    pub fn checked_at(&self, index: u64, place: RecordLocation, reach: Reach) -> Option<u64> {
        decode_check(&self.read(self.offset(index) + SLOT as u64, reach)?, place)
    }

    pub fn set_checked_at(&self, index: u64, place: RecordLocation, at: u64) {
        let _ = self.file.write_all_at(&encode_check(place, at), self.offset(index) + SLOT as u64);
    }

    fn occupant(&self, index: u64, reach: Reach) -> Option<TableSlot> {
        TableSlot::decode(&self.read(self.offset(index), reach)?)
    }

    fn read(&self, offset: u64, reach: Reach) -> Option<[u8; SLOT]> {
        let mut bytes = [0; SLOT];
        match &self.map {
            Some(map) => {
                // SAFETY: the slot is inside the mapping and aligned, and tailcut never shortens a
                // table. Other processes write to it, hence the atomics, whose relaxed loads work
                // on memory that is read-only. A torn slot leads to no intact record.
                let words: &[AtomicU64; 2] = unsafe { &*map.as_ptr().add(offset as usize).cast() };
                for (half, word) in bytes.chunks_mut(8).zip(words) {
                    half.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
                }
            }
            None if reach == Reach::Disk => self.file.read_exact_at(&mut bytes, offset).ok()?,
            None => self.peek.read(reach, &self.file, offset, &mut bytes, &mut []).then_some(())?,
        }
        Some(bytes)
    }

    pub fn set(&self, index: u64, place: RecordLocation, marked: bool) -> io::Result<()> {
        self.file.write_all_at(&self.slot(index, place, marked), self.offset(index))
    }

    /// Lists these samples, except where what is listed already `stays` against the new place.
    /// Neighbours share their system calls.
    pub fn set_all(
        &self,
        samples: &[(u64, RecordLocation)],
        stays: impl Fn(RecordLocation, RecordLocation) -> bool,
    ) -> io::Result<()> {
        let adjoin =
            |a: &(u64, _), b: &(u64, _)| self.offset(a.0) + SLOT as u64 == self.offset(b.0);
        for run in samples.chunk_by(adjoin) {
            let mut held = vec![0; run.len() * SLOT];
            self.file.read_exact_at(&mut held, self.offset(run[0].0))?;
            let changes = run.iter().zip(held.chunks(SLOT)).filter(|&(&(index, place), held)| {
                TableSlot::decode(held)
                    .is_none_or(|held| held.lap != self.lap(index) || !stays(held.place, place))
            });
            for run in changes.map(|(sample, _)| *sample).collect::<Vec<_>>().chunk_by(adjoin) {
                let slots: Vec<_> =
                    run.iter().map(|&(index, place)| self.slot(index, place, false)).collect();
                self.file.write_all_at(slots.as_flattened(), self.offset(run[0].0))?;
            }
        }
        Ok(())
    }

    fn slot(&self, index: u64, place: RecordLocation, marked: bool) -> [u8; SLOT] {
        TableSlot { place, lap: self.lap(index), marked }.encode()
    }

    pub fn clear(&self, index: u64) {
        let _ = self.file.write_all_at(&[0; SLOT], self.offset(index));
    }

    pub fn mark(&self, index: u64, marked: bool) {
        let _ = self.file.write_all_at(&[marked.into()], self.offset(index) + MARK as u64);
    }

    pub fn claim(&self, indices: std::ops::Range<u64>) -> Option<Claim> {
        Claim::take(&self.file, indices)
    }

    /// Every slot that is taken, with its sample's index.
    pub fn slots(&self) -> impl Iterator<Item = (u64, TableSlot)> {
        const AT_A_TIME: u64 = 1 << 16;
        let each = self.width as usize * SLOT;
        (0..self.room).step_by(AT_A_TIME as usize).flat_map(move |first| {
            let mut bytes = vec![0; AT_A_TIME.min(self.room - first) as usize * each];
            let _ = self.file.read_exact_at(&mut bytes, self.offset(first));
            let taken = (first..).zip(bytes.chunks(each)).filter_map(|(nth, bytes)| {
                let slot = TableSlot::decode(bytes)?;
                Some((u64::from(slot.lap) * self.room + nth, slot))
            });
            taken.collect::<Vec<_>>()
        })
    }

    fn offset(&self, index: u64) -> u64 {
        HEADER as u64 + self.wrap(index).1 * self.width * SLOT as u64
    }

    fn lap(&self, index: u64) -> u16 {
        self.wrap(index).0 as u16
    }

    /// The lap and the slot. A division costs as much as the rest of a mapped lookup.
    fn wrap(&self, index: u64) -> (u64, u64) {
        let slots = self.room;
        if index < slots { (0, index) } else { (index / slots, index % slots) }
    }
}
