//! The hashes of whole shards that MDS's `index.json` has, if its writer was asked for any.

use std::collections::BTreeMap;

use xxhash_rust::{xxh3::Xxh3, xxh32::Xxh32, xxh64::Xxh64};

use super::input::Input;
use crate::Error;

/// Takes the next bytes, and gives the hash of all so far in hex.
type Hasher = Box<dyn FnMut(&[u8]) -> String>;
type Algorithm = (&'static str, fn() -> Hasher);

/// Mosaic's names, the quickest first.
const ALGORITHMS: [Algorithm; 17] = [
    ("xxh3_64", || hasher(Xxh3::new(), Xxh3::update, |it| format!("{:016x}", it.digest()))),
    ("xxh3_128", xxh128),
    ("xxh128", xxh128),
    ("xxh64", || hasher(Xxh64::new(0), Xxh64::update, |it| format!("{:016x}", it.digest()))),
    ("xxh32", || hasher(Xxh32::new(0), Xxh32::update, |it| format!("{:08x}", it.digest()))),
    ("sha1", digest::<sha1::Sha1>),
    ("sha256", digest::<sha2::Sha256>),
    ("sha224", digest::<sha2::Sha224>),
    ("blake2b", digest::<blake2::Blake2b512>),
    ("md5", digest::<md5::Md5>),
    ("sha512", digest::<sha2::Sha512>),
    ("sha384", digest::<sha2::Sha384>),
    ("blake2s", digest::<blake2::Blake2s256>),
    ("sha3_224", digest::<sha3::Sha3_224>),
    ("sha3_256", digest::<sha3::Sha3_256>),
    ("sha3_384", digest::<sha3::Sha3_384>),
    ("sha3_512", digest::<sha3::Sha3_512>),
];

/// What all of a shard's stored bytes must come to.
#[derive(Clone)]
pub(crate) struct ShardHash {
    algorithm: Algorithm,
    hex: String,
}

impl ShardHash {
    /// The one that is quickest to check, of those that a file has by their algorithms' names.
    pub(crate) fn quickest(mut hashes: BTreeMap<String, String>) -> Option<Self> {
        let hash =
            |algorithm: Algorithm| Some(Self { algorithm, hex: hashes.remove(algorithm.0)? });
        ALGORITHMS.into_iter().find_map(hash)
    }

    /// Reads as `stored` does, but fails before the end if the hash differs.
    pub(super) fn checking<'a>(&'a self, stored: Input<'a>) -> Input<'a> {
        let ((name, new), end) = (self.algorithm, stored.end());
        let mut hasher = new();
        stored.in_pieces(move |at, piece| {
            let hash = hasher(piece);
            if Some(at + piece.len() as u64) == end && !hash.eq_ignore_ascii_case(&self.hex) {
                return Err(Error::corrupt(format_args!(
                    "is damaged: it does not match its {name} in index.json; copy or write it again"
                )));
            }
            Ok(())
        })
    }
}

fn hasher<S: 'static>(mut state: S, update: fn(&mut S, &[u8]), so_far: fn(&S) -> String) -> Hasher {
    Box::new(move |bytes| {
        update(&mut state, bytes);
        so_far(&state)
    })
}

fn xxh128() -> Hasher {
    hasher(Xxh3::new(), Xxh3::update, |it| format!("{:032x}", it.digest128()))
}

fn digest<D: sha2::Digest + Clone + 'static>() -> Hasher {
    let hex = |it: &D| it.clone().finalize().iter().map(|byte| format!("{byte:02x}")).collect();
    hasher(D::new(), |it, bytes| it.update(bytes), hex)
}
