//! No row comes before the checksum that covers it.

use super::*;

/// Without compression, so that a flipped bit changes a row and only the checksum tells.
fn stored_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd_with_checksum(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_decoder_hands_out_no_row_of_a_damaged_piece() {
    let text: Vec<u8> = noise(3 << 20).iter().map(|byte| b'0' + byte % 64).collect();
    let lines: Vec<_> = text.chunks(10_000).map(|line| [b"\"", line, b"x\"\n"].concat()).collect();
    let (whole, halves) = (lines.concat(), [lines[..100].concat(), lines[100..].concat()]);
    let members = halves.map(|half| stored_gzip(&half)).concat();
    let reading = Reading::new(Format::JsonLines);
    for shard in [stored_gzip(&whole), members, zlib(&whole), zstd_with_checksum(&whole)] {
        let index =
            index_shard(&reading, &Bytes::from(shard.clone()), Hint::Nothing, &mut |_, _| ())
                .unwrap();
        let Layout::Blocks(blocks) = &index.layout else { panic!("{:?}", index.layout) };
        // Indexes of earlier releases have no detail.
        for detail in [&index.detail[..], &[]] {
            let decoder = Decoder::open(&reading, detail).unwrap();
            let decode = |shard: Vec<u8>| {
                decoder.decode_block(&blocks[0], &Bytes::from(shard), &mut |row, payload| {
                    assert!(lines[row as usize].trim_ascii_end() == payload, "row {row}");
                    true
                })
            };
            for at in [500, shard.len() / 2, shard.len() - 500] {
                let mut damaged = shard.clone();
                damaged[at] ^= 1;
                assert_eq!(decode(damaged).unwrap_err().kind(), ErrorKind::Corrupt);
            }
            decode(shard.clone()).unwrap();
        }
    }
}
