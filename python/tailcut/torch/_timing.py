"""Times a training loop from where it stands, which a sampler under a DataLoader cannot."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, Generic, TypeVar

from tailcut import _native

_Batch = TypeVar("_Batch")


class Timed(Generic[_Batch]):
    """A loader whose every step is timed. Its length and attributes are the loader's."""

    def __init__(self, loader: Iterable[_Batch], native: Callable[[], _native.Loader]) -> None:
        self._loader = loader
        self._native = native

    def __iter__(self) -> Iterator[_Batch]:
        asked = perf_counter()
        native = None
        try:
            for batch in self._loader:
                # Only now has the sampler surely begun its pass.
                native = native or self._native()
                got = perf_counter()
                try:
                    yield batch
                finally:
                    waited, asked = got - asked, perf_counter()
                    native.stepped(waited, asked - got)
        finally:
            if native is not None:
                native.write_timings()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
