"""Times a training loop from where it stands: a sampler is asked ahead of the training."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from tailcut import _native

_Batch = TypeVar("_Batch")


class Steps:
    """Times the steps of one pass, each from asking for its batch to asking for the next."""

    def __init__(self) -> None:
        self._native: _native.Loader | None = None
        self._asked = perf_counter()
        self._got: float | None = None
        self._last_busy = float("inf")

    def enter_in(self, native: _native.Loader) -> None:
        self._native = native

    def ask(self) -> None:
        now = perf_counter()
        if self._got is not None:
            self._enter(self._got, now - self._got)
        self._asked = now

    def get(self) -> None:
        self._got = perf_counter()

    def end(self) -> None:
        """A trainer never asks after its last batch, so that step is at most the one before."""
        if self._got is not None:
            self._enter(self._got, min(perf_counter() - self._got, self._last_busy))
        native, self._native = self._native, None
        if native is not None:
            native.write_timings()

    def _enter(self, got: float, busy: float) -> None:
        self._got, self._last_busy = None, busy
        if self._native is not None:
            self._native.stepped(got - self._asked, busy)


class Timed(Generic[_Batch]):
    """A loader whose every step is timed. Its length and attributes are the loader's."""

    def __init__(self, loader: Iterable[_Batch], native: Callable[[], _native.Loader]) -> None:
        self._loader = loader
        self._native = native

    def __iter__(self) -> Iterator[_Batch]:
        steps = Steps()
        try:
            for nth, batch in enumerate(self._loader):
                # Only now has the sampler surely begun its pass.
                if nth == 0:
                    steps.enter_in(self._native())
                steps.get()
                try:
                    yield batch
                finally:
                    steps.ask()
        finally:
            steps.end()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
