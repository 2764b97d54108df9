"""The sampler, and each pass over it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import repeat
from typing import Any, TypeVar

from tailcut import _native
from tailcut import _options as options
from tailcut._options import PathLike, Size, Time
from tailcut._served import Serving, datasets, is_a_stream, look_into, served
from tailcut._unwrap import Nested, watch_indices
from tailcut.torch import _agreement as agreement
from tailcut.torch import _callers as callers
from tailcut.torch import _lightning as lightning
from tailcut.torch import _skipping as skipping
from tailcut.torch import _state as states
from tailcut.torch._consumer import (
    Consumer,
    Pass,
    PassCounter,
    is_unordered,
    restores_finished_loop,
)
from tailcut.torch._order import DrawnBatches, draw
from tailcut.torch._resume import ResumableSampler
from tailcut.torch._share import Share
from tailcut.torch._timing import Timed

_Batch = TypeVar("_Batch")


class Sampler(ResumableSampler, Serving):
    """Stands where `DistributedSampler` stood, and reads ahead into the node's cache.

    It yields an index once its sample is cached. The samples behind a late one go first, and
    where no more can be set aside, cached samples may stand in for late ones, within `max_replace`.
    The dataset stays exact, so labels stay right with any dataset class.

    Args:
        dataset: A `tailcut.Mix`, or any nest of `Subset`, `ConcatDataset` and `StackDataset` over
            tailcut's datasets. For a class of your own, select what each of its items reads.
        num_replicas, rank: By default the trainer's, else the process group's or the launcher's.
        shuffle: True or ``"full"``; ``"blocks"`` for shards that far outgrow the cache; False.
        seed: The same on every rank.
        drop_last: Cut the ranks to the same count, in place of padding them.
        order: Another sampler or a list of indices, which this rank serves as it is.
        shard_order: The order is the whole job's, the same on every rank, and is dealt by stride.
        samples: Makes each epoch the next so many positions of the stream, over all ranks. For a
            mixture the default is its length.
        span: The samples that the block shuffle mixes at a time.
        lanes: Lays the block shuffle out for so many readers, whatever the world size. A stream
            has 64 by default.
        partition: ``"node"`` has each node keep the same share of the data across epochs.
        exchange: The part of its share that a node swaps with others each epoch, by default 10%.
        ranks_per_node: By default the launcher's, else 1.
        eval: Never pad, swap or replace. Ranks may then differ by one sample.
        on_late: ``"wait"``, ``"swap"`` or ``"replace"``, which is the default with a shuffle. A
            stream waits by default.
        on_error: ``"raise"``, or ``"replace"`` for a stand-in if a sample is missing or damaged.
        deadline: The age at which a read is late, or ``"auto"``.
        max_replace: The share of this rank's samples that may be replaced, by default 0.01%.
        replace_within_class: Draw stand-ins from the late sample's label, or else top folder.
        labels: Each sample's class.
        epochs: How many the run has. The allowance is then the whole run's from the start.
        batch_size: The loader's, so that a stand-in is kept out of exactly its own batch.
        window, window_bytes: The bounds on reading into memory, by default 4,096 and 256 MiB.
        lookahead: How far beyond that to read onto the disk, in the training's time. The default
            is two minutes, and 0 turns it off.
        ledger: A file to append every swap and replacement to, and the times of the steps.
            ``{rank}`` stands for the rank.
        replay: A ledger whose order is to be served again.
    """

    _in_batches = False
    _is_timed_by_the_script = False

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        order: Iterable[int] | None = None,
        shard_order: bool = False,
        samples: int | None = None,
        span: int | None = None,
        lanes: int | None = None,
        partition: str | None = None,
        exchange: options.Share | None = None,
        ranks_per_node: int | None = None,
        eval: bool = False,
        on_late: str | None = None,
        on_error: str | None = None,
        deadline: Time | None = None,
        max_replace: options.Share | None = None,
        replace_within_class: bool | None = None,
        labels: Iterable[Hashable] | None = None,
        epochs: int | None = None,
        batch_size: int = 1,
        window: int | None = None,
        window_bytes: Size | None = None,
        lookahead: Time | None = None,
        ledger: PathLike | None = None,
        replay: PathLike | None = None,
    ) -> None:
        inside = look_into(dataset)
        data, given = served(inside, locals())
        given = replace(given, in_batches=self._in_batches)
        if isinstance(inside, Nested):
            given = replace(given, opens_files=inside.has_selection)
            watch_indices(dataset, inside)
        scratch = None
        for each in datasets(data):
            scratch = each._handle.ensure_shared_cache(scratch)
        self.dataset = dataset
        self.seed = seed
        self.shuffle = shuffle not in (False, "none")
        self.drop_last = drop_last
        order = list(order) if isinstance(order, Iterator) else order
        if is_a_stream(data, given):
            given = replace(given, on_late=given.on_late or "wait")
        super().__init__(data, Share(given, rank, num_replicas, len(dataset), order), order)
        if replay is None:
            checked = self._start(self._share.settings_to_check(), [])
            self._share.describe(checked.loader)

    @property
    def rank(self) -> int:  # type: ignore[override]
        """As given, or else the trainer's, the process group's or the launcher's."""
        return self._share.shard()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks, found as `rank` is."""
        return self._share.shard()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch, times the number of ranks."""
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        lightning.attach(self)
        if self._order is None:
            return self._run(renew=True).loader.samples()
        if not isinstance(self._order, Sized):
            raise TypeError("the sampler's order has no length")
        return self._share.of_order(len(self._order))

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, as for `DistributedSampler`."""
        if (counter := PassCounter.calling()) is not None:
            return self._count_pass(counter)
        self._epoch_was_set, self._epoch_was_counted = True, False
        self._go_to(options.count("epoch", epoch))

    def __iter__(self) -> Iterator[int]:
        # Loaders make iterators that they never use, so nothing begins until one is asked.
        self._pass_awaited = True
        return self._pass()

    def _pass(self) -> Iterator[Any]:
        with lightning.clear_fetcher_on_error():
            begun = self._prepare()
        if begun is None:
            return
        this, check, discarded = begun
        # A plain batch sampler draws a whole batch before anyone can ask for the state.
        at_once = (this.consumer and this.consumer.batch_size) or 1
        try:
            # Nothing reads these.
            yield from repeat([0] if self._in_batches else 0, discarded)
            while taken := this.indices.take(at_once):
                self._pass_awaited = False
                if check is not None and check.pending:
                    check.poll()
                this.drawn += len(taken)
                yield from taken if this.batches is None else (this.batches[it] for it in taken)
            this.exhausted = True
            if check is not None:
                check.poll(now=True)
        finally:
            this.indices.stop()

    def _prepare(self) -> tuple[Pass, agreement.Check | None, int] | None:
        """Unless the pass is to be empty, also how many indices the loader will throw away."""
        at, is_thrown_away = lightning.progress(self), restores_finished_loop()
        if at is None:
            self._warn_of_repeating()
            self._repeat_unfinished_resume()
        consumer = Consumer.of(self)
        self._check_loader(consumer)
        if (at and at.is_over) or (self._ended_epoch == self.epoch and not is_thrown_away):
            self._ended_epoch, self._pass_awaited = None, False
            return None
        if consumer is not None and consumer.skipped > 0:
            if is_thrown_away or skipping.skips_finished_epoch(self, consumer):
                return None
            self._go_to(at.epoch if at else self.epoch)
            skip, discarded = skipping.for_loader(self, consumer)
        else:
            skip, discarded = skipping.for_lightning(self, at, consumer) if at else 0, 0
        goes_on = skip > 0 or self._is_resuming()
        this, check = self._begin(skip, consumer)
        if not is_thrown_away:
            this.origin, this.recorded = self._state(0) if goes_on else None, self._recorded
            self._epoch_was_set, self._ended_epoch, self._recorded = False, None, None
        return this, check, discarded

    def _begin(self, skip: int, consumer: Consumer | None) -> tuple[Pass, agreement.Check | None]:
        running = self._run(renew=True)
        if self._loaded and not self._loaded[0]["fresh"]:
            self._refuse_going_back(self._loaded[0]["epoch"])
        resumes, order = self._is_resuming(), None
        if self._order is not None:
            order, self._randomness = draw(self._order, self._randomness if resumes else None)
        check = self._share.compare(self.epoch, order)
        running.stop()
        drawing = consumer.drawing if consumer else None
        indices = running.loader.epoch(self.epoch, order, resumes, skip, drawing)
        running.last = Pass(self.epoch, indices, consumer)
        if order is not None and self._in_batches:
            running.last.batches = DrawnBatches(order)
        if consumer is not None:
            consumer.defer_draws(indices)
            if not (self._is_timed_by_the_script or running.settings.eval):
                consumer.steps.enter_in(running.loader)
        self._loaded, self._pass_awaited = [], False
        self._gatherer.forget()
        return running.last, check

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """This rank's place after the last batch that the loader handed over, as plain values.

        If the script holds batches back, as a prefetcher does, pass `consumed`: the samples
        trained on since this pass over the loader began.
        """
        if consumed is not None:
            return self._gathered(self._keyed(self._state(options.count("consumed", consumed))))
        if callers.is_calling(callers.TORCHDATA):
            this = self._current_pass()
            if this and this.consumer and this.consumer.was_interrupted(this.exhausted):
                return self._state_for_trainer()
            # It asks as it draws each batch, and keeps the answer until it hands that one over.
            state = self._state(None)
            return self._keyed(states.without_position(state) if is_unordered() else state)
        return self._gathered(self._keyed(self._trained_state(0)))

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on from this rank's state or, on another world size, from a list of all ranks'."""
        with lightning.clear_fetcher_on_error():
            super().load_state_dict(state)

    def timed(self, loader: Iterable[_Batch]) -> Timed[_Batch]:
        """`loader`, with each step's wait and length entered in the ledger and the metrics.

        A `DataLoader` is timed without this. For one of another kind, one behind a prefetcher, or
        an evaluation's, write ``for batch in sampler.timed(loader)``.
        """
        self._is_timed_by_the_script = True
        return Timed(loader, self._loader)

    def _loader(self) -> _native.Loader:
        return self._run().loader

    def _count_pass(self, counter: PassCounter) -> None:
        """Fabric and Accelerate count passes from 0, whatever was set or loaded."""
        before, self._counter, last = self._counter, counter, self._last_pass()
        consumer = last.consumer if last else None
        was_empty = last and last.exhausted and consumer and consumer.batches() == 0
        stays = self._epoch_was_set or self._loaded or (last and last.origin and last.was_a_peek())
        self._epoch_was_counted = not self._epoch_was_set
        if consumer is not None and consumer.is_primed():
            self._epoch_was_set = False
        elif before and not stays and (before.has_moved() or was_empty):
            self._go_to(self.epoch + 1)
        if hasattr(loader := getattr(counter.loader(), "_dataloader", None), "state_dict"):
            lightning.add_state_methods(loader)

    def _check_loader(self, consumer: Consumer | None) -> None:
        share = self._share
        if (count := len(self.dataset)) != share.samples:  # type: ignore[arg-type]
            raise ValueError(
                f"the dataset has {count} samples, and had {share.samples} when the sampler was "
                "made; make the sampler after editing it"
            )
        if consumer is not None:
            if consumer.reads_whole_samples:
                share.options = replace(share.options, opens_files=False)
            if consumer.samples not in (None, count):
                share.warn_once(
                    "the loader's dataset has %d items and the sampler's has %d; give the sampler "
                    "data.select(keys), with a key for each item",
                    *(consumer.samples, count),
                )
        loader = callers.instance("DataLoaderAdapter", callers.ACCELERATE_LOADERS)
        if loader is not None and share.accelerates is None:
            shards = callers.is_a("DataLoaderDispatcher", loader) or (
                callers.instance("BatchSamplerShard", callers.ACCELERATE_LOADERS) is not None
            )
            if self.num_replicas > 1 and (shards or not share.is_given):
                raise RuntimeError(
                    "Accelerate is sharding this sampler's share again, which would leave out most "
                    "of the data; use tailcut.torch.prepare(accelerator, loader)"
                )
            share.resumes_by_count = True
        if consumer is not None and consumer.fast_forwards and share.accelerates is None:
            share.resumes_by_count = True

    def _warn_of_repeating(self) -> None:
        last = self._last_pass()
        used = last and last.epoch == self.epoch and last.drawn > 0 and not last.was_a_peek()
        again = used and not self._epoch_was_set
        varies = self._share.reorders and (self._order is None or hasattr(self._order, "set_epoch"))
        if again and varies and not callers.is_calling(callers.TRAINER):
            self._share.warn_once(
                "this pass has the order of the last one, since both are epoch %d; call "
                "sampler.set_epoch(epoch) before each",
                self.epoch,
            )
