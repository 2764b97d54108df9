"""One function for each goal. What is compared is measured in turns, so that drift hits both."""

import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import tailcut
import tailcut.torch
import webdataset
from measuring import Row, command, expect, measure, medians
from torch.utils.data import DataLoader
from workload import (
    KIB,
    LARGE,
    MIB,
    WRITERS,
    Bench,
    Shards,
    document,
    download,
    reading,
    write_shard,
)

BATCH = 64
SHUFFLE_BUFFER = 1000

# More workers than cores are tried on purpose: they hide WebDataset's waits for the store.
warnings.filterwarnings("ignore", "This DataLoader will create")


def _warm(shards: Shards, location: str | Path, cache: Path) -> None:
    expect(command(cache, "warm", location)["resident"], shards.samples)


def warm(bench: Bench) -> Iterator[Row]:
    tars, tables = bench.shards("webdataset"), bench.shards("parquet")
    cases = {
        "tar, by indexing": (tars, tars.url),
        "tar, from a manifest": (tars, tars.manifest),
        "Parquet, from a manifest": (tables, tables.manifest),
    }
    plain, *runs = medians(
        bench,
        partial(download, bench.store, tars.paths),
        *(partial(_warm, *case) for case in cases.values()),
    )
    plain_rate = tars.size / MIB / plain.seconds
    for (name, (shards, _)), run in zip(cases.items(), runs, strict=True):
        requests, rate = run.requests / (shards.size / MIB), shards.size / MIB / run.seconds
        yield Row(f"`warm`, {name}", "1 request a MiB or fewer", f"{requests:.2f}", requests <= 1)
        yield Row(
            f"`warm`, {name}",
            "80% of a plain download's rate",
            f"{rate / plain_rate:.0%} ({rate:.0f} against {plain_rate:.0f} MiB/s)",
            rate >= 0.8 * plain_rate,
        )


def requests(bench: Bench) -> Iterator[Row]:
    for format in ("webdataset", "jsonl", "tokens"):
        shards = bench.shards(format, 4 * KIB, 256 * MIB)

        def epoch(seed: int, cache: Path, shards: Shards = shards) -> object:
            data = tailcut.Dataset(shards.manifest, cache, "1GiB")
            sampler = tailcut.torch.Sampler(data, seed=seed, on_late="wait")
            loader = DataLoader(data, BATCH, sampler=sampler, num_workers=2, collate_fn=len)
            _drain(loader, shards.samples)
            return loader

        runs = [measure(bench, partial(epoch, seed)) for seed in range(bench.runs)]
        seconds, asked, read = map(median, zip(*runs, strict=True))
        asked, read = asked / shards.samples, read / shards.size
        yield Row(
            f"full shuffle in the exact order, `{format}`, 4 KiB",
            "0.1 requests a sample, and under 1.2 times the bytes",
            f"{asked:.3f} and {read:.2f}, in {seconds:.2f} s",
            asked <= 0.1 and read < 1.2,
        )


def _drain(loader: Iterable[int], samples: int) -> None:
    """Batches are collated to their lengths, so that no side pays for sending samples on."""
    expect(sum(loader), samples)


def _block_epoch(shards: Shards, location: str | Path, workers: int, cache: Path) -> object:
    data = tailcut.Dataset(location, cache, shards.size // 10)
    # Without `epochs`, reads for the next epoch would be counted in this one.
    sampler = tailcut.torch.Sampler(data, shuffle="blocks", epochs=1, batch_size=BATCH)
    loader = DataLoader(data, BATCH, sampler=sampler, num_workers=workers, collate_fn=len)
    _drain(loader, shards.samples)
    return loader


def _webdataset_epoch(bench: Bench, shards: Shards, workers: int, _: Path) -> None:
    urls = [bench.store.endpoint + bench.store.http_path(path) for path in shards.paths]
    data = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(SHUFFLE_BUFFER)
    _drain(DataLoader(data, BATCH, num_workers=workers, collate_fn=len), shards.samples)


def _best_workers(bench: Bench, epoch: Callable[[int, Path], object], *choices: int) -> int:
    return min(choices, key=lambda workers: measure(bench, partial(epoch, workers)).seconds)


def blocks(bench: Bench) -> Iterator[Row]:
    shards = bench.shards("webdataset")
    ours = partial(_block_epoch, shards, shards.manifest)
    theirs = partial(_webdataset_epoch, bench, shards)
    our_workers = _best_workers(bench, ours, 0, 2, 4)
    their_workers = _best_workers(bench, theirs, 2, 4, 8)
    cold, first, peer = medians(
        bench,
        partial(ours, our_workers),
        partial(_block_epoch, shards, shards.url, our_workers),
        partial(theirs, their_workers),
    )
    case, read = "block shuffle, room for a tenth", cold.bytes / shards.size
    yield Row(case, "1.1 times the dataset's bytes an epoch", f"{read:.2f}", read <= 1.1)
    yield Row(
        case,
        "a cold epoch no slower than WebDataset's",
        f"{cold.seconds:.2f} s with {our_workers} workers, "
        f"against {peer.seconds:.2f} s with {their_workers}",
        cold.seconds <= peer.seconds,
    )
    measured = f"{first.bytes / shards.size:.2f} times the bytes, {first.seconds:.2f} s"
    yield Row("the same with no manifest, indexing included", "", measured, None)


def _warmed(bench: Bench, format: str, payloads: list[bytes], cache: Path) -> Callable[[], float]:
    """Caches `payloads` in a format, and returns what times a shuffled epoch over them."""
    folder = bench.store.root / f"{format}-{len(payloads[0])}"
    for number in range(4):
        write_shard(folder, format, number, payloads[number::4])
    # Read as a folder to fill the cache sooner. A warm epoch asks no store.
    data = tailcut.Dataset(folder, cache, "2GiB", **reading(format, len(payloads[0])))
    expect(data.warm()["resident"], len(payloads))
    shutil.rmtree(folder)
    sampler = tailcut.torch.Sampler(data, batch_size=BATCH)
    loader = DataLoader(data, BATCH, sampler=sampler, collate_fn=len)

    def epoch() -> float:
        sampler.set_epoch(sampler.epoch + 1)
        start = perf_counter()
        _drain(loader, len(payloads))
        return perf_counter() - start

    epoch()
    return epoch


def formats(bench: Bench) -> Iterator[Row]:
    for size, count in ((3 * KIB, 20_000), (LARGE, 1500)):
        payloads = [document(size) for _ in range(max(4, round(count * bench.scale)))]
        with bench.scratch() as files_cache:
            files = _warmed(bench, "files", payloads, files_cache)
            for format in [name for name in WRITERS if name != "files"]:
                with bench.scratch() as cache:
                    epoch = _warmed(bench, format, payloads, cache)
                    times = [(epoch(), files()) for _ in range(bench.runs)]
                    del epoch
                ours, plain = (median(side) / len(payloads) for side in zip(*times, strict=True))
                yield Row(
                    f"warm full shuffle, `{format}`, {size // KIB} KiB",
                    "1.5 times the time for files",
                    f"{ours / plain:.2f} ({ours * 1e6:.1f} against {plain * 1e6:.1f} µs a sample)",
                    ours <= 1.5 * plain,
                )
            del files


_OPEN_TOKENS = """
import re, sys, time, tailcut
start = time.perf_counter()
data = tailcut.Dataset(sys.argv[1], sys.argv[2], "1GiB", dtype="uint16", sequence_length=2048)
seconds = time.perf_counter() - start
data[-1]
print(len(data), seconds, re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def tokens(bench: Bench) -> Iterator[Row]:
    sequences, path = 10**9, bench.store.root / "train.bin"
    with path.open("wb") as file:
        file.truncate(sequences * 2048 * 2)
    runs = []
    for _ in range(bench.runs):
        # In a new process, whose whole private memory is counted, the interpreter's included.
        with bench.scratch() as cache:
            command = [sys.executable, "-c", _OPEN_TOKENS, bench.store.url(path), str(cache)]
            count, seconds, kib = subprocess.check_output(command, cwd=cache).split()
        expect(int(count), sequences)
        runs.append((float(seconds), int(kib) / KIB))
    elapsed, memory = map(median, zip(*runs, strict=True))
    case = "a token file of a billion sequences"
    yield Row(case, "opens in a second", f"{elapsed:.2f} s", elapsed <= 1)
    yield Row(case, "under 100 MiB of private memory", f"{memory:.0f} MiB", memory < 100)
