//! The members of a tar archive. The `tar` crate reads each header; the walk is here because the
//! crate's own takes long names of any size, and does not tell whether the end mark came.

use ::tar::{EntryType, Header};

use super::{
    cut_short, damaged,
    input::{Input, InputPosition},
    limits,
};
use crate::Result;

pub(super) const BLOCK: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum MemberKind {
    File,
    /// Stands for content that does not follow its header.
    Link,
    Sparse,
    /// A folder, a device or a label.
    Other,
}

pub(super) struct TarMember {
    /// Where its first header lies, which may be that of its long name.
    pub(super) start: InputPosition,
    pub(super) path: Vec<u8>,
    pub(super) kind: MemberKind,
    /// How many bytes follow, before the padding.
    pub(super) size: u64,
}

/// What headers of their own say of the next member.
#[derive(Default)]
struct Extended {
    path: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
}

impl Extended {
    /// Takes in PAX records: `LENGTH key=value\n`, where a value may hold newlines.
    fn read_pax(&mut self, mut records: &[u8]) -> Option<()> {
        let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u64>().ok();
        while records.first().is_some_and(|&byte| byte != 0) {
            let space = memchr::memchr(b' ', records)?;
            let len = usize::try_from(number(&records[..space])?).ok()?;
            let record = records.split_off(..len)?.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = record.split_at(memchr::memchr(b'=', record)?);
            match (key, &value[1..]) {
                (_, []) => {}
                (b"GNU.sparse.name", path) => (self.path, self.sparse) = (Some(path.into()), true),
                (b"path", path) if !self.sparse => self.path = Some(path.into()),
                (b"size", size) => self.size = Some(number(size)?),
                _ => self.sparse |= key.starts_with(b"GNU.sparse."),
            }
        }
        Some(())
    }
}

/// Whether `head` starts with a header whose checksum agrees.
pub(super) fn is_header(head: &[u8]) -> bool {
    let Some(block) = head.get(..BLOCK) else { return false };
    let Ok(listed) = Header::from_byte_slice(block).cksum() else { return false };
    let unsigned = checksum(block, |byte| byte);
    // Some old writers summed signed bytes.
    listed as i32 == unsigned || listed as i32 == unsigned - 256 * checksum(block, |byte| byte >> 7)
}

/// The sum of a `value` of each byte, where the checksum's own field counts as spaces.
fn checksum(block: &[u8], value: impl Fn(u8) -> u8) -> i32 {
    // Half a block sums within 16 bits, of which a processor adds twice as many at a time.
    let sum = |bytes: &[u8]| i32::from(bytes.iter().map(|&it| u16::from(value(it))).sum::<u16>());
    block.chunks(BLOCK / 2).map(sum).sum::<i32>() - sum(&block[148..156]) + sum(b"        ")
}

pub(super) fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK as u64
}

/// Reads up to the next member's content. `None` is the archive's end mark.
pub(super) fn next(input: &mut Input) -> Result<Option<TarMember>> {
    let mut start = input.place();
    let mut extended = Extended::default();
    loop {
        let at = input.place();
        let block = input.take(BLOCK as u64)?;
        if at.offset == start.offset && block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if !is_header(&block) {
            return Err(damaged(at, "there is no tar header with the right checksum"));
        }
        let header = Header::from_byte_slice(&block);
        let size = header.entry_size().map_err(|_| damaged(at, "a member's size is no number"))?;
        let flag = header.entry_type();
        let kind = match flag.as_byte() {
            b'0' | b'7' if extended.sparse => MemberKind::Sparse,
            b'0' | b'7' => MemberKind::File,
            b'1' | b'2' => MemberKind::Link,
            // Its map may go on in blocks that its size leaves out, so it cannot even be skipped.
            b'S' => MemberKind::Sparse,
            kind @ (b'x' | b'X' | b'g' | b'L' | b'K') => {
                limits::HEADER.check(size, at)?;
                let text = input.take(size)?;
                input.skip(padding(size))?;
                match kind {
                    b'L' => extended.path = text.split(|&byte| byte == 0).next().map(Vec::from),
                    b'x' | b'X' => extended
                        .read_pax(&text)
                        .ok_or_else(|| damaged(at, "a PAX header is malformed"))?,
                    b'g' if at.offset == start.offset => start = input.place(),
                    _ => {}
                }
                continue;
            }
            _ => MemberKind::Other,
        };
        let path = extended.path.unwrap_or_else(|| header.path_bytes().into_owned());
        limits::NAME.check(path.len() as u64, at)?;
        // Some writers give links and folders a size, though nothing follows them.
        let empty = kind == MemberKind::Link || flag == EntryType::Directory;
        let size = if empty { 0 } else { extended.size.unwrap_or(size) };
        return Ok(Some(TarMember { start, path, kind, size }));
    }
}

/// Reads what follows the first block of the end mark. Anything but zeros there means that the
/// mark was a wiped header, or that more samples follow than other readers would see.
pub(super) fn finish(input: &mut Input) -> Result<()> {
    let mark = input.place();
    while !input.is_done()? {
        let ready = input.peek(1)?;
        let zeros = ready.iter().take_while(|&&byte| byte == 0).count();
        if zeros == 0 {
            let why = "data follows the archive's end mark, as when archives are joined with cat";
            return Err(damaged(input.place(), why));
        }
        input.skip(zeros as u64)?;
        limits::PADDING.check(input.at() - mark.offset, mark)?;
    }
    if padding(input.at()) == 0 { Ok(()) } else { Err(cut_short(input.place())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_may_be_summed_as_signed_or_unsigned_bytes() {
        let with_sum = |sum: i32| {
            let mut block = [0xff; BLOCK];
            block[..100].fill(b'a');
            block[148..156].copy_from_slice(format!("{sum:06o}\0 ").as_bytes());
            is_header(&block)
        };
        let ascii = 100 * i32::from(b'a') + 8 * i32::from(b' ');
        assert_eq!([ascii + 404 * 255, ascii - 404, ascii].map(with_sum), [true, true, false]);
    }
}
