"""Checkpoints that are whole or absent."""

import builtins
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import reduction
from pathlib import Path
from typing import Any, TypeVar, cast

from tailcut import _checkpoint_exit as at_exit
from tailcut import _fetch, _native
from tailcut import _options as options
from tailcut._checkpoint_draft import Draft
from tailcut._checkpoint_exit import OpenStore
from tailcut._checkpoint_peers import Checkpoint, Saves, wait_for_peers
from tailcut._checkpoint_ranks import is_inherited, ranks
from tailcut._handles import CacheHandle, this_process
from tailcut._options import CacheOptions, CheckpointOptions, Mirrors, PathLike, Share, Size, Time

_Self = TypeVar("_Self", bound="Checkpoints")


@dataclass
class _ProcessState:
    """What a copy in another process begins without."""

    awaited: Saves = field(default_factory=dict)
    """The saves with several writers that have not been seen committed."""
    process: object = field(default_factory=this_process)
    opened: OpenStore | None = None
    fetched: set[Path] = field(default_factory=set)
    closed: bool = False


class Checkpoints:
    """The checkpoints in one store.

    A save goes to the local disk and returns, and is uploaded in the background. Readers see it
    only once all of it is in the store. Uploads that an earlier process left on this node go on,
    and a normal exit waits for all of them.

    Args:
        store: A path, or a ``file://``, ``s3://``, ``gs://`` or ``az://`` URL.
        keep: After each commit, keep this many of the checkpoints whose names differ from its only
            in their numbers, and delete those before them. Copies and links stay.
        staging_dir: Stage here and not in the cache folder. It may outlive a job's scratch space.
        upload_rate: The most bytes a second that uploads may take, such as ``"200MB"``.
        distributed: Every rank saves a part of each checkpoint. Otherwise it has one writer.
        mirror: Copies of the store, from which `fetch` may read files. Records come from `store`.

    The other arguments are those of `Dataset`.
    """

    def __init__(
        self,
        store: PathLike,
        cache_dir: PathLike | None = None,
        cache_size: Size | None = None,
        *,
        keep: int | None = None,
        staging_dir: PathLike | None = None,
        upload_rate: Size | None = None,
        distributed: bool = False,
        mirror: Mirrors | None = None,
        engine: str | None = None,
        mmap: bool | None = None,
        group: str | None = None,
        hedge_budget: Share | None = None,
        concurrency: int | None = None,
        timeout: Time | None = None,
        storage_options: Mapping[str, str] | None = None,
    ) -> None:
        rate = options.given("upload_rate", upload_rate)
        self.distributed = distributed
        self._options = CheckpointOptions(
            store=options.absolute(store),
            keep=options.count_setting("keep", keep),
            staging_dir=options.maybe(options.local, options.given("staging_dir", staging_dir)),
            upload_rate=options.parsed(
                "upload_rate",
                options.size,
                rate.removesuffix("/s") if isinstance(rate, str) else rate,
            ),
            mirror=options.mirrors(mirror),
        )
        self._cache = CacheHandle(CacheOptions.of(locals()))
        self._local = _ProcessState()
        self.store = self._open(uploads=True).native.store()
        """The store's path or URL, without credentials."""
        # Now, while rank 0 is sure to be there.
        ranks()

    def save(
        self,
        name: str,
        overwrite: bool = False,
        attempt: str | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        job: str | None = None,
    ) -> Draft:
        """Begins a checkpoint, which is staged at the end of the draft's ``with`` block.

        The error of an earlier upload is raised here, once. A name that is taken raises
        `FileExistsError`: here if this process knows of it, or else from the upload.

        Args:
            overwrite: Replace a checkpoint of this name, which stays whole until this one commits.
            attempt: Names this try: the same on every rank, and never used again for this name.
                With `distributed`, the ranks agree on one through ``torch.distributed``.
            job: Names this start of the job, for ranks without a process group. Parts of two starts
                never combine, as each start's attempt is given an ending of its own.
            rank, world_size: This writer's part. With `distributed` they are by default the
                process group's, or else the launcher's. Without it, two ranks that save one name
                are refused, unless ``rank=0, world_size=1`` says that each has all of it.
        """
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        group = ranks()
        if rank is None or world_size is None:
            if not self.distributed:
                return self._save(name, overwrite, attempt, None, joint=False, job=job)
            if group is not None:
                rank, world_size = group.rank, group.world_size
            elif is_inherited():
                raise RuntimeError(f"checkpoint {name} is the ranks' to save, not their children's")
            else:
                rank, world_size = _native.rank_from_env() or (0, 1)
        shard = options.count("rank", rank), options.count("world_size", world_size)
        return self._save(name, overwrite, attempt, shard, joint=self.distributed, job=job)

    def wait(self, timeout: Time | None = None) -> None:
        """Returns once all that this process has staged is committed, or raises an upload's error.

        After a `TimeoutError` the uploads go on. With no `timeout`, other ranks get the process
        group's timeout to deliver their parts, counted from when this rank's own has arrived.
        """
        seconds = options.maybe(options.seconds, timeout)
        until = None if seconds is None else time.monotonic() + seconds
        native = self._open(uploads=True).native
        # As they are now, since another thread may stage more meanwhile.
        saves = self._local.awaited.copy()
        native.wait(seconds)
        wait_for_peers(native, saves, self._local.awaited, until)
        if group := ranks():
            group.waited(self.store)

    @property
    def pending(self) -> int:
        """How many staged checkpoints this process has yet to upload."""
        opened = self._process_state().opened
        return 0 if opened is None else opened.native.pending()

    def latest(self, job: str | None = None) -> str | None:
        """The name of the newest committed checkpoint by the order of saving, if there is one.

        The ranks of a process group get the same answer, even if a checkpoint commits between
        their calls. No rank waits for another, so one may also ask alone.

        Args:
            job: For ranks without a process group. All that give the same text get the answer of
                the first to ask, so it must name this start of the job and no other.
        """
        native, group = self._open().native, ranks()
        if job is not None or group is None or group.world_size == 1:
            return native.latest(job)
        return group.latest(self.store, self.distributed, partial(native.latest, None))

    def list(self) -> builtins.list[Checkpoint]:
        """The committed checkpoints and those staged on this node, oldest first."""
        return [Checkpoint(*row) for row in self._open().native.list()]

    def delete(self, name: str) -> None:
        """Deletes a committed checkpoint from the store, or raises `FileNotFoundError`.

        Call it on one rank. Your own files in its folder stay, and so does a staged save.
        """
        self._open().native.delete(name)
        self._local.awaited.pop(name, None)
        if group := ranks():
            group.saved_alone(self.store)

    def discard(self, name: str) -> int:
        """Deletes this node's staged parts of a name, and counts them. A committed one stays."""
        count = self._open().native.discard(name)
        if count:
            self._local.awaited.pop(name, None)
        return count

    def fetch(
        self, name: str | None = "latest", rank: int | None = None, preload: bool = False
    ) -> Path:
        """A local folder with a committed checkpoint's files, verified and downloaded once a node.

        The files are read-only and can be mapped. They are not evicted until `release` or the
        end of the process.

        Args:
            rank: Only the files that this rank saved.
            preload: Read the files into the page cache too.
        """
        rank = options.maybe_count("rank", rank)
        fetched = self._open().native.fetch(self._resolve(name), rank, None, None, preload)
        path = _fetch.pin(self._cache, fetched)
        self._local.fetched.add(path)
        return path

    def release(self, path: PathLike | None = None) -> None:
        """Lets a folder that `fetch` returned be evicted, or all of them."""
        fetched = self._process_state().fetched
        for held in fetched.copy() if path is None else {Path(path)}:
            fetched.discard(held)
            _fetch.release(held)

    def close(self, timeout: Time | None = None) -> None:
        """Waits for this process's own uploads. What it has fetched stays.

        It is closed even if that raises. What has not arrived then stays staged for the next
        process, and the exit does not wait for it.
        """
        local, seconds = self._process_state(), options.maybe(options.seconds, timeout)
        opened, local.opened, local.closed = local.opened, None, True
        if opened is not None:
            try:
                opened.native.wait(seconds)
            finally:
                at_exit.forget(opened)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # An exception is not held up. The exit still waits for the uploads.
        if error is None:
            self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A pickle may be written to disk, so whoever loads it brings their own credentials.
        mirror = tuple(_native.mirrors_without_secrets(self._options.mirror))
        shown = replace(self._options, store=self.store, mirror=mirror)
        return {**vars(self), "_options": shown, "_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=_ProcessState())

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        return self

    def __repr__(self) -> str:
        return f"tailcut.Checkpoints({self.store!r})"

    def _reduce_for_child(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {**vars(self), "_local": None}

    def _process_state(self) -> _ProcessState:
        if self._local.process is not this_process():
            self._local = _ProcessState()
        return self._local

    def _open(self, uploads: bool = False) -> OpenStore:
        """A copy in another process takes no part in uploads until it saves or waits."""
        local = self._process_state()
        if local.closed:
            raise ValueError(f"{self!r} is closed")
        if local.opened is None or (uploads and not local.opened.uploads):
            cache = self._cache.get()
            native = _native.Checkpoints(cache, self._options, uploads)
            local.opened = OpenStore(native, cache, self._cache.options, self._options, uploads)
            if uploads:
                at_exit.watch(local.opened, self)
        return local.opened

    def _resolve(self, name: str | None) -> str:
        group = ranks()
        if name == "latest" and group is not None and group.world_size > 1:
            name = self.latest()
        if name is None:
            raise FileNotFoundError(
                f"there is no checkpoint to load: latest() is None while {self.store} has none "
                "committed; check for that first"
            )
        return name

    def _save(
        self,
        name: str,
        overwrite: bool,
        attempt: str | None,
        shard: tuple[int, int] | None,
        joint: bool,
        job: str | None = None,
    ) -> Draft:
        """A `joint` save is made by the ranks of a job together, and `wait` waits for them all."""
        group, writers = ranks(), shard[1] if shard else 1
        joint, attempt_is_new = joint and writers > 1, attempt is None
        if joint and group is not None:
            # Before anything can fail, so that the ranks keep the same count.
            agreed = group.attempt(self.store, name)
            if attempt is None and not group.is_in_step(self.store, name, agreed):
                group.give_up(self.store, name, agreed)
                raise _native.Error(
                    f"checkpoint {name} is not saved: an earlier save of it failed on some ranks "
                    "only, so their parts could be of different steps; use a new name, or give "
                    "every rank the same attempt"
                )
            attempt = agreed if attempt is None else attempt
        elif joint and attempt is None:
            raise ValueError(
                f"checkpoint {name} has {writers} writers and no process group to agree on an "
                "attempt; call torch.distributed.init_process_group, or give every rank the same"
                " attempt"
            )

        process_rank = group.rank if group and group.world_size > 1 else None
        if job is None and group and group.world_size >= max(writers, 2):
            job = group.start()

        def ended(staged: bool) -> None:
            group = ranks()
            if not staged:
                if joint and group is not None:
                    group.give_up(self.store, name, cast(str, attempt))
                return
            if joint:
                self._local.awaited[name] = cast(str, attempt), draft.attempt
            elif group is not None:
                group.saved_alone(self.store)
            at_exit.staged(opened, self)

        try:
            opened = self._open(uploads=True)
            writer = job, process_rank, attempt_is_new
            draft = opened.native.save(name, overwrite, shard, attempt, writer)
            return Draft(name, draft, ended)
        except BaseException:
            ended(staged=False)
            raise


# What multiprocessing pickles goes down a pipe to a child, and may hold credentials.
reduction.register(Checkpoints, Checkpoints._reduce_for_child)
