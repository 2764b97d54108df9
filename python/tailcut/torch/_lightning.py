"""Lightning's `Trainer` and Fabric, which a script need not tell about the sampler.

The `Trainer` saves a loader's state only if it has one, and begins a resumed pass before it sets
the epoch. So the sampler gives its loader a state, and reads the trainer's progress for itself.
"""

import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tailcut.torch import _callers as callers
from tailcut.torch._consumer import batch_size, sampler_of
from tailcut.torch._resume import ResumableSampler
from tailcut.torch._state import State, find_nested, map_nested

_LOOPS = r"(lightning\.pytorch|pytorch_lightning)\.loops\."
_FIT_LOOP = re.compile(_LOOPS + "fit_loop")
_EVALUATION_LOOP = re.compile(_LOOPS + "evaluation_loop")

_begun: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
"""For each of the trainer's fetchers, the samplers that have begun a pass under it."""


@dataclass(frozen=True)
class Progress:
    """Where the trainer will take the next batch to be."""

    epoch: int
    batches: int
    is_over: bool
    """No batch of the epoch is left."""
    has_one_loader: bool


def attach(sampler: ResumableSampler) -> None:
    """Called while the trainer sets its loaders up, before it loads their states."""
    loop = callers.variable("self", _FIT_LOOP, "setup_data")
    for loader in _loaders(loop, sampler):
        add_state_methods(loader)
        if loop._combined_loader_states_to_load:
            _reopen_a_stopped_epoch(loop, loader)
            _load_between_epochs(loop)
    loop = callers.variable("self", _EVALUATION_LOOP, "setup_data")
    for loader in _loaders(loop, sampler):
        trainer = loop.trainer
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        if sampler._share.has_uneven_batches(loader, limit if isinstance(limit, int) else None):
            _forbid_syncing_steps(trainer, loader)


def add_state_methods(loader: Any) -> None:
    """Gives a stock loader the sampler's state, and a stateful one those of the other ranks."""
    if "state_dict" not in vars(loader):
        loader.state_dict = callers.Method(_save, loader)
        loader.load_state_dict = callers.Method(_load, loader)


def progress(sampler: ResumableSampler) -> Progress | None:
    """For the first pass after a training loader was set up. The trainer has later ones right."""
    loop = callers.variable("self", _FIT_LOOP)
    if not _loaders(loop, sampler) or loop._data_fetcher is None:
        return None
    begun = _begun.setdefault(loop._data_fetcher, set())
    if id(sampler) in begun:
        return None
    begun.add(id(sampler))
    return _progress(loop)


@contextmanager
def clear_fetcher_on_error() -> Iterator[None]:
    """The trainer fails to tear down a fetcher that never began, and that error would come last."""
    try:
        yield
    except Exception:
        if (loop := callers.variable("self", _FIT_LOOP, "setup_data")) is not None:
            loop._data_fetcher = None
        raise


def _progress(loop: Any) -> Progress:
    epoch, counts = loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress
    batches, single = counts.current, len(loop._combined_loader.flattened) == 1
    is_over = counts.is_last_batch and batches.processed == batches.ready
    if callers.is_calling(_FIT_LOOP, "setup_data"):
        # It has yet to bring its counts up to date.
        if not loop.restarting:
            return Progress(epoch, 0, False, single)
        if is_over and batches.completed < batches.processed:
            epochs = loop.epoch_progress.total
            return Progress(epoch + (epochs.processed < epochs.started), 0, False, single)
    return Progress(epoch, batches.processed, is_over and batches.processed > 0, single)


def _reopen_a_stopped_epoch(loop: Any, loader: Any) -> None:
    """The trainer counts an epoch as done when `max_steps`, `max_time` or a callback stops it."""
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    saved, sampler = find_nested(loop._combined_loader_states_to_load[0]), sampler_of(loader)
    was_stopped = epochs.current.processed == epochs.current.ready and not batches.is_last_batch
    if saved is None or not was_stopped or len(loop._combined_loader.flattened) > 1:
        return
    served = batches.current.processed * (batch_size(loader._index_sampler, sampler) or 0)
    # With another job or other data there would be no way to go on but with the next epoch.
    if sampler._can_resume_at(saved, epochs.current.processed - 1, served):
        for count in (epochs.total, epochs.current):
            count.processed = count.completed = count.started - 1
        loop.restarting = True


def _load_between_epochs(loop: Any) -> None:
    """There the trainer loads no loader's state."""
    if loop.restarting:
        return
    loaders, states = loop._combined_loader.flattened, loop._combined_loader_states_to_load
    stateful = [it for it in loaders if _is_ours(it) or hasattr(it, "state_dict")]
    loop._combined_loader_states_to_load = []
    if len(stateful) == len(states):
        for loader, state in zip(stateful, states, strict=True):
            if _is_ours(loader):
                _load(loader, state)


def _is_ours(loader: Any) -> bool:
    return isinstance(sampler_of(loader), ResumableSampler)


def _loaders(loop: Any, sampler: ResumableSampler) -> list[Any]:
    combined = getattr(loop, "_combined_loader", None)
    return [it for it in getattr(combined, "flattened", ()) if sampler_of(it) is sampler]


def _save(loader: Any) -> State:
    sampler, own, unused = sampler_of(loader), {}, 0
    trainer = callers.variable("self", callers.TRAINER, "save_checkpoint")
    if hasattr(type(loader), "state_dict"):
        own = dict(map_nested(type(loader).state_dict(loader), sampler._gathered))
        if trainer is None or find_nested(own) is not None:
            return own
    if trainer is not None:
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        fetched_ahead = getattr(trainer.fit_loop._data_fetcher, "batches", ())
        unused = batches.ready - batches.processed + len(fetched_ahead)
    state: State = sampler._gathered(sampler._state_for_trainer(unused))
    # A loader that resumes by drawing again has no use for it, but the next epoch has.
    return {**own, "tailcut": state} if own else state


def _load(loader: Any, state: State) -> None:
    sampler, loop = sampler_of(loader), callers.variable("self", _FIT_LOOP, "setup_data")
    if loop is not None:
        if not state:
            return
        at, saved = _progress(loop), find_nested(state)
        if at.is_over or at.batches == 0:
            if saved is not None:
                sampler._carry_over(saved, at.epoch if at.batches == 0 else saved["epoch"] + 1)
            return
        sampler._epoch_was_set = False
    if hasattr(type(loader), "load_state_dict"):
        type(loader).load_state_dict(loader, state)
    else:
        sampler.load_state_dict(state)


def _forbid_syncing_steps(trainer: Any, loader: Any) -> None:
    """The rank with one batch more would wait for the others, or abort in a collective."""
    guard = _guard(trainer)
    if guard is None:
        package = next(it for it in type(trainer).__mro__ if callers.TRAINER.match(it.__module__))
        base = sys.modules[package.__module__.removesuffix(".trainer.trainer")].Callback
        hooks = dict.fromkeys(("on_validation_batch_end", "on_test_batch_end"), _check_step)
        guard = type("UnevenBatches", (base,), {**hooks, "loaders": weakref.WeakSet()})()
        trainer.callbacks.append(guard)
        trainer.strategy.all_gather = callers.Method(_all_gather, trainer.strategy)
    guard.loaders.add(loader)


def _all_gather(strategy: Any, *arguments: Any, **options: Any) -> Any:
    for step in callers.frames(_EVALUATION_LOOP, "_evaluation_step"):
        loop, number = step.f_locals["self"], step.f_locals["dataloader_idx"]
        guard = _guard(loop.trainer)
        if guard is not None and loop._combined_loader.flattened[number] in guard.loaders:
            raise RuntimeError(
                "all_gather is called in a step, but with eval=True some ranks have one batch more "
                "than others, and would wait for them in vain; gather once at the epoch's end, or "
                "leave out eval=True to pad the ranks to one length"
            )
    return type(strategy).all_gather(strategy, *arguments, **options)


def _guard(trainer: Any) -> Any:
    return next((it for it in trainer.callbacks if callers.is_a("UnevenBatches", it)), None)


def _check_step(
    guard: Any, trainer: Any, _module: Any, _out: Any, _batch: Any, step: int, loader: int = 0
) -> None:
    if trainer._active_loop._combined_loader.flattened[loader] not in guard.loaders:
        return
    for result in trainer._results.values():
        meta = result.meta
        if meta.on_step and meta.sync.should and (meta.dataloader_idx or 0) == loader:
            raise RuntimeError(
                f"{meta.name} is logged with on_step=True and sync_dist=True, but with eval=True "
                "some ranks have one batch more than others, and would wait for them in vain; log "
                "it with on_step=False, or leave out eval=True to pad the ranks to one length"
            )
