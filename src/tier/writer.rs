//! Appending records to a segment that the owner has granted.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    time::{Duration, Instant},
};

use super::{
    Tier,
    folder::{Name, private},
    protocol::{Reply, Request},
    reader::MAX_RECORDS,
};
use crate::{
    Error,
    format::{
        segment::{self, HEADER, Identity, Note, RECORD_HEADER},
        table::Place,
    },
    policy::eviction::Purpose,
};

/// After a refusal, the owner is not asked for as much again for this long.
const PAUSE: Duration = Duration::from_millis(500);
/// Up to here a copy is cheaper than a second system call.
const COPY_UP_TO: usize = 32 << 10;

#[derive(Debug, Clone)]
pub(super) enum Refusal {
    Full,
    Broken(Error),
}

struct Segment {
    /// Locked, which tells the owner that the writer is alive.
    file: File,
    name: Name,
    size: u64,
    used: u64,
    notes: Vec<Note>,
}

pub(super) struct Writer {
    dataset: u64,
    table: u64,
    purpose: Purpose,
    segment: Option<Segment>,
    previous: u64,
    /// The last refusal, the length of record that it holds for, and its time.
    refused: Option<(Refusal, u64, Instant)>,
}

impl Writer {
    pub fn new(dataset: u64, table: u64, purpose: Purpose) -> Self {
        Self { dataset, table, purpose, segment: None, previous: 0, refused: None }
    }

    pub fn append(
        &mut self,
        tier: &Tier,
        identity: &Identity,
        payload: &[u8],
    ) -> Result<Place, Refusal> {
        let span = (RECORD_HEADER + payload.len()) as u64;
        if payload.len() as u64 > crate::source::MAX_READ {
            return Err(Refusal::Full);
        }
        let fits = |s: &Segment| {
            s.used + span <= s.size
                && s.notes.len() < MAX_RECORDS
                && s.file.metadata().is_ok_and(|found| found.nlink() > 0)
        };
        let segment = match self.segment.take_if(|segment| fits(segment)) {
            Some(segment) => segment,
            None => self.next_segment(tier, span)?,
        };
        let segment = self.segment.insert(segment);
        let place = Place {
            segment: segment.name.id,
            offset: segment.used as u32,
            len: payload.len() as u32,
        };
        if let Err(error) = write_record(&segment.file, segment.used, identity, payload) {
            self.seal(tier);
            return Err(self.refuse(Refusal::Broken(tier.folder.error(&error)), 0));
        }
        segment.used += span;
        segment.notes.push(identity.note(place.len));
        Ok(place)
    }

    /// Ends the current segment. If the owner does not hear of it, it finds the lock gone.
    pub fn seal(&mut self, tier: &Tier) {
        if let Some(segment) = self.segment.take() {
            let _ = tier.link.call(Request::Seal(segment.name, segment.notes));
            // A forked child may have the file open too, and would keep the lock.
            let _ = segment.file.unlock();
            tier.reader.forget(segment.name.id);
        }
    }

    /// Room has been made, so the owner is worth asking again.
    pub fn forget_refusal(&mut self) {
        self.refused = None;
    }

    fn next_segment(&mut self, tier: &Tier, span: u64) -> Result<Segment, Refusal> {
        match &self.refused {
            // The window's room comes back as soon as a reader has passed.
            Some((Refusal::Full, ..)) if self.purpose == Purpose::Window => {}
            Some((refusal, from, at)) if span >= *from && at.elapsed() < PAUSE => {
                return Err(refusal.clone());
            }
            _ => {}
        }
        self.seal(tier);
        let Self { dataset, table, purpose, previous, .. } = *self;
        let mut failure = io::Error::other("a new segment was taken back");
        // A new owner takes back a segment that it finds unlocked.
        for _ in 0..3 {
            match tier.link.call(Request::Grant { dataset, table, purpose, needed: span, previous })
            {
                Ok(Reply::Granted { name, size }) => match open_granted(tier, name, size) {
                    Ok(file) => {
                        self.previous = size;
                        return Ok(Segment {
                            file,
                            name,
                            size,
                            used: HEADER as u64,
                            notes: Vec::new(),
                        });
                    }
                    Err(error) => failure = error,
                },
                Ok(Reply::Full) => return Err(self.refuse(Refusal::Full, span)),
                Ok(other) => return Err(self.refuse(Refusal::Broken(other.into_error()), 0)),
                Err(error) => return Err(self.refuse(Refusal::Broken(error), 0)),
            }
        }
        Err(self.refuse(Refusal::Broken(tier.folder.error(&failure)), 0))
    }

    fn refuse(&mut self, refusal: Refusal, from: u64) -> Refusal {
        self.refused = Some((refusal.clone(), from, Instant::now()));
        refusal
    }
}

/// Opens and locks a file that the owner has made for this process.
pub(super) fn open_granted(tier: &Tier, name: Name, size: u64) -> io::Result<File> {
    let file = private().open(tier.folder.file(name))?;
    file.try_lock()?;
    let found = file.metadata()?;
    if found.nlink() == 0 || found.len() != size {
        return Err(io::Error::other("a new file was taken back"));
    }
    Ok(file)
}

fn write_record(file: &File, offset: u64, identity: &Identity, payload: &[u8]) -> io::Result<()> {
    let header = segment::record_header(identity, payload);
    if payload.len() <= COPY_UP_TO {
        return file.write_all_at(&[&header, payload].concat(), offset);
    }
    // The header goes last, so that a kill in between leaves no record.
    file.write_all_at(payload, offset + RECORD_HEADER as u64)?;
    file.write_all_at(&header, offset)
}
