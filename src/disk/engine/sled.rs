//! The catalogue on sled.

use std::{io, path::Path, thread, time::Duration};

use super::{Entries, KeyValue};

/// sled grows its file by whole segments, and the default of 512 KiB would crowd out a small cache.
/// It refuses to open a folder that was made with another size.
const SEGMENT: usize = 16 << 10;
const PAGE_CACHE: u64 = 4 << 20;

pub(crate) fn open(path: &Path) -> io::Result<sled::Db> {
    let open = || {
        let config =
            sled::Config::new().path(path).segment_size(SEGMENT).cache_capacity(PAGE_CACHE);
        // sled panics on some kinds of damage.
        crate::sys::panics::catch_quietly(|| config.open())
            .map_err(|_| io::Error::other("sled could not read it"))?
            .map_err(io::Error::from)
    };
    // The threads of the last owner's sled let go of its lock a moment after it was dropped.
    for _ in 0..800 {
        match open() {
            Err(error) if error.to_string().contains("could not acquire lock") => {
                thread::sleep(Duration::from_millis(10))
            }
            result => return result,
        }
    }
    open()
}

impl KeyValue for sled::Db {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(sled::Tree::get(self, key)?.map(|value| value.to_vec()))
    }

    fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        Ok(self.insert(key, value).map(drop)?)
    }

    fn remove(&self, key: &[u8]) -> io::Result<()> {
        Ok(sled::Tree::remove(self, key).map(drop)?)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(sled::Tree::flush(self).map(drop)?)
    }

    fn scan(&self, from: &[u8]) -> Entries<'_> {
        let owned = |(key, value): (sled::IVec, sled::IVec)| (key.to_vec(), value.to_vec());
        Box::new(self.range(from..).map(move |entry| Ok(owned(entry?))))
    }
}
