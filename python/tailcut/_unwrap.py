"""Finds the tailcut dataset inside whatever a sampler, a loader or a mixture is given."""

import sys
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tailcut._dataset import Dataset

Finish = Callable[[Any, int], Any]
"""Makes ``dataset[index]`` of the sample as it was read, and that index."""


def unwrap(dataset: Any) -> tuple[Dataset, Sequence[int] | None]:
    """The dataset, and each sample's index in its manifest where the two differ."""
    if isinstance(dataset, Dataset):
        subset = dataset._subset()
        if len(dataset) != (dataset._len if subset is None else len(subset)):
            raise TypeError(
                f"a {type(dataset).__name__} has a length of its own, so its indices may be other "
                "samples; use a Subset of a tailcut.Dataset to pick or repeat samples"
            )
        return dataset, subset
    if isinstance(dataset, _subset_class()):
        data, inner = unwrap(dataset.dataset)
        whole = range(len(data)) if inner is None else inner
        return data, array("Q", (whole[index] for index in _plain(dataset.indices)))
    if (inside := wrapped(dataset, (Dataset, _subset_class()))) is not None:
        return unwrap(inside)
    raise TypeError(
        f"a {type(dataset).__name__} is not a tailcut.Dataset or a Subset of one; give the sampler "
        "the tailcut.Dataset that it wraps, whose indices must be its own"
    )


def wrapped(wrapper: Any, kinds: Any) -> Any:
    """Its one attribute of these kinds, if that has its length."""
    inside = [it for it in getattr(wrapper, "__dict__", {}).values() if isinstance(it, kinds)]
    return inside[0] if len(inside) == 1 and len(inside[0]) == len(wrapper) else None


def finisher(dataset: Any) -> Finish | None:
    """None where the sample is served as it was read. A class's own ``__getitem__`` reads again."""
    getter = type(dataset).__getitem__
    if getter is Dataset.__getitem__:
        is_plain = dataset.transform is None and type(dataset)._finish is Dataset._finish
        return None if is_plain else dataset._finish
    if getter is getattr(_subset_class(), "__getitem__", None):
        inner = finisher(dataset.dataset)
        return inner and (lambda sample, index: inner(sample, dataset.indices[index]))
    return lambda _, index: dataset[index]


def _subset_class() -> Any:
    """Without PyTorch there is none, and no type is in the empty tuple."""
    return getattr(sys.modules.get("torch.utils.data"), "Subset", ())


def pack(numbers: Iterable[int]) -> bytes:
    try:
        return array("Q", iter(_plain(numbers))).tobytes()
    except OverflowError:
        raise ValueError("an index is negative or too large") from None


def pack_labels(labels: Iterable[Hashable]) -> bytes:
    """Whole numbers stay what they are, for the ledger. Others are numbered as they first come."""
    plain = list(_plain(labels))
    if all(isinstance(label, int) and 0 <= label < 1 << 64 for label in plain):
        return pack(plain)
    numbers: dict[Hashable, int] = {}
    return pack(numbers.setdefault(label, len(numbers)) for label in plain)


def _plain(values: Any) -> Any:
    """Tensors hash by identity, and are slow to walk."""
    return (
        values.tolist() if hasattr(values, "tolist") and not isinstance(values, array) else values
    )
