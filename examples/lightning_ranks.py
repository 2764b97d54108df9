"""Trains with Lightning on two ranks, and goes on from its checkpoints in a store, on any node.

    python examples/lightning_ranks.py s3://bucket/fashion/train s3://bucket/run

`fashion_mnist.py` writes the images. Comments mark the lines that differ from a script for local
files.
"""

import sys
from typing import Any

import lightning
import numpy as np
import tailcut.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


def to_tensor(image: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(image.convert("L"))).flatten() / 255


class Classifier(lightning.LightningModule):
    def __init__(self, root: str) -> None:
        super().__init__()
        self.root, self.layer = root, torch.nn.Linear(28 * 28, 10)

    def train_dataloader(self) -> DataLoader[Any]:
        # Was: data = torchvision.datasets.ImageFolder(self.root, to_tensor)
        data = tailcut.torch.ImageFolder(self.root, to_tensor)
        # Was: return DataLoader(data, batch_size=8, shuffle=True, num_workers=1)
        return DataLoader(data, batch_size=8, sampler=tailcut.torch.Sampler(data), num_workers=1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, targets = batch
        return torch.nn.functional.cross_entropy(self.layer(images), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def main(root: str, store: str) -> None:
    trainer = lightning.Trainer(
        devices=2,
        max_epochs=2,
        logger=False,
        callbacks=ModelCheckpoint(every_n_train_steps=5, save_last=True),
        # New:
        plugins=tailcut.torch.CheckpointIO(store),
    )
    trainer.fit(Classifier(root), ckpt_path="last")


if __name__ == "__main__":
    main(*sys.argv[1:])
