"""Learns to predict the next frame, from a few seconds of each of many large videos.

    python examples/video.py s3://bucket/videos

Only the parts that the decoder asks for are fetched. `videos.txt` has a file's name on each line.
Comments mark the lines that differ from a script for local files.
"""

import sys
from itertools import islice

import av
import numpy as np
import tailcut.torch
import torch
from torch.utils.data import DataLoader, Dataset

FRAMES, SIDE = 50, 32


class Clips(Dataset[torch.Tensor]):
    def __init__(self, root: str) -> None:
        # Was: self.root = root
        self.files = tailcut.Dataset(root)
        # Was: with open(f"{root}/videos.txt", "rb") as file:
        with self.files.open("videos.txt") as file:
            self.names = file.read().decode().splitlines()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> torch.Tensor:
        # Was: with av.open(f"{self.root}/{self.names[index]}") as video:
        with av.open(self.files.open(self.names[index])) as video:
            video.seek(int(torch.randint(video.duration // 2, ())))
            frames = islice(video.decode(video=0), FRAMES)
            pixels = [frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in frames]
        return torch.from_numpy(np.stack(pixels)).permute(3, 0, 1, 2)


def load(root: str) -> DataLoader[torch.Tensor]:
    data = Clips(root)
    # Was: sampler = torch.utils.data.DistributedSampler(data, 1, 0)
    sampler = tailcut.torch.Sampler(data.files.select(data.names))
    return DataLoader(data, batch_size=2, sampler=sampler, num_workers=2)


def main(root: str) -> None:
    loader, model = load(root), torch.nn.Conv3d(3, 3, (1, 3, 3), padding=(0, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for clips in loader:
            loss = torch.nn.functional.mse_loss(
                model(clips[:, :, :-1] / 255), clips[:, :, 1:] / 255
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
