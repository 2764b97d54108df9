//! Tells a record that was never finished from one that was damaged.

use super::segment::{RECORD_HEADER, check_record};

/// Every page size is a multiple of this.
const PAGE: u64 = 4096;

/// Whether a record at `offset` fails its check as one does whose writing stopped part of the way:
/// it has the zeros of an unwritten file at its end or, since that may go last, at its header's.
pub(crate) fn is_torn(bytes: &[u8], offset: u64) -> bool {
    // A kill takes effect between two pages. Only a write that fails can stop elsewhere.
    let stops_short = |part: &[u8], enough: u64| {
        let zeros = part.iter().rev().take_while(|&&byte| byte == 0).count() as u64;
        zeros >= enough || zeros > (offset + part.len() as u64 - 1) % PAGE
    };
    check_record(bytes).is_none()
        && bytes
            .get(..RECORD_HEADER)
            .is_some_and(|header| stops_short(bytes, 4) || stops_short(header, PAGE))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::stored::segment::{Identity, record_header};

    #[test]
    fn a_write_that_stopped_at_any_page_is_torn_and_a_flipped_bit_is_not() {
        let whole = Identity { object: [1; 16], version: 1, position: u64::MAX };
        let record = [&record_header(&whole, &[7; 60])[..], &[7; 60]].concat();
        for written in 1..record.len() {
            let offset = PAGE - written as u64;
            for end in [record.len(), RECORD_HEADER].into_iter().filter(|&end| end > written) {
                let mut torn = record.clone();
                torn[written..end].fill(0);
                assert!(is_torn(&torn, offset), "{written}..{end}");
            }
            let mut flipped = record.clone();
            flipped[written] ^= 16;
            assert!(!is_torn(&flipped, offset) && !is_torn(&record, offset), "{written}");
        }
    }
}
