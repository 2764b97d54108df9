"""Draws an epoch's order from another sampler, in a way that a resume can repeat."""

from typing import Any

import torch

from tailcut.torch._unwrap import pack


def draw(order: Any, randomness: str | None) -> tuple[bytes, str]:
    """The packed indices, and the state of the generator that they came from.

    PyTorch's random samplers draw from their own generator or the global one. Given `randomness`
    from an earlier call, the draw is made from that state again.
    """
    own = getattr(order, "generator", None)
    generator = own if isinstance(own, torch.Generator) else torch.default_generator
    before = generator.get_state()
    if randomness is None:
        return pack(order), bytes(before.tolist()).hex()
    generator.set_state(torch.tensor(list(bytes.fromhex(randomness)), dtype=torch.uint8))
    try:
        return pack(order), randomness
    finally:
        # The global one is the training's too. A sampler's own goes on from here, as it once did.
        if generator is not own:
            generator.set_state(before)
