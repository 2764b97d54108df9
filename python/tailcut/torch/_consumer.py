"""Follows the `DataLoader` that draws from a sampler, to tell what the training has been given."""

import weakref
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tailcut import _native
from tailcut._dataset import Dataset
from tailcut._unwrap import reads_whole_samples
from tailcut.torch import _callers as callers
from tailcut.torch._deferred_draws import DeferredDraws
from tailcut.torch._order import DrawnBatches
from tailcut.torch._state import State
from tailcut.torch._timing import Steps

_PLAIN_BATCHERS = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")
_DRAWING = ("_next_index", "__init__", "_reset", "load_state_dict", "_restore_main_state")
_COUNT = "_sampler_iter_yielded"


@dataclass
class _Asks:
    """A loop's calls for a batch, which an error or Ctrl-C may end."""

    is_open: bool
    """The last one is under way, or has failed."""
    skipped: int = 0
    """Batches that failed, and that the loop has gone on past."""
    _failed: int = 0
    _received: int | None = None

    def begin(self, received: int | None) -> None:
        """A loader with workers says how many batches it has `received`: a wait may fail too."""
        self._failed += self.is_open and (received is None or received != self._received)
        self.is_open, self._received = True, received

    def succeed(self) -> None:
        self.is_open, self.skipped, self._failed = False, self.skipped + self._failed, 0


class Consumer:
    """One pass of a loader, which it does not keep alive."""

    def __init__(self, iterator: Any, sampler: object) -> None:
        dataset = iterator._dataset
        _check_not_bypassed(dataset)
        self.reads_whole_samples = reads_whole_samples(dataset)
        self.samples = len(dataset) if isinstance(dataset, Sized) else None
        self.steps = iterator._tailcut_steps = Steps()
        # The count must outlive an iterator that `break` has dropped, but its workers must not.
        self._fields: Mapping[str, Any] = vars(iterator)
        self._iterator = weakref.ref(iterator, self._keep_counts)
        self._is_eager = not callers.is_calling(callers.LOADERS, "_next_index")
        """The batch sampler draws in its ``__iter__``, while the loader is still setting up."""
        self._before: int = 0 if self._is_eager else iterator._num_yielded
        self._loader = _weak(loader := callers.variable("loader", callers.LOADERS))
        self._wrapper = _weak(callers.instance("DataLoaderShard", callers.ACCELERATE_LOADERS))
        self._wrapped = self._wrapper() is not None
        batcher, batches = iterator._index_sampler, getattr(iterator, "_sampler_iter", None)
        restores = callers.is_calling(callers.LOADERS, "load_state_dict", "_restore_main_state")
        by_count = isinstance(batches, islice) or (restores and not hasattr(batcher, "state_dict"))
        self.skipped: int = getattr(iterator, _COUNT) if by_count else 0
        """The batches that it throws away, to resume or for Accelerate's ``skip_first_batches``."""
        while callers.is_a("SkipBatchSampler", batcher):
            self.skipped, batcher = self.skipped + batcher.skip_batches, batcher.batch_sampler
        self.in_order: bool = getattr(iterator, "_in_order", True)
        self.batch_size = batch_size(batcher, sampler) if self.in_order else None
        """None unless the batches that come out are equal runs of the sampler's order."""
        self._defers = self.batch_size is not None and DeferredDraws.suits(iterator)
        size, ahead = _drawing(loader, None if batcher is sampler else batcher)
        self.drawing = size, ahead, min(ahead, 2 * size) if self._defers else ahead
        """Samples in a batch, drawn ahead of the training, and in the first round of requests."""
        saves_the_sampler = batcher is sampler or hasattr(batches, "state_dict")
        saves_each_step = (getattr(iterator, "_snapshot_interval", None) or 1) == 1
        self.fast_forwards = hasattr(iterator, "state_dict") and not (
            saves_the_sampler and saves_each_step
        )
        """It has a state, but resumes from that by drawing batches again."""
        iterator._tailcut_ended, iterator._tailcut_fetched = False, 0
        self._asks = iterator._tailcut_asks = _Asks(is_open=self._began_in_an_ask())
        iterator._next_data = callers.Method(_next_data, iterator)
        if hasattr(iterator, "_dataset_fetcher"):
            iterator._dataset_fetcher.fetch = callers.Method(_fetch, iterator)
        iterator._tailcut_count = getattr(iterator, _COUNT, 0)
        if self.fast_forwards and not self._has_workers():
            iterator.state_dict = callers.Method(_counted_state, iterator)

    @staticmethod
    def of(sampler: object) -> "Consumer | None":
        iterator = callers.instance("_BaseDataLoaderIter", callers.LOADERS, *_DRAWING)
        return None if iterator is None else Consumer(iterator, sampler)

    def defer_draws(self, indices: _native.Indices) -> None:
        """Has the loader hand its first batch over as soon as that one has arrived."""
        if self._defers:
            DeferredDraws(self._iterator(), indices, self.batch_size or 1)

    def batches(self) -> int:
        """Those that the loader has handed over in this pass."""
        return int(self._fields.get("_num_yielded", 0)) - self._before

    def trained(self, exhausted: bool) -> int:
        """Those that the script has been given."""
        wrapper = self._wrapper()
        # Accelerate takes one batch ahead, to know which is the last.
        is_last = exhausted if wrapper is None else wrapper.end_of_dataloader
        return self.batches() - (self._wrapped and not is_last)

    def has_ended(self, exhausted: bool) -> bool:
        """Whether the loader has told its loop that no batch is left."""
        unwatched = self._began_in_an_ask() and self._fields["_tailcut_fetched"] == 0
        return bool(self._fields["_tailcut_ended"]) or (unwatched and exhausted)

    def consumed(self, drawn: int, exhausted: bool, unused: int = 0) -> int | None:
        """The samples trained on, or None for all that were `drawn`.

        The last `unused` batches were handed over, but not trained on.
        """
        handed = self.batches() + self._asks.skipped
        trained = self.trained(exhausted) + self._asks.skipped - unused
        if self._has_workers():
            holds_none = exhausted and self._fields["_send_idx"] == handed
        elif self._asks.is_open:
            holds_none = False
        else:
            # A batch sampler may keep samples back, as one that sorts them by length does.
            holds_none = self.batch_size is not None or self._fields["_tailcut_fetched"] == drawn
        if trained == handed and (holds_none or self.has_ended(exhausted)):
            return None
        if trained <= 0:
            return 0
        if self.batch_size is None:
            raise ValueError(
                "the loader has drawn ahead, and with a batch sampler of its own or in_order=False "
                "the sampler cannot tell what was trained on; pass state_dict(consumed=) the "
                "samples trained on in this pass if they came in its order, or save between epochs"
            )
        return trained * self.batch_size

    def was_interrupted(self, exhausted: bool) -> bool:
        """Whether a loader without workers has begun a batch that it has not handed over."""
        return self._asks.is_open and not self._has_workers() and not self.has_ended(exhausted)

    def is_looping(self) -> bool:
        """Whether a loop over it is known to be under way."""
        return self._iterator() is not None and not self._fields["_persistent_workers"]

    def is_primed(self) -> bool:
        """A `StatefulDataLoader` begins a pass when asked for its state, for the next loop."""
        return bool(getattr(self._loader(), "_initial_iter_for_state_dict", False))

    def begin_again(self) -> None:
        if self.is_primed():
            self._loader()._initial_iter_for_state_dict = False

    def _has_workers(self) -> bool:
        return "_send_idx" in self._fields

    def _began_in_an_ask(self) -> bool:
        """Without workers, the call for the first batch is under way before it can be watched."""
        return not self._is_eager and not self._has_workers()

    def _keep_counts(self, _: object) -> None:
        self.steps.end()
        self._fields = {k: v for k, v in self._fields.items() if isinstance(v, int)}


@dataclass
class Pass:
    """One pass over a sampler. It is kept after it has ended or was left."""

    epoch: int
    indices: _native.Indices
    consumer: Consumer | None
    batches: DrawnBatches | None = None
    """What the indices stand for, in a `BatchSampler`."""
    drawn: int = 0
    exhausted: bool = False
    origin: State | None = None
    """Where it began, unless that was the epoch's top."""
    recorded: State | None = None
    """What Accelerate's load_state had found before it."""

    def consumed(self, unused: int = 0) -> int | None:
        """The samples trained on, or None for all that were drawn."""
        if self.consumer is None:
            return None
        return self.consumer.consumed(self.drawn, self.exhausted, unused)

    def state(self, consumed: int | None) -> tuple[str, bool]:
        """After so many samples or all that were drawn, and whether that ends the epoch."""
        # The native count includes the start of a batch whose drawing was interrupted.
        return self.indices.state(self.drawn if consumed is None else consumed)

    def was_a_peek(self) -> bool:
        """Whether it was left after one batch at most."""
        if self.consumer is None:
            return not self.exhausted and self.drawn <= 1
        ended = self.consumer.has_ended(self.exhausted)
        return not ended and self.consumer.trained(self.exhausted) <= 1

    def was_abandoned(self) -> bool:
        """Whether its loop stopped short of the end."""
        if self.was_a_peek():
            return True
        try:
            consumed = self.consumed()
        except ValueError:
            return True
        return not (self.exhausted and consumed is None) and not self.state(consumed)[1]


class PassCounter:
    """Fabric's or Accelerate's loader, which sets the epoch to its own count of passes."""

    def __init__(self, loader: Any, field: str) -> None:
        self.loader, self._field, self._count = _weak(loader), field, getattr(loader, field)

    @staticmethod
    def calling() -> "PassCounter | None":
        """The one that is beginning a pass."""
        if (loader := callers.variable("self", callers.FABRIC_LOADER, "__iter__")) is not None:
            return PassCounter(loader, "_num_iter_calls")
        loader = callers.instance("DataLoaderShard", callers.ACCELERATE_LOADERS, "__iter__")
        return None if loader is None else PassCounter(loader, "iteration")

    def has_moved(self) -> bool:
        return bool(getattr(self.loader(), self._field, None) != self._count)


def batch_size(batcher: Any, sampler: object) -> int | None:
    if batcher is sampler:
        return 1
    plain = getattr(type(batcher).__iter__, "__module__", None) in _PLAIN_BATCHERS
    return batcher.batch_size if plain and getattr(batcher, "sampler", None) is sampler else None


def _drawing(loader: Any, batcher: Any) -> tuple[int, int]:
    size = getattr(batcher, "batch_size", None)
    size = size if isinstance(size, int) and size > 0 else 1
    workers, each = getattr(loader, "num_workers", 0), getattr(loader, "prefetch_factor", None)
    return size, size * (1 + workers * (each or 0))


def sampler_of(loader: Any) -> Any:
    """Through any batch samplers."""
    found: Any = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None) if found is None else found
    while getattr(found, "sampler", found) is not found:
        found = found.sampler
    return found


def restored_loop() -> Mapping[str, Any]:
    """The state that a `StatefulDataLoader` is loading, if any."""
    return callers.variable("next_iter_state", callers.LOADERS, "__init__") or {}


def restores_finished_loop() -> bool:
    """Whether a `StatefulDataLoader` is loading such a state. It then begins a second pass."""
    return bool(restored_loop().get("_iterator_finished"))


def is_unordered() -> bool:
    """Whether the loader that is calling hands batches over as its workers finish them."""
    return not getattr(callers.instance("_BaseDataLoaderIter", callers.LOADERS), "_in_order", True)


def _next_data(iterator: Any) -> Any:
    iterator._tailcut_steps.ask()
    iterator._tailcut_asks.begin(getattr(iterator, "_rcvd_idx", None))
    if (deferred := getattr(iterator, "_tailcut_deferred", None)) is not None:
        deferred.wait_for_a_batch(iterator)
    try:
        batch = type(iterator)._next_data(iterator)
    except StopIteration:
        iterator._tailcut_ended = True
        iterator._tailcut_steps.end()
        raise
    _hand_over(iterator)
    return batch


def _fetch(iterator: Any, batch: Any) -> Any:
    fetcher = iterator._dataset_fetcher
    iterator._tailcut_fetched += len(batch) if isinstance(batch, Sized) else 1
    fetched = type(fetcher).fetch(fetcher, batch)
    # The call for the first batch was under way before it could be watched.
    _hand_over(iterator)
    return fetched


def _hand_over(iterator: Any) -> None:
    iterator._tailcut_steps.get()
    iterator._tailcut_asks.succeed()
    iterator._tailcut_count = getattr(iterator, _COUNT, 0)


def _counted_state(iterator: Any) -> dict[str, Any]:
    """A `StatefulDataLoader` counts a batch when it draws it, even if reading it then fails."""
    return {**type(iterator).state_dict(iterator), _COUNT: iterator._tailcut_count}


def _check_not_bypassed(dataset: Any) -> None:
    reader = getattr(getattr(dataset, "__getitems__", None), "__self__", dataset)
    if reader is not dataset and isinstance(reader, Dataset):
        name = type(dataset).__name__
        raise TypeError(
            f"{name} forwards __getitems__ to the dataset inside it, so DataLoader would never "
            f"call its __getitem__; set __getitems__ = None in {name}"
        )


def _weak(value: Any) -> Any:
    return (lambda: None) if value is None else weakref.ref(value)
