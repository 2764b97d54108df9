//! Text, line by line. A line ends at `\n`, `\r\n` or `\r`, and nowhere else.

use std::{io::Read, ops::Range};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::{
    damaged,
    input::{Input, InputPosition, InputReader, PIECE},
    limits,
    walk::{Found, Visit, Walked},
};
use crate::{Error, Result, format::text::BYTE_ORDER_MARK};

/// Whether a byte order mark announces UTF-16, whose samples are then not its stored bytes.
pub(super) fn is_wide(input: &mut Input) -> Result<bool> {
    Ok(Encoding::for_bom(input.peek(3)?).is_some_and(|(encoding, _)| encoding != UTF_8))
}

pub(super) fn as_utf8(input: Input<'_>) -> Input<'_> {
    let wide = InputReader { input, position: Default::default() };
    let mut text = DecodeReaderBytesBuilder::new().strip_bom(true).build(wide);
    Input::decompressed(Box::new(std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        match (&mut text).take(PIECE).read_to_end(&mut chunk) {
            Ok(0) => None,
            Ok(_) => Some(Ok(chunk.into())),
            Err(error) => Some(Err(error.downcast::<Error>().unwrap_or_else(|it| damaged(0, it)))),
        }
    })))
}

/// Files that were joined with `cat` have a byte order mark at the start of each part.
pub(super) fn skip_marks(input: &mut Input) -> Result<()> {
    while input.peek(BYTE_ORDER_MARK.len())?.starts_with(BYTE_ORDER_MARK) {
        input.skip(BYTE_ORDER_MARK.len() as u64)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    Newline,
    LoneReturn,
    EndOfFile,
}

pub(super) struct Line {
    pub(super) start: InputPosition,
    pub(super) text: Bytes,
    pub(super) ending: Ending,
}

impl Line {
    fn range(&self) -> Range<u64> {
        self.start.offset..self.start.offset + self.text.len() as u64
    }

    pub(super) fn into_sample(self) -> Found {
        Found { range: self.range(), name: None, payload: self.text }
    }
}

/// The next line. With `no_nul`, a NUL byte in it is an error.
pub(super) fn next(input: &mut Input, no_nul: bool) -> Result<Option<Line>> {
    skip_marks(input)?;
    if input.is_done()? {
        return Ok(None);
    }
    let (start, mut earlier) = (input.place(), Vec::new());
    let text = loop {
        let ready = input.peek(1)?;
        let stop = memchr::memchr3(b'\n', b'\r', if no_nul { 0 } else { b'\n' }, ready);
        let len = stop.unwrap_or(ready.len());
        limits::LINE.check((earlier.len() + len) as u64, start)?;
        let piece = input.take(len as u64)?;
        if stop.is_some() && earlier.is_empty() {
            break piece;
        }
        earlier.extend_from_slice(&piece);
        if stop.is_some() || len == 0 {
            break earlier.into();
        }
    };
    let (len, ending) = match input.peek(2)? {
        [] => (0, Ending::EndOfFile),
        [0, ..] => {
            return Err(damaged(input.place(), "it has a NUL byte, so it is not text in UTF-8"));
        }
        [b'\r', b'\n', ..] => (2, Ending::Newline),
        [b'\r', ..] => (1, Ending::LoneReturn),
        _ => (1, Ending::Newline),
    };
    input.skip(len)?;
    Ok(Some(Line { start, text, ending }))
}

/// Corpora have a stray NUL now and then, but one in the first line means another kind of file.
pub(super) fn walk(input: &mut Input, visit: Visit) -> Result<Walked> {
    let mut first = true;
    while let Some(line) = next(input, std::mem::take(&mut first))?
        && visit(line.into_sample())?
    {}
    Ok(Walked::default())
}
