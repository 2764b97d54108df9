"""Reading what is on the local disk already, in batches, on one thread."""

import os
import random
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import litdata
import lmdb
import references
import tailcut
import webdataset
from corpus import Corpus
from epochs import batch_size, corpus_of
from runs import Figures
from store import key_of

SECONDS = 1.5
# Takes an epoch's batches of indices, which a reader with a shuffle of its own only counts.
Read = Callable[[list[list[int]]], Iterable[list[bytes]]]


def fill_cache(corpus: Corpus) -> None:
    if _dataset(corpus, False).warm()["resident"] != corpus.count:
        raise RuntimeError("the cache did not take every sample")


def _dataset(corpus: Corpus, mmap: bool) -> tailcut.Dataset:
    return tailcut.Dataset(corpus.folder / "plain", corpus.folder / "cache", "4GiB", mmap=mmap)


def _tailcut(corpus: Corpus, mmap: bool = False) -> Read:
    data = _dataset(corpus, mmap)
    return lambda batches: ([it["data"] for it in data.__getitems__(batch)] for batch in batches)


def _lmdb(corpus: Corpus, cold: bool) -> Read:
    # Reading ahead brings a large value in one piece, and wastes the disk's time on small ones.
    ahead = not cold or corpus.size > 1 << 16
    db = lmdb.open(str(corpus.folder / "lmdb"), readonly=True, lock=False, readahead=ahead)
    get, keys = db.begin().get, [key_of(index).encode() for index in range(corpus.count)]
    return lambda batches: ([get(keys[index]) for index in batch] for batch in batches)


def _plain(corpus: Corpus) -> Read:
    paths = [str(corpus.folder / "plain" / key_of(index)) for index in range(corpus.count)]

    def read(index: int) -> bytes:
        with open(paths[index], "rb", buffering=0) as file:
            return file.read()

    return lambda batches: (list(map(read, batch)) for batch in batches)


def _mosaic(corpus: Corpus) -> Read:
    data = references.LocalDataset(str(corpus.folder / "mds"))
    return lambda batches: ([bytes(data[index]["data"]) for index in batch] for batch in batches)


def _in_its_own_order(data: Iterable[Any], field: str | None = None) -> Read:
    def read(batches: list[list[int]]) -> Iterator[list[bytes]]:
        # LitData's iterator starts again whenever `iter` is called on it, as `islice` would.
        samples = (bytes(sample[field] if field else sample) for sample in data)
        return iter(lambda: list(islice(samples, len(batches[0]))), [])

    return read


def _litdata(corpus: Corpus) -> Read:
    return _in_its_own_order(litdata.StreamingDataset(str(corpus.folder / "litdata"), shuffle=True))


def _webdataset(corpus: Corpus) -> Read:
    paths = sorted(map(str, (corpus.folder / "tar").iterdir()))
    return _in_its_own_order(webdataset.WebDataset(paths, shardshuffle=len(paths)), "bin")


# Each with the folder that it reads. The flag says that this is out of the page cache.
READERS: dict[str, tuple[str, Callable[[Corpus, bool], Read]]] = {
    "tailcut": ("cache/data", lambda corpus, _: _tailcut(corpus)),
    "tailcut, `mmap`": ("cache/data", lambda corpus, _: _tailcut(corpus, mmap=True)),
    "py-lmdb": ("lmdb", _lmdb),
    "plain files": ("plain", lambda corpus, _: _plain(corpus)),
    "LitData, its own shuffle": ("litdata", lambda corpus, _: _litdata(corpus)),
    "Mosaic Streaming, at random": ("mds", lambda corpus, _: _mosaic(corpus)),
    "WebDataset, in sequence": ("tar", lambda corpus, _: _webdataset(corpus)),
}


def _leave_the_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(home: Path, kind: str, size: str, loader: str, seed: int) -> Figures:
    """`kind` is `in memory`, for as many epochs as fit the time, or `on disk`, for one."""
    corpus, cold = corpus_of(home, size, stepped=False), kind == "on disk"
    folder, open_reader = READERS[loader]
    read, draw, batch = open_reader(corpus, cold), random.Random(seed), batch_size(corpus.size)

    def epoch() -> float:
        order = draw.sample(range(corpus.count), corpus.count)
        batches = [order[start : start + batch] for start in range(0, corpus.count, batch)]
        began = time.perf_counter()
        served = sum(map(len, read(batches)))
        seconds = time.perf_counter() - began
        if served != corpus.count:
            raise RuntimeError(f"{loader} served {served} of {corpus.count} samples")
        return seconds

    if cold:
        _leave_the_page_cache(corpus.folder / folder)
        return {"rate": corpus.count / epoch()}
    epoch()
    times = [epoch()]
    while sum(times) < SECONDS:
        times.append(epoch())
    return {"rate": corpus.count * len(times) / sum(times)}
