//! Quicker ways to the page cache, for the platforms that have them.

use std::{fs::File, mem::MaybeUninit, os::fd::AsRawFd};

pub(crate) use self::platform::{announce, is_in_memory};

/// How far a read may go. A caller's own thread must not wait for a disk, which may hang.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Memory,
    Disk,
}

/// How a file system reads only what is in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) enum Peek {
    NoWait,
    /// It cannot be asked to, and is taken at its word: tmpfs, for one.
    Plain,
    /// Any call may wait for another process, as under FUSE.
    Never,
}

impl Peek {
    pub fn of(file: &File) -> Self {
        platform::peek(file)
    }

    /// Fills both buffers from `offset` on in one call, and says whether it did.
    pub fn read(
        self,
        reach: Reach,
        file: &File,
        offset: u64,
        head: &mut [u8],
        rest: &mut [MaybeUninit<u8>],
    ) -> bool {
        let parts = [(head.as_mut_ptr(), head.len()), (rest.as_mut_ptr().cast(), rest.len())]
            .map(|(base, iov_len)| libc::iovec { iov_base: base.cast(), iov_len });
        let (file, count) = (file.as_raw_fd(), 1 + libc::c_int::from(!rest.is_empty()));
        let read = match (reach, self) {
            (Reach::Memory, Self::Never) => return false,
            // SAFETY: each part is a buffer that is borrowed mutably, with its own length. The
            // offset is given as its low and its high word.
            #[cfg(target_os = "linux")]
            (Reach::Memory, Self::NoWait) => unsafe {
                let [file, count, low, high, flags]: [libc::c_long; 5] = [
                    file.into(),
                    count.into(),
                    offset as _,
                    (offset >> 32) as _,
                    libc::RWF_NOWAIT.into(),
                ];
                libc::syscall(libc::SYS_preadv2, file, parts.as_ptr(), count, low, high, flags)
                    as isize
            },
            // SAFETY: each part is a buffer that is borrowed mutably, with its own length.
            _ => unsafe { libc::preadv(file, parts.as_ptr(), count, offset as _) },
        };
        usize::try_from(read) == Ok(head.len() + rest.len())
    }
}

#[cfg(target_os = "linux")]
mod platform {
    use std::{fs::File, io::IoSliceMut, num::NonZeroU64};

    use rustix::{
        fs::{Advice, fadvise, fstatfs},
        io::{Errno, ReadWriteFlags, preadv2},
    };

    use super::Peek;

    pub fn peek(file: &File) -> Peek {
        match preadv2(file, &mut [IoSliceMut::new(&mut [0])], 0, ReadWriteFlags::NOWAIT) {
            _ if fstatfs(file)
                .is_ok_and(|it| it.f_type as u32 == libc::FUSE_SUPER_MAGIC as u32) =>
            {
                Peek::Never
            }
            Ok(_) | Err(Errno::AGAIN) => Peek::NoWait,
            Err(_) => Peek::Plain,
        }
    }

    /// Whether this byte can be read without the disk. A file system that cannot tell says yes.
    pub fn is_in_memory(file: &File, offset: u64) -> bool {
        preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT)
            != Err(Errno::AGAIN)
    }

    /// Starts to read these bytes into the page cache, and returns.
    pub fn announce(file: &File, offset: u64, len: u64) {
        // One call reads no more than the device's read-ahead or its largest request.
        const SURELY_READ: u64 = 128 << 10;
        for at in (0..len).step_by(SURELY_READ as usize) {
            let part = NonZeroU64::new(SURELY_READ.min(len - at));
            let _ = fadvise(file, offset + at, part, Advice::WillNeed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::fs::File;

    pub fn peek(_: &File) -> super::Peek {
        super::Peek::Plain
    }

    pub fn is_in_memory(_: &File, _: u64) -> bool {
        true
    }

    pub fn announce(_: &File, _: u64, _: u64) {}
}
