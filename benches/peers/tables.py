"""The results as Markdown: the median of the seeds, and each goal's verdict."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from bucket import WORKLOADS
from loaders import CEILING, FILES, LOADERS, PEERS, REMEDIES, SHARDED, WITH_A_CACHE
from local import READERS
from runs import Results
from samples import SIZES

# By size: the most time for cold files over obstore's, and the least warm rate over plain files'.
OVER_OBSTORE, OVER_FILES = (1, 1, 1.1), (3, 1.5, 1.5)
BLOCKS = "tailcut, tar, block shuffle"


def best_setting(results: Results, **run: Any) -> int:
    """The one that was least idle in the first seed's epoch."""
    tried = results.of(**run, seed=0)
    return int(min(tried, key=lambda row: row[1]["idle"])[0]["setting"]) if tried else 0


def leaders(results: Results, **case: Any) -> list[str]:
    """By the first seed: the least idle peer that shuffles fully, and that does not, and with a
    healthy store the full shuffle that began soonest."""

    def ranked(figure: str) -> list[str]:
        rows = results.of(**case, seed=0)
        tried = sorted((figures.get(figure, math.inf), run["loader"]) for run, figures in rows)
        return [name for _, name in tried if name in PEERS]

    of_kind = {LOADERS[name].shuffles_fully: name for name in reversed(ranked("idle"))}
    soonest = [name for name in ranked("first") if LOADERS[name].shuffles_fully]
    return [*of_kind.values(), *soonest[: case["workload"] == "healthy"]]


def _figures(results: Results, name: str, **run: Any) -> list[float]:
    if "workload" in run:
        run["setting"] = best_setting(results, **run)
    return [figures[name] for _, figures in results.of(**run)]


def median(results: Results, name: str, **run: Any) -> float | None:
    figures = _figures(results, name, **run)
    return statistics.median(figures) if figures else None


def _cell(results: Results, name: str, show: str, ranged: bool = False, **run: Any) -> str:
    if not (figures := _figures(results, name, **run)):
        return ""
    low, middle, high = (format(pick(figures), show) for pick in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if ranged and len(figures) > 1 else middle


def _marked(loader: str) -> str:
    return loader + (" †" if loader in LOADERS and not LOADERS[loader].shuffles_fully else "")


def _table(
    title: str, loaders: Collection[str], columns: dict[str, Callable[[str], str]]
) -> Iterator[str]:
    columns = {name: cell for name, cell in columns.items() if any(map(cell, loaders))}
    rows = [[_marked(loader), *(cell(loader) for cell in columns.values())] for loader in loaders]
    if rows := [row for row in rows if any(row[1:])]:
        yield f"\n{title}\n\n| loader | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}"
        yield from (f"| {' | '.join(row)} |" for row in rows)


def tables(results: Results) -> Iterator[str]:
    def column(name: str, show: str, ranged: bool = False, **run: Any) -> Callable[[str], str]:
        return lambda loader: _cell(results, name, show, ranged, loader=loader, **run)

    both = [*FILES, *SHARDED]
    yield "† shuffles shards and a buffer, and not all samples. An epoch with no range ran once."
    for size in SIZES:
        cold = {"kind": "cold", "size": size}
        columns = {w: column("utilisation", ".3f", True, **cold, workload=w) for w in WORKLOADS}
        columns["first batch, s"] = column("first", ".3f", True, **cold, workload="healthy")
        columns["shards in a batch"] = column("shards", ".0f", **cold, workload="tail")
        yield from _table(f"Utilisation in a cold epoch, {size}:", [CEILING, *both], columns)
        columns = {}
        for workload in ("tail", "sick"):
            run = {**cold, "workload": workload}
            columns[f"{workload}: idle, s"] = column("idle", ".2f", True, **run)
            columns[f"{workload}: requests a sample"] = column("requests", ".3f", **run)
            columns[f"{workload}: replaced"] = column("missed", ".0f", **run)
        if any(results.of(**cold, loader=remedy) for remedy in REMEDIES):
            yield from _table(f"Each remedy, {size}:", [*REMEDIES, "tailcut"], columns)
        half = {"kind": "half", "size": size, "workload": "tail"}
        columns = {
            "utilisation": column("utilisation", ".3f", True, **half),
            "read from the store, over the dataset": column("read", ".2f", **half),
            "the same in the first epoch": column("read before", ".2f", **half),
        }
        yield from _table(f"A second epoch with room for half, {size}:", WITH_A_CACHE, columns)
    flat = {"kind": "flat out", "workload": "healthy"}
    columns = {size: column("seconds", ".2f", True, **flat, size=size) for size in SIZES}
    yield from _table("Seconds for a cold epoch with no step:", both, columns)
    columns = {
        f"{size}, {kind}": column("rate", ",.0f", kind=kind, size=size)
        for kind in ("in memory", "on disk")
        for size in SIZES
    }
    yield from _table("Warm samples a second:", READERS, columns)
    yield "\n| case | goal | tailcut | best peer | verdict |\n|---|---|---|---|---|"
    yield from _goals(results)
    yield from (f"\n**Failed twice, and is in no figure:** {run}" for run in results.failed)


def _goals(results: Results) -> Iterator[str]:
    def goal(
        case: str, peers: Iterable[str], name: str, factor: float = 1, less: float = 0, **run: Any
    ) -> Iterator[str]:
        more_is_better, ours = name in ("utilisation", "rate"), run.pop("ours", "tailcut")
        theirs = [(median(results, name, loader=peer, **run), peer) for peer in peers]
        known = [(figure - less, peer) for figure, peer in theirs if figure is not None]
        if (our := median(results, name, loader=ours, **run)) is None or not known:
            return
        our, (best, peer) = our - less, (max if more_is_better else min)(known)
        met = our >= factor * best if more_is_better else our <= factor * best
        show = {"utilisation": ".4f", "rate": ",.0f"}.get(name, ".3f")
        wanted = f"{name} {'≥' if more_is_better else '≤'} {factor:.2g} times the peer's"
        cells = (case, wanted, f"{our:{show}}", f"{best:{show}}, {peer}")
        yield f"| {' | '.join(cells)} | {'met' if met else '**missed**'} |"

    full = [name for name in PEERS if LOADERS[name].shuffles_fully]
    others = [name for name in PEERS if name not in full]
    for size in SIZES:
        cold = {"kind": "cold", "size": size}
        yield from goal(f"first batch, {size}", full, "first", **cold, workload="healthy")
        for workload in ("healthy", "usual", "tail", "brownout"):
            yield from goal(f"{workload}, {size}", PEERS, "utilisation", **cold, workload=workload)
        if (least := median(results, "idle", **cold, loader=CEILING, workload="tail")) is not None:
            case = f"sick, {size}, beyond {CEILING}"
            yield from goal(case, full, "idle", 0.25, least, **cold, workload="sick")
        half = {"kind": "half", "size": size, "workload": "tail"}
        yield from goal(f"half cached, {size}", PEERS, "utilisation", **half)
    for size, factor in zip(SIZES, OVER_OBSTORE, strict=True):
        flat = {"kind": "flat out", "size": size, "workload": "healthy"}
        obstore = [name for name in full if name.startswith("obstore")]
        yield from goal(f"no step, files, {size}", obstore, "seconds", factor, **flat)
        yield from goal(f"no step, shards, {size}", others, "seconds", ours=BLOCKS, **flat)
    for size, factor in zip(SIZES, OVER_FILES, strict=True):
        yield from goal(
            f"warm, {size}", ["plain files"], "rate", factor, kind="in memory", size=size
        )
