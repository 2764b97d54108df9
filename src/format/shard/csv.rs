//! Tables as text: a header, and a row for each sample. `csv_core` finds the fields.

use std::{collections::HashMap, ops::Range};

use bytes::Bytes;
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use serde::{Deserialize, Serialize};

use super::{
    Column, Reading, ShardBytes, ShardIndex, cut_short, damaged,
    input::{Input, Place, WINDOW},
    limits, lines,
    sequential::{self, Found, Visit, Walked},
    stale_index,
};
use crate::{
    Error, Result,
    format::{codec, value::Value, value_codec::Payload},
    spelling::option,
};

const DELIMITERS: [u8; 4] = *b",\t;|";

/// What is known of a file before it is read. A block keeps it as its number.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Dialect {
    /// The header shows the delimiter.
    #[default]
    Open,
    Tabs,
    /// Tabs, and a quotation mark is a character like any other.
    Unquoted,
}

impl Dialect {
    pub(super) fn numbered(number: u64) -> Self {
        [Self::Open, Self::Tabs, Self::Unquoted].get(number as usize).copied().unwrap_or_default()
    }
}

pub(super) fn index(
    reading: &Reading,
    shard: &dyn ShardBytes,
    dialect: Dialect,
    keep: &mut dyn FnMut(u64, Bytes),
) -> Result<ShardIndex> {
    match sequential::index_as(reading, Input::stream(shard), dialect, keep) {
        // No writer that quotes can have made it, and many writers of TSV never quote.
        Err(error) if dialect == Dialect::Tabs && error.to_string().contains(MISQUOTED) => {
            let input = Input::stream(shard);
            let index = sequential::index_as(reading, input, Dialect::Unquoted, &mut |_, _| {})?;
            Ok(ShardIndex { revised: true, ..index })
        }
        indexed => indexed,
    }
}

const MISQUOTED: &str = "a quotation mark opens a field and does not close it at its end";

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    delimiter: u8,
    quoting: bool,
    width: usize,
    /// The columns to read, by position and name.
    chosen: Vec<(usize, String)>,
}

struct Record {
    start: Place,
    range: Range<u64>,
    fields: Vec<String>,
    /// Whether a line's end follows.
    ended: bool,
}

struct Records {
    reader: Reader,
    quoting: bool,
    /// The field that is being read, as it is stored.
    stored: Vec<u8>,
    buffer: Box<[u8; 4096]>,
}

impl Records {
    fn new(delimiter: u8, quoting: bool) -> Self {
        let reader = ReaderBuilder::new().delimiter(delimiter).quoting(quoting).build();
        Self { reader, quoting, stored: Vec::new(), buffer: Box::new([0; 4096]) }
    }

    fn next(&mut self, input: &mut Input) -> Result<Option<Record>> {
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
                    [.., b'\r' | b'\n', _] => damaged(start, MISQUOTED),
                    _ => cut_short(format_args!("{}, within a quoted field", input.place())),
                });
            };
            fields.push(self.finish(std::mem::take(&mut field), start)?);
            limits::COLUMNS.check(fields.len() as u64, start)?;
            if record_end {
                let range = start.offset..input.at() - u64::from(ended);
                return Ok(Some(Record { start, range, fields, ended }));
            }
        }
    }

    /// `csv_core` makes the best of any quoting, which would drop marks and join rows in silence.
    fn finish(&mut self, field: Vec<u8>, at: Place) -> Result<String> {
        if let [b'"', rest @ .., _] = &self.stored[..]
            && self.quoting
        {
            let doubled = memchr::memchr_iter(b'"', &field).count();
            if !rest.ends_with(b"\"") || rest.len() != field.len() + doubled + 1 {
                return Err(damaged(at, MISQUOTED));
            }
        }
        self.stored.clear();
        String::from_utf8(field).map_err(|_| {
            Error::corrupt(format_args!("is not UTF-8 in the row at byte {at}; save it as UTF-8"))
        })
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

/// What Excel's line `sep=;` says, or else the one that the header has most of outside quotes.
fn delimiter(input: &mut Input, dialect: Dialect) -> Result<u8> {
    skip_blank_lines(input)?;
    let head = input.peek(WINDOW as usize)?;
    if let [b's', b'e', b'p', b'=', named, b'\r' | b'\n', ..] = *head {
        return input.skip(5).map(|()| named);
    }
    if dialect != Dialect::Open {
        return Ok(b'\t');
    }
    let bare = head[..head.len().min(WINDOW as usize)].split(|&byte| byte == b'"').step_by(2);
    let line = bare.flatten().take_while(|byte| !b"\r\n".contains(byte));
    let count = |delimiter: &u8| line.clone().filter(|&byte| byte == delimiter).count();
    Ok(DELIMITERS.into_iter().rev().max_by_key(count).unwrap_or(b','))
}

/// Gives each column a name of its own, as pandas does: `Unnamed: 0`, `a`, `a.1`.
fn names(cells: Vec<String>) -> Vec<String> {
    let named = |(nth, cell): (usize, String)| match cell.is_empty() {
        true => format!("Unnamed: {nth}"),
        false => cell,
    };
    let cells: Vec<String> = cells.into_iter().enumerate().map(named).collect();
    let mut repeats: HashMap<&str, u64> = cells.iter().map(|cell| (&**cell, 0)).collect();
    let mut names = Vec::new();
    for cell in &cells {
        let mut repeat = repeats[&**cell];
        while repeat > 0 && repeats.contains_key(&*format!("{cell}.{repeat}")) {
            repeat += 1;
        }
        names.push(if repeat == 0 { cell.clone() } else { format!("{cell}.{repeat}") });
        repeats.insert(cell, repeat + 1);
    }
    names
}

impl Header {
    fn payload(&self, mut record: Record) -> Result<Bytes> {
        let (fields, width) = (record.fields.len(), self.width);
        if fields < width && !record.ended {
            return Err(cut_short(record.range.end));
        }
        // Some writers end each row with a delimiter, and not the header.
        if fields < width || record.fields[width..].iter().any(|field| !field.is_empty()) {
            return Err(Error::corrupt(format_args!(
                "has {fields} fields in the row at byte {}, and {width} in its header; quote the \
                 fields that hold a delimiter or a line's end, or read its lines with {}",
                record.start,
                option("format").choice("text")
            )));
        }
        let names = self.chosen.iter().map(|(_, name)| name.len() + 8).sum::<usize>();
        let mut payload = Payload::with_capacity(names + record.range.clone().count());
        for (at, name) in &self.chosen {
            let field = record.fields.get_mut(*at).ok_or_else(stale_index)?;
            payload.field(name, &Value::Text(std::mem::take(field)));
        }
        Ok(payload.finish())
    }

    pub(super) fn unpack(&self, offset: u64, raw: Bytes) -> Result<Bytes> {
        let mut records = Records::new(self.delimiter, self.quoting);
        self.payload(records.next(&mut Input::fetched(offset, raw))?.ok_or_else(stale_index)?)
    }
}

pub(super) fn walk(
    reading: &Reading,
    input: &mut Input,
    dialect: Dialect,
    visit: Visit,
) -> Result<Walked> {
    let (delimiter, quoting) = (delimiter(input, dialect)?, dialect != Dialect::Unquoted);
    let mut records = Records::new(delimiter, quoting);
    let Some(first) = records.next(input)? else { return Ok(Walked::default()) };
    limits::HEADER.check(first.range.end - first.range.start, first.start)?;
    if first.fields.iter().any(|name| name.contains('\0')) {
        return Err(damaged(first.start, "its header has a NUL byte, so it is not text in UTF-8"));
    }
    let names = names(first.fields);
    let chosen = reading.choose(&names)?.into_iter().map(|at| (at, names[at].clone())).collect();
    let header = Header { delimiter, quoting, width: names.len(), chosen };
    while let Some(record) = records.next(input)? {
        if header.width > 1 && matches!(&record.fields[..], [only] if only.trim().is_empty()) {
            continue;
        }
        let range = record.range.clone();
        if !visit(Found { range, name: None, payload: header.payload(record)? })? {
            break;
        }
    }
    let columns = header.chosen.iter().map(|(_, name)| Column { name: name.clone(), kind: None });
    let (detail, columns) = (codec::encode(&header), Some(columns.collect()));
    Ok(Walked { detail, columns, ..Walked::default() })
}
