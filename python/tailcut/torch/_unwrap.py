"""Finds the tailcut dataset inside whatever a sampler is given."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch.utils.data import Subset

from tailcut._dataset import Dataset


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
    if isinstance(dataset, Subset):
        data, inner = unwrap(dataset.dataset)
        whole = range(len(data)) if inner is None else inner
        return data, array("Q", (whole[index] for index in _plain(dataset.indices)))
    inside = [
        v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, Dataset | Subset)
    ]
    if len(inside) == 1 and len(inside[0]) == len(dataset):
        return unwrap(inside[0])
    raise TypeError(
        f"a {type(dataset).__name__} is not a tailcut.Dataset or a Subset of one; give the sampler "
        "the tailcut.Dataset that it wraps, whose indices must be its own"
    )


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
