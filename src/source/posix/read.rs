//! One read of a file, around the page cache.
//!
//! A second buffered read of a stuck page waits on the same page lock, and on NFS a direct read
//! waits for a buffered one. A hedge can therefore only win if every read is direct.

use std::{
    fs::{File, OpenOptions},
    io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use bytes::Bytes;
use memmap2::{MmapMut, MmapOptions};

use super::{
    errors::failure,
    metadata::{nanos, version},
};
use crate::{
    Error, ErrorKind, Result,
    format::stored::version::{as_written, serves},
    source::{Content, Request, rules},
    sys::Buffers,
    sys::pool::Abandoned,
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

pub(super) fn read(path: &Path, request: &Request, abandoned: Abandoned<'_>) -> Result<Content> {
    let fail = |cause: io::Error| failure("read", path, &cause);
    let (file, direct) = open(path).map_err(fail)?;
    let before = file.metadata().map_err(fail)?;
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
    let length = range.end - range.start;
    rules::check_length(length, path.display())?;
    request.admit(length + length.min(CHUNK as u64))?;

    let bytes = read_range(&file, direct, &range, request, abandoned).map_err(fail)?;
    let after = file.metadata().map_err(fail)?;
    match bytes {
        Some(bytes) if as_written(&version(&after)) == as_written(&found) => {
            let modified = Some(nanos(after.mtime(), after.mtime_nsec()));
            Ok(Content {
                version: found,
                object_size: Some(after.len()),
                modified,
                ..Content::new(bytes)
            })
        }
        _ => Err(rules::changed(path.display())),
    }
}

/// With whether its reads are direct.
fn open(path: &Path) -> io::Result<(File, bool)> {
    // Without O_NONBLOCK, opening a FIFO waits for a writer. Regular files ignore it.
    let open = |flags| {
        let flags = flags | libc::O_NONBLOCK | libc::O_NOCTTY;
        OpenOptions::new().read(true).custom_flags(flags).open(path)
    };
    match open(DIRECT) {
        Err(cause) if refuses_direct(&cause) => Ok((open(0)?, false)),
        file => Ok((file?, DIRECT != 0)),
    }
}

/// `None` if the file ends too soon.
fn read_range(
    file: &File,
    mut direct: bool,
    range: &Range<u64>,
    request: &Request,
    abandoned: Abandoned<'_>,
) -> io::Result<Option<Bytes>> {
    let wanted = (range.end - range.start) as usize;
    let mut bytes = Buffers::shared().take(wanted).ok_or(io::ErrorKind::OutOfMemory)?;
    let mut buffer = buffer_for(range)?;
    while bytes.len() < wanted {
        if abandoned() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let at = range.start + bytes.len() as u64;
        let align = if direct { ALIGN } else { 1 };
        let lead = (at % align as u64) as usize;
        let needed = lead + (range.end - at) as usize;
        let len = needed.next_multiple_of(align).min(buffer.len());
        match file.read_at(&mut buffer[..len], at - lead as u64) {
            Ok(count) if count <= lead => return Ok(None),
            Ok(count) => {
                bytes.extend_from_slice(&buffer[lead..count.min(needed)]);
                request.advance(count as u64);
            }
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            // Some file systems accept the flag and then refuse the read.
            Err(cause) if direct && refuses_direct(&cause) => {
                rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::empty())?;
                direct = false;
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(Some(Buffers::shared().lend(bytes)))
}

/// Aligned memory for one chunk of `range`, which a forked child does not inherit. By `open(2)`, a
/// fork during a direct read into the heap can corrupt both processes.
fn buffer_for(range: &Range<u64>) -> io::Result<MmapMut> {
    let len = (range.end - range.start + range.start % ALIGN as u64) as usize;
    let buffer =
        MmapOptions::new().len(len.next_multiple_of(ALIGN).min(CHUNK)).populate().map_anon()?;
    #[cfg(target_os = "linux")]
    buffer.advise(memmap2::Advice::DontFork)?;
    Ok(buffer)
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

    #[cfg(target_os = "linux")]
    #[test]
    fn a_child_inherits_what_was_read_but_not_the_memory_that_the_device_writes_to() {
        let is_inherited = |bytes: &[u8]| {
            // SAFETY: the child makes two system calls, neither of which touches memory, and the
            // parent waits for that child alone.
            unsafe {
                let size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
                let page = bytes.as_ptr().map_addr(|at| at / size * size);
                let (child, mut status) = (libc::fork(), 0);
                if child == 0 {
                    libc::_exit(libc::madvise(page.cast_mut().cast(), 1, libc::MADV_NORMAL));
                }
                assert_eq!(libc::waitpid(child, &mut status, 0), child);
                status == 0
            }
        };
        assert!(!is_inherited(&buffer_for(&(5..9000)).unwrap()));
        let file = file_of_three_chunks();
        assert!(is_inherited(&read(file.path(), &Request::new("a"), &|| false).unwrap().bytes));
    }

    #[test]
    fn a_range_is_exact_wherever_it_starts_and_ends() {
        let content: Vec<u8> = (0..=250).cycle().take(CHUNK + 2 * ALIGN + 7).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &content).unwrap();
        for start in [0, 1, ALIGN - 1, ALIGN] {
            for end in [ALIGN + 1, CHUNK, CHUNK + 1, content.len()] {
                let mut request = Request::new("a");
                request.range = Some(start as u64..end as u64);
                let bytes = read(file.path(), &request, &|| false).unwrap().bytes;
                assert!(bytes == content[start..end], "{start}..{end}");
            }
        }
    }

    #[test]
    fn a_long_read_reports_progress_and_stops_when_abandoned() {
        let (file, progress) = (file_of_three_chunks(), crate::source::Progress::default());
        let (request, asked) = (progress.clone().read("a", None), Cell::new(false));
        assert!(read(file.path(), &request, &|| asked.replace(true)).is_err());
        assert_eq!(progress.moved(), CHUNK as u64);
    }
}
