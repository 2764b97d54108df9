"""Finds out that a class of the user's reads other samples than the sampler reads ahead for it."""

import sys
from collections.abc import Sized
from types import FrameType
from typing import Any

from tailcut._messages import logger

# It is judged by so many of the loader's indices, or given up after so many reads.
_INDICES, _READS = 16, 4096
_FRAMES = 32


class IndexWatch:
    """Compares the first reads of a dataset with the indices that its wrapper was asked for."""

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._batch: list[int] = []
        self._read: set[int] = set()
        self._asked = self._matched = self._reads = 0

    def saw(self, dataset: object, position: int) -> bool:
        """Says whether to go on watching."""
        self._reads += 1
        wrapper, batch = _caller(dataset)
        if wrapper is None or len(wrapper) != self._samples:
            return self._reads < _INDICES
        if batch != self._batch:
            self._asked += len(set(self._batch))
            self._matched += len(self._read.intersection(self._batch))
            self._batch, self._read = batch, set()
        self._read.add(position)
        if self._asked < min(_INDICES, self._samples // 2):
            return self._reads < _READS
        worker = sys.modules["torch.utils.data"].get_worker_info()
        if self._matched * 2 < self._asked and (worker is None or worker.id == 0):
            logger.warning(
                "%s reads other samples than the sampler's indices name, so the wrong ones are "
                "read ahead; give the sampler data.select(keys), with the key or index that each "
                "item reads",
                type(wrapper).__name__,
            )
        return False


def _caller(dataset: object) -> tuple[Any, list[int]]:
    """The outermost dataset being read, unless it is `dataset`, and the indices asked of it."""
    wrapper, asked = None, None
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES):
        if frame is None:
            break
        code, names = frame.f_code, frame.f_code.co_varnames
        if code.co_name == "fetch" and "possibly_batched_index" in names:
            wrapper, asked = frame.f_locals["self"].dataset, frame.f_locals[names[1]]
            break
        if code.co_name == "__getitem__" and code.co_argcount == 2:
            wrapper, asked = frame.f_locals.get(names[0]), frame.f_locals.get(names[1])
        frame = frame.f_back
    batch: list[Any] = asked if isinstance(asked, list) else [asked]
    is_other = wrapper is not dataset and isinstance(wrapper, Sized)
    return (wrapper, batch) if is_other and all(type(it) is int for it in batch) else (None, [])
