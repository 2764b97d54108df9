//! WebDataset: neighbouring tar members whose paths agree up to the first dot of the file name.

use std::{collections::BTreeSet, ops::Range};

use bytes::Bytes;

use super::{
    Reading, damaged,
    input::Input,
    limits,
    sequential::{Found, Visit},
    stale_index,
    tar::{self, Kind, Member},
};
use crate::{
    Error, Result,
    format::{keys::is_litter, value::Value, value_codec::Payload},
};

/// How many field names to remember, for the message about an unknown column.
const REMEMBERED: usize = 200;

/// The sample and the field that a member belongs to, if any. Field names are in lower case, as
/// WebDataset's own reader gives them.
fn split(member: &Member) -> Result<Option<(String, String)>> {
    let path = String::from_utf8_lossy(&member.path);
    let refuse = |what: &str, way_out: &str| {
        Err(Error::invalid(format_args!(
            "has {what} at byte {}, {path}; write the archive again {way_out}",
            member.start
        )))
    };
    if member.kind == Kind::Sparse {
        return refuse("a sparse member", "with no sparse files");
    }
    let top = path.split('/').next().unwrap_or_default();
    let reserved = top.len() >= 4 && top.starts_with("__") && top.ends_with("__");
    let file = path.rfind('/').map_or(0, |slash| slash + 1);
    let dot = match path[file..].find('.') {
        Some(dot @ 1..) if member.kind != Kind::Other && !reserved && !is_litter(&path) => {
            file + dot
        }
        _ => return Ok(None),
    };
    if member.kind == Kind::Link {
        return refuse("a link", "with \"tar --dereference --hard-dereference\"");
    }
    if str::from_utf8(&member.path).is_err() {
        return refuse("a name that is not UTF-8", "with names in UTF-8");
    }
    Ok(Some((path[..dot].to_owned(), path[dot + 1..].to_lowercase())))
}

/// The members of a sample so far.
struct Sample {
    name: String,
    /// From the first chosen member to the last. While there is none it is the first member, so
    /// that a sample never has an empty range.
    range: Range<u64>,
    seen: BTreeSet<String>,
    /// With each one's place among the chosen columns.
    fields: Vec<(usize, String, Bytes)>,
    bytes: u64,
}

impl Sample {
    fn new(name: String) -> Self {
        Self { name, range: 0..0, seen: BTreeSet::new(), fields: Vec::new(), bytes: 0 }
    }

    /// Reads the member's content, or passes over it if it was not chosen.
    fn add(
        &mut self,
        reading: &Reading,
        member: &Member,
        field: String,
        input: &mut Input,
    ) -> Result<()> {
        if !self.seen.insert(field.clone()) {
            let why = format_args!("sample {} has a second member {field:?}", self.name);
            return Err(damaged(member.start, why));
        }
        limits::MEMBERS.check(self.seen.len() as u64, member.start)?;
        let place = match &reading.columns {
            Some(columns) => columns.iter().position(|column| column.to_lowercase() == field),
            None => Some(0),
        };
        let Some(place) = place else {
            input.skip(member.size)?;
            if self.range.is_empty() {
                self.range = member.start.offset..input.at();
            }
            return Ok(());
        };
        if self.fields.is_empty() {
            self.range.start = member.start.offset;
        }
        // A field's tag and two lengths take a few bytes.
        self.bytes = self.bytes.saturating_add(member.size).saturating_add(field.len() as u64 + 8);
        limits::SAMPLE.check(self.bytes, member.start)?;
        self.fields.push((place, field, input.take(member.size)?));
        self.range.end = input.at();
        Ok(())
    }

    fn finish(mut self) -> Found {
        self.fields.sort_by_key(|(place, ..)| *place);
        let mut payload = Payload::with_capacity(self.bytes as usize);
        for (_, name, content) in self.fields {
            payload.field(&name, &Value::Bytes(content));
        }
        Found { range: self.range, name: Some(self.name), payload: payload.finish() }
    }
}

pub(super) fn walk(reading: &Reading, input: &mut Input, visit: Visit) -> Result<()> {
    let columns: Option<Vec<_>> =
        reading.columns.as_ref().map(|all| all.iter().map(|name| name.to_lowercase()).collect());
    let mut current: Option<Sample> = None;
    let mut met = BTreeSet::new();
    while let Some(member) = tar::next(input)? {
        if let Some((name, field)) = split(&member)? {
            if let Some(whole) = current.take_if(|sample| sample.name != name)
                && !visit(whole.finish())?
            {
                return Ok(());
            }
            if columns.as_ref().is_some_and(|all| met.len() < REMEMBERED || all.contains(&field)) {
                met.insert(field.clone());
            }
            current.get_or_insert_with(|| Sample::new(name)).add(reading, &member, field, input)?;
        } else {
            input.skip(member.size)?;
        }
        input.skip(tar::padding(member.size))?;
    }
    tar::finish(input)?;
    if let Some(last) = current {
        Reading { columns, ..reading.clone() }.choose(&Vec::from_iter(met))?;
        visit(last.finish())?;
    }
    Ok(())
}

pub(super) fn unpack(reading: &Reading, offset: u64, raw: Bytes) -> Result<Bytes> {
    let mut input = Input::fetched(offset, raw);
    let mut current: Option<Sample> = None;
    loop {
        let at = input.place();
        let member = tar::next(&mut input)?.ok_or_else(|| damaged(at, "a header is all zeros"))?;
        match split(&member)? {
            Some((name, _)) if current.as_ref().is_some_and(|sample| sample.name != name) => {
                return Err(stale_index());
            }
            Some((name, field)) => current
                .get_or_insert_with(|| Sample::new(name))
                .add(reading, &member, field, &mut input)?,
            None => input.skip(member.size)?,
        }
        if input.is_done()? {
            return current.map(|sample| sample.finish().payload).ok_or_else(stale_index);
        }
        input.skip(tar::padding(member.size))?;
    }
}
