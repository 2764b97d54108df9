//! Token files, bare and described.

use super::{records::npy, *};

const NARROW: &[u8] = b"\x01\0\x02\0\x03\0\0\x01\x05\0";
const WIDE: &[u8] = b"\x01\0\0\0\x02\0\0\0\x03\0\0\0\0\x01\0\0\x05\0\0\0";
const PAIRS: &str = r#"{"data":[1,2]}{"data":[3,256]}"#;

pub(super) fn llm_c(magic: u32, version: u32, tokens: &[u8]) -> Vec<u8> {
    let mut header = [magic, version, 5].map(u32::to_le_bytes).concat();
    header.resize(1024, 0);
    [&header, tokens].concat()
}

pub(super) fn packed() -> Vec<u8> {
    [&b"LITPKDS"[..], &1u64.to_le_bytes(), &[8], &5u64.to_le_bytes(), NARROW].concat()
}

/// Of sequences of 2, 0 and 3 tokens of `int32`.
pub(super) fn megatron() -> Vec<u8> {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let lengths = [2u32, 0, 3].map(u32::to_le_bytes).concat();
    [
        b"MMIDIDX\0\0".to_vec(),
        words(&[1]),
        vec![4],
        words(&[3, 2]),
        lengths,
        words(&[0, 8, 8, 0, 3]),
    ]
    .concat()
}

fn tokens(
    dtype: Option<&str>,
    length: Option<u64>,
    shard: &[u8],
    hint: Hint<'_>,
) -> Result<String> {
    let reading = Reading {
        dtype: dtype.map(Into::into),
        sequence_length: length,
        ..Reading::new(Format::Tokens)
    };
    let (index, payloads) = fuzz::read_all(&reading, &Store::new(shard), hint)?;
    let rows = payloads.into_iter().map(|it| fields(Format::Tokens, &index.detail, it).unwrap());
    Ok(json(rows.collect()).concat())
}

#[test]
fn bare_tokens_are_cut_into_whole_sequences() {
    let bare = |dtype, length, shard| tokens(dtype, length, shard, Hint::Nothing);
    assert_eq!(bare(Some("uint16"), Some(2), NARROW).unwrap(), PAIRS);
    assert_refused(bare(Some("uint16"), Some(2), &NARROW[..9]), "cut short at byte 9");
    assert_refused(bare(None, Some(2), NARROW), ".dtype()");
    assert_refused(bare(Some("uint16"), None, NARROW), ".sequence_length()");
    assert_refused(bare(Some("é"), Some(2), NARROW), "uint16");
    assert_refused(bare(Some("uint16"), Some(0), NARROW), ".sequence_length()");
}

#[test]
fn a_header_is_no_token_and_says_their_type() {
    for (shard, dtype) in [
        (llm_c(20240520, 1, NARROW), "uint16"),
        (llm_c(20240520, 1, WIDE), "uint32"),
        (llm_c(20240801, 7, WIDE), "uint32"),
        (npy("'<i4'", "False", "(5,)", WIDE), "int32"),
        (packed(), "uint16"),
    ] {
        let read = |dtype, shard| tokens(dtype, Some(2), shard, Hint::Nothing);
        assert_eq!(read(None, &shard).unwrap(), PAIRS);
        assert_eq!(read(Some(dtype), &shard).unwrap(), PAIRS);
        assert_refused(read(Some("uint8"), &shard), &format!("tokens of {dtype}, not uint8"));
        assert!(read(None, &shard[..shard.len() - 4]).is_err());
    }
}

#[test]
fn a_header_in_a_file_that_was_not_looked_into_is_not_served() {
    let unseen = |shard: &[u8]| tokens(Some("uint16"), Some(4), shard, Hint::Bare);
    assert_eq!(unseen(NARROW).unwrap(), r#"{"data":[1,2,3,256]}"#);
    assert_refused(unseen(&llm_c(20240520, 1, NARROW)), "has a header");
}

#[test]
fn what_is_plainly_something_else_is_not_tokens() {
    for (shard, words) in [
        (llm_c(20240522, 1, NARROW), "questions"),
        (llm_c(20240328, 2, NARROW), "tokenizers"),
        (llm_c(20240520, 2, NARROW), "version 2"),
        (npy("'<u2'", "False", "(1, 5)", NARROW), "rows of 5"),
        (gzip(NARROW), "gzip"),
        (b"PK\x03\x04....".to_vec(), "zip"),
        (megatron(), "index"),
        ([1u32, 12, 16, 7].map(u32::to_le_bytes).concat(), "LitData"),
    ] {
        assert_refused(tokens(Some("uint16"), Some(2), &shard, Hint::Nothing), words);
    }
}

#[test]
fn megatrons_index_gives_the_type_and_the_sequences() {
    let index = Bytes::from(megatron());
    let read = |dtype, length, shard| tokens(dtype, length, shard, Hint::Megatron(&index));
    assert_eq!(read(None, Some(2), WIDE).unwrap(), PAIRS);
    assert_eq!(read(None, None, WIDE).unwrap(), r#"{"data":[1,2]}{"data":[]}{"data":[3,256,5]}"#);
    assert_refused(read(Some("uint16"), Some(2), WIDE), "int32");
    for len in [0, 16] {
        assert_refused(read(None, Some(2), &WIDE[..len]), "cut short");
    }
    for len in (1..70).filter(|&len| len != 62) {
        assert_refused(tokens(None, None, WIDE, Hint::Megatron(&index.slice(..len))), ".idx");
    }
}

#[test]
fn datatroves_metadata_gives_the_type_and_the_count() {
    let read =
        |text: &'static str| tokens(None, Some(2), WIDE, Hint::Datatrove(&Bytes::from(text)));
    assert_eq!(read("gpt2|4\n5\n5.00 T").unwrap(), PAIRS);
    assert_refused(read("gpt2|4\n6\n"), "cut short");
}

#[test]
fn sequences_start_a_stride_apart_and_none_runs_past_the_end() {
    let rows = |length, stride| {
        let reading = Reading {
            dtype: Some("uint8".into()),
            sequence_length: length,
            stride: Some(stride),
            ..Reading::new(Format::Tokens)
        };
        reading.check()?;
        let (_, rows) = fuzz::read_all(&reading, &Store::new(b"abcdefgh"), Hint::Nothing)?;
        Ok(rows.iter().map(|row| str::from_utf8(row).unwrap()).collect::<Vec<_>>().join(" "))
    };
    assert_eq!(rows(Some(4), 3).unwrap(), "abcd defg");
    assert_eq!(rows(Some(6), 1).unwrap(), "abcdef bcdefg cdefgh");
    assert_eq!(rows(Some(2), 3).unwrap(), "ab de gh");
    assert_eq!(rows(Some(2), u64::MAX).unwrap(), "ab");
    assert_eq!(rows(Some(9), 8).unwrap(), "");
    assert_refused(rows(Some(4), 0), "at least one token apart");
    assert_refused(rows(None, 3), ".sequence_length()");
}
