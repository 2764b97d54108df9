"""Measures the examples for dataset classes of one's own, and prints a Markdown table.

    python benches/scripts.py [--seeds N] [--sharing file_descriptor]

It needs an installed release wheel, PyTorch, Pillow, soundfile and PyAV, and starts its own store
on loopback. Each example's loader is used as it is, on an empty cache, with a sleep for each step.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tailcut
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python/tests"))
import media
from processes import Child
from store import Store, is_setting, variables

STEP, LATENCY, TAIL = 0.05, (0.03, 0.05), (0.01, 1, 2)
PAIRS, RECORDINGS, VIDEOS, VIDEO_SECONDS, BLOCK = 6400, 8000, 24, 60, 64 << 10


def utilisation(name: str, root: str, plain: bool) -> float:
    """The share of the time, from the first batch to the end of the last step, spent in steps."""
    steps = []
    for _ in media.example(name, plain).load(root):
        began = time.perf_counter()
        time.sleep(STEP)
        steps.append((began, time.perf_counter()))
    return sum(end - began for began, end in steps) / (steps[-1][1] - steps[0][0])


def bytes_asked(url: str, seed: int) -> int:
    """By the decoder, each counted once."""
    asked: list[tuple[str, int, int]] = []
    opened = tailcut.Dataset.open
    tailcut.Dataset.open = lambda *given: media.Counted(opened(*given), asked)
    loader = media.example("video").load(url)
    torch.manual_seed(seed)
    for index in loader.sampler:
        loader.dataset[index]
    return media.distinct_bytes(asked)


def cold(store: Store, seed: int, function: Callable[..., Any], *arguments: Any) -> Any:
    store.files.set(latency=LATENCY, tail=TAIL, seed=seed)
    store.take_reads()
    with tempfile.TemporaryDirectory(prefix="tailcut-bench-", ignore_cleanup_errors=True) as cache:
        os.environ["TAILCUT_CACHE_DIR"] = cache
        return Child(function, *arguments).result()


def spread(runs: list[float]) -> str:
    return f"{statistics.median(runs):.3f} ({min(runs):.3f} to {max(runs):.3f})"


def rows(root: Path, store: Store, seeds: int) -> Iterator[tuple[str, str, str, bool]]:
    media.write_pairs(root / "pets", PAIRS)
    shutil.make_archive(str(root / "pets"), "zip", root / "pets")
    media.write_recordings(root / "speech", RECORDINGS)
    for name, path in [
        ("segmentation", "pets"),
        ("segmentation", "pets.zip"),
        ("speech", "speech"),
    ]:
        url, local = store.url(root / path), str(root / path.removesuffix(".zip"))
        ceiling = Child(utilisation, name, local, True).result()
        runs = [cold(store, seed, utilisation, name, url, False) for seed in range(seeds)]
        goal = f"0.97; {ceiling:.3f} without tailcut, on files in memory"
        yield f"{name} from `{path}`: utilisation", goal, spread(runs), min(runs) >= 0.97

    Child(media.write_videos, root / "videos", VIDEOS, VIDEO_SECONDS).result()
    ratios, shares, whole = [], [], VIDEOS * (root / "videos/0.mp4").stat().st_size
    for seed in range(seeds):
        asked = cold(store, seed, bytes_asked, store.url(root / "videos"), seed)
        fetched = sum(read.size for read in store.take_reads())
        ratios.append((fetched - VIDEOS * BLOCK) / asked)
        shares.append(fetched / whole)
    measured = f"{spread(ratios)}; {statistics.median(shares):.1%} of {whole >> 20} MiB"
    yield "video: bytes fetched over bytes asked for", "under 2", measured, max(ratios) < 2


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures the examples against their goals.")
    parser.add_argument("--seeds", type=int, default=3, help="runs behind each median")
    parser.add_argument("--sharing", default="file_system", help="how workers hand tensors over")
    arguments = parser.parse_args()
    seeds = arguments.seeds
    # PyTorch's default, file_descriptor, opens a connection for each tensor on the training thread.
    torch.multiprocessing.set_sharing_strategy(arguments.sharing)
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, Store(Path(root)) as store:
        os.environ.update(variables(store.endpoint))
        print("| what | goal | measured | |\n|---|---|---|---|", flush=True)
        for *cells, met in rows(Path(root), store, seeds):
            print(f"| {' | '.join(cells)} | {'met' if met else 'missed'} |", flush=True)


if __name__ == "__main__":
    main()
