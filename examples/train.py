"""Trains a small network on Fashion-MNIST, read from S3 through one cache for all ranks.

    torchrun --nproc-per-node 2 examples/train.py s3://bucket/fashion --checkpoints s3://bucket/run

With --checkpoints it saves as it goes and at SIGTERM, and the same command goes on after a kill.

`fashion_mnist.py` writes the images. The store is set by its usual variables, such as
AWS_ENDPOINT_URL, and the cache by TAILCUT_CACHE_DIR and TAILCUT_CACHE_SIZE.
"""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from typing import Any

import tailcut
import torch
import torch.distributed as distributed
from tailcut.torch import ImageFolder, Sampler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

# The seconds that the scheduler leaves between SIGTERM and SIGKILL, less the time for a save.
GRACE = 20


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


def outlive_sigterm(_worker: int) -> None:
    """Schedulers signal the workers too, and one that died would fail the step before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(3 * GRACE))


class Saver:
    """Saves every so many steps, and at the step after a SIGTERM."""

    def __init__(
        self,
        store: str,
        every: int,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sampler: Sampler,
    ) -> None:
        self.checkpoints = tailcut.Checkpoints(store, keep=2, distributed=True)
        self.every, self.model, self.optimizer, self.sampler = every, model, optimizer, sampler
        self.step, self.stopping = 0, False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stopping", True))

    def resume(self) -> None:
        # What a kill left on the nodes' disks is uploaded first, so that it counts.
        self.checkpoints.wait()
        distributed.barrier()
        if (name := self.checkpoints.latest()) is None:
            return
        folder = self.checkpoints.fetch(name)
        state = torch.load(folder / "state.pt")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]
        # With every rank's place, the world size may change.
        places = [json.loads(path.read_text()) for path in sorted(folder.glob("sampler-*.json"))]
        self.sampler.load_state_dict(places)
        self.checkpoints.release(folder)
        if distributed.get_rank() == 0:
            print(f"resumed from {name}", flush=True)

    def after_step(self) -> None:
        self.step += 1
        # The signal reaches the ranks at different steps, and they must save the same one.
        (stopping,) = summed(self.stopping)
        if stopping or self.step % self.every == 0:
            self.save()
        if stopping:
            self.checkpoints.close(timeout=GRACE)
            # torchrun kills the other ranks when one has ended.
            distributed.barrier()
            sys.exit(128 + signal.SIGTERM)

    def save(self) -> None:
        rank = distributed.get_rank()
        with self.checkpoints.save(f"step-{self.step}") as checkpoint:
            checkpoint.write(f"sampler-{rank}.json", json.dumps(self.sampler.state_dict()))
            if rank == 0:
                state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
                torch.save({**state, "step": self.step}, checkpoint.open("state.pt"))


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: DataLoader[Any],
    after_step: Callable[[], None] | None,
) -> float:
    """The mean loss over all ranks."""
    total, steps = 0.0, 0
    for images, targets in loader:
        loss = nn.functional.cross_entropy(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total, steps = total + loss.item(), steps + 1
        if after_step:
            after_step()
    total, all_steps = summed(total, steps)
    return total / max(all_steps, 1)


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
    parser.add_argument("--checkpoints", metavar="STORE", help="a path or URL to save to")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    arguments = parser.parse_args()
    root = arguments.root.rstrip("/")
    loading = {"batch_size": arguments.batch_size, "num_workers": arguments.workers}
    if arguments.checkpoints:
        loading["worker_init_fn"] = outlive_sigterm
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
    saver = None
    if arguments.checkpoints:
        saver = Saver(arguments.checkpoints, arguments.save_every, model.module, optimizer, sampler)
        saver.resume()
    for epoch in range(sampler.epoch, arguments.epochs):
        sampler.set_epoch(epoch)
        loss = train(model, optimizer, loader, saver and saver.after_step)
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


if __name__ == "__main__":
    main()
    # After the model has gone: as the group's last holder, it can deadlock with gloo's threads.
    distributed.destroy_process_group()
