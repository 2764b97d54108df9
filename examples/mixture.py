"""Trains a tiny language model on a mixture of token files, on any number of ranks.

    torchrun --nproc-per-node 2 examples/mixture.py s3://bucket/run s3://bucket/web=0.7 code/=0.3

Kill it, and start it again with `--nproc-per-node 3`. It goes on from the last checkpoint, and each
step has the samples that it would have had: rank 0 prints a digest of them.

Any text files will do as sources, since by default each byte is a token.
"""

import argparse
import zlib
from typing import Any

import numpy
import tailcut
import torch
import torch.distributed as distributed
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT, WIDTH = 64, 64


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.places.weight, mask))


def open_mixture(sources: list[str], dtype: str) -> tailcut.Mix:
    urls, _, weights = zip(*(source.rpartition("=") for source in sources), strict=True)
    # A row has one token more than the context, for the last target, and shares it with the next.
    rows = {"format": "tokens", "dtype": dtype, "sequence_length": CONTEXT + 1, "stride": CONTEXT}
    return tailcut.Mix([tailcut.Dataset(url, **rows) for url in urls], map(float, weights))


def resume(checkpoints: tailcut.Checkpoints, parts: dict[str, Any]) -> int:
    """The steps that are done."""
    # What a kill left on the nodes' disks is uploaded first, so that it counts.
    checkpoints.wait()
    distributed.barrier()
    if (name := checkpoints.latest()) is None:
        return 0
    state = torch.load(checkpoints.fetch(name) / "state.pt")
    for key, part in parts.items():
        part.load_state_dict(state[key])
    return int(state["step"])


def report(step: int, loss: torch.Tensor, rows: numpy.ndarray) -> None:
    sums = torch.tensor([loss.item(), sum(map(zlib.crc32, rows))], dtype=torch.float64)
    distributed.all_reduce(sums)
    if distributed.get_rank() == 0:
        mean = sums[0] / distributed.get_world_size()
        print(f"step {step}: loss {mean:.3f}, samples {int(sums[1]):x}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on a mixture. Run it with torchrun.")
    parser.add_argument("checkpoints", help="a path or URL to save to")
    parser.add_argument("sources", nargs="+", metavar="URL=WEIGHT")
    parser.add_argument("--dtype", default="uint8")
    parser.add_argument("--vocabulary", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--global-batch", type=int, default=24)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    batch_size, over = divmod(arguments.global_batch, distributed.get_world_size())
    if over:
        parser.error("the number of ranks must divide --global-batch")

    mix = open_mixture(arguments.sources, arguments.dtype)
    loader = tailcut.Loader(mix, batch_size, seed=7, collate="numpy")

    torch.manual_seed(0)
    model = DistributedDataParallel(Model(arguments.vocabulary))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # Rank 0's state of the loader does for every rank, however many there are next time.
    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    with tailcut.Checkpoints(arguments.checkpoints, keep=2) as checkpoints:
        steps = range(resume(checkpoints, parts) + 1, arguments.steps + 1)
        for step, rows in zip(steps, loader.stream(), strict=False):
            tokens = torch.from_numpy(rows.astype("int64"))
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % arguments.save_every == 0 and distributed.get_rank() == 0:
                with checkpoints.save(f"step-{step}") as checkpoint:
                    state = {key: part.state_dict() for key, part in parts.items()}
                    torch.save({**state, "step": step}, checkpoint.open("state.pt"))
            report(step, loss, rows)
    if distributed.get_rank() == 0:
        for nth, source in loader.stats()["sources"].items():
            print(
                f"source {nth}: {source['share']:.1%} of the samples, {source['passes']:.2f} passes"
            )


if __name__ == "__main__":
    main()
    # After the model has gone: as the group's last holder, it can deadlock with gloo's threads.
    distributed.destroy_process_group()
