"""A mixture of token files as a stream: at scale, warm against its peers, and cold.

    scripts/peers streams FOLDER [--cases scale warm cold] [--seeds N] [--only TEXT]

- scale: 1,000 sources of 10^9 rows each, in sparse files on a store with 30 to 50 ms of latency,
  opened from manifests into an empty cache. The stream starts near position 10^12. The order's
  memory is what the process gains from making the mixture and looking 100,000 positions up.
- warm: two sources of 4,096 tokens a row, 1 GiB together, all in the page cache. Every loader gives
  each batch as one array, and the peers have the best of their settings.
- cold: an empty cache, batches of 32 and a step of 50 ms. `tail` is the usual workload, and
  `outage` adds 30 s in which the store answers 500, from 20 s on. Utilisation counts from the first
  batch on, and every step is compared with the same stream from a local folder.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tests"))
sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tests/formats"))
os.environ["OMP_NUM_THREADS"] = "1"

import grain
import numpy
import references
import tailcut
from bucket import LATENCY, TAIL, TAIL_SHARE
from processes import private_bytes
from runs import scratch, start
from store import Store, is_setting, variables
from torch.utils.data import DataLoader

mosaic = importlib.import_module("streaming.base.dataset")

TOKENS, SHARDS, SECONDS = 4096, 8, 2.0
ROWS, WEIGHTS = {"web": 98_304, "code": 32_768}, {"web": 0.7, "code": 0.3}
SOURCES, SOURCE_ROWS, FAR = 1000, 10**9, 10**12 - 12_345
BATCH, STEP, OUTAGE, STEPS = 32, 0.05, (20, 50), {"tail": 600, "outage": 1200}

Reader = Callable[[Path, int, int], Iterator[Any]]
"""Takes the folder, the batch size and the seed."""


def apart(work: Callable[[], Any]) -> Any:
    results = multiprocessing.get_context("fork").SimpleQueue()
    process = start(lambda: results.put(work()))
    process.join()
    if process.exitcode:
        raise SystemExit("a measurement failed")
    return results.get()


def write(home: Path) -> None:
    """Each source as shards, as one file to map, and as Mosaic's shards."""
    for seed, (name, rows) in enumerate(ROWS.items()):
        if (home / f"{name}.mds/index.json").exists():
            continue
        tokens = numpy.random.default_rng(seed).integers(50_000, size=(rows, TOKENS), dtype="u2")
        tokens.tofile(home / f"{name}.bin")
        (home / name).mkdir(exist_ok=True)
        for nth, shard in enumerate(numpy.split(tokens, SHARDS)):
            shard.tofile(home / name / f"{nth}.bin")
        columns = {"data": f"ndarray:uint16:{TOKENS}"}
        with references.MDSWriter(out=str(home / f"{name}.mds"), columns=columns) as writer:
            for row in tokens:
                writer.write({"data": row})


def mixture(root: object, cache: Path, size: str, **options: Any) -> tailcut.Mix:
    options = {"dtype": "uint16", "sequence_length": TOKENS, **options}
    sources = {name: tailcut.Dataset(f"{root}/{name}", cache, size, **options) for name in ROWS}
    return tailcut.Mix(sources, WEIGHTS)


def _stacked(samples: list[dict[str, Any]]) -> Any:
    return numpy.stack([sample["data"] for sample in samples])


def _tailcut(home: Path, batch: int, seed: int, collate: Any = "numpy", **options: Any) -> Any:
    mix = mixture(home, home / "cache", "4GiB", **options)
    return tailcut.Loader(mix, batch, seed=seed, collate=collate).stream()


def _maps(home: Path) -> list[Any]:
    return [numpy.memmap(home / f"{name}.bin", "u2", "r").reshape(-1, TOKENS) for name in ROWS]


def _memmap_rows(home: Path, batch: int, seed: int) -> Iterator[Any]:
    rows, draw = _maps(home)[0], numpy.random.default_rng(seed)
    return (numpy.stack([rows[at] for at in draw.integers(len(rows), size=batch)]) for _ in count())


def _memmap_at_once(home: Path, batch: int, seed: int) -> Iterator[Any]:
    rows, draw = numpy.asarray(_maps(home)[0]), numpy.random.default_rng(seed)
    return (rows[draw.integers(len(rows), size=batch)] for _ in count())


def _grain(home: Path, batch: int, seed: int, threads: int) -> Iterator[Any]:
    maps = map(numpy.asarray, _maps(home))
    sources = [grain.MapDataset.source(rows).shuffle(seed).repeat() for rows in maps]
    batches = grain.MapDataset.mix(sources, list(WEIGHTS.values())).batch(
        batch, batch_fn=numpy.stack
    )
    return iter(batches.to_iter_dataset(grain.ReadOptions(threads, 4 * threads)))


def _mosaic(home: Path, batch: int, seed: int, workers: int) -> Iterator[Any]:
    streams = [
        mosaic.Stream(local=str(home / f"{name}.mds"), proportion=weight)
        for name, weight in WEIGHTS.items()
    ]
    data = mosaic.StreamingDataset(
        streams=streams, batch_size=batch, shuffle=True, shuffle_seed=seed, predownload=4096
    )
    loader = DataLoader(data, batch, collate_fn=_stacked, num_workers=workers, drop_last=True)
    return (rows for _ in count() for rows in loader)


READERS: dict[str, list[Reader]] = {
    "tailcut": [_tailcut],
    "tailcut, `mmap`": [partial(_tailcut, mmap=True)],
    "tailcut, stacked by the script": [partial(_tailcut, collate=_stacked)],
    "`numpy.memmap`, a row at a time": [_memmap_rows],
    "`numpy.memmap`, indexed by an array": [_memmap_at_once],
    "Grain": [partial(_grain, threads=threads) for threads in (0, 2, 16)],
    "Mosaic Streaming": [partial(_mosaic, workers=workers) for workers in (0, 2)],
}


def rate(reader: Reader, home: Path, batch: int, seed: int) -> float:
    """Rows a second, after as long again to map pages and fill queues."""
    batches = reader(home, batch, seed)
    for _ in range(2):
        began, rows = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < SECONDS:
            for array in islice(batches, 16):
                assert array.shape == (batch, TOKENS)
                rows += batch
    return rows / seconds


def warm(home: Path, seeds: range, only: str) -> None:
    filled = apart(lambda: tailcut.Loader(mixture(home, home / "cache", "4GiB")).warm())
    assert filled["resident"] == sum(ROWS.values())
    print("| rows a second, in thousands | batches of 8 | of 64 |\n|---|---|---|")
    for name, readers in READERS.items():
        if only in name:
            runs = (
                [[apart(partial(rate, it, home, batch, seed)) for seed in seeds] for it in readers]
                for batch in (8, 64)
            )
            best = [max(map(statistics.median, each)) / 1000 for each in runs]
            print(f"| {name} | {best[0]:.0f} | {best[1]:.0f} |", flush=True)


def _write_manifests(home: Path, store: Store) -> None:
    for nth in range(SOURCES):
        (folder := home / f"many/{nth}").mkdir(parents=True, exist_ok=True)
        for shard in range(10):
            with open(folder / f"{shard}.bin", "ab") as file:
                file.truncate((SOURCE_ROWS // 10 + nth) * TOKENS * 2)
        options = {"dtype": "uint16", "sequence_length": TOKENS, "cache_size": 0}
        tailcut.Dataset(store.url(folder), **options).save_manifest(f"{folder}.manifest")


def _open_many(home: Path, cache: Path, shuffle: str, seed: int) -> list[float]:
    began = time.perf_counter()
    sources = [tailcut.Dataset(home / f"many/{n}.manifest", cache, "20GiB") for n in range(SOURCES)]
    opened, before = time.perf_counter(), private_bytes()
    reopened = time.perf_counter()
    mix = tailcut.Mix(sources, [1 / (1 + nth) for nth in range(SOURCES)])
    assert len(next(tailcut.Loader(mix, 8, seed=seed, shuffle=shuffle).stream(FAR))) == 8
    first = time.perf_counter() - reopened
    return [opened - began, opened - began + first, (private_bytes() - before) / 1e6]


def _order_of_many(home: Path, cache: Path, shuffle: str, seed: int) -> float:
    sources = [tailcut.Dataset(home / f"many/{n}.manifest", cache, "20GiB") for n in range(SOURCES)]
    before = private_bytes()
    mix = tailcut.Mix(sources, [1 / (1 + nth) for nth in range(SOURCES)])
    loader = tailcut.Loader(mix, 8, seed=seed, shuffle=shuffle)
    assert loader.warm(100_000, start=FAR, check=True)["samples"] == 100_000
    return (private_bytes() - before) / 1e6


def scale(home: Path, seeds: range, only: str) -> None:
    with Store(home) as store:
        os.environ.update(variables(store.endpoint))
        apart(partial(_write_manifests, home, store))
        store.files.set(latency=LATENCY)
        print("| shuffle | sources open | first batch | the order | with its reads |")
        print("|---|---|---|---|---|")
        for shuffle in (it for it in ("full", "blocks") if only in it):
            runs = []
            for seed in seeds:
                with scratch(home) as cache:
                    opened, first, memory = apart(partial(_open_many, home, cache, shuffle, seed))
                    order = apart(partial(_order_of_many, home, cache, shuffle, seed))
                runs.append((opened, first, order, memory))
            opened, first, order, memory = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| {shuffle} | {opened:.2f} s | {first:.2f} s | {order:.0f} MB | {memory:.0f} MB |"
            )


def _train(home: Path, workload: str, shuffle: str, size: str, seed: int) -> list[float]:
    def steps(root: object, cache: Path, size: str) -> Iterator[list[tuple[str, int]]]:
        mix = mixture(root, cache, size, sequence_length=TOKENS + 1, stride=TOKENS)
        batches = tailcut.Loader(mix, BATCH, seed=seed, shuffle=shuffle).stream()
        for batch in islice(batches, STEPS[workload]):
            yield [(sample["__source__"], int(sample["data"][-1])) for sample in batch]

    with Store(home, LATENCY) as store, scratch(home) as cache:
        os.environ.update(variables(store.endpoint))
        store.files.set(tail=(TAIL_SHARE, *TAIL), seed=seed)
        served, waits, busy, asked = [], [], 0.0, None
        for step in steps("s3://bucket", cache, size):
            got = time.monotonic()
            if asked is None and workload == "outage":
                store.files.set(outage=[got + seconds for seconds in OUTAGE])
            served.append(step)
            waits.append(got - (asked or got))
            time.sleep(STEP)
            asked = time.monotonic()
            busy += asked - got
        requests = sum(store.files.counts()["requests"].values())
        assert served == list(steps(home, cache, size))
    return [busy / (busy + sum(waits)), max(waits), requests]


def cold(home: Path, seeds: range, only: str) -> None:
    print("| workload | shuffle | cache | utilisation | longest wait | requests |")
    print("|---|---|---|---|---|---|")
    for workload, size in (("tail", "4GiB"), ("outage", "4GiB"), ("outage", "600MiB")):
        for shuffle in (it for it in ("full", "blocks") if only in f"{workload} {it} {size}"):
            runs = [apart(partial(_train, home, workload, shuffle, size, seed)) for seed in seeds]
            busy, wait, requests = map(statistics.median, zip(*runs, strict=True))
            row = f"{busy:.3f} | {wait:.3f} s | {requests:,.0f}"
            print(f"| {workload} | {shuffle} | {size} | {row} |", flush=True)


def main() -> None:
    cases = {"scale": scale, "warm": warm, "cold": cold}
    parser = argparse.ArgumentParser(description="Measures streams of token rows.")
    parser.add_argument("folder", type=Path, help="on a local disk, with 6 GiB free")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--only", default="", help="rows that have this text")
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    gc.freeze()
    (home := asked.folder.resolve()).mkdir(parents=True, exist_ok=True)
    apart(partial(write, home))
    for case in asked.cases:
        cases[case](home, range(asked.seeds), asked.only)


if __name__ == "__main__":
    main()
