"""Waits for the other ranks' parts of the checkpoints that this rank has saved."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal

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
    """When its save began."""
    world_size: int
    files: int
    bytes: int
    damaged: bool
    """Its commit record cannot be read, so the three numbers are 0."""


def checkpoint_of(row: tuple[Any, ...]) -> Checkpoint:
    name, state, attempt, saved, *rest = row
    return Checkpoint(name, state, attempt, datetime.fromtimestamp(saved, timezone.utc), *rest)


@dataclass
class Awaited:
    """The saves with several writers that have not been seen committed."""

    keep: int | None
    _saves: dict[str, tuple[str, datetime]] = field(default_factory=dict)

    def add(self, name: str, attempt: str) -> None:
        self.discard(name)
        self._saves[name] = (attempt, datetime.now(timezone.utc))

    def discard(self, name: str) -> None:
        self._saves.pop(name, None)

    def wait(self, native: _native.Checkpoints, until: float | None) -> None:
        """Without a time on the monotonic clock, the others get the process group's timeout."""
        group = ranks() if self._saves else None
        patience = (group and group.timeout()) or _PATIENCE
        end, pause = time.monotonic() + patience if until is None else until, _FIRST_PAUSE
        while self._saves:
            rows = native.list(max(end - time.monotonic(), _SHORTEST_LOOK))
            self._settle([it for it in map(checkpoint_of, rows or ()) if it.state == "committed"])
            if group is not None:
                self._raise_if_given_up(partial(group.who_gave_up, native.store()))
            if not self._saves:
                return
            if time.monotonic() >= end:
                names = ", ".join(list(self._saves)[-3:])
                if until is None:
                    self._saves.clear()
                raise TimeoutError(
                    f"this rank's part of {names} is in {native.store()}, but another rank's is "
                    'not; wait again, or run "tailcut checkpoint flush" on the node of a dead rank'
                )
            time.sleep(max(0, min(pause, end - time.monotonic())))
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def _settle(self, committed: list[Checkpoint]) -> None:
        """Forgets those that are committed, or that a later commit has replaced or pruned."""
        by_name = {it.name: it for it in committed}
        is_full = self.keep is not None and len(committed) >= self.keep
        oldest_kept = committed[-(self.keep or 0)] if is_full else None
        # Each is in the order of saving, so those before a committed one are older whatever the
        # ranks' clocks say.
        older_than_kept = False
        for name, (attempt, staged) in reversed(list(self._saves.items())):
            found = by_name.get(name)
            is_in = found is not None and found.attempt == attempt
            later = [it for it in (found, oldest_kept) if it is not None and it.saved > staged]
            if is_in or later or older_than_kept:
                self.discard(name)
            older_than_kept |= is_in and found is oldest_kept

    def _raise_if_given_up(self, who: Callable[[str, str], int | None]) -> None:
        for name, (attempt, _) in list(self._saves.items()):
            if (rank := who(name, attempt)) is not None:
                self.discard(name)
                raise _native.Error(
                    f"checkpoint {name} is not committed: rank {rank} gave up its part; "
                    "save it again on every rank"
                )
