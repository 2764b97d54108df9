"""Finds the tailcut datasets inside whatever a sampler, a loader or a mixture is given."""

import sys
from array import array
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tailcut._dataset import Dataset, Selection
from tailcut._mapped_indices import IndexWatch
from tailcut._options import plain

Finish = Callable[[Any, int], Any]
"""Makes ``dataset[index]`` of the sample as it was read, and that index."""

_WAY_OUT = (
    "give the sampler data.select(keys) with the key that each item reads, or a StackDataset of "
    "one for each file of an item; for a Subset, give it Subset(that, subset.indices)"
)


@dataclass(frozen=True)
class Picked:
    of: list["Nest"]
    """Just one."""
    indices: bytes


@dataclass(frozen=True)
class Summed:
    summed: list["Nest"]


@dataclass(frozen=True)
class Stacked:
    stacked: list["Nest"]


Nest = int | Picked | Summed | Stacked
"""How items are made of the samples of numbered datasets, as the native module takes it."""


@dataclass
class Nested:
    """A dataset of the user's, as far as it can be seen through."""

    datasets: list[Dataset] = field(default_factory=list)
    nest: Nest = 0
    has_selection: bool = False

    @staticmethod
    def of(dataset: Any) -> "Nested":
        nested = Nested()
        nested.nest = nested._walk(dataset)
        return nested

    def single(self) -> tuple[Dataset, bytes | None] | None:
        """One dataset and any subset of it, if that is all."""
        if isinstance(self.nest, Picked) and self.nest.of == [0]:
            return self.datasets[0], self.nest.indices
        return (self.datasets[0], None) if self.nest == 0 else None

    def _walk(self, dataset: Any) -> Nest:
        if isinstance(dataset, (Selection, _torch("Subset"))):
            self.has_selection |= isinstance(dataset, Selection)
            _check_length(dataset, len(dataset.indices))
            return _picked(self._walk(dataset.dataset), len(dataset.dataset), dataset.indices)
        if isinstance(dataset, Dataset):
            subset, handles = dataset._subset(), [it._handle for it in self.datasets]
            _check_length(dataset, dataset._len if subset is None else len(subset))
            if dataset._handle not in handles:
                self.datasets.append(dataset)
            number = [*handles, dataset._handle].index(dataset._handle)
            return number if subset is None else Picked([number], pack(subset))
        if isinstance(dataset, _torch("ConcatDataset")):
            _check_length(dataset, sum(map(len, dataset.datasets)))
            return Summed([self._walk(part) for part in dataset.datasets])
        stacked = _parts(dataset) if isinstance(dataset, _torch("StackDataset")) else []
        if read := [part for part in stacked if not _is_in_memory(part)]:
            _check_length(dataset, len(read[0]))
            return Stacked([self._walk(part) for part in read])
        if (inside := wrapped(dataset, _known_kinds())) is not None:
            return self._walk(inside)
        raise TypeError(
            f"the sampler cannot tell which samples {type(dataset).__name__} reads; {_WAY_OUT}"
        )


def unwrap(dataset: Any) -> tuple[Dataset, bytes | None]:
    """The one dataset, and each sample's index in its manifest where the two differ."""
    if (single := Nested.of(dataset).single()) is None:
        raise TypeError(f"a {type(dataset).__name__} has samples of several datasets or files")
    return single


def reads_whole_samples(dataset: Any) -> bool:
    """Whether its items are known to be read whole, and not through `Dataset.open`."""
    if not _has_stock_getter(dataset):
        return _is_in_memory(dataset)
    return all(map(reads_whole_samples, _parts(dataset)))


def watch_indices(dataset: Any, nested: Nested) -> None:
    """A sampler that is given a dataset as it is takes the loader's to have the same indices."""
    inside = dataset if isinstance(dataset, Dataset) else wrapped(dataset, Dataset)
    for data in nested.datasets:
        if inside is data:
            data._watch = IndexWatch(len(data))
        elif len(dataset) == len(data):
            data._watch = None


def wrapped(wrapper: Any, kinds: Any) -> Any:
    """Its one attribute of these kinds, if that has its length."""
    inside = [it for it in getattr(wrapper, "__dict__", {}).values() if isinstance(it, kinds)]
    is_as_long = len(inside) == 1 and hasattr(wrapper, "__len__") and len(inside[0]) == len(wrapper)
    return inside[0] if is_as_long else None


def finisher(dataset: Any) -> Finish | None:
    """None where the sample is served as it was read. A class's own ``__getitem__`` reads again."""
    getter = type(dataset).__getitem__
    if getter is Dataset.__getitem__:
        is_plain = dataset.transform is None and type(dataset)._finish is Dataset._finish
        return None if is_plain else dataset._finish
    is_a_selection = getter is Selection.__getitem__ and dataset.transform is None
    if is_a_selection or getter is getattr(_torch("Subset"), "__getitem__", None):
        inner = finisher(dataset.dataset)
        return inner and (lambda sample, index: inner(sample, dataset.indices[index]))
    return lambda _, index: dataset[index]


def _torch(name: str) -> Any:
    """Without PyTorch there is no such class, and no type is in the empty tuple."""
    return getattr(sys.modules.get("torch.utils.data"), name, ())


def _known_kinds() -> tuple[Any, ...]:
    """The classes that can be seen through."""
    return Dataset, Selection, *map(_torch, ("Subset", "ConcatDataset", "StackDataset"))


def _parts(dataset: Any) -> Iterable[Any]:
    """What one of those is made of."""
    parts = getattr(dataset, "datasets", [dataset.dataset] if hasattr(dataset, "dataset") else [])
    return parts.values() if isinstance(parts, dict) else parts


def _has_stock_getter(dataset: Any) -> bool:
    getter = getattr(type(dataset), "__getitem__", None)
    return any(getter is kind.__getitem__ for kind in _known_kinds() if kind != ())


def _is_in_memory(part: Any) -> bool:
    """As a list or an array of labels is."""
    return isinstance(part, (list, tuple, range, _torch("TensorDataset"))) or hasattr(
        part, "tolist"
    )


def _check_length(dataset: Any, expected: int) -> None:
    if len(dataset) != expected:
        raise TypeError(
            f"a {type(dataset).__name__} has a length of its own, so its indices may be other "
            f"samples; use a Subset to pick or repeat samples, or {_WAY_OUT}"
        )


def _picked(of: Nest, count: int, indices: Iterable[int]) -> Picked:
    """A subset of a subset is one of the whole."""
    whole = memoryview(of.indices).cast("Q") if isinstance(of, Picked) else range(count)
    return Picked(
        of.of if isinstance(of, Picked) else [of], pack(whole[it] for it in plain(indices))
    )


def pack(numbers: Iterable[int]) -> bytes:
    try:
        return array("Q", iter(plain(numbers))).tobytes()
    except OverflowError:
        raise ValueError("an index is negative or too large") from None


def pack_labels(labels: Iterable[Hashable]) -> bytes:
    """Whole numbers stay what they are, for the ledger. Others are numbered as they first come."""
    given = list(plain(labels))
    if all(isinstance(label, int) and 0 <= label < 1 << 64 for label in given):
        return pack(given)
    numbers: dict[Hashable, int] = {}
    return pack(numbers.setdefault(label, len(numbers)) for label in given)
