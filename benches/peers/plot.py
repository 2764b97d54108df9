"""Utilisation in a cold epoch as bars: a row for each loader, and a panel for each workload."""

from collections.abc import Iterator

from loaders import FILES, LOADERS, SHARDED
from runs import Results
from svg import document, rectangle, text
from tables import median

PANELS = {
    "healthy": "a healthy store",
    "usual": "S3's usual latencies",
    "tail": "1% of requests stall",
    "sick": "some objects always stall",
    "brownout": "20 times slower halfway",
}
# By whether a loader is ours, and whether it shuffles fully.
KINDS = {
    (True, True): ("#0b6fb8", "tailcut, full shuffle"),
    (True, False): ("#8cc2ea", "tailcut, shard shuffle"),
    (False, True): ("#666666", "peer, full shuffle"),
    (False, False): ("#c4c4c4", "peer, shard shuffle"),
}
LABELS, FIGURE, PANEL, ROW, BAR, TOP = 240, 48, 160, 22, 15, 56


def plot(results: Results, size: str) -> str:
    loaders = [*FILES, *SHARDED]
    measured = {w: h for w, h in PANELS.items() if results.of(kind="cold", size=size, workload=w)}
    pitch = PANEL * len(PANELS) // max(1, len(measured))
    width, height = LABELS + PANEL * len(PANELS), TOP + ROW * len(loaders) + 36
    title = f"Accelerator utilisation in a cold epoch of 30 s, first batch included; {size} samples"
    marks = [text(12, 20, title)]
    for column, (workload, heading) in enumerate(measured.items()):
        left = LABELS + pitch * column
        marks.append(text(left, TOP - 10, heading))
        for row, loader in enumerate(loaders):
            run = {"kind": "cold", "size": size, "workload": workload, "loader": loader}
            share = median(results, "utilisation", **run)
            marks += _bar(left, TOP + ROW * row, pitch - FIGURE, loader, share)
    marks += (text(12, TOP + ROW * row + 12, loader) for row, loader in enumerate(loaders))
    for column, (colour, meaning) in enumerate(KINDS.values()):
        left = LABELS + PANEL * column
        marks.append(rectangle(left, height - 26, BAR, BAR, colour))
        marks.append(text(left + 20, height - 14, meaning))
    return document(width, height, marks)


def _bar(left: int, top: int, full: int, loader: str, share: float | None) -> Iterator[str]:
    if share is not None:
        colour, _ = KINDS[loader.startswith("tailcut"), LOADERS[loader].shuffles_fully]
        yield rectangle(left, top, round(full * share), BAR, colour)
        yield text(left + round(full * share) + 4, top + 12, f"{share:.1%}")
