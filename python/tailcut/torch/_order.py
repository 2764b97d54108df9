"""Draws an epoch's order from another sampler, in a way that a resume can repeat."""

from array import array
from typing import Any

import torch

from tailcut._unwrap import pack

END_OF_BATCH = (1 << 64) - 1
"""Follows each batch of an order that is in batches."""


class DrawnBatches:
    """Those of a packed order, by their numbers."""

    def __init__(self, order: bytes) -> None:
        self._order = memoryview(order).cast("Q")
        self._starts = array("Q", [0])
        self._starts.extend(at + 1 for at, it in enumerate(self._order) if it == END_OF_BATCH)

    def __getitem__(self, number: int) -> list[int]:
        return self._order[self._starts[number] : self._starts[number + 1] - 1].tolist()


def draw(order: Any, randomness: str | None) -> tuple[bytes, str]:
    """The packed indices, and the state of the generator that they came from.

    PyTorch's random samplers draw from their own generator or the global one. Given `randomness`
    from an earlier call, the draw is made from that state again.
    """
    own = _own_generator(order)
    generator = torch.default_generator if own is None else own
    before = generator.get_state()
    if randomness is None:
        return pack(order), _to_text(before)
    generator.set_state(_from_text(randomness))
    try:
        return pack(order), randomness
    finally:
        # The global one is the training's too. A sampler's own goes on from here, as it once did.
        if generator is not own:
            generator.set_state(before)


def is_random(order: Any) -> bool:
    """Whether its draw depends on more than the epoch, as those of PyTorch's random samplers do."""
    return hasattr(order, "generator")


def save_generator(order: Any) -> str | None:
    """Where the order's own generator stands. A new one would repeat the first epoch's draw."""
    own = _own_generator(order)
    return None if own is None else _to_text(own.get_state())


def load_generator(order: Any, saved: str | None) -> None:
    own = _own_generator(order)
    if own is not None and saved is not None:
        own.set_state(_from_text(saved))


def _own_generator(order: Any) -> torch.Generator | None:
    own = getattr(order, "generator", None)
    return own if isinstance(own, torch.Generator) else None


def _to_text(state: torch.Tensor) -> str:
    return bytes(state.tolist()).hex()


def _from_text(text: str) -> torch.Tensor:
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8)
