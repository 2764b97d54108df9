"""Each loader over the store, with the settings from which its best is chosen.

A loader yields lists of sample numbers, which its workers read out of the samples themselves.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grain
import litdata
import litdata.streaming.downloader
import obstore
import tailcut.torch
import torch
import uvloop
import webdataset
from corpus import Corpus, mosaic
from litdata.raw.indexer import FileIndexer, FileMetadata
from obstore.store import S3Store
from s3torchconnector import S3ClientConfig, S3MapDataset
from samples import SHARDS, index_of
from store import key_of
from torch.utils.data import DataLoader, RandomSampler

Settings = dict[str, Any]
Epoch = Callable[[int], Iterable[list[int]]]

# LitData has no option for this, and TLS would cost it processor time that the others are spared.
litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    endpoint: str
    cache: Path
    room: int
    """Bytes that the cache may take."""
    batch: int
    seed: int

    def numbers(self, payloads: Iterable[Any]) -> list[int]:
        return [index_of(payload, self.corpus.size) for payload in payloads]

    def shuffled(self, data: Any, collate: Callable[[Any], list[int]], settings: Settings) -> Epoch:
        sampler = RandomSampler(data, generator=torch.Generator().manual_seed(self.seed))
        loader = DataLoader(data, self.batch, sampler=sampler, collate_fn=collate, **settings)
        return lambda _: loader


def _tailcut(format: str, hedge_budget: str | None = None, **options: Any) -> Any:
    def open(job: Job, settings: Settings) -> Epoch:
        manifest, name = job.corpus.manifest(format), "data" if format == "files" else "bin"
        data = tailcut.Dataset(manifest, job.cache, job.room, hedge_budget=hedge_budget)
        sampler = tailcut.torch.Sampler(data, seed=job.seed, **options)

        def collate(samples: list[dict[str, Any]]) -> list[int]:
            return job.numbers(sample[name] for sample in samples)

        loader = DataLoader(data, job.batch, sampler=sampler, collate_fn=collate, **settings)

        def epoch(number: int) -> Iterable[list[int]]:
            sampler.set_epoch(number)
            return loader

        return epoch

    return open


def _own_loader(job: Job, settings: Settings) -> Epoch:
    def collate(samples: list[dict[str, Any]]) -> list[int]:
        return job.numbers(sample["data"] for sample in samples)

    data = tailcut.Dataset(job.corpus.manifest("files"), job.cache, job.room)
    return tailcut.Loader(data, job.batch, collate=collate, seed=job.seed).epoch


def _connector(job: Job, settings: Settings) -> Epoch:
    urls = [f"s3://bucket/files/{key_of(index)}" for index in range(job.corpus.count)]
    config = S3ClientConfig(force_path_style=True)
    data = S3MapDataset.from_objects(
        urls, region="us-east-1", endpoint=job.endpoint, s3client_config=config
    )

    # Or a worker would read one sample at a time. No thread starts before the fork.
    pool = ThreadPoolExecutor(job.batch)

    def collate(readers: list[Any]) -> list[int]:
        return job.numbers(pool.map(lambda reader: reader.read(), readers))

    return job.shuffled(data, collate, settings)


class _Concurrent(torch.utils.data.Dataset[Any]):
    """A batch's reads side by side, on a client and an event loop of each worker's own."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.store: S3Store | None = None

    def __len__(self) -> int:
        return self.job.corpus.count

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if self.store is None:
            self.store = S3Store("bucket", prefix="files", client_options={"allow_http": True})
            self.loop = uvloop.new_event_loop()
        return self.loop.run_until_complete(self._read_all(indices))

    async def _read_all(self, indices: list[int]) -> list[Any]:
        return await asyncio.gather(*map(self._read, indices))

    async def _read(self, index: int) -> memoryview:
        return memoryview(await (await obstore.get_async(self.store, key_of(index))).bytes_async())


def _obstore(job: Job, settings: Settings) -> Epoch:
    return job.shuffled(_Concurrent(job), job.numbers, settings)


class _Objects:
    """For Grain's threads, which read one each."""

    def __init__(self, job: Job) -> None:
        self.count = job.corpus.count
        self.store = S3Store("bucket", prefix="files", client_options={"allow_http": True})

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> memoryview:
        return memoryview(obstore.get(self.store, key_of(index)).bytes())


def _grain(job: Job, settings: Settings) -> Epoch:
    data = grain.MapDataset.source(_Objects(job)).shuffle(job.seed)
    batches = data.to_iter_dataset(grain.ReadOptions(**settings)).batch(
        job.batch, batch_fn=job.numbers
    )
    # Grain goes through its buffer for each sample, which must not be on the training's thread.
    return lambda _: grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=128)


def _litdata_files(job: Job, settings: Settings) -> Epoch:
    class Known(FileIndexer):
        def build_or_load_index(self, root: str, *_: Any) -> list[FileMetadata]:
            size, indices = job.corpus.size, range(job.corpus.count)
            return [FileMetadata(f"s3://bucket/files/{key_of(index)}", size) for index in indices]

    data = litdata.StreamingRawDataset(
        "s3://bucket/files", str(job.cache), Known(), hedge_delay=0.1, max_concurrent_downloads=64
    )
    return job.shuffled(data, job.numbers, settings)


def _webdataset(job: Job, settings: Settings) -> Epoch:
    urls = [f"{job.endpoint}/bucket/tar/{shard:03}.tar" for shard in range(SHARDS)]
    data = webdataset.WebDataset(urls, shardshuffle=SHARDS, seed=job.seed)
    buffer = min(1000, job.corpus.count // 16)

    def collate(samples: list[dict[str, Any]]) -> list[int]:
        return job.numbers(sample["bin"] for sample in samples)

    loader = DataLoader(data.shuffle(buffer), job.batch, collate_fn=collate, **settings)
    return lambda _: loader


def _mosaic(job: Job, settings: Settings) -> Epoch:
    data = mosaic.StreamingDataset(
        remote="s3://bucket/mds",
        local=str(job.cache),
        cache_limit=job.room if job.room < job.corpus.bytes else None,
        predownload=job.corpus.count // 16,
        batch_size=job.batch,
        shuffle=True,
        shuffle_seed=job.seed,
        # Its default, of 262,144 samples or more, would need all of these shards for one batch.
        shuffle_block_size=job.corpus.count // 8,
    )
    # Forked workers would share the connection that fetched its index, and mix up their answers.
    data.streams[0]._downloader._s3_client.close()

    def collate(samples: list[dict[str, Any]]) -> list[int]:
        return job.numbers(sample["data"] for sample in samples)

    loader = DataLoader(data, job.batch, collate_fn=collate, **settings)
    return lambda _: loader


def _litdata_chunks(job: Job, settings: Settings) -> Epoch:
    data = litdata.StreamingDataset(
        "s3://bucket/litdata",
        str(job.cache),
        shuffle=True,
        seed=job.seed,
        max_cache_size=job.room,
        max_pre_download=4,
    )
    loader = litdata.StreamingDataLoader(
        data, batch_size=job.batch, collate_fn=job.numbers, **settings
    )
    return lambda _: loader


def _memory(job: Job, settings: Settings) -> Epoch:
    return job.shuffled(range(job.corpus.count), list, settings)


def _workers(count: int, ahead: int, in_order: bool = True) -> Settings:
    return {"num_workers": count, "prefetch_factor": ahead, "in_order": in_order}


def _threads(count: int, ahead: int) -> Settings:
    return {"num_threads": count, "prefetch_buffer_size": ahead}


@dataclass(frozen=True)
class Loader:
    open: Callable[[Job, Settings], Epoch]
    settings: list[Settings] = field(default_factory=lambda: [_workers(2, 2)])
    """The likeliest first, since the others are given up as soon as they cannot beat it."""
    shuffles_fully: bool = True
    format: str = "files"


CEILING = "no reads at all"
OWN_LOADER = "tailcut, no DataLoader"
FILES = {
    "tailcut": Loader(_tailcut("files")),
    OWN_LOADER: Loader(_own_loader, [{}]),
    "s3torchconnector": Loader(_connector, [_workers(16, 8)]),
    "s3torchconnector, out of order": Loader(
        _connector, [_workers(16, 8, False), _workers(4, 32, False)]
    ),
    "obstore": Loader(_obstore, [_workers(16, 8), _workers(4, 32)]),
    "obstore, out of order": Loader(_obstore, [_workers(16, 8, False), _workers(4, 32, False)]),
    "Grain": Loader(_grain, [_threads(128, 2048), _threads(128, 256)]),
    "LitData files, hedged, out of order": Loader(
        _litdata_files, [_workers(16, 8, False), _workers(4, 32, False)]
    ),
}
SHARDED = {
    "tailcut, tar": Loader(_tailcut("tar"), format="tar"),
    "tailcut, tar, block shuffle": Loader(
        _tailcut("tar", shuffle="blocks"), shuffles_fully=False, format="tar"
    ),
    "WebDataset": Loader(_webdataset, [_workers(2, 64), _workers(8, 16, False)], False, "tar"),
    "Mosaic Streaming": Loader(_mosaic, [_workers(2, 64), _workers(4, 32)], False, "mds"),
    "LitData chunks": Loader(_litdata_chunks, [_workers(2, 64), _workers(4, 32)], False, "litdata"),
}
REMEDIES = {
    "tailcut, prefetch alone": Loader(_tailcut("files", "0%", on_late="wait")),
    "tailcut, with hedges": Loader(_tailcut("files", on_late="wait")),
    "tailcut, with hedges and swaps": Loader(_tailcut("files", on_late="swap")),
}
WITH_A_CACHE = ("tailcut", "tailcut, tar, block shuffle", "Mosaic Streaming", "LitData chunks")
LOADERS = {CEILING: Loader(_memory), **FILES, **SHARDED, **REMEDIES}
PEERS = [name for name in [*FILES, *SHARDED] if not name.startswith("tailcut")]
