"""Means with 95% confidence intervals, as Markdown tables and as a plot."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from svg import document, dot, line, text
from training import Score

# Student's t for a two-sided 95% interval, with one degree of freedom fewer than there are seeds.
SEEDS, STUDENT = 8, 2.365
SCHEDULES = {"decaying": "#1f6fb4", "constant": "#d9730d"}
MEASURES = {"accuracy": "accuracy", "recall": "shirts' recall"}
# The plot's measures in pixels, and the distances that its grid lines may have.
TOP, ROW, LABELS, PANEL, GAP = 32, 24, 230, 250, 30
STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)


class Run(NamedTuple):
    """The shares of the samples that the ledger has, and a score for each learning rate."""

    swapped: float
    replaced: float
    decaying: Score
    constant: Score


Runs = Mapping[str, Sequence[Run]]
"""Each case's runs, by seed. The first case is the baseline."""


def interval(values: Sequence[float]) -> tuple[float, float]:
    assert len(values) == SEEDS
    return statistics.mean(values), STUDENT * statistics.stdev(values) / math.sqrt(SEEDS)


def scores(runs: Sequence[Run], schedule: str, measure: str) -> list[float]:
    return [getattr(getattr(run, schedule), measure) for run in runs]


def change(runs: Runs, name: str, schedule: str, measure: str) -> tuple[float, float]:
    """From the baseline's run of the same seed."""
    ours, theirs = (scores(runs[case], schedule, measure) for case in (name, next(iter(runs))))
    return interval([one - other for one, other in zip(ours, theirs, strict=True)])


def tables(runs: Runs) -> str:
    return "\n\n".join(table(runs, schedule) for schedule in SCHEDULES)


def table(runs: Runs, schedule: str) -> str:
    head = [f"{schedule} rate", "swapped", "replaced"]
    head += [cell for title in MEASURES.values() for cell in (f"{title}, %", "change")]
    lines = [f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
    for place, (name, ours) in enumerate(runs.items()):
        shares = ([run.swapped for run in ours], [run.replaced for run in ours])
        cells = [name, *(f"{statistics.mean(share) * 100:.3g}%" for share in shares)]
        for measure in MEASURES:
            cells.append("{:.2f} ± {:.2f}".format(*interval(scores(ours, schedule, measure))))
            moved = change(runs, name, schedule, measure)
            cells.append("{:+.2f} ± {:.2f}".format(*moved) if place else "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(runs: Runs) -> str:
    """The changes from the baseline: a row for each case, and a panel for each measure."""
    names = list(runs)[1:]
    bottom = TOP + ROW * len(names)
    width, height = LABELS + len(MEASURES) * (PANEL + GAP), bottom + 48
    parts = [text(LABELS - 12, TOP + ROW * row + 16, name, "end") for row, name in enumerate(names)]
    for place, (measure, title) in enumerate(MEASURES.items()):
        left = LABELS + place * (PANEL + GAP)
        parts.append(text(left + PANEL / 2, TOP - 12, f"change in {title}, points", "middle"))
        parts += panel(runs, measure, left, bottom)
    for place, (schedule, colour) in enumerate(SCHEDULES.items()):
        left = LABELS + place * 120
        parts.append(dot(left, height - 14, colour))
        parts.append(text(left + 8, height - 10, f"{schedule} rate"))
    return document(width, height, parts)


def panel(runs: Runs, measure: str, left: int, bottom: int) -> Iterator[str]:
    marks = [
        (TOP + ROW * row + 8 + 8 * place, colour, *change(runs, name, schedule, measure))
        for row, name in enumerate(list(runs)[1:])
        for place, (schedule, colour) in enumerate(SCHEDULES.items())
    ]
    ends = [0, *(mean + side * margin for *_, mean, margin in marks for side in (-1, 1))]
    step = next(step for step in STEPS if max(ends) - min(ends) <= 6 * step)
    low, high = math.floor(min(ends) / step), max(math.ceil(max(ends) / step), 1)

    def x(value: float) -> float:
        return round(left + PANEL * (value / step - low) / (high - low), 1)

    for tick in range(low, high + 1):
        yield line(x(tick * step), TOP, x(tick * step), bottom, "#ddd" if tick else "#444")
        yield text(x(tick * step), bottom + 16, f"{tick * step:g}", "middle")
    for y, colour, mean, margin in marks:
        yield line(x(mean - margin), y, x(mean + margin), y, colour)
        yield dot(x(mean), y, colour)
