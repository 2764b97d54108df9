//! The rows of a table as text. `csv_core` finds the fields, and this holds it to the rules.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use serde::{Deserialize, Serialize};

use super::{
    cut_short, damaged,
    input::{Input, InputPosition, WINDOW},
    limits, lines,
};
use crate::{Error, Result};

const DELIMITERS: [u8; 4] = *b",\t;|";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Syntax {
    delimiter: u8,
    quoting: bool,
    /// A space follows each delimiter, as people type them.
    spaced: bool,
}

impl Syntax {
    /// The delimiter is what Excel's line `sep=;` says, or else a tab, or else the one that the
    /// header has most of outside quotes. `tabs` decides for a header that has none.
    pub(super) fn of(input: &mut Input, tabs: bool, quoting: bool) -> Result<Self> {
        skip_blank_lines(input)?;
        let head = input.peek(WINDOW as usize)?;
        if let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = *head {
            return input.skip(5).map(|()| Self { delimiter, quoting, spaced: false });
        }
        let bare = head[..head.len().min(WINDOW as usize)].split(|&byte| byte == b'"').step_by(2);
        let line = bare.flatten().copied().take_while(|byte| !b"\r\n".contains(byte));
        let line: Vec<u8> = line.collect();
        let count = |delimiter: &u8| memchr::memchr_iter(*delimiter, &line).count();
        let most = DELIMITERS.into_iter().rev().max_by_key(count).unwrap_or(b',');
        let delimiter = if count(&b'\t') > 0 || tabs && count(&most) == 0 { b'\t' } else { most };
        let is_a_rival = |other: &&u8| **other != most && count(other) == count(&most);
        if let Some(&other) =
            DELIMITERS.iter().find(is_a_rival).filter(|_| delimiter != b'\t' && count(&most) > 0)
        {
            let (most, other) = (char::from(most), char::from(other));
            return Err(Error::invalid(format_args!(
                "has as many {most:?} as {other:?} in its header; say which is the delimiter in a \
                 line above it, such as sep={other}"
            )));
        }
        let spaces = line.windows(2).filter(|pair| *pair == [delimiter, b' ']).count();
        Ok(Self { delimiter, quoting, spaced: spaces > 0 && spaces == count(&delimiter) })
    }
}

pub(super) struct CsvRow {
    pub(super) start: InputPosition,
    pub(super) range: Range<u64>,
    pub(super) fields: Vec<String>,
    /// Whether a line's end follows.
    pub(super) ended: bool,
}

pub(super) struct CsvRows {
    reader: Reader,
    pub(super) syntax: Syntax,
    /// Whether it has failed on a field's quoting.
    pub(super) misquoted: bool,
    /// The field that is being read, as it is stored.
    stored: Vec<u8>,
    buffer: Box<[u8; 4096]>,
}

impl CsvRows {
    pub(super) fn new(syntax: Syntax) -> Self {
        let Syntax { delimiter, quoting, .. } = syntax;
        let reader = ReaderBuilder::new().delimiter(delimiter).quoting(quoting).build();
        Self { reader, syntax, misquoted: false, stored: Vec::new(), buffer: Box::new([0; 4096]) }
    }

    pub(super) fn next(&mut self, input: &mut Input) -> Result<Option<CsvRow>> {
        skip_blank_lines(input)?;
        if input.is_done()? {
            return Ok(None);
        }
        let (start, mut fields, mut field) = (input.place(), Vec::new(), Vec::new());
        loop {
            let ready = input.peek(1)?;
            let ended = !ready.is_empty();
            // The last line may lack its end.
            let ready = if ended { ready } else { b"\n" };
            let (result, read, written) = self.reader.read_field(ready, &mut *self.buffer);
            self.stored.extend_from_slice(&ready[..read]);
            field.extend_from_slice(&self.buffer[..written]);
            input.skip(if ended { read as u64 } else { 0 })?;
            limits::LINE.check(input.at() - start.offset, start)?;
            let ReadFieldResult::Field { record_end } = result else {
                if ended {
                    continue;
                }
                return Err(match self.stored[..] {
                    [.., b'\r' | b'\n', _] => self.refuse_quoting(start),
                    _ => cut_short(format_args!("{}, within a quoted field", input.place())),
                });
            };
            fields.push(self.finish(std::mem::take(&mut field), start)?);
            limits::COLUMNS.check(fields.len() as u64, start)?;
            if record_end {
                let range = start.offset..input.at() - u64::from(ended);
                return Ok(Some(CsvRow { start, range, fields, ended }));
            }
            if self.syntax.spaced && input.peek(1)?.starts_with(b" ") {
                input.skip(1)?;
            }
        }
    }

    /// `csv_core` makes the best of any quoting, which would drop marks and join rows in silence.
    fn finish(&mut self, field: Vec<u8>, at: InputPosition) -> Result<String> {
        if let [b'"', rest @ .., _] = &self.stored[..]
            && self.syntax.quoting
        {
            let doubled = memchr::memchr_iter(b'"', &field).count();
            if !rest.ends_with(b"\"") || rest.len() != field.len() + doubled + 1 {
                return Err(self.refuse_quoting(at));
            }
        }
        self.stored.clear();
        String::from_utf8(field).map_err(|_| {
            Error::corrupt(format_args!("is not UTF-8 in the row at byte {at}; save it as UTF-8"))
        })
    }

    fn refuse_quoting(&mut self, at: InputPosition) -> Error {
        self.misquoted = true;
        damaged(at, "a quotation mark opens a field and does not close it at its end")
    }
}

fn skip_blank_lines(input: &mut Input) -> Result<()> {
    loop {
        lines::skip_marks(input)?;
        match input.peek(1)?.iter().take_while(|byte| b"\r\n".contains(byte)).count() {
            0 => return Ok(()),
            len => input.skip(len as u64)?,
        }
    }
}
