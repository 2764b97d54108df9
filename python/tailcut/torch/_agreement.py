"""Ranks that divide one dataset find out whether they mean the same one.

Each posts what its samplers serve to the process group's key-value store, and reads the posts of
the rank before it and the rank after it. A rank with no sampler posts nothing, and holds up its
neighbours for a moment at most.
"""

import hashlib
import json
import logging
import time
import weakref
from collections import Counter, deque
from dataclasses import asdict, dataclass
from typing import Any

from tailcut import _native
from tailcut._checkpoint_ranks import Ranks, ranks

logger = logging.getLogger("tailcut")

# How long a sampler's first pass waits for its neighbours, and how often it looks after that.
_PATIENCE, _INTERVAL = 5.0, 1.0
_REMEMBERED = 64


@dataclass(frozen=True)
class Terms:
    """What the ranks that divide a dataset must have alike."""

    role: str
    """Samplers of different roles, such as training and evaluation, are never compared."""
    samples: int
    fingerprint: str
    digest: str
    seed: int
    options: str

    def match(self, other: "Terms") -> bool:
        alike = {**asdict(self), "digest": ""} == {**asdict(other), "digest": ""}
        return alike and not _native.Dataset.digests_differ(self.digest, other.digest)

    def name(self) -> str:
        return _digest(f"{self.role} {self.fingerprint} {self.seed} {self.options}".encode())


class _Post:
    """What this process tells the others of a group."""

    def __init__(self) -> None:
        self.begun: deque[Terms] = deque(maxlen=_REMEMBERED)
        self.orders: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED)
        """A name for each pass in a given order, and the order's digest."""
        self.passes: Counter[str] = Counter()

    def known(self) -> list[Terms]:
        return list({*self.begun, *list(_made)[:_REMEMBERED]})


_made: weakref.WeakSet[Terms] = weakref.WeakSet()
_posts: weakref.WeakKeyDictionary[Ranks, _Post] = weakref.WeakKeyDictionary()


def made(terms: Terms) -> None:
    """The ranks may make their samplers in any order, so those that have not begun count too."""
    _made.add(terms)


class Check:
    """One pass's comparison, which goes on during the pass until both neighbours have answered.

    Without `terms`, `order` is this rank's own, and should differ from those of other shares.
    """

    def __init__(self, terms: Terms | None, share: int, epoch: int, order: bytes | None) -> None:
        self._group, self._terms, self._share, self._next = ranks(), terms, share, 0.0
        self._order: tuple[str, str] | None = None
        self.pending: set[int] = set()
        self._has_warned = False
        if self._group is None:
            return
        rank, size = self._group.rank, self._group.world_size
        self.pending = {(rank - 1) % size, (rank + 1) % size} - {rank}
        self._post = post = _posts.setdefault(self._group, _Post())
        if terms is not None:
            if terms in post.begun:
                post.begun.remove(terms)
            post.begun.append(terms)
        if order is not None:
            name = "own" if terms is None else f"{terms.name()}-{epoch}"
            if len(post.passes) > _REMEMBERED:
                del post.passes[next(iter(post.passes))]
            post.passes[name] += 1
            self._order = f"{name}-{post.passes[name]}", _digest(order)
            post.orders.append(self._order)

    def wait(self) -> None:
        """A difference must last, since a post may be left from before a restart."""
        end, difference = time.monotonic() + _PATIENCE, None
        while self.pending and time.monotonic() < end:
            difference = self._look() or difference
            time.sleep(0.02 if self.pending else 0)
        if self.pending and difference:
            raise ValueError(difference)

    def poll(self, now: bool = False) -> None:
        if self.pending and (now or time.monotonic() >= self._next):
            self._next = time.monotonic() + _INTERVAL
            if difference := self._look():
                raise ValueError(difference)

    def _look(self) -> str | None:
        group, post = self._group, self._post
        if group is None or group is not ranks():
            self.pending.clear()
            return None
        ours = {
            "share": self._share,
            "known": [asdict(terms) for terms in post.known()],
            "begun": asdict(post.begun[-1]) if post.begun else None,
            "orders": dict(post.orders),
        }
        group.post(f"samplers/{group.rank}", json.dumps(ours))
        for peer in sorted(self.pending):
            text = group.read(f"samplers/{peer}")
            if text and (difference := self._compare(peer, json.loads(text))):
                return f"rank {group.rank} and rank {peer} {difference}"
        return None

    def _compare(self, peer: int, theirs: dict[str, Any]) -> str | None:
        terms, order = self._terms, self._order
        if terms is not None and not any(terms.match(Terms(**it)) for it in theirs["known"]):
            other = Terms(**theirs["begun"]) if theirs["begun"] else None
            if other and other.role == terms.role and not any(map(other.match, self._post.known())):
                return _difference(terms, other)
            return None
        if order is not None:
            name, digest = order
            if name not in theirs["orders"]:
                return None
            if terms is None:
                same = digest == theirs["orders"][name] and theirs["share"] != self._share
                if same and not self._has_warned:
                    self._has_warned = True
                    warn_of_one_order()
            elif digest != theirs["orders"][name]:
                return (
                    "drew different orders, but shard_order=True deals out one; give the order a "
                    "generator with the same seed on every rank"
                )
        self.pending.discard(peer)
        return None


def warn_of_one_order() -> None:
    logger.warning(
        "each rank serves all of its order=, so ranks with one seed train on the same samples; "
        "pass shard_order=True to deal it out, unless they hold parts of one model"
    )


def _difference(ours: Terms, theirs: Terms) -> str:
    own_data = "or pass num_replicas=1 if each has data of its own"
    if ours.samples != theirs.samples:
        return (
            f"have {ours.samples:,} and {theirs.samples:,} samples, so their shares would overlap; "
            f'open one manifest from "tailcut index" on every rank, {own_data}'
        )
    if ours.seed != theirs.seed:
        return (
            f"have seeds {ours.seed} and {theirs.seed}, so their shares would overlap; give the "
            "sampler the same seed on every rank"
        )
    if ours.options != theirs.options:
        return f"have samplers with {ours.options} and with {theirs.options}; give them the same"
    return (
        f"each have {ours.samples:,} samples, but not the same ones; open one dataset on every "
        f"rank and give any random_split a generator with one seed, {own_data}"
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
