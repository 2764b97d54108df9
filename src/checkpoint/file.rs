//! One file of a draft, on its way to the local disk or, where that has no room, to the store.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;

use super::{
    area::unwritable,
    checksum::BackgroundHasher,
    draft_state::{DraftState, FILE_COST},
    early::GrowingFile,
    layout::Attempt,
    threads::wait_for,
    upload::UploadNotes,
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::bundle::FILES,
    policy::request::upload::Parts,
    source::NewObject,
    store::Stream,
    sys::files::{create_private_dir, private},
};

/// Smaller writes are gathered.
const GATHERED: usize = 256 << 10;
/// Larger writes are cut, so that the sum and the disk keep up with them.
pub(super) const PIECE: usize = 4 << 20;

/// A file of a [`Draft`](super::Draft). Its calls block, as a [`File`]'s do.
///
/// Dropping it closes it. After any error the draft can no longer be staged.
#[derive(derive_more::Debug)]
#[debug("DraftFile {{ path: {path:?}, .. }}")]
pub struct DraftFile {
    draft: Arc<DraftState>,
    path: String,
    /// The permissions of the file that it is a copy of.
    mode: Option<u32>,
    gathered: Vec<u8>,
    /// Bytes that have gone to `to`.
    len: u64,
    /// `None` once it is closed or has failed.
    to: Option<FileSink>,
}

enum FileSink {
    Disk { path: PathBuf, file: Arc<File>, hasher: BackgroundHasher, early: Option<GrowingFile> },
    Store(Box<(Stream, blake3::Hasher)>),
}

impl DraftFile {
    pub(super) fn create(draft: &Arc<DraftState>, path: &str, mode: Option<u32>) -> Result<Self> {
        draft.opened(path)?;
        let mut file = Self {
            draft: draft.clone(),
            path: path.to_owned(),
            mode,
            gathered: Vec::new(),
            len: 0,
            to: None,
        };
        file.to = Some(file.open().map_err(|error| draft.fail(&error))?);
        Ok(file)
    }

    fn open(&self) -> Result<FileSink> {
        let fits = self.draft.make_room(FILE_COST, 0)?;
        let Some(folder) = self.draft.folder.as_ref().filter(|_| fits) else {
            return self.stream();
        };
        let path = folder.join(FILES).join(&self.path);
        let made = path.parent().map_or(Ok(()), create_private_dir);
        let file = made.and_then(|()| private().create_new(true).mode(0o400).open(&path));
        match file.map(Arc::new) {
            Ok(file) => {
                Ok(FileSink::Disk { path, file, hasher: BackgroundHasher::default(), early: None })
            }
            Err(error) => {
                self.draft.get_around(unwritable(&path, &error)).and_then(|()| self.stream())
            }
        }
    }

    fn stream(&self) -> Result<FileSink> {
        let (store, head) = (&self.draft.context.store, &self.draft.head);
        let (key, path) = (Attempt::of(head).file(&self.path), self.path.clone());
        let notes = UploadNotes {
            store: store.clone(),
            head: head.clone(),
            path,
            journal: None,
            is_early: false,
        };
        self.draft.check_is_free(&self.path)?;
        wait_for(notes.announce(""))?;
        let stream = store.stream(NewObject { key: &key, mode: self.mode }, Arc::new(notes));
        Ok(FileSink::Store(Box::new((stream, blake3::Hasher::new()))))
    }

    /// Adds these bytes. They are copied by the time that this returns.
    #[doc(hidden)]
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.try_buffer(bytes) {
            return self.draft.check_open();
        }
        self.pass_on_gathered()?;
        if bytes.len() < GATHERED {
            self.gathered.extend_from_slice(bytes);
            return Ok(());
        }
        bytes.chunks(PIECE).try_for_each(|piece| self.pass_on(piece))
    }

    /// Adds these bytes if they fit in the buffer, which never blocks.
    #[doc(hidden)]
    pub fn try_buffer(&mut self, bytes: &[u8]) -> bool {
        let fits = self.gathered.len() + bytes.len() <= GATHERED && self.to.is_some();
        if fits {
            self.gathered.extend_from_slice(bytes);
        }
        fits
    }

    /// Syncs the file and enters it in the draft.
    pub fn close(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        self.pass_on_gathered()?;
        let sum = match self.take()? {
            FileSink::Disk { path, file, hasher, early } => {
                early.into_iter().for_each(|early| early.has_ended_at(self.len));
                let sum = file.sync_all().and_then(|()| hasher.finish(&file, self.len));
                sum.map_err(|error| unwritable(&path, &error))
            }
            FileSink::Store(to) => wait_for(to.0.finish()).map(|()| to.1.finalize()),
        };
        let sum = sum.map_err(|error| self.draft.fail(&error))?;
        self.draft.closed(&self.path, self.len, sum, self.mode);
        Ok(())
    }

    fn take(&mut self) -> Result<FileSink> {
        self.to.take().ok_or_else(|| {
            self.draft
                .fail(&Error::new(ErrorKind::Io, format_args!("a write to {} failed", self.path)))
        })
    }

    fn pass_on_gathered(&mut self) -> Result<()> {
        let mut gathered = std::mem::take(&mut self.gathered);
        self.pass_on(&gathered)?;
        gathered.clear();
        self.gathered = gathered;
        Ok(())
    }

    fn pass_on(&mut self, bytes: &[u8]) -> Result<()> {
        self.draft.check_open()?;
        let to = self.take()?;
        self.to = Some(self.write_to(to, bytes).map_err(|error| self.draft.fail(&error))?);
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn write_to(&self, mut to: FileSink, bytes: &[u8]) -> Result<FileSink> {
        let added = bytes.len() as u64;
        match &mut to {
            _ if bytes.is_empty() => {}
            FileSink::Disk { path, file, hasher, early } if self.draft.make_room(added, 0)? => {
                if let Err(error) = (&**file).write_all(bytes) {
                    self.draft.get_around(unwritable(path, &error))?;
                    return self.write_to(to, bytes);
                }
                let len = self.len + added;
                hasher.wrote(file, len, added);
                if Parts::whole_within(len) > Parts::whole_within(self.len) {
                    match (&mut *early, &self.draft.early) {
                        (Some(early), _) => early.has_grown(len),
                        (None, Some(all)) => {
                            *early = all.begin(&self.path, self.mode, file.clone(), len)
                        }
                        (None, None) => {}
                    }
                }
            }
            FileSink::Disk { path, file, early, .. } => {
                *early = None;
                let (mut store, mut piece) = (self.stream()?, Vec::new());
                for start in (0..self.len).step_by(PIECE) {
                    piece.resize((self.len - start).min(PIECE as u64) as usize, 0);
                    file.read_exact_at(&mut piece, start)
                        .map_err(|error| unwritable(path, &error))?;
                    store = self.write_to(store, &piece)?;
                }
                let _ = fs::remove_file(path);
                return self.write_to(store, bytes);
            }
            FileSink::Store(to) => {
                // The sum is of the copy, in case Python changes its buffer meanwhile.
                let copy = Bytes::copy_from_slice(bytes);
                to.1.update(&copy);
                wait_for(to.0.write(copy))?;
            }
        }
        Ok(to)
    }
}

impl DraftState {
    pub(crate) fn write(self: &Arc<Self>, path: &str, bytes: &[u8]) -> Result<()> {
        let mut file = DraftFile::create(self, path, None)?;
        file.append(bytes)?;
        file.close()
    }
}

impl Write for DraftFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    /// Does nothing: no reader sees the file before the draft is staged.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for DraftFile {
    fn drop(&mut self) {
        // A file that a panic cut short stays open, so that the draft cannot be staged.
        if self.to.is_some() && !std::thread::panicking() {
            let _ = self.finish();
        }
    }
}
