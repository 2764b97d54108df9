"""Waits for the other ranks' parts of the checkpoints that this rank has saved."""

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from tailcut import _native
from tailcut._checkpoint_ranks import ranks

# Without a process group to take it from. It is gloo's default.
_PATIENCE = 1800.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
# What one look at the store is given, however little of the timeout is left.
_SHORTEST_LOOK = 1.0


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint of a store. Of a staged one, only the files on this node count."""

    name: str
    state: Literal["staged", "committed"]
    attempt: str
    """Its files are in ``STORE/NAME/ATTEMPT/``."""
    saved: datetime
    """When its save began, by the store's clock once it is committed."""
    world_size: int
    files: int
    bytes: int
    damaged: bool
    """Its commit record cannot be read, so the three numbers are 0."""


Saves = dict[str, tuple[str, str]]
"""For each name, the attempt as the ranks gave it and as it is in the store."""


@dataclass
class Awaited:
    """The saves with several writers that have not been seen committed."""

    saves: Saves = field(default_factory=dict)

    def wait(self, native: _native.Checkpoints, saves: Saves, until: float | None) -> None:
        """Waits for those of `saves`, whose own parts are in the store.

        Without a time on the monotonic clock, the others get the process group's timeout.
        """
        group = ranks() if saves else None
        patience = (group and group.timeout()) or _PATIENCE
        end, pause = time.monotonic() + patience if until is None else until, _FIRST_PAUSE
        while left := self._left(saves):
            asked = [(name, saves[name][1]) for name in left]
            found = native.outcomes(asked, max(end - time.monotonic(), _SHORTEST_LOOK))
            for name, outcome in zip(left, found or ["waiting"] * len(left), strict=True):
                if outcome == "over":
                    self._forget(name, saves)
                    continue
                rank = group.who_gave_up(native.store(), name, saves[name][0]) if group else None
                if rank is not None or outcome == "lost":
                    self._forget(name, saves)
                    cause = (
                        "its parts were deleted or saved twice"
                        if rank is None
                        else f"rank {rank} gave up its part"
                    )
                    raise _native.Error(
                        f"checkpoint {name} is not committed: {cause}; save it again on every rank"
                    )
            if not (left := self._left(saves)):
                return
            if time.monotonic() >= end:
                names = ", ".join(left[-3:])
                for name in left if until is None else ():
                    self._forget(name, saves)
                raise TimeoutError(
                    f"this rank's part of {names} is in {native.store()}, but another rank's is "
                    'not; wait again, or run "tailcut checkpoint flush" on the node of a dead rank'
                )
            time.sleep(max(0, min(pause, end - time.monotonic())))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _left(self, saves: Saves) -> list[str]:
        return [name for name, attempts in saves.items() if self.saves.get(name) == attempts]

    def _forget(self, name: str, saves: Saves) -> None:
        if self.saves.get(name) == saves[name]:
            del self.saves[name]
