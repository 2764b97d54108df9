//! Epochs: a rank's order, read ahead and put through the ladder.

mod batches;
mod builder;
mod feed;
mod indices;
mod ledger;
mod ledger_writer;
mod lookup;
mod nodes;
mod resume;
mod shards;
mod timing;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

pub use self::{
    batches::Batches, builder::LoaderBuilder, indices::Indices, ledger::for_rank, nodes::Partition,
};
use self::{
    feed::{Feed, Taken},
    ledger::LedgerFile,
    lookup::Ahead,
};
use crate::{
    Dataset, Error, LoaderState, OnLate, Result, Shuffle,
    api::stand_ins::{Classes, Items},
    format::stored::{
        ledger::{Event, Line, RecordedEpoch},
        state::{Run, Standing},
    },
    policy::{
        order::{
            blocks::{BlockOrder, Shards},
            rank::{Order, RankOrder},
            share::{Remainder, Share, Tail},
            shuffle::Permutation,
        },
        schedule::{
            ahead::{self, ReadAhead},
            ladder::Window,
            replay::Script,
        },
    },
    read::NodeShare,
    sys::Lock,
};

/// Counts for the epoch that is under way, or was last.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Samples served.
    pub samples: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Those that were resident before the store was asked for them. Stand-ins do not count.
    pub hits: u64,
    /// Those that came from the group, and so not from the store. They are not among the `hits`.
    pub group_hits: u64,
    /// Hedges sent to the dataset's store meanwhile.
    pub hedges: u64,
    /// Late samples that were served after others that were planned behind them.
    pub swapped: u64,
    /// Late samples that another stood in for.
    pub replaced: u64,
}

/// What does not change over a loader's life.
struct Setup {
    data: Dataset,
    items: Items,
    /// The number of items.
    count: u64,
    run: Run,
    order: Option<Arc<[u64]>>,
    /// A given order is the whole job's.
    shard_order: bool,
    batch_size: usize,
    window: Window,
    /// The window is filled this many samples at a time, which weigh about this many bytes.
    step: (u64, u64),
    /// With the block shuffle alone.
    shards: Option<Arc<Shards>>,
    /// With a partition by node alone.
    node_share: Option<Arc<NodeShare>>,
    /// For an epoch in the shuffle's order, and for one in a given order.
    on_late: (OnLate, OnLate),
    deadline: Option<Duration>,
    max_replace: f64,
    classes: Option<Classes>,
    epochs: Option<u64>,
    replay: Option<BTreeMap<u64, RecordedEpoch>>,
    /// What became of a replaced sample's read, if it proved to be more than late.
    verdict: Arc<Mutex<Option<Error>>>,
}

/// What changes as samples are handed over.
struct LoaderRecord {
    state: LoaderState,
    /// The state was loaded, and its epoch has not been begun since.
    resuming: bool,
    /// Counts the epochs begun, so that one that was left can tell.
    generation: u64,
    ledger: Option<LedgerFile>,
    stats: Stats,
    hedges_before: u64,
    later_group_hits: Arc<AtomicU64>,
    /// The compute that was marked in the step under way.
    marked: Option<Duration>,
    ahead: Arc<Mutex<Ahead>>,
}

/// One rank's way through a dataset, epoch by epoch. [`Dataset::loader`] builds it.
///
/// A run that stops after a batch goes on from its saved [`state`](Self::state):
///
/// ```
/// # #[tokio::main] async fn main() -> tailcut::Result<()> {
/// # let [folder, files] = [(); 2].map(|()| tempfile::tempdir().unwrap());
/// # (0..10).for_each(|n| std::fs::write(files.path().join(format!("{n}.jpg")), "pixels").unwrap());
/// # let cache = tailcut::Cache::builder(folder.path()).open().await?;
/// # let data = cache.dataset(files.path()).open().await?;
/// let options = data.loader().seed(7).batch_size(6);
/// let mut loader = options.clone().build()?;
/// let first = loader.epoch(0).next().await.unwrap()?;
/// let saved = loader.state().to_json();
///
/// let state = tailcut::LoaderState::from_json(&saved)?;
/// let mut loader = options.resume(state).build()?;
/// let rest = loader.epoch(0).next().await.unwrap()?;
/// assert_eq!((data.len(), first.len(), rest.len()), (10, 6, 4));
/// # Ok(())
/// # }
/// ```
pub struct Loader {
    setup: Arc<Setup>,
    record: Arc<Mutex<LoaderRecord>>,
}

impl Loader {
    /// Begins an epoch, or goes on with it if the loader was resumed there, and starts reading.
    /// An epoch that was under way ends.
    pub fn epoch(&mut self, epoch: u64) -> Batches {
        Batches::new(self.begin(epoch, self.setup.order.clone(), 0, false))
    }

    /// The same in an order of your own, as [`LoaderBuilder::order`] takes one.
    pub fn epoch_in_order(
        &mut self,
        epoch: u64,
        indices: impl IntoIterator<Item = u64>,
    ) -> Batches {
        Batches::new(self.begin(epoch, Some(indices.into_iter().collect()), 0, false))
    }

    /// Samples that this rank serves in a whole epoch.
    pub fn samples(&self) -> u64 {
        self.setup.plan(0, self.setup.order.clone(), Remainder::default()).len()
    }

    /// Where the loader stands, as of the last batch handed over.
    pub fn state(&self) -> LoaderState {
        let record = self.record.locked();
        record.flush_for_a_state();
        record.state.clone()
    }

    /// What has happened in the latest epoch so far.
    pub fn stats(&self) -> Stats {
        let record = self.record.locked();
        let later = record.later_group_hits.load(Ordering::Relaxed);
        Stats { group_hits: record.stats.group_hits + later, ..record.stats }
    }

    /// The epochs in the ledger that is being replayed.
    pub fn recorded_epochs(&self) -> Vec<u64> {
        self.setup.replay.iter().flat_map(BTreeMap::keys).copied().collect()
    }

    fn begin(
        &self,
        epoch: u64,
        order: Option<Arc<[u64]>>,
        skip: u64,
        for_other_process: bool,
    ) -> Result<Epoch> {
        let (setup, mut record) = (&self.setup, self.record.locked());
        order
            .as_deref()
            .map_or(Ok(()), |order| builder::check_indices("the order", order, setup.count))?;
        let digest = order.as_deref().map(|order| builder::digest("", order));
        let dealt = order.as_ref().filter(|_| setup.shard_order).map(|order| order.len() as u64);
        let on_late = if order.is_some() { setup.on_late.1 } else { setup.on_late.0 };
        let resumed = record
            .state
            .standing
            .clone()
            .filter(|standing| record.resuming && standing.epoch == epoch);
        let recorded = setup.recorded(epoch)?;
        let standing = resumed.clone().or_else(|| {
            recorded.map(|recorded| Standing {
                progress: recorded.recording.start.clone(),
                ..recorded.standing.clone()
            })
        });
        let mut standing = standing.unwrap_or_else(|| Standing { epoch, ..Standing::default() });
        let unfit = |what| {
            Error::invalid(format_args!("epoch {epoch} cannot go on as it was recorded: {what}"))
        };
        let differs = |at: &Standing| (&at.order, at.dealt) != (&digest, dealt);
        if differs(&standing) && (standing.progress.cursor > 0 || !standing.rest.is_whole())
            || recorded.is_some_and(|recorded| differs(&recorded.standing))
        {
            return Err(unfit("it was begun in another order; seed whatever makes the order"));
        }
        (standing.order, standing.dealt) = (digest, dealt);
        let plan = setup.plan(epoch, order, standing.rest.clone());
        if !standing.rest.fits(plan.items) || !standing.progress.fits(plan.len()) {
            return Err(unfit("it had more samples than this loader's"));
        }
        let script = recorded.map(|recorded| {
            let known = recorded
                .recording
                .turns
                .iter()
                .all(|(_, turn)| turn.stand_in.is_none_or(|item| item < setup.count));
            Script::new(&recorded.recording, plan.len())
                .filter(|script| known && script.start().served() <= standing.progress.served())
                .ok_or_else(|| unfit("the ledger's events do not fit together"))
        });
        let script = script.transpose()?;
        if resumed.is_none() {
            let (progress, skip) = (&mut standing.progress, skip.min(plan.len()));
            match &script {
                Some(script) => {
                    (progress.served()..skip).for_each(|at| _ = progress.advance(script.turn(at)))
                }
                None => progress.cursor = skip,
            }
        }

        // Data loaders begin passes that they throw away, which must earn no allowance.
        let left_unfinished =
            |at: &Standing| at.epoch == epoch && at.progress.served() < plan.len();
        let counted = resumed.is_some()
            || for_other_process && record.state.standing.as_ref().is_some_and(left_unfinished);
        let allowance = &mut record.state.allowance;
        allowance.planned = allowance.planned.saturating_add(if counted { 0 } else { plan.len() });
        let len = plan.share.len(plan.items, &Remainder::default());
        let declared = setup.epochs.map(|epochs| epochs.saturating_mul(len));
        let coming = match ahead::epochs(len, allowance.planned, declared) {
            _ if standing.order.is_some() && setup.order.is_none() => 0,
            // Spans are read whole, which a count that runs on over epochs would not keep to.
            coming if setup.run.mixing.is_some() => coming.min(1),
            coming => coming,
        };
        let next = ReadAhead::new(epoch, coming, |epoch| {
            setup.plan(epoch, setup.order.clone(), Remainder::default())
        });
        let left = allowance.left(setup.max_replace, declared.unwrap_or(0));

        record.begin_pass(setup, &standing, left);
        // Ranks that swapped before a resume may owe samples, however they go on.
        record.state.exact = on_late == OnLate::Wait
            && script.is_none()
            && (resumed.is_none() || record.state.exact);

        let ahead = record.ahead.locked().keep_only_for(epoch);
        let carried = std::mem::replace(&mut record.ahead, ahead.clone());
        let feed = Feed::new(
            setup.clone(),
            feed::Start {
                standing: &standing,
                plan,
                script,
                next,
                on_late,
                allowance: left,
                displaced: &record.state.displaced,
                carried,
                ahead,
                for_other_process,
            },
        )?;
        record.state.standing = Some(standing);
        record.later_group_hits = feed.later_group_hits.clone();
        (record.resuming, record.generation) = (false, record.generation + 1);
        (record.stats, record.hedges_before) =
            (Stats::default(), setup.data.fetcher().store.hedges());
        Ok(Epoch {
            feed,
            setup: setup.clone(),
            record: self.record.clone(),
            generation: record.generation,
        })
    }
}

impl Setup {
    fn plan(&self, epoch: u64, order: Option<Arc<[u64]>>, rest: Remainder) -> RankOrder {
        let Run { seed, shuffle, mixing, partition, share, .. } = self.run;
        if let (None, Some(sharing)) = (&order, partition) {
            return RankOrder::of_node(sharing, self.count, [seed, epoch], share, rest);
        }
        if let (None, Some(mixing), Some(shards)) = (&order, mixing, &self.shards) {
            let order = Order::Blocks(BlockOrder::new(shards.clone(), mixing, seed, epoch));
            return RankOrder { order, items: self.count, share, rest };
        }
        match (order, shuffle) {
            (Some(order), _) => {
                let tail = if share.tail == Tail::Pad { Tail::Keep } else { share.tail };
                let share = if self.shard_order {
                    self.run.turn()
                } else {
                    Share { rank: 0, world_size: 1, tail }
                };
                RankOrder { items: order.len() as u64, order: Order::Given(order), share, rest }
            }
            (None, Shuffle::Full | Shuffle::Blocks) => RankOrder {
                order: Order::Shuffled(Permutation::of_epoch(self.count, seed, epoch)),
                items: self.count,
                share,
                rest,
            },
            (None, Shuffle::None) => {
                RankOrder { order: Order::Sequential, items: self.count, share, rest }
            }
        }
    }

    fn recorded(&self, epoch: u64) -> Result<Option<&RecordedEpoch>> {
        let Some(epochs) = &self.replay else { return Ok(None) };
        let known = || epochs.keys().map(u64::to_string).collect::<Vec<_>>().join(", ");
        match epochs.get(&epoch) {
            None => Err(Error::invalid(format_args!(
                "the ledger has no epoch {epoch}, only {}",
                known()
            ))),
            Some(recorded) if recorded.recording.cut_short => Err(Error::corrupt(format_args!(
                "the ledger is cut short in epoch {epoch}, as its disk was full or slow; only its other epochs can be replayed"
            ))),
            recorded => Ok(recorded),
        }
    }

    fn key(&self, item: u64) -> String {
        self.data.key(self.items.index(item)).unwrap_or_default()
    }
}

/// An epoch under way.
struct Epoch {
    feed: Feed,
    setup: Arc<Setup>,
    record: Arc<Mutex<LoaderRecord>>,
    generation: u64,
}

impl Epoch {
    /// Enters samples in the state, the counts and the ledger, as they are handed over.
    fn commit(&self, taken: &[Taken]) -> Result<()> {
        let LoaderRecord { state, generation, ledger, stats, hedges_before, .. } =
            &mut *self.record.locked();
        if *generation != self.generation {
            return Err(superseded());
        }
        let (mut counted, mut lines, epoch) = (*stats, Vec::new(), state.epoch());
        for (at, &Taken { turn, planned, .. }) in (state.served()..).zip(taken) {
            let was_overtaken = state.is_overtaken(turn.position);
            let overtaken = state.advance(turn);
            counted.replaced += u64::from(turn.stand_in.is_some());
            counted.swapped += u64::from(turn.stand_in.is_none() && was_overtaken);
            let Some(ledger) = ledger else { continue };
            let event = |position| {
                let (rank, index) = (self.setup.run.share.rank, self.feed.plan().item(position));
                Event { rank, epoch, at, position, index, key: self.setup.key(index) }
            };
            lines.extend(overtaken.map(|position| Line::Late(event(position))));
            if let Some(stand_in) = turn.stand_in {
                lines.push(Line::Replace {
                    late: event(turn.position),
                    stand_in,
                    stand_in_key: self.setup.key(stand_in),
                    labels: ledger.labels([planned, stand_in]),
                });
            } else if was_overtaken {
                lines.push(Line::Swap(event(turn.position)));
            }
        }
        counted.samples += taken.len() as u64;
        counted.bytes += taken.iter().map(|taken| taken.size).sum::<u64>();
        counted.hits += taken.iter().filter(|taken| taken.hit).count() as u64;
        counted.group_hits += taken.iter().filter(|taken| taken.group_hit).count() as u64;
        counted.hedges = self.setup.data.fetcher().store.hedges() - *hedges_before;
        counted.meter(stats);
        *stats = counted;
        if let Some(ledger) = ledger {
            ledger.writer.append(lines);
            ledger.write_timings(false);
        }
        Ok(())
    }
}

fn superseded() -> Error {
    Error::invalid(
        "this epoch ended when another was begun; two at once take two loaders or samplers",
    )
}

impl std::fmt::Debug for Loader {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Loader")
            .field("dataset", &self.setup.data)
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
