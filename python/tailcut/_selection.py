"""What `Dataset.select` returns."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from typing import Any

from tailcut._dataset import Dataset, Which
from tailcut._options import PathLike, Time


class Selection(Dataset):
    """Some samples of another dataset, which reads them and makes of them what it would."""

    def __init__(self, dataset: Dataset, many: Iterable[Which]) -> None:
        if isinstance(many, str | bytes | os.PathLike | Set):
            raise TypeError("select takes a list of keys or indices, in their order")
        chosen = many.tolist() if hasattr(many, "tolist") else many
        self.dataset, self._len = dataset, dataset._len
        # An array, because a forked worker copies every page of a list whose items it touches.
        self.indices = array("Q", (self._choose(nth, which) for nth, which in enumerate(chosen)))
        self._handle, self._given_root = dataset._handle, dataset._given_root
        self.transform = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: Which | slice) -> Any:
        if isinstance(which, slice):
            return self.__getitems__(range(len(self))[which])
        return self._finish_own(self.dataset[self._inner(which)])

    def __getitems__(self, many: Sequence[Which]) -> list[Any]:
        inner = [self._inner(which) for which in many]
        return list(map(self._finish_own, self.dataset.__getitems__(inner)))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str | os.PathLike) and self._index_of(key) in self._positions

    def get(self, which: Which, deadline: Time | None = None) -> Any:
        return self._finish_own(self.dataset.get(self._inner(which), deadline))

    def get_or_substitute(self, which: Which, deadline: Time) -> Any:
        raise ValueError(
            "a stand-in might be from outside the selection; give it to a tailcut.torch.Sampler, "
            "or open the dataset with keys="
        )

    def warm(
        self,
        *,
        check: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
    ) -> dict[str, Any]:
        if (rank, world_size, ranks_per_node) == (None, None, None):
            rank, world_size, ranks_per_node = 0, 1, 1
        return super().warm(
            check=check, rank=rank, world_size=world_size, ranks_per_node=ranks_per_node
        )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self.dataset.fingerprint.encode() + self.indices.tobytes()
        ).hexdigest()

    def keys(self) -> Iterator[str]:
        return map(self.dataset.key, self.indices)

    def index(self, key: PathLike) -> int:
        position = self._positions.get(Dataset.index(self, key))
        if position is None:
            raise KeyError(
                f"{os.fspath(key)!r} is not among the {len(self)} samples that were selected"
            )
        return position

    def save_manifest(self, path: PathLike) -> None:
        raise ValueError("a selection has no manifest; save its dataset's, or open one with keys=")

    @cached_property
    def _positions(self) -> dict[int, int]:
        """The first position of each index in the manifest."""
        return {index: position for position, index in reversed(list(enumerate(self._subset())))}

    def _choose(self, nth: int, which: Any) -> int:
        if isinstance(which, bool) or not (
            isinstance(which, str | os.PathLike) or hasattr(which, "__index__")
        ):
            raise TypeError(
                f"select takes keys or indices, and its item {nth} is the {type(which).__name__} "
                f"{which!r:.60}; leave out empty cells, and give a mask as numpy.flatnonzero(mask)"
            )
        return self.dataset._position(which)

    def _inner(self, which: Which) -> int:
        return self.indices[self._position(which)]

    def _finish_own(self, sample: Any) -> Any:
        return sample if self.transform is None else self.transform(sample)

    def _locate(self, which: Which) -> int:
        return self.dataset._locate(self._inner(which))

    def _subset(self) -> Sequence[int]:
        inner = self.dataset._subset()
        return self.indices if inner is None else array("Q", (inner[it] for it in self.indices))
