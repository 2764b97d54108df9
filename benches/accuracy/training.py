"""A small network, trained on Fashion-MNIST in a given order.

The images and their labels are Zalando Research's (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from orders import BATCH
from torch import Tensor, nn

SHIRT = 6
HIDDEN, RATE, MOMENTUM = 64, 0.02, 0.9
MEAN, DEVIATION = 73, 90


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


class Score(NamedTuple):
    """On the test set, in percent."""

    accuracy: float
    recall: float


def load(folder: Path, name: str) -> Split:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    images = read("images-idx3", 16).view(-1, 28 * 28).float().sub_(MEAN).div_(DEVIATION)
    return Split(images, read("labels-idx1", 8).long())


def lay_out(labels: Tensor, shirts: range, seed: int) -> Tensor:
    """The image at each index of the store: any before `shirts`, then shirts, then the rest."""
    images = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    first, rest = images[: shirts.start], images[shirts.start :]
    chosen = (labels[rest] == SHIRT) & ((labels[rest] == SHIRT).cumsum(0) <= len(shirts))
    assert chosen.sum() == len(shirts)
    return torch.cat([first, rest[chosen], rest[~chosen]])


def train(data: Split, test: Split, epochs: Sequence[Tensor], seed: int, decay: bool) -> Score:
    """With `decay`, the learning rate falls in a line to zero; otherwise it is constant."""
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(28 * 28, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))
    optimiser = torch.optim.SGD(network.parameters(), RATE, MOMENTUM)
    batches = [batch for order in epochs for batch in order.split(BATCH)]
    for step, batch in enumerate(batches):
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / len(batches) if decay else 1)
        optimiser.zero_grad()
        guesses = network(data.images.index_select(0, batch))
        nn.functional.cross_entropy(guesses, data.labels[batch]).backward()
        optimiser.step()
    with torch.no_grad():
        right = (network(test.images).argmax(1) == test.labels).double() * 100
    return Score(right.mean().item(), right[test.labels == SHIRT].mean().item())
