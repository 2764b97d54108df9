"""Trains on recordings in batches of like length.

    python examples/speech.py s3://bucket/speech

Each line of `manifest.jsonl` is like {"audio_filepath": "1.flac", "duration": 2.5, "label": 3}.
Comments mark the lines that differ from a script for local files.
"""

import json
import random
import sys
from collections.abc import Iterator

import soundfile
import tailcut.torch
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

Item = tuple[torch.Tensor, int]
BATCH_SECONDS, CLASSES = 30, 10


class Recordings(Dataset[Item]):
    def __init__(self, root: str) -> None:
        # Was: self.root = root
        self.files = tailcut.Dataset(root)
        # Was: with open(f"{root}/manifest.jsonl", "rb") as file:
        with self.files.open("manifest.jsonl") as file:
            self.rows = [json.loads(line) for line in file]
        self.paths = [row["audio_filepath"] for row in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        # Was: wave, _ = soundfile.read(f"{self.root}/{self.paths[index]}", dtype="float32")
        wave, _ = soundfile.read(self.files.open(self.paths[index]), dtype="float32")
        return torch.from_numpy(wave), self.rows[index]["label"]


class Buckets:
    """Batches that hold `BATCH_SECONDS` of sound at most, padding included."""

    def __init__(self, seconds: list[float]) -> None:
        self.batches: list[list[int]] = [[]]
        for index in sorted(range(len(seconds)), key=seconds.__getitem__):
            if self.batches[-1] and (len(self.batches[-1]) + 1) * seconds[index] > BATCH_SECONDS:
                self.batches.append([])
            self.batches[-1].append(index)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(random.Random(self.epoch).sample(self.batches, len(self.batches)))


def pad(items: list[Item]) -> tuple[torch.Tensor, torch.Tensor]:
    waves, labels = zip(*items, strict=True)
    return pad_sequence(list(waves), batch_first=True), torch.tensor(labels)


def load(root: str) -> DataLoader[Item]:
    data = Recordings(root)
    batches = Buckets([row["duration"] for row in data.rows])
    # New:
    batches = tailcut.torch.BatchSampler(data.files.select(data.paths), batches)
    return DataLoader(data, batch_sampler=batches, collate_fn=pad, num_workers=2)


def main(root: str) -> None:
    loader, model = load(root), torch.nn.Conv1d(1, CLASSES, 160, stride=160)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(2):
        loader.batch_sampler.set_epoch(epoch)
        for waves, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(waves[:, None]).amax(dim=2), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
