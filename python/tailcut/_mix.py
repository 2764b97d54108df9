"""Datasets that are drawn from by weight."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate
from typing import Any, SupportsFloat, SupportsIndex

from tailcut import _native
from tailcut import _options as options
from tailcut._dataset import Dataset
from tailcut._unwrap import Finish, finisher, unwrap

Weights = Mapping[Any, SupportsFloat] | Iterable[SupportsFloat]
"""By the sources' names, or one for each in their order."""


class Mix:
    """Datasets as one endless stream, for a `Loader` or a `tailcut.torch.Sampler`.

    In any run of positions each source is within a few samples of its share, and none repeats a
    sample before all of it was seen. ``mix[i]`` counts through the sources in their order, and a
    sample that is a dict has its source's name as ``"__source__"``. A mixture can be forked and
    pickled.

    Args:
        sources: Datasets, or `Subset`s of them, of any format and in any store: by name, or as a
            list, whose names are then 0, 1 and so on.
        weights: The sources' shares of the samples, which need not sum to one. The default is
            their lengths.
        stages: In place of `weights`: pairs of a position and the weights from there on, the first
            at 0. A source that a stage leaves out rests, and later goes on where it stopped.
    """

    def __init__(
        self,
        sources: Mapping[Any, Any] | Iterable[Any],
        weights: Weights | None = None,
        stages: Iterable[tuple[int, Weights]] | Mapping[int, Weights] | None = None,
    ) -> None:
        if isinstance(sources, Dataset | Mix | str | Set):
            raise TypeError("a mixture takes a dict or a list of datasets")
        if weights is not None and stages is not None:
            raise ValueError("weights= is the same as one stage from 0; leave out it or stages=")
        self.sources = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
        """By name."""
        self._names, self._datasets = list(self.sources), list(self.sources.values())
        self._unwrapped = [_unwrap(name, source) for name, source in self.sources.items()]
        self._firsts = [0, *accumulate(map(len, self._datasets))]
        self._stages = [] if weights is None else [(0, self._named(weights))]
        if stages is not None:
            pairs = stages.items() if isinstance(stages, Mapping) else stages
            self._stages = [self._stage(stage) for stage in pairs]
            if not self._stages:
                raise ValueError("stages= is empty; begin it with (0, weights), or leave it out")
        self._open()

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: SupportsIndex) -> Any:
        source, own = self._locate(index)
        return self._tagged(self._datasets[source][own], source)

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        """A batch, with each source's misses read side by side. `DataLoader` calls this."""
        if type(self).__getitem__ is not Mix.__getitem__:
            return [self[index] for index in indices]
        located, wanted = [self._locate(index) for index in indices], defaultdict(list)
        for source, own in located:
            wanted[source].append(own)
        read = {source: iter(_many(self._datasets[source], own)) for source, own in wanted.items()}
        return [self._tagged(next(read[source]), source) for source, _ in located]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._names)} sources and {len(self)} samples>"

    def _open(self) -> _native.Mix:
        """For this process."""
        named = zip(map(str, self._names), self._unwrapped, strict=True)
        sources = [(name, data._handle.get(), subset) for name, (data, subset) in named]
        return _native.Mix(sources, self._stages)

    def _finisher(self) -> Finish | None:
        if type(self).__getitem__ is not Mix.__getitem__:
            return lambda _, index: self[index]
        each = [finisher(source) for source in self._datasets]

        def finish(sample: Any, index: int) -> Any:
            source, own = self._locate(index)
            if (own_finish := each[source]) is None:
                return sample
            del sample["__source__"]
            return self._tagged(own_finish(sample, own), source)

        return finish if any(each) else None

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The source's number, and the sample's in it."""
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"there is no sample {number} among {len(self)}")
        source = bisect_right(self._firsts, number % len(self)) - 1
        return source, number % len(self) - self._firsts[source]

    def _tagged(self, sample: Any, source: int) -> Any:
        if type(sample) is not dict:
            return sample
        own = {"__source__.1": sample["__source__"]} if "__source__" in sample else {}
        return {**sample, **own, "__source__": self._names[source]}

    def _stage(self, stage: Any) -> tuple[int, list[tuple[str, float]]]:
        if not isinstance(stage, Sequence) or len(stage) != 2:
            raise TypeError("each of stages= is a pair of a position and the weights from there on")
        return options.position("a stage's position", stage[0]), self._named(stage[1])

    def _named(self, weights: Weights) -> list[tuple[str, float]]:
        if isinstance(weights, str | Set):
            raise TypeError("weights are a dict by the sources' names, or a list in their order")
        if hasattr(weights, "items"):
            pairs = list(weights.items())
        elif len(each := list(weights)) == len(self._names):
            pairs = list(zip(self._names, each, strict=True))
        else:
            raise ValueError(
                f"there are {len(each)} weights for {len(self._names)} sources; give one for each"
            )
        return [(str(name), _weight(name, weight)) for name, weight in pairs]


def _weight(name: object, weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError, OverflowError):
        message = f"the weight of {name!r} is {weight!r}, which is not a finite number"
        raise ValueError(_native.printable(message)) from None


def _unwrap(name: object, source: Any) -> tuple[Dataset, bytes | None]:
    try:
        return unwrap(source)
    except TypeError as error:
        way_out = "multiply the weights out" if isinstance(source, Mix) else "open it as one"
        raise TypeError(
            _native.printable(
                f"the source {name!r} is a {type(source).__name__}, and not a tailcut.Dataset or a "
                f"Subset of one; {way_out}"
            )
        ) from error


def _many(dataset: Any, indices: list[int]) -> list[Any]:
    together = getattr(dataset, "__getitems__", None)
    return list(together(indices)) if together else [dataset[index] for index in indices]
