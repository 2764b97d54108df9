"""tailcut, obstore and Grain in the exact order, through an outage and on four ranks in step.

    scripts/peers outages FOLDER [--cases outage stalls usual] [--seeds N] [--only TEXT]

Each rank takes batches of 32 samples of 16 KiB for a step of 100 ms, from a store with S3's usual
latencies and twice the bandwidth that the job needs. Every loader may hold 4,096 samples, which is
tailcut's default window. The peers give a request up after half a second, and retry for as long as
it takes. Utilisation counts from the first batch on. Memory is the most that a rank and its workers
had of their own, which leaves the page cache out.

- outage: the store answers 500 for a minute, three minutes into the run. All loaders run at once,
  each on its own prefix and link. The cache of a tenth is full before the run begins.
- stalls: 0.1% of requests take 15 to 20 s, and four ranks wait for each other after every step.
- usual: such ranks read one epoch of 110 KiB samples, with no fault and no limit on bandwidth.
  Processor time is that of all ranks with their workers and the cache's owner.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tests"))
os.environ["OMP_NUM_THREADS"] = "1"

import grain
import obstore
import tailcut.torch
import torch
import uvloop
from obstore.store import S3Store
from runs import Figures, apart, scratch, start
from store import Objects, Store, is_setting, key_of, variables
from torch.utils.data import DataLoader, DistributedSampler

BATCH, STEP, HELD = 32, 0.1, 4096
OUTAGE, STALLS = (180, 240), (0.001, 15, 20)

_fork = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Case:
    ranks: int
    steps: int
    samples: int = 1_000_000
    size: int = 16 << 10


CASES = {
    "outage": Case(1, 2600),
    "stalls": Case(4, 600),
    "usual": Case(4, 200, samples=4 * 200 * BATCH, size=110 << 10),
}


@dataclass(frozen=True)
class Rank:
    objects: Objects
    cache: Path
    rank: int
    ranks: int
    seed: int

    def loader(self, data: Any, sampler: Any = None, **settings: int) -> Iterable[int]:
        sampler = sampler or DistributedSampler(data, self.ranks, self.rank, seed=self.seed)
        return DataLoader(data, BATCH, sampler=sampler, collate_fn=len, **settings)

    def store(self) -> S3Store:
        wait = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1)}
        retry = {
            "max_retries": 10_000,
            "retry_timeout": timedelta(minutes=5),
            "backoff": wait | {"base": 2},
        }
        options = {"allow_http": True, "timeout": timedelta(seconds=0.5)}
        return S3Store(
            "bucket", prefix=self.objects.name, client_options=options, retry_config=retry
        )


class _Objects(torch.utils.data.Dataset[Any]):
    """One at a time for Grain's threads, and a batch side by side for a DataLoader's worker."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.store: S3Store | None = None

    def __len__(self) -> int:
        return self.rank.objects.count

    def __getitem__(self, index: int) -> Any:
        while True:
            # A body that times out is not retried.
            with suppress(obstore.exceptions.GenericError):
                return obstore.get(self.store, key_of(index)).bytes()

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if self.store is None:
            self.store, self.loop = self.rank.store(), uvloop.new_event_loop()
        return self.loop.run_until_complete(self._read_all(indices))

    async def _read_all(self, indices: list[int]) -> list[Any]:
        return await asyncio.gather(*map(self._read, indices))

    async def _read(self, index: int) -> Any:
        while True:
            with suppress(obstore.exceptions.GenericError):
                return await (await obstore.get_async(self.store, key_of(index))).bytes_async()


def _dataset(rank: Rank, share: float) -> tailcut.Dataset:
    room = int(rank.objects.count * rank.objects.size * share)
    return tailcut.Dataset(rank.objects.url, rank.cache, room, refresh="never")


def _tailcut(share: float, rank: Rank) -> Iterable[int]:
    data = _dataset(rank, share)
    sampler = tailcut.torch.Sampler(data, rank.ranks, rank.rank, seed=rank.seed, on_late="wait")
    return rank.loader(data, sampler, num_workers=2)


def _obstore(rank: Rank) -> Iterable[int]:
    return rank.loader(_Objects(rank), num_workers=4, prefetch_factor=HELD // BATCH // 4)


def _grain(rank: Rank) -> Iterable[int]:
    source = _Objects(rank)
    source.store = rank.store()
    own = grain.MapDataset.source(source).shuffle(rank.seed)[rank.rank :: rank.ranks]
    # Grain goes through its buffer of samples for each one, so most are held as batches.
    reading = grain.ReadOptions(num_threads=32, prefetch_buffer_size=HELD // 16)
    batches = own.to_iter_dataset(reading).batch(BATCH, batch_fn=len)
    held = HELD // 16 * 15 // BATCH
    return grain.experimental.ThreadPrefetchIterDataset(batches, prefetch_buffer_size=held)


def _memory(rank: Rank) -> Iterable[int]:
    return rank.loader(range(rank.objects.count), num_workers=2)


SHARES = {"tailcut": 2, "tailcut, a cache of a tenth": 0.1}
LOADERS: dict[str, Callable[[Rank], Iterable[int]]] = {
    "data in memory": _memory,
    **{name: partial(_tailcut, share) for name, share in SHARES.items()},
    "obstore": _obstore,
    "Grain": _grain,
}


def _family(process: int, threads: str | None = None) -> Iterator[int]:
    """By default the children of the main threads, which leaves the cache's owner out."""
    yield process
    for children in Path(f"/proc/{process}/task").glob(f"{threads or process}/children"):
        for child in children.read_text().split():
            yield from _family(int(child), threads)


def _processor_seconds() -> float:
    stats = (Path(f"/proc/{member}/stat").read_text() for member in _family(os.getpid(), "*"))
    ticks = (tick for stat in stats for tick in stat.rpartition(")")[2].split()[11:15])
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _own_bytes(process: int) -> int:
    with suppress(OSError):
        texts = [Path(f"/proc/{member}/smaps_rollup").read_text() for member in _family(process)]
        return sum(int(text.split("Private_Dirty:")[1].split()[0]) << 10 for text in texts if text)
    return 0


def _train(name: str, rank: Rank, case: str, barrier: Any, results: Any) -> None:
    waits, busy, asked, steps = [], 0.0, None, CASES[case].steps
    batches = iter(LOADERS[name](rank))
    for length in islice(batches, steps):
        assert length == BATCH
        if asked is None and case == "outage":
            rank.objects.set(outage=[time.monotonic() + seconds for seconds in OUTAGE])
        barrier.wait()
        got = time.monotonic()
        waits.append(got - (asked or got))
        time.sleep(STEP)
        asked = time.monotonic()
        busy += asked - got
    figures = {"utilisation": busy / (busy + sum(waits)), "wait": max(waits[steps // 4 :])}
    results.put(figures | {"processor": _processor_seconds()})
    barrier.wait()


def measure(home: Path, names: list[str], case: str, seed: int) -> dict[str, Figures]:
    """Runs these loaders at once."""
    ranks, samples, size = CASES[case].ranks, CASES[case].samples, CASES[case].size
    with Store() as store, ExitStack() as folders:
        os.environ.update(variables(store.endpoint))
        jobs = {}
        for name in names:
            objects, cache = store.objects(samples, size), folders.enter_context(scratch(home))
            jobs[name] = [Rank(objects, cache, rank, ranks, seed) for rank in range(ranks)]
            if share := SHARES.get(name):
                first = jobs[name][0]
                apart(lambda it=first, share=share: _dataset(it, share).warm(check=share > 1))
            link = 0 if case == "usual" else 2 * ranks * BATCH * size / STEP
            tail = STALLS if case == "stalls" else (0, 0, 0)
            objects.counts(reset=True)
            objects.set(usual_latency=True, link=link, tail=tail, seed=seed)
        results, running = {name: _fork.SimpleQueue() for name in names}, []
        barriers = {name: _fork.Barrier(ranks) for name in names}
        for name, job in jobs.items():
            train = partial(_train, name, case=case, barrier=barriers[name], results=results[name])
            running += [(name, start(partial(train, rank))) for rank in job]
        memory = dict.fromkeys(names, 0)
        while alive := [(name, process) for name, process in running if process.is_alive()]:
            for name, process in alive:
                memory[name] = max(memory[name], _own_bytes(process.pid))
            time.sleep(5)
        if any(process.exitcode for _, process in running):
            raise SystemExit("a rank failed")
    each = {name: [results[name].get() for _ in range(ranks)] for name in names}
    return {
        name: figures[0]
        | {"memory": memory[name] / 2**20, "processor": sum(it["processor"] for it in figures)}
        for name, figures in each.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs tailcut and its peers through stalls.")
    parser.add_argument("folder", type=Path, help="on a local disk, with 5 GiB free")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", default="", help="loaders that have this text")
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    gc.freeze()
    asked.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in LOADERS if asked.only in name]
    print("| case | loader | utilisation | longest wait after a quarter | memory | processor |")
    print("|---|---|---|---|---|---|")
    for case in asked.cases:
        apiece = [[name] for name in names if SHARES.get(name, 1) >= 1]
        for group in [names] if case == "outage" else apiece:
            runs = [measure(asked.folder, group, case, seed) for seed in range(asked.seeds)]
            for name in group:
                busy, wait, memory, processor = (
                    statistics.median(run[name][figure] for run in runs)
                    for figure in ("utilisation", "wait", "memory", "processor")
                )
                print(
                    f"| {case} | {name} | {busy:.3f} | {wait:.3f} s | {memory:.0f} MiB "
                    f"| {processor:.1f} s |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
