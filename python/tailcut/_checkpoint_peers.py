"""Waits for the other ranks' parts of the checkpoints that this rank has saved."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from tailcut import _native
from tailcut._checkpoint_ranks import ranks

# Without a process group to take it from. It is gloo's default.
_TIMEOUT = 1800.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
# What one listing of the store is given, however little of the timeout is left.
_SHORTEST_LISTING = 1.0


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


def wait_for_peers(
    native: _native.Checkpoints, saves: Saves, awaited: Saves, until: float | None
) -> None:
    """Waits for those of `saves` that are still `awaited`, whose own parts are in the store.

    Without a time on the monotonic clock, the others get the process group's timeout.
    """

    def remaining() -> list[str]:
        return [name for name, attempts in saves.items() if awaited.get(name) == attempts]

    def forget(name: str) -> None:
        if awaited.get(name) == saves[name]:
            del awaited[name]

    group = ranks() if saves else None
    timeout = (group and group.timeout()) or _TIMEOUT
    end, pause = time.monotonic() + timeout if until is None else until, _FIRST_PAUSE
    while left := remaining():
        asked = [(name, saves[name][1]) for name in left]
        found = native.outcomes(asked, max(end - time.monotonic(), _SHORTEST_LISTING))
        for name, outcome in zip(left, found or ["waiting"] * len(left), strict=True):
            if outcome == "over":
                forget(name)
                continue
            rank = group.who_gave_up(native.store(), name, saves[name][0]) if group else None
            if rank is not None or outcome == "lost":
                forget(name)
                cause = (
                    "its parts were deleted or saved twice"
                    if rank is None
                    else f"rank {rank} gave up its part"
                )
                raise _native.Error(
                    f"checkpoint {name} is not committed: {cause}; save it again on every rank"
                )
        if not (left := remaining()):
            return
        if time.monotonic() >= end:
            names = ", ".join(left[-3:])
            for name in left if until is None else ():
                forget(name)
            raise TimeoutError(
                f"this rank's part of {names} is in {native.store()}, but another rank's is "
                'not; wait again, or run "tailcut checkpoint flush" on the node of a dead rank'
            )
        time.sleep(max(0, min(pause, end - time.monotonic())))
        pause = min(pause * 1.5, _LONGEST_PAUSE)
