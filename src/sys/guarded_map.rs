//! Files that are mapped without the risk of a crash. Where a disk fails or a file is cut short, the
//! kernel raises SIGBUS; the handler here puts a page of zeros there, which no checksum accepts.
//!
//! Any other SIGBUS goes to the handler that was there before. A program may also replace this one,
//! so every batch of reads asks whether it is still [`in_force`].
//!
//! A fault would also wait for the disk, so only pages that were just seen in memory are lent.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    mem::zeroed,
    ops::Range,
    ptr::{null, null_mut},
    sync::{
        OnceLock,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use memmap2::{Mmap, MmapOptions};

use super::prefetch::Upcoming;

/// Mapped pages are the page cache's, but some monitors count them as the process's memory.
const MAX_BYTES: u64 = 2 << 30;
const MAX_MAPS: usize = 1024;
/// The kernel is asked about so many bytes at a time, and its answer is believed for so many
/// milliseconds. That takes a hundredth of a core at most.
const STRETCH: usize = 2 << 20;
const BELIEVED_FOR: u64 = 1000;
const SMALLEST_PAGE: usize = 4096;

/// The start and the end of each mapping. A free entry starts at 0, and one in the making ends there.
static MAPS: [[AtomicUsize; 2]; MAX_MAPS] =
    [const { [const { AtomicUsize::new(0) }; 2] }; MAX_MAPS];
static BYTES: AtomicU64 = AtomicU64::new(0);
/// The action that ours replaced, and the size of a page.
static BEFORE: OnceLock<(libc::sigaction, usize)> = OnceLock::new();

/// Shows that the handler was in force, for this thread, a moment ago.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Guard {
    millis: u64,
}

pub(crate) struct GuardedMap {
    map: Mmap,
    entry: &'static [AtomicUsize; 2],
    /// For each stretch: twice the time until which it is known, plus one if it is all in memory.
    seen: Box<[AtomicU64]>,
}

impl GuardedMap {
    /// Of the first `len` bytes. `None` beyond the process's bounds.
    pub fn new(file: &File, len: u64) -> Option<Self> {
        let has_room = |bytes: u64| bytes.checked_add(len).filter(|&all| all <= MAX_BYTES);
        has_room(BYTES.load(SeqCst))?;
        // SAFETY: the bytes are only copied out, under a guard, and are checked after that. So it does
        // no harm if they change or are lost.
        let map = unsafe { MmapOptions::new().len(len as usize).map(file) }.ok()?;
        let start = map.as_ptr() as usize;
        let entry =
            MAPS.iter().find(|it| it[0].compare_exchange(0, start, SeqCst, SeqCst).is_ok())?;
        entry[1].store(start + map.len(), SeqCst);
        BYTES.fetch_add(len, SeqCst);
        let seen = map.chunks(STRETCH).map(|_| AtomicU64::new(0)).collect();
        Some(Self { map, entry, seen })
    }

    /// These bytes, if they are in memory. They may change at any time, so copy them before looking
    /// at them.
    pub fn get(&self, range: Range<usize>, guard: Guard) -> Option<&[u8]> {
        let mut stretches = range.start / STRETCH..range.end.div_ceil(STRETCH);
        self.map.get(range).filter(|_| stretches.all(|nth| self.is_in_memory(nth, guard)))
    }

    pub fn start(&self) -> Upcoming {
        self.map[..].into()
    }

    fn is_in_memory(&self, nth: usize, Guard { millis }: Guard) -> bool {
        let seen = self.seen[nth].load(Relaxed);
        if millis < seen / 2 {
            return seen % 2 == 1;
        }
        let (rest, mut pages) = (&self.map[nth * STRETCH..], [1_u8; STRETCH / SMALLEST_PAGE]);
        // SAFETY: the stretch is mapped and starts at a page, and `pages` has a byte for each of its.
        let failed = unsafe {
            libc::mincore(rest.as_ptr() as _, rest.len().min(STRETCH), pages.as_mut_ptr().cast())
        };
        let all = failed == 0 && pages.iter().fold(1, |all, page| all & page) == 1;
        self.seen[nth].store((millis + BELIEVED_FOR) * 2 + u64::from(all), Relaxed);
        all
    }
}

impl Drop for GuardedMap {
    fn drop(&mut self) {
        self.entry.iter().rev().for_each(|word| word.store(0, SeqCst));
        BYTES.fetch_sub(self.map.len() as u64, SeqCst);
    }
}

/// Installs the handler the first time.
pub(crate) fn in_force() -> Option<Guard> {
    static INSTALLED: AtomicUsize = AtomicUsize::new(0);
    if !cfg!(target_os = "linux") {
        return None;
    }
    let handler = on_bus_error as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as usize;
    // SAFETY: zeros are a valid action and set, each pointer is to a live value or null, and the
    // handler has the signature that its flags announce.
    unsafe {
        let (mut action, mut blocked): (libc::sigaction, libc::sigset_t) = (zeroed(), zeroed());
        libc::sigaction(libc::SIGBUS, null(), &mut action);
        // Nobody waits for this, since a fork may come in between.
        if INSTALLED.swap(1, SeqCst) == 0 {
            BEFORE.get_or_init(|| (action, libc::sysconf(libc::_SC_PAGESIZE) as usize));
            action = zeroed();
            (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_SIGINFO | libc::SA_ONSTACK);
            libc::sigaction(libc::SIGBUS, &action, null_mut());
            libc::sigaction(libc::SIGBUS, null(), &mut action);
        }
        // A fault ends a process whose thread blocks the signal.
        libc::pthread_sigmask(libc::SIG_BLOCK, null(), &mut blocked);
        let is_ours = action.sa_sigaction == handler && action.sa_flags & libc::SA_SIGINFO != 0;
        (is_ours && libc::sigismember(&blocked, libc::SIGBUS) == 0)
            .then(|| Guard { millis: super::runtime::now().as_millis() as u64 })
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Some((before, page)) = BEFORE.get() else { return };
    // SAFETY: only atomics and plain system calls are used, as a handler must. The page that is
    // replaced is within a mapping of ours, which the faulting thread keeps alive as it reads it.
    unsafe {
        // Python's `faulthandler` passes a signal on by raising it again, which leaves no address.
        let is_a_fault = info.as_ref().is_some_and(|info| info.si_code > 0);
        let address = if is_a_fault { (*info).si_addr() as usize } else { 0 };
        let has_it = |[start, end]: &[AtomicUsize; 2]| {
            let start = start.load(SeqCst);
            start > 0 && (start..end.load(SeqCst)).contains(&address)
        };
        let (start, flags) =
            (address - address % page, libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED);
        if MAPS.iter().any(has_it)
            && libc::mmap(start as _, *page, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED
        {
            return;
        }
        // A fault comes again by itself.
        libc::sigaction(signal, before, null_mut());
        if !is_a_fault {
            libc::raise(signal);
        }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn what_a_file_has_lost_reads_as_zeros() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; 1 << 20]).unwrap();
        let (map, guard) = (GuardedMap::new(&file, 1 << 20).unwrap(), in_force().unwrap());
        let bytes = map.get(0..1 << 20, guard).unwrap();
        file.set_len(1 << 16).unwrap();
        let copy = bytes.to_vec();
        assert_eq!(copy, [vec![7; 1 << 16], vec![0; 15 << 16]].concat());
        assert!(GuardedMap::new(&file, MAX_BYTES + 1).is_none());
    }

    #[test]
    fn only_what_was_lately_seen_in_memory_is_lent() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; 2 * STRETCH]).unwrap();
        let map = GuardedMap::new(&file, 2 * STRETCH as u64).unwrap();
        let is_lent = |range, millis| map.get(range, Guard { millis }).is_some();
        assert!(is_lent(STRETCH - 1..STRETCH + 1, 0) && !is_lent(0..2 * STRETCH + 1, 0));
        file.set_len(STRETCH as u64).unwrap();
        assert!(is_lent(0..STRETCH, BELIEVED_FOR) && !is_lent(0..STRETCH + 1, BELIEVED_FOR));
    }
}
