"""A sampler's position: the state that it hands out, and where it goes on from a saved one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DistributedSampler

from tailcut import _native
from tailcut._handles import this_process
from tailcut._options import LoaderOptions
from tailcut._served import Served, process_group, start
from tailcut.torch import _callers as callers
from tailcut.torch import _state as states
from tailcut.torch._consumer import Pass, PassCounter, restored_loop, restores_finished_loop
from tailcut.torch._order import load_generator, save_generator
from tailcut.torch._share import Share
from tailcut.torch._state import State


@dataclass
class Running:
    """A sampler's native loader in one process, and the last pass over it."""

    process: object
    settings: LoaderOptions
    loader: _native.Loader
    last: Pass | None = None

    def stop(self) -> None:
        if self.last is not None:
            if self.last.consumer is not None:
                self.last.consumer.steps.end()
            self.last.indices.stop()


class ResumableSampler(DistributedSampler[int]):
    """The part of `Sampler` that the code for trainers moves. Pickles name its attributes."""

    def __init__(self, data: Served, share: Share, order: Iterable[int] | None) -> None:
        # DistributedSampler's own would insist on a process group, which Lightning starts later.
        self.epoch = 0
        self._data, self._share, self._order = data, share, order
        self._loaded: list[State] = []
        """States that were loaded, until a pass has begun from them."""
        self._recorded: State | None = None
        """What Accelerate's load_state found, even if nothing, for a skip that may follow."""
        self._randomness: str | None = None
        self._epoch_was_set = False
        """By the script, since the last pass began."""
        self._pass_awaited = False
        self._ended_epoch: int | None = None
        """One whose next pass is to be empty."""
        self._counter: PassCounter | None = None
        self._epoch_was_counted = False
        self._gatherer = states.Gatherer()
        self._running: Running | None = None

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        loaded = self._of_ranks(state)
        _refuse_unknown_position(loaded)
        running, epoch = self._start(self._share.settings(), loaded), loaded[0]["epoch"]
        if callers.is_calling(callers.TORCHDATA):
            epoch = self._epoch_after_late_load(loaded)
        elif self._epoch_was_set and states.is_between_epochs(*loaded):
            epoch = max(epoch, self.epoch)
        self._go_to(epoch)
        self._resume_from(loaded, running)

    def __getstate__(self) -> dict[str, Any]:
        # The copy keeps the count replaced, and begins its next pass from the top.
        loaded = [{**self._state(None), "fresh": True}] if self._last_pass() else self._loaded
        return {**vars(self), "_running": None, "_counter": None, "_loaded": loaded}

    def _go_to(self, epoch: int) -> None:
        last, self.epoch = self._last_pass(), epoch
        if last is not None and last.consumer is not None and last.epoch != epoch:
            last.consumer.begin_again()
        if hasattr(self._order, "set_epoch"):
            self._order.set_epoch(epoch)  # type: ignore[union-attr]

    def _is_resuming(self) -> bool:
        return any(s["epoch"] == self.epoch and not s["fresh"] for s in self._loaded)

    def _own_running(self) -> Running | None:
        """None in a forked child."""
        return self._running if self._running and self._running.process is this_process() else None

    def _last_pass(self) -> Pass | None:
        return running.last if (running := self._own_running()) else None

    def _current_pass(self) -> Pass | None:
        """None once the next one has been asked for."""
        last = self._last_pass()
        return last if last and last.epoch == self.epoch and not self._pass_awaited else None

    def _state(self, consumed: int | None) -> State:
        running = self._run()
        ours = {"rank": running.settings.rank, "generator": save_generator(self._order)}
        if self._loaded:
            first = self._loaded[0]
            moved_on = {"fresh": True, "finished": False} if self.epoch != first["epoch"] else {}
            ours.update(epoch=self.epoch, randomness=self._randomness)
            return {**first, **ours, **moved_on, "loader": running.loader.state()}
        this = self._current_pass()
        if this is None and (origin := self._unfinished_resume()) is not None:
            return dict(origin)
        loader, finished = this.state(consumed) if this else (running.loader.state(), False)
        return {
            "version": states.VERSION,
            "epoch": self.epoch,
            "fresh": this is None,
            "finished": finished,
            "randomness": self._randomness if this else None,
            "loader": loader,
            **ours,
        }

    def _trained_state(self, unused: int) -> State:
        """Leaves out what the loader has drawn ahead, and the last `unused` batches."""
        this = self._current_pass()
        if this is None or this.consumer is None or self._loaded:
            return self._state(None)
        state = self._state(this.consumed(unused))
        if state["finished"] and self._epoch_was_counted and not this.consumer.is_looping():
            # Nobody will set the next epoch.
            state.update(epoch=self.epoch + 1, fresh=True, finished=False, randomness=None)
        return state

    def _state_for_trainer(self, unused: int = 0) -> State:
        """For a save that must not fail over a state that the script never asked for."""
        try:
            return self._keyed(self._trained_state(unused))
        except ValueError:
            return self._keyed(states.without_position(self._state(None)))

    def _of_ranks(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[State]:
        return states.of_ranks(state, states.rank_key(*self._process()))

    def _keyed(self, state: State) -> State:
        return states.keyed(state, *self._process())

    def _gathered(self, state: State) -> State:
        return self._gatherer.gathered(state, self._share.name)

    def _process(self) -> tuple[int, int]:
        """Ranks that hold parts of one model have one shard, but are several processes."""
        settings = self._running.settings if self._running else self._share.settings()
        return process_group() or (settings.rank, settings.world_size)

    def _carry_over(self, state: State, epoch: int) -> None:
        """For a pass from the top of `epoch`: the count replaced, and the order's generator."""
        loaded = self._of_ranks(state)
        for saved in loaded:
            if saved["epoch"] == epoch and saved["randomness"] and saved["generator"]:
                saved["generator"] = saved["randomness"]
            saved.update(epoch=epoch, fresh=True, finished=False, randomness=None)
        self._go_to(epoch)
        self._load_order(loaded)
        # Between epochs the job or the data may have changed, and the count then begins anew.
        with suppress(ValueError):
            self._resume_from(loaded)

    def _can_resume_at(self, state: State, epoch: int, served: int) -> bool:
        """Whether `state` has every rank's place in that epoch, after so many samples each."""
        loaded = self._of_ranks(state)
        there = all(states.is_at(it, epoch, served) for it in loaded)
        if not (there and len(loaded) == states.world_size(state) == self.num_replicas):
            return False
        try:
            self._start(self._share.settings(), loaded)
        except ValueError:
            return False
        return True

    def _unfinished_resume(self) -> State | None:
        """Where the last pass began, if it resumed this epoch and was left. The next does too."""
        last = self._last_pass()
        if last is None or last.origin is None or last.epoch != self.epoch:
            return None
        return last.origin if last.was_abandoned() else None

    def _repeat_unfinished_resume(self) -> None:
        """So that a look at a batch does not use a resume up."""
        last = self._last_pass()
        if last is not None and self._recorded is None and last.was_a_peek():
            self._recorded = last.recorded
        if (origin := self._unfinished_resume()) is not None:
            self._resume_from([origin])

    def _refuse_going_back(self, saved: int) -> None:
        if self.epoch < saved:
            raise ValueError(
                f"epoch {self.epoch} was set, but the state that was loaded is of epoch {saved}, "
                f"so epochs would be trained on twice; start the loop at epoch {saved}"
            )

    def _epoch_after_late_load(self, loaded: list[State]) -> int:
        """A `StatefulDataLoader` loads its state when the loop begins, so after `set_epoch`."""
        saved: int = loaded[0]["epoch"]
        ended = restores_finished_loop() and not loaded[0]["fresh"]
        if self._epoch_was_set:
            self._refuse_going_back(saved)
            self._ended_epoch = saved if ended else None
            return self.epoch if ended or states.is_between_epochs(*loaded) else saved
        if ended:
            loaded[:] = [{**state, "fresh": True} for state in loaded]
        return saved + (ended and self._epoch_was_counted)

    def _resume_from(self, loaded: list[State], running: Running | None = None) -> None:
        running = running or self._start(self._share.settings(), loaded)
        if self._running is not None:
            self._running.stop()
        self._running, self._loaded = running, loaded
        self._load_order(loaded)
        self._gatherer.forget()

    def _load_order(self, loaded: list[State]) -> None:
        shared = loaded[0] if self._share.options.shard_order else {}
        own = next((state for state in loaded if state["rank"] == self.rank), shared)
        self._randomness = own.get("randomness")
        load_generator(self._order, own.get("generator"))

    def _run(self, renew: bool = False) -> Running:
        """A process group or a trainer may yet come up, and change the settings.

        Once an epoch has begun, only a caller that is about to begin another may `renew` them.
        """
        running = self._own_running()
        if running and running.last is not None and not renew:
            return running
        settings = self._share.settings()
        if running and running.last is not None and not process_group():
            # A group that has gone leaves the rank as it was.
            settings = replace(
                running.settings, on_late=settings.on_late, opens_files=settings.opens_files
            )
        if running and running.settings == settings:
            return running
        if running:
            running.stop()
        self._running = self._start(settings, self._loaded)
        return self._running

    def _start(self, settings: LoaderOptions, loaded: Sequence[State]) -> Running:
        loader = start(self._data, settings, [s["loader"] for s in loaded])
        return Running(this_process(), settings, loader)


def _refuse_unknown_position(loaded: list[State]) -> None:
    if restores_finished_loop() or all(map(states.has_position, loaded)):
        return
    if not loaded[0]["fresh"] or restored_loop().get("_steps_since_snapshot"):
        raise ValueError(
            f"the state is from the middle of epoch {loaded[0]['epoch']}, and under in_order=False "
            "or a batch sampler of your own it does not say which samples were trained on; resume "
            "from one that was saved after an epoch's loop"
        )
