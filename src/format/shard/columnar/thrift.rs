//! A pass over Parquet's Thrift metadata before the `parquet` crate sees it. The crate reserves
//! memory for the counts that it finds and recurses as deep as a schema goes, and neither a failed
//! allocation nor a stack overflow can be caught.

use bytes::Buf;

use crate::format::stored::value_codec::{MAX_DEPTH, leb128, unzigzag};

/// Parquet's own structures nest about six deep.
const MAX_NESTING: usize = 32;
const STRUCT: u8 = 12;

/// Takes an integer, with the ids of the fields that lead to it.
type OnInteger<'a> = &'a mut dyn FnMut(&[i64], i64);

/// Moves past one value in the compact protocol. Every element of a list takes at least a byte,
/// so a count that passes is no larger than the input.
fn walk(
    bytes: &mut &[u8],
    kind: u8,
    path: &mut Vec<i64>,
    depth: usize,
    visit: OnInteger,
) -> Option<()> {
    let depth = depth.checked_sub(1)?;
    match kind {
        1..=3 => bytes.try_get_u8().ok().map(drop),
        4..=6 => leb128(bytes).map(|number| visit(path, unzigzag(number))),
        7 => bytes.split_off(..8).map(drop),
        8 => {
            let len = usize::try_from(leb128(bytes)?).ok()?;
            bytes.split_off(..len).map(drop)
        }
        9 | 10 => {
            let head = bytes.try_get_u8().ok()?;
            let count = if head >> 4 == 15 { leb128(bytes)? } else { u64::from(head >> 4) };
            (0..count).try_for_each(|_| walk(bytes, head & 15, path, depth, visit))
        }
        STRUCT => {
            let mut id = 0i64;
            loop {
                let head = bytes.try_get_u8().ok()?;
                id = match (head >> 4, head & 15) {
                    (_, 0) => return Some(()),
                    (0, _) => unzigzag(leb128(bytes)?),
                    (step, _) => id.checked_add(step.into())?,
                };
                // A field that is true or false says so in its type, and has no value.
                if head & 15 > 2 {
                    path.push(id);
                    walk(bytes, head & 15, path, depth, visit)?;
                    path.pop();
                }
            }
        }
        _ => None,
    }
}

/// Whether a footer is well formed, with a schema that is a tree of modest depth.
pub(super) fn is_sound_footer(mut footer: &[u8]) -> bool {
    // The schema is a list of nodes in depth-first order, each with its number of children.
    // Every node but perhaps the root has a repetition, which comes before that number.
    let mut children = vec![0];
    let mut visit = |path: &[i64], number| match path {
        [2, 3] => children.push(0),
        [2, 5] => *children.last_mut().unwrap_or(&mut 0) = number,
        _ => {}
    };
    if walk(&mut footer, STRUCT, &mut Vec::new(), MAX_NESTING, &mut visit).is_none() {
        return false;
    }
    let mut open: Vec<i64> = Vec::new();
    children.iter().all(|&count| {
        while open.pop_if(|left| *left == 0).is_some() {}
        if let Some(left) = open.last_mut() {
            *left -= 1;
        }
        open.push(count);
        (0..=children.len() as i64).contains(&count) && open.len() <= MAX_DEPTH
    })
}

/// What the pages of a column chunk claim to hold once decompressed, if their headers are sound:
/// all of them, and the dictionary alone.
pub(super) fn claimed_bytes(mut chunk: &[u8]) -> Option<(u64, u64)> {
    let (mut total, mut dictionary) = (0u64, 0);
    while !chunk.is_empty() {
        let (mut full, mut stored, mut entries) = (-1, -1, 0);
        walk(&mut chunk, STRUCT, &mut Vec::new(), MAX_NESTING, &mut |path, number| match path {
            [2] => full = number,
            [3] => stored = number,
            [7, 1] => entries = number,
            _ => {}
        })?;
        // An entry of a dictionary takes at least a bit.
        if !(0..=full.saturating_mul(8)).contains(&entries) {
            return None;
        }
        chunk.split_off(..usize::try_from(stored).ok()?)?;
        total = total.checked_add(u64::try_from(full).ok()?)?;
        dictionary = dictionary.max(if entries > 0 { full as u64 } else { 0 });
    }
    Some((total, dictionary))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A footer with only a schema, of these numbers of children.
    fn footer(children: &[u8]) -> Vec<u8> {
        let nodes = children.iter().flat_map(|count| [0x35, 0, 0x25, count * 2, 0]);
        [0x29, 0xfc, children.len() as u8].into_iter().chain(nodes).chain([0]).collect()
    }

    #[test]
    fn a_wide_schema_passes_and_a_deep_one_does_not() {
        assert!(is_sound_footer(&footer(&[&[50][..], &[1, 0].repeat(50)].concat())));
        assert!(!is_sound_footer(&footer(&[&[1; 100][..], &[0]].concat())));
    }

    #[test]
    fn counts_beyond_the_bytes_are_refused() {
        assert!(!is_sound_footer(&[0x49, 0xfc, 0xff, 0xff, 0xff, 0xff, 0x07, 0, 0]));
        assert!(!is_sound_footer(&footer(&[60, 0])));
    }
}
