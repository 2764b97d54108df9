//! The catalogue on RocksDB.

use std::{io, path::Path};

use rocksdb::{BlockBasedOptions, Cache, DB, DBCompressionType, LogLevel, Options};

use super::{Entries, KeyValue};

const BUFFER: usize = 4 << 20;

pub(crate) fn open(path: &Path) -> io::Result<DB> {
    let mut table = BlockBasedOptions::default();
    table.set_block_cache(&Cache::new_lru_cache(BUFFER));
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&table);
    options.set_write_buffer_size(BUFFER);
    options.set_max_open_files(32);
    // Digests do not compress.
    options.set_compression_type(DBCompressionType::None);
    options.set_log_level(LogLevel::Header);
    options.set_keep_log_file_num(1);
    options.set_stats_dump_period_sec(0);
    // Reserved space would count against the capacity: tens of MiB for an empty catalogue.
    let options =
        options.get_options_from_string("allow_fallocate=false").map_err(io::Error::other)?;
    DB::open(&options, path).map_err(io::Error::other)
}

impl KeyValue for DB {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        DB::get(self, key).map_err(io::Error::other)
    }

    fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        DB::put(self, key, value).map_err(io::Error::other)
    }

    fn remove(&self, key: &[u8]) -> io::Result<()> {
        self.delete(key).map_err(io::Error::other)
    }

    fn flush(&self) -> io::Result<()> {
        self.flush_wal(true).map_err(io::Error::other)
    }

    fn scan(&self, from: &[u8]) -> Entries<'_> {
        let entries = self.iterator(rocksdb::IteratorMode::From(from, rocksdb::Direction::Forward));
        let owned = |(key, value): (Box<[u8]>, Box<[u8]>)| (key.into_vec(), value.into_vec());
        Box::new(entries.map(move |entry| entry.map(owned).map_err(io::Error::other)))
    }
}
