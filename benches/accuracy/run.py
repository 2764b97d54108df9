"""Measures what swaps and replacements do to a small network's accuracy on Fashion-MNIST.

    python benches/accuracy/run.py [--data FOLDER] [--plot FILE.svg]

It needs PyTorch and an installed wheel, starts its own store on loopback, and prints Markdown.

A network with one hidden layer of 64 trains for two epochs in batches of 128, at a learning rate
that is constant or falls linearly to zero. The late samples are the same in both epochs, and hang
until the sampler has to wait for them, which is the worst case. They are of any class, or among
the 6,000 shirts. A change is against the same seed's strict order, on the test set, right after
the last step, so it does not show how soon further training repairs the harm.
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

BENCHES = Path(__file__).resolve().parents[1]
sys.path += [str(BENCHES), str(BENCHES.parent / "python/tests")]

from findings import SEEDS, Run, plot, tables  # noqa: E402
from orders import SAMPLES, Orders  # noqa: E402
from store import is_setting  # noqa: E402
from training import Split, lay_out, load, train  # noqa: E402

EPOCHS = 2
SHIRTS = range(3000, 6000)


@dataclass(frozen=True)
class Case:
    late: range = range(0)
    settings: dict[str, Any] = field(default_factory=dict)


# The first is what the others are compared with.
CASES = {
    "strict order": Case(settings={"on_late": "wait"}),
    "600 shirts hang, defaults": Case(SHIRTS[:600]),
    "3,000 shirts hang, defaults": Case(SHIRTS),
    "600 of any class, replaced": Case(range(600), {"max_replace": "1%"}),
    "3,000 of any class, replaced": Case(range(3000), {"max_replace": "5%"}),
    "3,000 shirts, replaced": Case(SHIRTS, {"max_replace": "5%"}),
    "3,000 shirts, replaced within class": Case(
        SHIRTS, {"max_replace": "5%", "replace_within_class": True}
    ),
}


def measure(orders: Orders, data: Split, test: Split, name: str, seed: int) -> Run:
    case, images = CASES[name], lay_out(data.labels, SHIRTS, seed)
    settings = {"seed": seed, "labels": data.labels[images].tolist(), **case.settings}
    epochs = [orders.epoch(case.late, number, settings) for number in range(EPOCHS)]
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
    with (
        tempfile.TemporaryDirectory(prefix="tailcut-accuracy-") as folder,
        closing(Orders(Path(folder))) as orders,
    ):
        for seed in range(SEEDS):
            for name in CASES:
                runs[name].append(measure(orders, data, test, name, seed))
                print(f"seed {seed}, {name}: {runs[name][-1]}", file=sys.stderr)
    print(tables(runs))
    if arguments.plot:
        arguments.plot.write_text(plot(runs))


if __name__ == "__main__":
    main()
