//! One read of a file, around the page cache.
//!
//! A second buffered read of a stuck page waits on the same page lock, and on NFS a direct read
//! waits for a buffered one. A hedge can therefore only win if every read is direct.

use std::{
    fs::{File, OpenOptions},
    io,
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use bytes::Bytes;

use super::{failure, version};
use crate::{
    Error, ErrorKind, Result,
    format::version::{as_written, serves},
    source::{Content, Request, rules},
};

#[cfg(target_os = "linux")]
const DIRECT: i32 = libc::O_DIRECT;
#[cfg(not(target_os = "linux"))]
const DIRECT: i32 = 0;

/// What direct reads need of address, offset and length. A file system that needs more refuses
/// the read, which then goes on buffered.
const ALIGN: usize = 4096;
/// Lustre's usual request size. Progress is reported, and a lost race noticed, between chunks.
const CHUNK: usize = 4 << 20;
/// Below this, a result is copied out of its buffer so that it does not pin the padding.
const SMALL: usize = 64 * ALIGN;

pub(super) fn read(
    path: &Path,
    request: &Request,
    abandoned: &dyn Fn() -> bool,
) -> Result<Content> {
    let fail = |cause: io::Error| failure("read", path, &cause);
    let mut reader = Reader::open(path).map_err(fail)?;
    let before = reader.file.metadata().map_err(fail)?;
    if !before.is_file() {
        return Err(Error::new(
            ErrorKind::NotFound,
            format_args!("{} is not a regular file; give the key of one", path.display()),
        ));
    }
    let found = version(&before);
    let found = match request.version.as_deref() {
        None | Some("") => found,
        Some(wanted) if serves(&found, wanted, request.range.is_some()) => wanted.to_owned(),
        Some(_) => return Err(rules::changed(path.display())),
    };
    let range = request.range.clone().unwrap_or(0..before.len());
    if range.is_empty() {
        return Ok(Content::new(Bytes::new()).with_version(found));
    }
    if range.end > before.len() {
        return Err(rules::too_short(path.display(), &range));
    }
    rules::check_length(range.end - range.start, path.display())?;

    let bytes = reader.read(&range, request, abandoned).map_err(fail)?;
    let after = reader.file.metadata().map_err(fail)?;
    match bytes {
        Some(bytes) if as_written(&version(&after)) == as_written(&found) => {
            Ok(Content::new(bytes).with_version(found).with_object_size(Some(after.len())))
        }
        _ => Err(rules::changed(path.display())),
    }
}

struct Reader {
    file: File,
    direct: bool,
}

impl Reader {
    fn open(path: &Path) -> io::Result<Self> {
        // Without O_NONBLOCK, opening a FIFO waits for a writer. Regular files ignore it.
        let open = |flags| {
            let flags = flags | libc::O_NONBLOCK | libc::O_NOCTTY;
            OpenOptions::new().read(true).custom_flags(flags).open(path)
        };
        match open(DIRECT) {
            Err(cause) if refuses_direct(&cause) => Ok(Self { file: open(0)?, direct: false }),
            file => Ok(Self { file: file?, direct: DIRECT != 0 }),
        }
    }

    /// `None` if the file ends too soon.
    fn read(
        &mut self,
        range: &Range<u64>,
        request: &Request,
        abandoned: &dyn Fn() -> bool,
    ) -> io::Result<Option<Bytes>> {
        let align = if self.direct { ALIGN } else { 1 };
        let lead = (range.start % align as u64) as usize;
        let first = range.start - lead as u64;
        let needed = (range.end - first) as usize;
        let padded = needed.next_multiple_of(align);
        let mut buffer = vec![0; padded + align - 1];
        let base = buffer.as_ptr().addr().wrapping_neg() % align;

        let mut filled = 0;
        while filled < needed {
            if abandoned() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            let chunk = &mut buffer[base + filled..base + padded.min(filled + CHUNK)];
            match self.file.read_at(chunk, first + filled as u64) {
                Ok(0) => return Ok(None),
                Ok(count) => {
                    filled += count;
                    request.advance(count as u64);
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                // Some file systems accept the flag and then refuse the read.
                Err(cause) if self.direct && refuses_direct(&cause) => {
                    rustix::fs::fcntl_setfl(&self.file, rustix::fs::OFlags::empty())?;
                    self.direct = false;
                }
                Err(cause) => return Err(cause),
            }
        }
        let wanted = base + lead..base + needed;
        Ok(Some(if wanted.len() < SMALL.min(buffer.len()) {
            Bytes::copy_from_slice(&buffer[wanted])
        } else {
            Bytes::from(buffer).slice(wanted)
        }))
    }
}

fn refuses_direct(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP))
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, fs, io::Write};

    use super::*;

    fn file_of_three_chunks() -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(3 * CHUNK as u64).unwrap();
        file
    }

    #[test]
    fn a_file_written_during_the_read_is_changed() {
        let file = file_of_three_chunks();
        let append = || {
            fs::File::options().append(true).open(&file).unwrap().write_all(b"more").unwrap();
            false
        };
        let error = read(file.path(), &Request::new("a"), &append).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Changed);
    }

    #[test]
    fn a_long_read_reports_progress_and_stops_when_abandoned() {
        let (file, request, asked) = (file_of_three_chunks(), Request::new("a"), Cell::new(false));
        assert!(read(file.path(), &request, &|| asked.replace(true)).is_err());
        assert_eq!(request.received(), CHUNK as u64);
    }
}
