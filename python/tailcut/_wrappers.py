"""Finds what wraps a file, and may hold its last bytes: a text layer, a compressor, an archive."""

import gc
import io
import sys
from collections.abc import Collection
from typing import Any

_MAX_DEPTH = 8


def close_wrappers(files: Collection[object]) -> None:
    """Closes the standard library's wrappers of these files, outermost first.

    The caller holds each file once. Finding wrappers takes a pass over all objects, so it is done
    only for files that something else holds.
    """
    alone = [object()]
    *counts, unwrapped = [sys.getrefcount(it) for it in [*files, *alone]]
    layer = [file for file, count in zip(files, counts, strict=True) if count > unwrapped]
    wrappers: list[Any] = []
    for _ in range(_MAX_DEPTH):
        if not layer:
            break
        known = {id(it) for it in [*files, *wrappers]}
        found = gc.get_referrers(*layer)
        # An object's attributes may be in a dictionary of their own.
        found += gc.get_referrers(*[it for it in found if type(it) is dict])
        layer = list({id(it): it for it in found if _wraps(it) and id(it) not in known}.values())
        wrappers += layer
    for wrapper in reversed(wrappers):
        wrapper.close()


def _wraps(thing: object) -> bool:
    kind = type(thing)
    is_archive = kind.__module__ in ("zipfile", "tarfile") and hasattr(kind, "close")
    return is_archive or issubclass(kind, io.IOBase)
