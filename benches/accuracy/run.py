"""Measures what swaps and replacements do to a small network's accuracy on Fashion-MNIST.

    python benches/accuracy/run.py [--data FOLDER] [--plot FILE.svg]

It needs PyTorch and an installed wheel, starts its own store on loopback, and prints Markdown.
"""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from findings import SEEDS, Run, plot, tables
from orders import SAMPLES, Orders
from training import Split, lay_out, load, train

sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tests"))
from store import is_setting

EPOCHS = 2
SHIRTS = range(6000, 9000)


@dataclass(frozen=True)
class Case:
    late: range = range(0)
    settings: dict[str, Any] = field(default_factory=dict)
    control: bool = False
    """It takes the stand-ins of the case before."""


# The first is what the others are compared with.
CASES = {
    "strict order": Case(),
    "10% late, swaps only": Case(range(6000), {"on_late": "swap"}),
    "0.01% replaced": Case(range(6), {"max_replace": "0.01%"}),
    "0.1% replaced": Case(range(60), {"max_replace": "0.1%"}),
    "1% replaced": Case(range(600), {"max_replace": "1%"}),
    "10% replaced": Case(range(6000), {"max_replace": "10%"}),
    "60 shirts, swaps only": Case(SHIRTS[:60], {"on_late": "swap"}),
    "600 shirts, swaps only": Case(SHIRTS[:600], {"on_late": "swap"}),
    "600 shirts, replaced": Case(SHIRTS[:600], {"max_replace": "1%"}),
    "600 shirts, replaced within class": Case(
        SHIRTS[:600], {"max_replace": "1%", "replace_within_class": True}
    ),
    "3,000 shirts, swaps only": Case(SHIRTS, {"on_late": "swap"}),
    "3,000 shirts, replaced": Case(SHIRTS, {"max_replace": "5%"}),
    "3,000 shirts, replaced within class": Case(
        SHIRTS, {"max_replace": "5%", "replace_within_class": True}
    ),
    "control: those stand-ins, spread out": Case(SHIRTS, control=True),
}


def measure(orders: Orders, data: Split, test: Split, name: str, seed: int) -> Run:
    case, images = CASES[name], lay_out(data.labels, SHIRTS, seed)
    epochs = orders.strict
    if case.control:
        epochs = orders.in_place(case.late)
    elif case.late:
        labels = data.labels[images].tolist()
        epochs = orders.disturbed(case.late, {"labels": labels, **case.settings})
    served = [images[epoch.order] for epoch in epochs]
    return Run(
        swapped=sum(epoch.swapped for epoch in epochs) / (EPOCHS * SAMPLES),
        replaced=sum(epoch.replaced for epoch in epochs) / (EPOCHS * SAMPLES),
        decaying=train(data, test, served, seed, decay=True),
        constant=train(data, test, served, seed, decay=False),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of the four IDX files; by default where Debian installs them",
    )
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    try:
        data, test = load(arguments.data, "train"), load(arguments.data, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; install dataset-fashion-mnist, or give --data")
    for name in list(filter(is_setting, os.environ)):
        del os.environ[name]
    torch.set_num_threads(1)

    runs: dict[str, list[Run]] = {name: [] for name in CASES}
    for seed in range(SEEDS):
        with (
            tempfile.TemporaryDirectory(prefix="tailcut-accuracy-") as folder,
            closing(Orders(Path(folder), seed, EPOCHS)) as orders,
        ):
            for name in CASES:
                runs[name].append(measure(orders, data, test, name, seed))
                print(f"seed {seed}, {name}: {runs[name][-1]}", file=sys.stderr)
    print(tables(runs))
    if arguments.plot:
        arguments.plot.write_text(plot(runs))


if __name__ == "__main__":
    main()
