//! No bytes make the readers of tailcut's own formats panic.

use bytes::Bytes;

use crate::format::{
    crc32c,
    stored::{
        checkpoint::{Record, ending, split_line},
        manifest::Manifest,
        mirror_record, segment,
    },
};

/// So that a fuzzer gets past the checksum of a manifest or of a mirror's record.
fn with_right_checksum(bytes: &[u8]) -> Bytes {
    let mut bytes = bytes.to_vec();
    if let Some(checksum) = bytes.get(16..).map(|rest| crc32c(&[rest])) {
        bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    }
    bytes.into()
}

/// Checks that only the encoder's own bytes pass as a mirror's record, and that its rows are found.
pub fn mirror_record(bytes: &[u8]) {
    let Ok(record) = mirror_record::Record::parse(with_right_checksum(bytes)) else { return };
    let rows: Vec<_> = record.rows().collect();
    assert_eq!(mirror_record::Record::new(record.primary(), rows.iter()).bytes(), record.bytes());
    let sorted = rows.is_sorted_by_key(|row| row.key);
    for row in &rows {
        assert!(record.find_digest(row.key).map_or(!sorted, |found| found.key == row.key));
    }
}

/// Reads all of a manifest.
pub fn manifest(bytes: &[u8]) {
    let Ok(manifest) = Manifest::parse(with_right_checksum(bytes)) else { return };
    for index in (0..=manifest.len()).take(1000) {
        let spot = manifest.spot(index).inspect(|spot| _ = spot.size());
        let found = spot.and_then(|spot| Some((spot.key(), manifest.find(&spot.key())?)));
        // Where shards overlap, which no listing makes, a key may lead anywhere.
        let files = found.filter(|_| manifest.reading().is_none());
        assert!(
            files.is_none_or(|(key, at)| manifest.entry(at).is_some_and(|entry| entry.key == key))
        );
        assert!(manifest.top_folder(index).is_none_or(|folder| folder.end <= manifest.len()));
    }
}

/// Checks that only the encoder's own bytes pass as a record or a header, and that no change does.
pub fn segment_record(bytes: &[u8]) {
    assert!(
        segment::Header::decode(bytes).is_none_or(|header| bytes.starts_with(&header.encode()))
    );
    let Some((identity, _)) = segment::peek_record(bytes) else { return };
    let payload = &bytes[segment::RECORD_HEADER..];
    let mut record = [&segment::record_header(&identity, payload)[..], payload].concat();
    assert_eq!(segment::check_record(bytes), (record == bytes).then_some(identity));
    assert_eq!(segment::check_record(&record), Some(identity));
    let at = identity.position as usize % record.len();
    record[at] ^= 1 << (identity.version % 8);
    assert_eq!(segment::check_record(&record), None);
}

/// Checks that whatever parses is written and read back the same, with the checksums put right so
/// that a fuzzer gets past them.
pub fn checkpoint_record(bytes: &[u8]) {
    let (first, body) = split_line(bytes);
    let fields = first.trim_ascii_end();
    let start = [fields, format!(",\"blake3\":\"{}\"", blake3::hash(body)).as_bytes()].concat();
    let sealed = [&start, ending(&start).as_bytes(), b"\n", body].concat();
    for record in [bytes, &sealed].into_iter().flat_map(Record::parse) {
        assert_eq!(Record::parse(&record.encode()).ok().as_ref(), Some(&record));
        let _ = Record::join(vec![record]);
    }
}
