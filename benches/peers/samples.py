"""The sizes of the samples, each of which begins with its index."""

KIB, MIB = 1 << 10, 1 << 20
SIZES = {"3KiB": 3 * KIB, "110KiB": 110 * KIB, "3MiB": 3 * MIB}
SHARDS = 48
"""Divides by every count of workers that a loader is given."""


def index_of(data: bytes | memoryview, size: int) -> int:
    if len(data) != size:
        raise ValueError(f"a sample has {len(data)} bytes, and not {size}")
    return int.from_bytes(data[:8], "little")
