"""Lets a `DataLoader` hand its first batch over before the later ones have arrived.

It draws `prefetch_factor` batches for each worker, and one more, before the training gets any. The
sampler would have that wait for all their samples. So a draw that would wait is put off while the
workers have other batches, from the start of a pass until the sampler has caught up.
"""

import time
from typing import Any

from tailcut import _native
from tailcut.torch import _callers as callers

# Seconds between looks, while both the sampler and a worker are waited for.
_PAUSE = 0.001


class DeferredDraws:
    """For one pass of a stock loader with workers, whose batches have `size` indices."""

    def __init__(self, iterator: Any, indices: _native.Indices, size: int) -> None:
        self._indices, self._size, self._put_off = indices, size, 0
        self._batches: int = iterator._num_workers * iterator._prefetch_factor
        iterator._tailcut_deferred = self
        iterator._try_put_index = callers.Method(_draw, iterator)

    @staticmethod
    def suits(iterator: Any) -> bool:
        # Subclasses, and torchdata's copy, keep counts of their own.
        return type(iterator).__name__ == "_MultiProcessingDataLoaderIter"

    def draw(self, iterator: Any) -> None:
        has_caught_up = self._put_off == 0 and iterator._rcvd_idx > self._batches
        # Persistent workers begin their next pass with this call.
        if has_caught_up or iterator._send_idx == 0:
            self._put_off = 0
            type(iterator)._try_put_index(iterator)
        else:
            self._put_off += 1
            self._catch_up(iterator, must_draw=False)

    def wait_for_a_batch(self, iterator: Any) -> None:
        """Gives the workers what has arrived during the step, and what arrives meanwhile."""
        self._catch_up(iterator, must_draw=iterator._rcvd_idx == iterator._send_idx)
        while self._put_off and not _has_a_batch(iterator):
            time.sleep(_PAUSE)
            self._catch_up(iterator, must_draw=False)

    def _catch_up(self, iterator: Any, must_draw: bool) -> None:
        while self._put_off and (must_draw or self._indices.is_ready(self._size)):
            self._put_off, must_draw = self._put_off - 1, False
            type(iterator)._try_put_index(iterator)


def _draw(iterator: Any) -> None:
    iterator._tailcut_deferred.draw(iterator)


def _has_a_batch(iterator: Any) -> bool:
    """It keeps a batch that came early beside the number of its worker."""
    came_early = len(iterator._task_info.get(iterator._rcvd_idx, ())) == 2
    return came_early or not iterator._data_queue.empty()
