"""Batches without PyTorch or worker processes."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from tailcut import _native
from tailcut import _options as options
from tailcut._collate import stacker
from tailcut._handles import this_process
from tailcut._mix import Mix
from tailcut._options import LoaderOptions, PathLike, Size, Time
from tailcut._served import Serving, datasets, look_into, process_group, served, start
from tailcut._unwrap import Nested, finisher, pack

_VERSION = 1


class Loader(Serving):
    """Serves a dataset or a mixture in batches, as an endless `stream` or an `epoch` at a time.

    Its own threads read ahead, and it waits without the GIL. A dataset's `transform` runs on the
    calling thread, so for heavy ones use a `DataLoader` with `tailcut.torch.Sampler`.

    Args:
        dataset: A `Dataset`, a selection or a `Subset` of one, or a `Mix`.
        batch_size: This rank's samples in a step.
        collate: Makes the batch from a list of samples. ``"numpy"`` stacks them into one array.
        rank, world_size: The data-parallel ones. By default they are PyTorch's process group's,
            JAX's or the launcher's. Ranks that hold parts of one model are given the same.
        shuffle, seed, drop_last, order, shard_order, samples, span, lanes, partition, exchange,
            ranks_per_node, eval, on_late, on_error, deadline, max_replace, replace_within_class,
            labels, epochs, window, window_bytes, lookahead, ledger, replay: As for
            `tailcut.torch.Sampler`. A stream waits for late samples unless `on_late` is given.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        collate: Callable[[list[Any]], Any] | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_last: bool = False,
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
        window: int | None = None,
        window_bytes: Size | None = None,
        lookahead: Time | None = None,
        ledger: PathLike | None = None,
        replay: PathLike | None = None,
    ) -> None:
        self._data, self._options = served(look_into(dataset), locals())
        if isinstance(self._data, Nested):
            raise TypeError(
                f"a {type(dataset).__name__} has samples of several datasets or files; use "
                "tailcut.torch.Sampler, or a tailcut.Mix in place of a sum"
            )
        if not (collate is None or callable(collate) or collate == "numpy"):
            raise ValueError('collate= is "numpy", or a function of a list of samples')
        self.dataset, self.batch_size, self._collate = dataset, batch_size, collate
        self._order = list(order) if isinstance(order, Iterator) else order
        self._given = (
            options.maybe_count("rank", rank),
            options.maybe_count("world_size", world_size),
        )
        self._states: list[str] = []
        self._share: Any = None
        self._running: tuple[object, LoaderOptions, _native.Loader] | None = None
        self._loader()

    @property
    def rank(self) -> int:
        """As given, or else the process group's, JAX's or the launcher's."""
        return self._settings().rank

    @property
    def world_size(self) -> int:
        """The number of ranks, found as `rank` is."""
        return self._settings().world_size

    def stream(self, start: int | None = None) -> Iterator[Any]:
        """Batches without end, after the `start` samples that all ranks together have consumed.

        Without `start` it begins where the state stood that was loaded, or else at 0. The samples
        of a step do not depend on how many ranks share them.
        """
        if self._order is not None:
            raise ValueError("a stream has an order of its own; leave out order=")
        first = None if start is None else options.position("start", start)
        check = self._begin(0, None)
        return self._batches(self._loader().stream(first), check, self._running)

    def epoch(self, epoch: int) -> Iterator[Any]:
        """This rank's batches of an epoch, or of its rest if the state that was loaded is of it."""
        number = options.count("epoch", epoch)
        if self._order is not None and hasattr(self._order, "set_epoch"):
            self._order.set_epoch(number)
        order = options.maybe(pack, self._order)
        check = self._begin(number, order)
        return self._batches(self._loader().batches(number, order), check, self._running)

    def state_dict(self) -> dict[str, Any]:
        """This rank's place after the last batch, as plain values.

        It has the ``epoch`` to go on with or, in a stream, the samples ``consumed`` by all ranks.
        """
        state, epoch, consumed = self._loader().place()
        return {"version": _VERSION, "epoch": epoch, "consumed": consumed, "loader": state}

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on from this rank's state or, on another world size, from a list of all ranks'.

        In a stream that waits, any one rank's state does for every rank and any world size.
        """
        states: list[Any] = list(state) if isinstance(state, list | tuple) else [state]
        if not states or not all(isinstance(it, Mapping) and _is_a_state(it) for it in states):
            raise ValueError("this is not a state of a tailcut.Loader, or a list of them")
        if versions := [it["version"] for it in states if it["version"] != _VERSION]:
            raise ValueError(f"the loader's state has version {versions[0]}; upgrade tailcut")
        texts, settings = [it["loader"] for it in states], self._settings()
        self._running = this_process(), settings, start(self._data, settings, texts)
        self._states = texts

    def __iter__(self) -> NoReturn:
        raise TypeError("loop over loader.stream(), which has no end, or over loader.epoch(n)")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None, "_share": None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.dataset!r} in batches of {self.batch_size}>"

    def _loader(self, renew: bool = False) -> _native.Loader:
        """A process group may yet come up, so a caller that is about to begin must `renew`."""
        running = self._running
        is_ours = running is not None and running[0] is this_process()
        if running is None or not is_ours or (renew and running[1] != self._settings()):
            settings = self._settings()
            running = this_process(), settings, start(self._data, settings, self._states)
        self._running = running
        return running[2]

    def _settings(self) -> LoaderOptions:
        (rank, world_size), job = self._given, _job()
        if job is None and rank is None and world_size not in (None, 1):
            raise ValueError("world_size is given but rank is not, and no launcher says it")
        found = job or (0, 1)
        rank = rank if rank is not None else 0 if world_size == 1 else found[0]
        world_size = found[1] if world_size is None else world_size
        # Ranks that hold parts of one model would diverge at a swap.
        on_late = self._options.on_late or ("wait" if found[1] > world_size else None)
        return replace(self._options, rank=rank, world_size=world_size, on_late=on_late)

    def _begin(self, epoch: int, order: bytes | None) -> Any:
        """In a process group, has the ranks compare their data and options as samplers do."""
        loader, settings = self._loader(renew=True), self._settings()
        loader.hold_place(False)
        if process_group() is None:
            return None
        if self._share is None:
            from tailcut.torch._share import Share

            given = replace(settings, on_late="wait"), settings.rank, settings.world_size
            self._share = Share(*given, len(self.dataset), self._order)
            self._share.describe(loader)
        return self._share.compare(epoch, order)

    def _batches(self, batches: _native.Batches, check: Any, running: Any) -> Iterator[Any]:
        data, collate, loader = self._data, self._collate, running[2]
        names = data._names if isinstance(data, Mix) else []
        is_a_mix = isinstance(self.dataset, Mix)
        finish = self.dataset._finisher() if is_a_mix else finisher(self.dataset)
        stacked = collate == "numpy" and finish is None
        if isinstance(collate, str):
            collate = stacker(it._handle.inherited.token_type() for it in datasets(data) if stacked)
        while True:
            # After Ctrl-C or an error in a transform, this batch is still to come.
            loader.hold_place(True)
            if (batch := batches.next(names, stacked)) is None:
                break
            if self._running is not running:
                raise ValueError("these batches ended when a state was loaded; ask for them again")
            if check is not None and check.pending:
                check.poll()
            if finish is not None:
                batch = list(map(finish, batch, batches.items()))
            batch = batch if collate is None else collate(batch)
            loader.hold_place(False)
            yield batch
        loader.hold_place(False)


def _is_a_state(state: Mapping[str, Any]) -> bool:
    return "version" in state and "consumed" in state and isinstance(state.get("loader"), str)


def _job() -> tuple[int, int] | None:
    jax: Any = sys.modules.get("jax")
    if process_group() is None and jax and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return process_group() or _native.rank_from_env()
