//! Shards that are compressed whole.

use std::{
    cell::Cell,
    io::{self, Read},
    rc::Rc,
};

use bytes::Bytes;
use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use liblzma::{bufread::XzDecoder, stream};

use super::{
    cut_short, damaged,
    input::{Input, InputReader},
    limits,
};
use crate::{Error, ErrorKind, Result};

/// Large enough that few samples straddle two chunks.
const CHUNK: u64 = 1 << 20;
/// The 2 GiB that `zstd --long=31` asks for, as some public text corpora do.
const ZSTD_WINDOW_LOG: u32 = if usize::BITS > 32 { 31 } else { 30 };
const XZ_MEMORY: u64 = 1 << ZSTD_WINDOW_LOG;

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub(super) enum Compression {
    Gzip,
    /// TensorFlow's `ZLIB` option.
    Zlib,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    /// What these first bytes announce. One that cannot be read is an error that names it.
    pub(super) fn of(head: &[u8]) -> Result<Option<Self>> {
        Ok(Some(match head {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            // The second is a skippable frame, which `pzstd` puts first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            // Cut within the magic number, which the decompressor will report.
            [0x1f] | [0x1f, 0x8b] => Self::Gzip,
            [0x28] | [0x28, 0xb5] | [0x28, 0xb5, 0x2f] => Self::Zstd,
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => Self::Zlib,
            // A block, or the end of a stream that has none.
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Self::Bzip2,
            [b'B', b'Z', b'h', _, 0x17, 0x72, ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Xz,
            [0xff, 6, 0, 0, b's', b'N', b'a', b'P', ..] => return Err(unread("snappy")),
            [0x04, 0x22, 0x4d, 0x18, ..] => return Err(unread("lz4")),
            [b'P', b'K', 3, 4, ..] => return Err(unread("zip")),
            _ => return Ok(None),
        }))
    }

    /// For a format that is only read plain, once its first bytes have proved to be wrong.
    pub(super) fn or_not_a(what: &str, head: &[u8]) -> Error {
        match Self::of(head) {
            Ok(None) => damaged(0, format_args!("it does not start as {what} does")),
            Ok(Some(compression)) => Error::invalid(format_args!(
                "is compressed with {compression}, and {what} is only read plain; decompress it"
            )),
            Err(error) => error,
        }
    }

    /// The content of all the members or frames in `stored`.
    pub(super) fn open(self, mut stored: Input<'_>) -> Result<Input<'_>> {
        stored.read_through();
        let mut head = Some(stored.ahead(CHUNK as usize)?);
        let (end, position) = (stored.end(), Rc::new(Cell::new(stored.at())));
        let mut decoder = self.decoder(stored, &position).map_err(|error| damaged(0, error))?;
        let (mut total, mut failure) = (0, None);
        Ok(Input::decompressed(Box::new(std::iter::from_fn(move || {
            let mut chunk = Vec::new();
            if failure.is_none() {
                chunk.reserve_exact(CHUNK as usize);
                let read = (&mut decoder).take(CHUNK).read_to_end(&mut chunk);
                let at = position.get();
                total += chunk.len() as u64;
                failure = match read {
                    Err(error) => Some(self.explain(error, at)),
                    Ok(0) if end != Some(at) => {
                        Some(damaged(at, format_args!("bytes follow its {self} data")))
                    }
                    Ok(_) => limits::expansion(at).check(total, at).err(),
                };
                if failure.is_none() && total > CHUNK.max(at.saturating_mul(limits::RATIO)) {
                    failure = head.take().and_then(|head| self.measure(head).err());
                    if failure.is_some() {
                        chunk.clear();
                    }
                }
            }
            // What came before a failure goes first, so that the start of a file can be looked at.
            if chunk.is_empty() { failure.clone().map(Err) } else { Some(Ok(chunk.into())) }
        }))))
    }

    /// `position` follows how far it has read in `input`.
    fn decoder<'a>(
        self,
        input: Input<'a>,
        position: &Rc<Cell<u64>>,
    ) -> io::Result<Box<dyn Read + 'a>> {
        let stored = InputReader { input, position: position.clone() };
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(stored)),
            Self::Zlib => Box::new(ZlibDecoder::new(stored)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(stored)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Self::Xz => {
                let decoder = stream::Stream::new_stream_decoder(XZ_MEMORY, stream::CONCATENATED)?;
                Box::new(XzDecoder::new_stream(stored, decoder))
            }
            Self::Bzip2 => Box::new(MultiBzDecoder::new(stored)),
        })
    }

    /// Refuses a start that expands past the limit, without the time that its rows would take.
    fn measure(self, head: Bytes) -> Result<()> {
        let at = Rc::default();
        let Ok(mut decoder) = self.decoder(Input::fetched(0, head), &at) else { return Ok(()) };
        let (mut total, mut scratch) = (0, vec![0; CHUNK as usize]);
        while let Ok(len @ 1..) = decoder.read(&mut scratch) {
            total += len as u64;
            limits::expansion(at.get()).check(total, at.get())?;
        }
        Ok(())
    }

    fn explain(self, error: io::Error, at: u64) -> Error {
        match error.downcast::<Error>() {
            Ok(from_the_store) => from_the_store,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                cut_short(format_args!("{at}, within its {self} data"))
            }
            Err(error) => damaged(at, format_args!("{self} says \"{error}\"")),
        }
    }
}

fn unread(compressor: &str) -> Error {
    Error::invalid(format_args!(
        "is compressed with {compressor}, which tailcut does not read; decompress it, or use gzip, \
         zstd, xz or bzip2"
    ))
}

/// A parser's error, unless the shard's name shows a compressor that has no magic number.
pub(crate) fn explained(error: Error, key: &str) -> Error {
    match key.rsplit_once('.').filter(|_| error.kind() == ErrorKind::Corrupt) {
        Some((_, "br")) => unread("brotli"),
        Some((_, name @ ("snappy" | "lz4"))) => unread(name),
        _ => error,
    }
}
