"""A checkpoint while it is written, and its files."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, cast, overload

from tailcut import _native
from tailcut._handles import this_process
from tailcut._options import PathLike
from tailcut._wrappers import close_wrappers

_Self = TypeVar("_Self", bound="Draft")


class Draft:
    """A checkpoint, or this rank's part of one, that `Checkpoints.save` has begun.

    The end of its ``with`` block closes the files that are still open and stages it. If an
    exception ends that block or a file's, or a write fails, nothing is staged.
    """

    def __init__(self, name: str, native: _native.Draft, ended: Callable[[bool], None]) -> None:
        self.name = name
        self.attempt = native.attempt
        """Its files will be in ``STORE/NAME/ATTEMPT/``."""
        self._native = native
        self._ended: Callable[[bool], None] | None = ended
        self._process = this_process()
        self._files: set[_File] = set()
        self._failure: BaseException | None = None

    @overload
    def open(self, path: PathLike, mode: Literal["wb", "xb"] = "wb") -> IO[bytes]: ...

    @overload
    def open(
        self,
        path: PathLike,
        mode: Literal["w", "wt", "x", "xt"],
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[str]: ...

    def open(
        self,
        path: PathLike,
        mode: str = "wb",
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """A new file, which is written from start to end and cannot seek. Text is UTF-8."""
        letters = "".join(sorted(mode.replace("x", "w")))
        if letters not in ("bw", "w", "tw"):
            raise ValueError(
                _native.printable(f'mode is {mode!r}, but a new file takes "wb" or "w"')
            )
        if letters == "bw":
            if (encoding, errors, newline) != (None, None, None):
                raise ValueError("a binary file takes no encoding, errors or newline")
            return cast(IO[bytes], _File(self, os.fspath(path)))
        # A wrong argument must not leave an empty file behind.
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8", errors, newline)
        file: Any = _File(self, os.fspath(path))
        return _Text(file, encoding or "utf-8", errors, newline, write_through=True)

    def write(self, path: PathLike, data: Any) -> None:
        """Adds a file with this text, or the bytes of any contiguous buffer as they are now."""
        with self.open(path) as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def copy(self, *paths: PathLike) -> None:
        """Copies each file under its own name, and each folder's files under their paths in it."""
        self._check()
        self._native.copy([os.fspath(path) for path in paths])

    @property
    def folder(self) -> Path:
        """A local folder for a library that writes to paths. Staging moves in what it holds."""
        self._check()
        return self._native.folder()

    def stage(self) -> None:
        """Returns once every file is synced to the local disk. The upload goes on."""
        try:
            self._check()
            close_wrappers(self._files)
            for file in list(self._files):
                file.close()
            self._native.stage()
        except BaseException:
            self.abandon()
            raise
        self._end(staged=True)

    def abandon(self) -> None:
        """Leaves nothing of a draft that is not staged yet."""
        if self._process is not this_process():
            return
        # First, so that closing a file neither syncs it nor completes its upload.
        self._native.abandon()
        while self._files:
            self._files.pop().abandon()
        self._end(staged=False)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._process is not this_process():
            return
        if error is None:
            if self._ended is not None or self._failure is not None:
                self.stage()
            return
        self.abandon()
        # torch.save answers a write that raised, even at Ctrl-C, with an error of its own.
        failure = self._failure
        if failure not in (None, error) and isinstance(error, RuntimeError | ValueError):
            raise failure from None

    def __repr__(self) -> str:
        return f"<tailcut.Draft of {self.name!r}>"

    def _check(self) -> None:
        if self._failure is not None:
            raise _native.Error(
                f"checkpoint {self.name} is not saved: one of its files was cut short by "
                f"{self._failure!r}; save it again"
            ) from self._failure

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.abandon()

    def _end(self, staged: bool) -> None:
        ended, self._ended = self._ended, None
        if ended is not None:
            ended(staged)


class _File(io.BufferedIOBase):
    _draft: Draft | None = None

    def __init__(self, draft: Draft, path: str) -> None:
        draft._check()
        self.name, self.mode = path, "wb"
        self._native = draft._native.create(path)
        self._position = 0
        self._draft = draft
        draft._files.add(self)

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        draft = self._draft
        if draft is None:
            raise ValueError(f"{self.name} is closed")
        try:
            count = self._native.write(data)
        except (TypeError, BufferError):
            raise
        except BaseException as error:
            draft._fail(error)
            raise
        self._position += count
        return count

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        draft, self._draft = self._draft, None
        super().close()
        if draft is None or draft._process is not this_process():
            return
        draft._files.discard(self)
        try:
            self._native.close()
        except BaseException as error:
            draft._fail(error)
            raise

    def abandon(self) -> None:
        self._draft = None
        self.close()
        with suppress(OSError, ValueError):
            self._native.close()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self._draft is not None:
            self._draft._fail(error)
        self.close()


class _Text(io.TextIOWrapper):
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        cast(_File, self.buffer).__exit__(kind, error, trace)
