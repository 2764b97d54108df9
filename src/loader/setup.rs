//! A loader's settings, once they are checked.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
};

use derive_more::Deref;

use super::{nodes, options::Options, shards, sources::Sources, stepping::Stepping};
use crate::{
    Error, OnLate, Result, Shuffle,
    api::stand_ins::Classes,
    format::stored::{ledger::RecordedEpoch, state::Run},
    message::{spelling::option, words::number},
    policy::{
        eviction,
        order::{
            blocks::{Mixing, ShardSizes},
            items::Located,
            lanes::{DEFAULT_LANES, Lanes},
            nest::Batched,
            rank::{Order, RankOrder, Shuffling},
            share::{Remainder, Share, Tail},
            stream::{ENDLESS, PassOrder, Stream, StreamOrder, StreamSource},
        },
        schedule::replay::{Replayed, Script},
    },
    read::{NodeShare, Precedence},
    source::local_path,
};

/// Each lane's counts of each source are kept for every stage after the first: 48 MiB of them.
const MAX_COUNTS: u64 = 1 << 21;

pub(super) type EpochPlan = Replayed<Located<RankOrder>>;

/// What does not change over a loader's life.
#[derive(Deref)]
pub(super) struct Setup {
    #[deref]
    options: Options,
    pub sources: Arc<Sources>,
    /// The number of items, and the length of an epoch.
    pub count: u64,
    pub epoch_len: u64,
    pub run: Run,
    pub shuffling: Shuffling,
    pub stream: Arc<Stream>,
    /// For epochs, and for the endless stream.
    steppings: [Stepping; 2],
    /// For each dataset, with a partition by node alone.
    pub node_shares: Vec<Arc<NodeShare>>,
    /// For a mixture alone.
    pub precedence: Option<Arc<Precedence>>,
    /// For an epoch in the shuffle's order, for one in a given order, and for the endless stream.
    pub on_late: [OnLate; 3],
    pub classes: Option<Classes>,
    /// What the ledger that is replayed says of each epoch.
    pub recording: Option<BTreeMap<u64, RecordedEpoch>>,
    /// What became of a replaced sample's read, if it proved to be more than late.
    pub verdict: Arc<Mutex<Option<Error>>>,
    fits: OnceLock<bool>,
}

impl Setup {
    pub fn new(sources: Arc<Sources>, mut options: Options) -> Result<Self> {
        options.check(&sources)?;
        for path in [&mut options.ledger, &mut options.replay].into_iter().flatten() {
            *path = local_path(&*path)?;
        }
        let mut sources =
            options.subset.clone().map_or(sources.clone(), |it| sources.subset(it).into());
        for (dataset, chunks) in std::mem::take(&mut options.first_chunks) {
            Arc::make_mut(&mut sources).add_chunks(dataset, &chunks);
        }
        let mut run = options.run(&sources)?;
        let recording = options.recorded(&run, &sources.digest())?.map(|recorded| {
            run = recorded.run;
            recorded.epochs
        });
        let sizes = |source: usize| {
            let mean =
                run.mixing.and(sources.item_size(source, |it| it.manifest.mean_in_shards()))?;
            Some((Arc::new(shards::of(&sources, source)), Mixing::of_lanes(mean)))
        };
        let sizes: Vec<_> = (0..sources.all.len()).map(sizes).collect();
        let stream = Arc::new(stream(&sources, &sizes, &run, options.span)?);
        let shuffling = match (run.partition, run.mixing.zip(sizes[0].as_ref()), run.shuffle) {
            _ if run.stream.is_some() => Shuffling::Stream(stream.clone()),
            (Some(sharing), ..) => Shuffling::Nodes(sharing),
            (_, Some((mixing, (sizes, _))), _) => Shuffling::Blocks(sizes.clone(), mixing),
            (.., Shuffle::None) => Shuffling::None,
            _ => Shuffling::Full,
        };
        if run.shuffle == Shuffle::Full || options.order.is_some() || run.lanes().is_some() {
            let nodes = run.partition.map_or(1, |sharing| sharing.node(run.share).1);
            shards::warn_of_refetching(&sources, nodes, run.lanes().is_some());
        }
        let (plain, ranks) =
            (Stepping::new(&sources, options.window, run.mixing), run.share.world_size);
        let laned =
            stream.lanes().map(|it| Stepping::of_lanes(&sources, options.window, it, ranks));
        let classes = options.labels.clone().map_or(Classes::TopFolder, Classes::Labels);
        let disks: Vec<_> = sources.fetchers.iter().map(|it| (&it.disk, &it.precedence)).collect();
        Ok(Self {
            count: sources.items.len(),
            epoch_len: run.stream.as_ref().map_or(sources.items.len(), |terms| terms.samples),
            steppings: [laned.filter(|_| run.stream.is_some()), laned]
                .map(|it| it.unwrap_or(plain)),
            node_shares: nodes::use_shares(&sources, &run),
            precedence: sources.is_a_mix().then(|| Precedence::new(&disks)),
            on_late: [(false, run.stream.is_some()), (true, false), (false, true)]
                .map(|(given, is_stream)| options.on_late(given, is_stream)),
            classes: options.within_class.then_some(classes),
            verdict: Arc::default(),
            fits: OnceLock::new(),
            options,
            sources,
            run,
            shuffling,
            stream,
            recording,
        })
    }

    /// Whether it has room for all of every dataset. The first call may wait for the folder's owner.
    pub fn fits_the_cache(&self) -> bool {
        *self.fits.get_or_init(|| {
            let Sources { fetchers, datasets, .. } = &*self.sources;
            let (samples, bytes) = fetchers.iter().fold((0_u64, 0_u64), |(samples, bytes), it| {
                let len = it.manifest.len();
                (
                    samples.saturating_add(len),
                    bytes.saturating_add(len.saturating_mul(it.mean_size())),
                )
            });
            fetchers[0].disk.view().is_ok()
                && eviction::fits(samples, bytes, datasets[0].cache().capacity())
        })
    }

    pub fn stepping(&self, is_endless: bool) -> Stepping {
        self.steppings[usize::from(is_endless)]
    }

    /// In the `given` order, or else the shuffle's.
    pub fn order(&self, epoch: u64, given: Option<Arc<[u64]>>, rest: Remainder) -> RankOrder {
        let Run { seed, share, .. } = self.run;
        let Some(order) = given else {
            return RankOrder::of_epoch(
                &self.shuffling,
                self.epoch_len,
                [seed, epoch],
                share,
                rest,
            );
        };
        let tail = if share.tail == Tail::Pad { Tail::Keep } else { share.tail };
        let share =
            if self.shard_order { self.run.turn() } else { Share { rank: 0, world_size: 1, tail } };
        RankOrder { items: order.len() as u64, order: Order::Given(order), share, rest }
    }

    pub fn endless(&self, rest: Remainder) -> RankOrder {
        let order = Order::Stream(StreamOrder::new(self.stream.clone(), 0));
        RankOrder { order, items: ENDLESS, share: self.run.share, rest }
    }

    /// With `batches`, the order's items are those.
    pub fn plan(
        &self,
        order: RankOrder,
        batches: Option<Arc<Batched>>,
        script: Option<Script>,
    ) -> EpochPlan {
        Replayed(Located { order, items: self.sources.items.clone(), batches }, script)
    }

    /// Of a whole epoch in the loader's own order.
    pub fn own_plan(&self, epoch: u64) -> EpochPlan {
        self.plan(self.order(epoch, self.order.clone(), Remainder::default()), None, None)
    }

    pub fn recorded(&self, epoch: u64) -> Result<Option<&RecordedEpoch>> {
        let Some(epochs) = &self.recording else { return Ok(None) };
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
}

/// `span` is the user's. A dataset's own block shuffle has another default than its stream.
fn stream(
    sources: &Sources,
    sizes: &[Option<(Arc<ShardSizes>, Mixing)>],
    run: &Run,
    span: Option<u64>,
) -> Result<Stream> {
    let order = match (run.mixing, run.lanes()) {
        (Some(mixing), Some(count)) => PassOrder::Blocks(Lanes { count, span: mixing.span }),
        (Some(_), None) => PassOrder::Blocks(Lanes::new(
            DEFAULT_LANES,
            span,
            sources.mean_in_shards().unwrap_or(1),
        )),
        _ if run.shuffle == Shuffle::None => PassOrder::Sequential,
        _ => PassOrder::Full,
    };
    let (count, later) = (sources.all.len() as u64, sources.stages.len() as u64 - 1);
    if count * later * run.lanes().unwrap_or(1) > MAX_COUNTS {
        return Err(Error::invalid(format_args!(
            "the mixture's sources times its changes of weights times its lanes are over {}; join some, or lower {}",
            number(MAX_COUNTS),
            option("lanes")
        )));
    }
    let source = |(source, rank): (usize, usize)| StreamSource {
        len: sources.len(source),
        rank,
        shards: sizes[source].clone(),
    };
    let all = sources.ranks().into_iter().enumerate().map(source).collect();
    Stream::new(all, (&sources.stages, sources.is_a_mix()), order, run.seed).ok_or_else(|| {
        Error::invalid(format_args!(
            "the mixture changes its weights too often for the block shuffle, whose lanes would drift apart; join some stages, or give {}",
            option("shuffle").choice("full")
        ))
    })
}
