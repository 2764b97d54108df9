"""A sampler's state, and how every rank's survives a saver that keeps one copy.

In a job of several ranks, a state holds itself once more under a key such as ``rank-3-of-8``.
``torch.distributed.checkpoint`` keeps one value for each key, and so all of those. Lightning,
Fabric and Accelerate keep rank 0's state, so there the others' keys are added to it.
"""

import json
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tailcut._checkpoint_ranks import ranks
from tailcut._messages import logger
from tailcut._options import count
from tailcut.torch import _callers as callers

State = dict[str, Any]

VERSION = 1
_RANK_KEY = re.compile(r"rank-\d+-of-(\d+)")
# For ranks that are on their way to the same save, and for those that missed the last one.
_TIMEOUT, _TIMEOUT_AFTER_A_MISS = 20.0, 1.0


def rank_key(rank: int, size: int) -> str:
    return f"rank-{rank}-of-{size}"


class _Keyed(State):
    """A state that takes the ranks' keys of a checkpoint when ``dcp.load`` goes through it.

    That fills in just the keys that it is shown, and fails on one that it lacks. A script may ask
    for the state before it calls ``dcp.load``, when nothing says which checkpoint is meant.
    """

    def items(self) -> Any:
        if (metadata := callers.variable("metadata", callers.DCP_LOADER, "local_step")) is not None:
            self.fit(metadata)
        return super().items()

    def fit(self, metadata: Any) -> None:
        names = (name.rpartition(".")[2] for name in metadata.state_dict_metadata)
        saved, own = set(filter(_RANK_KEY.fullmatch, names)), set(filter(_RANK_KEY.fullmatch, self))
        if not (own and own <= saved):
            for key in own:
                del self[key]
            self.update(dict.fromkeys(sorted(saved), ""))

    def __reduce__(self) -> tuple[Any, ...]:
        # torch.load accepts this class, and not a call of dict.
        return OrderedDict, (), None, None, iter(super().items())


def keyed(state: State, rank: int, size: int) -> State:
    """`state` as it is handed out, by the process of that rank."""
    handed = _Keyed(state)
    if size > 1:
        handed[rank_key(rank, size)] = json.dumps(state)
    # The caller may hand on a copy, which no longer fits itself.
    if (reader := callers.variable("storage_reader", callers.DCP_LOADER, "load")) is not None:
        # Saved without collectives, each rank has metadata of its own.
        with suppress(FileNotFoundError):
            handed.fit(reader.read_metadata())
    return handed


def without_position(state: State) -> State:
    """It still has the epoch and the counts. A new key would fail on older DCP checkpoints."""
    return {**state, "finished": None}


def has_position(state: Mapping[str, Any]) -> bool:
    """Whether it says which samples were trained on."""
    return state["finished"] is not None


def of_ranks(given: Mapping[str, Any] | Sequence[Mapping[str, Any]], own: str) -> list[State]:
    """The states in what was loaded, with this process's first and one for each share."""
    states = [given] if isinstance(given, Mapping) else list(given)
    if not states or not all(is_state(s) and isinstance(s["loader"], str) for s in states):
        raise ValueError("this is not a state of a tailcut.torch.Sampler, or a list of them")
    if versions := [s["version"] for s in states if s["version"] != VERSION]:
        raise ValueError(f"the sampler's state has version {versions[0]}; upgrade tailcut")
    for state in states:
        count("the state's epoch", state.get("epoch", 0))
    texts = {key: text for state in states for key, text in by_rank(state).items()}
    shares: dict[int, State] = {}
    for key in sorted(texts, key=lambda key: key != own):
        state = json.loads(texts[key])
        shares.setdefault(state["rank"], state)
    return [*shares.values(), *(dict(state) for state in states if not by_rank(state))]


def by_rank(state: Mapping[str, Any]) -> dict[str, str]:
    return {key: text for key, text in state.items() if _RANK_KEY.fullmatch(key)}


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        key in value for key in ("loader", "version", "fresh")
    )


def map_nested(nest: Any, change: Callable[[State], State]) -> Any:
    """A `StatefulDataLoader`'s state, with the sampler's in it changed."""
    if is_state(nest):
        return change(nest)
    if type(nest) is dict:
        return {key: map_nested(value, change) for key, value in nest.items()}
    return nest


def find_nested(nest: Any) -> State | None:
    """The sampler's state in a loader's."""
    if is_state(nest):
        return dict(nest)
    return next(filter(None, map(find_nested, nest.values())), None) if type(nest) is dict else None


def served(loader_state: str) -> int:
    standing = json.loads(loader_state)["standing"]
    return 0 if standing is None else int(standing["cursor"]) - len(standing["late"])


def world_size(state: Mapping[str, Any]) -> int:
    return int(json.loads(state["loader"])["world_size"])


def is_between_epochs(*states: State) -> bool:
    return bool(states[0]["fresh"]) or all(state["finished"] for state in states)


def following_epoch(state: Mapping[str, Any]) -> int:
    """The one that has samples left."""
    return int(state["epoch"]) + bool(state["finished"])


def position(state: Mapping[str, Any]) -> str:
    """The same on all ranks at one step."""
    within = "top" if state["fresh"] else "end" if state["finished"] else served(state["loader"])
    return f"{state['epoch']}-{within}"


def is_at(state: State, epoch: int, samples: int) -> bool:
    """Whether it is known to be from that epoch, after so many samples."""
    return has_position(state) and position(state) == f"{epoch}-{samples}"


class Gatherer:
    """Brings the ranks' states to rank 0, through the process group's key-value store."""

    def __init__(self) -> None:
        self._patience = _TIMEOUT
        self._last: tuple[str, dict[str, str]] | None = None

    def forget(self) -> None:
        """The next save is another, even at the same place."""
        self._last = None

    def gathered(self, state: State, name: Callable[[], str]) -> State:
        """`name()` is the same on every rank. Only rank 0 waits, and not for long."""
        group = ranks()
        if group is None or group.world_size == 1 or not _only_rank_zeros_is_kept(state):
            return state
        keys = [rank_key(rank, group.world_size) for rank in range(group.world_size)]
        save = f"states/{name()}/{position(state)}"
        if self._last is None or self._last[0] != save:
            found = by_rank(state)
            if group.rank > 0:
                group.post(f"{save}/{keys[group.rank]}", found.get(keys[group.rank], ""))
            else:
                self._collect(group, save, keys, found)
            self._last = save, found
        return {**state, **self._last[1]}

    def _collect(self, group: Any, save: str, keys: list[str], found: dict[str, str]) -> None:
        end = time.monotonic() + self._patience
        for key in keys[1:]:
            while (text := group.read(f"{save}/{key}")) is None and time.monotonic() < end:
                time.sleep(0.01)
            if text:
                found[key] = text
                group.remove(f"{save}/{key}")
        missing = [rank for rank, key in enumerate(keys) if key not in found]
        if missing and self._patience == _TIMEOUT:
            logger.warning(
                "rank %d did not save its sampler within %.0f s of rank 0, so a resume from the "
                'middle of an epoch will be refused; save on every rank, or pass on_late="wait"',
                *(missing[0], _TIMEOUT),
            )
        self._patience = _TIMEOUT_AFTER_A_MISS if missing else _TIMEOUT


def _only_rank_zeros_is_kept(state: State) -> bool:
    if callers.is_calling(callers.ACCELERATE_SAVER, "save_custom_state"):
        # Scripts often call save_state on rank 0 alone, so it waits only where it has to.
        alike = state["fresh"] or state["finished"] or json.loads(state["loader"])["exact"]
        return not alike or state["randomness"] is not None
    return callers.is_calling(callers.TRAINER, "save_checkpoint") or callers.is_calling(
        callers.FABRIC, "save"
    )
