//! WebDataset: neighbouring tar members whose paths agree up to the first dot of the file name.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use bytes::Bytes;

use super::{
    Format, Reading, ShardIndex, Visit, cut_short, damaged,
    input::Input,
    limits, stale_index,
    tar::{self, MemberKind, TarMember},
};
use crate::{
    Error, Result,
    format::{keys::is_litter, stored::value_codec::PayloadWriter, value::Value},
};

/// How many field names to remember, for the message about an unknown column.
const REMEMBERED: usize = 200;

/// The sample and the field that a member belongs to, if any. Field names are in lower case, as
/// WebDataset's own reader gives them.
fn split(member: &TarMember) -> Result<Option<(String, String)>> {
    let path = String::from_utf8_lossy(&member.path);
    let refuse = |what: &str, way_out: &str| {
        Err(Error::invalid(format_args!(
            "has {what} at byte {}, {path}; write the archive again {way_out}",
            member.start
        )))
    };
    if member.kind == MemberKind::Sparse {
        return refuse("a sparse member", "with no sparse files");
    }
    let top = path.split('/').next().unwrap_or_default();
    let reserved = top.len() >= 4 && top.starts_with("__") && top.ends_with("__");
    let file = path.rfind('/').map_or(0, |slash| slash + 1);
    let dot = match path[file..].find('.') {
        Some(dot @ 1..) if member.kind != MemberKind::Other && !reserved && !is_litter(&path) => {
            file + dot
        }
        _ => return Ok(None),
    };
    if member.kind == MemberKind::Link {
        return refuse("a link", "with \"tar --dereference --hard-dereference\"");
    }
    if str::from_utf8(&member.path).is_err() {
        return refuse("a name that is not UTF-8", "with names in UTF-8");
    }
    Ok(Some((path[..dot].to_owned(), path[dot + 1..].to_lowercase())))
}

/// The members of a sample so far.
#[derive(Default)]
struct SampleMembers {
    name: String,
    /// From the first chosen member to the last. While there is none it is the first member, so
    /// that a sample never has an empty range.
    range: Range<u64>,
    seen: BTreeSet<String>,
    /// With each one's place among the chosen columns.
    fields: Vec<(usize, String, Bytes)>,
    bytes: u64,
}

impl SampleMembers {
    /// Reads the member's content, or passes over it if it was not chosen.
    fn add(
        &mut self,
        reading: &Reading,
        member: &TarMember,
        (name, field): (String, String),
        input: &mut Input,
    ) -> Result<()> {
        self.name = name;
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

    fn payload(&mut self) -> Bytes {
        self.fields.sort_by_key(|(place, ..)| *place);
        let mut payload = PayloadWriter::with_capacity(self.bytes as usize);
        for (_, name, content) in self.fields.drain(..) {
            payload.field(&name, &Value::Bytes(content));
        }
        payload.finish()
    }
}

/// Which fields each sample so far has had, as a bit for each of the first names.
#[derive(Default)]
struct SeenFields {
    bits: HashMap<String, u32>,
    samples: HashMap<u64, u64>,
    latest: u64,
}

impl SeenFields {
    fn mask(&mut self, sample: &SampleMembers) -> u64 {
        let mut bit = |field: &String| match (self.bits.get(field), self.bits.len() as u32) {
            (Some(&bit), _) => bit,
            (None, next @ ..63) => *self.bits.entry(field.clone()).or_insert(next),
            (None, _) => 63,
        };
        sample.seen.iter().fold(0, |mask, field| mask | 1 << bit(field))
    }

    /// Refuses the second half of a sample. A name that comes again with its fields is a repeat.
    fn add(&mut self, sample: &SampleMembers) -> Result<()> {
        self.latest = self.mask(sample);
        let name = xxhash_rust::xxh3::xxh3_64(sample.name.as_bytes());
        match self.samples.insert(name, self.latest) {
            Some(earlier) if earlier & self.latest == 0 => Err(Error::invalid(format_args!(
                "has the members of the sample {} apart, and WebDataset takes each part for a \
                 sample; write the archive again in order, as with \"tar --sort=name\"",
                sample.name
            ))),
            _ => Ok(()),
        }
    }

    /// Whether it has some of the fields of the sample before it, and no others.
    fn is_half(&mut self, sample: &SampleMembers) -> bool {
        let mask = self.mask(sample);
        mask != self.latest && mask & !self.latest == 0
    }
}

pub(super) fn walk(reading: &Reading, input: &mut Input, visit: Visit) -> Result<ShardIndex> {
    let columns: Option<Vec<_>> =
        reading.columns.as_ref().map(|all| all.iter().map(|name| name.to_lowercase()).collect());
    let mut current: Option<SampleMembers> = None;
    let (mut names, mut met, mut seen) = (Vec::new(), BTreeSet::new(), SeenFields::default());
    let unended = loop {
        if input.is_done()? {
            break true;
        }
        let Some(member) = tar::next(input)? else { break false };
        if let Some((name, field)) = split(&member)? {
            if let Some(mut whole) = current.take_if(|sample| sample.name != name) {
                seen.add(&whole)?;
                visit(whole.range.clone(), whole.payload())?;
                names.push(whole.name);
            }
            if columns.as_ref().is_some_and(|all| met.len() < REMEMBERED || all.contains(&field)) {
                met.insert(field.clone());
            }
            current.get_or_insert_default().add(reading, &member, (name, field), input)?;
        } else {
            input.skip(member.size)?;
        }
        input.skip(tar::padding(member.size))?;
    };
    tar::finish(input)?;
    if unended && current.as_ref().is_none_or(|last| seen.is_half(last)) {
        return Err(cut_short(input.place()));
    }
    if let Some(mut last) = current {
        seen.add(&last)?;
        Reading { columns, ..reading.clone() }.choose(&Vec::from_iter(met))?;
        visit(last.range.clone(), last.payload())?;
        names.push(last.name);
    }
    Ok(ShardIndex { names: Some(names), unended, ..ShardIndex::empty(Format::WebDataset) })
}

pub(super) fn unpack(reading: &Reading, offset: u64, raw: Bytes) -> Result<Bytes> {
    let mut input = Input::fetched(offset, raw);
    let mut current: Option<SampleMembers> = None;
    loop {
        let at = input.place();
        let member = tar::next(&mut input)?.ok_or_else(|| damaged(at, "a header is all zeros"))?;
        match split(&member)? {
            Some((name, _)) if current.as_ref().is_some_and(|sample| sample.name != name) => {
                return Err(stale_index());
            }
            Some(own) => current.get_or_insert_default().add(reading, &member, own, &mut input)?,
            None => input.skip(member.size)?,
        }
        if input.is_done()? {
            return current.as_mut().map(SampleMembers::payload).ok_or_else(stale_index);
        }
        input.skip(tar::padding(member.size))?;
    }
}
