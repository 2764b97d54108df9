"""Jobs of several CPU ranks over gloo, and late samples for them."""

import os
import uuid
from operator import itemgetter

import tailcut
import torch.distributed
from loading import planned, with_late

COUNT, BATCH = 160, 4


def launch(start, folder, function, size=2):
    """Runs `function(join)` in processes, where `join()` brings the group up and gives a rank."""
    group = f"file://{folder}/group-{uuid.uuid4().hex}"

    def one(rank):
        def join():
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
            os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_PORT="0")
            torch.distributed.init_process_group("gloo", group, rank=rank, world_size=size)
            return rank

        result = function(join)
        torch.distributed.barrier()
        return result

    results, failures = [], []
    for rank, child in enumerate([start(one, rank) for rank in range(size)]):
        try:
            results.append(child.result())
        except AssertionError as failure:
            # The first to fail takes the others down with it, and may be any of them.
            failures.append(f"rank {rank}: {failure}")
    assert not failures, "\n".join(failures)
    return results


def in_step(batches):
    """All of them. As in training, no rank ends its pass before every rank has begun."""
    drawn = iter(batches)
    try:
        first = next(drawn)
    finally:
        torch.distributed.barrier()
    return [first, *drawn]


def numbers(objects):
    """The dataset, with each sample as its index."""
    return tailcut.Dataset(objects.url, transform=itemgetter("__index__"))


def late_on_every_rank(objects, epoch=0, size=2):
    """A dataset of indices, with early samples of that epoch held back: more on a later rank."""
    plans = [planned(objects, epoch, num_replicas=size, rank=rank) for rank in range(size)]
    late = [index for rank, plan in enumerate(plans) for index in plan[1 : 2 + rank]]
    return with_late(objects, late, transform=itemgetter("__index__")), late


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


def is_whole(*parts, count=COUNT):
    """Whether these lists together have each sample once."""
    return sorted(index for part in parts for index in part) == list(range(count))
