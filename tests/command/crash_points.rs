//! Stops a command before each change that it makes to a folder, and works out what a kill or a
//! power cut would leave there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

/// Files by path, with `None` for a folder.
pub type Tree = BTreeMap<PathBuf, Option<Vec<u8>>>;

#[derive(Debug, Clone, Copy)]
pub enum Loss {
    /// As after a kill.
    Nothing,
    /// A power cut that keeps new names, but no bytes that were not synced.
    Bytes,
    /// A power cut that keeps only what was synced.
    NamesAndBytes,
}

/// What has been synced, by inode.
#[derive(Default)]
pub struct Disk {
    files: BTreeMap<u64, Vec<u8>>,
    folders: BTreeMap<u64, Vec<Entry>>,
    /// Kept open, so that no inode's number is used again.
    seen: BTreeMap<u64, File>,
}

#[derive(Clone)]
struct Entry {
    name: String,
    inode: u64,
    is_folder: bool,
}

impl Disk {
    /// Takes all that is below `path` to be synced.
    pub fn sync_all(&mut self, path: &Path) {
        self.sync(path);
        entries(path).iter().for_each(|entry| self.sync_all(&path.join(&entry.name)));
    }

    fn sync(&mut self, path: &Path) {
        let found = path.metadata().unwrap();
        if found.is_file() {
            self.files.insert(found.ino(), fs::read(path).unwrap());
            return;
        }
        for entry in entries(path) {
            self.seen.insert(entry.inode, File::open(path.join(entry.name)).unwrap());
        }
        self.folders.insert(found.ino(), entries(path));
    }

    /// What is left of the folder `name` in `root`.
    pub fn left(&self, root: &Path, name: &str, loss: Loss) -> Tree {
        let mut tree = Tree::new();
        self.walk(root, root.metadata().unwrap().ino(), Path::new(""), loss, &mut tree);
        tree.retain(|path, _| path.starts_with(name));
        tree
    }

    fn walk(&self, root: &Path, inode: u64, folder: &Path, loss: Loss, tree: &mut Tree) {
        let inside = match loss {
            Loss::NamesAndBytes => self.folders.get(&inode).cloned().unwrap_or_default(),
            _ => entries(&root.join(folder)),
        };
        for entry in inside {
            let path = folder.join(&entry.name);
            let bytes = (!entry.is_folder).then(|| match loss {
                Loss::Nothing => fs::read(root.join(&path)).unwrap(),
                _ => self.files.get(&entry.inode).cloned().unwrap_or_default(),
            });
            if entry.is_folder {
                self.walk(root, entry.inode, &path, loss, tree);
            }
            tree.insert(path, bytes);
        }
    }

    /// Runs `command` to its end, and calls `step` before each of its changes below `root`.
    pub fn step_through(&mut self, mut command: Command, root: &Path, mut step: impl FnMut(&Self)) {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| trace(libc::PTRACE_TRACEME, 0, 0, 0).map(drop)) };
        let process = command.stdout(Stdio::null()).spawn().unwrap().id() as i32;
        wait(process);
        let options =
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_EXITKILL;
        trace(libc::PTRACE_SETOPTIONS, process, 0, options as usize).unwrap();
        let (mut thread, mut signal, mut known) = (process, 0, BTreeSet::from([process]));
        loop {
            // A thread may have gone with its process.
            let _ = trace(libc::PTRACE_SYSCALL, thread, 0, signal);
            let status;
            (thread, status) = wait(-1);
            if thread == process && !libc::WIFSTOPPED(status) {
                assert_eq!(status, 0);
                return step(self);
            }
            let is_new = known.insert(thread);
            signal = match libc::WSTOPSIG(status) {
                stop if is_new || stop & 0x7f == libc::SIGTRAP || !libc::WIFSTOPPED(status) => 0,
                other => other as usize,
            };
            let Some((call, path)) = change(thread, root) else { continue };
            step(self);
            // No other change begins until this one has ended.
            if trace(libc::PTRACE_SYSCALL, thread, 0, 0).is_ok() {
                wait(thread);
            }
            if [libc::SYS_fsync, libc::SYS_fdatasync].contains(&call) {
                self.sync(&path);
            }
        }
    }
}

/// The call that `thread` is about to make, if it may change files, and its descriptor's path.
fn change(thread: i32, root: &Path) -> Option<(i64, PathBuf)> {
    // The kernel's `ptrace_syscall_info`: the kind of stop first, the call's number fourth.
    let mut info = [0u64; 11];
    trace(0x420e, thread, size_of_val(&info), info.as_mut_ptr() as usize).ok()?;
    let (is_entry, call, arguments) = (info[0].to_ne_bytes()[0] == 1, info[3] as i64, &info[4..]);
    let descriptor = PathBuf::from(format!("/proc/{thread}/fd/{}", arguments[0] as i32));
    #[cfg(target_arch = "x86_64")]
    let older =
        [libc::SYS_mkdir, libc::SYS_rename, libc::SYS_link, libc::SYS_unlink, libc::SYS_rmdir];
    #[cfg(not(target_arch = "x86_64"))]
    let older: [i64; 0] = [];
    let changes = match call {
        _ if !is_entry => false,
        libc::SYS_openat => arguments[2] as i32 & libc::O_CREAT != 0,
        libc::SYS_mkdirat | libc::SYS_renameat | libc::SYS_renameat2 => true,
        libc::SYS_linkat | libc::SYS_unlinkat | libc::SYS_copy_file_range => true,
        libc::SYS_write
        | libc::SYS_pwrite64
        | libc::SYS_ftruncate
        | libc::SYS_fsync
        | libc::SYS_fdatasync => descriptor.read_link().is_ok_and(|path| path.starts_with(root)),
        _ => older.contains(&call),
    };
    changes.then_some((call, descriptor))
}

/// The catalogue is left out: it may be lost at any time, and changes all the time.
fn entries(folder: &Path) -> Vec<Entry> {
    let entry = |entry: fs::DirEntry| {
        let (name, found) = (entry.file_name().into_string().unwrap(), entry.metadata().ok()?);
        let counts = (found.is_file() || found.is_dir()) && !name.starts_with("catalogue-");
        counts.then(|| Entry { name, inode: found.ino(), is_folder: found.is_dir() })
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(entry).collect()
}

/// Makes `root` hold these trees and nothing else of theirs.
pub fn restore(root: &Path, names: &[&str], trees: &[&Tree]) {
    names.iter().for_each(|name| drop(fs::remove_dir_all(root.join(name))));
    for (path, bytes) in trees.iter().copied().flatten() {
        match bytes {
            None => fs::create_dir(root.join(path)).unwrap(),
            Some(bytes) => fs::write(root.join(path), bytes).unwrap(),
        }
    }
}

fn trace(request: libc::c_uint, thread: i32, address: usize, data: usize) -> std::io::Result<()> {
    // SAFETY: only the request for a call's details writes, and it is given its buffer's size.
    match unsafe { libc::ptrace(request, thread, address, data) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Only for this thread's own, so that other tests' commands are left alone.
fn wait(thread: i32) -> (i32, i32) {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    let found = unsafe { libc::waitpid(thread, &mut status, libc::__WALL | libc::__WNOTHREAD) };
    assert!(found > 0, "{}", std::io::Error::last_os_error());
    (found, status)
}
