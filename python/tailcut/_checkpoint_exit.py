"""Keeps uploads going after their `Checkpoints` is collected, and waits for them at the exit."""

import atexit
import multiprocessing
import os
import shlex
import sys
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import util

from tailcut import _native
from tailcut._options import CacheOptions, CheckpointOptions


@dataclass(eq=False)
class OpenStore:
    """A store of checkpoints, in one process."""

    native: _native.Checkpoints
    cache: _native.Cache
    """Held so that a forked child finds it, and lets go of it."""
    cache_options: CacheOptions
    options: CheckpointOptions
    uploads: bool
    has_saved: bool = False

    def advice(self) -> str:
        words = ["tailcut", "checkpoint", "flush", "--cache-dir", self.cache_options.cache_dir]
        if self.options.staging_dir is not None:
            words += ["--staging-dir", self.options.staging_dir]
        if self.options.keep is not None:
            words += ["--keep", str(self.options.keep)]
        return (
            "tailcut: what is staged is only on this node's disk. To send it, run here: "
            + shlex.join(words)
        )


_watched: "dict[OpenStore, weakref.ref[object]]" = {}
"""Each with whatever may still ask it for its errors."""
_failures: list[str] = []
"""Of uploads whose owner was collected, so that only the exit can tell."""
_exiting = False
_finalizer: util.Finalize | None = None


def watch(opened: OpenStore, owner: object) -> None:
    """The process will not end before these uploads have."""
    global _finalizer
    for other, its_owner in list(_watched.items()):
        if its_owner() is None and not other.native.pending():
            _finish(other)
    _watched[opened] = weakref.ref(owner)
    # multiprocessing's children skip atexit, and forget the finalizers that they began with.
    if multiprocessing.parent_process() and not (_finalizer and _finalizer.still_active()):
        _finalizer = util.Finalize(None, _end_child, exitpriority=-1000)


def staged(opened: OpenStore, owner: object) -> None:
    opened.has_saved = True
    watch(opened, owner)
    # Saved by a later exit handler, or by a thread that outlives a child's.
    if _exiting or util.is_exiting():
        _end()


def forget(opened: OpenStore) -> None:
    _watched.pop(opened, None)


def _finish(opened: OpenStore) -> None:
    store = opened.native.store()
    if count := opened.native.pending():
        _print_error(
            f"waiting for {count} staged checkpoint{'s' * (count > 1)} to reach {store}; "
            "Ctrl-C leaves the rest for later"
        )
    try:
        opened.native.wait(None)
    except (OSError, ValueError) as error:
        message = f"AN UPLOAD TO {store} FAILED: {error}\n{opened.advice()}"
        # What an earlier job left behind does not fail one that saved nothing.
        (_failures.append if opened.has_saved else _print_error)(message)
    forget(opened)


def _finish_all() -> bool:
    """Whether everything that this process saved has arrived."""
    global _exiting
    _exiting = True
    try:
        for opened in list(_watched):
            _finish(opened)
    except (KeyboardInterrupt, SystemExit):
        left = [opened for opened in _watched if opened.native.pending()]
        _failures.extend(
            f"THE UPLOAD TO {it.native.store()} WAS CUT SHORT\n{it.advice()}" for it in left
        )
        _watched.clear()
    arrived = not _failures
    while _failures:
        _print_error(_failures.pop(0))
    return arrived


def _end() -> None:
    if not _finish_all():
        _native.fail_at_exit()


def _end_child() -> None:
    failing = sys.exc_info()[1]
    has_failed = failing is not None and getattr(failing, "code", 1) not in (0, None)
    if _finish_all() or has_failed:
        return
    if sys.version_info >= (3, 13):
        # Finalizers run from atexit there, which ignores SystemExit. This is the last of them.
        with suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
    raise SystemExit(1)


def _print_error(message: str) -> None:
    # Not through logging, which may be filtered or shut down by now.
    with suppress(AttributeError, OSError, ValueError):
        lines = map(_native.printable, f"tailcut: {message}".split("\n"))
        sys.stderr.write("\n".join(lines) + "\n")
        sys.stderr.flush()


def _after_fork() -> None:
    global _exiting, _finalizer
    _watched.clear()
    _failures.clear()
    _exiting, _finalizer = False, None


atexit.register(_end)
os.register_at_fork(after_in_child=_after_fork)
