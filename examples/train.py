"""Trains a small network on Fashion-MNIST, read from S3 through one cache for all ranks.

    torchrun --nproc-per-node 2 examples/train.py s3://bucket/fashion

`fashion_mnist.py` writes the images. The store is set by its usual variables, such as
AWS_ENDPOINT_URL, and the cache by TAILCUT_CACHE_DIR and TAILCUT_CACHE_SIZE.
"""

import argparse
from typing import Any

import torch
import torch.distributed as distributed
from tailcut.torch import ImageFolder, Sampler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def to_tensor(image: Any) -> torch.Tensor:
    pixels = torch.frombuffer(bytearray(image.convert("L").tobytes()), dtype=torch.uint8)
    return pixels.view(1, image.height, image.width) / 255


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, classes),
    )


def summed(*counts: float) -> list[float]:
    totals = torch.tensor(counts, dtype=torch.float64)
    distributed.all_reduce(totals)
    return totals.tolist()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: DataLoader[Any]) -> float:
    """The mean loss over all ranks."""
    total = 0.0
    for images, targets in loader:
        loss = nn.functional.cross_entropy(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    total, steps = summed(total, len(loader))
    return total / steps


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader[Any]) -> list[float]:
    """How many images all ranks got right, and how many they saw."""
    right = seen = 0
    for images, targets in loader:
        right += int((model(images).argmax(dim=1) == targets).sum())
        seen += len(targets)
    return summed(right, seen)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on Fashion-MNIST. Run it with torchrun.")
    parser.add_argument("root", help="a path or URL that holds train/ and test/")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    root = arguments.root.rstrip("/")
    loading = {"batch_size": arguments.batch_size, "num_workers": arguments.workers}
    distributed.init_process_group("gloo")

    # These two lines held torchvision's ImageFolder and a DistributedSampler.
    data = ImageFolder(f"{root}/train", transform=to_tensor)
    sampler = Sampler(data, seed=7)
    loader = DataLoader(data, sampler=sampler, **loading)

    held_out = ImageFolder(f"{root}/test", transform=to_tensor)
    exact = DataLoader(held_out, sampler=Sampler(held_out, shuffle=False, eval=True), **loading)

    torch.manual_seed(0)
    model = DistributedDataParallel(network(len(data.classes)))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        loss = train(model, optimizer, loader)
        # Without padding, ranks may differ by a batch, so they must not meet in the forward pass.
        right, seen = evaluate(model.module, exact)
        stats = sampler.stats()
        hits, samples, swapped, replaced = summed(
            stats["hits"], stats["samples"], stats["swapped"], stats["replaced"]
        )
        if distributed.get_rank() == 0:
            print(
                f"epoch {epoch}: loss {loss:.3f}, {right:.0f} of {seen:.0f} test images right; "
                f"{hits:.0f} of {samples:.0f} samples were cached, {swapped:.0f} swapped, "
                f"{replaced:.0f} replaced",
                flush=True,
            )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
