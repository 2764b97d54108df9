"""The ladder, as a sampler."""

import json
import logging
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, TypeVar

import torch.distributed
from torch.utils.data import DistributedSampler

from tailcut import _native
from tailcut import _options as options
from tailcut._handles import this_process
from tailcut._options import LoaderOptions, PathLike, Share, Size, Time
from tailcut.torch._order import draw, load_generator, save_generator
from tailcut.torch._timing import Timed
from tailcut.torch._unwrap import pack, pack_labels, unwrap

logger = logging.getLogger("tailcut")

_Batch = TypeVar("_Batch")

_STATE_VERSION = 1
_SHARDERS = ("BatchSamplerShard", "DataLoaderDispatcher")


@dataclass
class _Running:
    """The native side, which belongs to one process."""

    process: object
    shard: tuple[int, int]
    loader: _native.Loader
    indices: _native.Indices | None = None
    epoch: int | None = None


class Sampler(DistributedSampler[int]):
    """Stands where `DistributedSampler` stood, and reads ahead into the node's cache.

    It yields an index once its sample is cached. The samples behind a late one go first, and at
    the end of an epoch cached samples may stand in for late ones, within `max_replace`. The
    dataset stays exact, so labels stay right with any dataset class.

    Args:
        dataset: A `tailcut.Dataset`, or a `Subset` of one.
        num_replicas, rank: By default the process group's, else the launcher's, else one rank.
        shuffle: True or ``"full"``; ``"blocks"`` for shards that far outgrow the cache; False.
        seed: The same on every rank.
        drop_last: Cut the ranks to the same count, in place of padding them.
        order: Another sampler or a list of indices, which this rank serves as it is.
        span: The samples that the block shuffle mixes at a time.
        partition: ``"node"`` has each node keep the same share of the data across epochs.
        exchange: The part of its share that a node swaps with others each epoch, by default 10%.
        ranks_per_node: By default the launcher's, else 1.
        eval: Never pad, swap or replace. Ranks may then differ by one sample.
        on_late: ``"wait"``, ``"swap"`` or ``"replace"``, which is the default with a shuffle.
        deadline: The age at which a read is late, or ``"auto"``.
        max_replace: The share of this rank's samples that may be replaced, by default 0.01%.
        replace_within_class: Draw stand-ins from the late sample's label, or else top folder.
        labels: Each sample's class.
        epochs: How many the run has. The allowance is then the whole run's from the start.
        batch_size: The loader's, so that a stand-in is kept out of exactly its own batch.
        window, window_bytes: The bounds on reading ahead, by default 4,096 and 256 MiB.
        ledger: A file to append every swap and replacement to, and the steps that are `timed`.
            ``{rank}`` stands for the rank.
        replay: A ledger whose order is to be served again.
    """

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
        span: int | None = None,
        partition: str | None = None,
        exchange: Share | None = None,
        ranks_per_node: int | None = None,
        eval: bool = False,
        on_late: str | None = None,
        deadline: Time | None = None,
        max_replace: Share | None = None,
        replace_within_class: bool | None = None,
        labels: Iterable[Hashable] | None = None,
        epochs: int | None = None,
        batch_size: int = 1,
        window: int | None = None,
        window_bytes: Size | None = None,
        ledger: PathLike | None = None,
        replay: PathLike | None = None,
    ) -> None:
        # DistributedSampler's own would insist on a process group, which Lightning starts later.
        self._data, subset = unwrap(dataset)
        self._data._handle.reach_other_processes()
        self.dataset = dataset
        self.epoch = 0
        self.seed = seed
        self.shuffle = shuffle not in (False, "none")
        self.drop_last = drop_last
        self._given = (rank, num_replicas)
        self._order = list(order) if isinstance(order, Iterator) else order
        deadline = options.given("deadline", deadline)
        reach = options.given("window", window)
        if partition == "node" and order is not None:
            raise ValueError('partition="node" decides the order; leave out one of the two')
        self._options = LoaderOptions(
            seed=options.count("seed", seed),
            shuffle=shuffle if isinstance(shuffle, str) else "full" if shuffle else "none",
            drop_last=drop_last and order is None,
            span=options.maybe_count("span", span),
            partition="none" if partition is None else partition,
            exchange=options.maybe(options.share, exchange),
            ranks_per_node=options.maybe_count("ranks_per_node", ranks_per_node),
            eval=eval,
            batch_size=options.count("batch_size", batch_size),
            on_late=options.given("on_late", on_late),
            deadline=None if deadline == "auto" else options.maybe(options.seconds, deadline),
            max_replace=options.maybe(options.share, max_replace),
            replace_within_class=replace_within_class,
            window=None if reach is None else options.count("window", int(reach)),
            window_bytes=options.maybe(options.size, options.given("window_bytes", window_bytes)),
            epochs=options.maybe_count("epochs", epochs),
            subset=options.maybe(pack, subset),
            labels=options.maybe(pack_labels, labels),
            ledger=options.maybe(options.absolute, ledger),
            replay=options.maybe(options.absolute, replay),
        )
        self._loaded: list[Mapping[str, Any]] = []
        """States that were loaded, until a pass has begun from them."""
        self._randomness: str | None = None
        self._epoch_was_set = False
        self._pass_awaited = False
        self._followers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._running: _Running | None = None
        if replay is None:
            # For its checks alone, and without a ledger: the rank may not be known yet.
            checked, shard = replace(self._options, ledger=None), self._shard()
            if shard == (0, 1) and ranks_per_node:
                checked = replace(checked, ranks_per_node=1)
            self._start(checked, shard, [])

    @property
    def rank(self) -> int:  # type: ignore[override]
        """As given, or else the process group's or the launcher's."""
        return self._shard()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks, found as `rank` is."""
        return self._shard()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch."""
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """This rank's samples in an epoch, times the number of ranks."""
        return len(self) * self.num_replicas

    def __len__(self) -> int:
        if isinstance(self._order, Sized):
            return len(self._order)
        if self._order is not None:
            raise TypeError("the sampler's order has no length")
        return self._run().loader.samples()

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, as for `DistributedSampler`."""
        self._epoch_was_set = True
        self._go_to(options.count("epoch", epoch))

    def __iter__(self) -> Iterator[int]:
        # Loaders make iterators that they never use, so nothing begins until one is asked.
        self._pass_awaited = True
        return self._pass()

    def _pass(self) -> Iterator[int]:
        running = self._run()
        if running.shard[1] > 1 and _is_sharded_by_accelerate():
            raise RuntimeError(
                "Accelerate is sharding this sampler's share again, which would leave out most of "
                "the data; use tailcut.torch.prepare(accelerator, loader)"
            )
        resume = any(s["epoch"] == self.epoch and not s["fresh"] for s in self._loaded)
        order = None
        if self._order is not None:
            order, self._randomness = draw(self._order, self._randomness if resume else None)
        if running.indices is not None:
            running.indices.stop()
        indices = running.loader.epoch(self.epoch, order, resume)
        running.indices, running.epoch, self._loaded = indices, self.epoch, []
        self._pass_awaited = False
        try:
            for index in indices:
                self._pass_awaited = False
                yield index
        finally:
            indices.stop()

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """This rank's place, as a small dict of plain values.

        A `DataLoader` with workers draws indices ahead of the training. Pass `consumed`, the
        samples trained on since this pass over the loader began, to leave those out.
        `StatefulDataLoader` needs no argument.
        """
        running = self._run()
        generator = save_generator(self._order)
        if self._loaded:
            ours = {
                "rank": running.shard[0],
                "randomness": self._randomness,
                "generator": generator,
            }
            moved_on = (
                {"epoch": self.epoch, "fresh": True}
                if self.epoch != self._loaded[0]["epoch"]
                else {}
            )
            return {**self._loaded[0], **ours, **moved_on, "loader": running.loader.state()}
        fresh = running.indices is None or running.epoch != self.epoch or self._pass_awaited
        if running.indices is None or fresh:
            loader, finished = running.loader.state(), False
        else:
            count = None if consumed is None else options.count("consumed", consumed)
            loader, finished = running.indices.state(count)
        return {
            "version": _STATE_VERSION,
            "epoch": self.epoch,
            "rank": running.shard[0],
            "fresh": fresh,
            "finished": finished,
            "randomness": None if fresh else self._randomness,
            "generator": generator,
            "loader": loader,
        }

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on from this rank's state or, on another world size, from a list of all ranks'."""
        states = [state] if isinstance(state, Mapping) else list(state)
        if not states or not all(isinstance(s, Mapping) and "loader" in s for s in states):
            raise ValueError("this is not a state of a tailcut.torch.Sampler, or a list of them")
        if versions := [s.get("version") for s in states if s.get("version") != _STATE_VERSION]:
            raise ValueError(f"the sampler's state has version {versions[0]}; upgrade tailcut")
        shard = self._shard()
        running = _Running(this_process(), shard, self._start(self._options, shard, states))
        if self._running is not None and self._running.indices is not None:
            self._running.indices.stop()
        self._running, self._loaded = running, states
        own: Mapping[str, Any] = next((s for s in states if s["rank"] == shard[0]), {})
        self._randomness = own.get("randomness")
        load_generator(self._order, own.get("generator"))
        # StatefulDataLoader loads after set_epoch, which may have moved on from a finished epoch.
        first = states[0]
        at_a_boundary = first["fresh"] or all(s["finished"] for s in states)
        if not (at_a_boundary and self._epoch_was_set and self.epoch > first["epoch"]):
            if self._epoch_was_set and self.epoch != first["epoch"]:
                logger.warning(
                    "epoch %d was set, but the state that was loaded is of epoch %d, where the "
                    "sampler goes on; save the epoch with the state, and start the loop there",
                    *(self.epoch, first["epoch"]),
                )
            self._go_to(first["epoch"])

    def stats(self) -> dict[str, int]:
        """This epoch's samples, bytes, hits, group hits, hedges, swaps and replacements."""
        return dict(json.loads(self._run().loader.stats()))

    def warm(self, *, check: bool = False) -> dict[str, Any]:
        """`Dataset.warm` for just the samples that this node keeps: its share, or the subset."""
        return self._data._warmed(self._run().loader.warm(check), check)

    def timed(self, loader: Iterable[_Batch]) -> Timed[_Batch]:
        """`loader`, with each step's wait and length entered in the ledger and the metrics.

        A `DataLoader` asks for indices ahead of the training, so the sampler cannot see these by
        itself. Write ``for batch in sampler.timed(loader)``.
        """
        return Timed(loader, lambda: self._run().loader)

    @contextmanager
    def compute(self) -> Iterator[None]:
        """Marks a block as this rank's own compute in the `timed` step under way.

        Leave the all-reduce out, as it waits for other ranks. An accelerator works on after the
        call that set it going, so end the block with a synchronisation, or use `mark_compute`.
        """
        began = perf_counter()
        try:
            yield
        finally:
            self.mark_compute(perf_counter() - began)

    def mark_compute(self, time: Time) -> None:
        """Adds a time that was measured another way, as by CUDA events, to the step's compute."""
        self._run().loader.mark_compute(options.seconds(time))

    def __getstate__(self) -> dict[str, Any]:
        running = self._running
        begun = running is not None and running.process is this_process() and running.indices
        # The copy keeps the count replaced, and begins its next pass from the top.
        loaded = [{**self.state_dict(), "fresh": True}] if begun else self._loaded
        return {**vars(self), "_running": None, "_followers": None, "_loaded": loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _followers=weakref.WeakSet())

    def _go_to(self, epoch: int) -> None:
        self.epoch = epoch
        for loader in self._followers:
            loader.iteration = epoch
        if hasattr(self._order, "set_epoch"):
            self._order.set_epoch(epoch)  # type: ignore[union-attr]

    def _shard(self) -> tuple[int, int]:
        rank, world_size = self._given
        if rank is None or world_size is None:
            found = _process_group() or _native.rank_from_env()
            if found is None and rank is None and world_size not in (None, 1):
                raise ValueError("num_replicas is given but rank is not, and there is no group")
            rank = (found or (0, 1))[0] if rank is None and world_size != 1 else rank or 0
            world_size = (found or (0, 1))[1] if world_size is None else world_size
        return options.count("rank", rank), options.count("num_replicas", world_size)

    def _run(self) -> _Running:
        running = self._running
        ours = running is not None and running.process is this_process()
        # Until an epoch has begun, a process group may yet come up and change the rank.
        if running and ours and (running.indices is not None or running.shard == self._shard()):
            return running
        shard = self._shard()
        loader = self._start(self._options, shard, self._loaded)
        self._running = _Running(this_process(), shard, loader)
        return self._running

    def _start(
        self, settings: LoaderOptions, shard: tuple[int, int], states: Sequence[Mapping[str, Any]]
    ) -> _native.Loader:
        rank, world_size = shard
        group = _process_group()
        reorders = not settings.eval and (self.shuffle or self._order is not None)
        if settings.on_late is None and reorders and group and group[1] != world_size:
            logger.warning(
                "num_replicas is %d but the process group has %d ranks, so some must see the same "
                "order; waiting for late samples. Pass on_late to choose otherwise",
                *(world_size, group[1]),
            )
            self._options = replace(self._options, on_late="wait")
            settings = replace(settings, on_late="wait")
        on_late = settings.on_late or ("replace" if reorders else None)
        settings = replace(settings, rank=rank, world_size=world_size, on_late=on_late)
        return _native.Loader(self._data._handle.get(), settings, [s["loader"] for s in states])


def _process_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _is_sharded_by_accelerate() -> bool:
    frame = sys._getframe().f_back
    while frame is not None:
        inside = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if inside and type(frame.f_locals.get("self")).__name__ in _SHARDERS:
            return True
        frame = frame.f_back
    return False
