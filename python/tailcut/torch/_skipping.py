"""Resumes by a count of batches, as of Lightning, ``skip_first_batches`` and some loaders.

After a swap a count no longer says which samples were served. So it takes a state from that very
step, or a sampler that keeps to the planned order.
"""

from collections.abc import Sized
from typing import TYPE_CHECKING

from tailcut.torch import _state as states
from tailcut.torch._consumer import Consumer
from tailcut.torch._lightning import Position
from tailcut.torch._order import is_random

if TYPE_CHECKING:
    from tailcut.torch._sampler import Sampler


def for_lightning(sampler: "Sampler", at: Position, consumer: Consumer | None) -> int:
    """Sets the epoch of the trainer's first pass, and returns the samples to skip."""
    saved = next((state for state in sampler._loaded if not state["fresh"]), None)
    sampler._go_to(saved["epoch"] if saved and at.batches else at.epoch)
    if at.batches == 0:
        return 0
    size = consumer.batch_size if consumer and at.has_one_loader else None
    if saved is None and size and _keeps_to_a_plan(sampler):
        return at.batches * size
    if saved is None:
        raise ValueError(
            f"the checkpoint is from batch {at.batches} of epoch {at.epoch}, and does not say "
            "which samples were trained on; resume from an epoch's end"
            + (_or_wait(sampler) if size else "")
        )
    served = _served(sampler)
    if size and consumer and not consumer.fast_forwards and served != at.batches * size:
        raise ValueError(
            f"Lightning goes on after {at.batches} batches of {size}, but the sampler after "
            f"{served} samples; resume with the batch size and the ranks that were saved, or from "
            "an epoch's end"
        )
    return 0


def for_loader(sampler: "Sampler", consumer: Consumer) -> tuple[int, int]:
    """The samples to skip, and how many indices the loader will throw away unread."""
    count = consumer.skipped * (consumer.batch_size or 0)
    if isinstance(sampler._order, Sized | None) and count >= len(sampler):
        sampler._loaded = []
        return len(sampler), len(sampler)
    recorded, process = sampler._recorded, sampler._process()
    if recorded and not sampler._is_resuming():
        is_own = states.rank_key(*process) in recorded or not states.by_rank(recorded)
        is_everyones = sampler._share.options.shard_order
        if (is_own or is_everyones) and states.place(recorded) == f"{sampler.epoch}-{count}":
            sampler.load_state_dict(recorded)
    if sampler._is_resuming() and _served(sampler) == count > 0:
        return 0, count
    if not _keeps_to_a_plan(sampler):
        raise ValueError(
            f"the first {consumer.skipped} batches of epoch {sampler.epoch} cannot be skipped, "
            "since no state says which samples they had; save one at that step on every rank, as "
            f"Accelerate's save_state does, and load it first{_or_wait(sampler)}"
        )
    sampler._loaded = []
    return count, count


def _served(sampler: "Sampler") -> int:
    return states.served(sampler._run(renew=True).loader.state())


def _keeps_to_a_plan(sampler: "Sampler") -> bool:
    settings = sampler._run(renew=True).settings
    fixed = settings.on_late == "wait" or settings.eval or settings.replay is not None
    return fixed and not is_random(sampler._order)


def _or_wait(sampler: "Sampler") -> str:
    way_out = ', or pass on_late="wait" to go on as if no sample had been late'
    return "" if is_random(sampler._order) else way_out
