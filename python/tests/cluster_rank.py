"""A rank of the job in test_cluster.py. It talks to the test through its working directory."""

import pickle
import sys
from pathlib import Path

import tailcut
import torch
import torch.distributed as distributed
from loading import loader_of
from processes import PATIENCE, eventually
from tailcut.torch import Sampler

EPOCHS = 2
BATCH = 4
# The step of the first epoch after which the ranks wait for the file `go`.
PAUSE = 6
# Far less than what is left of the epoch then.
WINDOW = 16


def tell(name, value):
    draft = Path(f"{name}.draft")
    draft.write_bytes(pickle.dumps(value))
    draft.rename(name)


def train(url):
    rank = distributed.get_rank()
    # With hedges, a busy machine could make the group lose every read to the mirror.
    data = tailcut.Dataset(url, hedge_budget=0)
    sampler = Sampler(data, on_late="swap", window=WINDOW, ledger="ledgers/{rank}.jsonl")
    loader = loader_of(data, sampler, BATCH, workers=1)
    served = [[] for _ in range(EPOCHS)]
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for step, batch in enumerate(sampler.timed(loader), 1):
            with sampler.compute():
                served[epoch] += batch
                count = torch.tensor(len(batch))
            distributed.all_reduce(count)
            assert count == BATCH * distributed.get_world_size()
            if (epoch, step) == (0, PAUSE):
                tell(f"paused-{rank}", {"stats": sampler.stats(), "copies": data.copies()})
                eventually(Path("go").exists, PATIENCE)
    tell(f"ended-{rank}", {"served": served, "copies": data.copies()})


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    train(sys.argv[1])
    # A rank that leaves first would close its sockets under the other's last all-reduce.
    distributed.barrier()
    distributed.destroy_process_group()
