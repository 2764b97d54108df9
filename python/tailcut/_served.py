"""What a sampler and a loader have in common: their data, their options, and their counts."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from tailcut import _native
from tailcut import _options as options
from tailcut._dataset import Dataset
from tailcut._mix import Mix
from tailcut._options import LoaderOptions, Time
from tailcut._unwrap import Nested, pack_labels, wrapped
from tailcut._warming import warm_report

Served = Dataset | Mix | Nested


def look_into(dataset: Any) -> Mix | Nested:
    mix: Mix | None = dataset if isinstance(dataset, Mix) else wrapped(dataset, Mix)
    return Nested.of(dataset) if mix is None else mix


def served(inside: Mix | Nested, arguments: Mapping[str, Any]) -> tuple[Served, LoaderOptions]:
    """The data, and the options that a public call's arguments give for it."""
    data, subset = (inside.single() if isinstance(inside, Nested) else None) or (inside, None)
    get, order, shuffle = arguments.__getitem__, arguments["order"], arguments["shuffle"]
    deadline = options.given("deadline", get("deadline"))
    if get("partition") == "node" and order is not None:
        raise ValueError('partition="node" decides the order; leave out one of the two')
    if get("shard_order") and order is None:
        raise ValueError("shard_order=True deals out an order of your own; give it as order=")
    given = LoaderOptions(
        seed=options.count("seed", get("seed")),
        shuffle=shuffle if isinstance(shuffle, str) else "full" if shuffle else "none",
        drop_last=get("drop_last") and (order is None or get("shard_order")),
        shard_order=get("shard_order"),
        span=options.maybe_count("span", get("span")),
        lanes=options.maybe_count("lanes", get("lanes")),
        samples=None if get("samples") is None else options.position("samples", get("samples")),
        partition="none" if get("partition") is None else get("partition"),
        exchange=options.parsed("exchange", options.share, get("exchange")),
        ranks_per_node=options.maybe_count("ranks_per_node", get("ranks_per_node")),
        eval=get("eval"),
        batch_size=options.count("batch_size", get("batch_size")),
        on_late=options.given("on_late", get("on_late")),
        # An evaluation is exact, whatever the job's variable says.
        on_error=get("on_error") if get("eval") else options.given("on_error", get("on_error")),
        deadline=options.parsed(
            "deadline", options.seconds, None if deadline == "auto" else deadline
        ),
        max_replace=options.parsed("max_replace", options.share, get("max_replace")),
        replace_within_class=get("replace_within_class"),
        window=options.count_setting("window", get("window")),
        window_bytes=options.setting("window_bytes", options.size, get("window_bytes")),
        lookahead=options.setting("lookahead", options.seconds, get("lookahead")),
        epochs=options.maybe_count("epochs", get("epochs")),
        subset=subset,
        labels=options.maybe(pack_labels, get("labels")),
        ledger=options.maybe(options.local, get("ledger")),
        replay=options.maybe(options.local, get("replay")),
    )
    if order is not None and is_a_stream(data, given):
        raise ValueError("a stream has an order of its own; leave out order=")
    return data, given


def is_a_stream(data: Served, given: LoaderOptions) -> bool:
    """Whether its epochs are stretches of a stream."""
    return isinstance(data, Mix) or (given.lanes, given.samples) != (None, None)


def datasets(data: Served) -> list[Dataset]:
    if isinstance(data, Nested):
        return data.datasets
    return [inner for inner, _ in data._unwrapped] if isinstance(data, Mix) else [data]


def start(data: Served, settings: LoaderOptions, states: list[str]) -> _native.Loader:
    if isinstance(data, Nested):
        nested = [it._handle.get() for it in data.datasets], data.nest
        return _native.Loader(nested, settings, states)
    return _native.Loader(
        data._open() if isinstance(data, Mix) else data._handle.get(), settings, states
    )


def process_group() -> tuple[int, int] | None:
    """The rank and the world size of PyTorch's, if it is up."""
    torch: Any = sys.modules.get("torch.distributed")
    is_up = torch is not None and torch.is_available() and torch.is_initialized()
    return (torch.get_rank(), torch.get_world_size()) if is_up else None


class Serving:
    """The methods that a sampler and a loader share."""

    _data: Served

    def _loader(self) -> _native.Loader:
        raise NotImplementedError

    def stats(self) -> dict[str, Any]:
        """The pass's samples, bytes, hits, group hits, hedges, swaps and replacements.

        ``lead_seconds`` is how long the training could go on without the store. For a mixture,
        ``sources`` has by name each one's ``weight``, ``samples``, ``share``, ``passes``, ``waits``
        and ``wait_seconds``.
        """
        stats, sources = json.loads(self._loader().stats())
        if isinstance(self._data, Mix):
            stats["sources"] = dict(zip(self._data._names, sources, strict=True))
        return dict(stats)

    def warm(
        self, positions: int | None = None, *, start: int | None = None, check: bool = False
    ) -> dict[str, Any]:
        """`Dataset.warm` for just the samples that this node keeps: its share, or the subset.

        With `positions`, for this rank's part of so many of the stream's: from `start`, or else
        from where it stands.
        """
        name = "the mixture" if isinstance(self._data, Mix) else datasets(self._data)[0].root
        if positions is None:
            if start is not None:
                raise ValueError("start= says where the positions begin; give their number too")
            return warm_report(self._loader().warm(check), check, name)
        first = None if start is None else options.position("start", start)
        text = self._loader().warm_stream(check, first, options.position("positions", positions))
        return warm_report(text, check, f"this stretch of {name}")

    @contextmanager
    def compute(self) -> Iterator[None]:
        """Marks a block as this rank's own compute in the timed step under way.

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
        self._loader().mark_compute(options.seconds(time))
