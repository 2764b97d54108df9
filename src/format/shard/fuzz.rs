//! Reading all of a shard, for the fuzzer and the tests.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Decoder, Format, Hint, Layout, Reading, ShardBytes, ShardIndex, fields, index_shard, input,
    magic, tfrecord,
};
use crate::{Result, format::u64_at};

/// A few bytes can stand for billions of equal rows.
const MOST_ROWS: usize = 100_000;

/// Indexes a shard and makes each row's payload from the index. Panics if the index breaks its own
/// rules, or if a payload differs from the one kept on the way.
pub(super) fn read_all(
    reading: &Reading,
    shard: &dyn ShardBytes,
    hint: Hint<'_>,
) -> Result<(ShardIndex, Vec<Bytes>)> {
    let mut kept = Vec::new();
    let index = index_shard(reading, shard, hint, &mut |row, payload| {
        kept.extend((row < MOST_ROWS as u64).then_some((row, payload)));
    })?;
    let rows = index.layout.rows();
    assert!(index.names.as_ref().is_none_or(|names| names.len() as u64 == rows));
    assert!(index.checks.as_ref().is_none_or(|checks| checks.len() as u64 == rows));

    let decoder = Decoder::open(reading, &index.detail)?;
    let mut payloads = Vec::new();
    let ranges = match &index.layout {
        &Layout::Fixed { start, stride, count } => (0..count.min(MOST_ROWS as u64))
            .map(|row| start + row * stride..start + (row + 1) * stride)
            .collect(),
        &Layout::Strided { start, stride, len, count } => (0..count.min(MOST_ROWS as u64))
            .map(|row| start + row * stride..start + row * stride + len)
            .collect(),
        Layout::Chunks { .. } => unreachable!("no shard is in chunks"),
        Layout::Ranges(ranges) => ranges.clone(),
        Layout::Blocks(blocks) => {
            for block in blocks {
                assert!(block.rows > 0);
                decoder.decode_block(block, shard, &mut |_, payload| {
                    payloads.push(payload);
                    payloads.len() < MOST_ROWS
                })?;
            }
            Vec::new()
        }
    };
    let may_overlap = matches!(index.layout, Layout::Strided { .. });
    let edges = |range: &Range<u64>| [if may_overlap { range.end } else { range.start }, range.end];
    assert!(ranges.iter().flat_map(edges).chain([shard.len()]).is_sorted());
    for (row, range) in ranges.into_iter().enumerate() {
        let check = index.checks.as_ref().map(|checks| checks[row]);
        payloads.push(decoder.unpack(
            row as u64,
            range.start,
            input::read(shard, range)?,
            check,
        )?);
    }
    for (row, payload) in kept.into_iter().filter(|_| !index.revised) {
        assert_eq!(payloads[row as usize], payload, "row {row}");
    }
    Ok((index, payloads))
}

/// Reads `bytes` as a shard, as a payload and as a manifest's detail, and returns the samples that
/// it has as a shard. Tokens come after three lines: their type, the sequence length, and the
/// length of a file beside them, which comes first.
pub fn shard(format: Format, mut bytes: &[u8]) -> usize {
    let _ = (magic::by_magic(bytes), magic::has_lines(bytes));
    let mut reading = Reading::new(format);
    let mut beside = Bytes::new();
    if format == Format::Tokens {
        let mut parts = bytes.splitn(4, |&byte| byte == b'\n');
        let mut line = || parts.next().and_then(|line| str::from_utf8(line).ok());
        reading.dtype = line().filter(|line| !line.is_empty()).map(str::to_owned);
        reading.sequence_length = line().and_then(|line| line.parse().ok());
        let len = line().and_then(|line| line.parse().ok()).unwrap_or(0);
        bytes = parts.next().unwrap_or_default();
        beside = Bytes::copy_from_slice(bytes.split_off(..len).unwrap_or_default());
    }
    let bytes = Bytes::copy_from_slice(bytes);
    for (_, value) in fields(format, &bytes, bytes.clone()).unwrap_or_default() {
        value.to_json();
    }
    let _ = Decoder::open(&reading, &bytes).and_then(|it| it.unpack(0, 0, bytes.clone(), None));

    let mut mended = bytes.to_vec();
    mend_checksums(format, &mut mended);
    if mended != bytes {
        read_columns(reading.clone(), &mended.into(), Hint::Nothing);
    }
    let hints = match format {
        Format::Csv => vec![Hint::Nothing, Hint::Tabs],
        _ if beside.is_empty() => vec![Hint::Nothing],
        _ => vec![Hint::Megatron(&beside), Hint::Datatrove(&beside)],
    };
    hints.into_iter().map(|hint| read_columns(reading.clone(), &bytes, hint)).max().unwrap_or(0)
}

/// Reads every column, and then the last alone.
fn read_columns(mut reading: Reading, bytes: &Bytes, hint: Hint<'_>) -> usize {
    let Ok((index, payloads)) = read_all(&reading, bytes, hint) else { return 0 };
    let (samples, mut last) = (payloads.len(), None);
    for payload in payloads {
        let mut fields = fields(reading.format, &index.detail, payload).expect("a payload decodes");
        fields.iter().for_each(|(_, value)| drop(value.to_json()));
        last = fields.pop();
    }
    reading.columns = last.map(|(name, _)| vec![name]);
    let _ = read_all(&reading, bytes, hint);
    samples
}

/// Puts right the checksums that guard lengths and offsets, so that a fuzzer gets past them.
fn mend_checksums(format: Format, bytes: &mut [u8]) -> Option<()> {
    match format {
        Format::WebDataset => {
            for header in bytes.chunks_exact_mut(512).filter(|block| block[257] == b'u') {
                header[148..156].fill(b' ');
                let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
                header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
            }
        }
        Format::TfRecord => {
            let mut rest = bytes;
            loop {
                let len = u64_at(rest, 0)?;
                for len in [8, len] {
                    let (guarded, after) = rest.split_at_mut_checked(len.try_into().ok()?)?;
                    let (checksum, after) = after.split_first_chunk_mut()?;
                    (*checksum, rest) = (tfrecord::masked_crc(guarded).to_le_bytes(), after);
                }
            }
        }
        Format::FfRecord => {
            let end = usize::try_from(u64_at(bytes, 4)?).ok()?.checked_add(1)?.checked_mul(12)?;
            let checksum = crc_fast::crc32_iso_hdlc(bytes.get(4..end)?);
            bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        }
        _ => {}
    }
    Some(())
}
