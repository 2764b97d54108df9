"""Compares a dataset with a reference reader's samples, by every way that a sample can come."""

import math
import random
import subprocess
import sys
from decimal import Decimal

import numpy
import tailcut


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def rows(shard, samples):
    """Pairs of key and fields, for the formats whose keys are row numbers."""
    return [(f"{shard.name}#{row}", fields) for row, fields in enumerate(samples)]


def strict(value):
    """A form in which 1, 1.0 and True differ, as do time zones and dtypes, and NaN equals NaN."""
    if isinstance(value, dict):
        return {name: strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [strict(item) for item in value]
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    if isinstance(value, float | Decimal):
        return repr(value)
    return type(value), value.isoformat() if hasattr(value, "isoformat") else value


def compare(location, expected, caches, store=None, view=None, **options):
    """`expected` has a key and fields for each sample. `view` is applied to tailcut's samples."""
    assert expected
    wanted = [
        strict({"__key__": key, "__index__": index, **fields})
        for index, (key, fields) in enumerate(expected)
    ]
    in_order = list(range(len(wanted)))
    shuffled = random.Random(0).sample(in_order, len(in_order))

    def opened(location, name, size):
        data = tailcut.Dataset(location, caches / name, size, view, hedge_budget=0, **options)
        assert list(data.keys()) == [key for key, _ in expected]
        return data

    def read(data, order, batch):
        for start in range(0, len(order), batch):
            indices = order[start : start + batch]
            samples = data.__getitems__(indices) if batch > 1 else [data[indices[0]]]
            for index, sample in zip(indices, samples, strict=True):
                assert strict(sample) == wanted[index]

    uncached = opened(location, "none", 0)
    read(uncached, in_order, 64)
    read(uncached, shuffled[:20], 1)

    # Indexing may keep what it reads. From a manifest, every sample has to be fetched.
    manifest = caches / "manifest"
    uncached.save_manifest(manifest)
    fetched = opened(manifest, "fetched", "256MiB")
    read(fetched, shuffled, 16)

    warmed = opened(location, "warmed", "256MiB")
    assert warmed.warm()["resident"] == len(wanted)
    if store:
        store.take_reads()
    read(warmed, shuffled, 64)
    read(warmed, in_order, 1)
    if store:
        assert store.take_reads() == []


def command(*arguments, status=0):
    done = subprocess.run(
        [sys.executable, "-m", "tailcut", *map(str, arguments)], capture_output=True, timeout=60
    )
    assert done.returncode == status, done.stderr.decode()
    return done
