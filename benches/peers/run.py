"""Runs tailcut and its peers side by side, and prints Markdown tables.

`scripts/peers` installs the peers and a release wheel, and then runs this. It needs Linux and curl.
The figures in docs/benchmarks.md come from these commands, in about 45 minutes:

    scripts/peers FOLDER --parts stalls half --sizes 3KiB --leaders --lanes 4 --plot docs/peers.svg
    scripts/peers FOLDER --parts warm flat-out --leaders

Results are kept in FOLDER for each build of tailcut, so a stopped run resumes. `--lanes` needs
spare cores. The parts:

- stalls: a cold epoch of 600 steps of 50 ms, in batches of 32 (2 at 3 MiB), from a file for each
  sample or from 48 shards. The clock starts before the dataset is opened. A brownout starts after
  15 s. "Shards in a batch" is how many of the 48 a batch draws on, on average.
- remedies: the same, with prefetching alone, then with hedges, then with swaps.
- half: the second epoch under `tail`, with room for half the data. tailcut reads during each
  epoch for the next, so its first has more reads than the second, which is like all later ones.
- flat-out: a cold epoch with no step from a healthy store, of 19,200, 4,800 or 192 samples by
  size. It takes seconds, so start-up weighs heavily.
- warm: those samples from the local disk, in batches on one thread: in the page cache for at
  least 1.5 s, and for one epoch out of it. Each ends as `bytes`, so a view is read through.

tailcut has its defaults and two workers, or its own loader and no DataLoader. Peers get the better
of two settings, with up to 16 workers and 128 batches prefetched, or Grain with 128 threads and no
DataLoader; s3torchconnector in order has one setting. The first seed chooses the setting, and
abandons one that cannot win.
"""

import argparse
import gc
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[2] / "python/tests"
sys.path += [str(TESTS), str(TESTS / "formats"), str(Path(__file__).resolve().parents[1])]
os.environ |= {"OMP_NUM_THREADS": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}

import epochs  # noqa: E402
import local  # noqa: E402
from bucket import WORKLOADS  # noqa: E402
from loaders import CEILING, FILES, LOADERS, OWN_LOADER, REMEDIES, SHARDED, WITH_A_CACHE  # noqa: E402
from plot import plot  # noqa: E402
from runs import Figures, Results, Run, apart  # noqa: E402
from samples import SIZES  # noqa: E402
from store import is_setting  # noqa: E402
from tables import BLOCKS, best_setting, leaders, tables  # noqa: E402

PARTS = ("stalls", "remedies", "half", "flat-out", "warm")


def _cases(kind: str, size: str, workloads: Iterable[str], loaders: list[str]) -> list[Run]:
    return [
        {"kind": kind, "size": size, "workload": workload, "loader": loader}
        for workload in workloads
        for loader in loaders
    ]


def _trial(results: Results, home: Path, setting: int, **run: Any) -> Figures:
    best = min((figures["idle"] for _, figures in results.of(**run)), default=math.inf)
    return epochs.measure(home, **run, setting=setting, idle_to_beat=best)


def _leads(results: Results, loader: str, **case: Any) -> bool:
    """Whether a goal's verdict rests on it."""
    ours = ["tailcut", OWN_LOADER, CEILING, *[BLOCKS] * (case["kind"] != "cold")]
    return loader in (*ours, *leaders(results, **case))


def _from_the_store(
    results: Results, cases: list[Run], seeds: int, lanes: int, leaders_only: bool
) -> None:
    """The first seed tries each of a loader's settings, and the others take the best."""
    formats = {LOADERS[case["loader"]].format for case in cases} - {"files"}
    for size, stepped in {(case["size"], case["kind"] != "flat out") for case in cases}:
        corpus = epochs.corpus_of(results.home, size, stepped)
        apart(partial(corpus.write, "tar", *formats))
        apart(corpus.index)
    trials = [
        {**case, "setting": setting, "seed": 0}
        for case in cases
        for setting in range(len(LOADERS[case["loader"]].settings))
    ]
    # A setting can be given up only if an earlier one has ended.
    trials.sort(key=itemgetter("setting"))
    results.measure(partial(_trial, results), trials, lanes)
    cases = [case for case in cases if not leaders_only or _leads(results, **case)]
    rest = [
        {**case, "setting": best_setting(results, **case), "seed": seed}
        for seed in range(1, seeds)
        for case in cases
    ]
    results.measure(epochs.measure, rest, lanes)


def _warm(results: Results, size: str, seeds: int) -> None:
    corpus = epochs.corpus_of(results.home, size, stepped=False)
    apart(partial(corpus.write, "tar", "mds", "litdata", "lmdb", "plain"))
    apart(partial(local.fill_cache, corpus))
    runs = [
        {"kind": kind, "size": size, "loader": reader, "seed": seed}
        for kind in ("in memory", "on disk")
        for seed in range(seeds)
        for reader in local.READERS
    ]
    results.measure(local.measure, runs, lanes=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs tailcut and its peers side by side.")
    parser.add_argument("folder", type=Path, help="on a local disk; a second run goes on in it")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--only", nargs="+", default=["*"], help="globs of loaders' names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--leaders",
        action="store_true",
        help="after the first seed, only tailcut and the best peers",
    )
    parser.add_argument("--lanes", type=int, default=1, help="epochs with a step to run at once")
    parser.add_argument("--plot", type=Path, help="an SVG file for the first size's cold epochs")
    asked = parser.parse_args()
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    # More workers than cores are tried on purpose, since they hide the store's latency.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    logging.getLogger("litdata").setLevel(logging.ERROR)
    gc.freeze()
    asked.folder.mkdir(parents=True, exist_ok=True)
    results, both = Results(asked.folder.resolve()), [*FILES, *SHARDED]

    def chosen(part: str, kind: str, workloads: Iterable[str], loaders: list[str]) -> list[Run]:
        names = [
            name for name in loaders if any(fnmatch(name, it) for it in (*asked.only, CEILING))
        ]
        names = names if part in asked.parts else []
        loads = [workload for workload in workloads if workload in asked.workloads]
        return [case for size in asked.sizes for case in _cases(kind, size, loads, names)]

    stepped = [
        *chosen("stalls", "cold", ["tail"], [CEILING]),
        *chosen("stalls", "cold", WORKLOADS, both),
        *chosen("remedies", "cold", ["tail", "sick"], list(REMEDIES)),
        *chosen("half", "half", ["tail"], list(WITH_A_CACHE)),
    ]
    _from_the_store(results, stepped, asked.seeds, asked.lanes, asked.leaders)
    flat_out = chosen("flat-out", "flat out", ["healthy"], both)
    _from_the_store(results, flat_out, asked.seeds, 1, asked.leaders)
    for size in asked.sizes if "warm" in asked.parts else ():
        _warm(results, size, asked.seeds)
    print(*tables(results), sep="\n")
    if asked.plot:
        asked.plot.write_text(plot(results, asked.sizes[0]))


if __name__ == "__main__":
    main()
