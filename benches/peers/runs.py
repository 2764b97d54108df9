"""Runs each measurement in a process of its own, and keeps the results in a file."""

import atexit
import hashlib
import json
import multiprocessing
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import tailcut

Figures = dict[str, float]
Run = dict[str, Any]
"""The arguments of a measurement."""

# A run is busiest while it starts, so another begins only after this long, and below this load.
_STAGGER, _BUSY = 2, 0.45
# A run that takes longer is ended, and has failed.
_PATIENCE = 240
_fork = multiprocessing.get_context("fork")


@contextmanager
def scratch(home: Path) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(dir=home))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def start(work: Callable[[], object]) -> BaseProcess:
    """Forked, so that no loader's time includes importing PyTorch."""

    def run() -> None:
        atexit._clear()
        sys.stdout = sys.stderr
        try:
            work()
        finally:
            # Mosaic frees its shared memory there, and a forked process would skip it.
            atexit._run_exitfuncs()

    process = _fork.Process(target=run)
    process.start()
    return process


def apart(work: Callable[[], object]) -> None:
    process = start(work)
    process.join()
    if process.exitcode:
        raise SystemExit("preparing the data failed")


def _load_over(seconds: float) -> float:
    """The share of the processors' time that went to work at normal priority."""

    def ticks() -> tuple[int, int]:
        user, nice, system, idle, waiting, *rest = map(
            int, Path("/proc/stat").read_text().split()[1:8]
        )
        return user + system + sum(rest), nice + idle + waiting

    before = ticks()
    time.sleep(seconds)
    busy, spare = (now - then for now, then in zip(ticks(), before, strict=True))
    return busy / max(1, busy + spare)


class Results:
    """What the file has already is not measured again. Each build of tailcut has its own, as has
    each version of the loaders' settings."""

    def __init__(self, home: Path) -> None:
        package = Path(tailcut.__file__).parent
        files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".so"))
        files.append(Path(__file__).with_name("loaders.py"))
        build = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
        self.home, self.path = home, home / f"results-{build}.jsonl"
        self.failed: list[Run] = []
        self.path.touch()

    def of(self, **wanted: Any) -> list[tuple[Run, Figures]]:
        rows = map(json.loads, self.path.read_text().splitlines())
        return [(run, figures) for run, figures in rows if wanted.items() <= run.items()]

    def measure(self, measure: Callable[..., Figures], runs: list[Run], lanes: int) -> None:
        # A run that fails gets a second try.
        for _ in range(2):
            self._try(measure, runs, lanes)
        self.failed += [run for run in runs if not self.of(**run)]

    def _try(self, measure: Callable[..., Figures], runs: list[Run], lanes: int) -> None:
        def record(run: Run) -> None:
            signal.alarm(_PATIENCE)
            line = json.dumps([run, measure(self.home, **run)])
            with self.path.open("a") as file:
                file.write(line + "\n")
            print(line)

        running: list[BaseProcess] = []
        for run in (run for run in runs if not self.of(**run)):
            while running := [process for process in running if process.is_alive()]:
                if len(running) >= lanes:
                    wait([process.sentinel for process in running], timeout=1)
                elif _load_over(_STAGGER) < _BUSY:
                    break
            running.append(start(lambda run=run: record(run)))
        for process in running:
            process.join()
