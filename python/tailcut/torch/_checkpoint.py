"""`torch.distributed.checkpoint` in a store of checkpoints, with its own layout of files."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from tailcut import _native
from tailcut._checkpoint_draft import Draft
from tailcut._checkpoint_ranks import ranks
from tailcut._checkpoints import Checkpoints
from tailcut._options import PathLike

# Up to this many files are fetched one by one, so that a node's ranks share those that they have in
# common. More are fetched together, since each fetch begins with several round trips.
_ONE_BY_ONE = 16


@dataclass
class _Part:
    """Goes to each rank in its plan. PyTorch reads `prefix`."""

    prefix: str
    rank: int
    world_size: int


class _Files(FileSystem):
    """One checkpoint as PyTorch's file system, in which a path is a file's own name."""

    def concat_path(self, path: PathLike, suffix: str) -> str:
        return suffix

    def mkdir(self, path: PathLike) -> None:
        pass

    def exists(self, path: PathLike) -> bool:
        return False


class _NewFiles(_Files):
    draft: Draft | None = None

    @contextmanager
    def create_stream(self, path: PathLike, mode: str) -> Iterator[Any]:
        if self.draft is None:
            raise RuntimeError("this writer has no save under way; give it to dcp.save")
        # The metadata needs no temporary name: nothing is seen before the commit.
        with self.draft.open(os.fspath(path).removesuffix(".tmp")) as file:
            yield file

    def rename(self, path: PathLike, new_path: PathLike) -> None:
        pass


class _NamedCheckpoint:
    """What the writer and the reader have in place of a path."""

    checkpoints: Checkpoints
    name: str

    @property
    def checkpoint_id(self) -> str:
        return f"{self.checkpoints.store}/{self.name}"

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        """An id alone never selects this class."""
        return False


class StorageWriter(_NamedCheckpoint, FileSystemWriter):
    """Gives ``dcp.save`` or ``dcp.async_save`` a checkpoint to write.

    Each rank that takes part stages its own files, whether or not `checkpoints` is `distributed`.
    The save is over once they are staged, and ``checkpoints.wait()`` then waits for the commit.

    Args:
        name: The checkpoint's. A ``checkpoint_id`` given to the save takes its place.
        overwrite: Replace a checkpoint of this name, which stays whole until this one commits.
        options: `FileSystemWriter`'s, such as `thread_count` and `single_file_per_rank`.
    """

    def __init__(
        self, checkpoints: Checkpoints, name: str, overwrite: bool = False, **options: Any
    ) -> None:
        # Staging syncs the files.
        super().__init__(name, **{**options, "sync_files": False, "overwrite": overwrite})
        self.checkpoints, self.name = checkpoints, name
        self.fs = self._files = _NewFiles()
        self._finishes = True

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        super().reset(checkpoint_id)
        self.name = os.fspath(checkpoint_id or self.name)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        self._finishes = is_coordinator or not kwargs.get("use_collectives", True)
        # The coordinator is not told when another rank's write fails.
        self._abandon()

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        shards = [(rank, len(plans)) for rank in range(len(plans))]
        if not getattr(self, "use_collectives", True) and (group := ranks()):
            shards = [(group.rank, group.world_size)]
        return [
            replace(plan, storage_data=_Part(f"__{shard[0]}_", *shard))
            for plan, shard in zip(plans, shards, strict=True)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        # The attempt is not in the plan, which a planner may have kept from an earlier save.
        shard = plan.storage_data.rank, plan.storage_data.world_size
        part = shard if shard[1] > 1 else None
        draft = self.checkpoints._save(self.name, self.overwrite, None, part, joint=True)
        self._files.draft = draft
        try:
            written = super().write_data(plan, planner)
            # PyTorch only prints what its other threads raise.
            if len(written.value()) != len(plan.items):
                draft._check()
                raise _native.Error(f"checkpoint {self.name} is not saved: a thread of it failed")
            if not self._finishes:
                self._stage()
        except BaseException:
            self._abandon()
            raise
        return written

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        try:
            super().finish(metadata, results)
            self._stage()
        finally:
            self._abandon()

    def _stage(self) -> None:
        draft, self._files.draft = self._files.draft, None
        if draft is not None:
            draft.stage()
        # PyTorch's checkpoint process is killed at the exit, and its parent cannot wait for it.
        if multiprocessing.current_process().daemon:
            self.checkpoints._open().native.wait(None)

    def _abandon(self) -> None:
        draft, self._files.draft = self._files.draft, None
        if draft is not None:
            draft.abandon()


class _StoredFiles(_Files):
    """The files of one save. Each stays on this node for as long as it is read."""

    def __init__(self, checkpoints: Checkpoints, name: str) -> None:
        self._native = checkpoints._open().native
        name = checkpoints._resolve(checkpoints.latest() if name == "latest" else name)
        attempt = self._native.committed_attempt(name)
        if attempt is None:
            raise FileNotFoundError(
                f"{checkpoints.store} has no committed checkpoint {name}; wait for its upload, or "
                "see list() for those that it has"
            )
        self.save = name, attempt
        self.all: _native.Fetched | None = None

    def fetch(self, paths: list[str]) -> _native.Fetched:
        return self._native.fetch(self.save[0], None, paths, self.save[1], False)

    @contextmanager
    def create_stream(self, path: PathLike, mode: str) -> Iterator[Any]:
        fetched = self.all or self.fetch([os.fspath(path)])
        with open(os.path.join(fetched.path(), path), "rb") as file:
            yield file


class StorageReader(_NamedCheckpoint, FileSystemReader):
    """Gives ``dcp.load`` a committed checkpoint, saved on any number of ranks.

    Each rank fetches only the files that it reads, and releases them when it has.

    Args:
        name: The checkpoint's, or ``"latest"``. A ``checkpoint_id`` takes its place.
    """

    def __init__(
        self, checkpoints: Checkpoints, name: str | None = "latest", **options: Any
    ) -> None:
        self.checkpoints = checkpoints
        self.name = checkpoints._resolve(None) if name is None else name
        super().__init__(self.name, **options)
        self._files: _StoredFiles | None = None

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        super().reset(checkpoint_id)
        self.name, self._files = os.fspath(checkpoint_id or self.name), None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # A rank's own metadata is asked for next, if the checkpoint has none for all.
        if kwargs.get("rank") is None:
            self._files = None
        self.fs = self._stored()
        return super().read_metadata(*args, **kwargs)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._stored().save)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(saves := {"/".join(plan.storage_data) for plan in plans}) > 1:
            raise _native.Error(
                f"the ranks found different checkpoints, {' and '.join(sorted(saves))}, since one "
                "was committed meanwhile; load again"
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        files = self._stored()
        paths = {self.storage_data[item.storage_index].relative_path for item in plan.items}
        if len(paths) > _ONE_BY_ONE:
            files.all = files.fetch(sorted(paths))
        try:
            return super().read_data(plan, planner)
        finally:
            files.all = None

    def _stored(self) -> _StoredFiles:
        if self._files is None:
            self._files = _StoredFiles(self.checkpoints, self.name)
        return self._files
