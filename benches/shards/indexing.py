"""The goals for indexing."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tailcut
from measuring import Row, command, expect, measure, medians
from workload import KIB, LARGE, MIB, Bench, Shards, document, download, write_shard

# JSON Lines also with lines of 100 bytes, where the work for each sample is all that counts.
SIZES = {
    "jsonl": (100, 3 * KIB, LARGE),
    "webdataset": (3 * KIB, LARGE),
    "tfrecord": (3 * KIB, LARGE),
}


def _index(shards: Shards, size: str, cache: Path) -> object:
    data = tailcut.Dataset(shards.url, cache, size)
    expect(len(data), shards.samples)
    return data


def speed(bench: Bench) -> Iterator[Row]:
    for format, size in [(name, size) for name, sizes in SIZES.items() for size in sizes]:
        shards = bench.shards(format, size)
        read, alone, downloaded, kept = medians(
            bench,
            lambda _, shards=shards: download(bench.store, shards.paths, None),
            partial(_index, shards, "0"),
            partial(download, bench.store, shards.paths),
            partial(_index, shards, "4GiB"),
        )
        case = f"indexing `{format}`, samples of {size:,} bytes"
        for how, ours in (("with no cache", alone), ("and caching them", kept)):
            measured = f"{ours.seconds / read.seconds:.2f} ({ours.seconds:.2f} s)"
            met = ours.seconds <= 2 * read.seconds
            yield Row(f"{case}, {how}", "twice the time to read the bytes", measured, met)
        measured = f"{kept.seconds / downloaded.seconds:.2f} ({downloaded.seconds:.2f} s)"
        yield Row("the same over a download to the disk", "", measured, None)
        bench.discard(shards)


def again(bench: Bench) -> Iterator[Row]:
    """On another node, which has only the manifest. The times include starting the command."""
    folder, manifest = bench.store.root / "growing", bench.disk / "growing.manifest"
    lines = [document(3 * KIB) for _ in range(max(1, round(bench.scale * 50 * MIB / (3 * KIB))))]

    def index(output: Path, cache: Path) -> None:
        command(cache, "index", bench.store.url(folder), "-o", output)

    def from_the_manifest(cache: Path) -> None:
        index(shutil.copy(manifest, cache / "manifest"), cache / "cache")

    for number in range(19):
        write_shard(folder, "jsonl", number, lines)
    measure(bench, partial(index, manifest))
    write_shard(folder, "jsonl", 19, lines)
    whole, added = medians(
        bench, lambda it: index(it / "manifest", it / "cache"), from_the_manifest
    )
    read, time = added.bytes / whole.bytes, added.seconds / whole.seconds
    measured = f"{read:.3f} of the bytes, {time:.2f} of the time ({added.seconds:.2f} s)"
    yield Row(
        "indexing after one shard in 20 is added", "0.05 of the bytes", measured, read <= 0.05
    )
    shutil.rmtree(folder)
