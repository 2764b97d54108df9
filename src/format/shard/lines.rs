//! Text and JSON Lines, line by line. A line ends at `\n`, `\r\n` or `\r`, and nowhere else.

use std::{io::Read, ops::Range};

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::IgnoredAny;

use super::{
    Format, ShardIndex, Visit, cut_short, damaged,
    input::{Input, InputPosition, InputReader, PIECE},
    limits,
};
use crate::{Error, Result, format::text::BYTE_ORDER_MARK, message::spelling::option};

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

pub(super) struct TextLine {
    start: InputPosition,
    pub(super) text: Bytes,
    /// Empty at the end of the file.
    ending: &'static str,
}

impl TextLine {
    fn range(&self) -> Range<u64> {
        self.start.offset..self.start.offset + self.text.len() as u64
    }
}

/// The next line. With `no_nul`, a NUL byte in it is an error.
pub(super) fn next(input: &mut Input, no_nul: bool) -> Result<Option<TextLine>> {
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
    let ending = match input.peek(2)? {
        [] => "",
        [0, ..] => {
            return Err(damaged(input.place(), "it has a NUL byte, so it is not text in UTF-8"));
        }
        [b'\r', b'\n', ..] => "\r\n",
        [b'\r', ..] => "\r",
        _ => "\n",
    };
    input.skip(ending.len() as u64)?;
    Ok(Some(TextLine { start, text, ending }))
}

/// Corpora have a stray NUL now and then, but one in the first line means another kind of file.
pub(super) fn walk(input: &mut Input, visit: Visit) -> Result<ShardIndex> {
    let mut first = true;
    while let Some(line) = next(input, std::mem::take(&mut first))? {
        visit(line.range(), line.text)?;
    }
    Ok(ShardIndex::empty(Format::Text))
}

/// Whether the line is the start of a JSON value but not all of it.
fn is_unfinished(line: &[u8]) -> bool {
    serde_json::from_slice::<IgnoredAny>(line).is_err_and(|error| error.is_eof())
}

/// The lines are found, not parsed.
pub(super) fn walk_json(input: &mut Input, visit: Visit) -> Result<ShardIndex> {
    let (mut revised, mut rows, mut is_a_table) = (false, 0u64, false);
    while let Some(line) = next(input, true)? {
        revised |= line.ending == "\r";
        let text = line.text.trim_ascii();
        if text.is_empty() {
            continue;
        }
        if line.ending.is_empty() && is_unfinished(text) {
            return Err(cut_short(input.place()));
        }
        if rows == 0 && is_unfinished(text) {
            let why = "its first JSON value does not end on the line it starts on";
            return Err(damaged(line.start, why));
        }
        rows += 1;
        is_a_table = rows == 1 && text[0] == b'[' && text[1..].trim_ascii_start().starts_with(b"{");
        visit(line.range(), line.text)?;
    }
    if is_a_table {
        return Err(Error::invalid(format_args!(
            "is one JSON array, not a record on each line; write it as lines, as with \
             \"jq -c '.[]'\", or take it whole with {}",
            option("format").choice("files")
        )));
    }
    Ok(ShardIndex { revised, ..ShardIndex::empty(Format::JsonLines) })
}
