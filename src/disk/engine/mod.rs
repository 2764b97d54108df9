//! The key-value engines that can hold the catalogue.

#[cfg(feature = "rocksdb")]
pub(super) mod rocksdb;
pub(super) mod sled;

use std::{io, str::FromStr};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The engine that holds a cache folder's catalogue. Sample bytes are in plain files either way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Engine {
    /// Pure Rust.
    #[default]
    Sled,
    /// Needs the `rocksdb` cargo feature.
    RocksDb,
}

type Entries<'a> = Box<dyn Iterator<Item = io::Result<(Vec<u8>, Vec<u8>)>> + 'a>;

pub(super) trait KeyValue: Send {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
    fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()>;
    fn remove(&self, key: &[u8]) -> io::Result<()>;
    /// Makes every change so far survive a crash.
    fn flush(&self) -> io::Result<()>;
    /// Keys and values in order, from this key on.
    fn scan(&self, from: &[u8]) -> Entries<'_>;
}

impl Engine {
    pub(super) fn check_built(self) -> Result<()> {
        if self == Self::RocksDb && !cfg!(feature = "rocksdb") {
            return Err(Error::invalid(
                "this tailcut was built without RocksDB; build it with the cargo feature \"rocksdb\", or use a sled cache folder",
            ));
        }
        Ok(())
    }
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        [Self::Sled, Self::RocksDb]
            .into_iter()
            .find(|engine| text.eq_ignore_ascii_case(&engine.to_string()))
            .ok_or_else(|| {
                Error::invalid(format_args!("there is no engine \"{text}\"; use sled or rocksdb"))
            })
    }
}
