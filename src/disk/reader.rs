//! Reading segments.

use std::{
    fs::File,
    mem::MaybeUninit,
    os::unix::fs::FileExt,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use memmap2::Mmap;

use super::{
    files::is_deleted,
    folder::{Folder, Name},
    open_segments::OpenSegments,
};
use crate::{
    format::stored::{
        segment::{self, HEADER, Header, Identity, IdentityCheck, Note, RECORD_HEADER},
        table::RecordLocation,
    },
    policy::eviction::Purpose,
    sys::{
        Buffers, Lock,
        guarded_map::{self, Guard, GuardedMap},
        page_cache::{self, Peek, Reach},
        prefetch::Upcoming,
    },
};

/// A segment holds no more, which bounds its notes.
pub(super) const MAX_RECORDS: usize = 1 << 16;
/// What the kernel maps at one fault.
const FAULT: u64 = 64 << 10;
/// The headers of records up to this size are read many at a time.
const SMALL_RECORD: u64 = 8 << 10;
const SCANNED: u64 = 256 << 10;

pub(super) enum Miss {
    /// Evicted, or the place was another record's.
    Gone,
    Damaged,
}

/// Where a record is said to be, with its segment if that was open already.
#[derive(Clone)]
pub(super) struct RecordRef {
    pub place: RecordLocation,
    pub reach: Reach,
    /// With one, it may be read through a mapping.
    guard: Option<Guard>,
    open: Option<Arc<Open>>,
    /// The record that is to be read after it.
    next: Option<Upcoming>,
}

impl From<RecordLocation> for RecordRef {
    fn from(place: RecordLocation) -> Self {
        Self { place, reach: Reach::Disk, guard: None, open: None, next: None }
    }
}

impl RecordRef {
    pub fn is_mapped(&self) -> bool {
        self.open
            .as_ref()
            .is_some_and(|it| it.map.is_some() || it.guarded.get().is_some_and(Option::is_some))
    }
}

/// For records that are to be read in this order: has the processor start on the header of each that
/// is mapped, and on the rest while it copies the one before.
pub(super) fn prefetch(records: &mut [RecordRef]) {
    let mut next = None;
    for record in records.iter_mut().rev() {
        let mapped = record.open.as_ref().and_then(|open| open.mapped(record));
        record.next = std::mem::replace(&mut next, mapped.map(Upcoming::from));
        next.inspect(|it| it.prefetch(2 * RECORD_HEADER));
    }
}

struct Open {
    file: File,
    /// When it was opened. A segment never grows.
    len: u64,
    map: Option<Mmap>,
    /// What a mapping would have faulted in for the reads so far. One is made when that is all of it.
    unmapped_reads: AtomicU64,
    guarded: OnceLock<Option<GuardedMap>>,
    peek: Peek,
    purpose: OnceLock<Option<Purpose>>,
}

impl Open {
    fn mapped(&self, record: &RecordRef) -> Option<&[u8]> {
        let span = record.place.offset as usize..record.place.end() as usize;
        match &self.map {
            Some(map) => map.get(span),
            None => self.guarded.get()?.as_ref()?.get(span, record.guard?),
        }
    }

    /// Counts a read, and says whether that had the segment mapped.
    fn map_if_due(&self, len: u64) -> bool {
        let mut header = [0; HEADER];
        if self.guarded.get().is_some()
            || self.unmapped_reads.fetch_add(len.max(FAULT), Ordering::Relaxed) < self.len
            || !self.peek.read(Reach::Memory, &self.file, 0, &mut header, &mut [])
        {
            return false;
        }
        // Other segments are read once, which would not repay the faults.
        let is_kept = Header::decode(&header).is_some_and(|it| it.purpose == Purpose::Sample);
        let map = is_kept.then(|| GuardedMap::new(&self.file, self.len)).flatten();
        map.is_some() & self.guarded.set(map).is_ok()
    }

    /// What the record says that it is, if it is intact and has filled `payload`.
    fn read(&self, record: &RecordRef, payload: &mut [MaybeUninit<u8>]) -> Option<Identity> {
        let (offset, reach) = (record.place.offset as usize, record.reach);
        if let Some(mapped) = self.mapped(record) {
            return segment::copy_record(mapped, payload, record.next);
        }
        let (len, mut header) = (payload.len(), [0; RECORD_HEADER]);
        // A signal, or a record near 2 GiB, cuts a read short.
        if !self.peek.read(reach, &self.file, offset as u64, &mut header, payload) {
            (reach == Reach::Disk).then_some(())?;
            let record = read_at(&self.file, offset as u64, RECORD_HEADER + len)?;
            return segment::copy_record(&record, payload, None);
        }
        // SAFETY: the read has written all `len` bytes.
        segment::check_parts(&header, unsafe {
            std::slice::from_raw_parts(payload.as_ptr().cast(), len)
        })
    }
}

pub(super) struct SegmentReader {
    folder: Arc<Folder>,
    pub mmap: bool,
    segments: Mutex<OpenSegments<Open>>,
    peek: OnceLock<Peek>,
    /// A segment has been read often enough to be mapped.
    has_mapped: AtomicBool,
}

impl SegmentReader {
    pub fn new(folder: Arc<Folder>, mmap: bool) -> Self {
        let (segments, peek) = (Mutex::new(OpenSegments::new()), OnceLock::new());
        Self { folder, mmap, segments, peek, has_mapped: AtomicBool::new(false) }
    }

    /// For a batch of reads, if any may go through a mapping. Asking takes two system calls.
    pub fn guard(&self) -> Option<Guard> {
        self.has_mapped.load(Ordering::Relaxed).then(guarded_map::in_force)?
    }

    /// Looks for the segments of many records at once, so that threads seldom meet at the lock.
    pub fn records<C: FromIterator<RecordRef>>(
        &self,
        places: impl Iterator<Item = RecordLocation>,
        (reach, guard): (Reach, Option<Guard>),
    ) -> C {
        let open = &mut self.segments.locked().open;
        places
            .map(|place| RecordRef {
                reach,
                guard,
                open: open.get(&place.segment).cloned(),
                ..place.into()
            })
            .collect()
    }

    /// The payload of a record, if it is intact and what `wanted` asks for.
    pub fn read(
        &self,
        dataset: u64,
        at: &RecordRef,
        wanted: &impl IdentityCheck,
    ) -> Result<Bytes, Miss> {
        let (len, mut payload) = (at.place.len as usize, Vec::new());
        let buffer = &mut payload;
        self.read_into(dataset, at, wanted, move || {
            *buffer = Buffers::shared().take(len)?;
            Vec::spare_capacity_mut(buffer).get_mut(..len)
        })?;
        // SAFETY: an intact record has filled that much.
        unsafe { payload.set_len(len) };
        Ok(Buffers::shared().lend(payload))
    }

    /// The same, into a buffer of the payload's length. It is asked for only if the record can be
    /// that long.
    pub fn read_into<'a>(
        &self,
        dataset: u64,
        record: &RecordRef,
        wanted: &impl IdentityCheck,
        buffer: impl FnOnce() -> Option<&'a mut [MaybeUninit<u8>]>,
    ) -> Result<(), Miss> {
        let &RecordRef { place, reach, ref open, .. } = record;
        let may_open = open.is_none() && reach == Reach::Disk;
        let opened = if may_open { self.open(dataset, place.segment) } else { None };
        let open = open.as_ref().or(opened.as_ref()).ok_or(Miss::Gone)?;
        if !self.mmap && open.map_if_due(place.len.into()) {
            self.has_mapped.store(true, Ordering::Relaxed);
        }
        let buffer = (place.end() <= open.len).then(buffer).flatten();
        match buffer.and_then(|buffer| open.read(record, buffer)) {
            Some(identity) if wanted.accepts(&identity) => Ok(()),
            Some(_) => Err(Miss::Gone),
            None if reach == Reach::Memory => Err(Miss::Gone),
            None if is_deleted(&open.file) => {
                self.forget(place.segment);
                Err(Miss::Gone)
            }
            None => Err(Miss::Damaged),
        }
    }

    /// Whether the record's middle is in the page cache. Its ends may share a page with another's.
    pub fn is_in_memory(&self, dataset: u64, place: RecordLocation) -> bool {
        let middle = u64::from(place.offset).midpoint(place.end());
        self.open(dataset, place.segment)
            .is_none_or(|open| page_cache::is_in_memory(&open.file, middle))
    }

    /// Has the kernel start to read the record.
    pub fn announce(&self, dataset: u64, place: RecordLocation) {
        let (start, open) = (u64::from(place.offset), self.open(dataset, place.segment));
        if let Some(open) = open.filter(|open| place.end() <= open.len) {
            page_cache::announce(&open.file, start, place.end() - start);
        }
    }

    /// Whether the record's segment is still there. The record is not read.
    pub fn holds(&self, dataset: u64, place: RecordLocation) -> bool {
        place.end() <= self.length(dataset, place.segment)
    }

    /// Why the record's segment is kept, if it is still there.
    pub fn purpose(&self, dataset: u64, place: RecordLocation) -> Option<Purpose> {
        let open = self.open(dataset, place.segment)?;
        (place.end() <= open.len && !is_deleted(&open.file)).then_some(())?;
        *open.purpose.get_or_init(|| Some(header(&open.file)?.purpose))
    }

    /// A segment's length, or 0 if it is gone.
    pub fn length(&self, dataset: u64, segment: u64) -> u64 {
        self.open(dataset, segment)
            .filter(|open| !is_deleted(&open.file))
            .map_or(0, |open| open.len)
    }

    pub fn forget(&self, segment: u64) {
        self.segments.locked().open.pop(&segment);
    }

    fn open(&self, dataset: u64, segment: u64) -> Option<Arc<Open>> {
        if let Some(open) = self.segments.locked().open.get(&segment) {
            return Some(open.clone());
        }
        let file = File::open(self.folder.file(Name::segment(dataset, segment))).ok()?;
        let sealed = self.mmap && header(&file).is_some_and(|header| header.records > 0);
        // SAFETY: tailcut never changes the length of a sealed segment, and bytes are copied out
        // before they are looked at. A failing disk raises SIGBUS, which is why this is opt-in.
        let map = sealed.then(|| unsafe { Mmap::map(&file) }.ok()).flatten();
        let peek = *self.peek.get_or_init(|| Peek::of(&file));
        let open = Arc::new(Open {
            len: file.metadata().ok()?.len(),
            file,
            map,
            unmapped_reads: AtomicU64::new(0),
            guarded: OnceLock::new(),
            peek,
            purpose: OnceLock::new(),
        });
        self.segments.locked().add(segment, open.clone());
        Some(open)
    }
}

fn read_at(file: &File, offset: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok()?;
    bytes.resize(len, 0);
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// Of the record at `offset`, if that is intact.
pub(super) fn payload(file: &File, offset: u64, len: u32) -> Option<Bytes> {
    let record = read_at(file, offset, RECORD_HEADER + len as usize)?;
    segment::check_record(&record).map(|_| Bytes::from(record).slice(RECORD_HEADER..))
}

pub(super) fn header(file: &File) -> Option<Header> {
    Header::decode(&read_at(file, 0, HEADER)?)
}

/// The offset, identity and length that each record claims, up to the first that cannot be one.
pub(super) fn records(file: &File) -> impl Iterator<Item = (u64, Identity, u32)> {
    let end = file.metadata().map_or(0, |found| found.len());
    let (mut next, mut last_span) = (HEADER as u64, u64::MAX);
    let (mut buffer, mut buffered) = (Vec::new(), 0..0);
    let record = move || {
        let offset = next;
        if offset + RECORD_HEADER as u64 > buffered.end {
            let wanted = if last_span <= SMALL_RECORD { SCANNED } else { RECORD_HEADER as u64 };
            buffer.resize(wanted as usize, 0);
            buffered = offset..offset + file.read_at(&mut buffer, offset).ok()? as u64;
        }
        let [from, to] = [offset, buffered.end].map(|at| (at - buffered.start) as usize);
        let (identity, len) = segment::peek_record(&buffer[from..to])?;
        last_span = identity.note(len).span();
        next += last_span;
        (next <= end).then_some((offset, identity, len))
    };
    std::iter::from_fn(record).take(MAX_RECORDS)
}

/// The same, without a last record that its writer has not finished, or was killed in.
pub(super) fn finished_records(file: &File) -> Vec<(u64, Identity, u32)> {
    let is_open = header(file).is_some_and(|header| header.records == 0);
    let mut records: Vec<_> = records(file).collect();
    let is_torn = |&mut (offset, _, len): &mut (u64, Identity, u32)| {
        read_at(file, offset, RECORD_HEADER + len as usize)
            .is_some_and(|record| segment::is_torn(&record, offset))
    };
    records.pop_if(|last| is_open && is_torn(last));
    records
}

pub(super) fn notes(file: &File) -> Vec<Note> {
    finished_records(file).into_iter().map(|(_, identity, len)| identity.note(len)).collect()
}

/// How many of a segment's records are intact, and how many are not.
pub(super) fn verify(folder: &Folder, name: Name) -> (u64, u64) {
    let Ok(file) = File::open(folder.file(name)) else { return (0, 0) };
    let promised = header(&file).map(|header| u64::from(header.records));
    let (mut found, mut good) = (0, 0);
    for (offset, _, len) in finished_records(&file) {
        match read_at(&file, offset, RECORD_HEADER + len as usize) {
            // The segment was sealed meanwhile, and cut to the records that count.
            None if promised == Some(0) && file.metadata().is_ok_and(|it| it.len() <= offset) => {
                break;
            }
            record => good += u64::from(record.and_then(|it| segment::check_record(&it)).is_some()),
        }
        found += 1;
    }
    if is_deleted(&file) {
        return (0, 0);
    }
    (good, promised.map_or(found + 1, |promised| promised.max(found)) - good)
}
