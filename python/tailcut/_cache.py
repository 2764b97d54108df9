"""Local values."""

import json
from typing import Any

from tailcut._handles import CacheHandle
from tailcut._options import CacheOptions, PathLike, Size, absolute

Key = str | bytes


def _key(key: Key) -> bytes:
    return key.encode() if isinstance(key, str) else key


class Cache:
    """A cache folder: values of your own, such as preprocessed samples, and its upkeep.

    Values share the folder's capacity with datasets, and may be evicted like them. Every process
    that opens the folder sees the same values. The arguments are those of `Dataset`.
    """

    def __init__(
        self,
        cache_dir: PathLike | None = None,
        cache_size: Size | None = None,
        *,
        engine: str | None = None,
        mmap: bool | None = None,
    ) -> None:
        self._handle = CacheHandle(CacheOptions.of(locals()))

    def put(self, key: Key, value: bytes | bytearray | memoryview) -> None:
        """Keeps a value. If it cannot be kept, raises `tailcut.Error`; the old value is gone."""
        data = value if isinstance(value, bytes) else memoryview(value).tobytes()
        self._handle.get().put(_key(key), data)

    def get(self, key: Key, default: bytes | None = None) -> bytes | None:
        """The value last put, or `default` if there is none or it was evicted."""
        value = self._handle.get().get(_key(key))
        return default if value is None else value

    def remove(self, key: Key) -> None:
        """Removes a value, if there is one."""
        self._handle.get().remove(_key(key))

    def status(self) -> dict[str, Any]:
        """What the folder holds, as ``tailcut status --json`` prints it."""
        return dict(json.loads(self._handle.get().status()))

    def evict(self, dataset: PathLike) -> int:
        """Removes a dataset's samples, or a fetched copy, and returns the bytes freed."""
        return self._handle.get().evict(absolute(dataset))

    def evict_all(self) -> int:
        """Removes every dataset, value and unused fetched copy, and returns the bytes freed."""
        return self._handle.get().evict_all()

    def __getitem__(self, key: Key) -> bytes:
        value = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: Key) -> bool:
        return self.get(key) is not None

    __setitem__ = put
    __delitem__ = remove
    # Or Python would iterate by asking for the keys 0, 1, 2 and so on.
    __iter__ = None

    def __repr__(self) -> str:
        return f"tailcut.Cache({self._handle.options.cache_dir!r})"
