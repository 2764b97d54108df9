"""Whole files, such as a model's weights."""

import atexit
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tailcut import _native
from tailcut._handles import CacheHandle
from tailcut._options import CacheOptions, Mirrors, PathLike, Share, Size, SourceOptions, Time

# The handle is kept so that a forked child lets go of the cache's socket.
_pins: dict[Path, tuple[CacheHandle, _native.Fetched]] = {}
# A temporary copy is deleted with its pin.
atexit.register(_pins.clear)


def fetch(
    url: PathLike,
    preload: bool = False,
    *,
    cache_dir: PathLike | None = None,
    cache_size: Size | None = None,
    include: str | Iterable[str] | None = None,
    refresh: str | None = None,
    engine: str | None = None,
    group: str | None = None,
    mirror: Mirrors | None = None,
    trust_mirror: bool | None = None,
    hedge_budget: Share | None = None,
    concurrency: int | None = None,
    timeout: Time | None = None,
    storage_options: Mapping[str, str] | None = None,
) -> Path:
    """The path of a local, read-only copy of a file or a folder, downloaded once a node.

    The copy is not evicted until the process ends or calls `release`. Later calls download only
    what has changed, and serve the copy with a warning while the store is down. What the cache
    cannot hold goes to a temporary folder, with a warning too.

    Args:
        url: A path or a URL, of a file or of a folder or prefix.
        preload: Read the files into the page cache too.
        include: Globs, of which the path of a folder's file must match one.
        refresh: ``"never"`` serves an earlier copy without a look at the store, and ``"always"``
            fails while the store is down.

    The other arguments are those of `Dataset`.
    """
    cache = CacheHandle(CacheOptions.of(locals()))
    return pin(cache, cache.get().fetch(SourceOptions.of(url, locals()), preload))


def pin(cache: CacheHandle, fetched: _native.Fetched) -> Path:
    """Keeps the files until the process ends or releases their path."""
    path = Path(fetched.path())
    _pins[path] = (cache, fetched)
    return path


def release(path: PathLike) -> None:
    """Lets the copy at a path that `fetch` returned be evicted, however often it was fetched.

    Files that are open or mapped stay readable, and take up the disk, until they are closed.
    """
    _pins.pop(Path(os.fspath(path)), None)
