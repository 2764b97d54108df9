"""How the ranks of a process group agree, on checkpoints and samplers, through its key-value store.

Nothing here is a collective. No rank ever waits for another, so any thread may call, and a rank may
call alone. PyTorch is never imported: whoever has a group has imported it.
"""

import hashlib
import os
import sys
import time
import uuid
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tailcut._messages import logger

# How many calls of `latest` a rank may be behind another, and still get the same answer.
_ANSWERS_KEPT = 1024


@dataclass
class _StoreCounts:
    """How far this rank has come with one store of checkpoints."""

    joint_saves: int = 0
    joint_waits: int = 0
    waits: int = 0
    saved_alone: bool = False
    """Since the last wait."""
    round: str = ""
    asked: int = 0
    """Calls of `latest` in this round."""


class Ranks:
    """This process's view of the default group."""

    def __init__(self, distributed: Any) -> None:
        self.group = weakref.ref(distributed.group.WORLD)
        self.rank: int = distributed.get_rank()
        self.world_size: int = distributed.get_world_size()
        self._distributed = distributed
        self._counts: defaultdict[str, _StoreCounts] = defaultdict(_StoreCounts)
        self._saves: Counter[tuple[str, str]] = Counter()
        self._failed: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._answers: deque[str] = deque()
        self._gone = False
        # torchrun keeps the store when it restarts the ranks, so each start has a name. A rank that
        # has been in the current start before knows that it is over.
        self._start = self._replace_start("")
        if self._arrive() > 1:
            self._start = self._replace_start(self._start)
            self._arrive()

    def start(self) -> str:
        """Names this start of the job, on every rank alike."""
        # A rank that the last start never reached has taken it for this one.
        start = self._call("get", "start")
        if start and start.decode() != self._start:
            self._start = start.decode()
            self._arrive()
        return self._start

    def timeout(self) -> float:
        return float(self._shared().timeout.total_seconds())

    def attempt(self, store: str, name: str) -> str:
        """The same on every rank for its first save of a name, its second, and so on."""
        counts = self._counts[store]
        counts.joint_saves, counts.joint_waits = counts.joint_saves + 1, 0
        self._saves[store, name] += 1
        return f"{self.start()}-{self._saves[store, name]}"

    def is_in_step(self, store: str, name: str, attempt: str) -> bool:
        """Whether the ranks have seen the same saves of this name fail.

        If not, what is a second try on one rank may be the next step's save on another.
        """
        if self._saves[store, name] == 1:
            return True
        failed = " ".join(sorted(self._failed[store, name]))
        ours = hashlib.sha256(failed.encode()).hexdigest()[:16].encode()
        first = self._call("compare_set", f"failed/{attempt}/{name}/{store}", b"", ours)
        return first in (ours, None)

    def give_up(self, store: str, name: str, attempt: str) -> None:
        """Tells the other ranks not to wait for this attempt."""
        self._failed[store, name].add(attempt)
        self._call("compare_set", f"gave-up/{attempt}/{name}", "", str(self.rank))

    def who_gave_up(self, store: str, name: str, attempt: str) -> int | None:
        """The caller raises if there is one, so this rank has then seen the save fail."""
        if found := self._get(f"gave-up/{attempt}/{name}"):
            self._failed[store, name].add(attempt)
        return int(found) if found else None

    def saved_alone(self, store: str) -> None:
        self._counts[store].saved_alone = True
        self._call("add", f"round/{store}", 1)

    def waited(self, store: str) -> None:
        """Begins a new round, but just one if every rank waits and none had saved alone."""
        counts = self._counts[store]
        counts.waits, counts.joint_waits = counts.waits + 1, counts.joint_waits + 1
        if counts.saved_alone:
            self._call("add", f"round/{store}", 1)
        counts.saved_alone = False
        key = f"{self.start()}/waits/{store}"
        self._call("add", key, 0)
        self._call("compare_set", key, str(counts.waits - 1), str(counts.waits))

    def latest(self, store: str, joint: bool, find_latest: Callable[[], str | None]) -> str | None:
        """Each rank's nth call of a round gets what the first of them saw.

        Where all ranks save, each counts the rounds itself. Otherwise a rank cannot know what
        another has saved, so the count is shared.
        """
        start, counts = self.start(), self._counts[store]
        if joint:
            current = f"joint-{counts.joint_saves}-{counts.joint_waits}"
        else:
            saves = self._call("add", f"round/{store}", 0)
            waits = self._call("add", f"{start}/waits/{store}", 0)
            current = f"{saves}-{waits}-{counts.joint_saves}"
        asked = counts.asked + 1 if current == counts.round else 1
        key = f"{start}/latest/{current}/{asked}/{store}"
        answer = self._get(key)
        if not answer:
            # With a sign in front, since the store takes an empty value for an absent one.
            ours = f"={find_latest() or ''}".encode()
            answer = self._call("compare_set", key, b"", ours) or ours
            self._answers.append(key)
            if len(self._answers) > _ANSWERS_KEPT:
                with suppress(RuntimeError):
                    self._shared().delete_key(self._answers.popleft())
        counts.round, counts.asked = current, asked
        return bytes(answer)[1:].decode() or None

    def post(self, key: str, text: str) -> None:
        """For the ranks of this start to `read`."""
        self._call("set", f"{self.start()}/{key}", text)

    def read(self, key: str) -> str | None:
        found = self._get(f"{self.start()}/{key}")
        return bytes(found).decode() if found else None

    def remove(self, key: str) -> None:
        self._call("delete_key", f"{self._start}/{key}")

    def _shared(self) -> Any:
        """Not kept: it would outlive its group, and the next one would find the old keys in it."""
        store = self._distributed.distributed_c10d._get_default_store()
        return self._distributed.PrefixStore(f"tailcut-1/{self.world_size}", store)

    def _get(self, key: str) -> Any:
        """The store's own `get` would wait for a key that is absent."""
        return self._call("check", [key]) and self._call("get", key)

    def _replace_start(self, old: str) -> str:
        new = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}"
        return bytes(self._call("compare_set", "start", old, new) or new.encode()).decode()

    def _arrive(self) -> Any:
        return self._call("add", f"{self._start}/rank/{self.rank}", 1) or 1

    def _call(self, method: str, *arguments: Any) -> Any:
        """None once the store has gone, as it does with a rank 0 that finishes first."""
        if not self._gone:
            try:
                return getattr(self._shared(), method)(*arguments)
            except (RuntimeError, ValueError) as error:
                self._gone = True
                cause = str(error).partition("\n")[0]
                logger.warning("the process group is gone, so this rank goes on alone: %s", cause)
        return None


_ranks: Ranks | None = None
_inherited: list[Any] = []
"""A parent's groups. Using or dropping one would disturb the parent's connection."""


def _distributed() -> Any:
    module: Any = sys.modules.get("torch.distributed")
    return module if getattr(module, "is_initialized", bool)() else None


def _after_fork() -> None:
    global _ranks
    if distributed := _distributed():
        _inherited.append(distributed.group.WORLD)
    _ranks = None


os.register_at_fork(after_in_child=_after_fork)


def is_inherited() -> bool:
    """Whether this process is the forked child of a rank, and no rank itself."""
    distributed = _distributed()
    return bool(distributed) and any(distributed.group.WORLD is it for it in _inherited)


def ranks() -> Ranks | None:
    """None without a group of this process's own."""
    global _ranks
    distributed = _distributed()
    if not distributed or is_inherited():
        _ranks = None
    elif _ranks is None or _ranks.group() is not distributed.group.WORLD:
        _ranks = Ranks(distributed)
    return _ranks
