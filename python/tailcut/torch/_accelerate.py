"""Hugging Face Accelerate."""

import json
import weakref
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from tailcut.torch import _callers as callers
from tailcut.torch import _state as states
from tailcut.torch._consumer import sampler_of
from tailcut.torch._sampler import Sampler
from tailcut.torch._share import Shard
from tailcut.torch._skipping import counted_batch_size
from tailcut.torch._state import State


def prepare(accelerator: Any, loader: DataLoader[Any]) -> Any:
    """``accelerator.prepare(loader)``, for a loader whose `Sampler` has sharded already.

    Accelerate would run the sampler in every process and keep every Nth batch, which drops most
    of the data and cannot survive a swap. The result here still moves batches to the device,
    advances the epoch and marks its end for gradient accumulation, and may be passed to
    ``accelerator.prepare`` again. ``save_state`` and ``load_state`` keep each rank's place.
    """
    from accelerate.data_loader import prepare_data_loader

    sampler = sampler_of(loader)
    if not isinstance(sampler, Sampler):
        raise TypeError("this loader has no tailcut.torch.Sampler; use accelerator.prepare")
    sampler._share.accelerates = data_parallel_shard(accelerator)
    # skip_first_batches can be called with no state at all.
    sampler._share.resumes_by_count = not accelerator.use_stateful_dataloader
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement,
        dispatch_batches=False,
        non_blocking=accelerator.non_blocking,
        use_stateful_dataloader=accelerator.use_stateful_dataloader,
    )
    # gather_for_metrics would cut the last batch by its own idea of where the padding is.
    prepared._drop_last = True
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = callers.Method(_gather_for_metrics, accelerator)
    prepared._is_accelerate_prepared = True
    checkpointer = _Checkpointer(accelerator, prepared)
    accelerator.register_save_state_pre_hook(checkpointer.save)
    accelerator.register_load_state_pre_hook(checkpointer.load)
    if prepared.use_stateful_dataloader:
        prepared.state_dict = checkpointer.state_dict
        prepared.load_state_dict = checkpointer.load_state_dict
    return accelerator.prepare_data_loader(prepared)


def data_parallel_shard(accelerator: Any) -> Shard:
    """As Accelerate would shard any other loader."""
    from accelerate.data_loader import prepare_data_loader

    mesh = getattr(accelerator, "_prepare_device_mesh", lambda: None)()
    if mesh is None:
        return accelerator.process_index, accelerator.num_processes
    empty: Any = []
    batches = prepare_data_loader(DataLoader(empty), torch_device_mesh=mesh).batch_sampler
    return getattr(batches, "process_index", 0), getattr(batches, "num_processes", 1)


class _Checkpointer:
    """A file for each rank's sampler, in the folder of ``save_state``.

    Accelerate's stateful loader saves only a count of batches, so it is given the sampler's state.
    """

    def __init__(self, accelerator: Any, prepared: Any) -> None:
        self._accelerator: Callable[[], Any] = weakref.ref(accelerator)
        self._prepared: Callable[[], Any] = weakref.ref(prepared)

    def __getstate__(self) -> dict[str, Any]:
        return {"_accelerator": self._accelerator(), "_prepared": self._prepared()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: weakref.ref(it) for name, it in state.items()})

    def save(self, _models: Any, _weights: Any, folder: str) -> None:
        if (path := self._path(folder)) is None:
            return
        sampler = sampler_of(self._prepared())
        # What was loaded holds until a pass has begun.
        state = sampler._recorded
        if state is None or state.get("epoch", sampler.epoch) != sampler.epoch:
            state = {**sampler._state_for_trainer(), "batch_size": counted_batch_size(sampler)}
        path.write_text(json.dumps(state))

    def load(self, _models: Any, folder: str) -> None:
        prepared = self._prepared()
        if self._path(folder) is not None:
            state = read_states(self._accelerator(), lambda rank: self._path(folder, rank)) or {}
            restore(sampler_of(prepared), state, prepared.use_stateful_dataloader)

    def state_dict(self) -> State:
        prepared = self._prepared()
        if callers.is_calling(callers.ACCELERATE_SAVER, "save_accelerator_state"):
            # All ranks write this to one file at once, so it must be the same on each.
            return dict(prepared.dl_state_dict)
        sampler = sampler_of(prepared)
        state = sampler._gathered(sampler._state_for_trainer())
        return {**prepared.dl_state_dict, "tailcut": state}

    def load_state_dict(self, state: State) -> None:
        prepared = self._prepared()
        state = dict(state)
        if (samplers := state.pop("tailcut", None)) is not None:
            restore(sampler_of(prepared), samplers, is_stateful=True)
        prepared.base_dataloader.load_state_dict(state)
        prepared.dl_state_dict = state

    def _path(self, folder: str, rank: int | None = None) -> Path | None:
        accelerator = self._accelerator()
        rank = accelerator.process_index if rank is None else rank
        for number, loader in enumerate(accelerator._dataloaders):
            if loader is self._prepared():
                return Path(folder, f"tailcut_sampler_{number}_{rank}.json")
        return None


def read_states(accelerator: Any, path_of: Callable[[int], Path | None]) -> State | None:
    """From the ranks' files: this rank's state, or every rank's if the job had another size."""
    first = _json(path_of(0))
    if first is None:
        return None
    size = next((int(key.rpartition("-")[2]) for key in states.by_rank(first)), 1)
    for rank in [accelerator.process_index] if size == accelerator.num_processes else range(size):
        state, key = _json(path_of(rank)), states.rank_key(rank, size)
        # A file may be left from an earlier save to the same folder.
        if state and key in state and states.position(state) == states.position(first):
            first[key] = state[key]
    return first


def restore(sampler: Sampler, state: State, is_stateful: bool) -> None:
    """``load_state`` moves only a stateful loader within its epoch."""
    sampler._epoch_was_set, sampler._counter, sampler._recorded = False, None, state
    if not state:
        return
    epoch = states.following_epoch(state)
    if is_stateful and states.has_position(state):
        sampler.load_state_dict(state)
        sampler._go_to(epoch)
    else:
        sampler._carry_over(state, epoch)


def _json(path: Path | None) -> State | None:
    return json.loads(path.read_text()) if path is not None and path.exists() else None


def _gather_for_metrics(accelerator: Any, data: Any, *arguments: Any, **options: Any) -> Any:
    """Leaves out the padding, which is the last sample planned for each rank that was one short."""
    from accelerate.utils import recursively_apply

    loader = accelerator.gradient_state.active_dataloader
    sampler = sampler_of(loader)
    ours = isinstance(sampler, Sampler) and sampler._share.accelerates is not None
    if ours and sampler._share.has_uneven_batches(loader):
        raise RuntimeError(
            "with eval=True some ranks have one batch more than others, so gather_for_metrics "
            "would wait for them in vain; leave out eval=True, since it removes the padding, or "
            "gather once after the loop"
        )
    gathered = type(accelerator).gather_for_metrics(accelerator, data, *arguments, **options)
    own = _real_rows(sampler, loader) if ours else None
    if own is None:
        return gathered
    # Only a rank itself knows whether late samples came after its padding.
    real = accelerator.gather(torch.tensor(own, dtype=torch.uint8, device=accelerator.device))
    rows, kept = len(real), real.nonzero().flatten().tolist()
    if len(kept) == rows:
        return gathered
    if isinstance(gathered, list) and len(gathered) == rows and len(data) == len(own):
        return [gathered[row] for row in kept]
    return recursively_apply(lambda it: it[kept] if it.shape[:1] == (rows,) else it, gathered)


def _real_rows(sampler: Sampler, loader: Any) -> list[bool] | None:
    """Which samples of this rank's batch are no padding, or None if that goes for every rank's."""
    this, padded = sampler._last_pass(), sampler._share.padded_ranks()
    if not padded or this is None or this.consumer is None or this.consumer.batch_size is None:
        return None
    if sampler._run().settings.on_late == "wait" and not loader.end_of_dataloader:
        return None
    size, count = this.consumer.batch_size, len(sampler)
    start = (this.consumer.trained(this.exhausted) - 1) * size
    end = min(start + size, this.drawn)

    def is_past_it(consumed: int) -> bool:
        standing = json.loads(this.state(consumed)[0])["standing"]
        return standing["cursor"] == count and "rest" not in standing

    if sampler.rank not in padded or not is_past_it(end):
        return [True] * (end - start)
    past = [is_past_it(consumed) for consumed in range(start, end + 1)]
    return [before == after for before, after in pairwise(past)]
