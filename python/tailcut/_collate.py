"""A batch as one NumPy array."""

from collections.abc import Callable, Iterable
from typing import Any

_NAMES = ("__key__", "__index__", "__source__", "__instead_of__")


def stacker(token_types: Iterable[str | None]) -> Callable[[Any], Any]:
    """Its arrays have a type that holds every source's tokens, whichever are in the batch."""
    import numpy

    types = {it for it in token_types if it is not None}
    common = numpy.result_type(*types) if types else None
    if common is not None and common.kind == "f" and all(it[1] in "iu" for it in types):
        # NumPy has no integers that hold both uint64 and a signed type, and no token needs them.
        common = numpy.dtype("int64")

    def stack(batch: Any) -> Any:
        if isinstance(batch, list):
            rows = [numpy.asarray(_only_field(sample)) for sample in batch]
            _check(rows)
            are_tokens = all(row.dtype.str in types for row in rows)
            batch = numpy.stack(rows, dtype=common if are_tokens else None, casting="unsafe")
        if common is None or batch.dtype == common:
            return batch
        is_known = batch.dtype.str in types
        return batch.astype(common if is_known else numpy.result_type(common, batch.dtype))

    return stack


def _only_field(sample: Any) -> Any:
    if not isinstance(sample, dict):
        return sample
    fields = [name for name in sample if name not in _NAMES]
    if len(fields) != 1:
        raise ValueError(
            f'collate="numpy" takes samples of one field, and one has {fields[:20]}; choose it '
            "with columns=, or pass a function as collate="
        )
    return sample[fields[0]]


def _check(rows: list[Any]) -> None:
    if any(row.dtype.kind not in "biufc" for row in rows):
        raise ValueError(
            'collate="numpy" takes samples that are numbers, and one is not; give the dataset a '
            "transform= that makes an array, or pass a function as collate="
        )
    if len(shapes := sorted({row.shape for row in rows})) > 1:
        raise ValueError(
            f'collate="numpy" takes samples of one shape, and has {shapes[0]} and {shapes[-1]}; '
            "give every source one sequence_length=, or pass a function as collate="
        )
