//! One read's pieces: which the group has, which this node is to read, and which another is reading.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;

use super::{
    Group,
    command::{Command, Reply, Verb},
    write_queue::QUEUE_BYTES,
    writes::Lease,
};
use crate::{
    format::stored::segment::{Identity, RECORD_HEADER, check_record},
    policy::request::group::{Cut, runs},
};

/// Of the keys and the values. Another version uses other keys, so the two share nothing.
const VERSION: u32 = 1;
const DEFAULT_NAMESPACE: &str = "default";
/// Pieces that start in the same stretch of this many bytes lie on the same node of a cluster.
const STRIPE: u64 = 4 << 20;
/// Every value expires, so that a server that evicts only such values, or none, makes room at last.
const TTL: Duration = Duration::from_secs(7 * 86_400);
/// Without a version, nothing else would ever show that an object was overwritten after all.
const UNVERSIONED_TTL: Duration = Duration::from_secs(86_400);
/// A file of unknown size is one value: this is what it is taken to weigh, and the most that it may.
const UNSIZED_GUESS: u64 = 128 << 10;
const MAX_UNSIZED: usize = 32 << 20;

enum Piece {
    Missing,
    /// This node is to read it from the store.
    Ours,
    Found(Bytes),
}

pub(crate) struct Search {
    group: Arc<Group>,
    object: Identity,
    /// What one read of the store would have to bring.
    pub span: Range<u64>,
    sized: bool,
    pieces: Vec<(Range<u64>, Piece)>,
    leases: Vec<Arc<Lease>>,
}

impl Search {
    /// For `span` of an object, or for all of one whose size is unknown. `None` if that is nothing,
    /// or too much to share.
    pub fn new(
        group: &Arc<Group>,
        object: Identity,
        span: Option<Range<u64>>,
        cut: &Cut,
    ) -> Option<Self> {
        let (sized, span) = (span.is_some(), span.unwrap_or(0..UNSIZED_GUESS));
        if span.end.checked_sub(span.start)? > QUEUE_BYTES {
            return None;
        }
        let cut = if sized { cut } else { &Cut::Whole };
        let pieces: Vec<_> =
            cut.pieces(&span).into_iter().map(|range| (range, Piece::Missing)).collect();
        let (group, leases) = (group.clone(), Vec::new());
        (!pieces.is_empty()).then_some(Self { group, object, span, sized, pieces, leases })
    }

    /// Bytes that were neither found nor left for this node to read.
    pub fn missing(&self) -> u64 {
        let missing = self.pieces.iter().filter(|(_, piece)| matches!(piece, Piece::Missing));
        missing.map(|(range, _)| range.end - range.start).sum()
    }

    pub fn is_complete(&self) -> bool {
        self.pieces.iter().all(|(_, piece)| matches!(piece, Piece::Found(_)))
    }

    /// Asks for the missing pieces in one round trip. With `lease`, those that the group lacks and
    /// no other node is reading become ours.
    pub async fn ask(&mut self, lease: bool) {
        if lease && !self.group.may_write() {
            return self.take_over();
        }
        let (mut asked, mut commands) = (Vec::new(), Vec::new());
        for (at, (range, piece)) in self.pieces.iter().enumerate() {
            if matches!(piece, Piece::Missing) {
                // The lease first: its last holder wrote the value before letting go of it.
                commands.extend(
                    lease.then(|| Command { key: self.lease_key(range), verb: Verb::Lease }),
                );
                commands.push(Command { key: self.key(range), verb: Verb::Get });
                asked.push(at);
            }
        }
        let Some(replies) = self.group.run(&commands, self.missing()).await else {
            return self.take_over();
        };
        let (mut replies, mut granted) = (replies.into_iter(), Vec::new());
        for at in asked {
            let range = &self.pieces[at].0;
            let leased = if lease { replies.next() } else { Some(Reply::No) };
            if matches!(leased, Some(Reply::Yes)) {
                granted.push(self.lease_key(range));
            }
            // A wrong value is ours to replace.
            let piece = match (replies.next(), leased) {
                (Some(Reply::Value(record)), _) => {
                    self.verified(range, record).map_or(Piece::Ours, Piece::Found)
                }
                (Some(Reply::No), Some(Reply::No)) => Piece::Missing,
                _ => Piece::Ours,
            };
            self.pieces[at].1 = piece;
        }
        if !granted.is_empty() {
            self.leases.push(self.group.hold(granted));
        }
    }

    /// Stops waiting for the group or for other nodes.
    pub fn take_over(&mut self) {
        for (_, piece) in &mut self.pieces {
            if matches!(piece, Piece::Missing) {
                *piece = Piece::Ours;
            }
        }
    }

    /// The ranges that this node is to read now.
    pub fn ours(&self) -> Vec<Range<u64>> {
        runs(self.pieces.iter().map(|(range, piece)| (range.clone(), matches!(piece, Piece::Ours))))
    }

    /// Takes in what the store gave for `run`, and shares it in the background.
    pub fn fill(&mut self, run: &Range<u64>, bytes: &Bytes) {
        let usual = if self.object.version == 0 { UNVERSIONED_TTL } else { TTL };
        let (ttl, mut sets) = (self.group.address.ttl.unwrap_or(usual), Vec::new());
        for at in 0..self.pieces.len() {
            let (range, piece) = &self.pieces[at];
            let inside = run.start <= range.start && range.end <= run.end;
            if !inside || matches!(piece, Piece::Found(_)) {
                continue;
            }
            let payload = match self.sized {
                true => bytes
                    .slice((range.start - run.start) as usize..(range.end - run.start) as usize),
                false => bytes.clone(),
            };
            if payload.len() <= MAX_UNSIZED {
                let verb = Verb::Set(self.identity(range), payload.clone(), ttl);
                sets.push(Command { key: self.key(range), verb });
            }
            self.pieces[at].1 = Piece::Found(payload);
        }
        let more = self.pieces.iter().any(|(_, piece)| matches!(piece, Piece::Ours));
        let leases = if more { self.leases.clone() } else { std::mem::take(&mut self.leases) };
        self.group.write(sets, bytes.len() as u64, leases);
    }

    /// The bytes that were asked for, once it is complete, with zeroes between rows.
    pub fn bytes(&self) -> Bytes {
        if let [(range, Piece::Found(bytes))] = &self.pieces[..]
            && *range == self.span
        {
            return bytes.clone();
        }
        let Range { start, end } = self.span;
        let mut whole = Vec::with_capacity((end - start) as usize);
        for (range, piece) in &self.pieces {
            if let Piece::Found(bytes) = piece {
                let (from, to) = (range.start.max(start), range.end.min(end));
                whole.resize((from - start) as usize, 0);
                whole.extend_from_slice(
                    &bytes[(from - range.start) as usize..(to - range.start) as usize],
                );
            }
        }
        whole.resize((end - start) as usize, 0);
        whole.into()
    }

    fn verified(&self, range: &Range<u64>, record: Bytes) -> Option<Bytes> {
        (check_record(&record)? == self.identity(range))
            .then(|| record.slice(RECORD_HEADER..))
            .filter(|payload| !self.sized || payload.len() as u64 == range.end - range.start)
    }

    fn identity(&self, range: &Range<u64>) -> Identity {
        Identity { position: if self.sized { range.start } else { u64::MAX }, ..self.object }
    }

    fn key(&self, range: &Range<u64>) -> String {
        let namespace = self.group.address.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE);
        let (object, version) = (u128::from_be_bytes(self.object.object), self.object.version);
        let (stripe, start) = (range.start / STRIPE, range.start);
        let length = if self.sized { range.end - start } else { 0 };
        format!(
            "tailcut:{namespace}:{VERSION}:{{{object:032x}.{stripe}}}:{version:x}:{start}+{length}"
        )
    }

    fn lease_key(&self, range: &Range<u64>) -> String {
        self.key(range) + ":lease"
    }
}
