"""Times a piece of work, and counts what it reads from the store."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from workload import Bench


class Row(NamedTuple):
    case: str
    goal: str
    measured: str
    met: bool | None


class Run(NamedTuple):
    seconds: float
    requests: float
    bytes: float


def measure(bench: Bench, work: Callable[[Path], object]) -> Run:
    with bench.scratch() as folder:
        start = perf_counter()
        # Held until the clock is read, because closing a cache is no part of an epoch.
        kept = work(folder)
        seconds = perf_counter() - start
        del kept
        reads = bench.store.take_reads()
    return Run(seconds, len(reads), sum(read.size for read in reads))


def medians(bench: Bench, *works: Callable[[Path], object]) -> list[Run]:
    rounds = [[measure(bench, work) for work in works] for _ in range(bench.runs)]
    return [Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]


def expect(count: int, wanted: int) -> None:
    if count != wanted:
        raise RuntimeError(f"{count} samples arrived where there are {wanted}")


def command(cache: Path, *arguments: str | Path) -> Any:
    """What the command prints, as JSON."""
    options = ["--cache-dir", cache, "--cache-size", "4GiB", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "tailcut", *arguments, *options], capture_output=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return json.loads(done.stdout)
