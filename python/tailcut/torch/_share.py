"""Which share of the data is this process's, and whether it may reorder it."""

import json
import zlib
from collections.abc import Iterable, Sized
from dataclasses import replace
from typing import Any

import torch.distributed

from tailcut import _native
from tailcut import _options as options
from tailcut._messages import logger
from tailcut._options import LoaderOptions
from tailcut._served import process_group
from tailcut.torch import _agreement as agreement
from tailcut.torch import _callers as callers
from tailcut.torch._consumer import batch_size, sampler_of
from tailcut.torch._order import is_random

Shard = tuple[int, int]
"""A rank, and the number of ranks."""


class Share:
    """A sampler is often made before the process group or the trainer, so these are asked late."""

    def __init__(
        self,
        given: LoaderOptions,
        rank: int | None,
        world_size: int | None,
        samples: int,
        order: Iterable[int] | None,
    ) -> None:
        self.options, self.samples, self._order = given, samples, order
        self._rank, self._world_size = rank, world_size
        self.is_given = (rank, world_size) != (None, None)
        self.reorders = not given.eval and (given.shuffle != "none" or order is not None)
        self.accelerates: Shard | None = None
        """Set by `prepare`."""
        self.resumes_by_count = False
        """The loader may resume with no state of the sampler's, which takes the planned order."""
        self._lightnings: Shard | None = None
        self._terms: agreement.Terms | None = None
        self._has_compared = False
        self._warned: set[str] = set()

    def shard(self) -> Shard:
        """What was given, and the rest from the trainer, the process group or the launcher."""
        rank, world_size = self._rank, self._world_size
        if rank is None or world_size is None:
            found = self._trainers() or _job()
            if found is None and rank is None and world_size not in (None, 1):
                raise ValueError("num_replicas is given but rank is not, and there is no group")
            rank = (found or (0, 1))[0] if rank is None and world_size != 1 else rank or 0
            world_size = (found or (0, 1))[1] if world_size is None else world_size
        return options.count("rank", rank), options.count("num_replicas", world_size)

    def settings(self) -> LoaderOptions:
        (rank, world_size), on_late = self.shard(), self.options.on_late
        if on_late is None:
            by_count = self.resumes_by_count and self.options.max_replace is None
            waits = not self.reorders or by_count or self._may_have_peers(world_size)
            on_late = "wait" if waits else "swap" if self.options.in_batches else "replace"
        elif on_late in ("swap", "replace") and self._has_model_peers():
            on_late = "wait"
        return replace(self.options, rank=rank, world_size=world_size, on_late=on_late)

    def settings_to_check(self) -> LoaderOptions:
        """With no ledger, and no rank but one that was given."""
        rank, world_size = self.shard() if self.is_given else (0, 1)
        checked = replace(
            self.options, ledger=None, opens_files=False, rank=rank, world_size=world_size
        )
        if world_size == 1 and checked.partition == "node" and checked.ranks_per_node != 0:
            return replace(checked, ranks_per_node=1)
        return checked

    def of_order(self, count: int) -> int:
        """This rank's samples of an order of so many."""
        rank, ranks = self.shard() if self.options.shard_order else (0, 1)
        if self.options.drop_last:
            return count // ranks // self.options.batch_size * self.options.batch_size
        return len(range(rank if self.options.eval else 0, count, ranks))

    def has_uneven_batches(self, loader: Any, limit: int | None = None) -> bool:
        """Whether some ranks may have one batch more than others, of the first `limit`."""
        if not self.options.eval:
            return False
        fewer, some_have_more = divmod(self._dealt(), self.shard()[1])
        batcher = getattr(loader, "_index_sampler", None)
        size = None if batcher is None else batch_size(batcher, sampler_of(loader))
        if size is None or not some_have_more:
            return some_have_more > 0
        if limit is not None and limit <= fewer // size:
            return False
        return bool((fewer + getattr(batcher, "drop_last", False)) % size == 0)

    def padded_ranks(self) -> range:
        """Those whose last planned sample is known to be a repeat."""
        settings = self.settings()
        whole = self._dealt() % settings.world_size
        has_stretches = settings.shuffle == "blocks" and not (settings.lanes or settings.samples)
        by_stride = not has_stretches and settings.partition == "none"
        pads = (
            whole and by_stride and not (settings.eval or settings.drop_last or settings.in_batches)
        )
        return range(whole, settings.world_size) if pads else range(0)

    def describe(self, loader: _native.Loader) -> None:
        """Notes what `compare` is to compare."""
        given, order, state = self.options, self._order, json.loads(loader.state())
        shared = (
            "shuffle",
            "drop_last",
            "samples",
            "span",
            "lanes",
            "partition",
            "exchange",
            "ranks_per_node",
        )
        named = [f"{name}={value!r}" for name in shared if (value := getattr(given, name))]
        named += [f"an order of {len(order):,}"] if isinstance(order, Sized) else []
        if "stream" in state:
            weights = [(start, digest) for start, _, digest in state["stream"]["stages"]]
            named.append(f"the weights {zlib.crc32(str(weights).encode()):08x}")
        self._terms = agreement.Terms(
            role=f"{given.eval} {order is None}",
            reorders=self.reorders,
            samples=self.samples,
            fingerprint=state["fingerprint"],
            digest=state["digest"],
            seed=given.seed if given.shuffle != "none" and order is None else 0,
            options=", ".join(named),
        )
        agreement.local_terms.add(self._terms)

    def name(self) -> str:
        """The same for this sampler on every rank."""
        terms = self._shared_terms()
        return terms.name() if terms else f"own-{self.reorders}"

    def compare(self, epoch: int, order: bytes | None) -> agreement.Check | None:
        """With the other ranks, as a pass begins."""
        self._warn_of_waiting(self.shard()[1])
        if (check := self._check(epoch, order)) is None:
            return None
        if self._has_compared:
            check.poll()
        else:
            check.wait()
        self._has_compared = True
        return check

    def warn_once(self, message: str, *values: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *values)

    def _check(self, epoch: int, order: bytes | None) -> agreement.Check | None:
        shard, terms = self.shard(), self._terms
        if order is None or self.options.shard_order:
            if terms is not None and self._shared_terms() is not None:
                return agreement.SameTerms(terms, shard, epoch, order)
            if terms is not None and 1 < shard[1] <= (process_group() or (0, 1))[1]:
                return agreement.NextShare(terms, shard, epoch, order)
            return None
        warns, trainers = shard[1] > 1 and not self._has_compared, self._trainers()
        if trainers is not None and self._has_model_peers():
            data = terms.fingerprint.encode() if terms else b""
            return agreement.OwnOrder(trainers, f"peers-{epoch}", data + order, warns, peers=True)
        if not warns:
            return None
        check = agreement.OwnOrder(shard, "own", order, warns, peers=False)
        if not check.pending and is_random(self._order):
            # Ranks that cannot talk cannot compare, and one seed for all is the usual mistake.
            agreement.warn_of_same_order()
        return check

    def _warn_of_waiting(self, world_size: int) -> None:
        given = self.options.on_late
        if self._has_model_peers():
            if given in ("swap", "replace"):
                self.warn_once("ranks that hold parts of one model wait, whatever on_late says")
        elif given is None and self.reorders and (job := _job()) and job[1] != world_size:
            self.warn_once(
                "num_replicas is %d but the %s has %d ranks, so some must see the same order; "
                "waiting for late samples. Pass on_late to choose otherwise",
                *(world_size, "process group" if process_group() else "job", job[1]),
            )

    def _trainers(self) -> Shard | None:
        self._lightnings = _lightnings_shard() or self._lightnings
        return self.accelerates or self._lightnings

    def _shared_terms(self) -> agreement.Terms | None:
        """None where ranks may rightly have data of their own."""
        own_order = self._order is not None and not self.options.shard_order
        divides_the_job = self.shard() in (process_group(), self._trainers())
        return self._terms if divides_the_job and not own_order else None

    def _dealt(self) -> int:
        """How many samples the ranks are known to divide."""
        if self._order is None:
            return self.options.samples or self.samples
        sized = self._order if isinstance(self._order, Sized) else ()
        return len(sized) if self.options.shard_order else 0

    def _may_have_peers(self, world_size: int) -> bool:
        """Ranks that must see the same order, and would diverge at a swap."""
        processes = (_job() or (0, world_size))[1]
        if self._order is None or self.options.shard_order:
            return processes != world_size
        return 1 < max(processes, world_size) != getattr(self._order, "num_replicas", None)

    def _has_model_peers(self) -> bool:
        group, shard = process_group(), self._trainers()
        return group is not None and shard is not None and shard[1] < group[1]


def _job() -> Shard | None:
    return process_group() or _native.rank_from_env()


def _lightnings_shard() -> Shard | None:
    """The data-parallel rank, which is not the process's where ranks hold parts of one model."""
    if process_group() is None:
        return None
    trainer = callers.variable("self", callers.TRAINER, "_run")
    if trainer is not None:
        found = getattr(trainer.strategy, "distributed_sampler_kwargs", None)
        return (found["rank"], found["num_replicas"]) if found else None
    # Fabric is not on the stack when its loaders run, but the groups of its mesh bear its names.
    for group in torch.distributed.distributed_c10d._world.pg_map:
        if getattr(group, "group_desc", None) == "mesh_data_parallel":
            return group.rank(), group.size()
    return None
