"""The sampler for batches that the user makes."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

from tailcut._options import plain
from tailcut.torch._order import END_OF_BATCH
from tailcut.torch._sampler import Sampler


class BatchSampler(Sampler):
    """Reads ahead for a batch sampler of your own. Give it to `DataLoader` as ``batch_sampler``.

    A batch stays whole. A late one moves whole, and none is replaced. `len`, ``consumed`` and the
    ledger's positions count batches.

    Args:
        dataset: As for `Sampler`.
        batches: Any batch sampler, or a list of lists of indices. They are this rank's own, unless
            ``shard_order=True`` deals them out. `set_epoch` is passed on to it, or to its sampler.
        options: `Sampler`'s, but for those that choose the order.
    """

    _in_batches = True

    def __init__(self, dataset: Any, batches: Iterable[Iterable[int]], **options: Any) -> None:
        if ordering := {"order", "shuffle", "batch_size", "samples", "partition"} & options.keys():
            raise TypeError(f"the batches decide the order; leave out {min(ordering)}=")
        self.batches = list(batches) if isinstance(batches, Iterator) else batches
        if any(isinstance(it, Sampler) for it in _layers(self.batches)):
            raise TypeError(
                "the batches are drawn from a tailcut sampler; give them one of PyTorch's"
            )
        order = (_SizedOrder if isinstance(self.batches, Sized) else _Order)(self.batches)
        super().__init__(dataset, order=order, **options)

    @property
    def sampler(self) -> "BatchSampler":
        """Itself, since trainers set the epoch of a batch sampler's `sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:  # type: ignore[override]
        return super().__iter__()  # type: ignore[return-value]


class _Order:
    """Batches as an order of indices, with the generator and ranks of what they are drawn from."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[int]:
        for batch in self._batches:
            indices = plain(batch)
            if not isinstance(indices, Iterable):
                raise TypeError(
                    "a batch is a list of indices; for single ones, use Sampler(order=)"
                )
            yield from indices
            yield END_OF_BATCH

    def __getattr__(self, name: str) -> Any:
        if name in ("generator", "num_replicas", "set_epoch"):
            for layer in _layers(self._batches):
                if hasattr(layer, name):
                    return getattr(layer, name)
        raise AttributeError(name)


class _SizedOrder(_Order):
    def __len__(self) -> int:
        return len(self._batches)


def _layers(batches: Any) -> list[Any]:
    """A batch sampler, and the samplers inside it."""
    layers = [batches]
    while (inner := getattr(layers[-1], "sampler", None)) is not None and inner is not layers[-1]:
        layers.append(inner)
    return layers
