//! A cursor over a shard that copies only what straddles two chunks.

use std::{
    cell::Cell,
    io::{self, BufRead, Read},
    ops::Range,
    rc::Rc,
};

use bytes::{Buf, Bytes};

use super::{ShardBytes, cut_short};
use crate::Result;

/// What is read where a header's length is not yet known: most fit, and it costs no more time
/// than a byte would.
pub(super) const WINDOW: u64 = 64 << 10;
/// Indexes hold a checksum of each, so this cannot change.
pub(super) const PIECE: u64 = 1 << 20;

pub(super) type Chunks<'a> = Box<dyn Iterator<Item = Result<Bytes>> + 'a>;

enum ByteInput<'a> {
    Chunks(Chunks<'a>),
    /// One request for each piece, so that what is skipped is never fetched.
    Hops(&'a dyn ShardBytes),
}

pub(super) struct Input<'a> {
    source: ByteInput<'a>,
    /// The bytes from `at` on that have arrived.
    ready: Bytes,
    at: u64,
    /// Not known for decompressed bytes.
    end: Option<u64>,
}

/// An offset, as an error names it.
#[derive(Clone, Copy, derive_more::Display)]
#[display("{offset}{}", if *decompressed { " of its decompressed content" } else { "" })]
pub(super) struct InputPosition {
    pub(super) offset: u64,
    decompressed: bool,
}

impl<'a> Input<'a> {
    pub(super) fn hop(shard: &'a dyn ShardBytes) -> Self {
        Self { source: ByteInput::Hops(shard), ready: Bytes::new(), at: 0, end: Some(shard.len()) }
    }

    pub(super) fn stream(shard: &'a dyn ShardBytes) -> Self {
        let mut input = Self::hop(shard);
        input.read_through();
        input
    }

    /// Bytes that were fetched from `offset`.
    pub(super) fn fetched(offset: u64, ready: Bytes) -> Self {
        let end = Some(offset.saturating_add(ready.len() as u64));
        Self { source: ByteInput::Chunks(Box::new(std::iter::empty())), ready, at: offset, end }
    }

    pub(super) fn decompressed(chunks: Chunks<'a>) -> Self {
        Self { source: ByteInput::Chunks(chunks), ready: Bytes::new(), at: 0, end: None }
    }

    /// Stops hopping, and streams all that has not arrived yet.
    pub(super) fn read_through(&mut self) {
        if let ByteInput::Hops(shard) = self.source {
            let rest = self.at + self.ready.len() as u64..shard.len();
            self.source = ByteInput::Chunks(match rest.is_empty() {
                true => Box::new(std::iter::empty()),
                false => shard.stream(rest),
            });
        }
    }

    /// The same bytes, of which `inspect` is shown each piece, with its offset, before it is read.
    pub(super) fn in_pieces(
        mut self,
        mut inspect: impl FnMut(u64, &[u8]) -> Result<()> + 'a,
    ) -> Self {
        self.read_through();
        let (at, end, mut sound) = (self.at, self.end, true);
        let pieces = std::iter::from_fn(move || {
            // No later piece may take the place of one that was refused.
            let (at, left) = (self.at, end?.checked_sub(self.at).filter(|&it| it > 0 && sound)?);
            let piece = self.take(left.min(PIECE)).and_then(|it| inspect(at, &it).map(|()| it));
            sound = piece.is_ok();
            Some(piece)
        });
        Self { source: ByteInput::Chunks(Box::new(pieces)), ready: Bytes::new(), at, end }
    }

    pub(super) fn at(&self) -> u64 {
        self.at
    }

    pub(super) fn end(&self) -> Option<u64> {
        self.end
    }

    pub(super) fn place(&self) -> InputPosition {
        InputPosition { offset: self.at, decompressed: self.end.is_none() }
    }

    /// The chunk that follows `ready`, empty at the end. A hop fetches at least `wanted` bytes.
    fn fetch(&mut self, wanted: u64) -> Result<Bytes> {
        let from = self.at + self.ready.len() as u64;
        let chunk = match &mut self.source {
            ByteInput::Hops(shard) => {
                let to = from.saturating_add(wanted).saturating_add(WINDOW);
                read(*shard, from..to.min(shard.len()))?
            }
            ByteInput::Chunks(chunks) => chunks
                .find(|chunk| !chunk.as_ref().is_ok_and(Bytes::is_empty))
                .transpose()?
                .unwrap_or_default(),
        };
        if chunk.is_empty() && self.end.is_some_and(|end| from < end) {
            return Err(cut_short(from));
        }
        Ok(chunk)
    }

    /// At least `len` of the next bytes, or all that are left, without moving past them.
    pub(super) fn peek(&mut self, len: usize) -> Result<&[u8]> {
        while self.ready.len() < len {
            match self.fetch(0)? {
                chunk if chunk.is_empty() => break,
                chunk if self.ready.is_empty() => self.ready = chunk,
                chunk => self.ready = [&self.ready[..], &chunk].concat().into(),
            }
        }
        Ok(&self.ready)
    }

    /// Up to `len` of the bytes that come next, as far as one chunk has them.
    pub(super) fn ahead(&mut self, len: usize) -> Result<Bytes> {
        let ready = self.peek(1)?.len();
        Ok(self.ready.slice(..ready.min(len)))
    }

    pub(super) fn is_done(&mut self) -> Result<bool> {
        Ok(self.peek(1)?.is_empty())
    }

    /// Up to `most` bytes, and at least one.
    fn piece(&mut self, most: u64) -> Result<Bytes> {
        if self.ready.is_empty() {
            self.ready = self.fetch(most)?;
        }
        if self.ready.is_empty() {
            return Err(cut_short(self.place()));
        }
        let piece = self.ready.split_to(most.min(self.ready.len() as u64) as usize);
        self.at += piece.len() as u64;
        Ok(piece)
    }

    fn expect(&self, len: u64) -> Result<()> {
        match self.end {
            Some(end) if len > end - self.at => Err(cut_short(end)),
            _ => Ok(()),
        }
    }

    /// Exactly `len` bytes. Memory grows with what arrives, not with what a header claimed.
    pub(super) fn take(&mut self, len: u64) -> Result<Bytes> {
        self.expect(len)?;
        let first = if len == 0 { Bytes::new() } else { self.piece(len)? };
        if first.len() as u64 == len {
            return Ok(first);
        }
        let mut whole = first.to_vec();
        while (whole.len() as u64) < len {
            whole.extend_from_slice(&self.piece(len - whole.len() as u64)?);
        }
        Ok(whole.into())
    }

    pub(super) fn take_u32(&mut self) -> Result<u32> {
        Ok(self.take(4)?.get_u32_le())
    }

    pub(super) fn skip(&mut self, mut len: u64) -> Result<()> {
        self.expect(len)?;
        if matches!(self.source, ByteInput::Hops(_)) && len > self.ready.len() as u64 {
            self.ready.clear();
            self.at += len;
            return Ok(());
        }
        if len <= self.ready.len() as u64 {
            self.ready.advance(len as usize);
            self.at += len;
            return Ok(());
        }
        while len > 0 {
            len -= self.piece(len)?.len() as u64;
        }
        Ok(())
    }
}

/// For decompressors. The store's own error rides inside the `io::Error`.
pub(super) struct InputReader<'a> {
    pub(super) input: Input<'a>,
    /// The input's, for whoever has given this away.
    pub(super) position: Rc<Cell<u64>>,
}

impl BufRead for InputReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.input.peek(1).map_err(io::Error::other)
    }

    fn consume(&mut self, len: usize) {
        self.input.ready.advance(len);
        self.input.at += len as u64;
        self.position.set(self.input.at);
    }
}

impl Read for InputReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

/// Fetches ranges that a file named, in any order, with one request for those that lie within
/// `gap` bytes of each other.
pub(super) fn gather(
    shard: &dyn ShardBytes,
    ranges: &[Range<u64>],
    gap: u64,
) -> Result<Vec<Bytes>> {
    if ranges.iter().any(|range| range.start > range.end || range.end > shard.len()) {
        return Err(cut_short(shard.len()));
    }
    let mut requests: Vec<_> = ranges.iter().filter(|range| !range.is_empty()).cloned().collect();
    requests.sort_unstable_by_key(|range| range.start);
    requests.dedup_by(|next, last| {
        let near = next.start <= last.end.saturating_add(gap);
        if near {
            last.end = last.end.max(next.end);
        }
        near
    });
    let answers = if requests.is_empty() { Vec::new() } else { shard.read_all(&requests)? };
    let cut = |range: &Range<u64>| {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let at = requests.partition_point(|request| request.end < range.end);
        let within = |offset: u64| (offset - requests[at].start) as usize;
        let answer = answers.get(at).filter(|answer| within(range.end) <= Bytes::len(answer));
        Ok(answer
            .ok_or_else(|| cut_short(range.start))?
            .slice(within(range.start)..within(range.end)))
    };
    ranges.iter().map(cut).collect()
}

/// One range that a file named.
pub(super) fn read(shard: &dyn ShardBytes, range: Range<u64>) -> Result<Bytes> {
    Ok(gather(shard, &[range], 0)?.pop().unwrap_or_default())
}
