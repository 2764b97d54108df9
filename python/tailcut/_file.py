"""What `Dataset.open` returns."""

import io
import operator
from typing import Any

from tailcut import _native
from tailcut._handles import DatasetHandle, this_process

# A file up to this size is copied out at once, so that a decoder's small reads stay in C.
_SMALL = 4 << 20
_PEEK = 8 << 10


class MissingFile(KeyError, FileNotFoundError):
    """Both what a dataset raises for a key that it lacks, and what `open` does for a path."""

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


def open_file(handle: DatasetHandle, index: int, name: str) -> io.BufferedIOBase:
    native = handle.get().open(index)
    if native.size > _SMALL:
        return LargeFile(handle, index, name, native)
    file = SmallFile(native.read_at(0, native.size))
    file.name = name
    return file


class SmallFile(io.BytesIO):
    mode = "rb"
    name: str


class LargeFile(io.BufferedIOBase):
    """Read where it is asked. It goes on in a forked child, and can be pickled."""

    mode = "rb"

    def __init__(self, handle: DatasetHandle, index: int, name: str, native: _native.File) -> None:
        self.name, self._handle, self._index = name, handle, index
        self._size, self._at = native.size, 0
        self._opened: tuple[object, _native.File] | None = this_process(), native

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._file()
        starts = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}
        if whence not in starts:
            raise ValueError(f"whence is {whence}, but must be 0, 1 or 2")
        at = starts[whence] + operator.index(offset)
        if not 0 <= at < 1 << 63:
            raise OSError(f"cannot seek to byte {at} of {self.name}")
        self._at = at
        return at

    def read(self, size: int | None = -1) -> bytes:
        left, parts = self._size if size is None or size < 0 else size, []
        while part := self.read1(left):
            left -= len(part)
            parts.append(part)
        return b"".join(parts)

    def read1(self, size: int | None = -1) -> bytes:
        count = _PEEK if size is None or size < 0 else min(size, self._size)
        part = self._file().read_at(self._at, count)
        self._at += len(part)
        return part

    def peek(self, size: int = 0) -> bytes:
        """With this, lines are not read a byte at a time."""
        return self._file().read_at(self._at, _PEEK)

    def close(self) -> None:
        self._opened = None
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __repr__(self) -> str:
        return f"<tailcut file {self.name!r} of {self._size} bytes>"

    def _file(self) -> _native.File:
        if self.closed:
            raise ValueError("I/O operation on closed file")
        if self._opened is None or self._opened[0] is not this_process():
            self._opened = this_process(), self._handle.get().open(self._index)
        return self._opened[1]
