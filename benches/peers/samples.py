"""Samples that say which they are, and cost nothing to keep."""

import random

KIB, MIB = 1 << 10, 1 << 20
SIZES = {"3KiB": 3 * KIB, "110KiB": 110 * KIB, "3MiB": 3 * MIB}
SHARDS = 48
"""Divides by every count of workers that a loader is given."""

_NOISE = memoryview(random.Random(0).randbytes(4 * MIB))


def key(index: int) -> str:
    return f"{index:08}"


def payload(index: int, size: int) -> bytes:
    start = index * 4099 % MIB
    return b"".join((index.to_bytes(8, "little"), _NOISE[start : start + size - 8]))


def index_of(data: bytes | memoryview, size: int) -> int:
    if len(data) != size:
        raise ValueError(f"a sample has {len(data)} bytes, and not {size}")
    return int.from_bytes(data[:8], "little")
