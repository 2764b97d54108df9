"""Where a sampler goes on from a saved state."""

from contextlib import suppress
from typing import TYPE_CHECKING

from tailcut._handles import this_process
from tailcut.torch import _callers as callers
from tailcut.torch import _state as states
from tailcut.torch._consumer import restored_loop, restores_an_ended_loop
from tailcut.torch._order import load_generator
from tailcut.torch._running import Running
from tailcut.torch._state import State

if TYPE_CHECKING:
    from tailcut.torch._sampler import Sampler


def load(sampler: "Sampler", loaded: list[State]) -> None:
    _refuse_an_unknown_place(loaded)
    running, epoch = _start(sampler, loaded), loaded[0]["epoch"]
    if callers.is_calling(callers.TORCHDATA):
        epoch = _epoch_after_late_load(sampler, loaded)
    elif sampler._epoch_was_set and is_between_epochs(loaded):
        epoch = max(epoch, sampler.epoch)
    sampler._go_to(epoch)
    _adopt(sampler, running, loaded)


def carry_over(sampler: "Sampler", state: State, epoch: int) -> None:
    """For a pass from the top of `epoch`: the count replaced, and the order's generator."""
    loaded = sampler._of_ranks(state)
    for saved in loaded:
        if saved["epoch"] == epoch and saved["randomness"] and saved["generator"]:
            saved["generator"] = saved["randomness"]
        saved.update(epoch=epoch, fresh=True, finished=False, randomness=None)
    sampler._go_to(epoch)
    _load_order(sampler, loaded)
    # Between epochs the job or the data may have changed, and the count then begins anew.
    with suppress(ValueError):
        _adopt(sampler, _start(sampler, loaded), loaded)


def goes_on_as_saved(sampler: "Sampler", state: State, epoch: int, served: int) -> bool:
    """Whether `state` has every rank's place in that epoch, after so many samples each."""
    loaded = sampler._of_ranks(state)
    there = all(states.has_a_place(it) and states.place(it) == f"{epoch}-{served}" for it in loaded)
    if not (there and len(loaded) == states.world_size(state) == sampler.num_replicas):
        return False
    try:
        _start(sampler, loaded)
    except ValueError:
        return False
    return True


def restore(sampler: "Sampler", state: State, is_stateful: bool) -> None:
    """For Accelerate's ``load_state``, which moves only a stateful loader within its epoch."""
    sampler._epoch_was_set, sampler._counter, sampler._recorded = False, None, state
    if not state:
        return
    epoch = states.following_epoch(state)
    if is_stateful and state["finished"] is not None:
        sampler.load_state_dict(state)
        sampler._go_to(epoch)
    else:
        carry_over(sampler, state, epoch)


def unfinished(sampler: "Sampler") -> State | None:
    """Where the last pass began, if it resumed this epoch and was left. The next begins there."""
    last = sampler._last_pass()
    if last is None or last.origin is None or last.epoch != sampler.epoch:
        return None
    return last.origin if last.was_left() else None


def take_up_again(sampler: "Sampler") -> None:
    """So that a look at a batch does not use a resume up."""
    last = sampler._last_pass()
    if last is not None and sampler._recorded is None and last.was_a_peek():
        sampler._recorded = last.recorded
    if (origin := unfinished(sampler)) is not None:
        _adopt(sampler, _start(sampler, [origin]), [origin])


def refuse_going_back(sampler: "Sampler", saved: int) -> None:
    if sampler.epoch < saved:
        raise ValueError(
            f"epoch {sampler.epoch} was set, but the state that was loaded is of epoch {saved}, "
            f"so epochs would be trained on twice; start the loop at epoch {saved}"
        )


def is_between_epochs(loaded: list[State]) -> bool:
    return bool(loaded[0]["fresh"]) or all(state["finished"] for state in loaded)


def _refuse_an_unknown_place(loaded: list[State]) -> None:
    if restores_an_ended_loop() or all(map(states.has_a_place, loaded)):
        return
    if not loaded[0]["fresh"] or restored_loop().get("_steps_since_snapshot"):
        raise ValueError(
            f"the state is from the middle of epoch {loaded[0]['epoch']}, and under in_order=False "
            "or a batch sampler of your own it does not say which samples were trained on; resume "
            "from one that was saved after an epoch's loop"
        )


def _epoch_after_late_load(sampler: "Sampler", loaded: list[State]) -> int:
    """A `StatefulDataLoader` loads its state when the loop begins, so after `set_epoch`."""
    saved: int = loaded[0]["epoch"]
    ended = restores_an_ended_loop() and not loaded[0]["fresh"]
    if sampler._epoch_was_set:
        refuse_going_back(sampler, saved)
        sampler._ended_epoch = saved if ended else None
        return sampler.epoch if ended or is_between_epochs(loaded) else saved
    if ended:
        loaded[:] = [{**state, "fresh": True} for state in loaded]
    return saved + (ended and sampler._epoch_was_counted)


def _start(sampler: "Sampler", loaded: list[State]) -> Running:
    settings = sampler._share.settings()
    return Running(this_process(), settings, sampler._start(settings, loaded))


def _adopt(sampler: "Sampler", running: Running, loaded: list[State]) -> None:
    if sampler._running is not None:
        sampler._running.stop()
    sampler._running, sampler._loaded = running, loaded
    _load_order(sampler, loaded)
    sampler._gatherer.forget()


def _load_order(sampler: "Sampler", loaded: list[State]) -> None:
    shared = loaded[0] if sampler._share.options.shard_order else {}
    own = next((state for state in loaded if state["rank"] == sampler.rank), shared)
    sampler._randomness = own.get("randomness")
    load_generator(sampler._order, own.get("generator"))
