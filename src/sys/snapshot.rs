//! A file's bytes in memory, where nothing that happens to the file can reach them.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use bytes::Bytes;

/// From this size on, they are kept out of the heap.
#[cfg(target_os = "linux")]
const LARGE: u64 = 1 << 20;

/// A copy of a file, which forked children share. The file itself is not mapped, since reading a
/// mapping of one that was cut short, or whose server is gone, kills the process.
pub(crate) fn load_file(path: &Path) -> io::Result<Bytes> {
    let mut file = File::open(path)?;
    #[cfg(target_os = "linux")]
    {
        use rustix::{fs::MemfdFlags, process::Resource};
        // A file in memory counts against `ulimit -f` too.
        let limit = rustix::process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        if (LARGE..limit).contains(&file.metadata()?.len()) {
            let mut copy =
                File::from(rustix::fs::memfd_create("tailcut-manifest", MemfdFlags::CLOEXEC)?);
            io::copy(&mut file, &mut copy)?;
            return map_unnamed(&copy);
        }
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes.into())
}

/// The bytes of a file that tailcut has written and that has no name, shared with every process
/// that maps it.
pub(crate) fn map_unnamed(file: &File) -> io::Result<Bytes> {
    // SAFETY: no other program can open a file without a name, and tailcut writes such a one only
    // before it is mapped.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(file)? }))
}
