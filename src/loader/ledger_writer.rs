//! Writes a ledger on a thread of its own, so that its disk can neither stall nor end the training.

use std::{
    fmt::Display,
    fs::{File, OpenOptions},
    io::{self, Seek, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::{
    disk::survive_file_size_limit,
    format::stored::ledger::{CUT_SHORT, Line},
    message::error::one_line,
    sys::Lock,
};

/// The most lines that wait for the disk.
const MAX_WAITING: usize = 1 << 16;
/// The loader's end waits this long for the disk.
const CLOSE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct LineQueue {
    lines: Vec<Line>,
    /// Lines that belong after these were dropped. None is taken until these are gone.
    overflowed: bool,
    /// When the oldest of `lines` came, and the oldest of those that are being written.
    waiting_since: Option<Instant>,
    writing_since: Option<Instant>,
    closed: bool,
}

impl LineQueue {
    fn oldest(&self) -> Option<Instant> {
        self.writing_since.or(self.waiting_since)
    }
}

struct Shared {
    path: PathBuf,
    queue: Mutex<LineQueue>,
    changed: Condvar,
}

pub(super) struct Writer(Arc<Shared>);

impl Writer {
    /// `torn` says that the file ends in half a line.
    pub fn start(file: File, path: PathBuf, torn: bool) -> io::Result<Self> {
        survive_file_size_limit();
        let shared = Arc::new(Shared { path, queue: Mutex::default(), changed: Condvar::new() });
        let writer =
            WriterThread { shared: shared.clone(), file, torn, mark_at: None, is_cut: false };
        std::thread::Builder::new().name("tailcut-ledger".into()).spawn(|| writer.run())?;
        Ok(Self(shared))
    }

    pub fn append(&self, lines: Vec<Line>) {
        if lines.is_empty() {
            return;
        }
        let mut queue = self.0.queue.locked();
        if queue.overflowed {
            return;
        }
        if queue.lines.len() >= MAX_WAITING {
            queue.overflowed = true;
            drop(queue);
            return report(&self.0.path, "its disk does not keep up");
        }
        queue.waiting_since.get_or_insert_with(Instant::now);
        queue.lines.extend(lines);
        self.0.changed.notify_all();
    }

    /// Waits for what has been appended, until the oldest of it is this old.
    pub fn flush(&self, age: Duration) {
        let queue = self.0.queue.locked();
        let patience = queue.oldest().map_or(age, |since| age.saturating_sub(since.elapsed()));
        self.is_written_within(queue, patience);
    }

    fn is_written_within(&self, queue: MutexGuard<'_, LineQueue>, patience: Duration) -> bool {
        let waited = self.0.changed.wait_timeout_while(queue, patience, |q| q.oldest().is_some());
        waited.is_ok_and(|(queue, _)| queue.oldest().is_none())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut queue = self.0.queue.locked();
        queue.closed = true;
        self.0.changed.notify_all();
        if !self.is_written_within(queue, CLOSE) {
            report(&self.0.path, "its disk does not answer");
        }
    }
}

fn report(path: &Path, cause: impl Display) {
    tracing::error!(
        "the ledger {} is cut short: {cause}; the training goes on, but this epoch cannot be replayed",
        one_line(&path.to_string_lossy())
    );
}

/// The thread's side.
struct WriterThread {
    shared: Arc<Shared>,
    file: File,
    /// The file may end in half a line.
    torn: bool,
    /// Where the latest epoch's line has room for the mark.
    mark_at: Option<u64>,
    /// Lines of this pass are missing, so the rest of it would mislead.
    is_cut: bool,
}

impl WriterThread {
    fn run(mut self) {
        let shared = self.shared.clone();
        loop {
            let is_idle = |queue: &mut LineQueue| queue.lines.is_empty() && !queue.closed;
            let woken = shared.changed.wait_while(shared.queue.locked(), is_idle);
            let mut queue = woken.unwrap_or_else(PoisonError::into_inner);
            let (lines, overflowed) =
                (std::mem::take(&mut queue.lines), std::mem::take(&mut queue.overflowed));
            if lines.is_empty() {
                return;
            }
            queue.writing_since = queue.waiting_since.take();
            drop(queue);

            // An epoch's line goes by itself, so that its end is known.
            let begins = |line: &Line| matches!(line, Line::Epoch { .. });
            for lines in lines.chunk_by(|one, next| !begins(one) && !begins(next)) {
                if self.is_cut && !begins(&lines[0]) {
                    continue;
                }
                match self.write(lines, begins(&lines[0])) {
                    Ok(()) => self.is_cut = false,
                    Err(_) if self.is_cut => {}
                    Err(error) => {
                        report(&shared.path, error);
                        self.cut();
                    }
                }
            }
            if overflowed {
                self.cut();
            }
            shared.queue.locked().writing_since = None;
            shared.changed.notify_all();
        }
    }

    /// In one write, so that the ranks of a node can share a file.
    fn write(&mut self, lines: &[Line], begins_a_pass: bool) -> io::Result<()> {
        let mut text = if self.torn { vec![b'\n'] } else { Vec::new() };
        for line in lines {
            serde_json::to_writer(&mut text, line)?;
            if begins_a_pass {
                text.extend(&room_for_the_mark()[1..]);
            }
            text.push(b'\n');
        }
        self.torn = true;
        self.file.write_all(&text)?;
        self.torn = false;
        if begins_a_pass {
            let end = self.file.stream_position().ok();
            self.mark_at = end.and_then(|end| end.checked_sub(CUT_SHORT.len() as u64 + 1));
        }
        Ok(())
    }

    /// Marks the epoch's line, in place: a full disk takes nothing new. The failure has been
    /// reported, so one of this needs no second report.
    fn cut(&mut self) {
        self.is_cut = true;
        let Some(at) = self.mark_at.take() else { return };
        // A file that is open for appending writes at its end, whatever the offset.
        let Ok(file) = OpenOptions::new().read(true).write(true).open(&self.shared.path) else {
            return;
        };
        let mut found = room_for_the_mark();
        if file.read_exact_at(&mut found, at).is_ok() && found == room_for_the_mark() {
            _ = file.write_all_at(CUT_SHORT, at);
        }
    }
}

/// How an epoch's line ends until it is marked.
fn room_for_the_mark() -> [u8; CUT_SHORT.len()] {
    std::array::from_fn(|at| if at == 0 { b'}' } else { b' ' })
}
