//! Quicker ways to the page cache, for the platforms that have them.

pub(crate) use self::platform::{announce, is_in_memory};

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

    pub fn announce(_: &File, _: u64, _: u64) {}
}
