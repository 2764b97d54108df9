"""Ranks that divide one dataset find out whether they mean the same one.

Each posts what its samplers serve to the process group's key-value store, and reads the posts of
the rank before it and the rank after it. A rank with no sampler posts nothing, and holds up its
neighbours for a moment at most.
"""

import hashlib
import json
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from tailcut import _native
from tailcut._checkpoint_ranks import Ranks, ranks
from tailcut._messages import logger

# How long a sampler's first pass waits for its neighbours, and how often it looks after that.
_TIMEOUT, _INTERVAL = 5.0, 1.0
_REMEMBERED = 64


@dataclass(frozen=True)
class Terms:
    """What the ranks that divide a dataset must have alike."""

    role: str
    """Samplers of different roles, such as training and evaluation, are never compared."""
    reorders: bool
    samples: int
    fingerprint: str
    digest: str
    """Tells apart datasets with one fingerprint."""
    seed: int
    options: str

    def match(self, other: "Terms") -> bool:
        alike = {**asdict(self), "digest": ""} == {**asdict(other), "digest": ""}
        return alike and not _native.Dataset.digests_differ(self.digest, other.digest)

    def has_same_purpose(self, other: "Terms") -> bool:
        """Whether both seem meant for one purpose. Other data with no shuffle is for validation."""
        alike = self.reorders == other.reorders or self.fingerprint == other.fingerprint
        return alike and self.role == other.role

    def name(self) -> str:
        return _digest(f"{self.role} {self.fingerprint} {self.seed} {self.options}".encode())


class _Published:
    """What this process tells the others of a group."""

    def __init__(self) -> None:
        self.begun: deque[Terms] = deque(maxlen=_REMEMBERED)
        self.orders: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED)
        """A name for each pass in a given order, and the order's digest."""
        self.passes: Counter[str] = Counter()
        self.shares: dict[str, int] = {}
        """For each role and number of shares, the one that the last such sampler serves."""

    def known(self) -> list[Terms]:
        return list({*self.begun, *list(local_terms)[:_REMEMBERED]})


local_terms: weakref.WeakSet[Terms] = weakref.WeakSet()
"""The ranks may make their samplers in any order, so those that have not begun count too."""
_published: weakref.WeakKeyDictionary[Ranks, _Published] = weakref.WeakKeyDictionary()


class Check(ABC):
    """One pass's comparison, which goes on during the pass until no rank's answer is `pending`."""

    def __init__(self, role: str, shard: tuple[int, int], name: str, order: bytes | None) -> None:
        self._group, self._shard, self._next = ranks(), shard, 0.0
        self._kind = f"{role} {shard[1]}"
        self._order: tuple[str, str] | None = None
        self.pending: set[int] = set()
        self._post = _Published()
        if self._group is None:
            return
        rank, size = self._group.rank, self._group.world_size
        self.pending = {(rank - 1) % size, (rank + 1) % size} - {rank}
        self._post = post = _published.setdefault(self._group, self._post)
        post.shares[self._kind] = shard[0]
        if order is not None:
            if len(post.passes) > _REMEMBERED:
                del post.passes[next(iter(post.passes))]
            post.passes[name] += 1
            self._order = f"{name}-{post.passes[name]}", _digest(order)
            post.orders.append(self._order)

    def wait(self) -> None:
        """A difference must last, since a post may be left from before a restart."""
        end, difference = time.monotonic() + _TIMEOUT, None
        while self.pending and time.monotonic() < end:
            difference = self._exchange(is_last=False) or difference
            time.sleep(0.02 if self.pending else 0)
        if self.pending and difference:
            raise ValueError(difference)

    def poll(self, now: bool = False) -> None:
        """`now` is for the end of the pass."""
        if self.pending and (now or time.monotonic() >= self._next):
            self._next = time.monotonic() + _INTERVAL
            if difference := self._exchange(is_last=now):
                raise ValueError(difference)

    def _exchange(self, is_last: bool) -> str | None:
        group, post = self._group, self._post
        if group is None or group is not ranks():
            self.pending.clear()
            return None
        ours = {
            "shares": post.shares,
            "known": [asdict(terms) for terms in post.known()],
            "begun": asdict(post.begun[-1]) if post.begun else None,
            "orders": dict(post.orders),
        }
        group.post(f"samplers/{group.rank}", json.dumps(ours))
        return self._verdict(group, is_last)

    def _verdict(self, group: Ranks, is_last: bool) -> str | None:
        return next(self._differences(group), None)

    def _differences(self, group: Ranks) -> Iterator[str]:
        for peer in sorted(self.pending, key=lambda peer: abs(peer - group.rank)):
            text = group.read(f"samplers/{peer}") if peer in self.pending else None
            if text and (difference := self._compare(peer, json.loads(text))):
                yield f"rank {group.rank} and rank {peer} {difference}"

    @abstractmethod
    def _compare(self, peer: int, theirs: dict[str, Any]) -> str | None:
        """What differs. A peer that agrees is no longer `pending`."""


class SameTerms(Check):
    """For a sampler that divides its data among all ranks."""

    def __init__(
        self, terms: Terms, shard: tuple[int, int], epoch: int, order: bytes | None
    ) -> None:
        super().__init__(terms.role, shard, f"{terms.name()}-{epoch}", order)
        self._terms, begun = terms, self._post.begun
        if terms in begun:
            begun.remove(terms)
        begun.append(terms)

    def _compare(self, peer: int, theirs: dict[str, Any]) -> str | None:
        terms = self._terms
        if not any(terms.match(Terms(**it)) for it in theirs["known"]):
            other = Terms(**theirs["begun"]) if theirs["begun"] else None
            if other is None or any(map(other.match, self._post.known())):
                return None
            return _difference(terms, other) if other.has_same_purpose(terms) else None
        if self._order is not None:
            name, digest = self._order
            if name not in theirs["orders"]:
                return None
            if digest != theirs["orders"][name]:
                return (
                    "drew different orders, but shard_order=True deals out one; give the order a "
                    "generator with the same seed on every rank"
                )
        self.pending.discard(peer)
        return None


class NextShare(SameTerms):
    """For a rank and a number of ranks that the script chose.

    Several sets of ranks may each divide data of their own, and nothing says who is in which. So
    it is enough that any one rank serves the next share on the same terms.
    """

    def __init__(
        self, terms: Terms, shard: tuple[int, int], epoch: int, order: bytes | None
    ) -> None:
        super().__init__(terms, shard, epoch, order)
        self._wanted = (shard[0] + 1) % shard[1]
        self._elsewhere: set[int] = set()
        """The ranks that serve another share."""
        if self._group is not None:
            self.pending = set(range(self._group.world_size)) - {self._group.rank}

    def _verdict(self, group: Ranks, is_last: bool) -> str | None:
        self._elsewhere.clear()
        differences = list(self._differences(group))
        all_answered = len(differences) + len(self._elsewhere) == len(self.pending)
        if not self.pending or not (all_answered or is_last):
            return None
        if differences:
            return differences[0]
        if all_answered and self._shard[1] == group.world_size:
            return (
                f"no rank's sampler has rank={self._wanted} of num_replicas={self._shard[1]}, "
                "so that share would be left out; give each its own rank, or leave both out"
            )
        if all_answered:
            self.pending.clear()
        return None

    def _compare(self, peer: int, theirs: dict[str, Any]) -> str | None:
        if (share := theirs["shares"].get(self._kind)) != self._wanted:
            if share is not None:
                self._elsewhere.add(peer)
            return None
        difference = super()._compare(peer, theirs)
        if peer not in self.pending:
            self.pending.clear()
        return difference


class OwnOrder(Check):
    """For an order that is not dealt out. Shares should differ in it, and `peers` must not."""

    def __init__(
        self, shard: tuple[int, int], name: str, order: bytes, warns: bool, peers: bool
    ) -> None:
        super().__init__("own", shard, name, order)
        self._warns, self._peers = warns, peers

    def _compare(self, peer: int, theirs: dict[str, Any]) -> str | None:
        if self._order is None or self._order[0] not in theirs["orders"]:
            return None
        same_order = self._order[1] == theirs["orders"][self._order[0]]
        same_share = theirs["shares"].get(self._kind) == self._shard[0]
        if self._peers and same_share and not same_order:
            return (
                "hold parts of one model, but have different orders or data; give the order a "
                "generator that is seeded by the data-parallel rank"
            )
        if self._warns and same_order and not same_share:
            self._warns = False
            warn_of_same_order()
        self.pending.discard(peer)
        return None


def warn_of_same_order() -> None:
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
    if ours.options != theirs.options:
        return f"have samplers with {ours.options} and with {theirs.options}; give them the same"
    if ours.seed != theirs.seed:
        return (
            f"have seeds {ours.seed} and {theirs.seed}, so their shares would overlap; give the "
            "sampler the same seed on every rank"
        )
    return (
        f"each have {ours.samples:,} samples, but not the same ones; open one dataset on every "
        f"rank and give any random_split a generator with one seed, {own_data}"
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
