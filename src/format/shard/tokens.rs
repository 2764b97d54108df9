//! Runs of tokens: bare, behind a header, or described by a file beside them.

use bytes::Bytes;

use super::{
    Hint, Layout, Reading, ShardBytes, ShardIndex, check_end,
    compression::Compression,
    cut_short, decode_detail,
    dtype::{ArrayType, element_size, is_a_number, name_of},
    input::{self, Input},
    megatron, npy,
    reading::sequence,
    stale_index,
};
use crate::{
    Error, Result,
    format::{stored::codec, u32_at, u64_at, value::Value},
    message::spelling::option,
};

/// 256 words, of which the first three are a date, a version and the number of tokens.
const LLM_C_HEADER: u64 = 1024;
/// The magic, a version, the code of a type and the number of tokens.
const PACKED_HEADER: u64 = 24;

/// Starts the detail of a file that was taken to be bare without a look. No number starts so.
pub(super) const UNSEEN: &[u8] = &[0xff, 2];

/// Where a file's tokens start, and their type if the file says it.
#[derive(Default)]
struct TokenRun {
    start: u64,
    dtype: Option<String>,
}

/// The file's own type, which the user's must not contradict.
fn settle<'a>(reading: &'a Reading, own: Option<&'a str>) -> Result<&'a str> {
    let (dtype, length) = (option("dtype"), option("sequence_length"));
    let same = |one: &str, other: &str| {
        one[1..] == other[1..]
            && (one.starts_with('>') == other.starts_with('>') || element_size(one) == Some(1))
    };
    match (own, reading.token_dtype()) {
        (Some(own), Some(given)) if !same(own, given) => Err(Error::invalid(format_args!(
            "was written with tokens of {}, not {}; leave out {dtype}",
            name_of(own),
            name_of(given)
        ))),
        (Some(dtype), _) | (_, Some(dtype)) => Ok(dtype),
        (None, None) => Err(Error::invalid(format_args!(
            "has no header; give {dtype} and {length} to read it as tokens, \
             or {}",
            option("format").choice("files")
        ))),
    }
}

pub(super) fn index(reading: &Reading, shard: &dyn ShardBytes, hint: Hint) -> Result<ShardIndex> {
    let len = shard.len();
    let table = match hint {
        Hint::Megatron(index) => megatron::IdxFile::open(index)?,
        _ => None,
    };
    let run = match (hint, &table) {
        (_, Some(table)) => TokenRun { start: 0, dtype: Some(table.dtype.to_owned()) },
        (Hint::Bare, _) => TokenRun::default(),
        (Hint::Datatrove(metadata), _) => datatrove(metadata, len)?,
        _ => header(reading, shard)?,
    };
    let dtype = settle(reading, run.dtype.as_deref())?;
    let Some(length) = reading.sequence_length else {
        let Some(ranges) = table.map(|table| table.last(u64::MAX, len)).transpose()?.flatten()
        else {
            return Err(Error::invalid(format_args!(
                "is one long run of {} tokens; say how many make a sample with {}",
                name_of(dtype),
                option("sequence_length")
            )));
        };
        let any_length = ArrayType { dtype: dtype.to_owned(), shape: Vec::new() };
        let index = ShardIndex::new(Layout::Ranges(ranges), codec::encode(&any_length));
        return Ok(ShardIndex { revised: true, ..index });
    };
    table.map(|table| table.last(1, len)).transpose()?;
    let ((row, size), body) = (sequence(dtype, length)?, len - run.start);
    let token = size / length;
    if !body.is_multiple_of(token) {
        return Err(Error::corrupt(format_args!(
            "is cut short at byte {len}, within a token of {token} bytes; check {}, or copy \
             or write it again",
            option("dtype")
        )));
    }
    let layout = match reading.stride.map(|tokens| tokens.saturating_mul(token)) {
        None => Layout::Fixed { start: run.start, stride: size, count: body / size },
        Some(stride) => {
            let count = body.checked_sub(size).map_or(0, |rest| rest / stride + 1);
            count.checked_mul(size).ok_or_else(|| {
                Error::invalid(format_args!("has too many samples; raise {}", option("stride")))
            })?;
            Layout::Strided { start: run.start, stride, len: size, count }
        }
    };
    let revised = run.start > 0 || reading.dtype.is_none();
    let mark = if matches!(hint, Hint::Bare) { UNSEEN } else { &[] };
    Ok(ShardIndex { revised, ..ShardIndex::new(layout, [mark, &codec::encode(&row)].concat()) })
}

/// Refuses the first sample of such a file if it is a header after all.
pub(super) fn check_start(start: &[u8]) -> Result<()> {
    let is_llm_c = matches!(u32_at(start, 0), Some(20240520 | 20240801));
    if is_llm_c || start.starts_with(npy::MAGIC) || start.starts_with(b"LITPKDS") {
        return Err(Error::corrupt(format_args!(
            "has a header, unlike the token files around it; read it apart, and leave it out here \
             with {}",
            option("exclude")
        )));
    }
    Ok(())
}

pub(super) fn row(detail: &[u8], payload: Bytes) -> Result<Value> {
    let ArrayType { dtype, .. } = decode_detail(detail.strip_prefix(UNSEEN).unwrap_or(detail))?;
    let tokens = element_size(&dtype).and_then(|size| (payload.len() as u64).checked_div(size));
    tokens
        .and_then(|tokens| ArrayType { dtype, shape: vec![tokens] }.filled(payload))
        .ok_or_else(stale_index)
}

fn header(reading: &Reading, shard: &dyn ShardBytes) -> Result<TokenRun> {
    let (len, mut input) = (shard.len(), Input::hop(shard));
    let head = input.peek(PACKED_HEADER as usize)?;
    let other = |what: &str| {
        Err(Error::invalid(format_args!(
            "is {what}, not a run of tokens; leave it out with {}",
            option("exclude")
        )))
    };
    if head.starts_with(npy::MAGIC) {
        let (_, row) = npy::header(&mut input)?;
        let width: u64 = row.shape.iter().product();
        if !is_a_number(&row.dtype) {
            return other("an array of what are not numbers");
        }
        if width != 1 && (reading.sequence_length, reading.stride) != (Some(width), None) {
            return Err(Error::invalid(format_args!(
                "has rows of {width} values already; read those with {} alone",
                option("format").choice("npy")
            )));
        }
        return Ok(TokenRun { start: input.at(), dtype: Some(row.dtype) });
    }
    if head.starts_with(b"LITPKDS") {
        let (code, count) = head.get(15).zip(u64_at(head, 16)).ok_or_else(|| cut_short(len))?;
        return counted(PACKED_HEADER, megatron::dtype_of((*code).into())?, count, len);
    }
    match [0, 4, 8].map(|at| u32_at(head, at).map(u64::from)) {
        // Some who copied the first layout kept its number and wrote wider tokens.
        [Some(20240520), Some(1), Some(count)] if len == LLM_C_HEADER + 4 * count => {
            counted(LLM_C_HEADER, "<u4", count, len)
        }
        [Some(20240520), Some(1), Some(count)] => counted(LLM_C_HEADER, "<u2", count, len),
        [Some(20240801), Some(7), Some(count)] => counted(LLM_C_HEADER, "<u4", count, len),
        [Some(20240520 | 20240801), Some(version @ ..=99), _] => {
            other(&format!("in the unknown version {version} of llm.c's layout"))
        }
        [Some(20240522), Some(..=99), _] => other("one of llm.c's files of questions"),
        [Some(20240326..=20240328 | 20240803), Some(..=99), _] => {
            other("one of llm.c's models or tokenizers")
        }
        _ if head.starts_with(b"PK\x03\x04") => other("a zip archive, such as torch.save writes"),
        _ if head.starts_with(b"\x89HDF\r\n") => other("an HDF5 file"),
        _ if head.starts_with(b"ARROW1\0\0") || head.starts_with(b"PAR1\x15") => other("a table"),
        _ if is_a_chunk(head, len) => other("a chunk of LitData"),
        _ if megatron::is_an_index(head) => other("a Megatron index"),
        // zlib's two bytes are as likely to be a token.
        _ if len > 3 && !matches!(Compression::of(head)?, None | Some(Compression::Zlib)) => {
            Err(Compression::or_not_a("a token file", head))
        }
        _ => Ok(TokenRun::default()),
    }
}

/// LitData's chunks start with a count and the items' offsets, the first just past their table.
fn is_a_chunk(head: &[u8], len: u64) -> bool {
    let [count, first, second] = [0, 4, 8].map(|at| u32_at(head, at).map_or(0, u64::from));
    let last = u32_at(head, 4 * (count as usize + 1)).map(u64::from);
    count > 0
        && first == 4 * (count + 2)
        && second > first
        && last.is_none_or(|last| last == len)
        && second <= len
}

/// A run that must be `count` tokens long and end the file.
fn counted(start: u64, dtype: &str, count: u64, len: u64) -> Result<TokenRun> {
    let size = element_size(dtype).ok_or_else(stale_index)?;
    let end = count.saturating_mul(size).saturating_add(start);
    check_end(end, len, format_args!("its {count} tokens"))?;
    Ok(TokenRun { start, dtype: Some(dtype.to_owned()) })
}

/// datatrove's `.ds.metadata` has `TOKENIZER|BYTES` on one line and the count on the next.
fn datatrove(metadata: &dyn ShardBytes, len: u64) -> Result<TokenRun> {
    let text = input::read(metadata, 0..metadata.len().min(input::WINDOW))?;
    let text = String::from_utf8_lossy(&text);
    let mut lines = text.lines();
    let dtype = match lines.next().and_then(|line| line.rsplit_once('|')) {
        Some((_, "2")) => "<u2",
        Some((_, "4")) => "<u4",
        _ => return Ok(TokenRun::default()),
    };
    match lines.next().and_then(|count| count.parse().ok()) {
        Some(count) => counted(0, dtype, count, len),
        None => Ok(TokenRun { start: 0, dtype: Some(dtype.to_owned()) }),
    }
}
