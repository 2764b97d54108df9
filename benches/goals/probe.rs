//! Memory and disk as the kernel counts them, and child processes whose memory is their own.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

/// The first argument of a child process. Its job and the job's arguments follow.
pub const CHILD: &str = "--child";
const INTERVAL: Duration = Duration::from_millis(10);

/// Runs a job in a new process, and returns the figures that it printed.
pub fn in_child<const N: usize>(arguments: &[&str]) -> [f64; N] {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.arg(CHILD).args(arguments).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{arguments:?} ended with {}", output.status);
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

/// Bytes of this process that are in memory and backed by no file.
pub fn private_memory() -> u64 {
    let status = fs::read_to_string("/proc/self/status").expect("measuring memory needs Linux");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// What `du` says, in bytes. Files may come and go meanwhile.
pub fn disk_use(path: &Path) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let mut bytes = found.blocks() * 512;
    if found.is_dir() {
        // Listed first, so that a file and the one made in its room are not both counted.
        let entries: Vec<_> = fs::read_dir(path).into_iter().flatten().flatten().collect();
        bytes += entries.iter().map(|entry| disk_use(&entry.path())).sum::<u64>();
    }
    bytes
}

/// The highest reading of `gauge` during `work`, and just after it.
pub fn peak(gauge: impl Fn() -> u64 + Sync, work: impl FnOnce()) -> u64 {
    thread::scope(|scope| {
        let ((working, done), gauge) = (mpsc::channel::<()>(), &gauge);
        let watcher = scope.spawn(move || {
            let mut peak = 0;
            while done.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = gauge().max(peak);
            }
            gauge().max(peak)
        });
        work();
        drop(working);
        watcher.join().unwrap()
    })
}
