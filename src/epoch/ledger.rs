//! The ledger's file.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::timing::Unwritten;
use crate::{
    Error, Result,
    format::ledger::{Ledger, Line, MAX_LINE, START, trim},
};

pub(super) struct LedgerFile {
    file: File,
    path: PathBuf,
    /// The last write failed, and may have left half a line.
    torn: bool,
    /// Each item's class.
    labels: Option<Arc<[u64]>>,
    pub unwritten: Option<Unwritten>,
}

/// `{rank}` in a path stands for the rank.
pub fn for_rank(path: &Path, rank: u64) -> PathBuf {
    path.to_str()
        .map_or_else(|| path.to_owned(), |text| text.replace("{rank}", &rank.to_string()).into())
}

impl LedgerFile {
    /// Opens a ledger to add to it. Any other file is left alone.
    pub fn open(path: &Path, rank: u64, labels: Option<Arc<[u64]>>) -> Result<Self> {
        let path = for_rank(path, rank);
        let failed =
            |error| Error::io(format_args!("cannot write the ledger {}", path.display()), &error);
        path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(failed)?;
        let mut file =
            OpenOptions::new().read(true).append(true).create(true).open(&path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len();
        if len > 0 {
            let (mut start, mut end) = (vec![0; len.min(64) as usize], [0]);
            file.read_exact_at(&mut start, 0)
                .and_then(|()| file.read_exact_at(&mut end, len - 1))
                .map_err(failed)?;
            if trim(&start).is_empty() || !trim(&start).iter().zip(START).all(|(a, b)| a == b) {
                return Err(Error::invalid(format_args!(
                    "{} exists and is not a ledger; choose another name",
                    path.display()
                )));
            }
            if end != *b"\n" {
                file.write_all(b"\n").map_err(failed)?;
            }
        }
        Ok(Self { file, path, torn: false, labels, unwritten: None })
    }

    pub fn labels(&self, items: [u64; 2]) -> Option<[u64; 2]> {
        self.labels.as_ref().map(|labels| items.map(|item| labels[item as usize]))
    }

    /// In one write, so that the ranks of a node can share a file.
    pub fn append(&mut self, lines: &[Line]) -> Result<()> {
        let mut write = || {
            let mut text = if self.torn { vec![b'\n'] } else { Vec::new() };
            for line in lines {
                serde_json::to_writer(&mut text, line)?;
                text.push(b'\n');
            }
            self.file.write_all(&text)
        };
        let written = write();
        self.torn = written.is_err();
        written.map_err(|error: io::Error| {
            Error::io(format_args!("cannot write the ledger {}", self.path.display()), &error)
        })
    }
}

pub(super) fn read(path: &Path) -> Result<Ledger> {
    let failed =
        |error| Error::io(format_args!("cannot read the ledger {}", path.display()), &error);
    let mut file = BufReader::new(File::open(path).map_err(failed)?);
    let (mut ledger, mut line) = (Ledger::default(), Vec::new());
    while (&mut file).take(MAX_LINE).read_until(b'\n', &mut line).map_err(failed)? > 0 {
        ledger.read(&line).map_err(|error| {
            Error::new(error.kind(), format_args!("{} {error}", path.display()))
        })?;
        line.clear();
    }
    Ok(ledger)
}
