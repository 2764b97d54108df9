"""Lightning's `Trainer` and Fabric, which a script need not tell about the sampler.

The `Trainer` saves a loader's state only if it has one, and begins a resumed pass before it sets
the epoch. So the sampler gives its loader a state, and reads the trainer's progress for itself.
"""

import re
import sys
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tailcut.torch import _callers as callers
from tailcut.torch._consumer import sampler_of
from tailcut.torch._state import State, replaced

if TYPE_CHECKING:
    from tailcut.torch._sampler import Sampler

_LOOPS = r"(lightning\.pytorch|pytorch_lightning)\.loops\."
_FIT_LOOP = re.compile(_LOOPS + "fit_loop")
_EVALUATION_LOOP = re.compile(_LOOPS + "evaluation_loop")

_begun: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
"""For each of the trainer's fetchers, the samplers that have begun a pass under it."""


@dataclass(frozen=True)
class Position:
    """Where the trainer will take the next batch to be."""

    epoch: int
    batches: int
    is_over: bool
    """No batch of the epoch is left."""
    has_one_loader: bool


def adopt(sampler: "Sampler") -> None:
    """Called while the trainer sets its loaders up, before it loads their states."""
    for loader in _loaders(callers.variable("self", _FIT_LOOP, "setup_data"), sampler):
        keep_state(loader)
    loop = callers.variable("self", _EVALUATION_LOOP, "setup_data")
    for loader in _loaders(loop, sampler):
        trainer = loop.trainer
        limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
        if sampler._share.has_uneven_batches(loader, limit if isinstance(limit, int) else None):
            _forbid_syncing_steps(trainer, loader)


def keep_state(loader: Any) -> None:
    """Gives a stock loader the sampler's state, and a stateful one those of the other ranks."""
    if "state_dict" not in vars(loader):
        loader.state_dict = callers.Method(_save, loader)
        loader.load_state_dict = callers.Method(_load, loader)


def position(sampler: "Sampler") -> Position | None:
    """For the first pass after a training loader was set up. The trainer has later ones right."""
    loop = callers.variable("self", _FIT_LOOP)
    if not _loaders(loop, sampler) or loop._data_fetcher is None:
        return None
    begun = _begun.setdefault(loop._data_fetcher, set())
    if id(sampler) in begun:
        return None
    begun.add(id(sampler))
    return _position(loop)


def _position(loop: Any) -> Position:
    epoch, progress = loop.epoch_progress.current.processed, loop.epoch_loop.batch_progress
    batches, single = progress.current, len(loop._combined_loader.flattened) == 1
    is_over = progress.is_last_batch and batches.processed == batches.ready
    if callers.is_calling(_FIT_LOOP, "setup_data"):
        # It has yet to bring its counts up to date.
        if not loop.restarting:
            return Position(epoch, 0, False, single)
        if is_over and batches.completed < batches.processed:
            epochs = loop.epoch_progress.total
            return Position(epoch + (epochs.processed < epochs.started), 0, False, single)
    return Position(epoch, batches.processed, is_over and batches.processed > 0, single)


def _loaders(loop: Any, sampler: "Sampler") -> list[Any]:
    combined = getattr(loop, "_combined_loader", None)
    return [it for it in getattr(combined, "flattened", ()) if sampler_of(it) is sampler]


def _save(loader: Any) -> State:
    sampler = sampler_of(loader)
    if hasattr(type(loader), "state_dict"):
        return dict(replaced(type(loader).state_dict(loader), sampler._gathered))
    trainer, unused = callers.variable("self", callers.TRAINER, "save_checkpoint"), 0
    if trainer is not None:
        batches = trainer.fit_loop.epoch_loop.batch_progress.current
        fetched_ahead = getattr(trainer.fit_loop._data_fetcher, "batches", ())
        unused = batches.ready - batches.processed + len(fetched_ahead)
    state = sampler._state_if_known(unused)
    return {} if state is None else sampler._gathered(state)


def _load(loader: Any, state: State) -> None:
    sampler, loop = sampler_of(loader), callers.variable("self", _FIT_LOOP, "setup_data")
    if loop is not None:
        at = _position(loop)
        # Between epochs the state has nothing to add, and the job or the data may have changed.
        if at.is_over or at.batches == 0 or not state:
            return
        sampler._epoch_was_set = False
    if hasattr(type(loader), "load_state_dict"):
        type(loader).load_state_dict(loader, state)
    else:
        sampler.load_state_dict(state)


def _forbid_syncing_steps(trainer: Any, loader: Any) -> None:
    """The rank with one batch more would wait for the others, or abort in a collective."""
    guard = next((it for it in trainer.callbacks if callers.is_a("UnevenBatches", it)), None)
    if guard is None:
        package = next(it for it in type(trainer).__mro__ if callers.TRAINER.match(it.__module__))
        base = sys.modules[package.__module__.removesuffix(".trainer.trainer")].Callback
        hooks = dict.fromkeys(("on_validation_batch_end", "on_test_batch_end"), _check_step)
        guard = type("UnevenBatches", (base,), {**hooks, "loaders": weakref.WeakSet()})()
        trainer.callbacks.append(guard)
    guard.loaders.add(loader)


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
