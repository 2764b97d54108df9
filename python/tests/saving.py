"""What the tests of checkpoints share."""

import os
import uuid
from contextlib import contextmanager

import tailcut
import torch.distributed
from minio_server import free_port


def save(checkpoints, name, data=b"weights", **options):
    with checkpoints.save(name, **options) as checkpoint:
        checkpoint.write("model.bin", data)


def elsewhere(store):
    """As another node sees the store. Tests run in a folder of their own."""
    return tailcut.Checkpoints(store, f"node-{uuid.uuid4().hex}", cache_size=0)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def stored(store, name="latest", **options):
    with elsewhere(store) as checkpoints:
        found = files(checkpoints.fetch(name, **options))
        checkpoints.release()
        return found


def states(checkpoints):
    return [(it.name, it.state) for it in checkpoints.list()]


@contextmanager
def process_group(rank, world_size, port):
    address = f"tcp://127.0.0.1:{port}"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=world_size)
    yield
    torch.distributed.destroy_process_group()


def start_ranks(start, world_size, function):
    """Starts `function(rank)` in a gloo group, each rank on a node of its own."""

    def run(rank):
        os.environ["TAILCUT_CACHE_DIR"] = os.path.abspath(f"node-{port}-{rank}")
        with process_group(rank, world_size, port):
            result = function(rank)
            torch.distributed.barrier()
        return result

    port = free_port()
    return [start(run, rank) for rank in range(world_size)]


def on_ranks(start, world_size, function):
    return [rank.result() for rank in start_ranks(start, world_size, function)]
