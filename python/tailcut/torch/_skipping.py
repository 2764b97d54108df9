"""Resumes by a count of batches, as of Lightning, ``skip_first_batches`` and some loaders.

After a swap a count no longer says which samples were served. So it takes a state from that very
step, or a sampler that keeps to the planned order.
"""

from collections.abc import Sized

from tailcut.torch import _state as states
from tailcut.torch._consumer import Consumer
from tailcut.torch._lightning import Progress
from tailcut.torch._order import is_random
from tailcut.torch._resume import ResumableSampler
from tailcut.torch._state import State


def for_lightning(sampler: ResumableSampler, at: Progress, consumer: Consumer | None) -> int:
    """Sets the epoch of the trainer's first pass, and returns the samples to skip."""
    saved = next((state for state in sampler._loaded if not state["fresh"]), None)
    sampler._go_to(saved["epoch"] if saved and at.batches else at.epoch)
    if at.batches == 0:
        return 0
    size = consumer.batch_size if consumer and at.has_one_loader else None
    if saved is None and size and _has_fixed_order(sampler):
        return at.batches * size
    if saved is None:
        raise ValueError(
            f"the checkpoint is from batch {at.batches} of epoch {at.epoch}, and does not say "
            "which samples were trained on; resume from an epoch's end"
            + (_wait_advice(sampler) if size else "")
        )
    served = _served(sampler)
    if size and consumer and not consumer.fast_forwards and served != at.batches * size:
        raise ValueError(
            f"Lightning goes on after {at.batches} batches of {size}, but the sampler after "
            f"{served} samples; resume with the batch size and the ranks that were saved, or from "
            "an epoch's end"
        )
    return 0


def skips_finished_epoch(sampler: ResumableSampler, consumer: Consumer) -> bool:
    """Whether a skip is the script's count of the epoch that ``load_state`` has left behind."""
    recorded = sampler._recorded
    if not recorded or not states.is_between_epochs(recorded):
        return False
    following, is_whole = states.following_epoch(recorded), _covers_an_epoch(sampler, consumer)
    if sampler._epoch_was_set:
        is_whole = is_whole or not _counts_alike(sampler, consumer, recorded)
        if not is_whole or sampler.epoch != following - 1:
            return False
    elif not (is_whole or recorded["finished"]):
        return False
    sampler._epoch_was_set, sampler._counter, sampler._recorded = False, None, None
    sampler._go_to(following)
    return True


def for_loader(sampler: ResumableSampler, consumer: Consumer) -> tuple[int, int]:
    """The samples to skip, and how many indices the loader will throw away unread."""
    count, recorded = consumer.skipped * (consumer.batch_size or 0), sampler._recorded
    # A count that differs from the state for no other reason is of batches that were held back.
    counts_alike = bool(recorded and _counts_alike(sampler, consumer, recorded))
    if recorded and states.is_between_epochs(recorded):
        if states.following_epoch(recorded) == sampler.epoch and count > 0:
            return 0, count
    elif recorded and recorded["epoch"] == sampler.epoch and not sampler._is_resuming():
        is_own = states.rank_key(*sampler._process()) in recorded or not states.by_rank(recorded)
        serves_it = is_own or sampler._share.options.shard_order
        if not counts_alike or (serves_it and states.is_at(recorded, sampler.epoch, count)):
            sampler.load_state_dict(recorded)
    # Earlier releases wrote no file, and their states counted the batch that Accelerate holds.
    is_sure = not counts_alike and recorded != {}
    if sampler._is_resuming() and count > 0 and (is_sure or _served(sampler) == count):
        return 0, count
    if _covers_an_epoch(sampler, consumer):
        sampler._loaded = []
        return len(sampler), len(sampler)
    if not (consumer.in_order and _has_fixed_order(sampler)):
        raise ValueError(
            f"the first {consumer.skipped} batches of epoch {sampler.epoch} cannot be skipped, "
            "since no state says which samples they had; " + _skip_advice(sampler, consumer)
        )
    sampler._loaded = []
    return count, count


def counted_batch_size(sampler: ResumableSampler) -> int | None:
    """The loader's, unless the samples served are no longer its batches times that."""
    last = sampler._last_pass()
    if last is None or last.consumer is None or last.consumer.batch_size is None:
        return None
    before = states.served(last.origin["loader"]) if last.origin else 0
    size = last.consumer.batch_size
    return size if before == last.consumer.skipped * size else None


def _counts_alike(sampler: ResumableSampler, consumer: Consumer, recorded: State) -> bool:
    """Whether a count of batches means the samples that it meant in the saved run."""
    same_ranks = states.world_size(recorded) == sampler.num_replicas
    return bool(same_ranks and recorded.get("batch_size") == consumer.batch_size)


def _covers_an_epoch(sampler: ResumableSampler, consumer: Consumer) -> bool:
    count = consumer.skipped * (consumer.batch_size or 0)
    return isinstance(sampler._order, Sized | None) and count >= len(sampler)


def _skip_advice(sampler: ResumableSampler, consumer: Consumer) -> str:
    if not consumer.in_order:
        return "with in_order=False, resume from an epoch's end"
    if sampler._recorded == {}:
        return f"resume from an epoch's end{_wait_advice(sampler)}"
    return (
        "save one at that step on every rank, as Accelerate's save_state does, and load it "
        f"first{_wait_advice(sampler)}"
    )


def _served(sampler: ResumableSampler) -> int:
    return states.served(sampler._run(renew=True).loader.state())


def _has_fixed_order(sampler: ResumableSampler) -> bool:
    settings = sampler._run(renew=True).settings
    share = sampler._share
    # A checkpoint with no file of the sampler's is of a release that swapped by default.
    swapped = sampler._recorded == {} and share.reorders and share.options.on_late is None
    waits = settings.on_late == "wait" and not swapped
    fixed = waits or settings.eval or settings.replay is not None
    return fixed and not is_random(sampler._order)


def _wait_advice(sampler: ResumableSampler) -> str:
    way_out = ', or pass on_late="wait" to go on as if no sample had been late'
    return "" if is_random(sampler._order) else way_out
