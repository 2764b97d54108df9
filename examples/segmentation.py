"""Trains on pictures and masks that an annotation file pairs, in a folder or a zip archive.

    python examples/segmentation.py s3://bucket/pets
    python examples/segmentation.py s3://bucket/pets.zip

`annotations.json` holds [{"picture": "pictures/1.jpg", "mask": "masks/1.png"}, ...].
Comments mark the lines that differ from a script for local files.
"""

import json
import sys

import numpy as np
import tailcut.torch
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, StackDataset

Pair = tuple[torch.Tensor, torch.Tensor]
SIDE, CLASSES = 64, 4


class Pairs(Dataset[Pair]):
    def __init__(self, root: str) -> None:
        # Was: self.root = root
        self.files = tailcut.Dataset(root)
        # Was: with open(f"{root}/annotations.json", "rb") as file:
        with self.files.open("annotations.json") as file:
            rows = json.load(file)
        self.columns = [row["picture"] for row in rows], [row["mask"] for row in rows]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> Pair:
        # Was: picture, mask = (Image.open(f"{self.root}/{names[index]}") for names in self.columns)
        picture, mask = (Image.open(self.files.open(names[index])) for names in self.columns)
        pixels = np.array(picture.convert("RGB").resize((SIDE, SIDE)))
        classes = np.array(mask.resize((SIDE, SIDE), Image.Resampling.NEAREST))
        return torch.from_numpy(pixels).permute(2, 0, 1), torch.from_numpy(classes)


def load(root: str) -> DataLoader[Pair]:
    data = Pairs(root)
    # Was: sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    sampler = tailcut.torch.Sampler(StackDataset(*map(data.files.select, data.columns)))
    return DataLoader(data, batch_size=16, sampler=sampler, num_workers=2)


def main(root: str) -> None:
    loader, model = load(root), torch.nn.Conv2d(3, CLASSES, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for pictures, masks in loader:
            loss = torch.nn.functional.cross_entropy(model(pictures / 255), masks.long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
