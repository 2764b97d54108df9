"""The benchmark's datasets, and the plain download that `warm` is compared with."""

import base64
import gc
import http.client
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.parquet
import references
import tailcut
from store import Store

KIB, MIB = 1 << 10, 1 << 20
LARGE = 110 * KIB
SHARDS = 16
ROW_GROUP = 100
"""Rows, as Hugging Face's datasets writes images."""
DOWNLOAD_THREADS, DOWNLOAD_RANGE = 32, 8 * MIB


def _table(payloads: list[bytes]) -> pyarrow.Table:
    return pyarrow.table({"data": payloads})


def _write_files(path: Path, payloads: list[bytes]) -> None:
    path.mkdir()
    for row, payload in enumerate(payloads):
        (path / f"{row:06}.jpg").write_bytes(payload)


def _write_tar(path: Path, payloads: list[bytes]) -> None:
    samples = ({"__key__": f"{row:06}", "jpg": data} for row, data in enumerate(payloads))
    references.write_webdataset(path, samples)


def _write_npy(path: Path, payloads: list[bytes]) -> None:
    numpy.save(path, numpy.frombuffer(b"".join(payloads), "uint8").reshape(len(payloads), -1))


def _write_mds(path: Path, payloads: list[bytes]) -> None:
    with references.MDSWriter(out=str(path), columns={"data": "bytes"}) as writer:
        for payload in payloads:
            writer.write({"data": payload})


WRITERS: dict[str, tuple[str, Callable[[Path, list[bytes]], object]]] = {
    "files": ("", _write_files),
    "webdataset": (".tar", _write_tar),
    "tfrecord": (".tfrecord", references.write_tfrecord),
    "ffrecord": (".ffr", references.write_ffrecord),
    "jsonl": (".jsonl", lambda path, lines: path.write_bytes(b"\n".join(lines) + b"\n")),
    "npy": (".npy", _write_npy),
    "tokens": (".bin", lambda path, payloads: path.write_bytes(b"".join(payloads))),
    "mds": ("", _write_mds),
    "arrow": (
        ".arrow",
        lambda path, payloads: references.write_arrow(path, _table(payloads), "stream", ROW_GROUP),
    ),
    "parquet": (
        ".parquet",
        lambda path, payloads: pyarrow.parquet.write_table(
            _table(payloads), path, row_group_size=ROW_GROUP
        ),
    ),
}


def write_shard(folder: Path, format: str, number: int, payloads: list[bytes]) -> None:
    ending, write = WRITERS[format]
    folder.mkdir(exist_ok=True)
    write(folder / f"{number:03}{ending}", payloads)


def reading(format: str, size: int) -> dict[str, Any]:
    """The options that open samples of this size."""
    tokens = {"dtype": "uint16", "sequence_length": size // 2} if format == "tokens" else {}
    return {"format": format, **tokens}


def document(size: int) -> bytes:
    """A sample of random text that every format can hold, JSON Lines included."""
    return b'{"text":"%s"}' % base64.b64encode(os.urandom(size))[: size - len('{"text":""}')]


@dataclass(frozen=True)
class Shards:
    url: str
    manifest: Path
    paths: list[Path]
    samples: int

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)


@dataclass
class Bench:
    store: Store
    disk: Path
    scale: float
    runs: int

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder on the disk, with the store's log emptied too."""
        with tempfile.TemporaryDirectory(dir=self.disk, ignore_cleanup_errors=True) as folder:
            self.store.take_reads()
            yield Path(folder)
            # A cache that is still open may write while its folder is deleted.
            gc.collect()

    def shards(self, format: str, size: int = LARGE, total: int = 1024 * MIB) -> Shards:
        """Samples that hardly compress, which are written when they are first asked for."""
        name, rows = f"{format}-{size}-{total}", max(1, round(self.scale * total / SHARDS / size))
        folder, manifest = self.store.root / name, self.disk / f"{name}.manifest"
        if not folder.exists():
            sample = document if format == "jsonl" else numpy.random.default_rng(0).bytes
            payloads = [sample(size) for _ in range(rows)]
            write_shard(folder, format, 0, payloads)
            (first,) = folder.iterdir()
            for number in range(1, SHARDS):
                shutil.copy(first, first.with_stem(f"{number:03}"))
            data = tailcut.Dataset(self.store.url(folder), cache_size=0, **reading(format, size))
            data.save_manifest(manifest)
        return Shards(self.store.url(folder), manifest, sorted(folder.iterdir()), SHARDS * rows)

    def discard(self, shards: Shards) -> None:
        shutil.rmtree(shards.paths[0].parent)


def download(store: Store, paths: list[Path], folder: Path | None) -> None:
    """Reads shards in parallel ranges, over connections that are kept open, into any `folder`."""
    local = threading.local()

    def fetch(path: Path, start: int) -> None:
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection("127.0.0.1", store.port)
            local.buffer = memoryview(bytearray(MIB))
        wanted = {"Range": f"bytes={start}-{start + DOWNLOAD_RANGE - 1}"}
        local.connection.request("GET", store.http_path(path), headers=wanted)
        response = local.connection.getresponse()
        if response.status != 206:
            raise OSError(f"the store answered {response.status} for {path.name}")
        with open(folder / path.name if folder else os.devnull, "r+b") as file:
            file.seek(start)
            while count := response.readinto(local.buffer):
                file.write(local.buffer[:count])

    for file in (folder / path.name for path in paths if folder):
        file.touch()
    ranges = [(p, start) for p in paths for start in range(0, p.stat().st_size, DOWNLOAD_RANGE)]
    # By offset, so that the threads write to different files and do not wait for one's lock.
    ranges.sort(key=lambda piece: piece[1])
    with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
        list(pool.map(fetch, *zip(*ranges, strict=True)))
