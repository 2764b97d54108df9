//! Quicker ways to the page cache, for the platforms that have them.

pub(crate) use self::platform::{announce, gather, is_in_memory};

/// Asks for the first page's worth of these bytes, after which the processor follows by itself.
pub(crate) fn preload(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64).take(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has this instruction, which changes nothing and cannot fault.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    let _ = bytes;
}

#[cfg(target_os = "linux")]
mod platform {
    use std::{fs::File, io::IoSliceMut, num::NonZeroU64};

    use rustix::{
        fs::{Advice, fadvise},
        io::{Errno, ReadWriteFlags, preadv2},
    };

    /// Whether this byte can be read without the disk. A file system that cannot tell says yes.
    pub fn is_in_memory(file: &File, offset: u64) -> bool {
        preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT)
            != Err(Errno::AGAIN)
    }

    /// Fills each piece from its address in a mapped file, and says whether that worked. The kernel
    /// does the copying, so a page that cannot be read is a failure and no SIGBUS.
    pub fn gather<const N: usize>(
        mut starts: impl Iterator<Item = *const u8>,
        pieces: &mut [[u8; N]],
    ) -> bool {
        let span =
            |base: *const u8, iov_len| libc::iovec { iov_base: base.cast_mut().cast(), iov_len };
        let process = std::process::id() as libc::pid_t;
        pieces.chunks_mut(libc::UIO_MAXIOV as usize).all(|pieces| {
            let from: Vec<_> = starts.by_ref().take(pieces.len()).map(|at| span(at, N)).collect();
            let to = span(pieces.as_mut_ptr().cast(), size_of_val(pieces));
            // SAFETY: the process is this one, and all that is written is `pieces`, which is
            // borrowed mutably. The kernel checks what it reads.
            let copied = unsafe {
                libc::process_vm_writev(process, from.as_ptr(), from.len() as _, &to, 1, 0)
            };
            usize::try_from(copied) == Ok(to.iov_len)
        })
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

    pub fn is_in_memory(_: &File, _: u64) -> bool {
        true
    }

    pub fn gather<const N: usize>(_: impl Iterator<Item = *const u8>, _: &mut [[u8; N]]) -> bool {
        false
    }

    pub fn announce(_: &File, _: u64, _: u64) {}
}
