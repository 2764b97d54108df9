"""Measures the goals for shards, and prints a Markdown table.

Needs a release wheel, PyTorch, curl and scripts/requirements-formats.txt:

    python benches/shards/run.py [--scale 0.1] [--dir FOLDER] [GOAL...]

The plain download writes parallel ranges to files on the same disk. tailcut and WebDataset each
get the best of three worker counts, and WebDataset shuffles its shards and a buffer of 1,000.
Under the block shuffle a sample passes through the cache folder on its way to a worker, whereas
WebDataset's workers read for themselves.

Well below the full scale, a tenth of the data is less than the batches on their way to the workers,
which the block shuffle then fetches twice.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

# The store and the reference writers are the tests'.
TESTS = Path(__file__).resolve().parents[2] / "python" / "tests"
sys.path += [str(TESTS), str(TESTS / "formats")]
os.environ["OMP_NUM_THREADS"] = "1"

import goals  # noqa: E402
import indexing  # noqa: E402
from store import Store, is_setting, variables  # noqa: E402
from workload import Bench  # noqa: E402

GOALS = {
    "index": indexing.speed,
    "reindex": indexing.again,
    "warm": goals.warm,
    "requests": goals.requests,
    "blocks": goals.blocks,
    "formats": goals.formats,
    "tokens": goals.tokens,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("goals", nargs="*", help=f"any of {', '.join(GOALS)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="the share of the full data sizes")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--dir", help="a folder on the disk for caches and downloads")
    arguments = parser.parse_args()
    if unknown := set(arguments.goals) - set(GOALS):
        parser.error(f"there is no goal {', '.join(sorted(unknown))}")

    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    # The store's files are in memory, so that it does not compete with its clients for the disk.
    memory = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with (
        tempfile.TemporaryDirectory(prefix="shards-", dir=memory) as root,
        tempfile.TemporaryDirectory(prefix="shards-", dir=arguments.dir) as disk,
        Store(Path(root), latency=(0.03, 0.05)) as store,
    ):
        os.environ.update(variables(store.endpoint))
        bench = Bench(store, Path(disk), arguments.scale, arguments.runs)
        print("| case | goal | measured | result |\n|---|---|---|---|")
        for name in arguments.goals or GOALS:
            for row in GOALS[name](bench):
                result = {True: "met", False: "missed", None: ""}[row.met]
                print(f"| {row.case} | {row.goal} | {row.measured} | {result} |", flush=True)


if __name__ == "__main__":
    main()
