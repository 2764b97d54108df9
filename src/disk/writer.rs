//! Appending records to a segment that the owner has granted.

use std::{
    fs::File,
    io,
    mem::take,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    files::is_deleted,
    folder::{Folder, Name},
    owner_client::OwnerClient,
    protocol::{Reply, Request},
    reader::{MAX_RECORDS, SegmentReader},
};
use crate::{
    Error,
    format::stored::{
        segment::{self, HEADER, Identity, Note, RECORD_HEADER},
        table::RecordLocation,
    },
    policy::eviction::Purpose,
    sys::files::{allocate, private},
};

/// After a refusal, the owner is not asked for as much again for this long.
const PAUSE: Duration = Duration::from_millis(500);
/// Up to here a copy is cheaper than a second system call.
const COPY_UP_TO: usize = 32 << 10;
/// Small records that nobody can find yet are written so many bytes at a time.
const BATCH: usize = 256 << 10;
/// Blocks are asked for so many bytes ahead. Without that, each write spends a fifth of its time on them.
const ALLOCATED_AHEAD: u64 = 8 << 20;

#[derive(Debug, Clone)]
pub(super) enum Refusal {
    Full,
    Broken(Error),
}

pub(super) struct Segment {
    /// Locked, which tells the owner that the writer is alive.
    file: File,
    name: Name,
    size: u64,
    used: u64,
    allocated: u64,
    /// The span of its largest record.
    largest: u64,
    notes: Vec<Note>,
    hidden: Option<Hidden>,
    /// The last of the `used` bytes, which are yet to be written.
    unwritten: Vec<u8>,
}

/// A record whose header is yet to be written. Whoever reads the segment stops before it.
struct Hidden {
    nth: usize,
    offset: u64,
    header: [u8; RECORD_HEADER],
}

impl Segment {
    fn new(file: File, name: Name, size: u64, purpose: Purpose) -> Self {
        let (used, (largest, notes, hidden, unwritten)) = (HEADER as u64, Default::default());
        // Most of a window is deleted before it needs blocks, and freeing them waits for the disk.
        let allocated = if purpose == Purpose::Window { size } else { 0 };
        Self { file, name, size, used, allocated, largest, notes, hidden, unwritten }
    }

    fn has_room(&self, span: u64) -> bool {
        self.used + span <= self.size && self.notes.len() < MAX_RECORDS
    }

    /// With `hide`, a small record may be written only with later ones.
    fn append(&mut self, identity: &Identity, payload: &[u8], hide: bool) -> io::Result<()> {
        let (nth, offset) = (self.notes.len(), self.used);
        let end = offset + (RECORD_HEADER + payload.len()) as u64;
        self.largest = self.largest.max(end - offset);
        if end > self.allocated {
            // Not for an end that may stay empty. Sealing would free those blocks again, which waits
            // for a busy disk while every writer waits for the owner.
            let by_count = end / (nth as u64 + 1) * (MAX_RECORDS - nth - 1) as u64 / 2;
            let filled = self.size.saturating_sub(self.largest).min(end + by_count);
            self.allocated = filled.clamp(end, end + ALLOCATED_AHEAD);
            allocate(&self.file, offset..self.allocated);
        }
        let hide_if_first = |hidden: &mut Option<Hidden>, bytes: &mut [u8]| {
            if let (true, None, Some(header)) = (hide, &hidden, bytes.first_chunk_mut()) {
                let header = std::mem::replace(header, [0; RECORD_HEADER]);
                *hidden = Some(Hidden { nth, offset, header });
            }
        };
        if payload.len() <= COPY_UP_TO {
            let start = self.unwritten.len();
            segment::push_record(&mut self.unwritten, identity, payload);
            hide_if_first(&mut self.hidden, &mut self.unwritten[start..]);
        } else {
            self.flush()?;
            let mut header = segment::record_header(identity, payload);
            hide_if_first(&mut self.hidden, &mut header);
            // The header goes last, so that a kill in between leaves no record.
            self.file.write_all_at(payload, offset + RECORD_HEADER as u64)?;
            self.file.write_all_at(&header, offset)?;
        }
        self.used = end;
        if !hide || self.unwritten.len() >= BATCH {
            self.flush()?;
        }
        self.notes.push(identity.note(payload.len() as u32));
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.unwritten, self.used - self.unwritten.len() as u64)?;
        self.unwritten.clear();
        Ok(())
    }

    fn reveal(&mut self) {
        if self.flush().is_ok() {
            self.hidden.take_if(|it| self.file.write_all_at(&it.header, it.offset).is_ok());
        }
    }

    fn is_gone(&self) -> bool {
        self.unwritten.is_empty() && is_deleted(&self.file)
    }
}

pub(super) struct SegmentWriter {
    owner: Arc<OwnerClient>,
    reader: Arc<SegmentReader>,
    dataset: u64,
    table: u64,
    purpose: Purpose,
    segment: Option<Segment>,
    /// Full segments that are held open for their hidden records.
    pub waiting: Vec<Segment>,
    previous: u64,
    /// The last refusal, the length of record that it holds for, and its time.
    refused: Option<(Refusal, u64, Instant)>,
}

impl SegmentWriter {
    pub fn new(
        owner: &Arc<OwnerClient>,
        reader: &Arc<SegmentReader>,
        dataset: u64,
        table: u64,
        purpose: Purpose,
    ) -> Self {
        Self {
            owner: owner.clone(),
            reader: reader.clone(),
            dataset,
            table,
            purpose,
            segment: None,
            waiting: Vec::new(),
            previous: 0,
            refused: None,
        }
    }

    pub fn reveal(&mut self) {
        self.waiting.iter_mut().chain(&mut self.segment).for_each(Segment::reveal);
        take(&mut self.waiting).into_iter().for_each(|segment| self.finish(segment));
    }

    pub fn discard_hidden(&mut self) {
        let current = self.segment.take_if(|segment| segment.hidden.is_some());
        take(&mut self.waiting).into_iter().chain(current).for_each(|it| self.finish(it));
    }

    /// With `hide`, nobody finds the record, not even after a kill, until it is revealed.
    pub fn append(
        &mut self,
        identity: &Identity,
        payload: &[u8],
        hide: bool,
    ) -> Result<RecordLocation, Refusal> {
        let span = (RECORD_HEADER + payload.len()) as u64;
        if payload.len() as u64 > crate::source::MAX_READ {
            return Err(Refusal::Full);
        }
        let segment = match &mut self.segment {
            Some(segment) if segment.has_room(span) && !segment.is_gone() => segment,
            _ => self.next_segment(span)?,
        };
        let (offset, len) = (segment.used as u32, payload.len() as u32);
        let place = RecordLocation { segment: segment.name.id, offset, len };
        if let Err(error) = segment.append(identity, payload, hide) {
            self.seal();
            return Err(self.refuse(Refusal::Broken(self.owner.folder.error(&error)), span));
        }
        Ok(place)
    }

    pub fn purpose(&self) -> Purpose {
        self.purpose
    }

    /// Whether a record of this length goes into the current segment.
    pub fn has_room(&self, span: u64) -> bool {
        self.segment.as_ref().is_some_and(|segment| segment.has_room(span))
    }

    /// Has the next segment be about this large.
    pub fn aim_at(&mut self, size: u64) {
        self.previous = size.div_ceil(2);
    }

    /// Ends the current segment.
    pub fn seal(&mut self) {
        if let Some(segment) = self.segment.take() {
            self.finish(segment);
        }
    }

    /// Leaves out what is hidden. If the owner does not hear of it, it finds the lock gone.
    fn finish(&self, Segment { file, name, mut notes, hidden, .. }: Segment) {
        hidden.inspect(|hidden| notes.truncate(hidden.nth));
        let _ = self.owner.call(Request::Seal(name, notes));
        // A forked child may have the file open too, and would keep the lock.
        let _ = file.unlock();
        self.reader.forget(name.id);
    }

    /// Room has been made, so the owner is worth asking again.
    pub fn forget_refusal(&mut self) {
        self.refused = None;
    }

    fn next_segment(&mut self, span: u64) -> Result<&mut Segment, Refusal> {
        match &self.refused {
            // The window's room comes back as soon as a reader has passed.
            Some((Refusal::Full, ..)) if self.purpose == Purpose::Window => {}
            Some((refusal, from, at)) if span >= *from && at.elapsed() < PAUSE => {
                return Err(refusal.clone());
            }
            _ => {}
        }
        if let Some(mut full) = self.segment.take_if(|segment| segment.hidden.is_some()) {
            if full.flush().is_ok() {
                full.unwritten = Vec::new();
            }
            // It stays charged in full, so the next is sized by what was of use.
            self.previous = full.used;
            self.waiting.push(full);
        }
        self.seal();
        let segment = self.request_segment(span).map_err(|it| self.refuse(it, span))?;
        self.previous = segment.size;
        Ok(self.segment.insert(segment))
    }

    fn request_segment(&self, needed: u64) -> Result<Segment, Refusal> {
        let Self { dataset, table, purpose, previous, .. } = *self;
        let mut failure = io::Error::other("a new segment was taken back");
        // A new owner takes back a segment that it finds unlocked.
        for _ in 0..3 {
            let request = Request::Grant { dataset, table, purpose, needed, previous };
            let (name, size) = match self.owner.call(request).map_err(Refusal::Broken)? {
                Reply::Granted { name, size } => (name, size),
                Reply::Full => return Err(Refusal::Full),
                other => return Err(Refusal::Broken(other.into_error())),
            };
            match open_granted(&self.owner.folder, name, size) {
                Ok(file) => return Ok(Segment::new(file, name, size, purpose)),
                Err(error) => failure = error,
            }
        }
        Err(Refusal::Broken(self.owner.folder.error(&failure)))
    }

    fn refuse(&mut self, refusal: Refusal, span: u64) -> Refusal {
        let from = if matches!(refusal, Refusal::Full) { span } else { 0 };
        self.refused = Some((refusal.clone(), from, Instant::now()));
        refusal
    }
}

impl Drop for SegmentWriter {
    fn drop(&mut self) {
        self.seal();
    }
}

/// Opens and locks a file that the owner has made for this process.
pub(super) fn open_granted(folder: &Folder, name: Name, size: u64) -> io::Result<File> {
    let file = private().open(folder.file(name))?;
    file.try_lock()?;
    if is_deleted(&file) || file.metadata()?.len() != size {
        return Err(io::Error::other("a new file was taken back"));
    }
    Ok(file)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn sealing_a_full_segment_frees_no_blocks() {
        const SIZE: u64 = 4 << 20;
        let identity = Identity::new(&Identity::realm("store", None), b"key", "");
        for lengths in [&[3 << 20][..], &[110 << 10], &[10], &[700 << 10, 10, 90 << 10]] {
            let file = tempfile::tempfile().unwrap();
            file.set_len(SIZE).unwrap();
            let mut segment = Segment::new(file, Name::segment(1, 1), SIZE, Purpose::Sample);
            for &length in lengths.iter().cycle() {
                if !segment.has_room((RECORD_HEADER + length) as u64) {
                    break;
                }
                segment.append(&identity, &vec![1; length], false).unwrap();
            }
            let blocks = || segment.file.metadata().unwrap().blocks();
            let before = blocks();
            segment.file.set_len(segment.used).unwrap();
            assert!(segment.used + 4096 < SIZE);
            assert_eq!(blocks(), before, "{lengths:?}");
        }
    }
}
