//! Each test writes its own shards.

mod checksums;
#[cfg(feature = "arrow")]
mod columnar;
mod magic;
mod records;
mod seeds;
mod text;
mod tokens;
mod webdataset;
mod zip;

use std::{cell::Cell, io::Write};

use super::*;
use crate::{ErrorKind, format::value::Value};

type Fields = Vec<(String, Value)>;

/// A shard in a store that counts what it is asked for and streams in small, odd chunks.
struct Store {
    bytes: Bytes,
    requests: Cell<u64>,
    fetched: Cell<u64>,
    /// A read that reaches past this fails.
    fails_after: u64,
}

impl Store {
    fn new(bytes: &[u8]) -> Self {
        let bytes = Bytes::copy_from_slice(bytes);
        Self { bytes, requests: Cell::new(0), fetched: Cell::new(0), fails_after: u64::MAX }
    }

    fn serve(&self, range: Range<u64>) -> Result<Bytes> {
        assert!(range.start < range.end && range.end <= self.len(), "{range:?}");
        if range.end > self.fails_after {
            return Err(Error::new(ErrorKind::Throttled, "slow down"));
        }
        self.fetched.set(self.fetched.get() + range.end - range.start);
        input::read(&self.bytes, range)
    }
}

impl ShardBytes for Store {
    fn len(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn read_all(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.requests.set(self.requests.get() + ranges.len() as u64);
        ranges.iter().map(|range| self.serve(range.clone())).collect()
    }

    fn stream(&self, range: Range<u64>) -> Box<dyn Iterator<Item = Result<Bytes>> + '_> {
        assert!(!range.is_empty());
        self.requests.set(self.requests.get() + 1);
        Box::new(range.clone().step_by(97).map(move |at| self.serve(at..range.end.min(at + 97))))
    }
}

fn with_columns(format: Format, columns: &[&str]) -> Reading {
    Reading {
        columns: Some(columns.iter().map(|&name| name.into()).collect()),
        ..Reading::new(format)
    }
}

fn read_as(reading: &Reading, shard: &[u8]) -> Result<Vec<Fields>> {
    let (index, payloads) = fuzz::read_all(reading, &Store::new(shard), Hint::Nothing)?;
    Ok(payloads.into_iter().map(|it| fields(reading.format, &index.detail, it).unwrap()).collect())
}

fn read(format: Format, shard: &[u8]) -> Result<Vec<Fields>> {
    read_as(&Reading::new(format), shard)
}

fn index_of(reading: &Reading, shard: &[u8]) -> ShardIndex {
    index_shard(reading, &Store::new(shard), Hint::Nothing, &mut |_, _| ()).unwrap()
}

fn json(rows: Vec<Fields>) -> Vec<String> {
    rows.into_iter().map(|row| Value::Struct(row).to_json()).collect()
}

/// The bytes of each row's first field.
fn data(format: Format, shard: &[u8]) -> Vec<Bytes> {
    read(format, shard).unwrap().iter().map(|row| row[0].1.to_bytes()).collect()
}

/// The requests and bytes that indexing takes, and the rows that it keeps.
fn cost_of_indexing(reading: &Reading, shard: &[u8]) -> (u64, u64, u64) {
    let (store, mut kept) = (Store::new(shard), 0);
    index_shard(reading, &store, Hint::Nothing, &mut |_, _| kept += 1).unwrap();
    (store.requests.get(), store.fetched.get(), kept)
}

#[track_caller]
fn assert_refused<T: fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// Every cut is an error with an offset, gets a warning, or loses nothing.
#[track_caller]
fn assert_cuts_are_noticed(format: Format, shard: &[u8]) {
    let whole = read(format, shard).unwrap();
    for len in 1..shard.len() {
        match read(format, &shard[..len]) {
            Ok(_) if index_of(&Reading::new(format), &shard[..len]).unended => {}
            Ok(rows) => assert_eq!(rows, whole, "cut at {len}"),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Corrupt, "cut at {len}: {error}");
                assert!(error.to_string().contains("at byte "), "{error}");
            }
        }
    }
}

/// The rows of each copy with one flipped bit that still reads.
fn flips(format: Format, shard: &[u8]) -> impl Iterator<Item = (usize, Vec<Fields>)> {
    (0..shard.len()).flat_map(|at| [0, 1, 2 + at % 5, 7].map(|bit| (at, bit))).filter_map(
        move |(at, bit)| {
            let mut changed = shard.to_vec();
            changed[at] ^= 1 << bit;
            Some((at, read(format, &changed).ok()?))
        },
    )
}

#[track_caller]
fn assert_flips_lose_no_rows(format: Format, shard: &[u8]) {
    let whole = read(format, shard).unwrap().len();
    for (at, rows) in flips(format, shard) {
        assert_eq!(rows.len(), whole, "{format}, flip at {at}");
    }
}

#[track_caller]
fn assert_flips_change_nothing(format: Format, shard: &[u8]) {
    let whole = read(format, shard).unwrap();
    for (at, rows) in flips(format, shard) {
        assert_eq!(rows, whole, "flip at {at}");
    }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    liblzma::encode_all(bytes, 0).unwrap()
}

fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Bytes that do not compress.
fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

#[test]
fn a_format_is_spelt_the_same_everywhere() {
    for (format, _) in Format::ALL {
        assert_eq!(format.to_string().parse::<Format>().unwrap(), format);
        assert_eq!(serde_json::to_value(format).unwrap(), format.to_string());
        assert_eq!(Format::ALL[format as usize].0, format);
    }
    assert_refused("rar".parse::<Format>(), "webdataset, tfrecord");
}

#[test]
fn settings_that_do_not_suit_the_format_are_refused() {
    assert_refused(
        Reading { dtype: Some("uint8".into()), ..Reading::new(Format::Npy) }.check(),
        "Format::Tokens",
    );
    assert_refused(with_columns(Format::JsonLines, &["text"]).check(), "one field");
    assert_refused(with_columns(Format::Mds, &["a", "a"]).check(), "twice");
    assert_refused(with_columns(Format::Mds, &[]).check(), "empty");
    assert_eq!(Reading::new(Format::Parquet).check().is_ok(), cfg!(feature = "arrow"));
}

#[test]
fn an_empty_object_has_no_samples_and_costs_no_request() {
    let formats = Format::ALL.map(|(format, _)| format);
    for format in formats.into_iter().skip(1).filter(|&it| Reading::new(it).check().is_ok()) {
        assert_eq!(read(format, b"").unwrap().len(), 0);
        assert_eq!(cost_of_indexing(&Reading::new(format), b""), (0, 0, 0));
    }
}

#[test]
fn the_stores_own_error_comes_back_through_a_decompressor() {
    let lines: String = noise(2000).iter().map(|byte| format!("[{byte}]\n")).collect();
    for shard in [lines.clone().into_bytes(), gzip(lines.as_bytes()), zstd(lines.as_bytes())] {
        let store = Store { fails_after: shard.len() as u64 - 1, ..Store::new(&shard) };
        let error =
            index_shard(&Reading::new(Format::JsonLines), &store, Hint::Nothing, &mut |_, _| ())
                .unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Throttled, "slow down"));
    }
}

#[test]
fn a_block_stops_when_asked_and_must_have_the_rows_indexed() {
    let shard = Bytes::from(gzip(b"1\n2\n3\n"));
    let decoder = Decoder::open(&Reading::new(Format::JsonLines), &[]).unwrap();
    let decode = |rows, wanted| {
        let block = Block { rows, stored_bytes: 0, decoded_bytes: 0, locator: [0; 2] };
        let mut seen = Vec::new();
        let mut emit = |row, _| {
            seen.push(row);
            seen.len() < wanted
        };
        decoder.decode_block(&block, &shard, &mut emit).map(|()| seen)
    };
    assert_eq!(decode(3, 2).unwrap(), [0, 1]);
    assert_refused(decode(2, 9), "more rows than the 2");
    assert_refused(decode(4, 9), "fewer rows than the 4");
}

#[test]
fn a_detail_that_was_tampered_with_is_refused() {
    fn shareable(_: &(impl Send + Sync)) {}
    let opened = Decoder::open(&Reading::new(Format::Mds), &[0xff; 9]).map(|it| shareable(&it));
    assert_refused(opened, "tailcut index");
    assert_refused(fields(Format::Npy, &[0xff; 9], Bytes::new()), "tailcut index");
}
