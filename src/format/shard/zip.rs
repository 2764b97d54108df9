//! Zip archives: each member is a sample, found by the central directory and read where it lies.
//!
//! The detail is the rows in the order of their names, as [`ShardIndex::by_name`] says, and then
//! each row's [`Member`].

use std::{
    io::{self, BufReader, Read, Seek, SeekFrom},
    ops::Range,
};

use ::zip::{CompressionMethod, ZipArchive, read::ZipFileEntry, result::ZipError};
use bytes::{BufMut, Bytes};
use indexmap::IndexMap;

use super::{
    Layout, ShardBytes, ShardIndex, cut_short, damaged, ffrecord, input, limits, stale_index,
};
use crate::{
    Error, Result,
    format::{array, folder::names::is_hidden, keys::is_litter, u64_at},
};

/// The fixed part of the header before each member. Two texts of up to 64 KiB follow.
pub(crate) const HEADER: u64 = 30;
const LONGEST_HEADER: u64 = HEADER + 2 * u16::MAX as u64;
/// The most that a data descriptor takes.
const DESCRIPTOR: u64 = 24;
const BY_NAME: usize = 4;
const MEMBER: usize = 17;
/// The archive's end is read in one request of the first size, and its directory in the second.
const TAIL: u64 = 128 << 10;
const DIRECTORY: u64 = 16 << 20;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Member {
    /// Its bytes in the archive, and as a file.
    stored: u64,
    pub size: u64,
    pub is_deflated: bool,
}

impl Member {
    pub fn at(detail: &[u8], row: u64) -> Option<Self> {
        let members = &detail[detail.len() / (BY_NAME + MEMBER) * BY_NAME..];
        let bytes = members.get(usize::try_from(row).ok()?.checked_mul(MEMBER)?..)?;
        let is_deflated = *bytes.get(16)? != 0;
        Some(Self { stored: u64_at(bytes, 0)?, size: u64_at(bytes, 8)?, is_deflated })
    }

    fn is_too_large(self) -> bool {
        self.stored.max(self.size) > limits::SAMPLE.most
    }
}

struct Listed {
    start: u64,
    crc: u32,
    member: Member,
}

pub(super) fn index(shard: &dyn ShardBytes) -> Result<ShardIndex> {
    let mut failure = None;
    let end = ArchiveEnd { shard, at: 0, held: (0, Bytes::new()), read: 0, failure: &mut failure };
    let opened = ZipArchive::new(BufReader::with_capacity(4096, end));
    let opened = opened.map(|it| (it.central_directory_start(), it.metadata()));
    let (directory, entries) = failure.map_or_else(|| opened.map_err(unreadable), Err)?;
    limits::LISTED.check(entries.len() as u64, directory)?;

    // Of two members of one name the later counts, as it does when the archive is unpacked.
    let (mut listed, mut starts) = (IndexMap::new(), vec![directory]);
    for nth in 0..entries.len() {
        let entry = entries.entry(nth).map_err(unreadable)?;
        starts.push(entry.header_start());
        listed.extend(list(&entry)?);
    }
    starts.sort_unstable();
    listed.sort_unstable_by(|_, a, _, b| a.start.cmp(&b.start));

    let (mut ranges, mut members) = (Vec::<Range<u64>>::new(), Vec::new());
    for (name, &Listed { start, member, .. }) in &listed {
        let next = starts.get(starts.partition_point(|&other| other <= start)).copied();
        let data_end = start.saturating_add(HEADER).saturating_add(member.stored);
        let is_apart = ranges.last().is_none_or(|last| last.start < start);
        let Some(next) = next.filter(|&next| is_apart && data_end <= next && next <= directory)
        else {
            return Err(damaged(start, format_args!("its member {name} overlaps what follows")));
        };
        let end = next.min(data_end + LONGEST_HEADER + DESCRIPTOR);
        ranges.push(start..if member.is_too_large() { start + HEADER } else { end });
        members.put_u64_le(member.stored);
        members.put_u64_le(member.size);
        members.put_u8(member.is_deflated.into());
    }
    let checks = listed.values().map(|it| it.crc).collect();
    let names: Vec<String> = listed.into_keys().collect();
    let mut by_name: Vec<u32> = (0..names.len() as u32).collect();
    by_name.sort_unstable_by_key(|&row| &names[row as usize]);
    let detail = by_name.into_iter().flat_map(u32::to_le_bytes).chain(members).collect();
    Ok(ShardIndex {
        names: Some(names),
        checks: Some(checks),
        by_name: true,
        ..ShardIndex::new(Layout::Ranges(ranges), detail)
    })
}

/// An entry by its name, unless it is a folder or a system file.
fn list(entry: &ZipFileEntry<'_>) -> Result<Option<(String, Listed)>> {
    // Linux and macOS write UTF-8 without saying so, and PowerShell writes backslashes.
    let name = match str::from_utf8(entry.name_raw()) {
        Ok(name) => name.into(),
        Err(_) => entry.name().map_err(unreadable)?,
    };
    let name = name.replace('\\', "/");
    let name = name.trim_start_matches("./").trim_start_matches('/');
    if name.is_empty() || name.ends_with('/') || is_hidden(name) || is_litter(name) {
        return Ok(None);
    }
    let refuse = |what: &str, how: &str| {
        Err(Error::invalid(format_args!(
            "has {what}, {name}; unpack the archive, and open the folder or zip it again {how}"
        )))
    };
    if entry.encrypted() {
        return refuse("an encrypted member", "without a password");
    }
    if entry.is_symlink() {
        return refuse("a link", "with files in place of links");
    }
    let is_deflated = entry.compression() == CompressionMethod::DEFLATE;
    if !is_deflated && entry.compression() != CompressionMethod::STORE {
        return refuse("a member that is neither stored nor deflated", "with \"zip -r\"");
    }
    let (start, crc) = (entry.header_start(), entry.crc32());
    let member = Member { stored: entry.compressed_size(), size: entry.size(), is_deflated };
    if !is_deflated && member.stored != member.size {
        return Err(damaged(start, format_args!("its member {name} has two sizes")));
    }
    Ok(Some((name.to_owned(), Listed { start, crc, member })))
}

fn unreadable(error: ZipError) -> Error {
    match error {
        ZipError::UnsupportedArchive(why) => Error::invalid(format_args!(
            "is a zip archive that tailcut does not read ({why}); unpack it, or zip it again in one piece"
        )),
        _ => Error::corrupt(format_args!(
            "is no zip archive, or is cut short or damaged ({error}); copy or write it again"
        )),
    }
}

/// The length of the whole header that starts so, at `offset`.
pub(crate) fn header_len(offset: u64, header: &[u8]) -> Result<u64> {
    let length = |at| array(header, at).map(|bytes| u64::from(u16::from_le_bytes(bytes)));
    match (header.starts_with(b"PK\x03\x04"), length(26), length(28)) {
        (true, Some(name), Some(extra)) => Ok(HEADER + name + extra),
        _ => Err(damaged(offset, "no member starts where its directory says")),
    }
}

/// The file that a member is, checked.
pub(super) fn unpack(detail: &[u8], row: u64, offset: u64, raw: Bytes, crc: u32) -> Result<Bytes> {
    let member = Member::at(detail, row).ok_or_else(stale_index)?;
    if member.is_too_large() {
        return Err(Error::invalid(format_args!(
            "has a member of over 2 GiB at byte {offset}, which is too much for one sample; open it \
             as a file if it is not compressed, or else unpack the archive"
        )));
    }
    let start = header_len(offset, &raw)? as usize;
    let stored = raw.get(start..start + member.stored as usize);
    let mut file = raw.slice_ref(stored.ok_or_else(|| cut_short(offset + raw.len() as u64))?);
    if member.is_deflated {
        // The size is the archive's word, so memory is taken only as the bytes come.
        let mut inflated = Vec::with_capacity(member.size.min(member.stored * 8) as usize);
        let mut decoder = flate2::bufread::DeflateDecoder::new(&file[..]).take(member.size + 1);
        decoder.read_to_end(&mut inflated).map_err(|error| damaged(offset, error))?;
        if inflated.len() as u64 != member.size {
            return Err(damaged(offset, "its member has another size than its directory says"));
        }
        file = inflated.into();
    }
    ffrecord::verify(row, offset, &file, crc).map(|()| file)
}

/// A shard as a file, for a reader that looks at its last bytes and then goes through its directory.
struct ArchiveEnd<'a> {
    shard: &'a dyn ShardBytes,
    at: u64,
    /// What was last fetched, and where it starts.
    held: (u64, Bytes),
    read: u64,
    /// The store's error, which the reader would take for damage.
    failure: &'a mut Option<Error>,
}

impl ArchiveEnd<'_> {
    fn fetch(&mut self) -> Result<()> {
        let len = self.shard.len();
        let start = self.at.min(len.saturating_sub(TAIL));
        // A look at the archive's first bytes is no reason to read on.
        let most = if len - start > limits::FOOTER.most || start == 0 { TAIL } else { DIRECTORY };
        let end = len.min(start + most);
        self.read += end - start;
        limits::FOOTER.check(self.read, start)?;
        self.held = (start, input::read(self.shard, start..end)?);
        Ok(())
    }
}

impl Read for ArchiveEnd<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.at >= self.shard.len() {
            return Ok(0);
        }
        if !(self.held.0..self.held.0 + self.held.1.len() as u64).contains(&self.at)
            && let Err(error) = self.failure.clone().map_or_else(|| self.fetch(), Err)
        {
            *self.failure = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        let count = (&self.held.1[(self.at - self.held.0) as usize..]).read(buffer)?;
        self.at += count as u64;
        Ok(count)
    }
}

impl Seek for ArchiveEnd<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => self.shard.len().checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
