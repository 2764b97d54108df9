//! Tables as text: a header, and a row for each sample.

use std::{collections::HashMap, ops::Range};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Column, Format, Reading, ShardIndex, Visit,
    csv_records::{CsvRow, CsvRows, Syntax},
    cut_short, damaged,
    input::Input,
    limits, stale_index,
};
use crate::{
    Error, Result,
    format::{
        stored::{codec, value_codec::PayloadWriter},
        value::Value,
    },
    message::spelling::option,
};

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

#[derive(Serialize, Deserialize)]
pub(super) struct CsvHeader {
    syntax: Syntax,
    width: usize,
    /// The columns to read, by position and name.
    chosen: Vec<(usize, String)>,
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

impl CsvHeader {
    fn payload(&self, mut record: CsvRow) -> Result<Bytes> {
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
        let mut payload = PayloadWriter::with_capacity(names + record.range.clone().count());
        for (at, name) in &self.chosen {
            let field = record.fields.get_mut(*at).ok_or_else(stale_index)?;
            payload.field(name, &Value::Text(std::mem::take(field)));
        }
        Ok(payload.finish())
    }

    pub(super) fn unpack(&self, offset: u64, raw: Bytes) -> Result<Bytes> {
        let mut records = CsvRows::new(self.syntax);
        self.payload(records.next(&mut Input::fetched(offset, raw))?.ok_or_else(stale_index)?)
    }
}

/// With [`Dialect::Tabs`], a `revised` result means that the quotation marks are not quoting, and
/// that the walk has stopped at the first.
pub(super) fn walk(
    reading: &Reading,
    input: &mut Input,
    dialect: Dialect,
    visit: Visit,
) -> Result<ShardIndex> {
    let syntax = Syntax::of(input, dialect != Dialect::Open, dialect != Dialect::Unquoted)?;
    let mut records = CsvRows::new(syntax);
    match rows(reading, input, &mut records, visit) {
        // No writer that quotes can have made it, and many writers of TSV never quote.
        Err(_) if records.misquoted && dialect == Dialect::Tabs => {
            Ok(ShardIndex { revised: true, ..ShardIndex::empty(Format::Csv) })
        }
        walked => walked,
    }
}

fn rows(
    reading: &Reading,
    input: &mut Input,
    records: &mut CsvRows,
    visit: Visit,
) -> Result<ShardIndex> {
    let Some(mut first) = records.next(input)? else { return Ok(ShardIndex::empty(Format::Csv)) };
    limits::HEADER.check(first.range.end - first.range.start, first.start)?;
    if first.fields.iter().any(|name| name.contains('\0')) {
        return Err(damaged(first.start, "its header has a NUL byte, so it is not text in UTF-8"));
    }
    let mut next = records.next(input)?;
    // A delimiter at the end of each line makes no column.
    let is_filled =
        |at: usize| next.iter().any(|row| row.fields.get(at).is_some_and(|it| !it.is_empty()));
    while first.fields.len() > 1
        && first.fields.last().is_some_and(String::is_empty)
        && !is_filled(first.fields.len() - 1)
    {
        first.fields.pop();
    }
    if first.fields.len() > 2 && first.fields[1..].iter().all(String::is_empty) {
        return Err(Error::invalid(
            "has a title in its first row, where the names of its columns belong; remove the rows above those",
        ));
    }
    let names = names(first.fields);
    let chosen = reading.choose(&names)?.into_iter().map(|at| (at, names[at].clone())).collect();
    let header = CsvHeader { syntax: records.syntax, width: names.len(), chosen };
    // Rows of bare delimiters are samples, except at the end, where spreadsheets leave them.
    let mut empty: Vec<(Range<u64>, Bytes)> = Vec::new();
    while let Some(record) = next {
        let (range, fields) = (record.range.clone(), &record.fields);
        let is_bare =
            fields.iter().all(String::is_empty) && range.end - range.start < fields.len() as u64;
        if is_bare && fields.len() >= header.width {
            limits::EMPTY_ROWS.check(empty.len() as u64, record.start)?;
            let payload =
                empty.last().map_or_else(|| header.payload(record), |(_, it)| Ok(it.clone()))?;
            empty.push((range, payload));
        } else if !is_bare
            && (header.width == 1 || !matches!(&fields[..], [it] if it.trim().is_empty()))
        {
            let own = (range, header.payload(record)?);
            for (range, payload) in empty.drain(..).chain([own]) {
                visit(range, payload)?;
            }
        }
        next = records.next(input)?;
    }
    let columns = header.chosen.iter().map(|(_, name)| Column { name: name.clone(), kind: None });
    let (detail, columns) = (codec::encode(&header), Some(columns.collect()));
    Ok(ShardIndex { detail, columns, ..ShardIndex::empty(Format::Csv) })
}
