"""Small cache folders in memory, through which the workers of a job without a disk cache are fed.

A folder's server deletes it when its last process has left. If both are killed, a later job does.
"""

import fcntl
import os
import re
import tempfile
import uuid
import weakref
from contextlib import suppress

from tailcut import _native

_MAX_BYTES = 256 << 20
# Short, since on macOS its socket's whole path must fit in 103 bytes.
_NAME = re.compile(r"tailcut-[0-9a-f]{16}")


class Scratch:
    """A new folder, which other jobs leave alone while this lives, here or in a forked child."""

    def __init__(self) -> None:
        room = os.statvfs(_parent())
        self.size = min(_MAX_BYTES, room.f_bavail * room.f_frsize // 8)
        self.path = os.path.join(_parent(), f"tailcut-{uuid.uuid4().hex[-16:]}")
        os.mkdir(self.path, 0o700)
        folder = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_SH)


def clear_abandoned() -> None:
    """Deletes this user's folders that have neither a job nor a server."""
    with suppress(OSError):
        for name in filter(_NAME.fullmatch, os.listdir(_parent())):
            with suppress(OSError):
                _clear(os.path.join(_parent(), name))


def _clear(path: str) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # One that is empty may be about to be locked.
        if os.fstat(folder).st_uid == os.geteuid() and os.listdir(folder):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _native.remove_cache(path)
    finally:
        os.close(folder)


def _parent() -> str:
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
