"""Measures the Python package against its goals, and prints a Markdown table.

    python benches/pytorch.py [--seeds N]

It needs PyTorch and an installed release wheel, and starts its own store on loopback.

Utilisation is measured through a stock `DataLoader` with two workers. The eight ranks run once,
with `window=128` so that the owner is killed while reads are in flight.
"""

import argparse
import gc
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tailcut
from tailcut.torch import Sampler
from torch.utils.data import DataLoader, Dataset, DistributedSampler

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python/tests"))
from processes import PATIENCE, Child, fork, private_bytes
from store import Objects, Store, content, is_setting, key_of, variables

SAMPLES, SIZE, BATCH, STEP, WORKERS, RANKS = 6400, 16 << 10, 32, 0.05, 2, 8
LATENCY, TAIL, SICK, SICK_SECONDS = (0.03, 0.05), (0.01, 1, 2), 13, 5
SETTINGS: dict[str, dict[str, Any]] = {
    "default settings": {},
    "`deadline=200ms`, `max_replace=0.5%`": {"deadline": "200ms", "max_replace": "0.5%"},
}
FEW_KEYS, MANY_KEYS = 20_000, 2_000_000
MIB = 1 << 20

# What is measured, its goal, the measurement, and whether that meets the goal.
Row = tuple[str, str, str, bool]


@contextmanager
def cold_cache() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="tailcut-bench-", ignore_cleanup_errors=True) as path:
        yield path


def utilisation(data: Any, sampler: Any) -> float:
    """The share of the time, from the first batch to the end of the last step, spent in steps."""
    steps = []
    for _ in DataLoader(data, BATCH, sampler=sampler, num_workers=WORKERS):
        began = time.perf_counter()
        time.sleep(STEP)
        steps.append((began, time.perf_counter()))
    assert len(steps) == SAMPLES // BATCH
    return sum(end - began for began, end in steps) / (steps[-1][1] - steps[0][0])


def in_memory(seed: int) -> float:
    data: Any = [
        {"__key__": key_of(index), "__index__": index, "data": content(index, SIZE)}
        for index in range(SAMPLES)
    ]
    return utilisation(data, DistributedSampler(data, 1, 0, seed=seed))


def through_tailcut(objects: Objects, cache: str, seed: int, settings: dict[str, Any]) -> float:
    data = tailcut.Dataset(objects.url, cache)
    return utilisation(data, Sampler(data, seed=seed, **settings))


def stalls(store: Store, seeds: int) -> Iterator[Row]:
    ceilings, measured = [], {name: [] for name in SETTINGS}
    # Interleaved, so that a busy spell of the machine does not fall on one of them alone.
    for seed in range(seeds):
        ceilings.append(Child(in_memory, seed).result())
        sick = random.Random(seed).sample(range(SAMPLES), SICK)
        faults = {"latency": LATENCY, "tail": TAIL, "slow": sick, "slow_seconds": SICK_SECONDS}
        for name, settings in SETTINGS.items():
            objects = store.objects(SAMPLES, SIZE, seed=seed, **faults)
            with cold_cache() as cache:
                run = Child(through_tailcut, objects, cache, seed, settings)
                measured[name].append(run.result())
    ceiling = statistics.median(ceilings)
    for name, runs in measured.items():
        median = statistics.median(runs)
        yield (
            f"utilisation under tail and sick reads, {name}",
            f"within 0.02 of {ceiling:.3f}, the loop over data in memory",
            f"{median:.3f} ({min(runs):.3f} to {max(runs):.3f})",
            median >= ceiling - 0.02,
        )


def one_rank(objects: Objects, cache: str, rank: int, midway: Any) -> int:
    data = tailcut.Dataset(objects.url, cache)
    # A short window, so that the kill falls among reads and not after the last of them.
    sampler = Sampler(data, RANKS, rank, window=4 * BATCH)
    loader = DataLoader(data, BATCH, sampler=sampler, num_workers=WORKERS, collate_fn=list)
    right = 0
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            right += sum(map(objects.is_right, batch))
            if (epoch, step) == (0, len(loader) // 3):
                midway.set()
            time.sleep(STEP)
    return right


def takeover(store: Store) -> Iterator[Row]:
    objects, midway = store.objects(SAMPLES, SIZE, latency=LATENCY), fork.Event()
    with cold_cache() as cache:
        ranks = [Child(one_rank, objects, cache, rank, midway) for rank in range(RANKS)]
        assert midway.wait(PATIENCE)
        os.kill(Child(lambda: tailcut.Cache(cache).status()["owner"]).result(), signal.SIGKILL)
        fetched, failed = len(objects.reads()) / SAMPLES, 0
        for rank in ranks:
            try:
                failed += rank.result() != 2 * SAMPLES // RANKS
            except (AssertionError, EOFError) as error:
                print(f"a rank failed: {error}", file=sys.stderr)
                rank.kill()
                failed += 1
    reads = objects.reads().total() / SAMPLES
    yield (
        f"{RANKS} ranks over two epochs, the owner killed with {fetched:.0%} fetched",
        "no rank fails; at most 1.1 reads a sample",
        f"{failed} failed; {reads:.3f} reads a sample",
        failed == 0 and reads <= 1.1,
    )


class Walk(Dataset[int]):
    """Each item is its worker's private memory, after a walk over all of the index."""

    def __init__(self, data: tailcut.Dataset) -> None:
        self.data = data

    def __len__(self) -> int:
        return WORKERS

    def __getitem__(self, item: int) -> int:
        assert sum(1 for _ in self.data.keys()) == len(self.data)  # noqa: SIM118
        chosen = random.Random(item).sample(range(len(self.data)), 16 * BATCH)
        for start in range(0, len(chosen), BATCH):
            self.data.__getitems__(chosen[start : start + BATCH])
        return private_bytes()


def worker_memory(objects: Objects, cache: str) -> dict[str, int]:
    data = tailcut.Dataset(objects.url, cache, keys=map(key_of, range(objects.count)))
    loader = partial(DataLoader, Walk(data), batch_size=None, num_workers=WORKERS)
    return {method: max(loader(multiprocessing_context=method)) for method in ("fork", "spawn")}


def memory(store: Store) -> Iterator[Row]:
    measured = []
    for count in (FEW_KEYS, MANY_KEYS):
        with cold_cache() as cache:
            measured.append(Child(worker_memory, store.objects(count), cache).result())
    few, many = measured
    for method in few:
        yield (
            f"a worker's private memory at {FEW_KEYS:,} and {MANY_KEYS:,} keys, {method}",
            "grows by under a byte a key",
            f"{few[method] / MIB:.1f} and {many[method] / MIB:.1f} MiB",
            many[method] - few[method] < MANY_KEYS - FEW_KEYS,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures the Python package against its goals.")
    parser.add_argument("--seeds", type=int, default=5, help="runs behind each median")
    seeds = parser.parse_args().seeds
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    # Or a forked worker's memory would depend on when the collector last walked PyTorch's objects.
    gc.freeze()
    with Store() as store:
        os.environ.update(variables(store.endpoint))
        print("| what | goal | measured | |\n|---|---|---|---|", flush=True)
        for rows in (stalls(store, seeds), takeover(store), memory(store)):
            for *cells, met in rows:
                print(f"| {' | '.join(cells)} | {'met' if met else 'missed'} |", flush=True)


if __name__ == "__main__":
    main()
