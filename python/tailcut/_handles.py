"""Native objects belong to one process. These open them again in whichever process needs them."""

import os
import sys
import tempfile
import weakref
from dataclasses import replace
from multiprocessing import reduction, util
from typing import IO, Any

from tailcut import _native
from tailcut._options import CacheOptions, DatasetOptions
from tailcut._scratch import Scratch, clear_abandoned

# Python never owns a cache folder, since forked workers would inherit its lock and socket.
_SERVER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_server.py")
_SERVER_IDLE = "5s"
# Larger manifests reach workers as one shared file, and not as a copy for each.
_SHARE_FROM = 1 << 20

_caches: weakref.WeakValueDictionary[CacheOptions, _native.Cache] = weakref.WeakValueDictionary()
_process = object()


def _after_fork() -> None:
    global _process
    _process = object()
    for cache in list(_caches.values()):
        cache.abandon()
    _caches.clear()


os.register_at_fork(after_in_child=_after_fork)


def this_process() -> object:
    """Something that is another object in a forked child."""
    return _process


def _finish_group_writes() -> None:
    for cache in list(_caches.values()):
        cache.finish_group_writes()


def _finish_at_exit(_: object = None) -> None:
    # Unlike `atexit`, this is also run when a worker ends.
    util.Finalize(None, _finish_group_writes, exitpriority=0)


_finish_at_exit()
util.register_after_fork(_caches, _finish_at_exit)


def _open_cache(options: CacheOptions, inherited: bool) -> _native.Cache:
    """A size that is `inherited`, by a fork or a pickle, does not override one given since."""
    cache = _caches.get(options)
    if cache is None:
        if not inherited:
            clear_abandoned()
        server = [sys.executable, "-I", "-S", _SERVER, os.path.abspath(_native.__file__), "serve"]
        server += ["--idle", _SERVER_IDLE, *(["--remove"] if options.scratch else [])]
        cache = _caches.setdefault(options, _native.Cache(options, server, inherited))
    elif options.cache_size and not inherited:
        cache.set_capacity(options.cache_size)
    return cache


class CacheHandle:
    def __init__(self, options: CacheOptions, inherited: bool = False) -> None:
        self.options = options
        self._opened = None if inherited else (_process, _open_cache(options, inherited=False))

    def get(self) -> _native.Cache:
        if self._opened is None or self._opened[0] is not _process:
            self._opened = (_process, _open_cache(self.options, inherited=True))
        return self._opened[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheHandle, (self.options.without_secrets(), True)


class DatasetHandle:
    """Every process gets the very samples that the first one saw, and lists nothing."""

    def __init__(
        self,
        cache: CacheOptions,
        options: DatasetOptions,
        samples: bytes | list[str] | str | None,
        run: bytes | None = None,
    ) -> None:
        # Only a copy comes with a manifest, as bytes or as a path.
        self.is_a_copy = isinstance(samples, bytes | str)
        """Whether it was unpickled or forked, as a worker's is."""
        self._cache = CacheHandle(cache, inherited=self.is_a_copy)
        self._options = options
        self._shared_manifest: IO[bytes] | None = None
        self._scratch: Scratch | None = None
        self.inherited = _native.Dataset(self._cache.get(), options, samples, run)
        """Good in any process for what only the manifest answers."""
        self._process = _process

    def get(self) -> _native.Dataset:
        if self._process is not _process:
            self.is_a_copy = True
            self._reopen()
        return self.inherited

    def ensure_shared_cache(self, folder: Scratch | None) -> Scratch | None:
        """Without a disk cache, moves to a small one in memory, through which workers are fed.

        That is `folder`, or else a new one. Returns the one that the next dataset may share.
        """
        if self._cache.get().has_disk():
            return folder
        folder = self._scratch = folder or Scratch()
        scratch = replace(
            self._cache.options,
            cache_dir=folder.path,
            cache_size=folder.size,
            engine=None,
            scratch=True,
        )
        self._cache = CacheHandle(scratch)
        self._reopen()
        return folder

    def _reopen(self) -> None:
        self.inherited = _native.Dataset(self._cache.get(), self._options, self.inherited, None)
        self._process = _process

    def __deepcopy__(self, memo: dict[int, Any]) -> "DatasetHandle":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle may be written to disk, so whoever loads it brings their own credentials.
        mirrors = tuple(_native.mirrors_without_secrets(self._options.mirrors))
        options = replace(self._options, location=self.inherited.root(), mirrors=mirrors)
        cache = self._cache.options.without_secrets()
        return DatasetHandle, (cache, options, self.inherited.manifest())

    def _reduce_for_child(self) -> tuple[Any, ...]:
        settings, run = (self._cache.options, self._options), self.inherited.run()
        if self.inherited.manifest_size() < _SHARE_FROM:
            return DatasetHandle, (*settings, self.inherited.manifest(), run)
        if self._shared_manifest is None:
            file = _anonymous_file()
            weakref.finalize(self, file.close)
            file.write(self.inherited.manifest())
            file.flush()
            self._shared_manifest = file
        return _from_descriptor, (*settings, reduction.DupFd(self._shared_manifest.fileno()), run)


def _anonymous_file() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("tailcut-manifest"), "w+b")
    return tempfile.TemporaryFile()


def _from_descriptor(
    cache: CacheOptions, options: DatasetOptions, shared: Any, run: bytes
) -> DatasetHandle:
    descriptor = shared.detach()
    try:
        return DatasetHandle(cache, options, f"/dev/fd/{descriptor}", run)
    finally:
        os.close(descriptor)


# What multiprocessing pickles goes down a pipe to a child, and may hold credentials.
reduction.register(CacheHandle, lambda handle: (CacheHandle, (handle.options, True)))
reduction.register(DatasetHandle, DatasetHandle._reduce_for_child)
