"""tailcut, obstore and Grain in the exact order, through an outage and through rare long stalls.

    scripts/peers outages FOLDER [--cases outage stalls] [--seeds N] [--only TEXT]

Each rank takes batches of 32 samples of 16 KiB for a step of 100 ms, from a store with S3's usual
latencies and twice the bandwidth that the job needs. Every loader may hold 4,096 samples, which is
tailcut's default window. The peers give a request up after half a second, and retry for as long as
it takes. Utilisation counts from the first batch on. Memory is the most that a rank and its workers
had of their own, which leaves the page cache out.

- outage: the store answers 500 for a minute, three minutes into the run. All loaders run at once,
  each on its own prefix and link. The cache of a tenth is full before the run begins.
- stalls: 0.1% of requests take 15 to 20 s, and four ranks wait for each other after every step.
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

SAMPLES, SIZE, BATCH, STEP, HELD = 1_000_000, 16 << 10, 32, 0.1, 4096
OUTAGE, OUTAGE_STEPS = (180, 240), 2600
STALLS, STALL_STEPS, RANKS = (0.001, 15, 20), 600, 4

_fork = multiprocessing.get_context("fork")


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
        return SAMPLES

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
    return tailcut.Dataset(
        rank.objects.url, rank.cache, int(SAMPLES * SIZE * share), refresh="never"
    )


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
    reading = grain.ReadOptions(num_threads=32, prefetch_buffer_size=HELD)
    return own.to_iter_dataset(reading).batch(BATCH, batch_fn=len)


def _memory(rank: Rank) -> Iterable[int]:
    return rank.loader(range(SAMPLES), num_workers=2)


SHARES = {"tailcut": 2, "tailcut, a cache of a tenth": 0.1}
LOADERS: dict[str, Callable[[Rank], Iterable[int]]] = {
    "data in memory": _memory,
    **{name: partial(_tailcut, share) for name, share in SHARES.items()},
    "obstore": _obstore,
    "Grain": _grain,
}


def _family(process: int) -> Iterator[int]:
    yield process
    for child in Path(f"/proc/{process}/task/{process}/children").read_text().split():
        yield from _family(int(child))


def _own_bytes(process: int) -> int:
    with suppress(OSError):
        texts = [Path(f"/proc/{member}/smaps_rollup").read_text() for member in _family(process)]
        return sum(int(text.split("Private_Dirty:")[1].split()[0]) << 10 for text in texts if text)
    return 0


def _train(name: str, rank: Rank, steps: int, barrier: Any, results: Any) -> None:
    waits, busy, asked = [], 0.0, None
    for length in islice(LOADERS[name](rank), steps):
        assert length == BATCH
        if asked is None and steps == OUTAGE_STEPS:
            rank.objects.set(outage=[time.monotonic() + seconds for seconds in OUTAGE])
        barrier.wait()
        got = time.monotonic()
        waits.append(got - (asked or got))
        time.sleep(STEP)
        asked = time.monotonic()
        busy += asked - got
    results.put({"utilisation": busy / (busy + sum(waits)), "wait": max(waits[steps // 4 :])})


def measure(home: Path, names: list[str], case: str, seed: int) -> dict[str, Figures]:
    """Runs these loaders at once."""
    ranks, steps = (1, OUTAGE_STEPS) if case == "outage" else (RANKS, STALL_STEPS)
    with Store() as store, ExitStack() as folders:
        os.environ.update(variables(store.endpoint))
        jobs = {}
        for name in names:
            objects, cache = store.objects(SAMPLES, SIZE), folders.enter_context(scratch(home))
            jobs[name] = [Rank(objects, cache, rank, ranks, seed) for rank in range(ranks)]
            if share := SHARES.get(name):
                first = jobs[name][0]
                apart(lambda it=first, share=share: _dataset(it, share).warm(check=share > 1))
            link, tail = 2 * ranks * BATCH * SIZE / STEP, STALLS if case == "stalls" else (0, 0, 0)
            objects.counts(reset=True)
            objects.set(usual_latency=True, link=link, tail=tail, seed=seed)
        results, running = {name: _fork.SimpleQueue() for name in names}, []
        barriers = {name: _fork.Barrier(ranks) for name in names}
        for name, job in jobs.items():
            train = partial(
                _train, name, steps=steps, barrier=barriers[name], results=results[name]
            )
            running += [(name, start(partial(train, rank))) for rank in job]
        memory = dict.fromkeys(names, 0)
        while alive := [(name, process) for name, process in running if process.is_alive()]:
            for name, process in alive:
                memory[name] = max(memory[name], _own_bytes(process.pid))
            time.sleep(5)
        if any(process.exitcode for _, process in running):
            raise SystemExit("a rank failed")
    return {name: results[name].get() | {"memory": memory[name] / 2**20} for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs tailcut and its peers through stalls.")
    parser.add_argument("folder", type=Path, help="on a local disk, with 5 GiB free")
    parser.add_argument(
        "--cases", nargs="+", choices=["outage", "stalls"], default=["outage", "stalls"]
    )
    parser.add_argument("--only", default="", help="loaders that have this text")
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    warnings.filterwarnings("ignore", "This DataLoader will create")
    gc.freeze()
    asked.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in LOADERS if asked.only in name]
    print("| case | loader | utilisation | longest wait after the first quarter | memory |")
    print("|---|---|---|---|---|")
    for case in asked.cases:
        apiece = [[name] for name in names if SHARES.get(name, 1) >= 1]
        for group in [names] if case == "outage" else apiece:
            runs = [measure(asked.folder, group, case, seed) for seed in range(asked.seeds)]
            for name in group:
                busy, wait, memory = (
                    statistics.median(run[name][figure] for run in runs)
                    for figure in ("utilisation", "wait", "memory")
                )
                print(
                    f"| {case} | {name} | {busy:.3f} | {wait:.3f} s | {memory:.0f} MiB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
