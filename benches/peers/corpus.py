"""One set of samples, in the format of each loader."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import litdata.streaming
import lmdb
import references
import tailcut
from bucket import Bucket
from samples import SHARDS
from store import content, key_of, variables

# `references` has loaded Mosaic's packages without their own __init__, which needs Transformers.
mosaic = importlib.import_module("streaming.base.dataset")


@dataclass(frozen=True)
class Corpus:
    home: Path
    count: int
    size: int

    @property
    def folder(self) -> Path:
        return self.home / f"{self.count}x{self.size}"

    @property
    def bytes(self) -> int:
        return self.count * self.size

    def stored_bytes(self, format: str) -> int:
        """With the format's headers, which add a half to a tar of 3 KiB samples."""
        return sum(path.stat().st_size for path in (self.folder / format).glob("*")) or self.bytes

    def manifest(self, format: str) -> Path:
        return self.folder / f"{format}.manifest"

    @contextmanager
    def bucket(self) -> Iterator[Bucket]:
        """Starts the store, and points every client in this process at it."""
        with Bucket(self.folder, self.count, self.size) as bucket:
            os.environ.update(variables(bucket.endpoint), S3_ENDPOINT_URL=bucket.endpoint)
            yield bucket

    def write(self, *formats: str) -> None:
        """Writes those that an earlier run has not."""
        for format in formats:
            if not (self.folder / format).exists():
                draft = self.folder / f"{format}.{os.getpid()}"
                draft.mkdir(parents=True)
                getattr(self, f"_write_{format}")(draft)
                draft.rename(self.folder / format)

    def index(self) -> None:
        """The peers' indexes come with their formats, or as a list of keys."""
        with self.bucket():
            for format in ("files", "tar"):
                if not self.manifest(format).exists():
                    data = tailcut.Dataset(f"s3://bucket/{format}", cache_size=0)
                    data.save_manifest(self.manifest(format))

    def _payloads(self) -> Iterator[tuple[int, "bytes"]]:
        return ((index, content(index, self.size)) for index in range(self.count))

    def _write_tar(self, folder: Path) -> None:
        rows = self.count // SHARDS
        for shard in range(SHARDS):
            indices = range(shard * rows, (shard + 1) * rows)
            samples = ({"__key__": key_of(at), "bin": content(at, self.size)} for at in indices)
            references.write_webdataset(folder / f"{shard:03}.tar", samples)

    def _write_mds(self, folder: Path) -> None:
        # Each row has an offset and a length beside it, and each shard a header.
        limit = self.count // SHARDS * (self.size + 8) + 1024
        columns = {"data": "bytes"}
        with references.MDSWriter(out=str(folder), columns=columns, size_limit=limit) as writer:
            for _, data in self._payloads():
                writer.write({"data": data})

    def _write_litdata(self, folder: Path) -> None:
        writer = litdata.streaming.Cache(str(folder), chunk_size=self.count // SHARDS)
        for index, data in self._payloads():
            writer[index] = data
        writer.done()
        writer.merge()

    def _write_lmdb(self, folder: Path) -> None:
        with lmdb.open(str(folder), map_size=4 * self.bytes) as db, db.begin(write=True) as writing:
            for index, data in self._payloads():
                writing.put(key_of(index).encode(), data, append=True)

    def _write_plain(self, folder: Path) -> None:
        for index, data in self._payloads():
            (folder / key_of(index)).write_bytes(data)
